"""Gradient rules for operators that combine tensors, with broadcasting."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from ..graphs import GraphBuilder, get_attribute, get_constant, get_dims, get_operand
from .pointwise import compute_leaky_slope, mask_between
from .rule import Rule


def unbroadcast_gradient(b: GraphBuilder, g: ir.Value, g_shape: tuple[int, ...], x_shape: tuple[int, ...]) -> ir.Value:
    """Sum `g`, of shape `g_shape`, over the axes along which an input of shape `x_shape` was broadcast."""
    padded_shape = (1,) * (len(g_shape) - len(x_shape)) + x_shape
    axes = [axis for axis, size in enumerate(padded_shape) if size == 1 != g_shape[axis]]
    g = b.ReduceSum(g, axes) if axes else g
    return b.Reshape(g, x_shape) if padded_shape != x_shape else g


def _make_broadcast_rule(
    differentiate: Callable[[GraphBuilder, ir.Node, ir.Value, int], ir.Value], **rule_options: Any
) -> Rule:
    """Return a rule that reduces the result of `differentiate` to the input's shape."""

    def differentiate_broadcast(b: GraphBuilder, node: ir.Node, g: ir.Value, i: int) -> ir.Value:
        return unbroadcast_gradient(
            b, differentiate(b, node, g, i), get_dims(node.outputs[0]), get_dims(get_operand(node, i))
        )

    return Rule(differentiate_broadcast, **{"inputs": None, **rule_options})


def _differentiate_div(b: GraphBuilder, node: ir.Node, g: ir.Value, i: int) -> ir.Value:
    quotient = b.Div(g, get_operand(node, 1))
    return b.Neg(b.Mul(quotient, node.outputs[0])) if i else quotient


def _differentiate_pow(b: GraphBuilder, node: ir.Node, g: ir.Value, i: int) -> ir.Value:
    x, exponent = get_operand(node), get_constant(node, 1)
    if i == 1:  # where x is 0, the power is 0 for any exponent
        return b.Mul(b.Mul(g, node.outputs[0]), b.Log(b.Max(x, 1e-30)))
    if exponent is None:
        dynamic_exponent = b.Cast(get_operand(node, 1), to=ir.DataType.FLOAT)
        return b.Mul(b.Mul(g, dynamic_exponent), b.Pow(x, b.Sub(dynamic_exponent, 1.0)))
    exponent = exponent.astype(np.float32)
    return b.Mul(b.Mul(g, exponent), x if np.all(exponent == 2) else b.Pow(x, exponent - 1))


def _differentiate_mod(b: GraphBuilder, node: ir.Node, g: ir.Value, i: int) -> ir.Value:
    if i == 0:
        return g
    return b.Mul(g, b.Round(b.Div(b.Sub(node.outputs[0], get_operand(node)), get_operand(node, 1))))


def _differentiate_prelu(b: GraphBuilder, node: ir.Node, g: ir.Value, i: int) -> ir.Value:
    x = get_operand(node)
    return b.Mul(g, b.Min(x, 0.0) if i else compute_leaky_slope(b, x, get_operand(node, 1)))


def _differentiate_clip(b: GraphBuilder, node: ir.Node, g: ir.Value, i: int) -> ir.Value:
    # Reading y rather than x lets the runtime keep the Clip fused into its convolution.
    y, bounds = node.outputs[0], [*node.inputs[1:], None, None]
    if i:
        return b.Mul(g, b.Cast(b.Equal(y, get_operand(node, i)), to=ir.DataType.FLOAT))
    return b.Mul(g, mask_between(b, y, bounds[0] or -math.inf, bounds[1] or math.inf))


def _differentiate_extremum(b: GraphBuilder, node: ir.Node, g: ir.Value, i: int) -> ir.Value:
    """Differentiate Max or Min. Tied inputs split the gradient equally, as in torch."""
    masks = [b.Cast(b.Equal(x, node.outputs[0]), to=ir.DataType.FLOAT) for x in node.inputs]
    return b.Mul(g, b.Div(masks[i], b.Sum(*masks)))


def _differentiate_where(b: GraphBuilder, node: ir.Node, g: ir.Value, i: int) -> ir.Value:
    return b.Where(get_operand(node), g, 0.0) if i == 1 else b.Where(get_operand(node), 0.0, g)


def _differentiate_matmul(b: GraphBuilder, node: ir.Node, g: ir.Value, i: int) -> ir.Value:
    x_shape, other, y_shape = (get_dims(get_operand(node, i)), get_operand(node, 1 - i), get_dims(node.outputs[0]))
    rank = len(get_dims(other))
    if rank == 1:  # a dot product with a weight vector
        return b.Mul(b.Unsqueeze(g, [-1]), other)
    other = b.Transpose(other, perm=[*range(rank - 2), rank - 1, rank - 2])
    return unbroadcast_gradient(
        b, b.MatMul(other, g) if i else b.MatMul(g, other), y_shape[:-2] + x_shape[-2:], x_shape
    )


def _differentiate_gemm(b: GraphBuilder, node: ir.Node, g: ir.Value, i: int) -> ir.Value:
    if i == 2:
        scaled = b.Mul(g, get_attribute(node, "beta", 1.0))
        return unbroadcast_gradient(b, scaled, get_dims(node.outputs[0]), get_dims(get_operand(node, 2)))
    other, alpha = get_operand(node, 1 - i), get_attribute(node, "alpha", 1.0)
    transpose_flags = get_attribute(node, "transA", 0), get_attribute(node, "transB", 0)
    trans_x, trans_other = transpose_flags[i], transpose_flags[1 - i]
    if trans_x == i:
        return b.Gemm(g, other, alpha=alpha, transA=trans_x, transB=trans_other if i else 1 - trans_other)
    return b.Gemm(other, g, alpha=alpha, transA=1 - trans_other if i else trans_other, transB=trans_x)


def _parse_einsum_terms(node: ir.Node) -> list[str]:
    return get_attribute(node, "equation").replace(" ", "").replace("->", ",").split(",")


def _differentiate_einsum(b: GraphBuilder, node: ir.Node, g: ir.Value, i: int) -> ir.Value:
    *terms, output_term = _parse_einsum_terms(node)
    other_indices = [index for index in range(len(terms)) if index != i]
    equation = ",".join([output_term, *(terms[index] for index in other_indices)]) + "->" + terms[i]
    return b.Einsum(g, *(node.inputs[index] for index in other_indices), equation=equation)


def _is_contraction(node: ir.Node) -> bool:
    """Return whether an Einsum has no diagonals, no broadcasting and no axis summed within one operand."""
    terms = _parse_einsum_terms(node)
    if len(terms) != len(node.inputs) + 1 or "." in "".join(terms):
        return False
    axis_sizes = {
        pair for i, term in enumerate(terms[:-1]) for pair in zip(term, get_dims(get_operand(node, i)), strict=True)
    }
    all_shared = all(sum(subscript in term for term in terms) > 1 for subscript, _ in axis_sizes)
    return (
        all_shared and len(axis_sizes) == len(dict(axis_sizes)) and all(len(set(term)) == len(term) for term in terms)
    )


RULES = {
    "Add": _make_broadcast_rule(lambda b, node, g, i: g),
    "Sum": _make_broadcast_rule(lambda b, node, g, i: g),
    "Expand": _make_broadcast_rule(lambda b, node, g, i: g, inputs=(0,)),
    "Mean": _make_broadcast_rule(lambda b, node, g, i: b.Mul(g, 1 / len(node.inputs))),
    "Sub": _make_broadcast_rule(lambda b, node, g, i: b.Neg(g) if i else g),
    "Mul": _make_broadcast_rule(lambda b, node, g, i: b.Mul(g, node.inputs[1 - i])),
    "Div": _make_broadcast_rule(_differentiate_div),
    "Pow": _make_broadcast_rule(_differentiate_pow),
    "Mod": _make_broadcast_rule(_differentiate_mod),
    "PRelu": _make_broadcast_rule(_differentiate_prelu),
    "Clip": _make_broadcast_rule(_differentiate_clip),
    "Max": _make_broadcast_rule(_differentiate_extremum),
    "Min": _make_broadcast_rule(_differentiate_extremum),
    "Where": _make_broadcast_rule(_differentiate_where),
    "MatMul": Rule(_differentiate_matmul, None, lambda node: len(get_dims(get_operand(node))) > 1),
    "Gemm": Rule(_differentiate_gemm, None),
    "Einsum": Rule(_differentiate_einsum, None, _is_contraction),
}
