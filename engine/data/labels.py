"""Parsing of an image's label: one class, a set of classes, or the true values of a regressor's outputs."""

import contextlib
import math
import re
from collections.abc import Mapping, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass

import numpy as np

from ...export.errors import InputError
from .classes import ClassNames
from .tables import parse_number

_MISSING_VALUES = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?")
_EMPTY_LABEL_SETS = ("", "[]", "none", "no finding")
_INDICATOR_WORDS = {"": 0, "false": 0, "no": 0, "true": 1, "yes": 1}
_SEPARATORS = (r"\|", ";", r",(?!0+$)|(?<!\d),", r"\s+")  # "1,0" may be the number 1


@dataclass(frozen=True, slots=True)
class Label:
    """The classes of an image or, for a regressor, the outputs whose `values` aren't NaN."""

    class_indices: frozenset[int]
    values: tuple[float, ...] | None = None
    is_uncertain: bool = False


def parse_label(label: object, classes: ClassNames) -> Label:
    """Parse a class's name or index, several of them (also as text such as "a|b"), or a vector of indicators."""
    label = label.tolist() if isinstance(label, np.ndarray) else label
    if isinstance(label, Label):
        return label
    if classes.is_regression:
        values = label if isinstance(label, list | tuple) else [label]
        if len(values) != len(classes):
            raise InputError(
                f"An image has {len(values)} target values, but the model's output count is {len(classes)}."
            )
        return _parse_values(dict(enumerate(map(str, values))), classes)
    if isinstance(label, list | tuple) and len(label) == len(classes) and all(value in (0, 1) for value in label):
        return Label(frozenset(np.flatnonzero(label).tolist()))
    if isinstance(label, list | tuple | AbstractSet):
        return Label(frozenset(map(classes.resolve_index, label)))
    if isinstance(label, str) and classes.find_index(label) is None:
        return Label(_split_labels(label, classes))
    return Label(frozenset([classes.resolve_index(label)]))


def parse_output_cells(cells: Mapping[int, str], classes: ClassNames) -> Label:
    """Parse a row's `cells` by output index: indicators for a classifier, or numbers for a regressor."""
    if classes.is_regression:
        return _parse_values(cells, classes)
    indicators = {index: parse_indicator(cell) for index, cell in cells.items()}
    for index, indicator in indicators.items():
        if indicator is None:
            raise InputError(f"The value for {classes.get_name(index)!r} is {cells[index]!r}, but must be 0 or 1.")
    indices = frozenset(index for index, indicator in indicators.items() if indicator == 1)
    if len(cells) == 1 and len(classes) == 2 and not classes.is_multilabel and not indices and all(cells.values()):
        indices = frozenset({0, 1} - cells.keys())
    return Label(indices, is_uncertain=-1 in indicators.values())


def parse_indicator(cell: str) -> int | None:
    """Return 1 for present, 0 for absent or empty, -1 for uncertain, and None if `cell` is none of those."""
    with contextlib.suppress(ValueError):
        if (number := float(cell.replace(",", "."))) in (-1, 0, 1):
            return int(number)
    return _INDICATOR_WORDS.get(cell.casefold())


def get_skip_reason(label: Label, classes: ClassNames) -> str | None:
    """Return why an image with `label` can't be used with a model of `classes`, or None."""
    if label.is_uncertain:
        return "one of its labels is uncertain (-1)"
    if classes.is_multilabel:
        return None
    if not label.class_indices:
        return "it has no target value" if classes.is_regression else "it has none of the model's classes"
    if len(label.class_indices) > 1 and not classes.is_regression:
        return "it has several labels, and the model predicts only one"
    return None


def _split_labels(text: str, classes: ClassNames) -> frozenset[int]:
    if classes.is_multilabel and text.casefold() in _EMPTY_LABEL_SETS:
        return frozenset()
    listed = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    for separator in _SEPARATORS:
        names: Sequence[str] = [name for part in re.split(separator, listed) if (name := part.strip(" '\""))]
        if len(names) > 1 and separator == _SEPARATORS[0]:  # no label holds this one, so an error can name the part
            return frozenset(map(classes.resolve_index, names))
        with contextlib.suppress(InputError):
            if names:
                return frozenset(map(classes.resolve_index, names))
    return frozenset([classes.resolve_index(text)])


def _parse_values(cells: Mapping[int, str], classes: ClassNames) -> Label:
    values = {
        index: parse_number(cell, f"The value for {classes.get_name(index)!r}")
        for index, cell in cells.items()
        if cell.casefold() not in _MISSING_VALUES
    }
    return Label(frozenset(values), tuple(values.get(index, math.nan) for index in range(len(classes))))
