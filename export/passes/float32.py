"""Convert a graph to float32: half-precision gradients underflow, and a uint8 input has no gradient."""

import numpy as np
import onnx_ir as ir

from ..graphs import (
    GraphBuilder,
    get_attribute,
    get_constant,
    get_operand,
    replace_value,
    set_attributes,
    trace_upstream,
)

_OTHER_FLOAT_DTYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE)
_DATA_MOVEMENT_OPS = {"Transpose", "Reshape", "Identity", "Squeeze", "Unsqueeze", "Gather", "Slice"}


def convert_to_float32(graph: ir.Graph) -> None:
    """Make the input, the weights and every float cast float32, and clear the types of other tensors."""
    images = graph.inputs[0]
    images.dtype = ir.DataType.FLOAT
    for subgraph in (graph, *graph.subgraphs()):
        for value in subgraph.initializers.values():
            if value.const_value is not None:
                value.const_value = tensor = _cast_to_float32(value.const_value)
                value.dtype, value.shape = tensor.dtype, ir.Shape(tensor.shape.numpy())
    for node in graph.all_nodes():
        if node.op_type == "Cast" and get_attribute(node, "to") in _OTHER_FLOAT_DTYPES:
            set_attributes(node, to=int(ir.DataType.FLOAT))
        elif node.op_type == "ConstantOfShape" and "value" in node.attributes:
            set_attributes(node, value=_cast_to_float32(get_attribute(node, "value")))
        elif node.op_type == "DequantizeLinear" and trace_upstream(get_operand(node), _DATA_MOVEMENT_OPS) is images:
            b = GraphBuilder(graph, node)
            centered = b.Sub(get_operand(node), np.float32(get_constant(node, 2, 0)))
            replace_value(node.outputs[0], b.Mul(centered, get_operand(node, 1)))
            graph.remove(node, safe=True)
        for value in node.outputs:
            if node.domain == "":
                value.type = value.shape = None
            elif value.dtype in _OTHER_FLOAT_DTYPES:
                value.dtype = ir.DataType.FLOAT


def _cast_to_float32(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if tensor.dtype not in _OTHER_FLOAT_DTYPES:
        return tensor
    return ir.Tensor(tensor.numpy().astype(np.float32), name=tensor.name)
