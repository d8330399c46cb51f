"""Fold batch normalization into the preceding convolution, so that the backward pass skips it too."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from ..graphs import GraphBuilder, get_attribute, get_constant, get_operand


def _compute_multiplier(node: ir.Node) -> np.ndarray | None:
    """Return the per-channel scale / sqrt(variance + epsilon), or None if the statistics aren't constant."""
    scale, variance = get_constant(node, 1), get_constant(node, 4)
    if scale is None or variance is None or get_attribute(node, "training_mode", 0):
        return None
    return scale / np.sqrt(variance + np.float32(get_attribute(node, "epsilon", 1e-5)))


def fold_batchnorm(b: GraphBuilder, preserved: Collection[ir.Value]) -> None:
    """Fuse Conv and BatchNormalization pairs in place. The graph needs pruning afterwards.

    Tensors in `preserved` keep their values.
    """
    for node in b.graph:
        if node.op_type != "BatchNormalization":
            continue
        x = get_operand(node)
        conv = x.producer()
        if conv is None or conv.op_type != "Conv" or x in preserved or len(x.uses()) > 1:
            continue
        parameters = (
            _compute_multiplier(node),
            get_constant(conv, 1),
            get_constant(conv, 2, 0),
            get_constant(node, 2),
            get_constant(node, 3),
        )
        if any(parameter is None for parameter in parameters):
            continue
        multiplier, weights, bias, shift, mean = parameters
        assert multiplier is not None
        # The BatchNormalization node becomes the Conv, which preserves its output tensor.
        node.op_type = "Conv"
        node.attributes.clear()
        node.attributes.update(conv.attributes)
        node.resize_inputs(3)
        node.replace_input_with(0, get_operand(conv))
        node.replace_input_with(1, b.add_constant(weights * multiplier.reshape(-1, *[1] * (weights.ndim - 1))))
        node.replace_input_with(2, b.add_constant((bias - mean) * multiplier + shift))
