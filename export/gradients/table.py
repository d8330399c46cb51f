"""The tables of gradient rules for standard and guided backpropagation."""

from dataclasses import replace

import onnx_ir as ir

from ..graphs import get_attribute, get_constant
from . import arithmetic, data_movement, indexing, normalization, pointwise, reductions, windows
from .rule import Rule

RULES: dict[str, Rule] = {
    **arithmetic.RULES,
    **pointwise.RULES,
    **data_movement.RULES,
    **indexing.RULES,
    **reductions.RULES,
    **windows.RULES,
    **normalization.RULES,
}

_PIECEWISE_CONSTANT = {
    *("Shape", "Size", "ArgMax", "ArgMin", "Ceil", "Floor", "Round", "Sign", "IsInf", "IsNaN"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "And", "Not", "Or", "Xor"),
    *("Hardmax", "OneHot", "EyeLike", "NonZero"),
}


def propagates_gradient(node: ir.Node) -> bool:
    """Return False if `node` is piecewise constant or casts to a type other than float32."""
    if node.op_type == "Cast":
        return get_attribute(node, "to") == ir.DataType.FLOAT
    return node.op_type not in _PIECEWISE_CONSTANT


def is_rectifier(node: ir.Node) -> bool:
    """Return whether `node` is a ReLU, or a Clip with a lower bound of 0 such as ReLU6."""
    if node.op_type == "Clip":
        low, high = get_constant(node, 1), get_constant(node, 2, float("inf"))
        return low is not None and high is not None and bool(low == 0) and not pointwise.is_hard_sigmoid_clip(node)
    return node.op_type == "Relu"


def _make_guided_rule(rule: Rule) -> Rule:
    """Return `rule` for guided backpropagation (Springenberg et al., 2015).

    A rectifier then propagates only positive gradients.
    """
    return replace(
        rule, backward=lambda b, node, g, i: rule.backward(b, node, b.Relu(g) if is_rectifier(node) else g, i)
    )


GUIDED_RULES = RULES | {name: _make_guided_rule(RULES[name]) for name in ("Relu", "Clip")}
