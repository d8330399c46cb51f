"""Inner products of the rows of two float32 or uint8 matrices, over a column range, on the device."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ..device import Device
from ..device_array import DeviceArray
from ..verification import open_operator
from .int8_probe import is_u8s8_exact

_GRAPH_TEMPLATE = """row_inner_products (
    {types[0]}[M, I] left, int64[1] left_start, int64[1] left_stop,
    {types[1]}[N, J] right, int64[1] right_start, int64[1] right_stop
) => ({output_type}[M, N] product) <int64[1] axes = {{1}}{constants}> {{
    a = {left}
    b = {right}
    {nodes}
}}"""
_FLOAT_NODES = "x = Cast <to = 1> (a)  y = Cast <to = 1> (b)  product = Gemm <transB = 1> (x, y)"
_U8U8_NODES = "y = Transpose (b)  product = MatMulInteger (a, y)"
_U8S8_CONSTANTS = ", uint8 sign_bit = {128}, int8 zero_point = {-128}"
_U8S8_NODES = """flipped = BitwiseXor (b, sign_bit)  signed = Cast <to = 3> (flipped)  y = Transpose (signed)
    product = MatMulInteger (a, y, "", zero_point)"""


class ColumnBlock(NamedTuple):
    """The columns `start:stop` of `matrix`."""

    matrix: DeviceArray
    start: int
    stop: int


class RowInnerProductOp:
    """Multiplies a left and a right `ColumnBlock` of `dtypes`. The products of two uint8 blocks are exact.

    `needs_slice` is False for an operand whose blocks span their whole matrix, which saves a copy.
    """

    def __init__(self, dtypes: tuple[np.dtype, np.dtype], needs_slice: tuple[bool, bool], device: Device) -> None:
        types = ["float" if dtype == np.float32 else dtype.name for dtype in dtypes]
        if "float" in types:
            output_type, constants, nodes = "float", "", _FLOAT_NODES
        elif is_u8s8_exact():
            output_type, constants, nodes = "int32", _U8S8_CONSTANTS, _U8S8_NODES
        else:
            output_type, constants, nodes = "int32", "", _U8U8_NODES
        operands = {
            name: f"Slice ({name}, {name}_start, {name}_stop, axes)" if is_sliced else f"Identity ({name})"
            for name, is_sliced in zip(("left", "right"), needs_slice, strict=True)
        }
        text = _GRAPH_TEMPLATE.format(
            types=types, output_type=output_type, constants=constants, nodes=nodes, **operands
        )
        self._session = open_operator(text, device)

    def multiply_rows(
        self, left: ColumnBlock, right: ColumnBlock, pairs: Iterable[tuple[range, range]]
    ) -> list[np.ndarray]:
        """Return the matrix of inner products for each (rows of `left`, rows of `right`) in `pairs`."""
        bounds = {
            "left_start": left.start,
            "left_stop": left.stop,
            "right_start": right.start,
            "right_stop": right.stop,
        }
        bound_feeds = {name: np.array([bound]) for name, bound in bounds.items()}
        feeds = ({"left": left.matrix[a.start : a.stop], "right": right.matrix[b.start : b.stop]} for a, b in pairs)
        return [self._session.run(feed | bound_feeds)["product"] for feed in feeds]
