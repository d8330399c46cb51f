"""The slice search on plain arrays."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from conceptrt.engine.evaluation.columns import encode_columns
from conceptrt.engine.evaluation.slice_search import search_slice
from conceptrt.engine.metrics.hypotheses import compute_fisher_p_value
from conceptrt.engine.metrics.intervals import compute_grouped_interval


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=60))
def test_fisher_p_value_matches_scipy(rows):
    is_inside, is_error = np.array(rows).T
    table = [[np.sum(side & outcome) for outcome in (is_error, ~is_error)] for side in (is_inside, ~is_inside)]
    assert compute_fisher_p_value(is_inside, is_error) == pytest.approx(stats.fisher_exact(table, "greater").pvalue)


@pytest.mark.parametrize("sign", [1, -1])
def test_search_finds_planted_threshold(sign):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(400, 30))
    is_error = rng.random(400) < np.where(sign * features[:, 7] > 1.3, 0.8, 0.03)
    rule = search_slice(features, is_error, is_error + rng.random(400), np.arange(400), rng)
    assert (rule.column, rule.sign, rule.p_value < 1e-6) == (7, sign, True)
    assert rule.threshold == pytest.approx(1.3, abs=0.3)


@pytest.mark.parametrize("group_size", [1, 6])
def test_random_errors_rarely_give_a_slice(group_size):
    rng, group_ids, p_values = np.random.default_rng(0), np.arange(300) // group_size, []
    for _ in range(200):
        # The images of a group are near-duplicates, with the same features and the same outcome.
        features, is_error = rng.normal(size=(300, 20))[group_ids], (rng.random(300) < 0.2)[group_ids]
        p_values.append(search_slice(features, is_error, is_error + rng.random(300), group_ids, rng).p_value)
    assert np.mean(np.array(p_values) <= 0.05) <= 0.05


def test_rows_of_few_large_groups_all_count():
    rng, group_ids = np.random.default_rng(0), np.arange(600) // 20
    sizes = rng.random((600, 1))
    is_error = rng.random(600) < np.where(sizes[:, 0] < 0.4, 0.6, 0.2)
    assert search_slice(sizes, is_error, is_error * 1.0, group_ids, rng).p_value < 0.01


def test_missing_values_are_outside_the_slice():
    features = np.repeat([[1.0], [0.0], [np.nan]], 40, axis=0)
    is_error = np.arange(120) < 40
    rule = search_slice(features, is_error, is_error * 1.0, np.arange(120), np.random.default_rng(0))
    assert np.array_equal(rule.compute_margins(features) >= 0, is_error)


def test_constant_features_give_no_rule():
    is_error = np.arange(40) < 10
    assert search_slice(np.ones((40, 2)), is_error, is_error * 1.0, np.arange(40), np.random.default_rng(0)) is None


def test_columns_ignore_case_and_read_decimal_commas():
    features = encode_columns({"site": ["North", " north", "South", ""], "age": ["1,5", "2.5", "30", "NA"]})
    np.testing.assert_equal(features.values.T, [[1, 1, 0, np.nan], [0, 0, 1, np.nan], [1.5, 2.5, 30, np.nan]])
    assert features.describe_rule(1, True, 0.5) == "whose site is “South”"


def test_identifier_column_is_not_a_feature():
    assert encode_columns({"id": [f"scan-{index}" for index in range(100)]}) is None


def test_grouped_interval_of_independent_images_is_wilsons():
    expected = stats.binomtest(30, 40).proportion_ci(method="wilson")
    assert compute_grouped_interval(np.arange(40) < 30, np.arange(40)) == pytest.approx(expected)


@pytest.mark.parametrize("success_count", [30, 40])
def test_grouped_interval_counts_copies_once(success_count):
    successes = np.arange(40) < success_count
    with_copies = compute_grouped_interval(np.repeat(successes, 5), np.repeat(np.arange(40), 5))
    assert with_copies == pytest.approx(compute_grouped_interval(successes, np.arange(40)))
