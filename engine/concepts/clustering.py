"""Clustering of a class's segments into candidate concepts (Ghorbani et al., 2019, supplement A)."""

import functools
from dataclasses import dataclass

import numpy as np
from threadpoolctl import ThreadpoolController

from ...kernels.clusters import filter_clusters
from ..results.settings import AceSettings

_MAX_AFFINITY_SAMPLES = 2000  # affinity propagation is quadratic in memory and time
_OUTLIER_STD_RATIO = 12  # relative to the 90th percentile of the channels' standard deviations
_DBSCAN_NEIGHBOR_COUNT = 10
_DBSCAN_CORE_FRACTIONS = (0.05, 0.1, 0.15, 0.2, 0.3, 0.5)  # of the segments, for each candidate radius
_MAX_PCA_COMPONENTS = 32


@dataclass(frozen=True)
class Cluster:
    """A cluster of segments.

    `member_indices` are the segments nearest to `centroid`, by ascending distance. `size` and `image_count`
    cover all of the cluster's segments.
    """

    member_indices: np.ndarray
    centroid: np.ndarray
    size: int
    image_count: int


def find_clusters(
    embeddings: np.ndarray, image_indices: np.ndarray, settings: AceSettings, rng: np.random.Generator
) -> list[Cluster]:
    """Cluster `[segments, channels]` `embeddings`, and return the clusters that are frequent or popular.

    `image_indices` holds each segment's image.
    """
    methods = {"kmeans": _run_kmeans, "affinity": _run_affinity_propagation, "dbscan": _run_dbscan}
    fit_predict, weights = methods[settings.clustering], compute_channel_weights(embeddings)
    unique_count = len({row.tobytes() for row in embeddings})
    # With several threads, the summation order varies, and so would the clusters.
    with _get_threadpool_controller().limit(limits=1, user_api="openmp"):
        labels = fit_predict(embeddings * weights, min(settings.clusters, unique_count), rng).astype(np.int64)
    if labels.max() < 0:
        return []
    centroids = _compute_centroids(embeddings, labels)
    order = np.argsort(np.square((embeddings - centroids[labels]) * weights).sum(axis=1), kind="stable")
    shape = (len(centroids), int(image_indices.max()) + 1)
    is_concept, sizes, image_counts, members = filter_clusters(order, labels, image_indices, shape, settings.examples)
    return [
        Cluster(members[index, : sizes[index]], centroids[index], int(sizes[index]), int(image_counts[index]))
        for index in np.flatnonzero(is_concept)
    ]


@functools.cache
def _get_threadpool_controller() -> ThreadpoolController:
    """Return a cached controller, since scanning the loaded libraries is slow."""
    import sklearn.cluster  # noqa: F401  (its OpenMP runtime must be loaded to be limited)

    return ThreadpoolController()


def compute_channel_weights(embeddings: np.ndarray) -> np.ndarray:
    """Return float32 weights that damp the outlier channels of `[samples, channels]` `embeddings`."""
    return compute_weights_from_std(embeddings.std(axis=0))


def compute_weights_from_std(std: np.ndarray) -> np.ndarray:
    """Return float32 weights that scale outlier channels to the 90th percentile of `std`, and 1 for the rest.

    In ConvNeXt one channel can hold 95% of the variance, and would alone determine the clusters.
    """
    reference_std = np.percentile(std, 90)
    is_outlier = (std > _OUTLIER_STD_RATIO * reference_std) & (reference_std > 0)
    return np.where(is_outlier, reference_std / np.where(is_outlier, std, 1), 1).astype(np.float32)


def find_nearest_centroids(embeddings: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Return the index of the nearest centroid to each row of `embeddings`, by Euclidean distance."""
    return np.argmin(np.square(centroids).sum(axis=1) - 2 * embeddings @ centroids.T, axis=1)


def _compute_centroids(embeddings: np.ndarray, labels: np.ndarray) -> np.ndarray:
    membership = (labels == np.arange(labels.max() + 1)[:, None]).astype(np.float32)
    return membership @ embeddings / np.maximum(membership.sum(axis=1, keepdims=True), 1)


def _run_kmeans(embeddings: np.ndarray, cluster_count: int, rng: np.random.Generator) -> np.ndarray:
    from sklearn.cluster import KMeans

    return KMeans(cluster_count, random_state=int(rng.integers(2**31))).fit_predict(embeddings)


def _run_affinity_propagation(embeddings: np.ndarray, cluster_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return cluster labels. Ward linkage merges the many exemplars into at most `cluster_count` clusters."""
    from sklearn.cluster import AffinityPropagation, AgglomerativeClustering

    sample = embeddings[rng.permutation(len(embeddings))[:_MAX_AFFINITY_SAMPLES]]
    propagation = AffinityPropagation(damping=0.8, max_iter=500, random_state=int(rng.integers(2**31)))
    exemplars = np.asarray(propagation.fit(sample).cluster_centers_)
    if len(exemplars) == 0:
        return np.full(len(embeddings), -1)
    labels = find_nearest_centroids(embeddings, exemplars)
    if len(exemplars) <= cluster_count:
        return labels
    return AgglomerativeClustering(cluster_count).fit_predict(exemplars)[labels]


def _run_dbscan(embeddings: np.ndarray, cluster_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return DBSCAN's labels for the candidate radius that gives the most clusters.

    DBSCAN finds a single cluster in the raw activations, so it runs on their L2-normalized leading principal
    components.
    """
    from sklearn.cluster import DBSCAN
    from sklearn.decomposition import PCA
    from sklearn.neighbors import NearestNeighbors
    from sklearn.preprocessing import normalize

    if cluster_count < 2:
        return np.zeros(len(embeddings))
    pca = PCA(min(_MAX_PCA_COMPONENTS, *embeddings.shape), whiten=True, random_state=int(rng.integers(2**31)))
    points = normalize(pca.fit_transform(embeddings))
    neighbor_count = min(_DBSCAN_NEIGHBOR_COUNT, len(points))
    distances, _ = NearestNeighbors(n_neighbors=neighbor_count).fit(points).kneighbors(points)
    radii = np.maximum(np.quantile(distances[:, -1], _DBSCAN_CORE_FRACTIONS), 1e-6)
    labelings = [DBSCAN(radius, min_samples=neighbor_count).fit_predict(points) for radius in radii]
    return max(labelings, key=lambda labels: np.count_nonzero(np.bincount(labels + 1)[1:] >= 4 * neighbor_count))
