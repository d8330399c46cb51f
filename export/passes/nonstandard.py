"""Rewrite or reject the operators that exporters emit although they are nonstandard or can't be audited."""

from collections.abc import Callable

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from ..errors import ModelError
from ..graphs import GraphBuilder, get_attribute, get_constant, get_dims, get_operand, replace_value, set_attributes

_RANDOM_OP_PREFIXES = ("Random", "Bernoulli", "Multinomial")


def _decompose_image_scaler(b: GraphBuilder, node: ir.Node) -> ir.Value:
    bias = np.reshape(get_attribute(node, "bias", [0.0]), (-1, 1, 1))
    return b.Add(b.Mul(get_operand(node), get_attribute(node, "scale", 1.0)), bias)


_DECOMPOSITIONS: dict[str, Callable[[GraphBuilder, ir.Node], ir.Value]] = {
    "Affine": lambda b, node: b.Add(
        b.Mul(get_operand(node), get_attribute(node, "alpha", 1.0)), get_attribute(node, "beta", 0.0)
    ),
    "Erfc": lambda b, node: b.Sub(1.0, b.Erf(get_operand(node))),
    "ImageScaler": _decompose_image_scaler,
    "Scale": lambda b, node: b.Mul(get_operand(node), get_attribute(node, "scale", 1.0)),
}


def decompose_nonstandard_operators(graph: ir.Graph, op_type: str | None = None) -> None:
    """Replace all nonstandard operators, or only `op_type`, by standard ones. Outputs keep their names."""
    nodes = [node for node in graph if node.op_type in _DECOMPOSITIONS and op_type in (None, node.op_type)]
    b = GraphBuilder(graph)
    for node in nodes:
        b.anchor, old = node, node.outputs[0]
        new = _DECOMPOSITIONS[node.op_type](b, node)
        replace_value(old, new)
        graph.remove(node, safe=True)
        new.name = old.name


def rewrite_unsupported_operators(model: ir.Model) -> None:
    """Rewrite the operators of a sorted `model` that ONNX Runtime can't run, so that it can verify the import."""
    decompose_nonstandard_operators(model.graph, op_type="Erfc")
    for node in model.graph:
        # MXNet writes spatial=0, which means parameters of shape [C, H, W], beside parameters of shape [C].
        if node.op_type == "BatchNormalization" and _get_vector_length(get_operand(node, 1)):
            set_attributes(node, spatial=None)
    _reshape_channel_slopes(model)


def _get_vector_length(value: ir.Value) -> int:
    """Return the length of `value` if it is a constant of rank 1, and otherwise 0."""
    tensor = ir.convenience.get_const_tensor(value)
    return tensor.size if tensor is not None and len(tensor.shape) == 1 else 0


def _reshape_channel_slopes(model: ir.Model) -> None:
    """Reshape PRelu slopes from [C] to [C, 1, 1] if the exporter meant them per channel, as MXNet does.

    The standard aligns a slope with the last axis. One slope that fits only the channel axis shows the exporter's
    convention, which then also holds where the channel count equals the width.
    """
    lengths = {node: _get_vector_length(get_operand(node, 1)) for node in model.graph if node.op_type == "PRelu"}
    if max(lengths.values(), default=0) <= 1:
        return
    inferred = model.clone()
    common.ShapeInferencePass(check_type=False, strict_mode=False)(inferred)
    values = ir.convenience.create_value_mapping(inferred.graph)
    inputs = {node: values[get_operand(node).name or ""] for node in lengths}
    shapes = {node: get_dims(value) for node, value in inputs.items() if value.shape is not None}
    per_channel = [node for node, shape in shapes.items() if len(shape) == 4 and shape[1] == lengths[node] > 1]
    if any(shapes[node][-1] != lengths[node] for node in per_channel):
        b = GraphBuilder(model.graph)
        for node in per_channel:
            b.anchor = node
            node.replace_input_with(1, b.Reshape(get_operand(node, 1), [-1, 1, 1]))


def reject_random_operators(graph: ir.Graph) -> None:
    """Raise ModelError if a node of the pruned `graph` draws random numbers."""
    op_types = {node.op_type for node in graph if node.op_type.startswith(_RANDOM_OP_PREFIXES)}
    op_types |= {
        "Dropout in training mode"
        for node in graph
        if node.op_type == "Dropout" and get_constant(node, 2, False) and get_constant(node, 1, 0.5)
    }
    if op_types:
        raise ModelError(
            f"The model draws random numbers ({', '.join(sorted(op_types))}), so the same image gets different logits "
            "on each call. Export it in evaluation mode, without its augmentation, noise or dropout."
        )


def reject_unknown_operators(graph: ir.Graph) -> None:
    """Raise ModelError for operators without an ONNX schema, on which ONNX's converter fails an assertion."""
    op_types = {node.op_type for node in graph.all_nodes() if node.domain == ""}
    if unknown := sorted(op_type for op_type in op_types if not onnx.defs.has(op_type)):
        raise ModelError(
            f"The model uses operators that are not part of ONNX {onnx.__version__}: {', '.join(unknown)}. "
            "Export it again with standard operators only."
        )
