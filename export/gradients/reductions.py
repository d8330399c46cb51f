"""Gradient rules for reductions, global pooling and softmax."""

import math
from collections.abc import Callable

import onnx_ir as ir

from ..graphs import GraphBuilder, get_attribute, get_dims, get_int_list, get_operand
from .rule import Rule, has_constant_parameters


def _get_reduced_axes(node: ir.Node) -> list[int]:
    rank = len(get_dims(get_operand(node)))
    if node.op_type.startswith("Global"):
        return list(range(2, rank))
    default_axes = [] if get_attribute(node, "noop_with_empty_axes", 0) else list(range(rank))
    return [axis % rank for axis in get_int_list(node, 1)] or default_axes


def _make_rule(differentiate: Callable[[GraphBuilder, ir.Value, ir.Value, ir.Value, list[int]], ir.Value]) -> Rule:
    """Return the rule for `differentiate(b, g, x, y, axes)`, where g and y have size 1 on the reduced axes."""

    def differentiate_reduction(b: GraphBuilder, node: ir.Node, g: ir.Value, i: int) -> ir.Value:
        axes, y = _get_reduced_axes(node), node.outputs[0]
        if not get_attribute(node, "keepdims", 1):
            g, y = b.Unsqueeze(g, axes), b.Unsqueeze(y, axes)
        return differentiate(b, g, get_operand(node), y, axes)

    def is_per_image(node: ir.Node) -> bool:
        return has_constant_parameters(node) and all(
            get_dims(get_operand(node))[axis] > 0 for axis in _get_reduced_axes(node)
        )

    return Rule(differentiate_reduction, applies=is_per_image)


def _differentiate_sum(b: GraphBuilder, g: ir.Value, x: ir.Value, y: ir.Value, axes: list[int]) -> ir.Value:
    return b.Expand(g, [abs(size) for size in get_dims(x)])


def _differentiate_mean(b: GraphBuilder, g: ir.Value, x: ir.Value, y: ir.Value, axes: list[int]) -> ir.Value:
    return _differentiate_sum(b, b.Mul(g, 1 / math.prod(get_dims(x)[axis] for axis in axes)), x, y, axes)


def _differentiate_extremum(b: GraphBuilder, g: ir.Value, x: ir.Value, y: ir.Value, axes: list[int]) -> ir.Value:
    """Differentiate a maximum or minimum. Tied elements split the gradient equally, as in torch.amax."""
    mask = b.Cast(b.Equal(x, y), to=ir.DataType.FLOAT)
    return b.Mul(mask, b.Div(g, b.ReduceSum(mask, axes)))


def _differentiate_cumsum(b: GraphBuilder, node: ir.Node, g: ir.Value, i: int) -> ir.Value:
    exclusive, reverse = get_attribute(node, "exclusive", 0), get_attribute(node, "reverse", 0)
    return b.CumSum(g, get_operand(node, 1), exclusive=exclusive, reverse=1 - reverse)


def _differentiate_softmax(b: GraphBuilder, node: ir.Node, g: ir.Value, i: int) -> ir.Value:
    y = node.outputs[0]
    return b.Mul(y, b.Sub(g, b.ReduceSum(b.Mul(g, y), [get_attribute(node, "axis", -1)])))


def _differentiate_log_softmax(b: GraphBuilder, node: ir.Node, g: ir.Value, i: int) -> ir.Value:
    return b.Sub(g, b.Mul(b.Exp(node.outputs[0]), b.ReduceSum(g, [get_attribute(node, "axis", -1)])))


RULES = {
    "ReduceSum": _make_rule(_differentiate_sum),
    **dict.fromkeys(("ReduceMean", "GlobalAveragePool"), _make_rule(_differentiate_mean)),
    **dict.fromkeys(("ReduceMax", "ReduceMin", "GlobalMaxPool"), _make_rule(_differentiate_extremum)),
    "ReduceL1": _make_rule(lambda b, g, x, y, axes: b.Mul(b.Sign(x), g)),
    "ReduceL2": _make_rule(lambda b, g, x, y, axes: b.Mul(b.Div(x, b.Max(y, 1e-30)), g)),
    "ReduceSumSquare": _make_rule(lambda b, g, x, y, axes: b.Mul(x, b.Add(g, g))),
    "ReduceLogSumExp": _make_rule(lambda b, g, x, y, axes: b.Mul(b.Exp(b.Sub(x, y)), g)),
    "ReduceLogSum": _make_rule(lambda b, g, x, y, axes: _differentiate_sum(b, b.Mul(g, b.Exp(b.Neg(y))), x, y, axes)),
    "CumSum": Rule(_differentiate_cumsum, applies=has_constant_parameters),
    "Softmax": Rule(_differentiate_softmax),
    "LogSoftmax": Rule(_differentiate_log_softmax),
}
