"""Rotation and roll augmentation, which separates a region's content from its position and orientation."""

from dataclasses import dataclass

import cv2
import numpy as np

_ROTATIONS = cv2.ROTATE_90_COUNTERCLOCKWISE, cv2.ROTATE_180, cv2.ROTATE_90_CLOCKWISE


@dataclass(frozen=True)
class RotateAndRoll:
    """A counterclockwise rotation by `quarter_turns` times 90°, then a circular `shift` of (y, x) pixels."""

    quarter_turns: int
    shift: tuple[int, int]

    @classmethod
    def sample_transform(cls, index: int, size: tuple[int, ...], rng: np.random.Generator) -> RotateAndRoll:
        """Return a random shift, with a rotation that cycles with `index`: 0° or 180° if `size` isn't square."""
        y, x = rng.integers(size).tolist()
        return cls(index % 4 if size[0] == size[1] else 2 * (index % 2), (y, x))

    def __call__(self, image: np.ndarray) -> np.ndarray:
        rotated = cv2.rotate(image, _ROTATIONS[self.quarter_turns - 1]) if self.quarter_turns else image
        return np.roll(rotated, self.shift, axis=(0, 1))


def estimate_positional_bias(mean_map: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the additive biases of the rows, `[channels, h, 1]`, and of the columns, `[channels, 1, w]`.

    `mean_map` is the `[channels, h, w]` mean feature map of augmented images. Without this correction, padding
    and position embeddings would turn the border into concepts. One term per row and per column is much less
    noisy than one per position.
    """
    centered = mean_map - mean_map.mean(axis=(1, 2), keepdims=True)
    return centered.mean(axis=2, keepdims=True), centered.mean(axis=1, keepdims=True)
