"""Assign layer names to tensors, from the modules that produce them or else from their operators."""

import ast
from collections import Counter
from collections.abc import Mapping

import onnx_ir as ir

from ..graphs import find_downstream, get_layer_names

# Data movement and type conversion, which don't count as layers.
_UNNAMED_OPS = {
    *("Cast", "Expand", "Flatten", "Gather", "Pad", "Reshape", "Slice", "Split", "Squeeze", "Transpose"),
    *("Unsqueeze", "QuantizeLinear", "DequantizeLinear"),
}


def assign_module_names(graph: ir.Graph, stored_names: Mapping[str, str]) -> None:
    """Name each module's output: the last tensor produced in its scope. Requires a sorted, pruned `graph`.

    `stored_names` maps the layer names of a previous export to tensor names, and takes precedence.
    """
    values = ir.convenience.create_value_mapping(graph)
    outputs = {name: values[tensor] for name, tensor in stored_names.items() if tensor in values}
    if not outputs:
        activations = find_downstream(graph, graph.inputs)
        for node in graph:
            if node.outputs[0] in activations and node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
                outputs.update(dict.fromkeys(_parse_scopes(node), node.outputs[0]))
    for name, value in outputs.items():
        _add_layer_name(value, name)


def assign_fallback_names(graph: ir.Graph) -> None:
    """If `graph` has no layer names, number its operators by type: conv_1, relu_1, conv_2 and so on."""
    if any(get_layer_names(value) for node in graph for value in node.outputs):
        return
    activations = find_downstream(graph, graph.inputs)
    counts: Counter[str] = Counter()
    for node in graph:
        if node.outputs[0] in activations and node.op_type not in _UNNAMED_OPS:
            prefix = node.op_type.lower().replace("normalization", "norm")
            counts[prefix] += 1
            _add_layer_name(node.outputs[0], f"{prefix}_{counts[prefix]}")


def _add_layer_name(value: ir.Value, name: str) -> None:
    # In a quantized graph the next layer reads the dequantized tensor, which is clipped as by a ReLU.
    for op_type in ("QuantizeLinear", "DequantizeLinear"):
        consumers = [consumer for consumer in value.consumers() if consumer.op_type != "Shape"]
        if consumers and all(consumer.op_type == op_type for consumer in consumers):
            value = consumers[0].outputs[0]
    value.meta["layers"] = (*get_layer_names(value), name)


def _parse_scopes(node: ir.Node) -> list[str]:
    """Return the modules that contain `node`, outermost first, as recorded by either torch exporter."""
    if serialized := node.metadata_props.get("pkg.torch.onnx.name_scopes"):
        scopes = ast.literal_eval(serialized)[:-1]  # the last entry is the operator's name
        return [str(scope) for scope in scopes if scope and not scope.startswith("_empty_nn_module_stack")]
    if not (node.name or "").startswith("/"):
        return []
    # The TorchScript exporter writes layer1.0.conv1 as /layer1/layer1.0/conv1/Conv.
    scopes, previous = [], ""
    for component in (node.name or "").split("/")[1:-1]:
        relative_name = component.removeprefix(previous + ".")
        scopes.append(f"{scopes[-1]}.{relative_name}" if scopes else relative_name)
        previous = component
    return scopes
