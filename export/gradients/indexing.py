"""Gradient rules for operators that read or write at indices, which may depend on the input image."""

import math

import numpy as np
import onnx_ir as ir

from ..graphs import GraphBuilder, get_attribute, get_dims, get_int_list, get_operand
from .data_movement import differentiate_selection, make_zeros_like
from .rule import Rule, has_constant_parameters


def _differentiate_self_adjoint(b: GraphBuilder, node: ir.Node, g: ir.Value, i: int) -> ir.Value:
    """Apply the operator itself to `g`: masking and pairwise swapping are self-adjoint."""
    return b.add_node(node.op_type, [g, *node.inputs[1:]], dict(node.attributes))[0]


def _differentiate_scatter(b: GraphBuilder, node: ir.Node, g: ir.Value, i: int) -> ir.Value:
    (x, indices, updates), y = (get_operand(node, index) for index in range(3)), node.outputs[0]
    reduction = get_attribute(node, "reduction", "none")
    attributes = {"axis": get_attribute(node, "axis", 0)} if node.op_type == "ScatterElements" else {}

    def gather_values(value: ir.Value) -> ir.Value:
        return b.add_node(node.op_type.replace("Scatter", "Gather"), [value, indices], attributes)[0]

    def scatter_values(value: ir.Value, new_values: ir.Value, mode: str) -> ir.Value:
        return b.add_node(node.op_type, [value, indices, new_values], attributes | {"reduction": mode})[0]

    if reduction == "add":
        return gather_values(g) if i else g
    if reduction == "none":
        return gather_values(g) if i else scatter_values(g, make_zeros_like(b, updates), "none")
    if reduction == "mul":
        return b.Div(gather_values(b.Mul(g, y)), updates) if i else scatter_values(g, updates, "mul")
    # Elements tied for the maximum or minimum split the gradient equally.
    x_mask, update_mask = (
        b.Cast(b.Equal(*pair), to=ir.DataType.FLOAT) for pair in ((x, y), (updates, gather_values(y)))
    )
    g_per_tie = b.Div(g, scatter_values(x_mask, update_mask, "add"))
    return b.Mul(gather_values(g_per_tie), update_mask) if i else b.Mul(g_per_tie, x_mask)


def _differentiate_top_k(b: GraphBuilder, node: ir.Node, g: list[ir.Value], i: int) -> ir.Value:
    axis = get_attribute(node, "axis", -1)
    return b.ScatterElements(make_zeros_like(b, get_operand(node)), node.outputs[1], g[0], axis=axis)


def _differentiate_max_unpool(b: GraphBuilder, node: ir.Node, g: ir.Value, i: int) -> ir.Value:
    return b.Gather(b.Reshape(g, [-1]), get_operand(node, 1))


def _differentiate_col2im(b: GraphBuilder, node: ir.Node, g: ir.Value, i: int) -> ir.Value:
    """Gather `g` at each window's positions, where Col2Im added the entries of that window's column."""
    image_shape, block_shape = np.array(get_int_list(node, 1)), np.array(get_int_list(node, 2))
    rank, channel_count = len(image_shape), get_dims(node.outputs[0])[1]
    strides, dilations = (np.array(get_attribute(node, name, [1] * rank)) for name in ("strides", "dilations"))
    pads_begin, pads_end = np.reshape(get_attribute(node, "pads", [0] * 2 * rank), (2, rank))
    padded_shape = image_shape + pads_begin + pads_end
    window_counts = (padded_shape - (block_shape - 1) * dilations - 1) // strides + 1
    offsets = np.indices(block_shape.tolist()).reshape(rank, -1, 1) * dilations[:, None, None]
    starts = np.indices(window_counts.tolist()).reshape(rank, 1, -1) * strides[:, None, None]
    indices = np.ravel_multi_index(tuple(offsets + starts), padded_shape)
    flat = b.Reshape(b.Pad(g, [0, 0, *pads_begin, 0, 0, *pads_end]), [-1, channel_count, math.prod(padded_shape)])
    return b.Reshape(b.Gather(flat, indices, axis=2), get_dims(get_operand(node)))


RULES = {
    **dict.fromkeys(("GatherElements", "GatherND"), Rule(differentiate_selection)),
    **dict.fromkeys(("ScatterElements", "ScatterND"), Rule(_differentiate_scatter, (0, 2))),
    **dict.fromkeys(("Trilu", "ReverseSequence"), Rule(_differentiate_self_adjoint)),
    "TopK": Rule(_differentiate_top_k),
    "MaxUnpool": Rule(_differentiate_max_unpool),
    "Col2Im": Rule(_differentiate_col2im, applies=has_constant_parameters),
}
