"""The significance tests against their definitions, since SciPy implements them."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conceptrt.engine.metrics.hypotheses import adjust_p_values, compute_signed_rank_p_value


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.floats(1e-4, 1) | st.sampled_from([0.0, 0.05, 1.0]), max_size=30))
def test_q_value_is_the_lowest_false_discovery_rate_that_rejects(p_values):
    def estimate_fdr(threshold):
        return threshold * len(p_values) / sum(p <= threshold for p in p_values)

    expected = [min(estimate_fdr(threshold) for threshold in p_values if threshold >= p) for p in p_values]
    assert adjust_p_values(p_values) == pytest.approx(expected)


@pytest.mark.parametrize("count", [1, 2, 5, 12])
def test_signed_rank_p_value_matches_enumeration_of_signs(count):
    differences = np.random.default_rng(count).normal(0.3, size=count)
    ranks = np.abs(differences).argsort().argsort() + 1
    null_sums = np.array(list(itertools.product((0, 1), repeat=count))) @ ranks
    assert compute_signed_rank_p_value(differences) == pytest.approx(np.mean(null_sums >= ranks[differences > 0].sum()))


@pytest.mark.parametrize(
    ("differences", "expected"),
    [([], 1), ([0] * 20, 1), ([0, 0, 1, 2], 1 / 4), ([-1, 1], 3 / 4), ([1, -1, 1], 5 / 8), ([-3, -3], 1)],
)
def test_signed_rank_drops_zeros_and_breaks_ties_conservatively(differences, expected):
    assert compute_signed_rank_p_value(np.array(differences, np.float32)) == pytest.approx(expected)


def test_tiny_signed_rank_p_value_does_not_round_to_zero():
    assert compute_signed_rank_p_value(np.ones(100)) == pytest.approx(2.0**-100, rel=1e-9, abs=0)
