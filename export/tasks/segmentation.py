"""Segmenters: one map of scores for each class, channels first or last, as logits or probabilities."""

import math

import numpy as np

from ..errors import ModelError
from ..graphs import trace_upstream
from .channels import PASSTHROUGH_OPS
from .decoding import DecodedOutputs, RawOutputs
from .log_odds import MOVEMENT_OPS, add_log_odds, add_softmax_log_odds, find_activations, find_trailing_activations
from .postprocessing import Postprocessing

_STRIDES = (1, 2, 4, 8, 14, 16, 32, 0.5)
_TOLERANCE = 0.02  # for probabilities that were quantized to 8 bits


def decode_segmentation(raw: RawOutputs) -> DecodedOutputs | None:
    b, scores, sample = raw.b, raw.tensors[0], raw.selection.samples[0]
    if sample.ndim == 3:
        scores, sample = b.Unsqueeze(scores, [1]), sample[:, None]
    if sample.ndim != 4 or sample.dtype.kind != "f" or (class_axis := _find_class_axis(raw, sample.shape)) is None:
        return None
    if class_axis == 3:
        scores, sample = b.Transpose(scores, perm=[0, 3, 1, 2]), np.moveaxis(sample, 3, 1)
    class_count, grid = sample.shape[1], (sample.shape[2], sample.shape[3])
    activations = find_activations(scores) or find_trailing_activations(scores)
    is_probability = bool(activations) and sample.min() >= 0 and sample.max() <= 1 + _TOLERANCE
    if raw.options.get("task") is None and not _is_evident_segmenter(raw, grid, is_probability):
        return None
    requested_head = raw.options.get("head")
    if requested_head is not None and (requested_head == "binary") != (class_count == 1):
        raise ModelError(f'`head="{requested_head}"` doesn\'t fit a segmenter with {class_count} output channels.')
    if is_probability:
        is_exclusive = activations != {"Sigmoid"} and np.allclose(sample.sum(axis=1), 1, atol=_TOLERANCE)
        logits = add_log_odds(b, scores)
    else:
        is_exclusive = class_count > 1 and requested_head != "multilabel"
        logits = add_softmax_log_odds(b, scores, 1) if is_exclusive else scores
    logits = b.Reshape(logits, [-1, class_count, math.prod(grid)])
    postprocessing = Postprocessing(grid=grid, is_multilabel=class_count > 1 and not is_exclusive)
    if class_count == 1:
        logits, defaults = b.Concat(b.Neg(logits), logits, axis=1), {"labels": ["background", "foreground"]}
        return DecodedOutputs("segmentation", "binary", logits, None, postprocessing, defaults)
    return DecodedOutputs("segmentation", "softmax" if is_exclusive else "multilabel", logits, None, postprocessing)


def _find_class_axis(raw: RawOutputs, shape: tuple[int, ...]) -> int | None:
    """Return 1 or 3, such that the other axes of `shape` are the input's at the finest stride, or None."""
    grids = {1: shape[2:], 3: shape[1:3]}
    for stride in _STRIDES:
        for axis in (3, 1) if raw.input_format.layout == "NHWC" else (1, 3):
            if np.all(np.abs(np.divide(raw.input_format.size, stride) - grids[axis]) < 1) and min(grids[axis]) > 1:
                return axis
    return None


def _is_evident_segmenter(raw: RawOutputs, grid: tuple[int, int], is_probability: bool) -> bool:
    """Return whether the output can't be mistaken for a feature map, a depth map or a detector's grid."""
    if raw.selection.is_declared or (is_probability and 4 * grid[0] >= raw.input_format.size[0]):
        return True
    node = trace_upstream(raw.tensors[0], {*MOVEMENT_OPS, *PASSTHROUGH_OPS, "Resize"}).producer()
    is_rectified = node is not None and node.op_type in ("Relu", "Clip", "Tanh", "Softplus", "Exp")
    return not is_rectified and (grid == raw.input_format.size or raw.selection.names == ["logits"])
