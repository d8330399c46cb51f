"""Rasterization of the polygons and run-length encodings that annotation formats have in common."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ...export.errors import InputError
from .annotation import MAX_MASK_PIXELS, Mask, Size, SourceObject


def build_polygon_object(label: str, vertices: NDArray[np.float64], source_size: tuple[float, float]) -> SourceObject:
    """Return the object that `vertices`, shape (n, 2) as x, y, outline in an image of `source_size`."""
    (x0, y0), (x1, y1) = vertices.min(axis=0).tolist(), vertices.max(axis=0).tolist()
    return SourceObject(label, (x0, y0, x1, y1), partial(rasterize_polygons, [vertices], source_size))


def rasterize_polygons(polygons: Sequence[NDArray[np.float64]], source_size: tuple[float, float], size: Size) -> Mask:
    """Return the union of `polygons`, which were drawn in an image of `source_size`, as a mask of `size`."""
    mask = np.zeros(size, bool)
    for vertices in polygons:
        if not np.isfinite(vertices).all():
            raise InputError("a polygon has a vertex that is not a number.")
        _fill_polygon(mask, vertices * (size[1] / source_size[1], size[0] / source_size[0]))
    return mask


def expand_runs(runs: Sequence[int], shape: tuple[int, int]) -> Mask:
    """Return the row-major mask of `shape` whose alternating `runs` start with background."""
    if min(shape) <= 0 or shape[0] * shape[1] > MAX_MASK_PIXELS:
        raise InputError(f"a mask must have between 1 and {MAX_MASK_PIXELS:,} pixels.")
    if sum(runs) != shape[0] * shape[1] or min(runs) < 0:
        raise InputError("a mask's run lengths don't add up to its size.")
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(shape)


def _fill_polygon(mask: Mask, vertices: NDArray[np.float64]) -> None:
    """Set the pixels of `mask` whose centers are inside the polygon `vertices`, shape (n, 2) as x, y.

    OpenCV's and Pillow's fills would also set the outline.
    """
    if len(vertices) < 3:
        return
    pixels = np.ceil(vertices - 0.5).clip(0, mask.shape[::-1]).astype(np.intp)
    (left, top), (right, bottom) = pixels.min(axis=0), pixels.max(axis=0)
    crossings = np.zeros((bottom - top, right - left + 1), bool)
    for end in range(len(vertices)):
        (x0, y0), (x1, y1) = vertices[end - 1], vertices[end]
        rows = np.arange(*sorted((pixels[end - 1, 1], pixels[end, 1])))
        if rows.size:
            columns = np.ceil(x0 + (rows + 0.5 - y0) * (x1 - x0) / (y1 - y0) - 0.5).clip(left, right)
            crossings[rows - top, columns.astype(np.intp) - left] ^= True
    mask[top:bottom, left:right] |= np.logical_xor.accumulate(crossings, axis=1)[:, :-1]
