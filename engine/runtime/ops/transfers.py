"""Array transfers between the host and a device.

On a GPU, all allocations go through sessions, whose arena reuses memory. Freeing CUDA memory instead would
synchronize with every run in flight, while holding the GIL.
"""

import functools
import math

import numpy as np
from numpy.typing import DTypeLike

from ....export.errors import DeviceError
from ..device import Device
from ..device_array import DeviceArray
from ..session import Session
from .parsing import parse_graph

_COPY_GRAPH = "copy (uint8[L] bytes) => (uint8[L] copied) { copied = Identity (bytes) }"
_ZEROS_GRAPH = "zeros (int64[1] size) => (uint8[L] bytes) { bytes = ConstantOfShape <value = uint8[1] {0}> (size) }"


@functools.cache
def _open_transfer(graph_text: str, device: Device) -> Session:
    """Return the session for `graph_text`. All verification relies on copies, so test a round trip first."""
    session = Session(parse_graph(graph_text), device, is_small=True)
    if graph_text == _COPY_GRAPH:
        expected = np.random.default_rng(0).integers(0, 256, 2**20, np.uint8)
        actual = session.run({"bytes": session.run_on_device({"bytes": expected})})["copied"]
        if not np.array_equal(actual, expected):
            raise DeviceError(f'An array changed on its way to {device} and back. Use `device="cpu"`.')
    return session


def upload_array(array: np.ndarray, device: Device) -> DeviceArray:
    """Copy `array` to `device`. On a CPU, the result shares the memory of a contiguous `array`."""
    array = np.ascontiguousarray(array)
    if not device.is_cuda:
        return DeviceArray(array, array.ctypes.data, array.shape, array.dtype, device)
    session = _open_transfer(_COPY_GRAPH, device.full_precision)
    return session.run_on_device({"bytes": array.reshape(-1).view(np.uint8)}).view_as(array.shape, array.dtype)


def allocate_array(shape: tuple[int, ...], dtype: DTypeLike, device: Device) -> DeviceArray:
    """Return an array of `shape` and `dtype` on `device`, with unspecified contents."""
    if not device.is_cuda:  # NumPy requests huge pages, which are much faster to fill
        return upload_array(np.empty(shape, dtype), device)
    byte_count = np.array([math.prod(shape) * np.dtype(dtype).itemsize])
    return _open_transfer(_ZEROS_GRAPH, device.full_precision).run_on_device({"size": byte_count}).view_as(shape, dtype)


def download_array(array: DeviceArray) -> np.ndarray:
    """Return a host copy of `array`."""
    byte_view = array.view_as((math.prod(array.shape) * array.dtype.itemsize,), np.uint8)
    copied = _open_transfer(_COPY_GRAPH, array.device.full_precision).run({"bytes": byte_view})["copied"]
    return copied.view(array.dtype).reshape(array.shape)
