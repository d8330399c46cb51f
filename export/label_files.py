"""Parse class label files. Ambiguous input is an error: no heuristic alters or reorders a label."""

import ast
import csv
import json
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from .errors import ModelError

MAX_FILE_BYTES = 4 * 2**20
_MAX_LITERAL_LENGTH = 2**18  # characters; Python's parser takes hundreds of bytes for each
_MAX_COLUMNS = 100
_DELIMITERS = "\t;|,"
_NUMBER = r"\d(?:\.\d+)?[eE]\+0\d|\d{1,9}(?:\.0+)?"  # also in scientific notation, as NumPy saves it
_INDEX = re.compile(_NUMBER, re.ASCII)
_INDEX_HEADING = re.compile(r"(?i)((class|label|category)[ _]?)?(id|index|idx)")
_LABEL_HEADING = re.compile(r"(?i)((class|label|category|display)[ _]?)?(names?|labels?|class(es)?|category)")
# A comma before a digit is a decimal separator.
_INDEX_FIRST = re.compile(rf'"?(?P<index>{_NUMBER})"? *([\t;|]|,(?!\d)|: )(?P<label>.*)', re.ASCII)
_INDEX_LAST = re.compile(rf'(?P<label>.*)([\t;|]|(?<!\d),) *"?(?P<index>{_NUMBER})"?', re.ASCII)
_LEADING_NUMBER = re.compile(r"(\d{1,9})[.:)]?\s", re.ASCII)
_JSON_START = re.compile(r"\s*(\{|\[\s*([\"'\[\]]|\d+\s*,))")
_LEADING_COMMENTS = re.compile(r"\A(\s*+(#|//).*\n)+")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x1b]|(?<!^n\d{8})\t")  # a tab may follow a WordNet ID
_YAML_NAMES = re.compile(r"""^ *["']?names["']? *:""", re.MULTILINE)
# Darknet's .data, TOML, TensorFlow's .pbtxt and XML, whose lines could equal the classes in number.
_OTHER_CONFIG = re.compile(r"^ *((names|classes|labels) *=|item *\{|<\?xml)", re.MULTILINE)
_FORMAT_HINT = "Give one label a line in class order, or a table headed index,label, or a JSON list"


def read_label_file(path: Path, class_count: int) -> list[str]:
    """Return the labels in `path` in class order. The caller checks their number against `class_count`."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is over {MAX_FILE_BYTES >> 20} MB, the limit for a file of labels")
        text = path.read_text(encoding="utf-8-sig").strip("\n ")
        if "\0" in text:
            raise UnicodeError
        labels = _parse_text(_normalize_text(text), path.suffix.lower(), class_count)
        if label := next(filter(_CONTROL_CHARACTER.search, labels), None):
            raise ValueError(f"the label {label[:60]!r} has a tab or another control character. {_FORMAT_HINT}")
        return list(map(_normalize_text, labels))  # JSON and YAML can escape them
    except UnicodeError as error:
        raise ModelError(f"Can't read the labels in {path}: save the file as UTF-8 text.") from error
    except (OSError, ValueError, csv.Error) as error:
        raise ModelError(f"Can't read the labels in {path}: {error}.") from error


def _normalize_text(text: str) -> str:
    """Return `text` with composed accents, and with ordinary spaces in place of non-breaking ones."""
    return re.sub("[\xa0\u2007\u202f]", " ", unicodedata.normalize("NFC", text))


def _parse_text(text: str, suffix: str, class_count: int) -> list[str]:
    if text.startswith("```"):  # pasted with its Markdown fence
        text = text.partition("\n")[2].removesuffix("```")
    if _JSON_START.match(uncommented := _LEADING_COMMENTS.sub("", text)):
        return parse_json_labels(uncommented)
    if suffix in (".yaml", ".yml") or _YAML_NAMES.search(text):
        return _parse_yaml_labels(text)
    if match := _OTHER_CONFIG.search(text):
        raise ValueError(f"it is a configuration file, with {match[1]!r} in it. {_FORMAT_HINT}")
    return _parse_lines(text, class_count)


def parse_json_labels(text: str) -> list[str]:
    """Parse a list, {index: label}, {label: index} or a config with either, else raise ValueError."""
    data = _parse_json(text)
    if isinstance(data, dict) and isinstance(data.get("id2label"), dict):
        data = _sort_by_index(list(data["id2label"].items()))
    elif isinstance(data, dict) and isinstance(data.get("label2id"), dict):
        data = _sort_by_index([(index, label) for label, index in data["label2id"].items()])
    elif isinstance(data, dict) and isinstance(names := data.get("names"), list | dict):
        data = names if isinstance(names, list) else _parse_pairs(list(names.items()))
    elif isinstance(data, dict):
        data = _parse_pairs(list(data.items()))
    if not isinstance(data, list):
        raise ValueError("expected a list of labels, or an object from class index to label")
    return _check_nonempty([_parse_label(item) for item in data])


def _parse_yaml_labels(text: str) -> list[str]:
    """Parse the `names` of a YOLO data set, or a YAML file that is only a list or an index of labels."""
    try:  # nodes keep duplicate keys, and scalars such as `no` and `007` as they are written
        node = yaml.compose(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"it is not valid YAML ({' '.join(str(error).split())[:200]})") from error
    entries = node.value if isinstance(node, yaml.MappingNode) else []
    fields = _build_unique_dict([(_read_yaml_scalar(key), value) for key, value in entries])
    names = fields.get("names", node)
    if isinstance(names, yaml.SequenceNode):
        labels = [_read_yaml_scalar(item) for item in names.value]
    elif isinstance(names, yaml.MappingNode) and (names is not node or any(map(_INDEX.fullmatch, fields))):
        labels = _parse_pairs([tuple(map(_read_yaml_scalar, pair)) for pair in names.value])
    else:
        raise ValueError("it has no key 'names' with a list of labels, or with a mapping from class index to label")
    if "nc" in fields and _parse_index(count := _read_yaml_scalar(fields["nc"])) != len(labels):
        raise ValueError(f"its nc is {count}, but it has {len(labels)} names")
    return _check_nonempty(labels)


def _read_yaml_scalar(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise ValueError(f"line {node.start_mark.line + 1} has a list or a mapping where text is expected")
    return _parse_label(node.value)


def _parse_json(text: str) -> Any:
    try:
        try:
            return json.loads(text, parse_float=str, object_pairs_hook=_build_unique_dict)
        except json.JSONDecodeError:
            if len(text) > _MAX_LITERAL_LENGTH:
                raise
            return ast.literal_eval(text.strip())  # labels are often distributed as a Python dict literal
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError("it starts like JSON, but isn't") from error


def _build_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(data := dict(pairs)) < len(pairs):
        raise ValueError("one of its keys comes twice")
    return data


def _parse_label(item: Any) -> str:
    if isinstance(item, list) and len(item) == 2 and re.fullmatch(r"n\d{8}", str(item[0])):
        return f"{item[0]} {_parse_label(item[1])}"
    if not isinstance(item, str | int):
        raise ValueError(f"a label is text, unlike {str(item)[:60]}")
    return str(item).encode().decode()  # rejects lone surrogates, which JSON allows but UTF-8 doesn't


def _parse_pairs(pairs: Sequence[Sequence[Any]]) -> list[Any]:
    """Return the labels in class order, from `pairs` in which either element may be the index."""
    orientations = [
        items for items in (pairs, [pair[::-1] for pair in pairs]) if _are_indices([pair[0] for pair in items])
    ]
    zero_based = [items for items in orientations if any(_parse_index(pair[0]) == 0 for pair in items)]
    candidates = [_sort_by_index(items) for items in zero_based or orientations or [pairs]]
    if list(map(str, candidates[0])) != list(map(str, candidates[-1])):
        raise ValueError(f"both sides are numbers that could be the class indices. {_FORMAT_HINT}")
    return candidates[0]


def _parse_lines(text: str, class_count: int) -> list[str]:
    lines = [line.strip(" ") for line in text.split("\n") if line.strip(f'" {_DELIMITERS}')]
    if len(lines) > class_count:
        lines = [line for line in lines if not line.startswith("#")]
    # Find a header, possibly below a title. In a list of `class_count` lines, "class" is a label.
    extra_count = max(len(lines) - class_count, 0)
    for index, line in enumerate(lines[: min(extra_count, 20) or 1]):
        heading_count = sum(
            bool(_INDEX_HEADING.fullmatch(x) or _LABEL_HEADING.fullmatch(x)) for x in _split_cells(line)
        )
        if heading_count > (0 if extra_count else 1):
            rows = lines[index + 1 :]
            return _check_nonempty(_parse_table(line, rows)) if len(rows) == class_count else rows
    if len(lines) == 1 < class_count:
        return _check_nonempty(_split_cells(lines[0].rstrip(_DELIMITERS)))
    return _check_nonempty(_parse_headerless(lines)) if len(lines) == class_count else lines


def _parse_table(header: str, lines: list[str]) -> list[str]:
    headings = _split_cells(header)
    if len(headings) > _MAX_COLUMNS:
        raise ValueError(f"it has more than {_MAX_COLUMNS} columns")
    if len(headings) == 1:
        if _INDEX_HEADING.fullmatch(headings[0]):
            _check_not_indices(lines)
        return [_strip_quotes(line) for line in lines]
    rows = [_split_cells(line, header) for line in lines]
    if ragged := [row for row in rows if any(row[len(headings) :])]:
        raise ValueError(f"the row {ragged[0]} has more cells than the header. Put its label in double quotes")
    columns = [[row[i] if i < len(row) else "" for row in rows] for i in range(len(headings))]
    table = [(heading, cells) for heading, cells in zip(headings, columns, strict=True) if heading or any(cells)]
    labels = [cells for heading, cells in table if _LABEL_HEADING.fullmatch(heading)]
    indices = [cells for heading, cells in table if _INDEX_HEADING.fullmatch(heading)]
    if len(table) == 1:
        return _check_not_indices(table[0][1])
    if len(labels) == len(indices) == 1 and _are_indices(indices[0]):
        return _sort_by_index(list(zip(indices[0], labels[0], strict=True)))
    other_cells = [cell for heading, cells in table if not _LABEL_HEADING.fullmatch(heading) for cell in cells]
    if len(labels) == 1 and not indices and not any(map(_INDEX.fullmatch, other_cells)):  # no column gives an order
        return _check_not_indices(labels[0])
    if len(table) == 2:
        return _parse_pairs(list(zip(table[0][1], table[1][1], strict=True)))
    raise ValueError("it has several columns; head one of them 'index' and one 'label', and no other so")


def _parse_headerless(lines: list[str]) -> list[str]:
    """Parse `lines` as two columns, one of which holds class indices, or else as one label per line."""
    if all(line[-1] in _DELIMITERS for line in lines):  # a spreadsheet's empty columns
        lines = _check_not_indices([line.rstrip(_DELIMITERS) for line in lines])
    if all(line[0] in _DELIMITERS for line in lines):
        lines = _check_not_indices([line.lstrip(_DELIMITERS) for line in lines])
    for pattern in (_INDEX_FIRST, _INDEX_LAST):
        rows = [(row["index"], row["label"].strip()) for line in lines if (row := pattern.fullmatch(line))]
        is_table = pattern is _INDEX_FIRST or _are_indices([index for index, _ in rows])
        if pattern is _INDEX_FIRST and len(lines) > len(rows) > len(lines) / 2:
            outlier = next(line for line in lines if not pattern.fullmatch(line))
            raise ValueError(f"most lines start with a class index, but not {outlier[:60]!r}. {_FORMAT_HINT}")
        if is_table and len(rows) == len(lines):
            labels = [_strip_quotes(label) for label in _sort_by_index(rows)]
            if pattern is _INDEX_LAST and len(set(labels)) < len(labels):
                raise ValueError(f"the numbers could be indices or part of the labels. {_FORMAT_HINT}")
            return labels
    # "2 wheel bike" is a label, but "1 dog" above "0 cat" may mean that the cat comes first.
    numbers = [int(match[1]) for line in lines if (match := _LEADING_NUMBER.match(line))]
    if numbers != sorted(numbers) == list(range(len(lines))):
        raise ValueError(f"the numbers could be indices or part of the labels. {_FORMAT_HINT}")
    return [_strip_quotes(line) for line in lines]


def _split_cells(line: str, header: str = "") -> list[str]:
    delimiter = max(_DELIMITERS, key=(header or line).count)
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _strip_quotes(text: str) -> str:
    """Remove the CSV quoting from `text` if it encloses the whole cell."""
    is_quoted = text[:1] == text[1:][-1:] == '"' and '"' not in text[1:-1].replace('""', "")
    return text[1:-1].replace('""', '"') if is_quoted else text


def _check_nonempty(labels: list[str]) -> list[str]:
    if empty_indices := [index for index, label in enumerate(labels) if not label.strip()]:
        raise ValueError(f"class {empty_indices[0]} has an empty label")
    return labels


def _check_not_indices(cells: list[str]) -> list[str]:
    if _are_indices([_strip_quotes(cell) for cell in cells]):
        raise ValueError("it has class indices, but a missing or empty label column")
    return cells


def _parse_index(cell: Any) -> int | None:
    match = _INDEX.fullmatch(str(cell).strip()) if isinstance(cell, str | int) else None
    return int(number) if match is not None and (number := float(match[0])).is_integer() else None


def _are_indices(cells: Sequence[Any]) -> bool:
    """Return whether `cells` is a permutation of zero-based or one-based class indices."""
    return set(map(_parse_index, cells)) in (set(range(len(cells))), set(range(1, len(cells) + 1)))


def _sort_by_index(pairs: Sequence[Sequence[Any]]) -> list[Any]:
    if not _are_indices([index for index, _ in pairs]):
        raise ValueError(f"its class indices are missing, or have gaps or repeats. {_FORMAT_HINT}")
    return [label for _, label in sorted(pairs, key=lambda pair: _parse_index(pair[0]) or 0)]
