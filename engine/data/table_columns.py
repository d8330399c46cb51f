"""Detection of the path, label and group columns of an image table. Ambiguity raises an error."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from ...export.errors import InputError
from .classes import ClassNames
from .labels import parse_indicator
from .path_groups import parse_directory_level
from .tables import Table, normalize_column_name

NO_COLUMN = "none"
COLUMN_ALIASES = {
    "path": (
        *("path", "file", "file name", "file path", "image", "image path", "photo"),
        *("img path", "image file", "image name", "img", "image id", "image index"),
    ),
    "label": ("label", "class", "class name", "category", "target"),
    "group": ("group", "group id", "patient", "patient id", "subject", "subject id"),
}

_MAX_INSPECTED_CELLS = 2_000_000
_MIN_GROUP_COUNT = 5  # fewer distinct values, such as sexes or train and test, couldn't fill the splits
_MIN_CODE_COUNT = 10
_IDENTIFIER_WORDS = re.compile(r"\b(id|uid|uuid|no|nr|num|number|mrn)$")
_ENTITY_WORDS = re.compile(r"group|patient|subject|case|study|person|lesion|slide|video|serial|(?<!val)id$")
_ATTRIBUTE_WORDS = re.compile(
    r"\b(age|sex|gender|race|type|kind|grade|stage|size|width|height|weight|area|count|score|year|month|hour|fold"
    r"|split|view|position|site|location|description|status|exposure|resolution|colou?r)s?\b"
)
_DECIMAL_PATTERN = re.compile(r"-?\d*[.,]\d*[1-9]\d*")
_THOUSANDS_PATTERN = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_UNIT_PATTERN = re.compile(r"\s*[(\[][^()\[\]]*[)\]]$")
_CODE_PATTERN = re.compile(r"[^\W\d]\D*\d.*")  # such as P017

_Column = Sequence[str]


@dataclass(frozen=True)
class TableColumns:
    """The index or None of the column for each role (path, label and group).

    If the labels have a column for each of the model's outputs instead, `outputs` maps the output's index to it.
    """

    roles: dict[str, int | None]
    outputs: dict[int, int]

    @property
    def used_indices(self) -> set[int | None]:
        return {*self.roles.values(), *self.outputs.values()}


def resolve_columns(table: Table, requested: Mapping[str, str | None], classes: ClassNames | None) -> TableColumns:
    """Return the columns of `table`. If `classes` is None, only the path column matters.

    `requested` maps roles to user-specified column names.
    """
    listed = _find_listed_columns(table, requested["label"])
    indices = {
        role: None if role == "label" and listed else _find_role_column(table, role, requested[role])
        for role in COLUMN_ALIASES
    }
    # A column that the user assigned to one role is not auto-detected for another.
    assigned = {indices[role] for role in COLUMN_ALIASES if requested[role] is not None}
    indices = {role: None if requested[role] is None and i in assigned else i for role, i in indices.items()}
    if indices["path"] is None:
        raise InputError(f"{table.path} has no column of images. Name it with `path_column`.")
    if classes is None:
        return TableColumns(indices, {})
    records = islice(table.iter_records(), _MAX_INSPECTED_CELLS // len(table.column_names) + 1)
    cells: list[_Column] = list(zip(*(row for _, row in records), strict=True))
    if requested["label"] is None:
        unused = [index for index in range(len(cells)) if index not in indices.values()]
        outputs = _match_outputs(table, unused, cells, classes)
        if not classes.is_regression and (indices["label"] is not None or len(outputs) < 2):
            outputs = {}
    else:
        outputs = _match_requested_outputs(table, listed or [indices["label"]], cells, classes)
    columns = TableColumns(indices | {"label": None} if outputs else indices, outputs)
    _check_ambiguity(table, columns, cells, requested, classes)
    for index in (columns.roles["label"], *outputs.values()) if classes.is_regression else ():
        if index is not None:
            _check_decimal_points(table, index, cells[index])
    return columns


def _find_listed_columns(table: Table, name: str | None) -> list[int | None]:
    """Return the indices of the columns in `name` if it is a list separated by commas, and otherwise []."""
    if name is None or "," not in name or table.find_column([name]) is not None:
        return []
    return [_find_role_column(table, "label", part.strip()) for part in name.split(",")]


def _match_outputs(table: Table, indices: Sequence[int], cells: list[_Column], classes: ClassNames) -> dict[int, int]:
    """Return those of the columns `indices` that are named after an output and hold its values, by output index."""
    outputs: dict[int, int] = {}
    for index in indices if table.header_line else ():
        name, output = table.column_names[index], None
        with contextlib.suppress(InputError):  # the name of several classes
            matches = (classes.find_index(text) for text in (name, _UNIT_PATTERN.sub("", name)) if text)
            output = next((match for match in matches if match is not None), None)
        if output is not None and outputs.setdefault(output, index) != index:
            raise InputError(f"{table.path} has more than one column for {classes.get_name(output)!r}. Keep one.")
    # Columns of probabilities aren't labels. Beside an indicator column, their values are reported as errors.
    return outputs if classes.is_regression or any(_is_indicator_column(cells[i]) for i in outputs.values()) else {}


def _match_requested_outputs(
    table: Table, requested: Sequence[int | None], cells: list[_Column], classes: ClassNames
) -> dict[int, int]:
    """Match the `requested` columns to outputs by name or else in order. Return {} for one column of labels."""
    indices = [index for index in requested if index is not None]
    outputs = _match_outputs(table, indices, cells, classes)
    if len(outputs) == len(indices) or (len(indices) == 1 and not classes.is_regression):
        return outputs
    if len(indices) != len(classes):
        raise InputError(
            f"`label_column` must list columns that are named after the model's outputs, or one column for each of "
            f"its {len(classes)} outputs, in order and separated by commas."
        )
    return dict(enumerate(indices))


def _is_indicator_column(column: _Column) -> bool:
    """A few other values are errors in such a column, which are reported with their line numbers."""
    return 2 * sum(parse_indicator(cell) is None for cell in column) < sum(map(bool, column)) or not any(column)


def _check_decimal_points(table: Table, index: int, column: _Column) -> None:
    """Raise `InputError` if the points in `column` could separate thousands, as they do beside a decimal comma."""
    numbers = [cell for cell in column if "." in cell]
    uses_decimal_comma = table.delimiter == ";" or any("," in cell for cell in column)
    if numbers and uses_decimal_comma and all(map(_THOUSANDS_PATTERN.fullmatch, numbers)):
        raise InputError(
            f"The column {table.column_names[index]!r} of {table.path} has {numbers[0]!r}, where the point could be "
            "a decimal or a thousands separator. Write it without one, or with more digits after the point."
        )


def _check_ambiguity(
    table: Table, columns: TableColumns, cells: list[_Column], requested: Mapping[str, str | None], classes: ClassNames
) -> None:
    """Raise `InputError` if an unused column could hold the labels or the groups, and the user named none."""
    indices = columns.roles
    labels, groups = (None if (i := indices[role]) is None else cells[i] for role in ("label", "group"))
    if columns.outputs:
        labels = list(map("|".join, zip(*(cells[index] for index in columns.outputs.values()), strict=True)))
    is_exact = indices["label"] is not None and normalize_column_name(table.column_names[indices["label"]]) == "label"
    candidates: dict[str, list[int]] = {"label": [], "group": []}
    for index, (name, column) in enumerate(zip(table.column_names, cells, strict=True)):
        if index in columns.used_indices:
            continue
        if requested["label"] is None and not is_exact and _is_label_candidate(name, column, labels, classes):
            candidates["label"].append(index)
        if requested["group"] is None and _is_group_candidate(name, column, labels, groups):
            candidates["group"].append(index)
    ambiguous_roles = [role for role in candidates if candidates[role]]
    if messages := [_format_ambiguity(table, role, indices[role], candidates[role]) for role in ambiguous_roles]:
        raise InputError(" ".join([f"It isn't clear which columns of {table.path} to use.", *messages]))


def _find_role_column(table: Table, role: str, name: str | None) -> int | None:
    if name is None:
        column_number = list(COLUMN_ALIASES).index(role) + 1
        return table.find_column(COLUMN_ALIASES[role] if table.header_line else [str(column_number)])
    if name.strip().casefold() in ("", NO_COLUMN):
        return None
    if (index := table.find_column([name])) is None and not (role == "group" and parse_directory_level(name)):
        available = _format_column_names(table.column_names)
        raise InputError(f"{table.path} has no column {name!r}, which `{role}_column` names. It has {available}.")
    return index


def _is_label_candidate(name: str, column: _Column, labels: _Column | None, classes: ClassNames) -> bool:
    name, values = normalize_column_name(name), set(column) - {""}
    if classes.is_regression:
        return labels is None and any(re.fullmatch(r"[-+.,\d]+", value) for value in values)
    if labels is None:
        return _has_duplicates(column) or "label" in name or any(_is_class_name(value, classes) for value in values)
    if not values or _is_same_partition(column, labels):
        return False
    has_label_name = "label" in name or name in map(normalize_column_name, COLUMN_ALIASES["label"])
    return has_label_name or all(not value.isdigit() and _is_class_name(value, classes) for value in values)


def _is_group_candidate(name: str, column: _Column, labels: _Column | None, groups: _Column | None) -> bool:
    """Return whether `column` groups images that could otherwise be assigned to different splits."""
    if not _has_duplicates(column) or (labels is not None and _is_same_partition(column, labels)):
        return False
    values = set(column) - {""}
    words = " ".join(re.findall(r"[A-Z]+(?![a-z])|[^\W\d_][^\W\d_A-Z]*", name)).casefold()
    is_identifier = _IDENTIFIER_WORDS.search(words) is not None
    if not is_identifier and (_ATTRIBUTE_WORDS.search(words) or len(values) < _MIN_GROUP_COUNT):
        return False
    is_identifier |= _ENTITY_WORDS.search(words) is not None
    if groups is not None and any(groups):
        pairs = {(value, group or row) for row, (value, group) in enumerate(zip(column, groups, strict=True)) if value}
        return is_identifier and len(pairs) > len(values)
    if is_identifier or any(map(_DECIMAL_PATTERN.fullmatch, values)):
        return is_identifier
    # A category has few values with many images each. Identifiers are many, or look like codes.
    has_small_groups = len(values) ** 2 > sum(map(bool, column))
    if all(map(_CODE_PATTERN.fullmatch, values)):
        return has_small_groups or len(values) >= _MIN_CODE_COUNT
    return has_small_groups and len(values) >= _MIN_CODE_COUNT


def _has_duplicates(column: _Column) -> bool:
    nonempty = [value for value in column if value]
    return len(set(nonempty)) < len(nonempty)


def _is_same_partition(first: _Column, second: _Column) -> bool:
    """Return whether the values of two columns correspond one-to-one, like class names and class indices."""
    return len(set(first)) == len(set(second)) == len(set(zip(first, second, strict=True)))


def _is_class_name(value: str, classes: ClassNames) -> bool:
    try:
        return classes.find_index(value) is not None
    except InputError:  # `value` matches several classes
        return True


def _format_ambiguity(table: Table, role: str, detected: int | None, alternatives: list[int]) -> str:
    candidates = _format_column_names([table.column_names[i] for i in (detected, *alternatives) if i is not None])
    if role == "label":
        return (
            f"The label could be in {candidates}: name it with `label_column`, or use the model's "
            f'predictions with `label_column="{NO_COLUMN}"`.'
        )
    return (
        f"Groups of related images, such as a patient's, could be marked in {candidates}: name that column "
        f'with `group_column`, or pass `group_column="{NO_COLUMN}"` if the images are independent.'
    )


def _format_column_names(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:20]) + (" and more" if len(names) > 20 else "")
