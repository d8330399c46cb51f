"""Cascading weight randomization, for the sanity checks of Adebayo et al. (2018)."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ..graphs import get_operand, trace_upstream

_WEIGHTED_OP_TYPES = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def plan_randomization_cascade(graph: ir.Graph, step_count: int) -> list[list[int]]:
    """Return the indices of the nodes with weights, last first, in at most `step_count` equal-sized groups."""
    node_indices = [index for index, node in enumerate(graph) if _get_weights(node) is not None][::-1]
    return [group.tolist() for group in np.array_split(node_indices, step_count) if group.size]


def shuffle_weights(graph: ir.Graph, node_indices: Sequence[int], seed: int) -> tuple[str, ...]:
    """Permute the weights at `node_indices`, preserving their distribution. Return those nodes' output names."""
    nodes = list(graph)
    for index in node_indices:
        value = _get_weights(nodes[index])
        assert value is not None
        assert value.const_value is not None
        weights = value.const_value.numpy()
        shuffled = np.random.default_rng([seed, index]).permutation(weights.ravel())
        value.const_value = ir.Tensor(shuffled.reshape(weights.shape), name=value.name)
    return tuple(nodes[index].outputs[0].name or "" for index in node_indices)


def _get_weights(node: ir.Node) -> ir.Value | None:
    if node.op_type not in _WEIGHTED_OP_TYPES:
        return None
    value = trace_upstream(get_operand(node, 1), {"DequantizeLinear", "Transpose", "Reshape"})
    return None if value.const_value is None else value
