"""Shape inference, constant evaluation and function bodies for single nodes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ..graphs import OPSET, QDQ_OPS

Shape = tuple[int, ...]

# Operators whose semantics changed after opset 20, or that ONNX Runtime has no CUDA kernel for.
_DECOMPOSED_OPS = {"CenterCropPad", "GroupNormalization", "MeanVarianceNormalization", "Mish"}


def _make_node_proto(node: ir.Node, inputs: Sequence[Any]) -> onnx.NodeProto:
    names = ["" if value is None else f"x{index}" for index, value in enumerate(inputs)]
    proto = onnx.helper.make_node(node.op_type, names, [f"y{index}" for index in range(len(node.outputs))])
    proto.attribute.extend(ir.serde.serialize_attribute(attr) for attr in node.attributes.values())
    return proto


def _make_input_types(node: ir.Node, shapes: Sequence[Shape | None]) -> list[onnx.TypeProto]:
    return [
        onnx.TypeProto() if value is None else onnx.helper.make_tensor_type_proto(int(value.dtype or 0), shape)
        for value, shape in zip(node.inputs, shapes, strict=True)
    ]


def infer_outputs(
    node: ir.Node, shapes: Sequence[Shape | None], arrays: Sequence[np.ndarray | None]
) -> list[tuple[ir.DataType, Shape]] | None:
    """Return each output's dtype and shape from the input `shapes` and known `arrays`; None if undetermined."""
    if node.domain == "com.microsoft" and node.op_type in QDQ_OPS:
        zero_point = node.inputs[2] if len(node.inputs) > 2 else None
        dtype = (None if zero_point is None else zero_point.dtype) or ir.DataType.UINT8
        return [(dtype if node.op_type == "QuantizeLinear" else ir.DataType.FLOAT, shapes[0] or ())]
    if node.domain != "" or not onnx.defs.has(node.op_type, OPSET):
        return None
    proto = _make_node_proto(node, node.inputs)
    types = {f"x{i}": x for i, x in enumerate(_make_input_types(node, shapes))} | {"": onnx.TypeProto()}
    data = {f"x{i}": onnx.numpy_helper.from_array(x) for i, x in enumerate(arrays) if x is not None}
    if node.op_type == "Resize":  # older releases of onnx treat `scales` as present unless it is empty
        data[""] = onnx.numpy_helper.from_array(np.empty(0, np.float32))
    inferred = onnx.shape_inference.infer_node_outputs(
        onnx.defs.get_schema(node.op_type, OPSET), proto, types, data, opset_imports=_make_opset_imports()
    )
    tensors = [inferred.get(name, onnx.TypeProto()).tensor_type for name in proto.output]
    if not all(x.HasField("shape") and all(d.HasField("dim_value") for d in x.shape.dim) for x in tensors):
        return None
    return [(ir.DataType(x.elem_type), tuple(d.dim_value for d in x.shape.dim)) for x in tensors]


def _make_opset_imports() -> list[onnx.OperatorSetIdProto]:
    return [onnx.helper.make_opsetid("", OPSET)]


def evaluate_node(node: ir.Node, arrays: Sequence[np.ndarray | None]) -> list[np.ndarray]:
    """Return the outputs of `node` for the input `arrays`, using ONNX's NumPy reference implementation."""
    from onnx.reference import ReferenceEvaluator  # slow to import, and most exported files never need it

    feeds = {f"x{index}": array for index, array in enumerate(arrays) if array is not None}
    with np.errstate(all="ignore"):
        outputs = ReferenceEvaluator(_make_node_proto(node, arrays), opsets={"": OPSET}).run(None, feeds)
    return [np.asarray(output) for output in outputs]


def needs_decomposition(node: ir.Node) -> bool:
    """Return whether `node` is a standard operator that must be replaced by its function body."""
    if node.domain != "" or not onnx.defs.has(node.op_type, node.version or OPSET):
        return False
    return node.op_type in _DECOMPOSED_OPS or not onnx.defs.has(node.op_type, OPSET)


def get_function_body(node: ir.Node, shapes: Sequence[Shape | None]) -> tuple[ir.Function, dict[str, Any]] | None:
    """Return the ONNX function that defines the operator of `node` and its attribute values, or None."""
    schema: Any = onnx.defs.get_schema(node.op_type, node.version or OPSET)
    if schema.has_context_dependent_function:
        types = [input_type.SerializeToString() for input_type in _make_input_types(node, shapes)]
        body = schema.get_context_dependent_function(_make_node_proto(node, node.inputs).SerializeToString(), types)
        function = onnx.FunctionProto.FromString(body)
    elif schema.has_function:
        function = schema.function_body
    else:
        return None
    del function.output[len(node.outputs) :]  # the body doesn't compute unrequested optional outputs
    defaults = {
        name: onnx.helper.get_attribute_value(attr.default_value)
        for name, attr in schema.attributes.items()
        if attr.default_value.type
    }
    overrides = {name: attr.value for name, attr in node.attributes.items()}
    return ir.serde.deserialize_function(function), defaults | overrides
