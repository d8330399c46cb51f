"""Shapley values of neurons, with retraining (HINT supplement, Eq. S.3), and their standard errors.

A neuron's signed Shapley value at a row is its mean marginal contribution over coalitions whose size is
uniform on 0..n. Its score is the mean absolute value of that over the rows. Each *replicate* estimates the
score from independent samples of coalitions and of rows, so the replicates' variance covers both errors.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from ...kernels.shapley import Coalitions, fit_coalition_regression, sum_marginal_contributions
from ..results.settings import HintSettings
from ..runtime.threads import map_parallel, single_threaded_libraries
from . import lapack
from .discriminant import RIDGE, LinearProbes, Moments, compute_ridge_factor, iter_row_blocks

DEFAULT_TOLERANCE = HintSettings().tolerance

_STRATUM_COUNT = 24  # coalitions per half replicate
_ROWS_PER_REPLICATE = 256
_PILOT_COUNT = 32  # coalitions that determine the rows' sampling probabilities
_MIN_REPLICATES, _INITIAL_REPLICATES, _MAX_REPLICATES = 3, 12, 128  # initial: at the default tolerance
_SIZE_OFFSET, _SIZE_EXPONENT = 16, 1.2  # coalition sizes have a density of (size + offset) ** -exponent


@dataclass(frozen=True)
class ShapleyValues:
    """Monte Carlo estimates of the neurons' scores for each concept."""

    values: NDArray[np.float64]  # (concept_count, channel_count)
    standard_errors: NDArray[np.float64]  # (concept_count, channel_count)
    coalition_counts: NDArray[np.int64]  # (concept_count,) the number of coalitions sampled

    @property
    def relative_errors(self) -> NDArray[np.float64]:
        """For each concept, the L2 norm of its standard errors divided by that of its values."""
        return np.linalg.norm(self.standard_errors, axis=1) / np.maximum(np.linalg.norm(self.values, axis=1), 1e-300)


def estimate_neuron_shapley_values(
    vectors: NDArray[np.floating],
    positives: NDArray[np.bool_],
    moments: Moments,
    *,
    seed: int = 0,
    tolerance: float = DEFAULT_TOLERANCE,
    progress: Callable[[], None] | None = None,
) -> ShapleyValues:
    """Sample replicates until each concept's relative error is within `tolerance`, up to `_MAX_REPLICATES`.

    `moments` are those of `vectors` (row_count, channel_count) and `positives` (row_count, concept_count).
    Each concept needs both positive and negative rows, and its result doesn't depend on the other concepts.
    `progress` is called after each replicate.
    """
    concept_count, channel_count = moments.contrast.shape
    samples: list[list[NDArray[np.float64]]] = [[] for _ in range(concept_count)]
    initial_count = round(_INITIAL_REPLICATES * (DEFAULT_TOLERANCE / tolerance) ** 2)
    target_counts = np.full(concept_count, np.clip(initial_count, _MIN_REPLICATES, _INITIAL_REPLICATES))
    with single_threaded_libraries:
        probabilities = _compute_row_probabilities(vectors, positives, moments, np.random.default_rng([seed, 0]))
        replicate_count = 0
        while len(active := np.flatnonzero(target_counts > replicate_count)):
            replicate_count += 1
            rng = np.random.default_rng([seed, replicate_count])
            scores = _run_replicate(vectors, moments.select_concepts(active), probabilities[active], rng)
            for concept_index, score in zip(active, scores, strict=True):
                samples[concept_index].append(score)
                if replicate_count == target_counts[concept_index]:
                    error = _summarize_replicates([samples[concept_index]], channel_count).relative_errors[0]
                    required_count = np.ceil(replicate_count * max(error / tolerance, 1) ** 2)
                    target_counts[concept_index] = min(required_count, _MAX_REPLICATES)
            if progress:
                progress()
    return _summarize_replicates(samples, channel_count)


def _summarize_replicates(samples: Sequence[Sequence[NDArray[np.float64]]], channel_count: int) -> ShapleyValues:
    values = [np.mean(sample, axis=0) for sample in samples]
    errors = [np.std(sample, axis=0, ddof=1) / np.sqrt(len(sample)) for sample in samples]
    counts = np.array([2 * _STRATUM_COUNT * len(sample) for sample in samples], np.int64)
    return ShapleyValues(np.reshape(values, (-1, channel_count)), np.reshape(errors, (-1, channel_count)), counts)


def _run_replicate(
    vectors: NDArray[np.floating], moments: Moments, probabilities: NDArray[np.float64], rng: np.random.Generator
) -> list[NDArray[np.float64]]:
    """Return one estimate of each concept's scores, shape (channel_count,)."""
    samples = (_sample_coalitions(len(moments.mean), _STRATUM_COUNT, rng) for _ in range(2))
    halves = [factorize_coalitions(moments.correlation, *sample) for sample in samples]
    offset = rng.random()

    def score_concept(index: int) -> NDArray[np.float64]:
        rows, weights = _sample_rows(probabilities[index], offset)
        standardized, contrast = moments.standardize_vectors(vectors[rows]), moments.contrast[index]
        positive_rate = np.float32(moments.share[index])
        first, second = (sum_marginal_contributions(standardized, contrast, positive_rate, half) for half in halves)
        # Jackknife correction: noise biases an absolute value twice as much in a half as in their mean.
        unbiased = np.abs(first + second) - (np.abs(first) + np.abs(second)) / 2
        return np.maximum(weights @ unbiased, 0) * (moments.precision > 0)

    return list(map_parallel(score_concept, range(len(probabilities)), is_low_priority=True))


def _sample_coalitions(
    channel_count: int, stratum_count: int, rng: np.random.Generator
) -> tuple[list[NDArray[np.int64]], NDArray[np.float64]]:
    """Return one coalition from each of `stratum_count` size strata, and the strata's widths as weights.

    The strata are narrow for small coalitions, whose contributions are large, noisy and cheap to compute.
    """
    first, last = (_SIZE_OFFSET ** (1 - _SIZE_EXPONENT), (channel_count + 1 + _SIZE_OFFSET) ** (1 - _SIZE_EXPONENT))
    edges = np.linspace(first, last, stratum_count + 1) ** (1 / (1 - _SIZE_EXPONENT)) - _SIZE_OFFSET
    sizes = rng.uniform(edges[:-1], edges[1:]).astype(int).clip(0, channel_count)
    # Consecutive slices of a permutation use each neuron about equally often, which reduces the variance.
    permutation, coalitions = rng.permutation(channel_count), []
    for size in sizes:
        if len(permutation) < size:
            permutation = rng.permutation(channel_count)
        coalitions.append(np.sort(permutation[:size]))
        permutation = permutation[size:]
    return coalitions, np.diff(edges) / (channel_count + 1)


def factorize_coalitions(
    correlation: NDArray[np.float32],
    coalitions: Sequence[NDArray[np.int64]],
    weights: NDArray[np.floating],
    ridge: float = RIDGE,
) -> Coalitions:
    """Regress every neuron on each of `coalitions`, as `kernels.shapley` describes."""
    starts = np.cumsum([0, *map(len, coalitions)])
    regression = np.empty((starts[-1], len(correlation)), np.float32)
    gain = np.empty((len(coalitions), len(correlation)), np.float32)

    def fit_coalition(index: int) -> None:
        out = regression[starts[index] : starts[index + 1]]
        inverse = compute_ridge_factor(correlation, coalitions[index], ridge, np.float32)
        lapack.invert_from_factor(inverse)
        fit_coalition_regression(correlation, ridge, coalitions[index], inverse, out, gain[index])

    # The most expensive coalitions run first.
    for _ in map_parallel(fit_coalition, reversed(range(len(coalitions))), is_low_priority=True):
        pass
    return Coalitions(starts, np.concatenate(coalitions), regression, gain, weights.astype(np.float32))


def _compute_row_probabilities(
    vectors: NDArray[np.floating], positives: NDArray[np.bool_], moments: Moments, rng: np.random.Generator
) -> NDArray[np.float64]:
    """Return importance sampling probabilities, shape (concept_count, row_count).

    Marginal contributions are large at rows where neurons are active and coalitions' probes are uncertain.
    """
    coalitions, _ = _sample_coalitions(len(moments.mean), _PILOT_COUNT, rng)
    probes = LinearProbes.from_parts(list(map_parallel(moments.fit, coalitions, is_low_priority=True)))

    def compute_importance(block: slice) -> NDArray[np.floating]:
        probability = expit(probes.compute_logits(vectors[block]).clip(-30, 30))
        slope = (probability * (1 - probability)).reshape(len(probability), _PILOT_COUNT, -1).sum(axis=1)
        return slope * np.sqrt(moments.standardize_vectors(vectors[block]) ** 2 @ moments.contrast.T**2)

    blocks = list(map_parallel(compute_importance, iter_row_blocks(len(vectors)), is_low_priority=True))
    importance = np.concatenate(blocks).T.astype(np.float64) + 1e-30
    # The uniform mixture components bound the weight of a row whose importance the pilot underestimates.
    return (
        0.85 * importance / importance.sum(axis=1, keepdims=True)
        + 0.05 * positives.T / positives.sum(axis=0)[:, None]
        + 0.1 / len(vectors)
    )


def _sample_rows(probabilities: NDArray[np.float64], offset: float) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """Return row indices, and their importance weights for estimating the mean over all rows.

    The sample is systematic, with `offset` in [0, 1), so it is spread over the images.
    """
    if len(probabilities) <= _ROWS_PER_REPLICATE:
        return np.arange(len(probabilities)), np.full(len(probabilities), 1 / len(probabilities))
    quantiles = (offset + np.arange(_ROWS_PER_REPLICATE)) / _ROWS_PER_REPLICATE
    rows, counts = np.unique(np.searchsorted(np.cumsum(probabilities[:-1]), quantiles), return_counts=True)
    return rows, counts / (_ROWS_PER_REPLICATE * len(probabilities) * probabilities[rows])
