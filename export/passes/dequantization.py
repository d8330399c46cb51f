"""The float copy of a QDQ graph: the same weights and ranges, with no rounding of activations.

A quantized model's gradients are computed on this copy. Rounding has no useful derivative, and a
straight-through estimator would add noise from every ReLU whose state the rounding flips.
"""

import numpy as np
import onnx_ir as ir

from ..graphs import (
    GraphBuilder,
    get_attribute,
    get_constant,
    get_dims,
    get_operand,
    prune_graph,
    replace_value,
    trace_upstream,
)

# The outputs of these operators stay within their input range, so requantizing them clips nothing.
_RANGE_PRESERVING_OPS = {
    *("AveragePool", "Concat", "Flatten", "Gather", "GlobalAveragePool", "GlobalMaxPool", "MaxPool", "Pad"),
    *("ReduceMean", "Reshape", "Resize", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"),
}
_BOUNDED_OPS = {"Clip", "HardSigmoid", "Relu", "Sigmoid", "Softmax", "Tanh", "DequantizeLinear"}
_POST_LOGIT_OPS = {"QuantizeLinear", "DequantizeLinear", "Reshape", "Flatten", "Squeeze", "Neg", "Concat"}


def is_quantized(model: ir.Model) -> bool:
    return any(node.op_type == "DequantizeLinear" for node in model.graph)


def fold_dequantized_weights(model: ir.Model) -> None:
    """Replace each DequantizeLinear of a constant by its float32 value, in place.

    ONNX Runtime's channels-last CUDA convolution needs a constant weight beside a constant bias.
    """
    builder = GraphBuilder(model.graph)
    for node in model.graph:
        if (
            node.op_type == "DequantizeLinear"
            and _has_constant_grid(node)
            and (weights := get_constant(node, 0)) is not None
        ):
            replace_value(node.outputs[0], builder.add_constant(_dequantize_array(node, weights)))
    prune_graph(model.graph)


def _has_constant_grid(node: ir.Node) -> bool:
    return get_constant(node, 1) is not None and get_constant(node, 2, 0) is not None


def make_float_copy(model: ir.Model) -> ir.Model:
    """Return a clone of `model` in which each Q and DQ pair is a Clip to its range, or an Identity.

    The Clip restores the ReLUs that quantizers remove. Tensors keep their names.
    """
    model = model.clone()
    clipping_nodes = {node for node in model.graph if node.op_type == "QuantizeLinear" and _is_clipping(node)}
    fold_dequantized_weights(model)
    b = GraphBuilder(model.graph)
    for node in [node for node in model.graph if node.op_type == "DequantizeLinear"]:
        quantizer = get_operand(node).producer()
        if _has_constant_grid(node) and quantizer is not None and quantizer.op_type == "QuantizeLinear":
            inputs = [get_operand(quantizer)]
            if quantizer in clipping_nodes:
                dtype = get_operand(node).dtype or ir.DataType.UINT8
                low, high = (_dequantize_array(node, np.array(limit)) for limit in (dtype.min, dtype.max))
                inputs += [b.add_constant(low.min()), b.add_constant(high.max())]
            node.domain, node.op_type = "", "Clip" if quantizer in clipping_nodes else "Identity"
            node.attributes.clear()
            node.resize_inputs(len(inputs))
            for index, value in enumerate(inputs):
                node.replace_input_with(index, value)
    prune_graph(model.graph)
    return model


def _dequantize_array(node: ir.Node, codes: np.ndarray) -> np.ndarray:
    scale, zero_point = get_constant(node, 1), np.asarray(get_constant(node, 2, 0), np.float32)
    shape = [1] * len(get_dims(get_operand(node))) if scale.size > 1 else []
    if shape:
        shape[get_attribute(node, "axis", 1)] = -1
    return ((codes.astype(np.float32) - zero_point.reshape(shape)) * scale.reshape(shape)).astype(np.float32)


def _is_clipping(node: ir.Node) -> bool:
    """Return whether the range of the QuantizeLinear `node` is meant to clip values, not only to cover them."""
    producer = trace_upstream(get_operand(node), _RANGE_PRESERVING_OPS).producer()
    return producer is not None and producer.op_type not in _BOUNDED_OPS and not _is_logit_output(node)


def _is_logit_output(node: ir.Node) -> bool:
    """Return whether `node` outputs the logits. Clipping them would zero the gradient of the largest ones."""
    return all(
        consumer.op_type in _POST_LOGIT_OPS and _is_logit_output(consumer) for consumer in node.outputs[0].consumers()
    )
