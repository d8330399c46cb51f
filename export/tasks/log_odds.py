"""Convert a tensor of probabilities to log-odds, from the logits upstream, so that neither saturates."""

import numpy as np
import onnx_ir as ir

from ..graphs import find_trailing_nodes, get_attribute, get_constant, get_dims, get_operand
from .builder import ShapedBuilder
from .channels import PASSTHROUGH_OPS

MOVEMENT_OPS = {"Concat", "Flatten", "Gather", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}
_MIN_COMPLEMENT = 1e-7  # the resolution of float32 near 1
_MIN_PROBABILITY = 1e-30  # its reciprocal, the logarithm's derivative, still fits in float32


def find_activations(value: ir.Value) -> set[str]:
    """Return the types of the Sigmoid and Softmax nodes whose outputs `value` rearranges or multiplies.

    The set is empty if any element of `value` has another origin.
    """
    node = value.producer()
    if node is not None and node.op_type in ("Sigmoid", "Softmax"):
        return {node.op_type}
    activations = [find_activations(operand) for operand in _list_probability_operands(node)] if node else []
    return set().union(*activations) if all(activations) else set()


def find_trailing_activations(value: ir.Value) -> set[str]:
    """Return the types of the operators after the last weights that may have made `value` a probability."""
    return {node.op_type for node in find_trailing_nodes(value)} & {"Sigmoid", "Softmax", "Exp"}


def _list_probability_operands(node: ir.Node) -> list[ir.Value]:
    if node.op_type in ("Concat", "Mul"):
        return list(filter(None, node.inputs))
    is_unary = node.op_type in MOVEMENT_OPS | PASSTHROUGH_OPS or _get_exponent(node) is not None
    return [get_operand(node)] if is_unary else []


def _get_exponent(node: ir.Node) -> float | None:
    if node.op_type == "Pow" and (exponent := get_constant(node, 1)) is not None and exponent.size == 1:
        return exponent.item() if exponent.item() > 0 else None
    return 0.5 if node.op_type == "Sqrt" else None


def add_log_odds(b: ShapedBuilder, probabilities: ir.Value) -> ir.Value:
    """Return log(p / (1 - p)) for `probabilities` p."""
    node = probabilities.producer()
    if node is None or not find_activations(probabilities):
        complement = b.Clip(b.Sub(1.0, probabilities), _MIN_COMPLEMENT)
        return b.Sub(b.Log(b.Clip(probabilities, _MIN_PROBABILITY)), b.Log(complement))
    if node.op_type == "Sigmoid":
        return get_operand(node)
    if node.op_type == "Softmax":
        return add_softmax_log_odds(b, get_operand(node), get_attribute(node, "axis", -1))
    if node.op_type in PASSTHROUGH_OPS:
        return add_log_odds(b, get_operand(node))
    if node.op_type in MOVEMENT_OPS:
        operands = [add_log_odds(b, operand) for operand in _list_probability_operands(node)]
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        outputs = b.add_node(node.op_type, [*operands, *node.inputs[len(operands) :]], attributes, len(node.outputs))
        return outputs[probabilities.index() or 0]
    # With t = tanh(-log(p) / 2), the odds are (1 - t) / 2t = p (1 + t) / 2t, which has no cancellation near p = 1.
    log_probabilities = _add_log_probabilities(b, probabilities)
    t = b.Clip(b.Tanh(b.Mul(log_probabilities, -0.5)), _MIN_COMPLEMENT)
    return b.Add(log_probabilities, b.Log(b.Add(b.Div(0.5, t), 0.5)))


def _add_log_probabilities(b: ShapedBuilder, probabilities: ir.Value) -> ir.Value:
    node = probabilities.producer()
    assert node is not None
    if node.op_type == "Mul":
        return b.Add(*(_add_log_probabilities(b, factor) for factor in _list_probability_operands(node)))
    if (exponent := _get_exponent(node)) is not None:
        return b.Mul(_add_log_probabilities(b, get_operand(node)), exponent)
    return b.Neg(b.Softplus(b.Neg(add_log_odds(b, probabilities))))


def add_softmax_log_odds(b: ShapedBuilder, logits: ir.Value, axis: int) -> ir.Value:
    """Return each class's logit minus the log-sum-exp of the other classes' along `axis`."""
    shape = get_dims(logits)
    axis %= len(shape)
    if shape[axis] == 2:
        return b.Sub(logits, b.Gather(logits, [1, 0], axis=axis))
    class_indices = np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - axis - 1))
    is_top = b.Cast(b.Equal(b.ArgMax(logits, axis=axis), class_indices), to=ir.DataType.FLOAT)
    is_other = b.Sub(1.0, is_top)
    shifted = b.Sub(logits, b.ReduceMax(logits, [axis]))
    exponentials = b.Exp(shifted)
    # The top class is summed apart, since subtracting it from a total would cancel the others' digits.
    other_sum, top_sum = (b.ReduceSum(b.Mul(exponentials, mask), [axis]) for mask in (is_other, is_top))
    complement = b.Add(other_sum, b.Mul(is_other, b.Sub(top_sum, exponentials)))
    return b.Sub(shifted, b.Log(b.Clip(complement, _MIN_PROBABILITY)))
