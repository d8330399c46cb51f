"""Verify that a detector's decoded anchors include the best detection that its own graph selects."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import expit

_TOLERANCE = 0.02  # of a probability, or of the input's size; quantized models round that much


def has_matching_detection(
    dense_logits: np.ndarray, boxes: np.ndarray, final_outputs: Sequence[np.ndarray], size: tuple[int, int]
) -> bool:
    """Return whether `final_outputs` hold the top score of `dense_logits` [classes, anchors] and its box.

    That fails if the graph decodes or rescores after its selection. It holds if the graph detected nothing.
    """
    outputs = [output.astype(np.float32) for output in final_outputs if output.dtype.kind == "f"]
    if not any((output > 0).any() for output in outputs):
        return True
    scores, sides = expit(dense_logits.max(axis=0)), np.array(size[::-1] * 2)
    if not any(
        np.isclose(output, x, 0, _TOLERANCE).any() for output in outputs for x in (scores.max(), dense_logits.max())
    ):
        return False
    corners = boxes[np.argsort(-scores)[:10]]
    centered = np.hstack([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]])
    expected = np.concatenate([corners, corners.clip(0, sides), centered])[:, None] / sides
    rows = [sliding_window_view(x, 4, -1).reshape(-1, 4) for x in outputs if x.ndim > 1 and x.shape[-1] >= 4]
    return any((np.abs(x / unit - expected).max(axis=2) < _TOLERANCE).any() for x in rows for unit in (1, sides))
