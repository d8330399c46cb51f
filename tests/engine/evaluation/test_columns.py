"""Encoding a table's other columns as features."""

import numpy as np
import pytest

from conceptrt.engine.evaluation.columns import encode_columns


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["0.5", "2", " 3.25", "1e3"], [0.5, 2, 3.25, 1000]),
        (["0,125", "2", "3,250", "4,5"], [0.125, 2, 3.25, 4.5]),
        (["999", "1,200", "12,000.5", "5"], [999, 1200, 12000.5, 5]),
        (["999,5", "1.200,25", "12 000,5", "5"], [999.5, 1200.25, 12000.5, 5]),
        (["1", "2", "3", "4", "Unknown", ""], [1, 2, 3, 4, np.nan, np.nan]),
    ],
)
def test_numeric_column_is_one_feature(cells, expected):
    np.testing.assert_array_equal(encode_columns({"dose": cells}).values.ravel(), expected)


def test_categories_ignore_case_and_empty_cells():
    features = encode_columns({"site": ["Annex", "main", " ANNEX", ""]})
    np.testing.assert_array_equal(features.values.T, [[1, 0, 1, np.nan], [0, 1, 0, np.nan]])
    assert features.describe_rule(0, True, 1) == "whose site is “Annex”"


def test_column_of_identifiers_is_left_out():
    assert encode_columns({"id": [f"case {index}" for index in range(60)]}) is None
