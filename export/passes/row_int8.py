"""Int8 quantization of a transformer's weight matrices, with dynamic per-row quantization of activations.

No calibration is needed, and no row depends on the others in its batch.
"""

import numpy as np
import onnx_ir as ir

from ..graphs import GraphBuilder, get_constant, get_operand, prune_graph

_ZERO_POINT = np.uint8(128)
_MIN_WEIGHT_COUNT = 256 * 256  # for smaller matrices, quantization costs more than it saves


def quantize_matmuls(model: ir.Model, max_weight: int) -> None:
    """Convert large constant-weight MatMuls to MatMulInteger in place, with weights within ±`max_weight`."""
    b = GraphBuilder(model.graph)
    for node in list(model.graph):
        weights = get_constant(node, 1) if node.op_type == "MatMul" else None
        if weights is None or weights.ndim != 2 or weights.size < _MIN_WEIGHT_COUNT:
            continue
        b.anchor, x = node, get_operand(node)
        column_scales = np.maximum(np.abs(weights).max(axis=0), 1e-12) / max_weight
        row_scales = b.Div(b.Max(b.ReduceMax(b.Abs(x), [-1]), 1e-12), 127.0)
        codes = b.QuantizeLinear(b.Div(x, row_scales), np.float32(1), _ZERO_POINT)
        sums = b.MatMulInteger(codes, np.rint(weights / column_scales).astype(np.int8), _ZERO_POINT)
        product = b.Mul(b.Mul(b.Cast(sums, to=ir.DataType.FLOAT), column_scales), row_scales)
        ir.convenience.replace_all_uses_with(node.outputs[0], product, replace_graph_outputs=True)
    prune_graph(model.graph)
