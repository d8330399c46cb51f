"""Spherical k-means on unit vectors. The device compares points with centroids, for all restarts at once."""

import numpy as np

from ...kernels.clusters import reassign_points
from ..metrics.similarity import normalize_rows
from ..runtime.device import Device
from ..runtime.ops.kmeans import KMeansOp

_RESTART_COUNT = 4
_MAX_ITERATIONS = 25
_CONVERGENCE_THRESHOLD = 0.003  # fraction of the points that change cluster in one iteration


def fit_spherical_kmeans(
    points: np.ndarray, cluster_count: int, rng: np.random.Generator, device: Device
) -> np.ndarray:
    """Return up to `cluster_count` unit-norm centroids of `points`, from the best of several k-means++ restarts."""
    points = np.ascontiguousarray(points, np.float32)
    op = KMeansOp(points, device)
    sums, labels = _run_lloyd(op, points, _init_centroids(op, points, cluster_count, rng.spawn(_RESTART_COUNT)))
    best_restart = np.linalg.norm(sums, axis=2).sum(axis=1).argmax()
    return normalize_rows(sums[best_restart])[np.unique(labels[best_restart])]


def _init_centroids(
    op: KMeansOp, points: np.ndarray, cluster_count: int, rngs: list[np.random.Generator]
) -> np.ndarray:
    """Return k-means++ centroids, `[restarts, clusters, dimensions]`, with one restart for each of `rngs`.

    There are fewer than `cluster_count` clusters if there are too few distinct `points`.
    """
    centroids, distances = [], np.ones((len(rngs), len(points)))
    while len(centroids) < cluster_count and distances.max(axis=1).min() > 1e-5:
        cdfs = distances.cumsum(axis=1)
        indices = [cdf.searchsorted(rng.random() * cdf[-1], "right") for cdf, rng in zip(cdfs, rngs, strict=True)]
        centroids.append(points[indices])
        distances = np.minimum(distances, 1 - op.compute_cosines(centroids[-1])).clip(0)
        distances[range(len(rngs)), indices] = 0
    return np.stack(centroids, axis=1)


def _run_lloyd(op: KMeansOp, points: np.ndarray, centroids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each restart's per-cluster sums of `points`, shaped like `centroids`, and each point's cluster."""
    labels, sums = np.full((len(centroids), len(points)), -1), np.zeros_like(centroids)
    active = np.arange(len(centroids))  # the restarts that have not converged
    for _ in range(_MAX_ITERATIONS):
        change_counts = reassign_points(points, active, op.assign_points(centroids), labels, sums)
        if not len(active := active[change_counts > _CONVERGENCE_THRESHOLD * len(points)]):
            break
        centroids = normalize_rows(sums[active])
    return sums, labels
