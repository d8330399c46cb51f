"""Decide whether a file that conceptrt exported can be trusted, since its source is no longer there to compare."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from ..graphs import find_trailing_nodes, get_constant, get_dims, get_operand
from ..metadata import LAST_UNVERIFIED_VERSION, Metadata
from ..passes.normalize import Classifier
from ..passes.opset import restore_legacy_resize
from ..passes.probabilities import convert_probabilities_to_logits
from ..verification import build_scorer, make_test_inputs, measure_relative_error

_ROUNDING_TOLERANCE = 1e-5


def add_export_status(classifier: Classifier, metadata: Metadata, options: Mapping[str, Any]) -> Classifier:
    """Return `classifier` with the `unverified_reason` that its file records, or with a known fault of its writer."""
    reason = classifier.unverified_reason or metadata.unverified_reason
    if metadata.version == LAST_UNVERIFIED_VERSION and (fault := _find_known_fault(classifier, options)):
        reason = f"it was exported by conceptrt {LAST_UNVERIFIED_VERSION} or earlier, which {fault}"
    return replace(classifier, unverified_reason=reason)


def _find_known_fault(classifier: Classifier, options: Mapping[str, Any]) -> str | None:
    model = classifier.model.clone()
    graph, output_name = model.graph, model.graph.outputs[0].name or ""
    if any(map(_selects_top_scores, find_trailing_nodes(graph.outputs[0]))):
        return "took the scores of the top classes for the logits"
    inputs = make_test_inputs(classifier.input_format, options).astype(np.float32)
    scorer = build_scorer(model, output_name)
    if upgraded_nodes := list(filter(_is_upgraded_resize, graph)):
        for node in upgraded_nodes:
            restore_legacy_resize(node)
        if measure_relative_error(scorer(inputs), build_scorer(model, output_name)(inputs)) > _ROUNDING_TOLERANCE:
            return "shifted the sampling positions of a Resize at opset 10 or lower"

    def compute_scores(images: np.ndarray) -> np.ndarray:
        return scorer(images)[:, 1:] if classifier.head == "binary" else scorer(images)  # z is stored as [-z, z]

    if convert_probabilities_to_logits(graph, compute_scores, inputs, compute_scores(inputs)):
        return "took probabilities, such as an ensemble's mean, for the logits"
    return None


def _selects_top_scores(node: ir.Node) -> bool:
    return node.op_type in ("ArgMax", "ReduceMax", "TopK") and len(get_dims(get_operand(node))) == 2


def _is_upgraded_resize(node: ir.Node) -> bool:
    """Return whether ONNX's converter upgraded `node` from opset 10: it adds a `roi` and no coordinate mode."""
    if node.op_type != "Resize" or "coordinate_transformation_mode" in node.attributes:
        return False
    rank = len(get_dims(get_operand(node)))
    return np.array_equal(get_constant(node, 1, ()), [0] * rank + [1] * rank)
