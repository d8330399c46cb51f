"""Gradient rules for operators that move, copy or interpolate values."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ..graphs import GraphBuilder, get_attribute, get_constant, get_dims, get_int_list, get_operand
from ..passes.evaluation import evaluate_node
from .rule import Rule, has_constant_parameters


def make_zeros_like(b: GraphBuilder, x: ir.Value) -> ir.Value:
    """Return a float tensor of zeros with the runtime shape of `x`."""
    return b.Expand(0.0, b.Shape(x))


def multiply_along_axis(b: GraphBuilder, g: ir.Value, matrix: np.ndarray, axis: int, rank: int) -> ir.Value:
    """Return `g @ matrix` along `axis`: the gradient of y = matrix @ x along that axis."""
    matrix = matrix.astype(np.float32)
    if axis == rank - 1:
        return b.MatMul(g, matrix)
    perm = list(range(rank))
    perm[axis], perm[-1] = perm[-1], perm[axis]
    return b.Transpose(b.MatMul(b.Transpose(g, perm=perm), matrix), perm=perm)


def _pad_axis(b: GraphBuilder, g: ir.Value, axis: int, before: int, after: int, rank: int) -> ir.Value:
    pads = np.zeros((2, rank), np.int64)
    pads[:, axis] = before, after
    return b.Pad(g, pads.ravel()) if pads.any() else g


def _scatter_along_axis(
    b: GraphBuilder, g: ir.Value, indices: Sequence[int], axis: int, shape: tuple[int, ...]
) -> ir.Value:
    """Return the gradient of selecting `indices` along `axis` from a tensor of shape `shape`."""
    size, index_count = shape[axis], len(indices)
    if list(indices) == list(range(indices[0], indices[0] + index_count)):
        return _pad_axis(b, g, axis, indices[0], size - indices[0] - index_count, len(shape))
    if len(set(indices)) < index_count:
        return multiply_along_axis(b, g, np.equal.outer(indices, np.arange(size)), axis, len(shape))
    source_indices = np.full(size, index_count)  # unselected indices read an appended zero
    source_indices[list(indices)] = np.arange(index_count)
    return b.Gather(_pad_axis(b, g, axis, 0, int(index_count < size), len(shape)), source_indices, axis=axis)


def get_slice_indices(node: ir.Node) -> dict[int, Sequence[int]]:
    """Return the indices that a Slice or Gather with constant parameters selects, by affected axis."""
    shape = get_dims(get_operand(node))
    if node.op_type == "Gather":
        axis = get_attribute(node, "axis", 0) % len(shape)
        return {axis: [index % shape[axis] for index in get_int_list(node, 1)]}
    starts, ends = get_int_list(node, 1), get_int_list(node, 2)
    axes, steps = get_int_list(node, 3, range(len(starts))), get_int_list(node, 4, [1] * len(starts))
    return {
        axis % len(shape): range(shape[axis])[start:end:step]
        for axis, start, end, step in zip(axes, starts, ends, steps, strict=True)
        if not (shape[axis] == -1 and (start, step) == (0, 1) and end >= 2**31 - 1)
    }


def _is_per_image_slice(node: ir.Node) -> bool:
    shape = get_dims(get_operand(node))
    return has_constant_parameters(node) and all(
        shape[axis] > 0 and indices for axis, indices in get_slice_indices(node).items()
    )


def _differentiate_slice(b: GraphBuilder, node: ir.Node, g: ir.Value, i: int) -> ir.Value:
    shape = get_dims(get_operand(node))
    for axis, indices in get_slice_indices(node).items():
        if node.op_type == "Gather" and len(get_dims(get_operand(node, 1))) != 1:
            g = b.Reshape(g, [*shape[:axis], len(indices), *shape[axis + 1 :]])
        g = _scatter_along_axis(b, g, indices, axis, shape)
    return g


def _differentiate_gather(b: GraphBuilder, node: ir.Node, g: ir.Value, i: int) -> ir.Value:
    return (_differentiate_slice if has_constant_parameters(node) else differentiate_selection)(b, node, g, i)


def differentiate_selection(b: GraphBuilder, node: ir.Node, g: ir.Value, i: int) -> ir.Value:
    """Differentiate any operator that only selects elements.

    Running the operator on the input's flat indices gives the source index of each output element.
    """
    x = get_operand(node)
    flat_indices = b.Reshape(b.Range(0, b.Size(x), 1), get_dims(x))
    source_indices = b.add_node(node.op_type, [flat_indices, *node.inputs[1:]], dict(node.attributes))[0]
    return scatter_add(b, x, source_indices, g)


def scatter_add(b: GraphBuilder, like: ir.Value, indices: ir.Value, values: ir.Value) -> ir.Value:
    """Return zeros of the shape of `like`, with `values` added at the flat `indices`."""
    flat = [b.Reshape(value, [-1]) for value in (make_zeros_like(b, like), indices, values)]
    return b.Reshape(b.ScatterElements(*flat, reduction="add"), get_dims(like))


def _differentiate_reshape(b: GraphBuilder, node: ir.Node, g: ir.Value, i: int) -> ir.Value:
    return b.Reshape(g, get_dims(get_operand(node)))


def _differentiate_transpose(b: GraphBuilder, node: ir.Node, g: ir.Value, i: int) -> ir.Value:
    perm = get_attribute(node, "perm")
    return b.Transpose(g) if perm is None else b.Transpose(g, perm=np.argsort(perm).tolist())


def _differentiate_concat(b: GraphBuilder, node: ir.Node, g: ir.Value, i: int) -> ir.Value:
    axis = get_attribute(node, "axis")
    sizes = [get_dims(get_operand(node, index))[axis] for index in range(len(node.inputs))]
    return b.add_node("Split", [g, sizes], {"axis": axis}, len(sizes))[i]


def _differentiate_split(b: GraphBuilder, node: ir.Node, g: ir.Value | list[ir.Value | None], i: int) -> ir.Value:
    if isinstance(g, ir.Value):
        return g
    parts = [make_zeros_like(b, y) if part is None else part for part, y in zip(g, node.outputs, strict=True)]
    return b.Concat(*parts, axis=get_attribute(node, "axis", 0))


def _has_non_batch_axis(node: ir.Node) -> bool:
    return get_dims(node.outputs[0])[get_attribute(node, "axis", 0)] > 0


def _differentiate_pad(b: GraphBuilder, node: ir.Node, g: ir.Value, i: int) -> ir.Value:
    shape, mode = get_dims(get_operand(node)), get_attribute(node, "mode", "constant")
    pads = np.zeros((2, len(shape)), np.int64)
    pads[:, get_int_list(node, 3, range(len(shape)))] = get_constant(node, 1).reshape(2, -1)
    if mode == "constant":
        return b.Pad(g, -pads.ravel())
    for axis in np.flatnonzero(pads.any(axis=0)).tolist():
        before, after = pads[:, axis]
        indices = np.arange(shape[axis])[max(-before, 0) : shape[axis] - max(-after, 0)]
        g = _scatter_along_axis(b, g, np.pad(indices, (max(before, 0), max(after, 0)), mode).tolist(), axis, shape)
    return g


def _differentiate_tile(b: GraphBuilder, node: ir.Node, g: ir.Value, i: int) -> ir.Value:
    shape = get_dims(get_operand(node))
    for axis, repeats in enumerate(get_int_list(node, 1)):
        if repeats > 1:
            g = _scatter_along_axis(b, g, list(range(shape[axis])) * repeats, axis, shape)
    return g


def _differentiate_resize(b: GraphBuilder, node: ir.Node, g: ir.Value, i: int) -> ir.Value:
    """Differentiate Resize. It is linear and separable, so resizing an identity gives an axis's weights."""
    x_shape, y_shape = get_dims(get_operand(node)), get_dims(node.outputs[0])
    axes = [axis % len(x_shape) for axis in get_attribute(node, "axes", range(len(x_shape)))]
    scales = get_constant(node, 2, np.empty(0))
    has_scales = scales.size > 0
    probe = ir.Node("", "Resize", [], [attr for attr in node.attributes.values() if attr.name != "axes"])
    for index, axis in enumerate(axes):
        if x_shape[axis] == y_shape[axis] and not (has_scales and scales[index] != 1):
            continue
        target = (
            [np.array([scales[index], 1], np.float32)]
            if has_scales
            else [None, np.array([y_shape[axis], x_shape[axis]])]
        )
        (matrix,) = evaluate_node(probe, [np.eye(x_shape[axis], dtype=np.float32), None, *target])
        g = multiply_along_axis(b, g, matrix, axis, len(x_shape))
    return g


def _is_supported_resize(node: ir.Node) -> bool:
    is_crop = get_attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    is_stretch = get_attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch"
    return has_constant_parameters(node) and is_stretch and not is_crop


def _differentiate_depth_to_space(b: GraphBuilder, node: ir.Node, g: ir.Value, i: int) -> ir.Value:
    block_size, shape = get_attribute(node, "blocksize"), get_dims(get_operand(node))
    if get_attribute(node, "mode", "DCR") == "DCR":
        return b.SpaceToDepth(g, blocksize=block_size)
    blocks = b.Reshape(g, [-1, shape[1] // block_size**2, shape[2], block_size, shape[3], block_size])
    return b.Reshape(b.Transpose(blocks, perm=[0, 1, 3, 5, 2, 4]), shape)


def _is_per_image_tile(node: ir.Node) -> bool:
    shape = get_dims(get_operand(node))
    return (
        has_constant_parameters(node)
        and math.prod(repeats for repeats, size in zip(get_int_list(node, 1), shape, strict=True) if size < 0) == 1
    )


RULES = {
    **dict.fromkeys(("Cast", "Identity"), Rule(lambda b, node, g, i: g)),
    # These rules only mark the path as differentiable: backpropagation runs on a float copy of the graph,
    # in which these operators are Clip nodes.
    **dict.fromkeys(
        ("QuantizeLinear", "DequantizeLinear"), Rule(lambda b, node, g, i: g, applies=has_constant_parameters)
    ),
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), Rule(_differentiate_reshape)),
    "Transpose": Rule(_differentiate_transpose),
    "SpaceToDepth": Rule(lambda b, node, g, i: b.DepthToSpace(g, blocksize=get_attribute(node, "blocksize"))),
    "DepthToSpace": Rule(_differentiate_depth_to_space),
    "Concat": Rule(_differentiate_concat, None, _has_non_batch_axis),
    "Split": Rule(_differentiate_split, applies=_has_non_batch_axis),
    "Slice": Rule(_differentiate_slice, applies=_is_per_image_slice),
    "Gather": Rule(
        _differentiate_gather, applies=lambda node: not has_constant_parameters(node) or _is_per_image_slice(node)
    ),
    "Pad": Rule(_differentiate_pad, applies=has_constant_parameters),
    "Tile": Rule(_differentiate_tile, applies=_is_per_image_tile),
    "Resize": Rule(_differentiate_resize, applies=_is_supported_resize),
}
