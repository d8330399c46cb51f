"""Detect ensembles: parallel networks in which a layer depends on only one member."""

import onnx_ir as ir

from .graphs import WEIGHTED_OPS, find_downstream, get_dims


def find_member_tensors(graph: ir.Graph) -> set[str]:
    """Return the names of the tensors that belong to a single ensemble member.

    A member has its own first layer and merges with the other members only in the head.
    """
    activations = find_downstream(graph, graph.inputs)
    # For each tensor, the first weighted operators upstream of it.
    stems: dict[ir.Value | None, frozenset[ir.Node]] = {}
    spatial_stems = set()
    for node in graph:
        if node.outputs[0] in activations:
            node_stems = frozenset().union(*(stems.get(value, ()) for value in node.inputs))
            if node.op_type in WEIGHTED_OPS:
                node_stems = node_stems or frozenset([node])
                if sum(side > 1 for side in get_dims(node.outputs[0])) > 1:
                    spatial_stems.add(node_stems)
            stems.update(dict.fromkeys(node.outputs, node_stems))
    all_stems = stems.get(graph.outputs[0], frozenset())
    if all_stems in spatial_stems:
        return set()
    return {
        value.name or ""
        for value, node_stems in stems.items()
        if value is not None and node_stems and node_stems < all_stems
    }
