"""Compositing of masked parts of one image onto another on the device."""

from collections.abc import Sequence

import numpy as np

from ..device import Device
from ..device_array import DeviceArray
from ..verification import open_operator
from .indexing import deduplicate_arrays, pad_indices
from .transfers import upload_array

_GRAPH_TEMPLATE = """composites (
    uint8[P, h, w, 3] sources, {part_dtype}[M, L] part_maps,
    int64[N] foreground_indices, int64[N] background_indices, int64[N] map_indices, bool[N, K] visible_parts
) => (uint8[N, H, W, 3] images) <
    int64[4] mask_shape = {{-1, {source_size}, 1}}, int64[4] plane_shape = {{-1, 1, {source_size}}},
    int64[2] size = {{{size}}}, int64[4] nchw_shape = {{-1, 3, {size}}}, float one = {{1}}
> {{
    foreground = Gather (sources, foreground_indices)
    background = Gather (sources, background_indices)
    part_ids = Gather (part_maps, map_indices)
    part_ids_int32 = Cast <to = 6> (part_ids)
    flat_mask = GatherElements <axis = 1> (visible_parts, part_ids_int32)
    mask = Reshape (flat_mask, mask_shape)
    rgb_mask = Concat <axis = 3> (mask, mask, mask)
    {output_nodes}
}}"""
_SAME_SIZE_NODES = "images = Where (rgb_mask, foreground, background)"
# Each channel is resized separately. Otherwise ONNX Runtime moves the transposes and then lacks a kernel.
_RESIZE_NODES = """
    composite_nhwc = Where (rgb_mask, foreground, background)
    composite_nchw = Transpose <perm = [0, 3, 1, 2]> (composite_nhwc)
    planes_uint8 = Reshape (composite_nchw, plane_shape)
    planes = Cast <to = 1> (planes_uint8)
    leading_dims = Shape <end = 2> (planes)
    resized_shape = Concat <axis = 0> (leading_dims, size)
    resized = Resize <mode = "cubic"> (planes, "", "", resized_shape)
    rounded = QuantizeLinear (resized, one)
    images_nchw = Reshape (rounded, nchw_shape)
    images = Transpose <perm = [0, 2, 3, 1]> (images_nchw)
"""


class CompositeOp:
    """Renders composites of `size` on `device`, to which each distinct image and part map is uploaded once.

    Composite i is `foregrounds[i]` wherever `visible_parts[i][part_maps[i]]` is true, and `backgrounds[i]`
    elsewhere. The images are uint8 RGB of one size, and a part map is the flat array of their pixels' part IDs.
    """

    def __init__(
        self,
        foregrounds: Sequence[np.ndarray],
        backgrounds: Sequence[np.ndarray],
        part_maps: Sequence[np.ndarray],
        visible_parts: Sequence[np.ndarray],
        size: tuple[int, int],
        device: Device,
    ) -> None:
        sources, source_indices = _upload_stack([*foregrounds, *backgrounds], device)
        stacked_maps, map_indices = _upload_stack(part_maps, device)
        self._device_feeds = {"sources": sources, "part_maps": stacked_maps}
        visibility = np.zeros((len(visible_parts), max(map(len, visible_parts))), bool)
        for row, is_visible in zip(visibility, visible_parts, strict=True):
            row[: len(is_visible)] = is_visible
        self._row_feeds = {
            "foreground_indices": source_indices[: len(foregrounds)],
            "background_indices": source_indices[len(foregrounds) :],
            "map_indices": map_indices,
            "visible_parts": visibility,
        }
        graph_text = _GRAPH_TEMPLATE.format(
            part_dtype=stacked_maps.dtype.name,
            source_size="{}, {}".format(*sources.shape[1:3]),
            size="{}, {}".format(*size),
            output_nodes=_SAME_SIZE_NODES if sources.shape[1:3] == size else _RESIZE_NODES,
        )
        self._session = open_operator(graph_text, device.full_precision)

    def render_batch(self, indices: list[int], batch_size: int) -> DeviceArray:
        """Return the composites at `indices` as uint8 (batch_size, height, width, 3), padded with the first."""
        batch = pad_indices(indices, batch_size)
        feeds = {name: rows[batch] for name, rows in self._row_feeds.items()}
        return self._session.run_on_device(self._device_feeds | feeds)


def _upload_stack(arrays: Sequence[np.ndarray], device: Device) -> tuple[DeviceArray, np.ndarray]:
    """Return a stack of the distinct `arrays` on `device`, and each input's index in it."""
    unique_arrays, indices = deduplicate_arrays(arrays)
    return upload_array(np.stack(unique_arrays), device), indices
