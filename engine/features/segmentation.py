"""Segmentation of images into superpixels, and rendering of segments as model inputs (patches)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from ...kernels.segments import compute_max_jaccard, measure_segments
from ...kernels.superpixels import assign_pixels, enforce_connectivity, update_centers
from ..data.decoding import DecodedImage

_COMPACTNESS = 20
_BLUR_SIGMA = 1
_ITERATION_COUNT = 10
_MIN_AREA_FRACTION = 0.001
_DUPLICATE_JACCARD_THRESHOLD = 0.5
_COARSE_STEP = 12  # pixels between centers in the subsampled image on which they are fitted


@dataclass(frozen=True, eq=False, slots=True)
class Segment:
    """The pixels of `image` where `label_map == label`. `box` is (top, left, bottom, right), half-open."""

    image: DecodedImage
    label_map: np.ndarray
    label: int
    box: Sequence[int] | np.ndarray

    @classmethod
    def from_mask(cls, image: DecodedImage, mask: np.ndarray) -> Segment:
        left, top, width, height = cv2.boundingRect(mask.astype(np.uint8))
        return cls(image, mask, 1, (top, left, top + height, left + width))

    def to_mask(self) -> np.ndarray:
        return self.label_map == self.label

    def crop_to_box(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the image's pixels and the segment's boolean mask, both cropped to `box`."""
        top, left, bottom, right = self.box
        return self.image.pixels[top:bottom, left:right], self.label_map[top:bottom, left:right] == self.label

    def render_patch(self, fill: float, size: tuple[int, int] | None = None) -> np.ndarray:
        """Return the segment on gray level `fill`, cropped to `box` and resized to `size` (height, width).

        `size` defaults to the image's.
        """
        pixels, mask = self.crop_to_box()
        filled = cv2.copyTo(pixels, mask.view(np.uint8), np.full_like(pixels, round(fill)))
        height, width = size or self.label_map.shape
        return cv2.resize(filled, (width, height), interpolation=cv2.INTER_CUBIC)


def segment_image(image: DecodedImage, levels: Sequence[int]) -> list[Segment]:
    """Return the segments at all `levels`, except tiny ones and duplicates of a coarser level's."""
    planes = compute_lab_planes(image.pixels)
    coarser_levels: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
    segments: list[Segment] = []
    for level in sorted(set(levels)):
        label_map, areas, boxes, is_valid = _segment_level(planes, level)
        for coarser_level in coarser_levels:
            is_valid &= compute_max_jaccard(label_map, areas, *coarser_level) <= _DUPLICATE_JACCARD_THRESHOLD
        coarser_levels.append((label_map, areas, is_valid))
        segments += [Segment(image, label_map, label, boxes[label]) for label in np.flatnonzero(is_valid).tolist()]
    return segments


def sample_segments(image: DecodedImage, levels: Sequence[int], rng: np.random.Generator) -> Iterator[Segment]:
    """Yield segments of `image` in random order. A level is segmented once the previous one is exhausted."""
    planes = compute_lab_planes(image.pixels)
    choices = np.unique(levels)
    # Fine levels contribute more of a class's segments, so they are weighted likewise here.
    for level in rng.choice(choices, len(choices), replace=False, p=choices / choices.sum()):
        label_map, _, boxes, is_valid = _segment_level(planes, int(level))
        for label in rng.permutation(np.flatnonzero(is_valid)).tolist():
            yield Segment(image, label_map, label, boxes[label])


def compute_lab_planes(pixels: np.ndarray) -> np.ndarray:
    """Convert RGB `pixels` to smoothed CIELAB divided by the compactness, shape (3, height, width)."""
    low, high = float(pixels.min()), float(pixels.max())
    normalized = (pixels - np.float32(low)) * np.float32(1 / (high - low or 1))
    lab = cv2.cvtColor(normalized, cv2.COLOR_RGB2Lab)
    lab = cv2.GaussianBlur(lab, (0, 0), _BLUR_SIGMA, borderType=cv2.BORDER_REFLECT)
    return np.multiply(lab.transpose(2, 0, 1), np.float32(1 / _COMPACTNESS), order="C")


def compute_superpixels(planes: np.ndarray, target_count: int) -> tuple[np.ndarray, int]:
    """Return an int16 label map of about `target_count` connected segments, and their exact count.

    This is SLIC (Achanta et al., 2012). The centers are fitted on a subsampled image, and only the last
    assignment uses every pixel.

    >>> halves = np.zeros((32, 64, 3), np.uint8)
    >>> halves[:, 40:] = 255
    >>> label_map, segment_count = compute_superpixels(compute_lab_planes(halves), 2)
    >>> segment_count, label_map[0, [0, 37, 42, 63]].tolist()
    (2, [0, 0, 1, 1])
    """
    _, height, width = planes.shape
    step = max(np.sqrt(height * width / target_count), 1.0)
    row_count, column_count = max(round(height / step), 1), max(round(width / step), 1)
    step = max(height / row_count, width / column_count)
    stride = max(min(int(step / _COARSE_STEP), height, width), 1)
    offset = stride // 2
    coarse = np.ascontiguousarray(planes[:, offset::stride, offset::stride])
    # All centers start with the same color, so the first assignment is the regular grid.
    centers = np.zeros((row_count * column_count, 5), np.float32)
    grid = np.indices((row_count, column_count)).reshape(2, -1).T + 0.5
    centers[:, :2] = (grid * (height / row_count, width / column_count) - 0.5 - offset) / stride
    label_map = np.zeros(coarse.shape[1:], np.int32)
    for _ in range(_ITERATION_COUNT - 1):
        assign_pixels(coarse, centers, step / stride, label_map)
        update_centers(coarse, label_map, centers)
    centers[:, :2] = centers[:, :2] * stride + offset
    label_map = np.zeros((height, width), np.int32)
    assign_pixels(planes, centers, step, label_map)
    connected = np.empty((height, width), np.int16)
    return connected, enforce_connectivity(label_map, max(label_map.size // (2 * len(centers)), 1), connected)


def _segment_level(planes: np.ndarray, level: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the label map and, per segment, the area, the box and whether the area is large enough."""
    label_map, segment_count = compute_superpixels(planes, level)
    areas, boxes = measure_segments(label_map, segment_count)
    return label_map, areas, boxes, areas >= _MIN_AREA_FRACTION * label_map.size
