"""Select the default layer of a model with several heads or skip connections, which has no single trunk."""

import math
from collections import defaultdict
from collections.abc import Sequence

import onnx_ir as ir

from .default_layer import MAX_STRIDE, MIN_POSITION_COUNT, LayerLike
from .gradients.backprop import find_backward_path
from .graphs import WEIGHTED_OPS, find_trailing_nodes, get_operand

_MIN_FLOW = 0.2  # below that, a layer lies on a side branch
_MIN_CHANNEL_COUNT = 8  # with fewer, it holds class scores or an attention map


def select_layer_by_flow[Candidate: LayerLike](
    graph: ir.Graph, candidates: Sequence[Candidate], size: tuple[int, int]
) -> Candidate | None:
    """Return the deepest layer that feeds every head, on the coarsest feature map that still resolves object parts.

    In a detector that is the neck at stride 16, and in a U-Net the bottleneck. `size` is the input's (height,
    width). Returns None if no layer in `candidates` is spatial.
    """
    flows, head_counts = _compute_flows(graph), _count_downstream_heads(graph)
    layers = [
        layer for layer in candidates if 1 < math.prod(layer.grid) <= math.prod(layer.shape) / layer.channel_count
    ]
    layers = [layer for layer in layers if head_counts[layer.tensor_name]] or layers
    layers = [layer for layer in layers if layer.channel_count >= _MIN_CHANNEL_COUNT] or layers
    layers = [layer for layer in layers if flows[layer.tensor_name] >= _MIN_FLOW] or layers
    if not layers:
        return None
    areas = {math.prod(layer.grid) for layer in layers}
    fine_areas = [area for area in areas if area >= max(MIN_POSITION_COUNT, math.prod(size) / MAX_STRIDE**2)]
    stage = [layer for layer in layers if math.prod(layer.grid) == min(fine_areas, default=max(areas))]
    return max(reversed(stage), key=lambda layer: (head_counts[layer.tensor_name], -layer.name.count(".")))


def _compute_flows(graph: ir.Graph) -> dict[str | None, float]:
    """Return the fraction of a unit flow from the logits to the input that passes through each tensor, by name.

    A node divides its flow among its inputs in proportion to their depth, so that a skip connection gets little.
    """
    steps = find_backward_path(graph, graph.inputs, graph.outputs[0])
    depths: dict[ir.Value, int] = defaultdict(lambda: 1)
    for node, indices in reversed(steps):
        depth = max(depths[get_operand(node, index)] for index in indices) + (node.op_type in WEIGHTED_OPS)
        depths.update(dict.fromkeys(node.outputs, depth))
    flows = defaultdict(float, {graph.outputs[0].name: 1.0})
    for node, indices in steps:
        operands = [get_operand(node, index) for index in indices]
        flow_per_depth = sum(flows[value.name] for value in node.outputs) / sum(depths[x] for x in operands)
        for operand in operands:
            flows[operand.name] += flow_per_depth * depths[operand]
    return flows


def _count_downstream_heads(graph: ir.Graph) -> dict[str | None, int]:
    """Return how many heads, the last weighted operators before any output, depend on each tensor, by name."""
    trailing_nodes = set().union(*map(find_trailing_nodes, graph.outputs))
    producers = {source for node in trailing_nodes for source in node.predecessors()}
    producers |= {value.producer() for value in graph.outputs}
    heads: dict[ir.Value | None, set[ir.Node]] = defaultdict(set)
    for node in reversed(graph):
        reached = set().union(*(heads[value] for value in node.outputs))
        if node in producers and node.op_type in WEIGHTED_OPS and not reached:
            reached = {node}
        for value in node.inputs:
            heads[value] |= reached
    return defaultdict(int, {value.name: len(nodes) for value, nodes in heads.items() if value is not None})
