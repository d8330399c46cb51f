"""Intensity windowing: mapping samples of more than 8 bits to the model's input range, 0..255."""

import contextlib
import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from PIL import Image

from ...export.errors import InputError

ValueRange = tuple[float, float]
Window = ValueRange | Literal["declared", "stretch"]
"""The values that map to black and white: explicit, declared by each file, or each image's extrema."""

_BLOCK_PIXELS = 2**20  # converted per block, so that a large image is never held as floats in full
_MIN_FILLED_FRACTION = 0.25
_MIN_VISIBLE_FRACTION = 0.7


def parse_window(window: ValueRange | str | None) -> Window:
    """Parse `window`: (low, high), "LOW,HIGH", "stretch", or "declared" (the default for None)."""
    mode = "declared" if window is None else str(window).strip().lower()
    if mode in ("declared", "stretch"):
        return mode
    with contextlib.suppress(TypeError, ValueError):
        low, high = map(float, window.split(",") if isinstance(window, str) else window or ())
        if -math.inf < low < high < math.inf:
            return low, high
    choices = "two increasing numbers such as 0,4095, 'stretch' or 'declared'"
    raise InputError(f"`window` must be {choices}, not {window!r}.")


def get_integer_range(bits: int, signed: bool = False) -> ValueRange:
    return (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1)


@dataclass(frozen=True, eq=False)
class PixelSamples:
    """An image's raw `values`, shape (height, width, channels): grayscale or RGB, with optional alpha."""

    values: np.ndarray
    declared_range: ValueRange
    is_inverted: bool = False
    """Whether the lowest value is white."""
    is_windowed: bool = False
    """Whether `declared_range` is final, as after the file's own window. Even a black image is then intentional."""

    def compute_extrema(self, bounds: ValueRange = (-math.inf, math.inf)) -> ValueRange:
        """Return the minimum and maximum of the color values strictly within `bounds`, or (0, 0) if there is none."""
        colors = self._drop_alpha(self.values)
        is_inside = (colors > bounds[0]) & (colors < bounds[1])
        first = colors.flat[np.argmax(is_inside)] if is_inside.any() else 0
        return float(colors.min(where=is_inside, initial=first)), float(colors.max(where=is_inside, initial=first))

    def fills_declared_range(self) -> bool:
        """Return whether `values` span much of `declared_range` and little beyond it.

        That is false for 12 bits stored in 16, with or without an offset, and for floats from -1 to 1 or up to 255.
        """
        if self.is_windowed or self.values.itemsize == 1:
            return True
        extrema = self.compute_extrema()
        inner_extrema = self.compute_extrema(extrema)  # the extrema themselves are often padding or hot pixels
        low, high = inner_extrema if inner_extrema[0] < inner_extrema[1] else extrema
        black, white = self.declared_range
        visible_span = min(high, white) - max(low, black)
        return visible_span > max(_MIN_FILLED_FRACTION * (white - black), _MIN_VISIBLE_FRACTION * (high - low))

    def render_rgb(self, window: Window, reduction: int = 1) -> Image.Image:
        """Return an 8-bit RGB image, composited on white and box-downsampled by the factor `reduction`."""
        if self.is_windowed or window == "declared":
            window = self.declared_range
        low, high = self.compute_extrema() if window == "stretch" else window
        height, width, channel_count = self.values.shape
        image = Image.new("RGB", (math.ceil(width / reduction), math.ceil(height / reduction)))
        block_height = max(_BLOCK_PIXELS // width // reduction, 1) * reduction
        for top in range(0, height, block_height):
            block = np.nan_to_num(self.values[top : top + block_height].astype(np.float32), copy=False)
            levels = np.clip((self._drop_alpha(block) - low) * (255 / (high - low or 1)), 0, 255)
            if self.is_inverted:
                levels = 255 - levels
            if channel_count in (2, 4):
                levels = 255 - (255 - levels) * np.clip(block[..., -1:] / self.declared_range[1], 0, 1)
            pixels = np.rint(levels).astype(np.uint8)
            block_image = Image.fromarray(pixels if channel_count > 2 else pixels[..., 0])
            image.paste(block_image.reduce(reduction), (0, top // reduction))
        return image

    @staticmethod
    def _drop_alpha(values: np.ndarray) -> np.ndarray:
        return values[..., : 3 if values.shape[2] > 2 else 1]
