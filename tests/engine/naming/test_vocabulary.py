"""Parsing of vocabulary files."""

import pytest

from conceptrt.engine import InputError
from conceptrt.engine.naming.vocabulary import load_general_words, load_vocabulary


@pytest.mark.parametrize(
    "text",
    [
        "ink marks\nruler\n",
        "\ufeffruler\r\n\r\n  ink   marks \r\nruler",
        "ruler, ink marks",
        "Vocabulary\n\nnote;word\nseen often;ruler\n;ink marks",
        '"ruler";\n"ink marks";\n;',
        "# mine\n- ruler\n- ink marks",
        "1. ruler\n2. ink marks",
        "Words for skin\n\nid\tWord\n1\truler\n2\tink marks",
    ],
)
def test_vocabulary_formats_are_parsed(text, tmp_path):
    (tmp_path / "words").write_text(text, encoding="utf-8", newline="")
    assert load_vocabulary(tmp_path / "words") == ["ink marks", "ruler"]


@pytest.mark.parametrize(
    ("text", "message"),
    [("\n# none\n", "no words"), ("word\nruler,seen often", "has 2 cells"), ("x" * 200, "over 100 letters")],
)
def test_invalid_vocabulary_is_rejected(text, message, tmp_path):
    (tmp_path / "words").write_text(text)
    with pytest.raises(InputError, match=message):
        load_vocabulary(tmp_path / "words")


def test_general_vocabulary_contains_artifact_words():
    expected = {"watermark", "caption", "ruler", "sticker", "vignette", "tube", "blur", "zebra"}
    assert expected <= set(load_general_words())


def test_decomposed_accents_equal_composed_ones():
    assert load_vocabulary(["cafe\u0301", "caf\u00e9"]) == ["caf\u00e9"]
