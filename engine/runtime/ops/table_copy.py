"""Copying of a column range of a matrix on the device, optionally with L2 normalization."""

import numpy as np

from ..device import Device
from ..device_array import DeviceArray
from ..verification import open_operator

_GRAPH_TEMPLATE = """table_copy ({0}[N, L] rows, int64[1] start, int64[1] stop) => ({0}[N, K] output)
<int64[1] axes = {{1}}> {{ output = Slice (rows, start, stop, axes) }}"""
# Divides by the maximum first, since a deep network's squared gradients can overflow or underflow float32.
_NORMALIZING_GRAPH = """normalized_copy (float[N, L] rows, int64[1] start, int64[1] stop) => (float[N, K] output)
<int64[1] axes = {1}, float epsilon = {1e-37}> {
    sliced = Slice (rows, start, stop, axes)   magnitudes = Abs (sliced)   maximum = ReduceMax (magnitudes, axes)
    scale = Max (maximum, epsilon)   scaled = Div (sliced, scale)
    squares = Mul (scaled, scaled)   squared_norm = ReduceSum (squares, axes)   norm = Sqrt (squared_norm)
    divisor = Max (norm, epsilon)   output = Div (scaled, divisor)
}"""


def copy_columns(
    rows: DeviceArray, first_column: int, destination: DeviceArray, device: Device, *, normalize: bool
) -> None:
    """Fill `destination` with the columns of `rows` from `first_column` on. `normalize` gives each row unit norm."""
    onnx_type = "float" if destination.dtype == np.float32 else destination.dtype.name
    session = open_operator(_NORMALIZING_GRAPH if normalize else _GRAPH_TEMPLATE.format(onnx_type), device)
    bounds = {"start": np.array([first_column]), "stop": np.array([first_column + destination.shape[1]])}
    session.run_on_device({"rows": rows, **bounds}, destination)
