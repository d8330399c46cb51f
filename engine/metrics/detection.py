"""Matching of detections to ground-truth objects, and average precision, by the rules of the COCO benchmark."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from .bootstrap import ClassScores, ScoreFunction, estimate_class_scores
from .localization import compute_box_intersection, compute_box_iou

MAX_DETECTIONS_PER_CLASS = 100
"""In one image. Detections beyond these, by descending score, are ignored."""
_RECALL_THRESHOLDS = np.linspace(0, 1, 101)


@dataclass(frozen=True, eq=False)
class DetectionMatches:
    """The outcome of each detection and each object of one image, in the order in which they were given.

    Matching is greedy by descending score, so the outcomes hold for every score threshold.
    """

    scores: np.ndarray
    classes: np.ndarray
    matched_objects: np.ndarray
    """For each detection, the index of its object, or -1."""
    is_true: np.ndarray
    is_false: np.ndarray
    """A detection that matches an ignored object is neither true nor false."""
    object_classes: np.ndarray
    matched_detections: np.ndarray
    """For each object, the index of its highest-scoring detection, or -1."""
    is_counted: np.ndarray
    """For each object, whether it is neither a crowd nor difficult."""

    def find_hits(self, min_score: float) -> np.ndarray:
        """Return whether each object is counted and has a detection with at least `min_score`."""
        has_score = np.append(self.scores >= min_score, False)
        return self.is_counted & has_score[self.matched_detections]

    def find_misses(self, min_score: float) -> np.ndarray:
        """Return whether each object is counted and has no detection with at least `min_score`."""
        return self.is_counted & ~self.find_hits(min_score)


def match_detections(
    boxes: ArrayLike,
    scores: ArrayLike,
    classes: ArrayLike,
    object_boxes: ArrayLike,
    object_classes: ArrayLike,
    is_crowd: ArrayLike = False,
    is_difficult: ArrayLike = False,
    iou_threshold: float = 0.5,
) -> DetectionMatches:
    """Match one image's detections to its objects of the same class. Boxes are rows of x0, y0, x1, y1.

    Each detection takes the unmatched counted object with the highest IoU of at least `iou_threshold`, or else an
    ignored one. A difficult object absorbs one detection. A crowd absorbs any number, and its overlap is the
    fraction of the detection that it covers.
    """
    boxes, object_boxes = (np.asarray(array, np.float64).reshape(-1, 4) for array in (boxes, object_boxes))
    classes, object_classes = np.asarray(classes, np.int32), np.asarray(object_classes, np.int32)
    scores = np.asarray(scores, np.float64)
    if not (scores.shape == classes.shape == (len(boxes),) and object_classes.shape == (len(object_boxes),)):
        raise ValueError("scores, classes and object_classes must have one value for each of their boxes.")
    if np.isnan(scores).any() or not np.isfinite(boxes).all():
        raise ValueError("scores must not be NaN, and boxes must be finite.")
    is_crowd = np.broadcast_to(np.asarray(is_crowd, bool), object_classes.shape)
    is_counted = ~(is_crowd | np.asarray(is_difficult, bool))

    matched_objects, matched_detections = np.full(len(boxes), -1, np.int32), np.full(len(object_boxes), -1, np.int32)
    is_scored = np.zeros(len(boxes), bool)
    order = np.argsort(-scores, kind="stable")
    for class_index in np.unique(classes):
        detections = order[classes[order] == class_index][:MAX_DETECTIONS_PER_CLASS]
        is_scored[detections] = True
        objects = np.flatnonzero(object_classes == class_index)[::-1]  # the last object wins a tie
        overlaps = _compute_overlaps(boxes[detections], object_boxes[objects], is_crowd[objects])
        is_overlapping = overlaps >= iou_threshold
        for row in np.flatnonzero(is_overlapping.any(axis=1)):
            is_candidate = is_overlapping[row] & (is_crowd[objects] | (matched_detections[objects] < 0))
            if (is_candidate & is_counted[objects]).any():
                is_candidate &= is_counted[objects]
            if is_candidate.any():
                matched_objects[detections[row]] = match = objects[np.where(is_candidate, overlaps[row], -1).argmax()]
                if matched_detections[match] < 0:
                    matched_detections[match] = detections[row]
    is_true, is_false = np.append(is_counted, False)[matched_objects], is_scored & (matched_objects < 0)
    return DetectionMatches(
        scores, classes, matched_objects, is_true, is_false, object_classes, matched_detections, is_counted
    )


def _compute_overlaps(boxes: np.ndarray, object_boxes: np.ndarray, is_crowd: np.ndarray) -> np.ndarray:
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1, keepdims=True)
    coverage = compute_box_intersection(boxes, object_boxes) / np.maximum(areas, 1e-12)
    return np.where(is_crowd, coverage, compute_box_iou(boxes, object_boxes))


class DetectionScorer:
    """Accumulates matches, storing a few numbers for each detection and each missed object. Not thread-safe."""

    def __init__(self, class_count: int) -> None:
        self._class_count = class_count
        self._group_indices: dict[Hashable, int] = {}
        self._detections = [np.empty((0, 4))]  # class, group, score, is_true
        self._misses = [np.empty((0, 2), np.int32)]  # class, group

    def add_image(self, matches: DetectionMatches, group_id: Hashable) -> None:
        """Add one image. Images with one `group_id` are dependent. Equal scores rank in the order of addition."""
        all_classes = np.concatenate([matches.classes, matches.object_classes])
        if ((all_classes < 0) | (all_classes >= self._class_count)).any():
            raise ValueError(f"Class indices must be from 0 to below class_count = {self._class_count}.")
        group = self._group_indices.setdefault(group_id, len(self._group_indices))
        rows = np.column_stack([matches.classes, np.full_like(matches.classes, group), matches.scores, matches.is_true])
        self._detections.append(rows[matches.is_true | matches.is_false])
        missed_classes = matches.object_classes[matches.find_misses(-np.inf)]
        self._misses.append(np.column_stack([missed_classes, np.full_like(missed_classes, group)]))

    def compute_average_precision(self, rng: np.random.Generator) -> ClassScores:
        """Return each class's 101-point interpolated average precision; NaN for a class with no counted object."""
        return estimate_class_scores(self.build_score_function(), len(self._group_indices), rng)

    def build_score_function(self) -> ScoreFunction:
        """Return the average precisions as a function of the groups' weights, in their order of addition."""
        detections, misses = np.concatenate(self._detections), np.concatenate(self._misses)
        detections = detections[np.lexsort([-detections[:, 2], detections[:, 0]])]
        class_rows = np.split(detections, np.searchsorted(detections[:, 0], np.arange(1, self._class_count)))
        group_count = len(self._group_indices)
        curves = [
            _PrecisionRecallCurve(rows[:, 1].astype(int), rows[:, 3] > 0, misses[misses[:, 0] == index, 1], group_count)
            for index, rows in enumerate(class_rows)
        ]
        return lambda *weights: np.array([curve.compute_area(*weights) for curve in curves])


class _PrecisionRecallCurve:
    """One class's curve as a function of the groups' weights. Only true detections add points to it."""

    def __init__(self, groups: np.ndarray, is_true: np.ndarray, missed_groups: np.ndarray, group_count: int) -> None:
        """`groups` and `is_true` describe the detections, by descending score."""
        self._true_groups, self._missed_groups = groups[is_true], missed_groups
        object_groups = np.concatenate([self._true_groups, missed_groups])
        self._mean_group_size = len(object_groups) / max(len(np.unique(object_groups)), 1)
        # Row i counts the false detections that rank between true detections i - 1 and i.
        rows = is_true.cumsum()[~is_true]
        shape = (len(self._true_groups) + 1, group_count + 1)
        self._false_counts = csr_array((np.ones(len(rows)), (rows, groups[~is_true])), shape)[:-1, :-1]

    def compute_area(self, weights: np.ndarray, success_weights: np.ndarray, failure_weights: np.ndarray) -> np.ndarray:
        """Return one class's row of a `ScoreFunction`: a success is a group of top hits, a failure one of misses."""
        if not self._mean_group_size:
            return np.full(success_weights.shape, np.nan)
        true_counts, false_counts = (
            np.cumulative_sum(counts, axis=0, include_initial=True)[:, None]
            for counts in (weights[self._true_groups], self._false_counts @ weights)
        )
        true_counts = true_counts + self._mean_group_size * success_weights
        miss_counts = weights[self._missed_groups].sum(axis=0) + self._mean_group_size * failure_weights
        recall = true_counts / (true_counts[-1] + miss_counts)
        precision = true_counts / np.maximum(true_counts + false_counts, 1e-300)
        envelope = np.maximum.accumulate(precision[::-1])[::-1]
        threshold_counts = np.diff(np.searchsorted(_RECALL_THRESHOLDS, recall, side="right"), axis=0, prepend=0)
        return (envelope * threshold_counts).sum(axis=0) / len(_RECALL_THRESHOLDS)
