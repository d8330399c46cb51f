"""The other columns of a table of images, as features for the slice search."""

import contextlib
import re
from collections.abc import Mapping, Sequence

import numpy as np

from .slices import FeatureSet

_MAX_CATEGORY_COUNT = 50
_THOUSANDS_PATTERN = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")


def encode_columns(columns: Mapping[str, Sequence[str]]) -> FeatureSet | None:
    """Return a feature for each numeric column, and for each value of the others, or None if there is none.

    Text is compared regardless of case, and an empty cell is a missing value. A column of identifiers is left out.
    """
    features: dict[tuple[str, str | None], np.ndarray] = {}
    for name, cells in columns.items():
        keys = np.array([cell.strip().casefold() for cell in cells])
        categories, first_rows = np.unique(keys, return_index=True)
        if len(categories) > 3 and (numbers := _parse_numbers(keys)) is not None:
            features[name, None] = numbers
        elif len(categories) <= _MAX_CATEGORY_COUNT:
            for category, row in zip(categories, first_rows.tolist(), strict=True):
                features[name, cells[int(row)].strip()] = np.where(keys == "", np.nan, keys == category)
    features = {key: values for key, values in features.items() if key[1] != ""}
    keys_by_column = list(features)

    def describe_rule(column: int, is_above: bool, threshold: float) -> str:
        name, category = keys_by_column[column]
        if category is None:
            return f"whose {name} is {'above' if is_above else 'below'} {threshold:.4g}"
        return f"whose {name} {'is' if is_above else 'is not'} “{category}”"

    return FeatureSet("column", np.column_stack(list(features.values())), describe_rule) if features else None


def _parse_numbers(cells: np.ndarray) -> np.ndarray | None:
    """Return `cells` as floats, with NaN for text such as "unknown", or None if they are mostly text.

    Commas separate thousands if each one is placed so, and are decimal commas otherwise.
    """
    has_thousands = all(_THOUSANDS_PATTERN.fullmatch(cell) for cell in cells if "," in cell and cell[-1].isdigit())
    numbers = np.full(len(cells), np.nan)
    for index, cell in enumerate(cells.tolist()):
        with contextlib.suppress(ValueError):
            separator = "," if has_thousands or "," not in cell else "."
            numbers[index] = float("".join(cell.replace(separator, "").split()).replace(",", "."))
    is_number = np.isfinite(numbers)
    is_numeric = len(set(cells[is_number])) > len(set(cells[~is_number]))
    return np.where(is_number, numbers, np.nan) if is_numeric else None
