"""Linear concept probes: ridge discriminants, which can be refitted on any neurons from moments alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import expit, logit

from ...kernels.moments import compute_correlations, gather_covariance
from . import lapack

RIDGE = 0.1

_BLOCK_SIZE = 2048


def iter_row_blocks(row_count: int) -> Iterator[slice]:
    """Return slices that cover `row_count` rows, each small enough that a working copy is cheap."""
    return (slice(start, start + _BLOCK_SIZE) for start in range(0, row_count, _BLOCK_SIZE))


def compute_ridge_factor(
    correlation: NDArray[np.float32], neurons: NDArray[np.intp], ridge: float = RIDGE, dtype: type = np.float64
) -> np.ndarray:
    """Return the lower Cholesky factor of `correlation` restricted to `neurons`, plus `ridge` on the diagonal."""
    factor = np.zeros((len(neurons), len(neurons)), dtype)
    gather_covariance(correlation, float(ridge), neurons, factor)
    lapack.factorize_cholesky(factor)
    return factor


@dataclass(frozen=True)
class LinearProbes:
    """One linear classifier for each concept, on raw activations: `sigmoid(vector @ weights.T + bias)`."""

    weights: NDArray[np.float32]  # (concept_count, channel_count)
    bias: NDArray[np.float32]  # (concept_count,)

    @staticmethod
    def from_parts(parts: Sequence[LinearProbes]) -> LinearProbes:
        """Concatenate `parts` along the concept axis."""
        weights = np.concatenate([part.weights for part in parts])
        return LinearProbes(weights, np.concatenate([part.bias for part in parts]))

    def compute_logits(self, vectors: NDArray[np.floating]) -> NDArray[np.floating]:
        """Return logits of shape (..., concept_count) for `vectors` of shape (..., channel_count)."""
        return vectors @ self.weights.T + self.bias

    def compute_heatmaps(self, feature_map: NDArray[np.floating]) -> NDArray[np.floating]:
        """Return probabilities of shape (concept_count, h, w) for a `feature_map` of (channel_count, h, w)."""
        return expit(np.tensordot(self.weights, feature_map, 1) + self.bias[:, None, None])


@dataclass(frozen=True)
class Moments:
    """The sufficient statistics of a dataset of activation vectors for fitting its concepts' probes.

    The field names are keys of the stored arrays.
    """

    mean: NDArray[np.float32]  # (channel_count,)
    precision: NDArray[np.float32]  # (channel_count,) inverse standard deviation; 0 for a constant neuron
    correlation: NDArray[np.float32]  # (channel_count, channel_count)
    share: NDArray[np.float64]  # (concept_count,) the fraction of rows that are positive
    contrast: NDArray[np.float32]  # (concept_count, channel_count) standardized positive minus negative mean

    @staticmethod
    def from_vectors(vectors: NDArray[np.floating], positives: NDArray[np.bool_]) -> Moments:
        """Compute the moments of `vectors` (row_count, channel_count) and `positives` (row_count, concept_count)."""
        return MomentSums.compute_moments([MomentSums.from_rows(vectors, positives, np.arange(len(vectors)))])

    def standardize_vectors(self, vectors: NDArray[np.floating]) -> NDArray[np.float32]:
        return ((vectors - self.mean) * self.precision).astype(np.float32, copy=False)

    def select_concepts(self, indices: Sequence[int] | NDArray[np.integer]) -> Self:
        """Return the moments restricted to the concepts at `indices`."""
        return replace(self, share=self.share[indices], contrast=self.contrast[indices])

    def fit(self, neurons: ArrayLike | None = None, ridge: float = RIDGE, *, balanced: bool = False) -> LinearProbes:
        """Fit linear discriminants on `neurons` (default: all); the other neurons get zero weight.

        `balanced` gives positives and negatives equal priors. Heatmaps use it, so that their regions
        don't shrink with the concept's rarity among the training images.
        """
        selected = np.arange(len(self.mean)) if neurons is None else np.asarray(neurons, np.intp)
        directions = np.ascontiguousarray(self.contrast[:, selected], np.float64)
        lapack.solve_cholesky(compute_ridge_factor(self.correlation, selected, ridge), directions)
        return self._calibrate_probes(selected, directions, balanced)

    def fit_prefixes(self, ranking: NDArray[np.intp], counts: NDArray[np.intp]) -> LinearProbes:
        """Fit a single concept on `ranking[:count]` for each of the ascending `counts`, with one factorization."""
        selected = ranking[: counts[-1]]
        whitener = compute_ridge_factor(self.correlation, selected)
        lapack.invert_factor(whitener)
        whitened = (whitener @ self.contrast[0, selected]) * (np.arange(len(selected)) < counts[:, None])
        return self._calibrate_probes(selected, whitened @ whitener, balanced=False)

    def _calibrate_probes(
        self, neurons: NDArray[np.intp], directions: NDArray[np.float64], balanced: bool
    ) -> LinearProbes:
        """Convert standardized `directions` on `neurons` to probes that give log-odds from raw activations."""
        # The within-class covariance is the total covariance minus a rank-one term, which only rescales.
        squared_distance = np.sum(directions * self.contrast[:, neurons], axis=1)
        slope = 1 / np.maximum(1 - self.share * (1 - self.share) * squared_distance, 1e-6)
        weights = np.zeros((len(directions), len(self.mean)))
        weights[:, neurons] = slope[:, None] * directions * self.precision[neurons]
        prior = 0 if balanced else logit(np.clip(self.share, 1e-12, 1 - 1e-12))
        bias = prior - slope * squared_distance * (0.5 - self.share) - weights @ self.mean
        return LinearProbes(weights.astype(np.float32), bias.astype(np.float32))


@dataclass(frozen=True)
class MomentSums:
    """Sums over rows of one dataset, relative to `origin`. Being additive, they cross-validate in one pass."""

    origin: NDArray[np.floating]
    row_count: int
    vector_sum: NDArray[np.float64]
    gram: NDArray[np.float64]
    positive_counts: NDArray[np.float64]
    positive_sums: NDArray[np.float64]

    @classmethod
    def from_rows(cls, vectors: NDArray[np.floating], positives: NDArray[np.bool_], rows: NDArray[np.integer]) -> Self:
        """Accumulate the sums of `vectors` and `positives` over the indices `rows`."""
        channel_count, concept_count = vectors.shape[1], positives.shape[1]
        # Shifting by an actual row avoids cancellation, and keeps a constant neuron at exactly zero.
        origin = vectors[0].astype(np.float32)
        vector_sum, gram = np.zeros(channel_count), np.zeros((channel_count, channel_count))
        positive_sums = np.zeros((concept_count, channel_count))
        for block in iter_row_blocks(len(rows)):
            shifted = vectors[rows[block]] - origin
            vector_sum += shifted.sum(axis=0, dtype=np.float64)
            gram += shifted.T @ shifted
            positive_sums += positives[rows[block]].T.astype(shifted.dtype) @ shifted
        return cls(origin, len(rows), vector_sum, gram, positives[rows].sum(axis=0, dtype=float), positive_sums)

    @staticmethod
    def compute_moments(parts: Sequence[MomentSums]) -> Moments:
        """Return the moments of the combined rows of `parts`."""
        row_count, origin = sum(part.row_count for part in parts), parts[0].origin
        vector_sum = np.sum([part.vector_sum for part in parts], axis=0)
        positive_counts = np.sum([part.positive_counts for part in parts], axis=0)
        positive_sums = np.sum([part.positive_sums for part in parts], axis=0)
        gram = parts[0].gram.copy()
        for part in parts[1:]:
            gram += part.gram
        mean = vector_sum / row_count
        variance = gram.diagonal() / row_count - mean**2
        # A variance below these levels is rounding error of the sums or of the activations.
        has_variance = variance > np.maximum(1e-5 * mean**2, 1e-12 * (mean + origin) ** 2)
        inverse_std = has_variance / np.sqrt(np.where(has_variance, variance, 1))
        positive_rate = positive_counts / row_count
        label_covariance = positive_sums / row_count - positive_rate[:, None] * mean
        contrast = label_covariance / np.maximum(positive_rate * (1 - positive_rate), 1e-12)[:, None] * inverse_std
        contrast[(positive_rate == 0) | (positive_rate == 1)] = 0
        return Moments(
            mean=(mean + origin).astype(np.float32),
            precision=inverse_std.astype(np.float32),
            correlation=compute_correlations(gram, row_count, mean, inverse_std),
            share=positive_rate,
            contrast=contrast.astype(np.float32),
        )
