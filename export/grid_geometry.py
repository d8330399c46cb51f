"""Locate a layer's feature map positions in the input image, from the upstream sliding windows.

Stretching a feature map over the image can misalign it: a padded stride centers position i on pixel 16 i, not
16 i + 7.5, and Inception's unpadded feature map starts well inside the image.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from .graphs import get_attribute, get_dims, get_int_list, get_operand

_WINDOW_OPS = ("Conv", "MaxPool", "AveragePool", "LpPool")


class GridAxis(NamedTuple):
    """A feature map axis: position i is centered at `origin + i * step`, with image edges at 0 and 1."""

    origin: float
    step: float
    length: int

    @classmethod
    def from_uniform(cls, length: int) -> GridAxis:
        """Return an axis whose `length` positions tile the image uniformly."""
        return cls(0.5 / length, 1 / length, length)

    def resize_grid(self, length: int) -> GridAxis:
        """Return an axis that covers the same image extent with `length` positions."""
        step = self.step * self.length / length
        return GridAxis(self.origin + (step - self.step) / 2, step, length)

    def compute_weights(self, coordinates: np.ndarray) -> np.ndarray:
        """Return float32 linear interpolation weights [len(coordinates), length].

        The interpolant is constant beyond the centers of the outermost positions.
        """
        indices = ((coordinates - self.origin) / self.step).clip(0, self.length - 1)
        return (1 - np.abs(indices[:, None] - np.arange(self.length))).clip(0).astype(np.float32)


@dataclass(frozen=True)
class GridGeometry:
    """The coordinates of a feature map's positions in the model's input."""

    y: GridAxis
    x: GridAxis

    @classmethod
    def from_uniform(cls, grid: tuple[int, ...]) -> GridGeometry:
        """Return the geometry of a `grid` (h, w) that tiles the input uniformly."""
        return cls(*map(GridAxis.from_uniform, grid))

    @property
    def grid(self) -> tuple[int, int]:
        return self.y.length, self.x.length

    def resize_grid(self, grid: tuple[int, ...]) -> GridGeometry:
        """Return a geometry that covers the same input extent with `grid` (h, w) positions."""
        return GridGeometry(self.y.resize_grid(grid[0]), self.x.resize_grid(grid[1]))

    def upsample_maps(self, maps: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
        """Interpolate `maps` [..., h, w] over the input, scaled to `size` (height, width)."""
        y_weights, x_weights = self.compute_weights(size)
        return y_weights @ maps @ x_weights.T

    def downsample_masks(self, masks: np.ndarray) -> np.ndarray:
        """Return the fraction [..., h, w] of each position's neighborhood in `masks` [..., height, width]."""
        y_weights, x_weights = (w / np.maximum(w.sum(axis=0), 1e-9) for w in self.compute_weights(masks.shape[-2:]))
        return y_weights.T @ masks.astype(np.float32) @ x_weights

    def compute_centers(self, size: tuple[int, ...]) -> list[np.ndarray]:
        """Return the pixel rows and columns of the positions' centers, in an input scaled to `size`."""
        axes = zip((self.y, self.x), size[:2], strict=True)
        return [((a.origin + a.step * np.arange(a.length)) * n).astype(int).clip(0, n - 1) for a, n in axes]

    def compute_weights(self, size: tuple[int, ...]) -> list[np.ndarray]:
        """Return the interpolation weights [height, h] and [width, w] for an input scaled to `size`."""
        return [_compute_pixel_weights(self.y, size[0]), _compute_pixel_weights(self.x, size[1])]


@functools.lru_cache(64)
def _compute_pixel_weights(axis: GridAxis, pixel_count: int) -> np.ndarray:
    return axis.compute_weights((np.arange(pixel_count) + 0.5) / pixel_count)


def infer_grid_geometries(
    graph: ir.Graph, size: tuple[int, int], grids: Mapping[ir.Value, tuple[int, int]]
) -> dict[ir.Value, GridGeometry]:
    """Return the geometry of each tensor in `grids`, for an input of `size` (height, width).

    A feature map resized by anything but a sliding window, as in Swin, is assumed to be resampled uniformly.
    """
    geometries = {graph.inputs[0]: GridGeometry.from_uniform(size)}
    for node in graph:
        sources = [geometries[value] for value in node.inputs if value in geometries]
        if not sources or node.op_type in ("Shape", "Size"):
            continue
        geometry = _propagate_geometry(node, _merge_geometries(sources))
        for value in node.outputs:
            geometries[value] = geometry.resize_grid(grids[value]) if grids.get(value, (1, 1)) != (1, 1) else geometry
    # Shifts and windowed attention can invalidate the propagation; fall back to a uniform grid then.
    return {
        value: geometry if _is_within_image(geometry := geometries.get(value, uniform).resize_grid(grid)) else uniform
        for value, grid in grids.items()
        for uniform in [GridGeometry.from_uniform(grid)]
    }


def _merge_geometries(sources: list[GridGeometry]) -> GridGeometry:
    """Average the geometries of the largest `sources`, since merging branches may be offset.

    A branch pooled to a single position only scales the others, so it is ignored.
    """
    grid = max(source.grid for source in sources)
    largest = [source for source in sources if source.grid == grid]
    axes = np.mean([(source.y[:2], source.x[:2]) for source in largest], axis=0).tolist()
    return GridGeometry(*(GridAxis(origin, step, length) for (origin, step), length in zip(axes, grid, strict=True)))


def _propagate_geometry(node: ir.Node, geometry: GridGeometry) -> GridGeometry:
    """Return the geometry of the output of `node`, given the `geometry` of its input."""
    if node.op_type not in (*_WINDOW_OPS, "Pad") or len(input_shape := get_dims(get_operand(node))) != 4:
        return geometry
    output_shape = get_dims(node.outputs[0])
    if node.op_type == "Pad":
        axes = [axis % 4 for axis in get_int_list(node, 3, range(4))]
        pads = dict(zip(axes, get_int_list(node, 1), strict=False))
        for y_axis in (2, 1):  # channels first or last
            if input_shape[y_axis : y_axis + 2] == geometry.grid:
                shifts = [-pads.get(axis, 0) for axis in (y_axis, y_axis + 1)]
                return _subsample_geometry(geometry, shifts, (1, 1), output_shape[y_axis : y_axis + 2])
        return geometry
    if input_shape[2:] == (1, 1):
        return geometry
    kernel = np.array(get_attribute(node, "kernel_shape") or get_dims(get_operand(node, 1))[2:])
    span, strides = ((kernel - 1) * get_attribute(node, "dilations", (1, 1)), get_attribute(node, "strides", (1, 1)))
    pads = get_attribute(node, "pads", (0, 0))[:2]
    if (mode := get_attribute(node, "auto_pad", "")).startswith("SAME"):
        total_padding = np.maximum((np.array(output_shape[2:]) - 1) * strides + span + 1 - input_shape[2:], 0)
        pads = (total_padding + (mode == "SAME_LOWER")) // 2
    return _subsample_geometry(
        geometry.resize_grid(input_shape[2:]), (span / 2 - pads).tolist(), strides, output_shape[2:]
    )


def _subsample_geometry(
    geometry: GridGeometry, shifts: list[float] | list[int], strides: tuple[int, ...], grid: tuple[int, ...]
) -> GridGeometry:
    axes = zip((geometry.y, geometry.x), shifts, strides, grid, strict=True)
    return GridGeometry(*(GridAxis(a.origin + shift * a.step, a.step * stride, n) for a, shift, stride, n in axes))


def _is_within_image(geometry: GridGeometry) -> bool:
    return all(
        -0.25 < axis.origin <= 0.51 and 0.49 <= axis.origin + axis.step * (axis.length - 1) < 1.25
        for axis in (geometry.y, geometry.x)
    )
