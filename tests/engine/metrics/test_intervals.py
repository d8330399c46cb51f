import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest

from conceptrt.engine.metrics.intervals import compute_wilson_interval


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers(1, 1000).flatmap(lambda count: st.tuples(st.integers(0, count), st.just(count))))
def test_wilson_interval_matches_scipy_and_contains_the_proportion(counts):
    success_count, trial_count = counts
    low, high = compute_wilson_interval(success_count, trial_count)
    assert (low, high) == pytest.approx(binomtest(success_count, trial_count).proportion_ci(method="wilson"))
    assert 0 <= low <= success_count / trial_count <= high <= 1


def test_wilson_interval_of_no_trials_is_the_unit_interval():
    assert compute_wilson_interval(0, 0) == (0, 1)
