"""Mixed precision for a GPU: convolutions and matrix products in float16, sensitive operators in float32."""

import onnx_ir as ir

from ..graphs import WEIGHTED_OPS, GraphBuilder, get_operand, prune_graph

_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
_ALWAYS_FLOAT16 = {*WEIGHTED_OPS, "ConvTranspose"}
# Operators that run in float16 if an input is float16, with the indices of their data inputs (None for all).
_FOLLOW_INPUTS: dict[str, tuple[int, ...] | None] = {
    **dict.fromkeys(("Add", "Clip", "Concat", "Greater", "Less", "Mul", "PRelu", "Sub")),
    **dict.fromkeys(("Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Sign", "Tanh"), (0,)),
    **dict.fromkeys(("AveragePool", "GlobalAveragePool", "MaxPool"), (0,)),
    **dict.fromkeys(("Expand", "Flatten", "Gather", "Reshape", "Shape", "Slice", "Split", "Transpose"), (0,)),
    **dict.fromkeys(("Squeeze", "Unsqueeze"), (0,)),
    "Where": (1, 2),
}
_NON_FLOAT_OUTPUT = ("Greater", "Less", "Shape")


def convert_to_float16(model: ir.Model) -> None:
    """Convert `model` in place, as autocast does. Its inputs and outputs keep their types.

    Normalization, softmax, reductions and all operators that aren't listed here stay in float32.
    """
    graph = model.graph
    builder, half_values = GraphBuilder(graph), set()
    if any(graph.subgraphs()):  # their references to outer values would need casts too
        return

    def cast_value(value: ir.Value, dtype: ir.DataType) -> ir.Value:
        if (value in half_values) == (dtype == _HALF):
            return value
        # The runtime folds the cast of a weight into a constant.
        return builder.Cast(value, to=dtype)

    for node in list(graph):
        builder.anchor = node
        data_indices = _FOLLOW_INPUTS.get(node.op_type) or range(len(node.inputs))
        follows_input = node.op_type in _FOLLOW_INPUTS and not half_values.isdisjoint(node.inputs)
        is_half = (node.op_type in _ALWAYS_FLOAT16 or follows_input) and _can_convert(node)
        for index, value in enumerate(node.inputs):
            if value is not None and node.op_type != "Cast":
                dtype = _HALF if is_half and index in data_indices else _FLOAT
                node.replace_input_with(index, cast_value(value, dtype))
        if is_half and node.op_type not in _NON_FLOAT_OUTPUT:
            for value in node.outputs[: 1 if node.op_type == "MaxPool" else None]:
                half_values.add(value)
                value.type = value.shape = None
    prune_graph(graph)


def _can_convert(node: ir.Node) -> bool:
    """Return False for a custom operator, an integer matrix product and the producer of a graph output."""
    is_integer_product = node.op_type in _ALWAYS_FLOAT16 and (get_operand(node).dtype or _FLOAT).is_integer()
    return node.domain == "" and not is_integer_product and not any(value.is_graph_output() for value in node.outputs)
