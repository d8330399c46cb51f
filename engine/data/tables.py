"""Readers for user-supplied text, TOML and CSV files, including spreadsheet exports."""

import contextlib
import csv
import math
import re
import tomllib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

from ...export.errors import InputError

MAX_TABLE_BYTES = 100 * 2**20
MAX_TABLE_LINES = 1_000_000
_MAX_LINE_LENGTH = 2**20
_MAX_TOML_BYTES = 2**20
_LONG_TOML_KEY = re.compile(
    r"""(?:^[ \t\[]*+|[{,][ \t]*+)(?:(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){32}"""
)
_DELIMITERS = ",;\t|"
_MAX_HEADER_SEARCH_ROWS = 50

_Record = tuple[int, list[str]]


class NoHeaderError(InputError):
    """No row of a table contains the required column names."""


@dataclass(frozen=True, slots=True)
class Row:
    """A table row: its line number in the file, and its stripped cells by canonical column name."""

    line_number: int
    cells: dict[str, str]


@dataclass(frozen=True)
class Table:
    """A lazily parsed table. Without a header, `header_line` is 0 and the columns are named 1, 2, 3, ...

    A format that isn't delimited text gives its `records`, with a `header_line` of -1 if its columns have names.
    """

    path: Path
    text: str
    delimiter: str
    header_line: int
    column_names: list[str]
    records: Sequence[_Record] | None = None

    def find_column(self, aliases: Iterable[str]) -> int | None:
        """Return the column index of the first of `aliases` that is in the header, or None."""
        keys = [normalize_column_name(name) for name in self.column_names]
        for alias in aliases:
            if keys.count(key := normalize_column_name(alias)) > 1:
                location = f"{self.path}: line {self.header_line}" if self.header_line > 0 else self.path
                raise InputError(f"{location} has more than one column called {alias!r}. Keep one.")
            if key in keys:
                return keys.index(key)
        return None

    def iter_records(self) -> Iterator[_Record]:
        """Yield (line number, cells) for each data row, padded to one cell per column."""
        column_count, row_count = len(self.column_names), 0
        for line_number, cells in self.records or _parse_records(self.path, self.text, self.delimiter):
            # Concatenated files repeat the header.
            if line_number <= self.header_line or cells == self.column_names:
                continue
            if any(cells[column_count:]):
                raise InputError(
                    f"{self.path}: line {line_number} has {len(cells)} cells but the header has {column_count}. "
                    "Put a value that contains the separator in double quotes."
                )
            row_count += 1
            yield line_number, cells[:column_count] + [""] * (column_count - len(cells))
        if not row_count:
            raise InputError(f"{self.path}: there are no rows below the header.")

    def iter_rows(self, column_indices: Mapping[str, int | None], required: Collection[str]) -> Iterator[Row]:
        """Yield each row's cells at `column_indices`, by name. Cells of `required` columns must not be empty."""
        for line_number, cells in self.iter_records():
            row = Row(line_number, {name: cells[i] for name, i in column_indices.items() if i is not None})
            for name, value in row.cells.items():
                if not value and name in required:
                    raise InputError(f"{self.path}: line {line_number} has no {name}. Fill it in or remove the row.")
                if "\n" in value:
                    location = f"{self.path}: the {name} on line {line_number}"
                    raise InputError(f"{location} runs over several lines. Is a quote left open?")
            yield row


def read_text(path: str | PathLike[str], max_bytes: int) -> str:
    """Return the text of a UTF-8 file of at most `max_bytes`, with line endings normalized to `\\n`."""
    path = Path(path)
    try:
        if not path.is_file():
            raise InputError(f"{path} {'is not a file' if path.exists() else 'does not exist'}.")
        if path.stat().st_size > max_bytes:
            raise InputError(f"{path} is larger than the limit of {max_bytes / 2**20:g} MB for such a file.")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f'{path} is not UTF-8 text. Save it as UTF-8 (in Excel: "CSV UTF-8").') from None
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from None


def read_toml(path: str | PathLike[str]) -> dict[str, Any]:
    """Parse the TOML file at `path`. Raise `InputError` if it is invalid or exceeds a size limit."""
    text = read_text(path, _MAX_TOML_BYTES)
    # The parser's memory use is quadratic in the number of parts of a dotted key.
    for line_number, line in enumerate(text.split("\n"), start=1):
        if _LONG_TOML_KEY.search(line):
            raise InputError(f"{path}: the key on line {line_number} is over the limit of 32 parts.")
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        is_escape_error = re.search(r"hex|'.*\\", str(error))
        hint = " Write a Windows path with / or in 'single quotes'." if is_escape_error else ""
        raise InputError(f"{path} is not valid TOML: {error}.{hint}") from None


def open_table(
    path: str | PathLike[str],
    columns: Mapping[str, Sequence[str]],
    required: Collection[str],
    is_data_cell: Callable[[str], bool] = lambda _: False,
) -> Table:
    """Open a table delimited by commas, semicolons, tabs or pipes.

    `columns` maps canonical column names to their aliases; case, spaces and punctuation are ignored. The
    header is the leading row that matches the most columns, including all `required` ones. A file has no
    header if `is_data_cell` accepts its first cell; then exactly one delimiter must give rows of equal length.
    """
    path, text, delimiters = Path(path), read_text(path, MAX_TABLE_BYTES), _DELIMITERS
    if text.count("\n") > MAX_TABLE_LINES + _MAX_HEADER_SEARCH_ROWS:
        raise InputError(f"{path} is over the limit of {MAX_TABLE_LINES:,} rows. Use a sample of them.")
    if directive := re.match(r'"?sep=(.)"?[^\w\n]*(?=\n)', text, re.IGNORECASE):
        delimiters, text = directive[1], text[directive.end() :]
    previews = {delimiter: _preview_records(path, text, delimiter) for delimiter in delimiters}
    if not any(previews.values()):
        raise InputError(f"{path}: the file is empty, or a quote is left open.")
    keys = {name: set(map(normalize_column_name, aliases)) for name, aliases in columns.items()}
    best_table, best_score = None, (len(required), 0)
    for delimiter, records in previews.items():
        for line_number, cells in records:
            if is_data_cell(cells[0]):
                break
            matched = {name for name in keys if not keys[name].isdisjoint(map(normalize_column_name, cells))}
            if (score := (len(matched.intersection(required)), len(matched))) > best_score:
                best_table, best_score = Table(path, text, delimiter, line_number, cells), score
    headerless = {delimiter: rows for delimiter, rows in previews.items() if rows and is_data_cell(rows[0][1][0])}
    if headerless and best_score[1] < 2:
        return _open_headerless_table(path, text, headerless, list(columns))
    if best_table is None:
        expected = "; ".join(" or ".join(columns[name]) for name in columns if name in required)
        raise NoHeaderError(f"{path}: found no header row with these columns: {expected}.")
    return best_table


def parse_number(text: str, description: str) -> float:
    """Parse a finite number, which may have a decimal comma. Errors refer to it as `description`."""
    if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):
        raise InputError(
            f"{description} is {text!r}, where the comma could be a decimal or a thousands separator. "
            "Write it without one."
        )
    with contextlib.suppress(ValueError):
        if math.isfinite(value := float(text.replace(",", ".").replace("−", "-"))):
            return value
    raise InputError(f"{description} is {text!r}, which is not a number.")


def normalize_column_name(name: str) -> str:
    """Return `name` case-folded, without punctuation or a trailing unit such as "(px)"."""
    return re.sub(r"(?<=.)\([^()]*\)$|[\W_]", "", name.casefold()) or name


def _iter_lines(text: str) -> Iterator[str]:
    """Yield the lines of `text` lazily; `io.StringIO` would copy it at four bytes per character."""
    for line in re.finditer(r".*\n|.+", text):
        if line.end() - line.start() > _MAX_LINE_LENGTH:
            raise csv.Error(f"it is over the limit of {_MAX_LINE_LENGTH:,} characters")
        yield line[0]


def _parse_records(path: Path, text: str, delimiter: str) -> Iterator[_Record]:
    """Yield (first line number, stripped cells) for each non-blank row of `text`."""
    reader = csv.reader(_iter_lines(text), delimiter=delimiter, skipinitialspace=True)
    line_number = 1
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells):
                yield line_number, cells
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}: line {line_number} can't be read ({error}). Is a quote left open?") from None


def _preview_records(path: Path, text: str, delimiter: str) -> list[_Record]:
    records: list[_Record] = []
    with contextlib.suppress(InputError):  # with the wrong delimiter, a quote can appear unterminated
        for record in islice(_parse_records(path, text[:_MAX_LINE_LENGTH], delimiter), _MAX_HEADER_SEARCH_ROWS):
            records.append(record)
    return records


def _open_headerless_table(path: Path, text: str, previews: Mapping[str, list[_Record]], names: list[str]) -> Table:
    widths = {delimiter: {len(cells) for _, cells in records} for delimiter, records in previews.items()}
    uniform_widths = {delimiter: width.pop() for delimiter, width in widths.items() if len(width) == 1}
    delimiters = [delimiter for delimiter, width in uniform_widths.items() if width > 1]
    if not delimiters and len(uniform_widths) == len(previews):
        delimiters = [*uniform_widths][:1]  # a single column, which no delimiter splits
    if len(delimiters) != 1 or uniform_widths[delimiters[0]] > len(names):
        raise InputError(f"{path}: can't tell which column is which. Add a header row such as {','.join(names)}.")
    return Table(path, text, delimiters[0], 0, [str(i + 1) for i in range(uniform_widths[delimiters[0]])])
