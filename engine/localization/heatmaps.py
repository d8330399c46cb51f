"""Coordinate transforms from a heatmap at a layer's resolution to the pixels of the original image."""

import cv2
import numpy as np
from numpy.typing import NDArray

from ...export.errors import InputError
from ...export.grid_geometry import GridAxis, GridGeometry
from ..data.annotation import Box, Size
from ..data.decoding import DecodedImage
from ..results.result import StoredResult


def limit_size(size: Size, max_side: int, enlarge: bool = False) -> Size:
    """Scale `size` down so that no side exceeds `max_side`. With `enlarge`, also scale a smaller size up."""
    scale = max_side / max(size) if enlarge or max(size) > max_side else 1
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def compute_box_scale(source_size: Size, target_size: Size) -> NDArray[np.float64]:
    """Return the factors that rescale a box (left, top, right, bottom) from `source_size` to `target_size`."""
    return np.tile([target_size[1] / source_size[1], target_size[0] / source_size[0]], 2)


def warp_to_original(image: DecodedImage, size: Size) -> NDArray[np.uint8]:
    """Warp the model's input to the original's frame and aspect ratio, at `size`. Cropped areas are black."""
    left, top, right, bottom = image.placement
    scale_x, scale_y = size[1] / (right - left), size[0] / (bottom - top)
    affine = np.array([[scale_x, 0, (0.5 - left) * scale_x - 0.5], [0, scale_y, (0.5 - top) * scale_y - 0.5]])
    return np.asarray(cv2.warpAffine(image.pixels, affine, size[::-1]), np.uint8)


def compute_input_box(image: DecodedImage) -> Box:
    """Return the extent of the model's input as a box in the original image's pixels."""
    left, top, right, bottom = image.placement
    scale_x, scale_y = image.size[1] / (right - left), image.size[0] / (bottom - top)
    height, width = image.pixels.shape[:2]
    return -left * scale_x, -top * scale_y, (width - left) * scale_x, (height - top) * scale_y


def upsample_map(
    heatmap: NDArray[np.floating], geometry: GridGeometry, input_box: Box, size: Size, output_size: Size | None = None
) -> NDArray[np.float32]:
    """Interpolate `heatmap` over an image of `size`, into an array of shape `output_size` (default: `size`).

    The result is 0 outside `input_box`, the extent of the model's input.
    """
    left, top, right, bottom = input_box
    height, width = output_size or size
    y_weights = _compute_axis_weights(geometry.y, top / size[0], bottom / size[0], height)
    x_weights = _compute_axis_weights(geometry.x, left / size[1], right / size[1], width)
    return np.asarray(y_weights @ heatmap @ x_weights.T, np.float32)


def _compute_axis_weights(axis: GridAxis, start: float, stop: float, pixel_count: int) -> NDArray[np.float32]:
    """Return interpolation weights of shape (pixel_count, position_count) along one axis of an image.

    The model's input spans `start` to `stop`, as fractions of the image's side.
    """
    coordinates = ((np.arange(pixel_count) + 0.5) / pixel_count - start) / (stop - start)
    return axis.compute_weights(coordinates) * ((coordinates >= 0) & (coordinates <= 1))[:, None]


def heat_map(result: StoredResult, photo: int) -> NDArray[np.float32]:
    """Return the concept's probability at each pixel of the image `result.localization.located[photo]`.

    The shape is the original image's (height, width). The concept's mask is ``> 0.5``.

    Parameters
    ----------
    result
        A result of `locate`, with its arrays.
    photo
        The image's index in `result.localization.located`.
    """
    if result.localization is None or result.localization.heat not in result.arrays:
        raise InputError("This result has no heat maps. Run locate to compute them.")
    record = result.localization.located[photo]
    heatmap, stored = result.arrays[result.localization.heat][photo], result.localization.cells
    assert stored is not None
    return upsample_map(heatmap, stored.to_geometry(heatmap.shape), record.seen, record.size)
