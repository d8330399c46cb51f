import numpy as np
import pytest

from conceptrt.engine.metrics.paired import compute_paired_interval


def test_independent_rows_give_the_interval_of_bonett_and_price():
    first, second = np.repeat([[1, 1, 0, 0], [1, 0, 1, 0]], [50, 4, 16, 30], axis=1) > 0
    gained, lost = 17 / 102, 5 / 102
    margin = 1.959964 * np.sqrt((gained + lost - (gained - lost) ** 2) / 102)
    expected = (gained - lost - margin, gained - lost + margin)
    assert compute_paired_interval(first, second, np.arange(100)) == pytest.approx(expected)


def test_copies_do_not_narrow_the_interval():
    first, second = np.random.default_rng(0).random((2, 40)) < 0.7
    copies = (np.repeat(values, 9) for values in (first, second, np.arange(40)))
    assert compute_paired_interval(*copies) == pytest.approx(compute_paired_interval(first, second, np.arange(40)))


def test_interval_covers_the_difference_of_grouped_outcomes():
    rng, covered = np.random.default_rng(0), []
    for _ in range(400):
        group_ids = np.repeat(np.arange(40), rng.integers(1, 8, 40))
        first, second = (rng.random((2, 40))[:, group_ids] < [[0.8], [0.9]]) ^ (rng.random((2, len(group_ids))) < 0.1)
        low, high = compute_paired_interval(first, second, group_ids)
        covered.append(low <= 0.08 <= high)
    assert 0.92 < np.mean(covered) < 0.99
