"""Segment statistics for `[height, width]` label maps with zero-based labels."""

import numpy as np

from .compilation import kernel


@kernel
def measure_segments(labels: np.ndarray, segment_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each segment's area in pixels, and its half-open bounding box (top, left, bottom, right)."""
    height, width = labels.shape
    areas = np.zeros(segment_count, np.int64)
    boxes = np.zeros((segment_count, 4), np.int64)
    boxes[:, 1] = width
    for row in range(height):
        start = 0
        for end in range(1, width + 1):
            label = labels[row, start]
            if end == width or labels[row, end] != label:
                if areas[label] == 0:
                    boxes[label, 0] = row
                areas[label] += end - start
                boxes[label, 1] = min(boxes[label, 1], start)
                boxes[label, 2] = row + 1
                boxes[label, 3] = max(boxes[label, 3], end)
                start = end
    return areas, boxes


@kernel
def compute_max_jaccard(
    fine: np.ndarray, fine_areas: np.ndarray, coarse: np.ndarray, coarse_areas: np.ndarray, is_selected: np.ndarray
) -> np.ndarray:
    """Return each `fine` segment's maximum Jaccard index with the `coarse` segments where `is_selected`."""
    intersections = np.zeros((len(fine_areas), len(coarse_areas)), np.int64)
    for row in range(fine.shape[0]):
        for column in range(fine.shape[1]):
            intersections[fine[row, column], coarse[row, column]] += 1
    max_jaccard = np.zeros(len(fine_areas), np.float64)
    for i in range(len(fine_areas)):
        for j in range(len(coarse_areas)):
            if is_selected[j] and intersections[i, j] > 0:
                union = fine_areas[i] + coarse_areas[j] - intersections[i, j]
                max_jaccard[i] = max(max_jaccard[i], intersections[i, j] / union)
    return max_jaccard
