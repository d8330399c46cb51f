"""Cropping, masking and bicubic resizing of image segments on the device."""

from collections.abc import Sequence

import numpy as np

from ..device import Device
from ..device_array import DeviceArray
from ..verification import open_operator
from .indexing import deduplicate_arrays, pad_indices
from .transfers import upload_array

_KERNEL_RADIUS = 2  # of the cubic kernel, in pixels
_CPU_WINDOW_STEP, _GPU_WINDOW_STEP = 4, 32  # few distinct shapes, so that buffers are reused

# With u = max(1 - |d|, 0) and v = max(2 - |d|, 0), OpenCV's cubic kernel is 0.75 v² (v - 1) - 2 u³.
_CUBIC_WEIGHT_NODES = """
    {0}_d = Sub ({0}_output_centers, {0}_window_centers)   {0}_distance = Abs ({0}_d)
    {0}_margin = Sub (two, {0}_distance)   {0}_v = Relu ({0}_margin)
    {0}_v_minus_1 = Sub ({0}_v, one)       {0}_u = Relu ({0}_v_minus_1)
    {0}_v2 = Mul ({0}_v, {0}_v)   {0}_v3 = Mul ({0}_v2, {0}_v_minus_1)   {0}_outer = Mul ({0}_v3, coefficient)
    {0}_u2 = Mul ({0}_u, {0}_u)   {0}_u3 = Mul ({0}_u2, {0}_u)           {0}_inner = Mul ({0}_u3, two)
    {0}_weights = Sub ({0}_outer, {0}_inner)
"""
# A window around each box is resized by two matrix products, which on a CPU are much faster than GridSample.
# Pixel 0 has the fill color, so multiplying the indices by the mask fills everything outside the segment.
_GRAPH = f"""patches (
    uint8[P, 3] pixels, int16[L] label_maps, int64[N, 1, h] row_offsets, int64[N, w, 1] columns,
    int64[N, 1, 1] label_shifts, int32[N, 1, 1] labels,
    float[N, H, 1] y_output_centers, float[h] y_window_centers,
    float[N, W, 1] x_output_centers, float[w] x_window_centers
) => (uint8[N, H, W, 3] images) <
    float one = {{1}}, float two = {{2}}, float coefficient = {{0.75}},
    int64[2] leading_dims = {{0, -1}}, int64[3] matrix_shape = {{0, 0, -1}}, int64[4] image_shape = {{0, 0, -1, 3}}
> {{
    pixel_indices = Add (row_offsets, columns)
    label_indices = Add (pixel_indices, label_shifts)
    window_labels = Gather (label_maps, label_indices)
    window_labels_int32 = Cast <to = 6> (window_labels)
    mask = Equal (window_labels_int32, labels)
    mask_int64 = Cast <to = 7> (mask)
    masked_indices = Mul (pixel_indices, mask_int64)
    window_nwhc = Gather (pixels, masked_indices)
    window_nwch = Transpose <perm = [0, 1, 3, 2]> (window_nwhc)
    window = Cast <to = 1> (window_nwch)
    {_CUBIC_WEIGHT_NODES.format("x")}
    {_CUBIC_WEIGHT_NODES.format("y")}
    window_columns = Reshape (window, matrix_shape)
    x_resized = MatMul (x_weights, window_columns)
    window_height = Shape (y_window_centers)
    transposed_shape = Concat <axis = 0> (leading_dims, window_height)
    transposed_rows = Reshape (x_resized, transposed_shape)
    window_rows = Transpose <perm = [0, 2, 1]> (transposed_rows)
    resized = MatMul (y_weights, window_rows)
    rounded = QuantizeLinear (resized, one)
    images = Reshape (rounded, image_shape)
}}"""


class PatchOp:
    """Renders patches of `size` on `device`, to which each distinct image and label map is uploaded once.

    Patch i is the crop `boxes[i]` (top, left, bottom, right) of the uint8 RGB `images[i]`, with the gray level
    `fill` wherever `label_maps[i]` differs from `labels[i]`.
    """

    def __init__(
        self,
        images: Sequence[np.ndarray],
        label_maps: Sequence[np.ndarray],
        labels: Sequence[int],
        boxes: Sequence[tuple[int, int, int, int]],
        fill: float,
        size: tuple[int, int],
        device: Device,
    ) -> None:
        self._session = open_operator(_GRAPH, device)
        self._window_step = _GPU_WINDOW_STEP if device.is_cuda else _CPU_WINDOW_STEP
        self._unit_centers = [(np.arange(side, dtype=np.float32) + 0.5) / np.float32(side) for side in size]
        pixels, pixel_offsets = _upload_pixels([np.full((1, 1, 3), round(fill), np.uint8), *images], np.uint8, device)
        packed_labels, label_offsets = _upload_pixels(label_maps, np.int16, device)
        self._device_feeds = {"pixels": pixels, "label_maps": packed_labels}
        self._pixel_offsets, self._label_shifts = pixel_offsets[1:], label_offsets - pixel_offsets[1:]
        self._labels, self._boxes = np.array(labels, np.int32), np.array(boxes, np.int64)
        self._widths = np.array([label_map.shape[1] for label_map in label_maps])

    def render_batch(self, indices: list[int], batch_size: int) -> DeviceArray:
        """Return the patches at `indices` as uint8 (batch_size, height, width, 3), padded with the first."""
        batch = pad_indices(indices, batch_size)[:, None]
        top, left, bottom, right = np.moveaxis(self._boxes[batch], 2, 0)
        rows, y_feeds = self._compute_window(top, bottom, axis=0)
        columns, x_feeds = self._compute_window(left, right, axis=1)
        feeds = {
            "row_offsets": (self._pixel_offsets[batch] + rows * self._widths[batch])[:, None],
            "columns": columns[:, :, None],
            "label_shifts": self._label_shifts[batch][:, None],
            "labels": self._labels[batch][:, None],
        }
        return self._session.run_on_device(self._device_feeds | feeds | y_feeds | x_feeds)

    def _compute_window(
        self, start: np.ndarray, stop: np.ndarray, axis: int
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return the window's image coordinates along `axis`, clamped to each box, and the graph's feeds.

        The feeds hold the pixel centers of the window and of the patch, relative to the box.
        """
        lengths, step = stop - start, self._window_step
        window = np.arange(-(-(lengths.max() + 2 * _KERNEL_RADIUS) // step) * step) - _KERNEL_RADIUS
        feeds = {
            f"{'yx'[axis]}_window_centers": window.astype(np.float32) + np.float32(0.5),
            f"{'yx'[axis]}_output_centers": (lengths.astype(np.float32) * self._unit_centers[axis])[:, :, None],
        }
        return start + np.minimum(np.maximum(window, 0), lengths - 1), feeds


def _upload_pixels(images: Sequence[np.ndarray], dtype: type, device: Device) -> tuple[DeviceArray, np.ndarray]:
    """Return the concatenated pixels of the distinct `images` on `device`, and each image's offset in pixels."""
    unique_images, indices = deduplicate_arrays(images)
    flattened = [image.reshape(-1, *image.shape[2:]) for image in unique_images]
    return upload_array(np.concatenate(flattened, dtype=dtype), device), np.cumsum([0, *map(len, flattened)])[indices]
