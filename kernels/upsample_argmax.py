"""Assign each pixel to a region, from score maps at feature-map resolution."""

import numpy as np

from .compilation import kernel


def upsample_argmax(maps: np.ndarray, y_weights: np.ndarray, x_weights: np.ndarray) -> np.ndarray:
    """Upsample `maps`, shape `[maps, h, w]`, and return the int16 index of the largest at each pixel.

    `y_weights` `[height, h]` and `x_weights` `[width, w]` are the interpolation matrices.
    """
    maxima = np.full((len(y_weights), len(x_weights)), -np.inf, np.float32)
    argmax = np.zeros(maxima.shape, np.int16)
    _update_argmax(np.ascontiguousarray(maps), y_weights, np.ascontiguousarray(x_weights.T), maxima, argmax)
    return argmax


@kernel
def _update_argmax(
    maps: np.ndarray, y_weights: np.ndarray, x_weights: np.ndarray, maxima: np.ndarray, argmax: np.ndarray
) -> None:
    for index in range(len(maps)):
        upsampled = np.dot(y_weights, np.dot(maps[index], x_weights))
        for row in range(len(y_weights)):
            for column in range(maxima.shape[1]):
                value, maximum = upsampled[row, column], maxima[row, column]
                argmax[row, column] = index if value > maximum else argmax[row, column]
                maxima[row, column] = max(value, maximum)
