"""Reduce a saliency vector to a scalar at each position (HINT supplement, Table S.1)."""

import numpy as np
from numpy.typing import NDArray

from .compilation import kernel

AGGREGATIONS = ("norm", "filter-norm", "max", "abs-max", "abs-sum")
_NORM, _FILTER_NORM, _MAX, _ABS_MAX, _ABS_SUM = range(len(AGGREGATIONS))


def aggregate_saliency(saliency: NDArray[np.floating], method: str = "norm") -> NDArray[np.float64]:
    """Reduce one image's `[channels, ...]` saliency over its channels with `method`, one of `AGGREGATIONS`.

    >>> aggregate_saliency(np.array([[3.0], [-4.0]]), "norm")
    array([5.])
    """
    columns = np.ascontiguousarray(saliency, np.float32).reshape(len(saliency), -1)
    # float64, because the squared gradients of a deep network can be outside the range of float32.
    method_index, out = (AGGREGATIONS.index(method), np.full(saliency.shape[1:], -np.inf if method == "max" else 0.0))
    _reduce_channels(columns, method_index, out.reshape(-1))
    return np.sqrt(out) if method_index in (_NORM, _FILTER_NORM) else out


@kernel
def _reduce_channels(saliency: NDArray[np.float32], method_index: int, out: NDArray[np.float64]) -> None:
    channel_count, position_count = saliency.shape
    for channel in range(channel_count):
        values = saliency[channel]
        if method_index == _NORM:
            for i in range(position_count):
                out[i] += np.float64(values[i]) ** 2
        elif method_index == _FILTER_NORM:
            for i in range(position_count):
                out[i] += max(np.float64(values[i]), 0.0) ** 2
        elif method_index == _MAX:
            for i in range(position_count):
                out[i] = max(out[i], values[i])
        elif method_index == _ABS_MAX:
            for i in range(position_count):
                out[i] = max(out[i], abs(values[i]))
        else:
            for i in range(position_count):
                out[i] += abs(values[i])
