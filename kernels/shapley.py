"""Every neuron's marginal contribution to a ridge discriminant that is refitted on each coalition.

Adding a neuron to a coalition, or dropping one from it, is a rank-one change of the discriminant. So one
Cholesky factor of the coalition's covariance gives the refitted classifiers of all its neighbors, and
each coalition yields a sample for *every* neuron. With `C` the covariance, `S` the coalition and `x` a row:

    residual    = x - x[S] @ regression     outside S, the prediction error; inside, inv(C[S, S]) @ x[S]
    score'      = score + gain * residual(contrast) * residual(x)
    separation' = separation + gain * residual(contrast) ** 2

`separation` is the squared Mahalanobis distance between the class means. `gain` is the reciprocal of the
residual's variance: positive for a neuron that is added, negative for one that is removed.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .compilation import kernel

Floats = NDArray[np.float32]

_LOG2_E = np.float32(np.log2(np.e))
_ONE = np.float32(1)
# 2**t on [-0.5, 0.5] to 1e-7, highest power first.
_P5, _P4, _P3, _P2, _P1, _P0 = (
    np.polynomial.Chebyshev.interpolate(np.exp2, 5, (-0.5, 0.5))
    .convert(kind=np.polynomial.Polynomial)
    .coef[::-1]
    .astype(np.float32)
)


class Coalitions(NamedTuple):
    """Factorized subsets of neurons, concatenated in CSR layout. All concepts share them."""

    starts: NDArray[np.int64]  # [coalitions + 1], offsets into `members` and `regression`
    members: NDArray[np.int64]
    regression: Floats  # [members, neurons]
    gain: Floats  # [coalitions, neurons]
    weight: Floats  # [coalitions]


def fit_coalition_regression(
    correlation: Floats, ridge: float, members: NDArray[np.int64], inverse: Floats, out: Floats, gain: Floats
) -> None:
    """Fill one coalition's `regression` (`out`) and `gain` from `inverse`, the lower triangle of inv(C[S, S])."""
    _fill_regression(correlation, ridge, members, np.delete(np.arange(len(gain)), members), inverse, out, gain)


@kernel
def _fill_regression(
    correlation: Floats,
    ridge: float,
    members: NDArray[np.int64],
    nonmembers: NDArray[np.int64],
    inverse: Floats,
    out: Floats,
    gain: Floats,
) -> None:
    size = len(members)
    for row in range(size):
        for column in range(row):
            inverse[column, row] = inverse[row, column]
    cross_covariance, slopes = (
        np.empty((size, len(nonmembers)), np.float32),
        np.empty((size, len(nonmembers)), np.float32),
    )
    for row in range(size):
        source_row = correlation[members[row]]
        for column in range(len(nonmembers)):
            cross_covariance[row, column] = source_row[np.uint64(nonmembers[column])]
    if cross_covariance.size:
        np.dot(inverse, cross_covariance, slopes)
    explained_variance = np.empty(len(nonmembers), np.float32)
    explained_variance[:] = 0
    for row in range(size):
        out_row = out[row]
        for column in range(len(nonmembers)):
            explained_variance[column] += slopes[row, column] * cross_covariance[row, column]
        for column in range(len(nonmembers)):
            out_row[np.uint64(nonmembers[column])] = slopes[row, column]
        for column in range(size):
            out_row[np.uint64(members[column])] = -inverse[row, column]
        out_row[members[row]] += 1
        gain[members[row]] = -_ONE / inverse[row, row]
    for column, neuron in enumerate(nonmembers):
        gain[neuron] = _ONE / (correlation[neuron, neuron] + ridge - explained_variance[column])


@kernel
def compute_sigmoid(logit: np.float32) -> np.float32:
    """Return the logistic function of `logit`, using operations that vectorize (Numba's `exp` doesn't)."""
    exponent = min(max(-logit * _LOG2_E, np.float32(-60)), np.float32(60))
    integer_part = np.rint(exponent)
    t = exponent - integer_part
    mantissa = ((((_P5 * t + _P4) * t + _P3) * t + _P2) * t + _P1) * t + _P0
    scale = np.int32((np.int32(integer_part) + 127) << 23).view(np.float32)
    return _ONE / (_ONE + mantissa * scale)


@kernel
def _compute_calibration(separation: np.float32, positive_rate: np.float32) -> tuple[np.float32, np.float32]:
    """Return the slope and offset that map a score under the total covariance to the discriminant's logit."""
    slope = _ONE / max(_ONE - positive_rate * (_ONE - positive_rate) * separation, np.float32(1e-6))
    return slope, -slope * separation * (np.float32(0.5) - positive_rate)


@kernel
def sum_marginal_contributions(
    rows: Floats, contrast: Floats, positive_rate: np.float32, coalitions: Coalitions
) -> Floats:
    """Return the weighted sum over coalitions of P(with neuron) - P(without neuron), as `[rows, neurons]`.

    `rows` are standardized, and few enough to stay in cache. `contrast` is the mean of the positives minus
    that of the negatives, and `positive_rate` the fraction of positives.
    """
    row_count, neuron_count = rows.shape
    prior_logit = np.float32(np.log(positive_rate / (1.0 - positive_rate)))
    totals = np.empty((row_count, neuron_count), np.float32)
    totals.fill(0)
    predicted = np.empty((row_count + 1, neuron_count), np.float32)
    scores, contrast_residual = np.empty(row_count + 1, np.float32), np.empty(neuron_count, np.float32)
    score_slope, residual_slope = np.empty(neuron_count, np.float32), np.empty(neuron_count, np.float32)
    offset, weight = np.empty(neuron_count, np.float32), np.empty(neuron_count, np.float32)

    for index in range(len(coalitions.weight)):
        start, stop = coalitions.starts[index], coalitions.starts[index + 1]
        members, gain = coalitions.members[start:stop], coalitions.gain[index]

        # `contrast` is appended as the last row.
        member_values = np.empty((row_count + 1, len(members)), np.float32)
        for row in range(row_count + 1):
            values = rows[row] if row < row_count else contrast
            for member in range(len(members)):
                member_values[row, member] = values[np.uint64(members[member])]
        if len(members):
            np.dot(member_values, coalitions.regression[start:stop], predicted)
        else:
            predicted.fill(0)
        for neuron in range(neuron_count):
            contrast_residual[neuron] = contrast[neuron] - predicted[row_count, neuron]
        direction = np.empty(len(members), np.float32)
        for member in range(len(members)):
            direction[member] = contrast_residual[members[member]]
        for row in range(row_count + 1):
            score = np.float32(0)
            for member in range(len(members)):
                score += member_values[row, member] * direction[member]
            scores[row] = score
        separation = np.float32(scores[row_count])

        for neuron in range(neuron_count):
            step = gain[neuron] * contrast_residual[neuron]
            slope, shift = _compute_calibration(
                np.float32(separation + step * contrast_residual[neuron]), positive_rate
            )
            score_slope[neuron], residual_slope[neuron], offset[neuron] = (slope, slope * step, shift + prior_logit)
            weight[neuron] = np.sign(gain[neuron]) * coalitions.weight[index]

        slope, shift = _compute_calibration(separation, positive_rate)
        for row in range(row_count):
            score = scores[row]
            probability = compute_sigmoid(slope * score + shift + prior_logit)
            for neuron in range(neuron_count):
                residual = rows[row, neuron] - predicted[row, neuron]
                toggled_probability = compute_sigmoid(
                    score_slope[neuron] * score + residual_slope[neuron] * residual + offset[neuron]
                )
                totals[row, neuron] += weight[neuron] * (toggled_probability - probability)
    return totals
