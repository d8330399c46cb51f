"""Rewrite integer operators as float operators, which are differentiable.

Static quantization in the QOperator format becomes QDQ, with the same ranges. Dynamic quantization computes
its ranges over the whole batch, so it is removed: weights keep their quantized values, and activations are floats.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ..errors import ModelError
from ..graphs import GraphBuilder, get_attribute, get_constant, get_operand, replace_value, set_attributes

QUANTIZED_ACTIVATION_OPS = ("QLinearSoftmax", "QLinearSigmoid")

# Per operator: the input indices of its operands (each followed by scale and zero point) and of its output scale.
_INPUT_INDICES: dict[str, tuple[Sequence[int], int]] = {
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul"), ((0, 3), 6)),
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool", "QLinearLeakyRelu"), ((0,), 3)),
    **dict.fromkeys(QUANTIZED_ACTIVATION_OPS, ((0,), 3)),
    "QLinearConcat": (range(2, 3000, 3), 0),
    "QGemm": ((0, 3), 7),
}
_BIAS_INDICES = {"QLinearConv": 8, "QGemm": 6}
# Quantizers apply these operators directly to the integer tensors.
_RANGE_PRESERVING_OPS = {
    *("MaxPool", "Flatten", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Split", "Slice", "Gather"),
    *("Resize", "Pad", "DepthToSpace", "SpaceToDepth"),
}


def convert_to_qdq(graph: ir.Graph, op_types: Collection[str] | None = None) -> None:
    """Convert all QOperator nodes, or only those of `op_types`, to QDQ.

    `graph` must be topologically sorted, and needs pruning afterwards.
    """
    b = GraphBuilder(graph)
    for node in list(graph):
        b.anchor = node
        if op_types is not None and node.op_type not in op_types:
            continue
        if node.op_type in _INPUT_INDICES:
            _convert_qoperator(b, node)
        elif node.op_type in _RANGE_PRESERVING_OPS and (qparams := _get_qparams(get_operand(node))) is not None:
            node.replace_input_with(0, _dequantize_tensor(b, get_operand(node), *qparams))
            if node.op_type == "Pad" and (fill := _read_parameter(node, 2)) is not None:
                node.replace_input_with(2, b.add_constant((fill.astype(np.float32) - qparams[1]) * qparams[0]))
            _quantize_outputs(b, node, *qparams)


def _convert_qoperator(b: GraphBuilder, node: ir.Node) -> None:
    operand_indices, scale_index = _INPUT_INDICES[node.op_type]
    if get_attribute(node, "channels_last", 0):
        raise ModelError(
            f"The model's {node.op_type} was converted to channels-last layout by a runtime's optimizer. "
            "Use the unoptimized file."
        )
    # Per-channel scales are indexed by the output axis of the weights.
    axis = 0 if node.op_type == "QLinearConv" or get_attribute(node, "transB", 0) else -1
    inputs = [
        _dequantize_tensor(b, get_operand(node, i), _read_parameter(node, i + 1), _read_parameter(node, i + 2), axis)
        for i in operand_indices
        if i < len(node.inputs)
    ]
    if (bias := _read_parameter(node, _BIAS_INDICES.get(node.op_type, len(node.inputs)))) is not None:
        bias_scale = _read_parameter(node, 1) * _read_parameter(node, 4) * get_attribute(node, "alpha", 1.0)
        inputs.append(b.add_constant(bias * bias_scale.astype(np.float64)))
    scale, zero_point = _read_parameter(node, scale_index), _read_parameter(node, scale_index + 1)
    _rewrite_node(node, node.op_type.removeprefix("QLinear").removeprefix("Q"), inputs)
    set_attributes(node, channels_last=None, opset=None)
    if scale is not None:
        _quantize_outputs(b, node, scale, zero_point)


def _rewrite_node(node: ir.Node, op_type: str, inputs: Sequence[ir.Value]) -> None:
    """Set `op_type` and `inputs` in place, so that `node` keeps the name of its source module."""
    node.domain, node.op_type = "", op_type
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)
    for value in node.outputs:
        value.type = value.shape = None


def _read_parameter(node: ir.Node, index: int) -> Any:
    """Return input `index` as an array if it is an initializer or a Constant node's output, else None."""
    value = node.inputs[index] if index < len(node.inputs) else None
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def _get_qparams(codes: ir.Value) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the scale and zero point of `codes` if a per-tensor QuantizeLinear produces it, else None."""
    node = codes.producer()
    if node is None or node.op_type != "QuantizeLinear" or node.domain:
        return None
    scale, zero_point = _read_parameter(node, 1), _read_parameter(node, 2)
    return None if scale is None or zero_point is None or scale.size > 1 else (scale, zero_point)


def _dequantize_tensor(b: GraphBuilder, codes: ir.Value, scale: Any, zero_point: Any, axis: int = 0) -> ir.Value:
    """Dequantize `codes`. All consumers share one DequantizeLinear, so a layer's gradient sums over them."""
    for consumer in codes.consumers():
        if consumer.op_type == "DequantizeLinear" and np.array_equal(_read_parameter(consumer, 1), scale):
            if (producer := codes.producer()) is not None:
                b.graph.insert_after(producer, consumer)
            return consumer.outputs[0]
    if scale.size > 1:
        return b.DequantizeLinear(
            codes, scale, None if zero_point is None else np.resize(zero_point, scale.shape), axis=axis
        )
    return b.DequantizeLinear(codes, scale.reshape(()), None if zero_point is None else zero_point.reshape(()))


def _quantize_outputs(b: GraphBuilder, node: ir.Node, scale: np.ndarray, zero_point: np.ndarray | None) -> None:
    for value in node.outputs[: None if node.op_type == "Split" else 1]:
        value.type = value.shape = None
        codes = b.QuantizeLinear(value, scale.reshape(()), None if zero_point is None else zero_point.reshape(()))
        replace_value(value, codes)
        codes.producer().replace_input_with(0, value)
        b.graph.insert_after(node, codes.producer())


def remove_dynamic_quantization(graph: ir.Graph) -> None:
    """Replace DynamicQuantizeLinear by an identity, and ConvInteger and MatMulInteger by float operators.

    With scale 1, zero point 0 and no rounding, the rescaling after each product remains correct.
    """
    b = GraphBuilder(graph)
    for node in list(graph):
        if node.op_type == "DynamicQuantizeLinear":
            for old, new in zip(
                node.outputs, (get_operand(node), b.add_constant(1.0), b.add_constant(0.0)), strict=True
            ):
                replace_value(old, new)
        elif node.op_type in ("ConvInteger", "MatMulInteger"):
            factors = [_subtract_zero_point(b, node, index) for index in (0, 1)]
            _rewrite_node(node, node.op_type.removesuffix("Integer"), factors)


def _subtract_zero_point(b: GraphBuilder, node: ir.Node, index: int) -> ir.Value:
    """Return input `index` of `node` as float32, minus its zero point."""
    b.anchor, zero_point = node, get_constant(node, index + 2, np.zeros(()))
    if zero_point is None:
        raise ModelError(f"The zero point of the model's {node.op_type} is computed. Audit the float model.")
    if zero_point.size > 1 and node.op_type == "ConvInteger":
        zero_point = zero_point.reshape(-1, 1, 1, 1)
    floats = b.Cast(get_operand(node, index), to=ir.DataType.FLOAT)
    return b.Sub(floats, zero_point.astype(np.float32)) if zero_point.any() else floats
