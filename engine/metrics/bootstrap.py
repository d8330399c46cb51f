"""Bayesian bootstrap intervals, over groups of images, for per-class scores and their mean."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

_RESAMPLE_COUNT = 1000
_RESAMPLE_BATCH_SIZE = 50

ScoreFunction = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
"""Maps (group_weights, success_weights, failure_weights) to scores, shape (class_count, prior_count, sample_count).

`group_weights` has shape (group_count, sample_count). The other two, of shape (prior_count, sample_count), are the
weights of one perfect and one failed pseudo-observation in each class. A class without data has the score NaN.
"""


@dataclass(frozen=True)
class ClassScores:
    """A score for each class and their mean, with 95% intervals. NaN marks a class without data."""

    values: np.ndarray
    """Shape (class_count,)."""
    intervals: np.ndarray
    """Shape (class_count, 2)."""
    mean: float
    """The mean over the classes with data, or NaN if there are none."""
    mean_interval: tuple[float, float]


def estimate_class_scores(compute_scores: ScoreFunction, group_count: int, rng: np.random.Generator) -> ClassScores:
    """Evaluate `compute_scores` with unit weights, and with exponential random weights for the intervals.

    Unlike resampling with replacement, random weights never drop a rare class from the mean. The lower bound adds
    a failed pseudo-observation and the upper bound a perfect one, so a few perfect images can't give the interval
    (1, 1). For a proportion, this is the Clopper-Pearson interval. For the mean, the classes share one
    pseudo-observation.
    """
    values = compute_scores(np.ones((group_count, 1)), np.zeros((1, 1)), np.zeros((1, 1)))[:, 0, 0]
    has_data = ~np.isnan(values)
    if not has_data.any():
        return ClassScores(values, np.full((len(values), 2), np.nan), np.nan, (np.nan, np.nan))
    # The priors are: a class's lower and upper bound, then the mean's.
    prior_scales = np.array([[1], [1], [1 / has_data.sum()], [1 / has_data.sum()]])
    is_upper = np.array([[False], [True], [False], [True]])
    batches = []
    for _ in range(_RESAMPLE_COUNT // _RESAMPLE_BATCH_SIZE):
        weights = rng.standard_exponential((group_count + 1, _RESAMPLE_BATCH_SIZE))
        prior_weights = prior_scales * weights[-1]
        batches.append(compute_scores(weights[:-1], prior_weights * is_upper, prior_weights * ~is_upper))
    samples = np.concatenate(batches, axis=-1)[has_data]
    intervals = np.full((len(values), 2), np.nan)
    intervals[has_data] = _compute_bounds(values[has_data], samples[:, 0], samples[:, 1])
    mean = values[has_data].mean()
    low, high = _compute_bounds(mean, samples[:, 2].mean(axis=0), samples[:, 3].mean(axis=0)).tolist()
    return ClassScores(values, intervals, float(mean), (low, high))


def estimate_differences(
    first: ScoreFunction, second: ScoreFunction, group_count: int, rng: np.random.Generator
) -> ClassScores:
    """Return `second` minus `first`, two models' scores on the same groups, with paired intervals.

    Each bound adds a pseudo-observation that one model gets right and the other wrong, so that one changed object is
    not significant. Both functions must list the same classes.
    """

    def compute_differences(
        weights: np.ndarray, success_weights: np.ndarray, failure_weights: np.ndarray
    ) -> np.ndarray:
        return second(weights, success_weights, failure_weights) - first(weights, failure_weights, success_weights)

    return estimate_class_scores(compute_differences, group_count, rng)


def _compute_bounds(values: np.ndarray | float, lower_samples: np.ndarray, upper_samples: np.ndarray) -> np.ndarray:
    low, high = np.quantile(lower_samples, 0.025, axis=-1), np.quantile(upper_samples, 0.975, axis=-1)
    return np.stack([np.minimum(low, values), np.maximum(high, values)], axis=-1)
