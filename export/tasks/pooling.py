"""Pool dense logits [N, classes, positions] to the logits [N, classes] of each image."""

import math

import onnx_ir as ir

from ..graphs import get_dims
from ..options import Task
from .builder import ShapedBuilder


def add_image_logits(b: ShapedBuilder, dense_logits: ir.Value, task: Task) -> ir.Value:
    """Return a detector's largest logit over the anchors, or a segmenter's log-mean-exp over the pixels.

    The latter rises with the logit of any pixel, and so with both the mask's area and its confidence.
    """
    if task == "detection":
        return b.ReduceMax(dense_logits, [2], keepdims=0)
    return b.Sub(b.ReduceLogSumExp(dense_logits, [2], keepdims=0), math.log(get_dims(dense_logits)[2]))


def add_weighted_logits(
    b: ShapedBuilder, dense_logits: ir.Value, weights: ir.Value, image_logits: ir.Value
) -> ir.Value:
    """Return the mean of `dense_logits` under `weights` [N, positions], or `image_logits` for a row of zeros."""
    totals = b.ReduceSum(weights, [1])
    is_weighted = b.Greater(totals, 0.0)
    fractions = b.Unsqueeze(b.Div(weights, b.Where(is_weighted, totals, 1.0)), [1])
    return b.Where(is_weighted, b.ReduceSum(b.Mul(dense_logits, fractions), [2], keepdims=0), image_logits)
