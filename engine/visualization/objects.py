"""Boxes and mask outlines on uint8 RGB images."""

import cv2
import numpy as np

from .thumbnails import ORANGE

_WHITE, _BLACK = (255, 255, 255), (0, 0, 0)
_MIN_CROP_FRACTION, _CROP_MARGIN = 0.3, 3  # of the image's side; times the box's side


def draw_box(pixels: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Return `pixels` with `box` (left, top, right, bottom) outlined, zoomed in on it if it is small."""
    size, corners = np.array(pixels.shape[1::-1]), box.reshape(2, 2)
    fraction = np.clip(_CROP_MARGIN * np.max((corners[1] - corners[0]) / size), _MIN_CROP_FRACTION, 1)
    window = np.ceil(fraction * size).astype(int)
    left, top = origin = np.clip(corners.mean(axis=0) - window / 2, 0, size - window).astype(int)
    zoomed = cv2.resize(pixels[top : top + window[1], left : left + window[0]], size.tolist())
    (x0, y0), (x1, y1) = ((corners - origin) * size / window).round().astype(int).tolist()
    return _draw_contours(zoomed, [np.array([(x0, y0), (x1, y0), (x1, y1), (x0, y1)])], ORANGE)


def draw_mask_outlines(pixels: np.ndarray, true_mask: np.ndarray, predicted_mask: np.ndarray) -> np.ndarray:
    """Return `pixels` with `true_mask` outlined in white, and `predicted_mask` in orange."""
    pixels = pixels.copy()
    for mask, color in ((true_mask, _WHITE), (predicted_mask, ORANGE)):
        contours, _ = cv2.findContours(mask.astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        _draw_contours(pixels, list(contours), color)
    return pixels


def _draw_contours(pixels: np.ndarray, contours: list[np.ndarray], color: tuple[int, int, int]) -> np.ndarray:
    thickness = 1 + len(pixels) // 128
    cv2.drawContours(pixels, contours, -1, _BLACK, 2 * thickness)
    return cv2.drawContours(pixels, contours, -1, color, thickness)
