"""Synthetic cues for skin images. A cue function returns the overlay's RGB values and its per-pixel alpha."""

from collections.abc import Callable

import cv2
import numpy as np

CueOverlay = tuple[np.ndarray, np.ndarray]

IMAGE_SIZE = 144


def draw_sticker(image: np.ndarray, rng: np.random.Generator) -> CueOverlay:
    alpha = _create_alpha()
    cv2.circle(alpha, _sample_corner_point(rng, 20), int(rng.integers(11, 15)), 255, -1, cv2.LINE_AA)
    return np.array([40, 90, 220]), alpha / 255


def draw_ruler(image: np.ndarray, rng: np.random.Generator) -> CueOverlay:
    alpha, left, top = _create_alpha(), int(rng.integers(10, 45)), int(rng.integers(6, 14))
    cv2.line(alpha, (left, top), (left + 85, top), 255, 2)
    for tick in range(18):
        cv2.line(alpha, (left + 5 * tick, top), (left + 5 * tick, top + (12 if tick % 5 == 0 else 7)), 255)
    return np.array([15, 15, 15]), np.rot90(alpha, rng.integers(4)) / 255


def draw_date(image: np.ndarray, rng: np.random.Generator) -> CueOverlay:
    alpha, text = _create_alpha(), f"{rng.integers(1, 29):02}.{rng.integers(1, 13):02}.{rng.integers(10, 25)}"
    origin = int(rng.integers(62, 76)), int(rng.integers(IMAGE_SIZE - 12, IMAGE_SIZE - 4))
    cv2.putText(alpha, text, origin, cv2.FONT_HERSHEY_SIMPLEX, 0.45, 255, 1, cv2.LINE_AA)
    return np.array([255, 240, 60]), alpha / 255


def draw_watermark(image: np.ndarray, rng: np.random.Generator) -> CueOverlay:
    alpha, origin = _create_alpha(), (int(rng.integers(4, 60)), int(rng.integers(20, 34)))
    cv2.putText(alpha, "CLINIC", origin, cv2.FONT_HERSHEY_DUPLEX, 0.7, 255, 2, cv2.LINE_AA)
    return np.array([255, 255, 255]), 0.4 * alpha / 255


def draw_vignette(image: np.ndarray, rng: np.random.Generator) -> CueOverlay:
    radius = np.hypot(*(np.indices((IMAGE_SIZE, IMAGE_SIZE)) - IMAGE_SIZE / 2)) / (IMAGE_SIZE / 2)
    return np.zeros(3), np.clip((radius - rng.uniform(0.95, 1.05)) / 0.1, 0, 1)


def apply_color_cast(image: np.ndarray, rng: np.random.Generator) -> CueOverlay:
    return image * np.array([0.85, 1.1, 0.8]), np.ones((IMAGE_SIZE, IMAGE_SIZE))


def add_noise(image: np.ndarray, rng: np.random.Generator) -> CueOverlay:
    return image + rng.normal(0, 12, image.shape), np.ones((IMAGE_SIZE, IMAGE_SIZE))


CUES: dict[str, Callable[[np.ndarray, np.random.Generator], CueOverlay]] = {
    "sticker": draw_sticker,
    "ruler": draw_ruler,
    "date": draw_date,
    "watermark": draw_watermark,
    "vignette": draw_vignette,
    "cast": apply_color_cast,
    "noise": add_noise,
}
# The key in `ClassResult.swaps` that detects each cue without a location.
TRANSFORM_BY_GLOBAL_CUE = {"cast": "colour", "noise": "detail"}


def plant_cue(image: np.ndarray, cue: str, opacity: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return `image` with `cue` blended in at `opacity`, and the cue's morphologically closed mask."""
    values, alpha = CUES[cue](image, rng)
    blended = image + opacity * alpha[..., None] * (values - image.astype(float))
    mask = cv2.morphologyEx(np.uint8(alpha > alpha.max() / 2), cv2.MORPH_CLOSE, np.ones((7, 7), np.uint8))
    return blended.round().clip(0, 255).astype(np.uint8), mask > 0


def _create_alpha() -> np.ndarray:
    return np.zeros((IMAGE_SIZE, IMAGE_SIZE), np.uint8)


def _sample_corner_point(rng: np.random.Generator, margin: int) -> tuple[int, int]:
    x, y = np.abs(rng.integers(2, size=2) * IMAGE_SIZE - margin) + rng.integers(-5, 6, 2)
    return int(x), int(y)
