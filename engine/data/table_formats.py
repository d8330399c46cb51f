"""The file formats of a table of images: delimited text, JSON Lines, and lines of `path label`."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...export.errors import InputError
from .directories import has_image_suffix, list_visible_entries
from .table_columns import COLUMN_ALIASES
from .tables import MAX_TABLE_BYTES, Table, open_table, read_text

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl")

_METADATA_NAMES = ("_classes.csv", "metadata.jsonl", "metadata.csv")  # Roboflow's and Hugging Face's
_LIST_LINE = re.compile(r"([^\t\"]+?\.\w{2,5}) +([^,;|\s](?:[^,;|\t]*[^,;|\s])?)")


def open_image_table(path: Path, columns: Mapping[str, Sequence[str]]) -> Table:
    """Open the table at `path`, whose header has one of the names in `columns["path"]`, if it has a header."""
    if path.suffix.lower() == ".jsonl":
        return _open_json_lines(path)
    return _open_image_list(path) or open_table(path, columns, ["path"], is_data_cell=has_image_suffix)


def find_metadata_file(directory: Path) -> Path | None:
    """Return the file that labels the images of `directory`, or None if there is none or its subdirectories do."""
    entries = list_visible_entries(directory)
    files = {entry.name.casefold(): entry for entry in entries if entry.name.casefold() in _METADATA_NAMES}
    for path in (files[name] for name in _METADATA_NAMES if name in files):
        if path.name.startswith("_") or any(has_image_suffix(entry.name) for entry in entries):
            return path
        try:
            table = open_image_table(path, COLUMN_ALIASES)
        except InputError:  # beside class directories, it can be about anything
            continue
        if None not in (table.find_column(["file name"]), table.find_column(COLUMN_ALIASES["label"])):
            return path
    return None


def _open_image_list(path: Path) -> Table | None:
    """Return the two columns of a file in which a space separates each image from its label, or None."""
    records = []
    for line_number, line in enumerate(read_text(path, MAX_TABLE_BYTES).split("\n"), start=1):
        if not (line := line.strip()):
            continue
        if (match := _LIST_LINE.fullmatch(line)) and has_image_suffix(match[1]) and not has_image_suffix(line):
            records.append((line_number, list(match.groups())))
        elif records:
            raise InputError(f"{path}: line {line_number} is not an image and its label, as line {records[0][0]} is.")
        else:
            return None
    return Table(path, "", " ", 0, ["1", "2"], records) if records else None


def _open_json_lines(path: Path) -> Table:
    rows: dict[int, dict[str, str]] = {}
    for line_number, line in enumerate(read_text(path, MAX_TABLE_BYTES).split("\n"), start=1):
        if not line.strip():
            continue
        try:
            fields = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}: line {line_number} is not valid JSON ({error}).") from None
        if not isinstance(fields, dict):
            raise InputError(f"{path}: line {line_number} is not a JSON object.")
        rows[line_number] = {key: _format_json_value(value) for key, value in fields.items()}
    names = list(dict.fromkeys(key for row in rows.values() for key in row))
    if len(names) * len(rows) > MAX_TABLE_BYTES:
        raise InputError(f"{path} has {len(names):,} different keys. Give each line the same keys.")
    records = [(line_number, [row.get(name, "") for name in names]) for line_number, row in rows.items()]
    return Table(path, "", "", -1, names, records)


def _format_json_value(value: object) -> str:
    if isinstance(value, list):
        return "|".join(map(str, value))
    return "" if value is None else str(value).strip()
