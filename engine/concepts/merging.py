"""Merging of clusters that represent one concept, such as water split across eight clusters."""

from collections.abc import Sequence

import cv2
import numpy as np

from ..metrics.similarity import cluster_average_linkage

_MERGE_SIMILARITY_THRESHOLD = 0.31  # the minimum mean similarity of two groups that merge
_AUGMENTED_ONLY_PENALTY = 0.25
_MAX_COLOR_DISTANCE = 40  # in CIELAB
_MAX_CONCEPT_AREA = 0.8  # fraction of the image; a color cast on every image would otherwise merge all clusters


def merge_clusters(
    original_means: np.ndarray, augmented_means: np.ndarray, colors: np.ndarray, areas: np.ndarray
) -> np.ndarray:
    """Return each cluster's concept index.

    `original_means` and `augmented_means` are the `[clusters, channels]` mean activations in the original and
    in the rotated and rolled images, relative to the baseline images' mean. `colors` is `[clusters, 3]` CIELAB.
    """
    # The two sides of one mark differ in the original orientation, but not after augmentation.
    similarity = np.maximum(
        _compute_similarity(original_means + augmented_means),
        _compute_similarity(augmented_means) - _AUGMENTED_ONLY_PENALTY,
    )
    # A dark border is in the receptive field of positions far from it, whose pixels are not dark.
    similarity[np.linalg.norm(colors - colors[:, None], axis=2) > _MAX_COLOR_DISTANCE] = 0
    return cluster_average_linkage(similarity, _MERGE_SIMILARITY_THRESHOLD, areas / areas.sum(), _MAX_CONCEPT_AREA)


def _compute_similarity(vectors: np.ndarray) -> np.ndarray:
    """Return the pairwise cosine similarity times the ratio of the smaller norm to the larger.

    The ratio separates a salient mark from the weak response around it.
    """
    squared_norms = np.maximum(np.square(vectors).sum(axis=1), 1e-30)
    return vectors @ vectors.T / np.maximum(squared_norms, squared_norms[:, None])


def compute_relative_colors(
    images: Sequence[np.ndarray], cluster_maps: Sequence[np.ndarray], cluster_count: int
) -> np.ndarray:
    """Return each cluster's mean CIELAB offset from its images' mean colors, shape (cluster_count, 3).

    `cluster_maps` holds each pixel's cluster index, for each of the uint8 RGB `images`.
    """
    sums, pixel_counts = np.zeros((cluster_count, 3)), np.zeros(cluster_count)
    for pixels, cluster_map in zip(images, cluster_maps, strict=True):
        colors = cv2.cvtColor(pixels[::4, ::4] / np.float32(255), cv2.COLOR_RGB2Lab).reshape(-1, 3)
        membership = cluster_map[::4, ::4].ravel() == np.arange(cluster_count)[:, None]
        sums += membership.astype(np.float32) @ (colors - colors.mean(axis=0))
        pixel_counts += membership.sum(axis=1)
    return sums / np.maximum(pixel_counts, 1)[:, None]
