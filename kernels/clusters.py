"""ACE's cluster filter (Ghorbani et al., 2019, supplement A), and the incremental centroid sums of k-means."""

import numpy as np

from .compilation import kernel


@kernel
def filter_clusters(
    segment_order: np.ndarray,
    cluster_indices: np.ndarray,
    image_indices: np.ndarray,
    shape: tuple[int, int],
    max_size: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Select the clusters that are concepts, and trim each to the `max_size` segments nearest its centroid.

    `cluster_indices` (negative for noise) and `image_indices` have one entry per segment, and `shape` is
    (cluster_count, image_count). `segment_order` sorts the segments by ascending distance to their centroids.
    Returns, for each cluster: whether it is a concept, its segment and image counts before trimming,
    and its segment indices, padded with -1.
    """
    cluster_count, image_count = shape
    sizes, image_counts = np.zeros(cluster_count, np.int64), np.zeros(cluster_count, np.int64)
    has_image = np.zeros(shape, np.bool_)
    members = np.full((cluster_count, max_size), -1, np.int64)
    for segment in segment_order:
        cluster = cluster_indices[segment]
        if cluster >= 0:
            if sizes[cluster] < max_size:
                members[cluster, sizes[cluster]] = segment
            sizes[cluster] += 1
            image_counts[cluster] += not has_image[cluster, image_indices[segment]]
            has_image[cluster, image_indices[segment]] = True
    is_concept = np.zeros(cluster_count, np.bool_)
    for cluster in range(cluster_count):
        is_frequent = 2 * image_counts[cluster] > image_count
        is_moderate = 4 * image_counts[cluster] > image_count and sizes[cluster] > image_count
        is_popular = sizes[cluster] > 2 * image_count
        is_concept[cluster] = is_frequent or is_moderate or is_popular
    return is_concept, sizes, image_counts, members


@kernel
def reassign_points(
    points: np.ndarray, restarts: np.ndarray, new_labels: np.ndarray, labels: np.ndarray, sums: np.ndarray
) -> np.ndarray:
    """Apply `new_labels` to the k-means `restarts`, and return the number of reassigned points in each.

    `labels` is `[all restarts, points]`, with -1 for unassigned, and `new_labels` is `[len(restarts), points]`.
    `labels` and the `[all restarts, clusters, dimensions]` `sums` are updated in place, only for the
    reassigned points, which are few after the first iterations.
    """
    change_counts = np.zeros(len(restarts), np.int64)
    for index in range(len(points)):
        point = points[index]
        for row, restart in enumerate(restarts):
            old, new = labels[restart, index], new_labels[row, index]
            if old != new:
                labels[restart, index], new_sum = new, sums[restart, new]
                change_counts[row] += 1
                for axis in range(len(point)):
                    new_sum[axis] += point[axis]
                if old >= 0:
                    old_sum = sums[restart, old]
                    for axis in range(len(point)):
                        old_sum[axis] -= point[axis]
    return change_counts
