"""Decode the selected outputs with the decoder of their layout, and give the graph its canonical outputs."""

import onnx_ir as ir

from ..errors import ModelError
from ..graphs import get_dims, prune_graph
from ..options import Task
from ..verification import make_test_inputs
from .boxes_and_scores import decode_boxes_and_scores
from .decoding import DecodedOutputs, Decoder, RawOutputs
from .fastestdet import decode_fastestdet
from .pooling import add_image_logits
from .probe import sample_tensors
from .regression import decode_regression
from .segmentation import decode_segmentation
from .selection import DECODER_HINT, OutputKind
from .verification import has_matching_detection
from .yolo import decode_yolo
from .yolox import decode_yolox

# For each kind of selection, the decoders in the order in which they are tried.
_DECODERS: dict[OutputKind, list[tuple[Task, Decoder]]] = {
    "boxes_and_scores": [("detection", decode_boxes_and_scores)],
    "single": [
        ("detection", decode_yolox),
        ("detection", decode_fastestdet),
        ("detection", decode_yolo),
        ("segmentation", decode_segmentation),
    ],
    "regression": [("regression", decode_regression)],
}


def decode_task_outputs(model: ir.Model, raw: RawOutputs) -> DecodedOutputs:
    """Replace the outputs of `model` by `logits`, followed by any `dense_logits` and `boxes`."""
    b, graph, decoded = raw.b, model.graph, _find_layout(raw)
    outputs = {"logits": decoded.logits}
    if decoded.task != "regression":
        outputs = {"logits": add_image_logits(b, decoded.logits, decoded.task), "dense_logits": decoded.logits}
        outputs |= {} if decoded.boxes is None else {"boxes": decoded.boxes}
    graph.outputs.clear()
    for name, value in outputs.items():
        graph.outputs.append(value)
        b.claim_name(value, name)
    prune_graph(graph)
    if decoded.boxes is not None and raw.selection.final_samples and raw.selection.postprocessing is not None:
        test_input = make_test_inputs(raw.input_format, raw.options)[0].astype("float32")
        dense_logits, boxes = (x[0] for x in sample_tensors(model, graph.outputs[1:], test_input).values())
        if not has_matching_detection(dense_logits, boxes, raw.selection.final_samples, raw.input_format.size):
            raise ModelError(
                "The detector changes its boxes or scores after its TopK or NMS, so those of all anchors are not "
                f"in its graph. {DECODER_HINT}"
            )
    return decoded


def _find_layout(raw: RawOutputs) -> DecodedOutputs:
    selection, task = raw.selection, raw.options.get("task")
    if selection.kind == "exported":
        boxes = raw.tensors[1] if len(raw.tensors) > 1 else None
        head = raw.options.get("head", "linear")
        return DecodedOutputs(raw.options["task"], head, raw.tensors[0], boxes, selection.postprocessing)
    shapes = [get_dims(tensor) for tensor in raw.tensors]
    listing = ", ".join(f"{name!r} {tensor.shape}" for name, tensor in zip(selection.names, raw.tensors, strict=True))
    if selection.kind == "boxes_and_scores" and selection.is_declared:
        boxes, scores = shapes
        if len(boxes) != 3 or len(scores) != 3 or boxes[1:] != (scores[1], 4):
            raise ModelError(
                f"`decoder` returned {listing}, but must return [N, anchors, 4] and [N, anchors, classes]."
            )
    if all(shape[:1] == (-1,) for shape in shapes):
        for decoder_task, decode in _DECODERS[selection.kind]:
            if task in (None, decoder_task) and (decoded := decode(raw)) is not None:
                return decoded
    advice = {
        None: "where a classifier's is [N, classes] for N images. For a segmenter or a regressor, pass "
        f'`task="segmentation"` or `task="regression"`. For a detector, no known layout fits. {DECODER_HINT}',
        "detection": f"which is no known layout of a detector. {DECODER_HINT}",
        "segmentation": "where a segmenter's is float [N, classes, height, width] or [N, height, width, classes], "
        "and covers the whole input.",
        "regression": "where a regressor's is [N, outputs] for N images.",
    }
    raise ModelError(f"The model's output is {listing}, {advice[task]}")
