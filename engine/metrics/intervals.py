"""Confidence intervals for proportions and ratios."""

from math import sqrt

import numpy as np
from scipy.special import ndtri, stdtrit

_Z = float(ndtri(0.975))


def compute_wilson_interval(success_count: float, trial_count: float) -> tuple[float, float]:
    """Return the 95% Wilson score interval of a proportion, or (0, 1) if `trial_count` is 0.

    Every audit calls this, so it avoids `scipy.stats`, which takes half a second to import.

    >>> [round(bound, 3) for bound in compute_wilson_interval(8, 10)]
    [0.49, 0.943]
    """
    if not 0 <= success_count <= trial_count:
        raise ValueError(f"success_count = {success_count} must be between 0 and trial_count = {trial_count}.")
    if trial_count == 0:
        return 0.0, 1.0
    center = (success_count + _Z**2 / 2) / (trial_count + _Z**2)
    margin = _Z * sqrt(success_count * (trial_count - success_count) / trial_count + _Z**2 / 4) / (trial_count + _Z**2)
    # At a proportion of 0 or 1, rounding error would put the observed value just outside its interval.
    return (center - margin if success_count else 0.0, center + margin if success_count < trial_count else 1.0)


def compute_grouped_interval(successes: np.ndarray, group_ids: np.ndarray) -> tuple[float, float]:
    """Return the 95% Wilson interval of the mean of boolean `successes`, of which those in one group are dependent.

    The number of trials is the effective one, by the variance between groups. Where that is 0, it is the group count.
    """
    groups, rate = np.unique(group_ids, return_inverse=True)[1], float(successes.mean())
    squared_residuals = np.square(np.bincount(groups, successes - rate)).sum()
    count = (
        min(rate * (1 - rate) * len(groups) ** 2 / squared_residuals, len(groups))
        if squared_residuals > 1e-9
        else groups.max() + 1
    )
    return compute_wilson_interval(rate * float(count), float(count))


def compute_ratio_interval(
    numerators: np.ndarray, denominators: np.ndarray, group_ids: np.ndarray, max_ratio: float = 1
) -> tuple[float, float] | None:
    """Return the 95% interval, within 0..`max_ratio`, of the ratio of two sums, or None if the groups are too few."""
    groups = np.unique(group_ids, return_inverse=True)[1]
    numerators, denominators = np.bincount(groups, numerators), np.bincount(groups, denominators)
    if (count := np.count_nonzero(denominators)) < 2:
        return None
    ratio = numerators.sum() / denominators.sum()
    error = np.sqrt(np.square(numerators - ratio * denominators).sum() * count / (count - 1)) / denominators.sum()
    margin = stdtrit(count - 1, 0.975) * error
    return float(max(ratio - margin, 0)), float(min(ratio + margin, max_ratio))


def compute_fieller_intervals(
    numerators: np.ndarray, denominators: np.ndarray, group_ids: np.ndarray, alpha: float
) -> np.ndarray | None:
    """Return Fieller's 1 - `alpha` intervals for ratios of means, shape (ratio_count, 2).

    `numerators` has shape (row_count, ratio_count); `denominators` and `group_ids` have shape (row_count,).
    The rows of one group count as one sample. Return None if the mean denominator isn't significantly
    positive, since the ratios are then meaningless.
    """
    membership = group_ids == np.unique(group_ids)[:, None]
    numerators, denominators, group_count = membership @ numerators, membership @ denominators, len(membership)
    numerator_mean, denominator_mean = numerators.mean(axis=0), denominators.mean()
    scale = stdtrit(group_count - 1, 1 - alpha / 2) ** 2 / (group_count * (group_count - 1))
    # Solve a * r**2 - 2 * b * r + c <= 0: the ratios r for which the mean of (numerators - r * denominators)
    # is within its margin of error of zero.
    a = denominator_mean**2 - scale * np.sum((denominators - denominator_mean) ** 2)
    if not (denominator_mean > 0 and a > 0):
        return None
    b = numerator_mean * denominator_mean - scale * (denominators - denominator_mean) @ (numerators - numerator_mean)
    c = numerator_mean**2 - scale * np.sum((numerators - numerator_mean) ** 2, axis=0)
    sqrt_discriminant = np.sqrt(np.maximum(b**2 - a * c, 0))
    return np.column_stack([b - sqrt_discriminant, b + sqrt_discriminant]) / a
