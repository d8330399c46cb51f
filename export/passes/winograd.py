"""3 × 3 convolutions by Winograd minimal filtering (Lavin and Gray, 2016), with a quarter of the multiplications.

ONNX Runtime's CPU convolutions already run at the processor's peak throughput, so only less arithmetic is faster.
The results differ by rounding alone, with a relative error of about 1e-6.

Precondition: explicit pads and kernel shapes. A convolution whose shapes are unknown is left as it is.
"""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from ..graphs import (
    GraphBuilder,
    get_attribute,
    get_dims,
    get_int_list,
    get_operand,
    prune_graph,
    set_attributes,
    trace_upstream,
)

_OUTPUT_TILE = 4  # outputs along each side of a tile
_INPUT_TILE = _OUTPUT_TILE + 2
_INTERPOLATION_POINTS = np.array([0, 1, -1, 2, -0.5])  # plus infinity; less rounding error than 0, ±1, ±2

# The transforms cost in proportion to channels + filters, and save in proportion to channels × filters.
_MIN_SAVING_RATIO = 48
_MIN_OUTPUT_SIDE = 7  # below it, reading four times the weights costs more than is saved
_MAX_ELEMENTS = 1_000_000  # per image and tensor; larger transforms overflow the cache and use too much memory


def apply_winograd(model: ir.Model) -> bool:
    """Rewrite the convolutions that Winograd filtering speeds up, in place. Return whether there were any."""
    b = GraphBuilder(model.graph)
    convolutions = [node for node in model.graph if node.op_type == "Conv" and _benefits_from_winograd(node)]
    for node in convolutions:
        b.anchor = node
        output = _build_convolution(b, node)
        # The node becomes the final Transpose, which preserves its output tensor.
        node.op_type = "Transpose"
        node.attributes.clear()
        set_attributes(node, perm=[0, 3, 1, 2])
        node.resize_inputs(1)
        node.replace_input_with(0, output)
    prune_graph(model.graph)
    return bool(convolutions)


def _benefits_from_winograd(node: ir.Node) -> bool:
    x, y = get_operand(node), node.outputs[0]
    geometry = [list(get_attribute(node, name, (1, 1))) for name in ("kernel_shape", "strides", "dilations")]
    if geometry != [[3, 3], [1, 1], [1, 1]] or get_attribute(node, "group", 1) != 1:
        return False
    # A backward convolution flips its weights in the graph. Quantized weights must stay with their convolution.
    weights = trace_upstream(get_operand(node, 1), ("Reshape", "Transpose", "Slice"))
    if weights.const_value is None or x.shape is None or y.shape is None:
        return False
    channel_count, (_, filter_count, *output_size) = get_dims(x)[1], get_dims(y)
    is_size_suitable = (
        min(output_size) >= _MIN_OUTPUT_SIDE
        and math.prod(output_size) * max(channel_count, filter_count) <= _MAX_ELEMENTS
    )
    return is_size_suitable and channel_count * filter_count >= _MIN_SAVING_RATIO * (channel_count + filter_count)


def _make_vandermonde(coefficient_count: int) -> np.ndarray:
    """Return the matrix that evaluates a polynomial at the interpolation points and at infinity."""
    return np.vstack([_INTERPOLATION_POINTS[:, None] ** np.arange(coefficient_count), np.eye(coefficient_count)[-1]])


def _make_2d_transform(matrix: np.ndarray) -> np.ndarray:
    return np.kron(matrix, matrix)


def _build_convolution(b: GraphBuilder, node: ir.Node) -> ir.Value:
    """Return the output of the Conv `node` in NHWC layout, so adjacent rewrites need no transposes between them."""
    _, channel_count, height, width = get_dims(get_operand(node))
    _, filter_count, *output_size = get_dims(node.outputs[0])
    tile_rows, tile_columns = (-(-side // _OUTPUT_TILE) for side in output_size)
    tile_count, point_count = tile_rows * tile_columns, _INPUT_TILE**2

    # For each [point of a tile, tile]: the flat pixel index, or that of an appended zero pixel for padding.
    top, left = get_attribute(node, "pads", (0, 0))[:2]
    i, j, row, column = np.indices((_INPUT_TILE, _INPUT_TILE, tile_rows, tile_columns))
    y, x = _OUTPUT_TILE * row + i - top, _OUTPUT_TILE * column + j - left
    in_bounds = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    input_indices = np.where(in_bounds, y * width + x, height * width)
    pixels = b.Reshape(b.Transpose(get_operand(node), perm=[0, 2, 3, 1]), [-1, height * width, channel_count])
    windows = b.Gather(b.Pad(pixels, [0, 0, 0, 0, 1, 0]), input_indices.ravel(), axis=1)
    input_transform = _make_2d_transform(np.linalg.inv(_make_vandermonde(_INPUT_TILE)).T)
    transformed = b.MatMul(input_transform, b.Reshape(windows, [-1, point_count, tile_count * channel_count]))

    # One product for each point lets the runtime pack the kernels ahead of time.
    kernels = _transform_weights(b, node, channel_count, filter_count)
    rows = b.Reshape(transformed, [-1, point_count * tile_count, channel_count])
    point_inputs = b.add_node("Split", [rows], {"axis": 1, "num_outputs": point_count}, point_count)
    products = b.Concat(*map(b.MatMul, point_inputs, kernels, strict=True), axis=1)

    output_tiles = b.MatMul(
        _make_2d_transform(_make_vandermonde(_OUTPUT_TILE).T),
        b.Reshape(products, [-1, point_count, tile_count * filter_count]),
    )
    (row, column), (i, j) = np.divmod(np.indices(output_size), _OUTPUT_TILE)
    output_indices = (i * _OUTPUT_TILE + j) * tile_count + row * tile_columns + column
    output = b.Gather(b.Reshape(output_tiles, [-1, _OUTPUT_TILE**2 * tile_count, filter_count]), output_indices, axis=1)
    has_bias = len(node.inputs) > 2 and node.inputs[2] is not None
    return b.Add(output, node.inputs[2]) if has_bias else output


def _transform_weights(b: GraphBuilder, node: ir.Node, channel_count: int, filter_count: int) -> list[Any]:
    """Return the convolution's (channel_count, filter_count) kernel for each point of a tile."""
    transform = _make_2d_transform(_make_vandermonde(3)).astype(np.float32)
    taps = _evaluate_weights(get_operand(node, 1)).reshape(filter_count, channel_count, 9).T.reshape(9, -1)
    return list((transform @ taps).reshape(-1, channel_count, filter_count))


def _evaluate_weights(value: ir.Value) -> np.ndarray:
    """Return a constant, or a gradient's mirrored copy of one. NumPy is far quicker at this than constant folding."""
    if (node := value.producer()) is None:
        assert value.const_value is not None
        return value.const_value.numpy()
    weights = _evaluate_weights(get_operand(node))
    if node.op_type == "Transpose":
        return weights.transpose(get_attribute(node, "perm"))
    if node.op_type == "Reshape":
        return weights.reshape([side or weights.shape[axis] for axis, side in enumerate(get_int_list(node, 1))])
    starts, stops = get_int_list(node, 1), get_int_list(node, 2)
    ranges = map(slice, starts, stops, get_int_list(node, 4, [1] * len(starts)), strict=True)
    by_axis = dict(zip(np.mod(get_int_list(node, 3, range(len(starts))), weights.ndim), ranges, strict=True))
    return weights[tuple(by_axis.get(axis, slice(None)) for axis in range(weights.ndim))]
