"""Convert a model to opset 20."""

import onnx
import onnx_ir as ir

from ..errors import ModelError
from ..graphs import OPSET, QDQ_OPS, get_attribute, get_constant, get_layer_names, get_operand, set_attributes

# Attributes added after opset 20, which can be removed when they have these values.
_NEWER_ATTRIBUTE_DEFAULTS = {"block_size": 0, "output_dtype": 0, "precision": 0, "round_mode": "up"}


def convert_opset(model: ir.Model) -> ir.Model:
    """Return `model` converted to opset 20.

    Later opsets mostly add types, so their nodes stay as they are. Operators that they introduce keep
    their `version`, by which the shape pass finds their function bodies and inlines them.
    """
    version = model.opset_imports.get("", model.opset_imports.get("ai.onnx", OPSET))
    if version < OPSET:
        model = _upgrade_opset(model, version)
    for node in model.graph.all_nodes():
        if node.domain == "com.microsoft" and node.op_type == "Gelu":
            node.domain = ""
        elif version > OPSET and _is_4_or_16_bit_qdq(node):
            node.domain, model.opset_imports["com.microsoft"] = "com.microsoft", 1
            for name in _NEWER_ATTRIBUTE_DEFAULTS.keys() | {"saturate"}:
                set_attributes(node, **{name: None})
        node.version = max(version, OPSET) if node.domain == "" else None
        for name, default in _NEWER_ATTRIBUTE_DEFAULTS.items():
            if node.domain == "" and get_attribute(node, name) == default:
                set_attributes(node, **{name: None})
    domains = {node.domain for node in model.graph.all_nodes()}
    imports = {domain: domain_version for domain, domain_version in model.opset_imports.items() if domain in domains}
    model.opset_imports.clear()
    model.opset_imports.update(imports | {"": OPSET})
    return model


def _is_4_or_16_bit_qdq(node: ir.Node) -> bool:
    """Return whether `node` is a 4- or 16-bit Q or DQ, which at opset 20 needs the com.microsoft domain."""
    if node.op_type not in QDQ_OPS:
        return False
    zero_point = node.inputs[2] if len(node.inputs) > 2 else None
    dtype = (get_operand(node) if zero_point is None else zero_point).dtype
    if get_attribute(node, "block_size", 0):
        raise ModelError("The model's weights are quantized in blocks, which isn't supported. Audit the float model.")
    return dtype is not None and dtype.is_integer() and dtype.bitwidth in (4, 16)


def restore_legacy_resize(node: ir.Node) -> None:
    """Restore the asymmetric coordinates of Resize before opset 11, which ONNX's converter doesn't preserve."""
    set_attributes(node, coordinate_transformation_mode="asymmetric")
    if get_attribute(node, "mode", "nearest") == "nearest":
        scales = get_constant(node, 2)
        set_attributes(node, nearest_mode="ceil" if scales is not None and (scales < 1).any() else "floor")
    else:
        set_attributes(node, mode="linear")  # older files also use "bilinear"


def _upgrade_opset(model: ir.Model, version: int) -> ir.Model:
    """Run ONNX's converter on the graph without its weights, which may exceed the protobuf size limit."""
    graph = model.graph
    names = {value.name: get_layer_names(value) for node in graph for value in node.outputs}
    weights = {}
    for name, value in list(graph.initializers.items()):
        if value.const_value is not None and value.const_value.size > 64:
            weights[name], value.const_value = value.const_value, None
            del graph.initializers[name]
            graph.inputs.append(value)
    model.ir_version = max(model.ir_version, 4)
    try:
        proto = onnx.version_converter.convert_version(ir.serde.serialize_model(model), OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise ModelError(f"The model can't be converted from opset {version} to {OPSET}: {error}") from error
    model = ir.serde.deserialize_model(proto)
    graph = model.graph
    for value in list(graph.inputs):
        if value.name in weights:
            graph.inputs.remove(value)
            value.const_value = weights[value.name]
            graph.register_initializer(value)
    for node in graph:
        if node.op_type == "Resize" and version <= 10:
            restore_legacy_resize(node)
        for value in node.outputs:
            value.meta["layers"] = names.get(value.name, ())
    return model
