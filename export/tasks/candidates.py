"""Find a detector's boxes and scores for all anchors, upstream of any TopK, threshold or NMS in its graph."""

from collections.abc import Iterable, Iterator

import numpy as np
import onnx_ir as ir

from ..errors import ModelError
from ..graphs import WEIGHTED_OPS, find_downstream, find_trailing_nodes, get_attribute, get_operand, trace_upstream
from .channels import PASSTHROUGH_OPS
from .postprocessing import Postprocessing
from .probe import Samples

SELECTION_OPS = ("TopK", "NonMaxSuppression", "NonZero", "Compress")
_VIEW_OPS = {*PASSTHROUGH_OPS, "Expand", "Flatten", "Gather", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_SCORE_PATH_OPS = {*_VIEW_OPS, "Greater", "GreaterOrEqual", "ReduceMax"}


def find_selection_nodes(graph: ir.Graph) -> list[ir.Node]:
    """Return the nodes that select among the model's final scores, in graph order: no weights follow them."""
    nodes = [node for node in graph if node.op_type in SELECTION_OPS]
    activations = find_downstream(graph, graph.inputs) if nodes else set()

    def is_final(node: ir.Node) -> bool:
        producers = (value.producer() for value in find_downstream(graph, node.outputs))
        return not any(producer and producer.op_type in WEIGHTED_OPS for producer in producers)

    return [node for node in nodes if _get_ranked_operand(node) in activations and is_final(node)]


def _get_ranked_operand(node: ir.Node) -> ir.Value:
    return get_operand(node, int(node.op_type in ("NonMaxSuppression", "Compress")))


def list_unselected_tensors(graph: ir.Graph) -> list[ir.Value]:
    """Return the tensors from the last weighted operators up to the first selection, in graph order."""
    nodes = set().union(*map(find_trailing_nodes, graph.outputs))
    values = {value for node in nodes for value in (*node.inputs, *node.outputs)} | set(graph.outputs)
    values &= find_downstream(graph, graph.inputs)
    values -= find_downstream(graph, [value for node in find_selection_nodes(graph) for value in node.outputs])
    return [value for node in graph for value in node.outputs if value in values]


def find_boxes_and_scores(graph: ir.Graph, samples: Samples, batch_size: int) -> list[ir.Value] | None:
    """Return the dense boxes, followed by the one or two factors of the dense scores, or None.

    `samples` holds the graph's outputs and its `list_unselected_tensors`.
    """
    unselected = [value for value in list_unselected_tensors(graph) if value in samples]
    # Exporters that loop over the batch select one image, and may later add the axis again.
    per_image = [
        x for x in unselected if _is_produced_by(x, "Gather", "Squeeze") and _lacks_batch(samples[x], batch_size)
    ]
    excluded = find_downstream(graph, per_image)
    dense = {x: samples[x] for x in unselected if x not in excluded and samples[x].dtype.kind == "f"}
    dense = {x: sample for x, sample in dense.items() if not _lacks_batch(sample, batch_size)}
    selections = find_selection_nodes(graph)
    starts = [x for x in map(_get_ranked_operand, selections) if x in unselected]
    if not selections:  # with four classes, only the names tell the scores from the boxes
        starts = sorted((x for x in graph.outputs if x in dense), key=lambda x: "box" in (x.name or "").lower())
    elif len({tuple(_find_score_factors(start, dense)) for start in starts}) != 1:
        return None
    for start in starts:
        if factors := _find_score_factors(start, dense):
            pool = dense if selections else [x for x in graph.outputs if x in dense]
            if (boxes := _find_boxes(graph, pool, factors, dense)) is not None:
                return [boxes, *factors]
    return None


def find_unpadded_predictions(graph: ir.Graph, samples: Samples, batch_size: int) -> ir.Value | None:
    """Return the packed boxes and scores that `graph` pads to a fixed batch for NMS, as Ultralytics does, or None."""
    for value in list_unselected_tensors(graph):
        node = value.producer()
        if node is not None and node.op_type == "Concat" and get_attribute(node, "axis") == 0:
            sample = samples.get(get_operand(node))
            if sample is not None and sample.ndim == 3 and len(sample) == batch_size:
                return get_operand(node)
    return None


def _is_produced_by(value: ir.Value, *op_types: str) -> bool:
    return (node := value.producer()) is not None and node.op_type in op_types


def _lacks_batch(sample: np.ndarray, batch_size: int) -> bool:
    return sample.ndim < 2 or len(sample) != batch_size


def _walk_score_path(value: ir.Value) -> Iterator[ir.Value]:
    yield value
    while (node := value.producer()) is not None and node.op_type in _SCORE_PATH_OPS:
        yield (value := get_operand(node))


def _find_score_factors(value: ir.Value, dense: Samples) -> list[ir.Value]:
    """Return the scores of all classes that `value` ranks, and any objectness that multiplies their maximum."""
    path = list(_walk_score_path(value))
    if (product := path[-1].producer()) is not None and product.op_type == "Mul":
        operands = list(filter(None, product.inputs))
        operands.sort(key=lambda x: not any(_is_produced_by(step, "ReduceMax") for step in _walk_score_path(x)))
        if any(_is_produced_by(step, "ReduceMax") for step in _walk_score_path(operands[0])):
            factors = [factor for operand in operands for factor in _find_score_factors(operand, dense)]
            return factors if len(factors) == 2 else []
    start = max((index + 1 for index, x in enumerate(path) if _is_produced_by(x, "ReduceMax")), default=0)
    return [x for rank in (3, 2) for x in path[start:] if x in dense and dense[x].ndim == rank][:1]


def _find_boxes(graph: ir.Graph, pool: Iterable[ir.Value], factors: list[ir.Value], dense: Samples) -> ir.Value | None:
    """Return the last tensor in `pool` that has four coordinates for each anchor of the scores `factors`."""
    shapes = {shape for count in dense[factors[0]].shape[1:] for shape in ((count, 4), (4, count))}
    score_path = set(_walk_score_path(factors[0]))
    # Boxes that depend on the scores are offset by class, for NMS.
    excluded = score_path | find_downstream(graph, factors)
    upstream = {value for node in find_trailing_nodes(factors[0]) for value in node.inputs}
    matches = [x for x in pool if dense[x].shape[1:] in shapes and x not in excluded]

    def is_only_suppressed(value: ir.Value) -> bool:
        return {node.op_type for node in value.consumers()} == {"NonMaxSuppression"}

    return max(reversed(matches), key=lambda x: (x not in upstream, not is_only_suppressed(x)), default=None)


def read_postprocessing(graph: ir.Graph) -> Postprocessing | None:
    """Return the rules by which `graph` selects its detections, or None if it outputs all anchors."""
    selections = find_selection_nodes(graph)
    if not selections:
        return None
    trailing_nodes = set().union(*map(find_trailing_nodes, graph.outputs))
    labels = [node.outputs[0] for node in trailing_nodes if node.op_type == "ArgMax"]
    suppression = next((node for node in selections if node.op_type == "NonMaxSuppression"), None)
    if suppression is None:
        return Postprocessing(is_multilabel=not labels)
    operand = suppression.inputs[3] if len(suppression.inputs) > 3 else None
    threshold = operand and trace_upstream(operand, _VIEW_OPS).const_value
    if threshold is None:
        raise ModelError("The detector's NMS has no constant IoU threshold. Export it with one, or without NMS.")
    return Postprocessing(
        iou_threshold=round(threshold.numpy().item(), 6),
        is_class_agnostic=bool(labels) and get_operand(suppression) not in find_downstream(graph, labels),
        is_multilabel=not labels,
    )
