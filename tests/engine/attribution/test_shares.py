"""The confidence intervals of attribution shares, in simulation."""

import numpy as np
import pytest
from scipy import stats

from conceptrt.engine.attribution import shares
from conceptrt.engine.attribution.pasting import ImagePair, ShapleySamples
from conceptrt.engine.attribution.shares import estimate_shares, measure_shares
from conceptrt.engine.metrics.intervals import compute_fieller_intervals


@pytest.fixture
def measure_values(monkeypatch):
    """Return a function that runs `measure_shares` on pairs whose Shapley values are given."""

    def sample_values(context, class_index, pairs, *_):
        return ShapleySamples(np.array([pair.image for pair in pairs]), np.zeros((len(pairs), 2, 2)))

    def measure_values(values, group_ids):
        pairs = [ImagePair(row, None, group_id) for row, group_id in zip(values, group_ids, strict=True)]
        return measure_shares(None, 0, pairs, lambda rows: [np.ones((1, 1), bool)] * len(rows))

    monkeypatch.setattr(shares, "sample_model_shapley_values", sample_values)
    return measure_values


@pytest.mark.parametrize(("noise", "expected_size"), [(0.01, 24), (5, 80)])
def test_error_rate_is_divided_among_players_and_interim_analyses(measure_values, noise, expected_size):
    first_values = np.random.default_rng(0).normal(0.7, noise, 80)
    measurement = measure_values(np.column_stack([first_values, 1 - first_values]), list(map(str, range(80))))
    assert len(measurement.logits) == expected_size
    expected = stats.ttest_1samp(first_values[:expected_size], 0).confidence_interval(1 - 0.05 / (2 * 3))
    assert measurement.estimate.intervals[0] == pytest.approx(expected)


@pytest.mark.parametrize("group_size", [1, 4])
def test_intervals_have_joint_coverage_under_early_stopping(measure_values, group_size):
    rng, true_shares = np.random.default_rng(0), np.array([0.45, 0.3, 0.15, 0.05, 0.05, 0])
    group_ids = (np.arange(80) // group_size).astype(str)
    is_covered, is_false_positive, final_sizes = [], [], []
    for _ in range(400):
        # Totals vary by image, values are skewed and often zero, and the images of a group are correlated.
        scales = rng.gamma(2, 0.5, (80 // group_size, 6)) * (rng.random((80 // group_size, 6)) < 0.8)
        group_values = scales * true_shares + rng.normal(0, 0.08, scales.shape)
        values = np.repeat(group_values, group_size, 0) * rng.gamma(9, 1, (80, 1))
        measurement = measure_values(values, group_ids)
        low, high = measurement.estimate.intervals.T
        final_sizes.append(len(measurement.logits))
        is_covered.append(np.all((low <= true_shares) & (true_shares <= high)))
        is_false_positive.append((low[3:] > 0.05).any())
    assert np.mean(is_covered) >= 0.95
    assert np.mean(is_false_positive) <= 0.025
    assert len(set(final_sizes)) > 1 or group_size > 1


def test_constant_total_gives_the_t_interval():
    values = np.random.default_rng(0).normal(size=(12, 1))
    expected = stats.ttest_1samp(values[:, 0] / 2, 0).confidence_interval(0.9)
    assert compute_fieller_intervals(values, np.full(12, 2.0), np.arange(12), 0.1)[0] == pytest.approx(expected)


def test_too_few_groups_give_no_intervals():
    values = np.random.default_rng(0).normal(size=(40, 3)) + 9
    estimate = estimate_shares(values, values.sum(axis=1), list("abcd") * 10)
    assert estimate.intervals is None
    assert "too few independent images" in estimate.failure_reason


def test_insignificant_total_gives_no_intervals():
    values = np.random.default_rng(0).normal(size=(40, 3))
    estimate = estimate_shares(values, values.sum(axis=1), list(map(str, range(40))))
    assert estimate.intervals is None
    assert "doesn't clearly favour" in estimate.failure_reason
