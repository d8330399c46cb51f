"""The targets of a detector's anchors and a segmenter's pixels, and a small weighted sample of those positions."""

import cv2
import numpy as np
from scipy.special import expit

from ...export.class_rows import RowBlock
from ..data.annotation_objects import ImageObjects
from ..metrics.localization import compute_box_iou

_POSITIONS_PER_STRATUM = 12
_MATCH_IOU, _NEAR_IOU = 0.5, 0.2
_MIN_RELATIVE_PROBABILITY = 0.5  # of an object's best anchor, for another anchor to be a positive too
_ERROR_LEVELS = 0.02, 0.5  # of a position's largest error in probability


def label_anchors(
    dense_logits: np.ndarray, boxes: np.ndarray, objects: ImageObjects, class_indices: np.ndarray, has_nms: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return each anchor's targets, shape (anchor_count, class_count), and its stratum.

    An object's positives are the matching anchors that the model itself prefers, for any class, since a shortcut may
    have swapped the class. Without NMS only the best one is, and otherwise the remaining matches are ignored.
    """
    targets, strata = np.zeros((len(boxes), len(class_indices)), np.float32), np.zeros(len(boxes), int)
    probabilities, centers = expit(dense_logits.max(axis=0).astype(np.float64)), (boxes[:, :2] + boxes[:, 2:]) / 2
    is_positive = np.zeros(targets.shape, bool)
    for class_index, box, is_crowd in zip(objects.classes, objects.input_boxes, objects.is_crowd, strict=True):
        overlaps, is_class = np.nan_to_num(compute_box_iou(box, boxes)[0]), class_indices == class_index
        strata |= overlaps >= _NEAR_IOU
        if is_crowd:
            targets[np.ix_(((centers >= box[:2]) & (centers <= box[2:])).all(axis=1), is_class)] = np.nan
        elif (preferences := probabilities * (overlaps >= _MATCH_IOU)).any():
            is_preferred = preferences >= (_MIN_RELATIVE_PROBABILITY if has_nms else 1) * preferences.max()
            targets[np.ix_((preferences > 0) & has_nms, is_class)] = np.nan
            is_positive[np.ix_(is_preferred, is_class)] = True
            strata[is_preferred] |= 2 + 2 * is_class.any()
    return np.where(is_positive, 1, targets), strata


def label_pixels(
    class_map: np.ndarray, grid: tuple[int, int], class_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each output pixel's targets, shape (pixel_count, class_count), and its stratum, or -1 to leave it out."""
    labels = cv2.resize(class_map, grid[::-1], interpolation=cv2.INTER_NEAREST_EXACT).ravel()
    is_class = labels[:, None] == class_indices
    return is_class.astype(np.float32), np.where(labels < 0, -1, np.where(is_class.any(axis=1), labels + 1, 0))


def sample_positions(
    logits: np.ndarray, targets: np.ndarray, strata: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of a sample of the positions, and how many positions each stands for.

    The `strata` are divided further by the error of `logits`, so that the sample holds the few that matter.
    """
    errors = np.nan_to_num(np.abs(expit(logits) - targets)).max(axis=1)
    strata = np.where(strata < 0, -1, strata * (len(_ERROR_LEVELS) + 1) + np.digitize(errors, _ERROR_LEVELS))
    indices, weights = [np.empty(0, int)], [np.empty(0)]
    for stratum in np.flatnonzero(np.bincount(strata[strata >= 0])):
        members = np.flatnonzero(strata == stratum)
        indices.append(sample := rng.choice(members, min(len(members), _POSITIONS_PER_STRATUM), replace=False))
        weights.append(np.full(len(sample), len(members) / len(sample)))
    return np.concatenate(indices), np.concatenate(weights)


def gather_anchor_features(features: np.ndarray, block: RowBlock, anchors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of those `anchors` that `block` produces, and the columns of `features` for them as rows."""
    assert block.anchors is not None
    _, indices, positions = np.intersect1d(anchors, block.anchors, return_indices=True)
    return indices, features[:, positions].T


def interpolate_features(features: np.ndarray, grid: tuple[int, ...], pixels: np.ndarray) -> np.ndarray:
    """Return `features` (channels, h, w) at the flat indices `pixels` of `grid`, bilinearly, a row for each."""
    sides = np.array(features.shape[1:])[:, None]
    coordinates = ((np.array(np.unravel_index(pixels, grid)) + 0.5) * sides / np.array(grid)[:, None] - 0.5).clip(0)
    (top, left), (y, x) = coordinates.astype(int), (coordinates % 1).astype(np.float32)
    bottom, right = np.minimum([top + 1, left + 1], sides - 1)
    upper, lower = (features[:, row, left] * (1 - x) + features[:, row, right] * x for row in (top, bottom))
    return (upper * (1 - y) + lower * y).T
