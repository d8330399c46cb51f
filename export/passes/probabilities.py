"""Handle outputs that are probabilities without a trailing softmax or sigmoid, such as an ensemble's mean."""

import numpy as np
import onnx_ir as ir

from ..graphs import GraphBuilder, find_trailing_nodes
from ..verification import Scorer

_ACTIVATION_OPS = {"Softmax", "LogSoftmax", "Sigmoid", "HardSigmoid", "Tanh", "Softsign", "Exp", "Erf"}
_TOLERANCE = 0.02  # for probabilities that were quantized to 8 bits
_MIN_PROBABILITY = 1e-30  # its reciprocal, the logarithm's derivative, still fits in float32


def convert_probabilities_to_logits(
    graph: ir.Graph, scorer: Scorer, inputs: np.ndarray, samples: np.ndarray | None = None
) -> str | None:
    """If the output holds probabilities, convert it to logits and return "Softmax" or "Sigmoid"; else None.

    `samples` are the results of `scorer` for `inputs`, if known.
    """
    activation, scores = (
        _detect_activation(graph, scorer, inputs, scorer(inputs) if samples is None else samples),
        graph.outputs[0],
    )
    if activation is None:
        return None
    b = GraphBuilder(graph)

    def annotate_value(value: ir.Value) -> ir.Value:
        value.dtype, value.shape = ir.DataType.FLOAT, scores.shape
        return value

    def compute_log(value: ir.Value) -> ir.Value:
        return annotate_value(b.Log(annotate_value(b.Clip(value, _MIN_PROBABILITY))))

    logits = compute_log(scores)
    if activation == "Sigmoid":
        logits = annotate_value(b.Sub(logits, compute_log(annotate_value(b.Sub(1.0, scores)))))
    graph.outputs[0] = logits
    return activation


def _detect_activation(graph: ir.Graph, scorer: Scorer, inputs: np.ndarray, scores: np.ndarray) -> str | None:
    """Detect probabilities from the `scores` for `inputs`, which don't depend on how the graph is written."""
    if scores.min() < 0:
        return None
    # Logits can lie in [0, 1] for a few images, but not for inputs far outside the range of any image.
    extreme_scores = [scorer(inputs * factor) for factor in (30, -30)]
    scores = np.concatenate([scores, *extreme_scores])
    scores = scores[np.isfinite(scores).all(axis=1)]
    if not scores.size or scores.min() < 0:
        return None
    activations = _ACTIVATION_OPS & {node.op_type for node in find_trailing_nodes(graph.outputs[0])}
    totals, is_bounded = scores.sum(axis=1), scores.max() <= 1 + _TOLERANCE
    if scores.shape[1] > 1:
        # Percentages and sums over ensemble members add up to a constant other than 1.
        has_constant_sum = np.allclose(totals, totals[0] if "Softmax" in activations else 1, rtol=_TOLERANCE)
        is_softmax_subset = activations == {"Softmax"} and totals.max() <= 1 + _TOLERANCE
        if (has_constant_sum and activations != {"Sigmoid"}) or is_softmax_subset:
            return "Softmax"
    return "Sigmoid" if activations and is_bounded else None
