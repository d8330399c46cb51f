"""Locate the logits: select the output, strip any softmax or sigmoid, and reshape to [N, classes]."""

import math

import onnx_ir as ir

from ..errors import ModelError
from ..graphs import BATCH_DIM, GraphBuilder, find_trailing_nodes, get_attribute, get_dims, get_operand, trace_upstream
from ..options import Head

_VIEW_OPS = {"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Dropout"}
_PASSTHROUGH_OPS = {*_VIEW_OPS, "QuantizeLinear", "DequantizeLinear"}
_RANKING_OPS = ("ArgMax", "TopK")


def select_output(graph: ir.Graph, requested: str | None) -> None:
    """Reduce the outputs of `graph` to the class scores. `requested` is an output's name or index, or None."""
    outputs = list(graph.outputs)
    ranked_logits = {_find_logits(get_operand(node)) for node in graph if node.op_type in _RANKING_OPS}
    scores = {value: _find_class_scores(value, ranked_logits) for value in outputs}
    if requested is not None:
        matches = [find_requested_output(graph, requested)]
    else:
        matches = [value for value in outputs if value.name == "logits"]
        candidates = {_find_logits(x): x for x in scores.values() if _is_score_candidate(x)}
        matches = matches or [x for x in outputs if scores[x] in candidates.values()] or outputs
        matches = list({_find_logits(scores[x]): x for x in matches}.values())
        if len(matches) > 1:
            raise ModelError(
                f"The model has several outputs: {_list_outputs(graph)}. Specify which holds the class scores, "
                f'for example with `output="{matches[0].name}"`.'
            )
    graph.outputs.clear()
    graph.outputs.append(scores[matches[0]])


def find_requested_output(graph: ir.Graph, requested: str) -> ir.Value:
    """Return the output of `graph` whose name, or else whose index, is `requested`."""
    matches = [value for value in graph.outputs if value.name == requested]
    matches = matches or [value for index, value in enumerate(graph.outputs) if str(index) == requested]
    if not matches:
        raise ModelError(f"The model has no output {requested!r}. Its outputs are: {_list_outputs(graph)}.")
    return matches[0]


def _list_outputs(graph: ir.Graph) -> str:
    return ", ".join(f"{value.name} {value.shape or ''}".strip() for value in graph.outputs)


def _find_logits(value: ir.Value) -> ir.Value:
    return trace_upstream(_find_preactivation(value)[0], _PASSTHROUGH_OPS)


def _find_class_scores(value: ir.Value, ranked_logits: set[ir.Value]) -> ir.Value:
    """Return the scores of all classes if `value` is only the top classes, their confidence or a ZipMap.

    Otherwise return `value`. `ranked_logits` are the logits that feed an ArgMax or TopK.
    """
    node = trace_upstream(value, _PASSTHROUGH_OPS).producer()
    if node is None or not node.inputs:
        return value
    if node.op_type in _RANKING_OPS or node.op_type == "ZipMap":
        return get_operand(node)
    if node.op_type == "ReduceMax" and (value.shape is None or all(dim == 1 for dim in get_dims(value)[1:])):
        is_top_score = (
            _find_logits(get_operand(node)) in ranked_logits or _find_preactivation(get_operand(node))[1] == "Softmax"
        )
    else:
        index_nodes = find_trailing_nodes(get_operand(node, 1)) if node.op_type.startswith("Gather") else ()
        is_top_score = (
            any(n.op_type in _RANKING_OPS for n in index_nodes) and _find_logits(get_operand(node)) in ranked_logits
        )
    return get_operand(node) if is_top_score else value


def _is_score_candidate(value: ir.Value) -> bool:
    if value.dtype is not None and not value.dtype.is_floating_point():
        return False
    return value.shape is None or sum(dim != 1 for dim in get_dims(value)[1:]) <= 1


def strip_output_activation(graph: ir.Graph) -> str | None:
    """Remove a trailing softmax or sigmoid and return its op type, or None. Runs before opset conversion."""
    graph.outputs[0], activation = _find_preactivation(graph.outputs[0])
    return activation


def _find_preactivation(value: ir.Value) -> tuple[ir.Value, str | None]:
    """Return the tensor before any softmax or sigmoid that produces `value`, and the last one's op type."""
    activation = None
    while (node := trace_upstream(value, {*_PASSTHROUGH_OPS, "Log", "Clip"}).producer()) is not None:
        if node.op_type in ("Softmax", "LogSoftmax", "Sigmoid"):
            value, activation = get_operand(node), activation or node.op_type
        elif (logits := _match_decomposed_softmax(node)) is not None:
            value, activation = logits, activation or "Softmax"
        else:
            break
    return value, activation


def _match_decomposed_softmax(node: ir.Node) -> ir.Value | None:
    """Return x if `node` computes exp(x - max(x)) / sum(exp(x - max(x))), with or without the maximum."""
    if node.op_type != "Div":
        return None
    exp, total = get_operand(node).producer(), trace_upstream(get_operand(node, 1), _VIEW_OPS).producer()
    if exp is None or total is None or (exp.op_type, total.op_type) != ("Exp", "ReduceSum"):
        return None
    if get_operand(total) is not get_operand(node):
        return None
    shift = get_operand(exp).producer()
    if shift is not None and shift.op_type == "Sub":
        maximum = trace_upstream(get_operand(shift, 1), _VIEW_OPS).producer()
        if maximum is not None and maximum.op_type == "ReduceMax":
            return get_operand(shift)
    return get_operand(exp)


def flatten_scores(graph: ir.Graph) -> None:
    """Reshape the output of `graph` to [N, classes]. Requires traced shapes."""
    logits = graph.outputs[0]
    shape = get_dims(logits)
    if logits.dtype != ir.DataType.FLOAT:
        raise ModelError(
            f"The model's output {logits.name!r} holds {logits.dtype} values, not class scores. "
            "Export the model without its final ArgMax or quantization."
        )
    if not shape or logits.shape is None or str(logits.shape[0]) != BATCH_DIM or sum(n != 1 for n in shape) > 2:
        raise ModelError(
            f"The model's output has shape {logits.shape}, where a classifier's is [N, classes] for N images."
        )
    if len(shape) != 2:
        class_count = math.prod(shape[1:])
        graph.outputs[0] = _annotate_logits(GraphBuilder(graph).Reshape(logits, [-1, class_count]), class_count)


def resolve_head(graph: ir.Graph, activation: str | None, requested: Head | None) -> Head:
    """Return the head type of the [N, classes] logits, and expand a single logit z to [-z, z].

    `activation` is the op type of the stripped output activation, and `requested` the user's `head` option.
    """
    logits = graph.outputs[0]
    class_count = get_dims(logits)[1]
    if class_count == 1 and requested is None and any(map(_is_vector_maximum, find_trailing_nodes(logits))):
        raise ModelError(
            "The model's only score is the largest of several, which may be its confidence in the predicted "
            "class. Export it with the scores of all classes or, if this is one class's score, pass "
            '`head="binary"`.'
        )
    if requested == "linear":
        raise ModelError('`head="linear"` is for a regressor. Pass `task="regression"`.')
    is_binary = class_count == 1 or is_mirrored(logits)
    if requested == "binary" and not is_binary:
        raise ModelError(f'`head="binary"` is for a single logit, but the model has {class_count}.')
    if requested == "softmax" and is_binary:
        raise ModelError('`head="softmax"` needs at least two logits, but the model has one. Use `head="binary"`.')
    if class_count == 1:
        b = GraphBuilder(graph)
        graph.outputs[0] = _annotate_logits(b.Concat(_annotate_logits(b.Neg(logits), 1), logits, axis=1), 2)
    return "binary" if is_binary else requested or ("multilabel" if activation == "Sigmoid" else "softmax")


def _annotate_logits(value: ir.Value, class_count: int) -> ir.Value:
    value.dtype, value.shape = ir.DataType.FLOAT, ir.Shape([BATCH_DIM, class_count])
    return value


def _is_vector_maximum(node: ir.Node) -> bool:
    """Return whether `node` takes a maximum over a vector, possibly of classes. Over a feature map it pools."""
    return node.op_type in ("ReduceMax", *_RANKING_OPS) and sum(dim > 1 for dim in get_dims(get_operand(node))) == 1


def is_mirrored(logits: ir.Value) -> bool:
    """Return whether `logits` are the [-z, z] of a previously exported binary head."""
    node = logits.producer()
    if node is None or node.op_type != "Concat" or get_dims(logits) != (-1, 2) or get_attribute(node, "axis") != 1:
        return False
    return len(node.inputs) == 2 and trace_upstream(get_operand(node), {"Neg"}) is get_operand(node, 1)
