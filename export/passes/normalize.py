"""Convert any model's graph to the canonical form that the rest of the package requires.

That form has one float32 input with a fixed image size and a dynamic batch axis, a first output of logits
[N, classes], opset 20, all weights as initializers, and a known shape on every tensor. Detectors and segmenters
also output dense logits [N, classes, positions], and detectors then boxes [N, positions, 4].
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from ..errors import ModelError
from ..graphs import get_dims, get_layer_names, prune_graph
from ..options import Head, Task
from ..preprocessing import InputFormat
from ..tasks.builder import ShapedBuilder
from ..tasks.custom import apply_custom_decoder
from ..tasks.decoding import RawOutputs
from ..tasks.hints import LayoutHints
from ..tasks.layouts import decode_task_outputs
from ..tasks.postprocessing import Postprocessing
from ..tasks.regression import MAX_REGRESSION_OUTPUTS, reject_apparent_regressor
from ..tasks.selection import Selection, select_exported_outputs, select_task_outputs
from ..verification import ImportVerifier, make_test_inputs
from .flat_input import unflatten_input
from .float32 import convert_to_float32
from .head import flatten_scores, resolve_head, select_output, strip_output_activation
from .integer_operators import QUANTIZED_ACTIVATION_OPS, convert_to_qdq, remove_dynamic_quantization
from .names import assign_fallback_names, assign_module_names
from .nonstandard import (
    decompose_nonstandard_operators,
    reject_random_operators,
    reject_unknown_operators,
    rewrite_unsupported_operators,
)
from .opset import convert_opset
from .probabilities import convert_probabilities_to_logits
from .shapes import trace_shapes

_PRODUCER_NAME = "conceptrt"


@dataclass(frozen=True)
class Classifier:
    """A model in canonical form. It is never mutated: later passes operate on clones.

    `defaults` are the model options that its layout implies.
    """

    model: ir.Model
    input_format: InputFormat
    head: Head
    task: Task = "classification"
    postprocessing: Postprocessing | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)
    unverified_reason: str | None = field(default=None, kw_only=True)
    may_be_regressor: bool = field(default=False, kw_only=True)
    """Whether nothing but the lack of a sign to the contrary makes it a classifier."""

    @property
    def class_count(self) -> int:
        return get_dims(self.model.graph.outputs[0])[1]


def normalize_classifier(
    model: ir.Model, options: Mapping[str, Any], layers: Mapping[str, str], hints: LayoutHints | None = None
) -> Classifier:
    """Convert `model`, which is consumed, to canonical form, and verify that its outputs are unchanged.

    `layers` maps the layer names stored by a previous export to tensor names. Such a model was verified at
    export, so it is verified again only if another tool has rewritten it since.
    """
    try:
        return _run_passes(model, options, layers, hints or LayoutHints())
    except ModelError:
        raise
    except Exception as error:  # the file is untrusted, and ONNX's libraries raise many types on invalid ones
        raise ModelError(f"The model's graph is not valid ONNX: {type(error).__name__}: {error}") from error


def _run_passes(
    model: ir.Model, options: Mapping[str, Any], layers: Mapping[str, str], hints: LayoutHints
) -> Classifier:
    if model.functions:
        common.InlinePass()(model)
    model.graph.sort()
    _reject_undefined_tensors(model.graph)
    unflatten_input(model.graph)
    rewrite_unsupported_operators(model)
    convert_to_qdq(
        model.graph, op_types=QUANTIZED_ACTIVATION_OPS
    )  # so that their input logits are a tensor of the source model
    if hints.decoder is not None:
        model = apply_custom_decoder(model, hints.decoder)
    source = None if layers and model.producer_name == _PRODUCER_NAME else model.clone()
    common.RemoveInitializersFromInputsPass()(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    graph = model.graph

    def make_test_input() -> np.ndarray:
        return make_test_inputs(InputFormat.from_value(_find_image_input(graph), options), options)[0]

    if layers and options.get("task", "classification") != "classification":
        selection = select_exported_outputs(graph, hints.postprocessing)
    else:
        selection = select_task_outputs(model, options, make_test_input, hints)
    if selection is None:
        select_output(graph, options.get("output"))
        activation = strip_output_activation(graph)
        return _add_class_logits(_convert_graph(model, source, options, layers), activation, options, hints)
    return _add_task_outputs(_convert_graph(model, source, options, layers), selection, options, hints)


class _ConvertedModel(NamedTuple):
    """A model in canonical form but for its outputs. `verifiers` has one for each output, or none."""

    model: ir.Model
    input_format: InputFormat
    verifiers: list[ImportVerifier]

    @property
    def unverified_reason(self) -> str | None:
        return next(filter(None, (verifier.unverified_reason for verifier in self.verifiers)), None)


def _convert_graph(
    model: ir.Model, source: ir.Model | None, options: Mapping[str, Any], layers: Mapping[str, str]
) -> _ConvertedModel:
    """Convert what the selected outputs of `model` depend on. They are tensors of `source`, by name."""
    prune_graph(model.graph)
    images = _find_image_input(model.graph)
    model.graph.inputs.clear()
    model.graph.inputs.append(images)
    input_format = InputFormat.from_value(images, options)
    batch_size = max(get_dims(images)[0], 0) if images.shape is not None else 0
    verifiers = [
        ImportVerifier(source, output.name or "", batch_size, make_test_inputs(input_format, options))
        for output in model.graph.outputs
        if source is not None
    ]
    images.shape = ir.Shape([batch_size or "N", *input_format.shape])
    _standardize_operators(model.graph)
    if not any(get_layer_names(value) for node in model.graph for value in node.outputs):
        assign_module_names(model.graph, layers)
    convert_to_float32(model.graph)
    model = convert_opset(model)
    trace_shapes(model.graph, input_format.shape, batch_size)
    return _ConvertedModel(model, input_format, verifiers)


def _add_class_logits(
    converted: _ConvertedModel, activation: str | None, options: Mapping[str, Any], hints: LayoutHints
) -> Classifier:
    """Finish a classifier, from whose output the operator `activation` was stripped."""
    model, input_format, verifiers = converted
    flatten_scores(model.graph)
    scores = None
    if verifiers and (scorer := verifiers[0].verify_model(model)) is not None:
        scores = scorer(verifiers[0].inputs)
        activation = convert_probabilities_to_logits(model.graph, scorer, verifiers[0].inputs, scores) or activation
    may_be_regressor = False
    if activation is None:
        has_class_labels = hints.has_labels(max(get_dims(model.graph.outputs[0])[1], 2))
        reject_apparent_regressor(model.graph.outputs[0], scores, options, has_class_labels)
        has_few_outputs = get_dims(model.graph.outputs[0])[1] <= MAX_REGRESSION_OUTPUTS
        may_be_regressor = has_few_outputs and not (has_class_labels or {"task", "head"} & options.keys())
    head = resolve_head(model.graph, activation, options.get("head"))
    prune_graph(model.graph)
    assign_fallback_names(model.graph)
    return Classifier(
        _strip_metadata(model),
        input_format,
        head,
        unverified_reason=converted.unverified_reason,
        may_be_regressor=may_be_regressor,
    )


def _add_task_outputs(
    converted: _ConvertedModel, selection: Selection, options: Mapping[str, Any], hints: LayoutHints
) -> Classifier:
    """Finish a detector, segmenter or regressor."""
    model, input_format, verifiers = converted
    graph, tensors = model.graph, list(model.graph.outputs)
    prune_graph(graph)
    assign_fallback_names(graph)
    for verifier, tensor in zip(verifiers, tensors, strict=False):
        graph.outputs[0] = tensor
        verifier.verify_model(model)
    raw = RawOutputs(ShapedBuilder(graph), tensors, selection, input_format, options, hints.has_labels)
    decoded = decode_task_outputs(model, raw)
    return Classifier(
        _strip_metadata(model),
        input_format,
        decoded.head,
        decoded.task,
        decoded.postprocessing,
        decoded.defaults,
        unverified_reason=converted.unverified_reason,
    )


def _reject_undefined_tensors(graph: ir.Graph) -> None:
    for node in graph:
        for value in filter(None, node.inputs):
            if not (value.producer() or value.is_initializer() or value.is_graph_input()):
                raise ModelError(f"The model's graph is not valid ONNX: {value.name} is undefined.")


def _standardize_operators(graph: ir.Graph) -> None:
    """Replace nonstandard and integer operators by standard float operators."""
    decompose_nonstandard_operators(graph)
    remove_dynamic_quantization(graph)
    convert_to_qdq(graph)
    prune_graph(graph)
    reject_unknown_operators(graph)
    reject_random_operators(graph)


def _find_image_input(graph: ir.Graph) -> ir.Value:
    """Return the single input of `graph` that is used."""
    used_inputs = [value for value in graph.inputs if value.uses()]
    if len(used_inputs) != 1:
        names = ", ".join(repr(value.name) for value in used_inputs[:8]) or "none"
        raise ModelError(
            f"An image model has one input, the images, but this model needs {len(used_inputs)}: "
            f"{names}. Export it with its weights and any other inputs fixed."
        )
    return used_inputs[0]


def _strip_metadata(model: ir.Model) -> ir.Model:
    """Return `model` without exporter metadata, whose stack traces contain local paths."""
    graph = model.graph
    values = ir.convenience.create_value_mapping(graph).values()
    tensors = [value.const_value for value in values if value.const_value is not None]
    for element in (graph, *graph.all_nodes(), *values):
        element.metadata_props.clear()
        element.doc_string = None
    for tensor in tensors:
        tensor.metadata_props.clear()
    for index, node in enumerate(graph):
        node.name = f"{node.op_type}_{index}"
    graph.name = "classifier"
    return ir.Model(graph, ir_version=10, producer_name=_PRODUCER_NAME)
