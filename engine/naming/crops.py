"""Select the image crops that represent a concept or maximally activate a neuron."""

import cv2
import numpy as np

from ...export.grid_geometry import GridGeometry
from ..data.decoding import DecodedImage
from ..features.segmentation import Segment

_CROP_FRACTIONS = (0.5, 0.4, 0.32, 0.25)  # of the image's height and width
_MIN_COVERAGE = 0.88
_DISTANCE_PENALTY = 0.1  # favors crops near the example among those with similar coverage
_NEURON_CROP_FRACTION = 0.32
_TOP_IMAGE_COUNT = 4
CONTEXT_SCALE = 2.5  # of a crop's side, to show what it is a part of


def crop_inside_mask(example: Segment, mask: np.ndarray, scale: float = 1) -> np.ndarray:
    """Return the largest crop of `example`'s image that `mask` nearly fills, or else the best smallest one.

    A larger crop would show the object next to a background, and graying out the rest would show its outline.
    `scale` widens the crop about its center.
    """
    size, center = np.array(mask.shape), np.reshape(example.box, (2, 2)).mean(axis=0)
    sums = cv2.integral(mask.astype(np.uint8))
    for fraction in _CROP_FRACTIONS:
        height, width = np.maximum(size * fraction, 1).astype(int).tolist()
        areas = sums[height:, width:] - sums[:-height, width:] - sums[height:, :-width] + sums[:-height, :-width]
        if areas.max() >= _MIN_COVERAGE * height * width or fraction == _CROP_FRACTIONS[-1]:
            y, x = np.ogrid[: areas.shape[0], : areas.shape[1]]
            distance = np.hypot((y + height / 2 - center[0]) / size[0], (x + width / 2 - center[1]) / size[1])
            top, left = divmod(int((areas / (height * width) - _DISTANCE_PENALTY * distance).argmax()), areas.shape[1])
            return _crop_around(example.image.pixels, (top + height // 2, left + width // 2), fraction * scale)
    raise AssertionError("the last of _CROP_FRACTIONS always yields a crop")


def crop_at_position(image: DecodedImage, position: int, geometry: GridGeometry, scale: float = 1) -> np.ndarray:
    """Return the crop of `image` around `position`, an index into the flattened feature map, widened by `scale`."""
    (y_centers, x_centers), (y, x) = (
        geometry.compute_centers(image.pixels.shape[:2]),
        divmod(position, geometry.grid[1]),
    )
    return _crop_around(image.pixels, (y_centers[y], x_centers[x]), _NEURON_CROP_FRACTION * scale)


def _crop_around(pixels: np.ndarray, center: tuple[int, int], fraction: float) -> np.ndarray:
    """Return the crop with `fraction` of each side of `pixels` that is nearest to `center`, which is (y, x)."""
    size = np.array(pixels.shape[:2])
    crop_size = np.clip(size * fraction, 1, size).astype(int)
    top, left = np.clip(center - crop_size // 2, 0, size - crop_size)
    return pixels[top : top + crop_size[0], left : left + crop_size[1]].copy()


def select_top_images(activations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and weights of the images with the highest `activations` of one neuron.

    A weight is proportional to the squared margin over the first image that is not selected.

    >>> indices, weights = select_top_images(np.array([0, 5, 1, 1, 3, 1, 1.0]))
    >>> indices.tolist(), weights.tolist()
    ([1, 4], [0.8, 0.2])
    """
    order = np.argsort(-activations, kind="stable")[: _TOP_IMAGE_COUNT + 1]
    weights = np.square(activations[order] - activations[order[-1]], dtype=float)
    return order[weights > 0], weights[weights > 0] / (weights.sum() or 1)
