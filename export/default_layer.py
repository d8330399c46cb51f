"""Select the default layer, for when the user specifies none."""

import math
from collections.abc import Sequence
from typing import Protocol

import onnx_ir as ir

from .graphs import WEIGHTED_OPS, find_downstream, trace_upstream

MAX_STRIDE = 20  # pixels per position: 14 x 14 of 224 and 17 x 17 of 299 pass, 7 x 7 and 8 x 8 don't
MIN_POSITION_COUNT = 36
MAX_RELATIVE_DEPTH = 0.8  # in the final stage, deeper layers encode classes rather than concepts


class LayerLike(Protocol):
    """The layer attributes that the selection reads."""

    @property
    def name(self) -> str: ...
    @property
    def tensor_name(self) -> str: ...
    @property
    def grid(self) -> tuple[int, int]: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def channel_count(self) -> int: ...


def select_default_layer[Candidate: LayerLike](
    graph: ir.Graph, candidates: Sequence[Candidate], size: tuple[int, int]
) -> Candidate | None:
    """Return the end of the last stage whose feature map still resolves object parts.

    `size` is the input's (height, width). Returns None if no layer in `candidates` is spatial.
    """
    spatial = [layer for layer in candidates if math.prod(layer.grid) > 1]
    if not spatial:
        return None
    depths, trunk, merges = _analyze_topology(graph)
    layers = [layer for layer in spatial if layer.tensor_name in trunk and depths[layer.tensor_name] > 0] or spatial
    areas = {math.prod(layer.grid) for layer in layers}
    fine_areas = [area for area in areas if area >= max(MIN_POSITION_COUNT, math.prod(size) / MAX_STRIDE**2)]
    area = min(fine_areas, default=max(areas))
    stage = [layer for layer in layers if math.prod(layer.grid) == area]
    if area == min(areas):
        stage = [layer for layer in stage if depths[layer.tensor_name] <= MAX_RELATIVE_DEPTH] or stage[:1]
    start, end = depths[stage[0].tensor_name], depths[stage[-1].tensor_name]
    late_layers = [layer for layer in stage if depths[layer.tensor_name] >= (start + end) / 2]
    # Prefer whole blocks to their submodules, then merge points, then the deepest layer.
    return max(reversed(late_layers), key=lambda layer: (-layer.name.count("."), layer.tensor_name in merges))


def _analyze_topology(graph: ir.Graph) -> tuple[dict[str, float], set[str], set[str]]:
    """Return the relative depth of each tensor, the trunk tensors and the merge tensors, by name.

    Relative depth is the fraction of weighted operators executed so far. No path bypasses a trunk tensor. A
    merge tensor joins several paths.
    """
    activations = find_downstream(graph, graph.inputs)
    nodes = [node for node in graph if node.outputs[0] in activations]
    last_use = {value: index for index, node in enumerate(nodes) for value in node.inputs}
    weighted_count = sum(node.op_type in WEIGHTED_OPS for node in nodes) or 1
    depths, trunk, merges = {}, set(), set()
    visited_count, live_until = 0, last_use.get(graph.inputs[0], 0)
    for index, node in enumerate(nodes):
        visited_count += node.op_type in WEIGHTED_OPS
        for value in node.outputs:
            depths[value.name] = visited_count / weighted_count
            if live_until <= index:
                trunk.add(value.name)
            producer = trace_upstream(value, {"Relu", "QuantizeLinear", "DequantizeLinear"}).producer()
            if (
                producer is not None
                and producer.op_type in ("Add", "Concat")
                and activations.issuperset(producer.inputs)
            ):
                merges.add(value.name)
        live_until = max(live_until, *(last_use.get(value, 0) for value in node.outputs))
    return depths, trunk, merges
