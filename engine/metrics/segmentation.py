"""Intersection over union (IoU) of predicted and true class maps, by class."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from .bootstrap import ClassScores, ScoreFunction, estimate_class_scores


@dataclass(frozen=True, eq=False)
class PixelCounts:
    """One image's confusion counts for each class, of shape (class_count,)."""

    true_positives: np.ndarray
    false_positives: np.ndarray
    false_negatives: np.ndarray

    @property
    def unions(self) -> np.ndarray:
        return self.true_positives + self.false_positives + self.false_negatives

    @property
    def iou(self) -> np.ndarray:
        """NaN for a class that is in neither map."""
        return self.true_positives / np.where(self.unions > 0, self.unions, np.nan)


def count_pixels(true_map: np.ndarray, predicted_map: np.ndarray, class_count: int) -> PixelCounts:
    """Compare two integer class maps of one shape. Pixels where `true_map` is negative are ignored."""
    if true_map.shape != predicted_map.shape:
        raise ValueError(f"true_map has shape {true_map.shape}, but predicted_map has {predicted_map.shape}.")
    is_valid = true_map >= 0
    true_values, predictions = true_map[is_valid], predicted_map[is_valid]
    if max(true_values.max(initial=0), predictions.max(initial=0)) >= class_count or predictions.min(initial=0) < 0:
        raise ValueError(f"Class indices must be from 0 to below class_count = {class_count}.")
    correct_counts, predicted_counts, true_counts = (
        np.bincount(values, minlength=class_count)
        for values in (true_values[true_values == predictions], predictions, true_values)
    )
    return PixelCounts(correct_counts, predicted_counts - correct_counts, true_counts - correct_counts)


class SegmentationScorer:
    """Accumulates pixel counts, storing four numbers for each class that occurs in an image. Not thread-safe."""

    def __init__(self, class_count: int) -> None:
        self._class_count = class_count
        self._group_indices: dict[Hashable, int] = {}
        self._rows = [np.empty((0, 4), np.int64)]  # class, group, intersection, union

    def add_image(self, counts: PixelCounts, group_id: Hashable) -> None:
        """Add one image. Images with one `group_id` are dependent."""
        group = self._group_indices.setdefault(group_id, len(self._group_indices))
        classes = np.arange(self._class_count)
        rows = np.column_stack([classes, np.full_like(classes, group), counts.true_positives, counts.unions])
        self._rows.append(rows[counts.unions > 0])

    def compute_iou(self, rng: np.random.Generator) -> ClassScores:
        """Return each class's IoU over the pixels of all images; NaN for a class that occurs in no map."""
        return estimate_class_scores(self.build_score_function(), len(self._group_indices), rng)

    def build_score_function(self) -> ScoreFunction:
        """Return the IoUs as a function of the groups' weights, in their order of addition."""
        classes, groups, *columns = np.concatenate(self._rows).T
        group_count = len(self._group_indices)
        intersections, unions = (csr_array((c, (classes, groups)), (self._class_count, group_count)) for c in columns)
        # A pseudo-observation has the mean union of the groups in which its class occurs.
        occurrence_counts = np.diff(unions.indptr)
        mean_unions = (unions.sum(axis=1) / np.where(occurrence_counts, occurrence_counts, np.nan))[:, None, None]

        def compute_scores(weights: np.ndarray, success_weights: np.ndarray, failure_weights: np.ndarray) -> np.ndarray:
            numerators = (intersections @ weights)[:, None] + mean_unions * success_weights
            return numerators / ((unions @ weights)[:, None] + mean_unions * (success_weights + failure_weights))

        return compute_scores
