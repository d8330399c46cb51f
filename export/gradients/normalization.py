"""Gradient rules for normalization layers. Group and RMS normalization are already decomposed."""

import numpy as np
import onnx_ir as ir

from ..graphs import GraphBuilder, get_attribute, get_dims, get_operand
from .data_movement import multiply_along_axis
from .rule import Rule


def _reshape_per_channel(b: GraphBuilder, node: ir.Node, vector: ir.Value) -> ir.Value:
    return b.Reshape(vector, [-1] + [1] * (len(get_dims(get_operand(node))) - 2))


def _differentiate_batch_norm(b: GraphBuilder, node: ir.Node, g: ir.Value, i: int) -> ir.Value:
    std = b.Sqrt(b.Add(get_operand(node, 4), get_attribute(node, "epsilon", 1e-5)))
    return b.Mul(g, _reshape_per_channel(b, node, b.Div(get_operand(node, 1), std)))


def _differentiate_standardization(b: GraphBuilder, node: ir.Node, g: ir.Value, axes: list[int]) -> ir.Value:
    """Return the gradient of (x - mean) / std, with both statistics computed over `axes`."""
    x = get_operand(node)
    centered = b.Sub(x, b.ReduceMean(x, axes))
    variance = b.Add(b.ReduceMean(b.Mul(centered, centered), axes), get_attribute(node, "epsilon", 1e-5))
    projection = b.Mul(centered, b.Div(b.ReduceMean(b.Mul(g, centered), axes), variance))
    return b.Div(b.Sub(b.Sub(g, b.ReduceMean(g, axes)), projection), b.Sqrt(variance))


def _differentiate_layer_norm(b: GraphBuilder, node: ir.Node, g: ir.Value, i: int) -> ir.Value:
    rank = len(get_dims(get_operand(node)))
    axes = list(range(get_attribute(node, "axis", -1) % rank, rank))
    return _differentiate_standardization(b, node, b.Mul(g, get_operand(node, 1)), axes)


def _differentiate_instance_norm(b: GraphBuilder, node: ir.Node, g: ir.Value, i: int) -> ir.Value:
    scaled = b.Mul(g, _reshape_per_channel(b, node, get_operand(node, 1)))
    return _differentiate_standardization(b, node, scaled, list(range(2, len(get_dims(get_operand(node))))))


def _differentiate_lp_norm(b: GraphBuilder, node: ir.Node, g: ir.Value, i: int) -> ir.Value:
    x, y, axes = get_operand(node), node.outputs[0], [get_attribute(node, "axis", -1)]
    norm, direction = (b.ReduceL1(x, axes), b.Sign(x)) if get_attribute(node, "p") == 1 else (b.ReduceL2(x, axes), y)
    return b.Div(b.Sub(g, b.Mul(direction, b.ReduceSum(b.Mul(g, y), axes))), b.Max(norm, 1e-30))


def _differentiate_lrn(b: GraphBuilder, node: ir.Node, g: ir.Value, i: int) -> ir.Value:
    x, y = get_operand(node), node.outputs[0]
    size, beta, shape = get_attribute(node, "size"), get_attribute(node, "beta", 0.75), get_dims(x)
    offsets = np.arange(shape[1]) - np.arange(shape[1])[:, None]
    window = ((offsets >= -((size - 1) // 2)) & (offsets <= size // 2)) * get_attribute(node, "alpha", 1e-4) / size
    base = b.Add(multiply_along_axis(b, b.Mul(x, x), window.T, 1, len(shape)), get_attribute(node, "bias", 1.0))
    neighbor_sum = multiply_along_axis(b, b.Div(b.Mul(g, y), base), 2 * beta * window, 1, len(shape))
    return b.Sub(b.Mul(g, b.Pow(base, -beta)), b.Mul(x, neighbor_sum))


def _is_inference_mode(node: ir.Node) -> bool:
    return len(node.outputs) == 1 and not get_attribute(node, "training_mode", 0)


RULES = {
    "BatchNormalization": Rule(_differentiate_batch_norm, applies=_is_inference_mode),
    "LayerNormalization": Rule(_differentiate_layer_norm, applies=_is_inference_mode),
    "InstanceNormalization": Rule(_differentiate_instance_norm),
    "LpNormalization": Rule(_differentiate_lp_norm),
    "LRN": Rule(_differentiate_lrn),
}
