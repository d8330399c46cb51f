"""Separate boxes and scores for all anchors: DETR's outputs, and what precedes a TopK or NMS in any graph."""

import numpy as np
import onnx_ir as ir

from ..graphs import get_dims
from .channels import slice_channels
from .decoding import DecodedOutputs, RawOutputs
from .detection import build_detection_outputs, convert_to_pixel_corners, move_axis
from .log_odds import find_activations, find_trailing_activations
from .postprocessing import Postprocessing


def decode_boxes_and_scores(raw: RawOutputs) -> DecodedOutputs | None:
    b, selection, boxes = raw.b, raw.selection, raw.tensors[0]
    box_axis = 2 if get_dims(boxes)[2] == 4 else 1
    anchor_count, is_set_prediction = get_dims(boxes)[3 - box_axis], bool(find_activations(boxes))
    corners = move_axis(b, boxes, box_axis, 2)
    if not selection.is_declared:
        box_sample = np.moveaxis(selection.samples[0], box_axis, 2)[0]
        corners = convert_to_pixel_corners(raw, corners, box_sample, is_centered=is_set_prediction)
    if corners is None:
        return None
    scores, *objectness = (
        _add_probabilities(raw, tensor, sample, anchor_count)
        for tensor, sample in zip(raw.tensors[1:], selection.samples[1:], strict=True)
    )
    scores = b.Mul(objectness[0], scores) if objectness else scores
    # DETR's boxes come straight from a sigmoid, and its one-to-one matching needs no NMS.
    postprocessing = selection.postprocessing or Postprocessing(iou_threshold=None if is_set_prediction else 0.5)
    return build_detection_outputs(raw, corners, scores, postprocessing, {})


def _add_probabilities(raw: RawOutputs, scores: ir.Value, sample: np.ndarray, anchor_count: int) -> ir.Value:
    """Return `scores`, which may be logits, as probabilities [N, classes, anchors] without a background class."""
    b = raw.b
    if sample.ndim == 2:
        scores, sample = b.Unsqueeze(scores, [2]), sample[..., None]
    class_axis = 2 if sample.shape[1] == anchor_count else 1
    scores = slice_channels(b, scores, class_axis, 0, sample.shape[class_axis])  # unpacks it from the boxes
    scores, sample = move_axis(b, scores, class_axis, 1), np.moveaxis(sample, class_axis, 1)[0]
    class_count = len(sample)
    if raw.selection.is_declared:
        return scores
    if (activations := find_trailing_activations(scores)) and sample.min() >= 0 and sample.max() <= 1:
        is_softmax = activations != {"Sigmoid"} and np.allclose(sample.sum(axis=0), 1, atol=0.01)
    else:
        # The test image shows no object, so a softmax's background class wins where every sigmoid is off.
        is_background = np.isin(sample.argmax(axis=0), (0, class_count - 1)) & (sample.max(axis=0) > 0)
        is_softmax = class_count > 1 and (raw.has_labels(class_count - 1) or is_background.mean() > 0.5)
        scores = b.Softmax(scores, axis=1) if is_softmax else b.Sigmoid(scores)
    if not is_softmax:
        return scores
    first_class = int(sample[0].mean() > sample[-1].mean())
    return b.Slice(scores, [first_class], [first_class + class_count - 1], [1])
