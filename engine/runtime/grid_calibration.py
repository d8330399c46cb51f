"""Calibration of a feature map's receptive field centers.

Padded strides center ResNet's position i on pixel 16 i, half a stride from the center of its patch. Training
shifts the effective receptive field back toward that center, by an amount that depends on the model.
"""

from collections.abc import Callable, Iterable

import numpy as np

from ...export import Layer
from ...export.grid_geometry import GridAxis, GridGeometry

_PROBE_COUNT = 16
_RESPONSE_RADIUS = 3  # in feature map positions around a probe
_MIN_GRID_SIZE = 4


def measure_grid_geometry(
    layer: Layer, size: tuple[int, int], compute_activations: Callable[[list[np.ndarray]], Iterable[np.ndarray]]
) -> GridGeometry:
    """Return `layer`'s geometry, shifted to the centroid of its response to small probe patches.

    The shift is clipped to lie between the graph's geometry and a grid centered on the image.
    `compute_activations` yields the layer's output for each uint8 image of `size` (height, width).
    """
    axes = layer.geometry.y, layer.geometry.x
    max_shifts = np.array([0.5 - axis.origin - axis.step * (axis.length - 1) / 2 for axis in axes])
    if np.all(np.abs(max_shifts) * size < 1) or min(layer.grid) < _MIN_GRID_SIZE:
        return layer.geometry
    rng, strides = np.random.default_rng(0), np.array([axis.step for axis in axes])
    background = rng.integers(96, 160, (*size, 3), np.uint8)
    # A Latin hypercube over one stride, so that aliasing averages out.
    phases = (np.column_stack([rng.permutation(_PROBE_COUNT) for _ in axes]) + 0.5) / _PROBE_COUNT - 0.5
    centers, radius = (
        np.rint((0.5 + phases * strides) * size).astype(int),
        np.maximum(np.rint(strides * size / 3), 1).astype(int),
    )
    probes = [background.copy() for _ in centers]
    for pixels, (top, left), (bottom, right) in zip(probes, centers - radius, centers + radius, strict=True):
        pixels[top:bottom, left:right] = 255 * rng.integers(2, size=3)
    baseline_map, *probe_maps = (
        layer.to_feature_map(activation[None])[0].astype(np.float64)
        for activation in compute_activations([background, *probes])
    )
    coordinates = np.stack(
        np.meshgrid(*(axis.origin + axis.step * np.arange(axis.length) for axis in axes), indexing="ij"), -1
    )
    offsets = []
    for center, probe_map in zip(centers / size, probe_maps, strict=True):
        is_near = np.all(np.abs(coordinates - center) <= _RESPONSE_RADIUS * strides, axis=2)
        if (response := np.square(probe_map - baseline_map).sum(axis=0)[is_near] ** 2).sum() > 0:
            offsets.append(center - np.average(coordinates[is_near], axis=0, weights=response))
    shifts = np.clip(np.mean(offsets or [(0, 0)], axis=0), np.minimum(max_shifts, 0), np.maximum(max_shifts, 0))
    return GridGeometry(
        *(
            GridAxis(axis.origin + float(shift), axis.step, axis.length)
            for axis, shift in zip(axes, shifts, strict=True)
        )
    )
