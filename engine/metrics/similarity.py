"""Similarity measures, and agglomerative clustering by similarity."""

import numpy as np


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    """Return `vectors` scaled to unit L2 norm along the last axis. Zero vectors stay zero."""
    return vectors / np.maximum(np.sqrt(np.vecdot(vectors, vectors))[..., None], 1e-30)


def compute_mean_cosine(vectors: np.ndarray) -> float:
    """Return the mean cosine similarity over all pairs of distinct rows of `vectors`."""
    row_count, row_sum = len(vectors), normalize_rows(vectors).sum(axis=0)
    return float((row_sum @ row_sum - row_count) / (row_count * (row_count - 1)))


def compute_cosine_matrix(vectors: np.ndarray) -> np.ndarray:
    """Return the pairwise cosine similarities of the rows of `vectors`, shape (row_count, row_count)."""
    return normalize_rows(vectors) @ normalize_rows(vectors).T


def cluster_average_linkage(
    similarity: np.ndarray, min_similarity: float, sizes: np.ndarray | None = None, max_size: float = np.inf
) -> np.ndarray:
    """Return each row's cluster ID, by average linkage of the square matrix `similarity`.

    Two clusters merge if their mean similarity is at least `min_similarity` and the sum of their rows'
    `sizes` (1 each by default) is at most `max_size`. SciPy's linkage has no such constraint.

    >>> cluster_average_linkage(compute_cosine_matrix(np.array([[1, 0], [0, 1], [1, 0.2]])), 0.8).tolist()
    [0, 1, 0]
    """
    cluster_ids = np.arange(len(similarity))
    while True:
        unique_ids, cluster_ids = np.unique(cluster_ids, return_inverse=True)
        membership = cluster_ids == np.arange(len(unique_ids))[:, None]
        row_counts, size_sums = membership.sum(axis=1), np.bincount(cluster_ids, sizes)
        linkage = membership @ similarity @ membership.T / np.outer(row_counts, row_counts)
        linkage[np.tri(len(unique_ids), dtype=bool) | (size_sums + size_sums[:, None] > max_size)] = -np.inf
        if not (linkage >= min_similarity).any():
            return cluster_ids
        first, second = np.unravel_index(linkage.argmax(), linkage.shape)
        cluster_ids[cluster_ids == second] = first
