"""Vocabularies for naming concepts: the general one, or one that the user supplies."""

import contextlib
import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from ...export.errors import InputError
from ..data.tables import NoHeaderError, open_table, read_text

VocabularySource = str | os.PathLike[str] | Iterable[str]

_MAX_WORD_COUNT = 50_000
_MAX_FILE_BYTES = 4 * 2**20
_MAX_PHRASE_LENGTH = 100
_COLUMN_NAMES = ("word", "words", "term", "terms", "phrase", "phrases")
_MAX_HEADER_LINE = 5  # on later lines, "word" is an entry and not a header
_ENTRY_PATTERN = re.compile(r"""\s*(?:"([^"]*)"|([^,;|\t]+))""")
_BULLET_PATTERN = re.compile(r"^(?:[-*•]|\d+[.)])\s+")


def load_general_words() -> list[str]:
    """Return the words of the built-in vocabulary."""
    return _parse_entries(Path(__file__).with_name("vocabulary.txt").read_text(encoding="utf-8"))


def load_vocabulary(source: VocabularySource | None) -> list[str]:
    """Return the words of `source`, deduplicated and sorted, or the general vocabulary if it is None."""
    if source is None:
        return load_general_words()
    source_name = source if isinstance(source, str | os.PathLike) else "The vocabulary"
    entries = _read_entries(source) if isinstance(source, str | os.PathLike) else source
    words = (" ".join(unicodedata.normalize("NFC", str(entry)).replace("\0", " ").split()) for entry in entries)
    # An entry with no letter is a row number, or empty.
    unique_words = {word.casefold(): word for word in sorted(words) if any(map(str.isalpha, word))}
    if not unique_words:
        raise InputError(f"{source_name} has no words. Write one word or phrase on each line.")
    if len(unique_words) > _MAX_WORD_COUNT:
        raise InputError(f"{source_name} is over the limit of {_MAX_WORD_COUNT:,} words.")
    if long_phrase := next((word for word in unique_words.values() if len(word) > _MAX_PHRASE_LENGTH), None):
        raise InputError(f"{source_name} has a phrase of over {_MAX_PHRASE_LENGTH} letters: {long_phrase[:40]}…")
    return [unique_words[key] for key in sorted(unique_words)]


def _read_entries(path: str | os.PathLike[str]) -> list[str]:
    """Return the word column of the table at `path`, or else every entry of a plain list."""
    text = read_text(path, _MAX_FILE_BYTES)
    with contextlib.suppress(NoHeaderError):
        table = open_table(path, {"word": _COLUMN_NAMES}, ["word"])
        if table.header_line <= _MAX_HEADER_LINE:
            return [row.cells["word"] for row in table.iter_rows({"word": table.find_column(_COLUMN_NAMES)}, ())]
    return _parse_entries(text)


def _parse_entries(text: str) -> list[str]:
    lines = (line for line in text.splitlines() if not re.match(r'\s*"?(#|sep=)', line, re.IGNORECASE))
    cells = (quoted or bare for line in lines for quoted, bare in _ENTRY_PATTERN.findall(line))
    return [_BULLET_PATTERN.sub("", cell.strip()) for cell in cells]
