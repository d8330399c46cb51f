"""Gradient rules for unary elementwise operators: the output gradient times the derivative."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from ..graphs import GraphBuilder, get_attribute, get_constant, get_operand
from .rule import Rule


def mask_greater(b: GraphBuilder, x: Any, threshold: Any) -> ir.Value:
    """Return a float mask: 1 where `x` > `threshold`, else 0. Multiplying by it is faster than Where."""
    return b.Cast(b.Greater(x, threshold), to=ir.DataType.FLOAT)


def mask_between(b: GraphBuilder, x: ir.Value, low: Any, high: Any) -> ir.Value:
    """Return a float mask: 1 where `low` < `x` < `high`, else 0."""
    return b.Cast(b.And(b.Greater(x, low), b.Less(x, high)), to=ir.DataType.FLOAT)


def is_hard_sigmoid_clip(clip: ir.Node) -> bool:
    """Return whether `clip` is the relu6(x + 3) of a decomposed hard sigmoid, which is not a rectifier."""
    producer = get_operand(clip).producer()
    if producer is None or producer.op_type != "Add":
        return False
    return any((term := get_constant(producer, index)) is not None and bool(np.all(term == 3)) for index in (0, 1))


def _make_rule(derivative: Callable[[GraphBuilder, ir.Node, ir.Value, ir.Value], Any]) -> Rule:
    """Return the rule for `derivative(b, node, x, y)`, where x is the node's input and y its output."""
    return Rule(lambda b, node, g, i: b.Mul(g, derivative(b, node, get_operand(node), node.outputs[0])))


def compute_leaky_slope(b: GraphBuilder, x: ir.Value, negative_slope: Any) -> ir.Value:
    """Return the derivative of a leaky ReLU: 1 where `x` > 0, else `negative_slope`."""
    positive_mask = mask_greater(b, x, 0.0)
    return b.Add(positive_mask, b.Mul(b.Sub(1.0, positive_mask), negative_slope))


def _compute_elu_slope(b: GraphBuilder, x: ir.Value, y: ir.Value, alpha: float, gamma: float) -> ir.Value:
    return b.Where(b.Greater(x, 0.0), gamma, b.Add(y, alpha * gamma))


def _compute_celu_slope(b: GraphBuilder, node: ir.Node, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.Exp(b.Div(b.Min(x, 0.0), get_attribute(node, "alpha", 1.0)))


def _compute_selu_slope(b: GraphBuilder, node: ir.Node, x: ir.Value, y: ir.Value) -> ir.Value:
    return _compute_elu_slope(b, x, y, get_attribute(node, "alpha", 1.6732632), get_attribute(node, "gamma", 1.050701))


def _compute_hard_swish_slope(b: GraphBuilder, node: ir.Node, x: ir.Value, y: ir.Value) -> ir.Value:
    gate = b.HardSigmoid(x, alpha=1 / 6, beta=0.5)
    return b.Add(gate, b.Mul(b.Mul(x, 1 / 6), mask_between(b, x, -3.0, 3.0)))


def _compute_gelu_slope(b: GraphBuilder, node: ir.Node, x: ir.Value, y: ir.Value) -> ir.Value:
    square = b.Mul(x, x)
    if get_attribute(node, "approximate", "none") == "tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u).
        scale, cubic = 2 * math.sqrt(2 / math.pi), 0.044715
        gate = b.Sigmoid(b.Mul(x, b.Add(b.Mul(square, scale * cubic), scale)))
        inner_slope = b.Add(b.Mul(square, 3 * scale * cubic), scale)
        return b.Add(gate, b.Mul(b.Mul(y, b.Sub(1.0, gate)), inner_slope))
    cdf = b.Add(b.Mul(b.Erf(b.Mul(x, math.sqrt(0.5))), 0.5), 0.5)
    pdf = b.Exp(b.Add(b.Mul(square, -0.5), -0.5 * math.log(2 * math.pi)))
    return b.Add(cdf, b.Mul(x, pdf))


RULES = {
    "Neg": Rule(lambda b, node, g, i: b.Neg(g)),
    "Relu": _make_rule(lambda b, node, x, y: mask_greater(b, y, 0.0)),
    "Abs": _make_rule(lambda b, node, x, y: b.Sign(x)),
    "Exp": _make_rule(lambda b, node, x, y: y),
    "Log": _make_rule(lambda b, node, x, y: b.Reciprocal(x)),
    "Sqrt": _make_rule(lambda b, node, x, y: b.Div(mask_greater(b, y, 0.0), b.Max(b.Add(y, y), 1e-30))),
    "Reciprocal": _make_rule(lambda b, node, x, y: b.Neg(b.Mul(y, y))),
    "Sin": _make_rule(lambda b, node, x, y: b.Cos(x)),
    "Cos": _make_rule(lambda b, node, x, y: b.Neg(b.Sin(x))),
    "Tan": _make_rule(lambda b, node, x, y: b.Add(b.Mul(y, y), 1.0)),
    "Asin": _make_rule(lambda b, node, x, y: b.Pow(b.Sub(1.0, b.Mul(x, x)), -0.5)),
    "Acos": _make_rule(lambda b, node, x, y: b.Neg(b.Pow(b.Sub(1.0, b.Mul(x, x)), -0.5))),
    "Atan": _make_rule(lambda b, node, x, y: b.Reciprocal(b.Add(b.Mul(x, x), 1.0))),
    "Sinh": _make_rule(lambda b, node, x, y: b.Cosh(x)),
    "Cosh": _make_rule(lambda b, node, x, y: b.Sinh(x)),
    "Asinh": _make_rule(lambda b, node, x, y: b.Pow(b.Add(b.Mul(x, x), 1.0), -0.5)),
    "Acosh": _make_rule(lambda b, node, x, y: b.Pow(b.Sub(b.Mul(x, x), 1.0), -0.5)),
    "Atanh": _make_rule(lambda b, node, x, y: b.Reciprocal(b.Sub(1.0, b.Mul(x, x)))),
    "Tanh": _make_rule(lambda b, node, x, y: b.Sub(1.0, b.Mul(y, y))),
    "Sigmoid": _make_rule(lambda b, node, x, y: b.Mul(y, b.Sub(1.0, y))),
    "Softplus": _make_rule(lambda b, node, x, y: b.Sigmoid(x)),
    "Softsign": _make_rule(lambda b, node, x, y: b.Pow(b.Sub(1.0, b.Abs(y)), 2.0)),
    "Erf": _make_rule(lambda b, node, x, y: b.Exp(b.Sub(math.log(2 / math.sqrt(math.pi)), b.Mul(x, x)))),
    "LeakyRelu": _make_rule(lambda b, node, x, y: compute_leaky_slope(b, x, get_attribute(node, "alpha", 0.01))),
    "Celu": _make_rule(_compute_celu_slope),
    "ThresholdedRelu": _make_rule(lambda b, node, x, y: mask_greater(b, x, get_attribute(node, "alpha", 1.0))),
    "Shrink": _make_rule(lambda b, node, x, y: mask_greater(b, b.Abs(x), get_attribute(node, "lambd", 0.5))),
    "Elu": _make_rule(lambda b, node, x, y: _compute_elu_slope(b, x, y, get_attribute(node, "alpha", 1.0), 1.0)),
    "Selu": _make_rule(_compute_selu_slope),
    "HardSigmoid": _make_rule(
        lambda b, node, x, y: b.Mul(mask_between(b, y, 0.0, 1.0), get_attribute(node, "alpha", 0.2))
    ),
    "HardSwish": _make_rule(_compute_hard_swish_slope),
    "Gelu": _make_rule(_compute_gelu_slope),
}
