"""Turn one image's dense outputs into detections, masks and position weights, in NumPy.

Boxes are rows of left, top, right and bottom. `dense_logits` are log-odds of shape (class_count, position_count).
"""

from dataclasses import dataclass, replace

import cv2
import numpy as np
from scipy.special import expit, logit

from ...export.tasks.postprocessing import Postprocessing
from ..metrics.localization import compute_box_iou

DEFAULT_MIN_SCORE = 0.25
DEFAULT_MAX_DETECTIONS = 300

type Placement = tuple[int, int, int, int]  # as in `DecodedImage`


@dataclass(frozen=True, eq=False)
class Detections:
    """One image's detections, by descending score.

    `boxes` is (count, 4): left, top, right and bottom in pixels. `scores` are probabilities, `class_indices`
    index the model's labels, and `anchor_indices` index the positions of its dense outputs.
    """

    boxes: np.ndarray
    scores: np.ndarray
    class_indices: np.ndarray
    anchor_indices: np.ndarray

    def __len__(self) -> int:
        return len(self.scores)

    def to_original(self, placement: Placement, size: tuple[int, int]) -> Detections:
        """Return the detections in, and clipped to, an image of `size` (height, width) at `placement` in the input."""
        origin, sides = np.tile(placement[:2], 2), np.tile(size[::-1], 2)
        boxes = (self.boxes - origin) * sides / (np.tile(placement[2:], 2) - origin)
        return replace(self, boxes=boxes.clip(0, sides).astype(np.float32))


def decode_detections(
    dense_logits: np.ndarray,
    boxes: np.ndarray,
    postprocessing: Postprocessing,
    min_score: float = DEFAULT_MIN_SCORE,
    max_count: int = DEFAULT_MAX_DETECTIONS,
) -> Detections:
    """Return at most `max_count` detections with at least `min_score`, in the input pixels of `boxes`."""
    is_candidate = dense_logits >= logit(min_score)
    if not postprocessing.is_multilabel:
        is_candidate &= np.arange(len(dense_logits))[:, None] == dense_logits.argmax(axis=0)
    class_indices, anchors = np.nonzero(is_candidate)
    logits = dense_logits[class_indices, anchors]
    order = np.argsort(-logits, kind="stable")
    if postprocessing.iou_threshold is not None:
        groups = np.zeros_like(order) if postprocessing.is_class_agnostic else class_indices[order]
        order = order[_suppress_overlaps(boxes[anchors[order]], groups, postprocessing.iou_threshold, max_count)]
    order = order[:max_count]
    return Detections(boxes[anchors[order]], expit(logits[order]), class_indices[order], anchors[order])


def _suppress_overlaps(boxes: np.ndarray, groups: np.ndarray, iou_threshold: float, max_count: int) -> list[int]:
    """Return the first `max_count` indices that greedy NMS keeps of the sorted `boxes`, within each of `groups`."""
    is_remaining, selected = np.ones(len(boxes), bool), []
    while len(selected) < max_count and is_remaining.any():
        selected.append(index := int(is_remaining.argmax()))
        is_remaining[index] = False
        peers = np.flatnonzero(is_remaining & (groups == groups[index]))
        is_remaining[peers[compute_box_iou(boxes[index], boxes[peers])[0] > iou_threshold]] = False
    return selected


def decode_mask(
    dense_logits: np.ndarray,
    postprocessing: Postprocessing,
    input_size: tuple[int, int],
    placement: Placement | None = None,
    size: tuple[int, int] | None = None,
) -> np.ndarray:
    """Return the mask of an image of `size` (height, width) at `placement` in the input, by default of the input.

    It holds each pixel's class index as int16, shape `size`. For a multi-label segmenter it is boolean, shape
    (class_count, *size). The logits are interpolated bilinearly, and replicated over any part that was cropped.
    """
    assert postprocessing.grid is not None
    left, top, right, bottom = placement or (0, 0, *input_size[::-1])
    height, width = size or input_size
    cells_per_pixel = np.divide(postprocessing.grid, input_size)[::-1]
    steps = cells_per_pixel * ((right - left) / width, (bottom - top) / height)
    transform = np.column_stack([np.diag(steps), cells_per_pixel * (left, top) + steps / 2 - 0.5])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    maps = (
        cv2.warpAffine(class_map, transform, (width, height), flags=flags, borderMode=cv2.BORDER_REPLICATE)
        for class_map in dense_logits.reshape(-1, *postprocessing.grid)
    )
    if postprocessing.is_multilabel:
        return np.stack([class_map > 0 for class_map in maps])
    mask, max_logits = np.zeros((height, width), np.int16), next(maps)
    for class_index, class_map in enumerate(maps, start=1):  # one class at a time bounds the memory
        mask[class_map > max_logits] = class_index
        np.maximum(max_logits, class_map, out=max_logits)
    return mask


def decode_class_mask(
    dense_logits: np.ndarray, postprocessing: Postprocessing, input_size: tuple[int, int], class_index: int
) -> np.ndarray:
    """Return a segmenter's boolean mask of `class_index`, shape `input_size`."""
    mask = decode_mask(dense_logits, postprocessing, input_size)
    return mask[class_index] if postprocessing.is_multilabel else mask == class_index


def compute_anchor_weights(
    class_logits: np.ndarray, boxes: np.ndarray, object_box: np.ndarray, iou_threshold: float = 0.5
) -> np.ndarray:
    """Return the position weights of the object in `object_box`, from the outputs for the unedited image.

    Anchors whose `boxes` have at least `iou_threshold` with it, or else the highest IoU, are weighted by their
    probability under `class_logits`, shape (position_count,). Unweighted, the many that a one-to-one head
    suppresses would outvote the one that detects the object. The weights sum to 1, or to 0 if no box overlaps.
    """
    overlaps = np.nan_to_num(compute_box_iou(np.asarray(object_box), boxes)[0])
    is_matched = (overlaps >= min(iou_threshold, overlaps.max())) & (overlaps > 0)
    weights = np.where(is_matched, expit(class_logits.astype(np.float64)), 0)
    return (weights / (weights.sum() or 1)).astype(np.float32)


def compute_mask_weights(mask: np.ndarray, postprocessing: Postprocessing) -> np.ndarray:
    """Return the position weights of the boolean `mask` of the input: its coverage of each output pixel."""
    assert postprocessing.grid is not None
    return cv2.resize(mask.astype(np.float32), postprocessing.grid[::-1], interpolation=cv2.INTER_AREA).ravel()
