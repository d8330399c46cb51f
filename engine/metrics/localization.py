"""Localization metrics of heatmaps, against ground truth or against saliency maps.

MaxBoxAccV2 and PxAP follow Choe et al., "Evaluating Weakly Supervised Object Localization Methods Right"
(CVPR 2020): each heatmap is min-max normalized to 0..1, and scored at 224 x 224.
"""

from collections import defaultdict
from dataclasses import dataclass
from math import fsum, sqrt
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from ...export.errors import InputError
from ..data.annotation import Annotation, Boxes, Mask, Size, find_component_boxes, resize_nearest
from .intervals import compute_wilson_interval

Heatmap = NDArray[np.floating[Any]]
Interval = tuple[float, float]

HEATMAP_THRESHOLD = 0.5
_HIT_IOU_THRESHOLD = 0.5
# The center baseline has the image's aspect ratio and half its area, so it matches any centered object of
# that aspect ratio that covers at least a quarter of the image.
_CENTER_BOX_SCALE = sqrt(0.5)
# Larger images are downsampled to this side length. A layer's feature map has far lower resolution.
_MAX_SIDE = 640
_CURVE_SIZE = (224, 224)
_CURVE_THRESHOLD_COUNT = 100
_CURVE_IOU_THRESHOLDS = np.array([0.3, 0.5, 0.7])
_PXAP_BIN_COUNT = 1000


@dataclass(frozen=True, eq=False)
class RegionScore:
    """The scores of one predicted region and one predicted point against an image's ground truth."""

    box_iou: float
    """The best IoU of the largest connected component's box with a ground-truth box."""
    enclosing_iou: float
    """The best IoU of the whole region's bounding box with a ground-truth box."""
    pointed: bool
    """Whether the point is on the object."""
    iou: float
    """The pixelwise IoU of the region with the ground-truth mask or, without a mask, the filled boxes."""
    highlighted: float
    """The fraction of the image that the region covers."""


@dataclass(frozen=True, eq=False)
class ImageScore:
    """One image's contribution to a summary. Its memory size is independent of the image's size."""

    heatmap_score: RegionScore
    center_score: RegionScore
    box_curve: NDArray[np.float64]
    """Per heatmap threshold, the best IoU of any connected component's box with a ground-truth box."""
    pixel_counts: NDArray[np.int64] | None
    """Heatmap histograms of background and object pixels, shape (2, bin_count); None without a mask."""


@dataclass(frozen=True)
class LocalizationSummary:
    """Metrics in 0..1 over the scored images, with 95% intervals. `centre_*` is the center baseline.

    The field names are keys of stored results.
    """

    photos: int
    accuracy: float
    accuracy_interval: Interval
    enclosing_accuracy: float
    enclosing_accuracy_interval: Interval
    pointing: float
    pointing_interval: Interval
    iou: float
    box_iou: float
    highlighted: float
    max_box_acc_v2: float
    photos_with_masks: int
    pxap: float | None
    centre_accuracy: float
    centre_accuracy_interval: Interval
    centre_pointing: float
    centre_iou: float


def compute_enclosing_box(mask: Mask) -> NDArray[np.float64] | None:
    """Return the bounding box (x0, y0, x1, y1) of `mask`, or None if `mask` is empty."""
    x, y, width, height = cv2.boundingRect(np.ascontiguousarray(mask, bool).view(np.uint8))
    return np.array([x, y, x + width, y + height], np.float64) if width else None


def compute_box_intersection(boxes_a: Boxes, boxes_b: Boxes) -> NDArray[np.float64]:
    """Return the pairwise intersection areas, shape (K, M), of K `boxes_a` and M `boxes_b`."""
    a, b = np.reshape(boxes_a, (-1, 1, 4)), np.reshape(boxes_b, (1, -1, 4))
    return (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(0).prod(axis=-1)


def compute_box_iou(boxes_a: Boxes, boxes_b: Boxes) -> NDArray[np.float64]:
    """Return the pairwise intersection over union, shape (K, M), of K `boxes_a` and M `boxes_b`."""
    a, b = np.reshape(boxes_a, (-1, 1, 4)), np.reshape(boxes_b, (1, -1, 4))
    overlap = compute_box_intersection(a, b)
    union = (a[..., 2:] - a[..., :2]).prod(axis=-1) + (b[..., 2:] - b[..., :2]).prod(axis=-1) - overlap
    return overlap / np.maximum(union, 1e-12)


def find_peak(heatmap: Heatmap) -> tuple[int, int] | None:
    """Return the (row, column) of the maximum, or None if `heatmap` is constant.

    If the maximum is a plateau, return its innermost point.
    """
    # The tolerance covers the rounding errors that interpolation leaves on a plateau.
    is_max = heatmap >= heatmap.max() - 1e-6 * np.ptp(heatmap)
    if is_max.all():
        return None
    left, top, width, height = cv2.boundingRect(np.ascontiguousarray(is_max).view(np.uint8))
    plateau = np.pad(is_max[top : top + height, left : left + width], 1).astype(np.uint8, order="C")
    distances = cv2.distanceTransform(plateau, cv2.DIST_L2, cv2.DIST_MASK_5)
    innermost = np.argwhere(distances == distances.max())
    row, column = innermost[np.square(innermost - innermost.mean(axis=0)).sum(axis=1).argmin()]
    return int(top + row - 1), int(left + column - 1)


def score_image(heatmap: Heatmap, annotation: Annotation) -> ImageScore:
    """Score `heatmap`, probabilities at the image's resolution, against `annotation`. Thread-safe."""
    image_size = (heatmap.shape[0], heatmap.shape[1])
    if annotation.mask is not None and annotation.mask.shape != image_size:
        raise InputError(f"The heatmap's size is {image_size}, and the ground-truth mask's {annotation.mask.shape}.")
    size = _limit_size(image_size)
    heatmap = _resample_heatmap(heatmap, size)
    boxes = _scale_boxes(annotation.boxes, image_size, size)
    target = _rasterize_boxes(boxes, size) if annotation.mask is None else resize_nearest(annotation.mask, size)
    is_valid = np.ones(size, bool) if annotation.void is None else ~resize_nearest(annotation.void, size)

    def score_region(region: Mask, point: tuple[int, int] | None) -> RegionScore:
        region_box = compute_enclosing_box(region)
        union = np.count_nonzero((region | target) & is_valid)
        return RegionScore(
            box_iou=float(compute_box_iou(find_component_boxes(region)[:1], boxes).max(initial=0)),
            enclosing_iou=0.0 if region_box is None else float(compute_box_iou(region_box, boxes).max(initial=0)),
            pointed=point is not None and bool(target[point]),
            iou=float(np.count_nonzero(region & target & is_valid) / max(union, 1)),
            highlighted=float(np.count_nonzero(region) / region.size),
        )

    center_box = (0.5 + np.array([[-0.5, -0.5, 0.5, 0.5]]) * _CENTER_BOX_SCALE) * (size[::-1] * 2)
    normalized = _normalize_min_max(resize_nearest(heatmap, _CURVE_SIZE))
    return ImageScore(
        heatmap_score=score_region(heatmap > HEATMAP_THRESHOLD, find_peak(heatmap)),
        center_score=score_region(_rasterize_boxes(center_box, size), (size[0] // 2, size[1] // 2)),
        box_curve=_compute_box_curve(normalized, _scale_boxes(annotation.boxes, image_size, _CURVE_SIZE)),
        pixel_counts=None if annotation.mask is None else _count_pixels(normalized, target, is_valid),
    )


class LocalizationScorer:
    """Accumulates image scores, in any order, storing a few numbers per image."""

    def __init__(self) -> None:
        self._values: dict[str, list[float]] = defaultdict(list)
        self._box_hit_counts = np.zeros((_CURVE_THRESHOLD_COUNT, len(_CURVE_IOU_THRESHOLDS)), np.int64)
        self._pixel_counts = np.zeros((2, _PXAP_BIN_COUNT), np.int64)
        self._mask_count = 0

    def __len__(self) -> int:
        return len(self._values["iou"])

    def add_image(self, heatmap: Heatmap, annotation: Annotation) -> ImageScore:
        """Score `heatmap` against `annotation`, accumulate the score and return it."""
        score = score_image(heatmap, annotation)
        self.add_score(score)
        return score

    def add_score(self, score: ImageScore) -> None:
        """Accumulate a result of `score_image`. Not thread-safe."""
        for prefix, region_score in [("", score.heatmap_score), ("centre_", score.center_score)]:
            for name, value in vars(region_score).items():
                self._values[prefix + name].append(value)
        self._box_hit_counts += score.box_curve[:, None] >= _CURVE_IOU_THRESHOLDS
        if score.pixel_counts is not None:
            self._pixel_counts += score.pixel_counts
            self._mask_count += 1

    def compute_summary(self) -> LocalizationSummary:
        """Return the metrics over all images added so far, or raise InputError if there are none."""
        if not (image_count := len(self)):
            raise InputError("None of the images has an object in the ground truth. Do their names match?")

        def compute_mean(name: str) -> float:
            return fsum(self._values[name]) / image_count

        def count_hits(name: str) -> int:
            return sum(value >= _HIT_IOU_THRESHOLD for value in self._values[name])

        return LocalizationSummary(
            photos=image_count,
            accuracy=count_hits("box_iou") / image_count,
            accuracy_interval=compute_wilson_interval(count_hits("box_iou"), image_count),
            enclosing_accuracy=count_hits("enclosing_iou") / image_count,
            enclosing_accuracy_interval=compute_wilson_interval(count_hits("enclosing_iou"), image_count),
            pointing=compute_mean("pointed"),
            pointing_interval=compute_wilson_interval(count_hits("pointed"), image_count),
            iou=compute_mean("iou"),
            box_iou=compute_mean("box_iou"),
            highlighted=compute_mean("highlighted"),
            max_box_acc_v2=float(self._box_hit_counts.max(axis=0).mean() / image_count),
            photos_with_masks=self._mask_count,
            pxap=_compute_average_precision(self._pixel_counts),
            centre_accuracy=count_hits("centre_box_iou") / image_count,
            centre_accuracy_interval=compute_wilson_interval(count_hits("centre_box_iou"), image_count),
            centre_pointing=compute_mean("centre_pointed"),
            centre_iou=compute_mean("centre_iou"),
        )


def _rank_values(values: Heatmap) -> NDArray[np.float64]:
    """Return the flat average ranks of `values`. `scipy.stats` has them, but takes half a second to import."""
    _, inverse, counts = np.unique(values.ravel(), return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[inverse]


def compute_saliency_agreement(heatmap: Heatmap, saliency: Heatmap) -> tuple[bool, float, float]:
    """Return the pointing hit, Spearman's correlation and SSIM of `heatmap` and `saliency`, both in 0..1.

    `saliency` substitutes for the object's mask (HINT's supplement, section 6.2): a hit means that it is
    above 0.5 at the heatmap's peak. The correlation is 0 if either map is constant.
    """
    from skimage.metrics import structural_similarity

    if heatmap.shape != saliency.shape:
        raise InputError(f"The heatmap's size is {heatmap.shape}, and the saliency map's {saliency.shape}.")
    size = _limit_size((heatmap.shape[0], heatmap.shape[1]), _CURVE_SIZE[0])
    heatmap, saliency = _resample_heatmap(heatmap, size), _resample_heatmap(saliency, size)
    peak = find_peak(heatmap)
    has_variance = peak is not None and np.ptp(saliency) > 0
    correlation = np.corrcoef(_rank_values(heatmap), _rank_values(saliency))[0, 1] if has_variance else 0
    ssim_size = (max(size[0], 7), max(size[1], 7))  # SSIM's window is 7 x 7.
    maps = (resize_nearest(values, ssim_size).astype(np.float64) for values in (heatmap, saliency))
    ssim: Any = structural_similarity(*maps, data_range=1)
    return peak is not None and bool(saliency[peak] > HEATMAP_THRESHOLD), float(correlation), float(ssim)


def _limit_size(size: Size, max_side: int = _MAX_SIDE) -> Size:
    scale = min(1, max_side / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def _resample_heatmap(heatmap: Heatmap, size: Size) -> Heatmap:
    heatmap = resize_nearest(heatmap, size)
    if not np.isfinite(heatmap).all():
        raise InputError("A map has values that are not finite numbers, so it can't be scored.")
    return heatmap


def _scale_boxes(boxes: Boxes, old_size: Size, new_size: Size) -> Boxes:
    return np.reshape(boxes, (-1, 4)) * np.tile([new_size[1] / old_size[1], new_size[0] / old_size[0]], 2)


def _rasterize_boxes(boxes: Boxes, size: Size) -> Mask:
    mask = np.zeros(size, bool)
    for x0, y0, x1, y1 in np.ceil(boxes - 0.5).clip(0).astype(int):
        mask[y0:y1, x0:x1] = True
    return mask


def _normalize_min_max(heatmap: Heatmap) -> Heatmap:
    return (heatmap.astype(np.float64) - heatmap.min()) / (float(heatmap.max()) - float(heatmap.min()) or 1)


def _compute_box_curve(heatmap: Heatmap, true_boxes: Boxes) -> NDArray[np.float64]:
    """Return `ImageScore.box_curve` for a `heatmap` normalized to 0..1."""
    levels = np.ceil(heatmap * _CURVE_THRESHOLD_COUNT).astype(np.uint8, order="C")
    rectangles, thresholds = [], []
    for threshold in range(_CURVE_THRESHOLD_COUNT):
        # Contour tracing is several times faster than connected-component labeling.
        contours, hierarchy = cv2.findContours(
            (levels > threshold).view(np.uint8), cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE
        )
        outer = [cv2.boundingRect(contour) for i, contour in enumerate(contours) if hierarchy[0, i, 3] < 0]
        rectangles += outer
        thresholds += [threshold] * len(outer)
    boxes = np.array(rectangles, np.float64).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    curve = np.zeros(_CURVE_THRESHOLD_COUNT)
    for true_box in true_boxes:
        np.maximum.at(curve, np.array(thresholds, np.intp), compute_box_iou(boxes, true_box)[:, 0])
    return curve


def _count_pixels(heatmap: Heatmap, target: Mask, is_valid: Mask) -> NDArray[np.int64]:
    """Return `ImageScore.pixel_counts` for a `heatmap` normalized to 0..1."""
    bins = np.rint(heatmap * (_PXAP_BIN_COUNT - 1)).astype(np.intp)
    bins += _PXAP_BIN_COUNT * resize_nearest(target, _CURVE_SIZE)
    return np.bincount(bins[resize_nearest(is_valid, _CURVE_SIZE)], minlength=2 * _PXAP_BIN_COUNT).reshape(2, -1)


def _compute_average_precision(pixel_counts: NDArray[np.int64]) -> float | None:
    background, foreground = pixel_counts[:, ::-1]
    if not foreground.any():
        return None
    precision = foreground.cumsum() / np.maximum((foreground + background).cumsum(), 1)
    return float((precision * foreground).sum() / foreground.sum())
