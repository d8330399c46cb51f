"""Select the tensors that a detector, segmenter or regressor is decoded from, before any shape is traced."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from ..errors import ModelError
from ..graphs import get_dims, get_operand, trace_upstream
from ..passes.head import find_requested_output
from .candidates import (
    find_boxes_and_scores,
    find_selection_nodes,
    find_unpadded_predictions,
    list_unselected_tensors,
    read_postprocessing,
)
from .channels import PASSTHROUGH_OPS
from .hints import LayoutHints
from .postprocessing import Postprocessing
from .probe import Samples, sample_tensors

type OutputKind = Literal["exported", "boxes_and_scores", "single", "regression"]

DECODER_HINT = (
    "Another layout takes a few lines of Python: pass `export` a function as `decoder`, which returns the boxes "
    "and scores of all anchors. See docs/tasks.md."
)
_MASK_PATH_OPS = {*PASSTHROUGH_OPS, "Reshape", "Resize", "Squeeze", "Transpose", "Unsqueeze"}


@dataclass(frozen=True)
class Selection:
    """Describes the graph's new outputs, in order: their `names`, and their `samples` for one test image.

    `postprocessing` is what the source graph applied to them, and `final_samples` its own outputs after that.
    `is_declared` is whether the source shows that they are a detector's pixel corners or a mask's scores.
    """

    kind: OutputKind
    names: list[str]
    samples: list[np.ndarray]
    postprocessing: Postprocessing | None = None
    final_samples: tuple[np.ndarray, ...] = ()
    is_declared: bool = False


def select_task_outputs(
    model: ir.Model, options: Mapping[str, Any], make_test_input: Callable[[], np.ndarray], hints: LayoutHints
) -> Selection | None:
    """Replace the outputs of `model` by the tensors to decode, or return None for what may be a classifier."""
    graph, task = model.graph, options.get("task")
    if task == "classification" or (task is None and _declares_class_scores(graph)):
        return None
    outputs, may_detect = list(graph.outputs), task in (None, "detection")
    try:
        image = make_test_input()
        samples = sample_tensors(model, [*outputs, *(list_unselected_tensors(graph) if may_detect else ())], image)
    except ModelError:
        if task is None and not _declares_boxes(graph):  # a classifier's other outputs needn't run
            return None
        raise
    outputs = [value for value in outputs if value in samples]

    def select_tensors(kind: OutputKind, tensors: list[ir.Value], **fields: Any) -> Selection:
        missing = [tensor for tensor in tensors if tensor not in samples]
        samples.update(sample_tensors(model, missing, image) if missing else {})
        graph.outputs.clear()
        graph.outputs.extend(tensors)
        return Selection(kind, [x.name or "" for x in tensors], [samples[x][:1] for x in tensors], **fields)

    if hints.decoder is not None:
        return select_tensors("boxes_and_scores", outputs, postprocessing=hints.postprocessing, is_declared=True)
    final_samples, batch_size = tuple(samples[value] for value in outputs), _get_batch_size(graph)
    if may_detect and (tensors := find_boxes_and_scores(graph, samples, batch_size)) is not None:
        postprocessing = read_postprocessing(graph)
        return select_tensors("boxes_and_scores", tensors, postprocessing=postprocessing, final_samples=final_samples)
    if may_detect and _selects_detections(graph, samples):
        if (packed := find_unpadded_predictions(graph, samples, batch_size)) is not None:
            postprocessing = read_postprocessing(graph)
            return select_tensors("single", [packed], postprocessing=postprocessing, final_samples=final_samples)
        raise ModelError(
            f"The model looks like a detector, with the outputs {describe_outputs(outputs, samples)}, but it has no "
            f"boxes and scores for all anchors before its TopK or NMS. {DECODER_HINT} For a classifier, pass "
            '`task="classification"`.'
        )
    if "output" in options:
        outputs = [find_requested_output(graph, options["output"])]
    if task == "regression":
        return select_tensors("regression", [value for value in outputs if _is_vector(samples[value].shape)] or outputs)
    dense_outputs = [value for value in outputs if not _is_vector(samples[value].shape)]
    if task is None and (len(dense_outputs) < len(outputs) or not outputs):
        return None
    output = _select_dense_output(dense_outputs or outputs, samples)
    scores = _find_mask_scores(output)
    return select_tensors("single", [scores], is_declared=scores is not output)


def select_exported_outputs(graph: ir.Graph, postprocessing: Postprocessing | None) -> Selection:
    """Keep the canonical outputs of a file that `export` wrote. `postprocessing` is None for a regressor."""
    names = ["logits"] if postprocessing is None else ["dense_logits", "boxes"][: 1 if postprocessing.grid else 2]
    tensors = [find_requested_output(graph, name) for name in names]
    graph.outputs.clear()
    graph.outputs.extend(tensors)
    return Selection("exported", names, [], postprocessing)


def describe_outputs(outputs: list[ir.Value], samples: Samples) -> str:
    return ", ".join(f"{value.name} {list(samples[value].shape)}" for value in outputs)


def _is_vector(shape: tuple[int, ...]) -> bool:
    return sum(dim != 1 for dim in shape[1:]) <= 1


def _get_batch_size(graph: ir.Graph) -> int:
    images = next(value for value in graph.inputs if value.uses())
    return 1 if images.shape is None else max(get_dims(images)[0], 1)


def _declares_class_scores(graph: ir.Graph) -> bool:
    """Return whether the declared shapes show a vector and no boxes, so that the model needn't be run."""
    shapes = [get_dims(value) for value in graph.outputs if value.shape is not None]
    if len(shapes) < len(graph.outputs) or not any(map(_is_vector, shapes)):
        return False
    return not _declares_boxes(graph) and not find_selection_nodes(graph)


def _declares_boxes(graph: ir.Graph) -> bool:
    shapes = [get_dims(value) for value in graph.outputs if value.shape is not None]
    has_boxes = any(len(shape) == 3 and not _is_vector(shape) and {4, -1} & set(shape[1:]) for shape in shapes)
    return has_boxes or any(node.op_type == "NonMaxSuppression" for node in graph)


def _selects_detections(graph: ir.Graph, samples: Samples) -> bool:
    """Return whether `graph` has NMS, or selects rows of at least four coordinates."""
    selections, batch_size = find_selection_nodes(graph), _get_batch_size(graph)
    shapes = [samples[value].shape for value in graph.outputs if value in samples]
    has_rows = any(
        (len(shape) == 3 or (len(shape) == 2 and shape[0] != batch_size)) and shape[-1] >= 4 for shape in shapes
    )
    return any(has_rows or node.op_type == "NonMaxSuppression" for node in selections)


def _select_dense_output(outputs: list[ir.Value], samples: Samples) -> ir.Value:
    """Return the only matrix, as beside YOLO's raw heads, or the first of equal maps, as with auxiliary heads."""
    matrices = [value for value in outputs if samples[value].ndim == 3]
    if len(matrices) == 1:
        return matrices[0]
    if len({samples[value].shape for value in outputs}) == 1:
        return outputs[0]
    raise ModelError(
        f"The model has several outputs: {describe_outputs(outputs, samples)}. For a segmenter, specify which holds "
        f'the masks, for example with `output="{outputs[0].name}"`. '
        f"For a detector, no known layout fits. {DECODER_HINT}"
    )


def _find_mask_scores(output: ir.Value) -> ir.Value:
    """Return the scores behind `output` if it is a mask of class indices, else `output`."""
    node = trace_upstream(output, _MASK_PATH_OPS).producer()
    return get_operand(node) if node is not None and node.op_type == "ArgMax" else output
