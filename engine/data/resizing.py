"""Resizing, cropping and padding of an upright image to the model's input size."""

import numpy as np
from PIL import Image

from ...export import Preprocessing


def resize_to_input(
    image: Image.Image, size: tuple[int, int], preprocessing: Preprocessing
) -> tuple[np.ndarray, tuple[int, int, int, int]]:
    """Return uint8 pixels, shape (height, width, 3), and the box (left, top, right, bottom) of `image` in them.

    `size` is the original (height, width), since `image` may have been downscaled during decoding.
    """
    height, width = preprocessing.size
    left, top, right, bottom = placement = preprocessing.compute_image_box(size)
    scaled_width, scaled_height = right - left, bottom - top
    # Resizing the whole image reproduces the model hubs' rounding, but is unbounded for extreme aspect ratios.
    x0, y0, x1, y1 = max(left, -width), max(top, -height), min(right, 2 * width), min(bottom, 2 * height)
    # A downscaled image has its dimensions rounded up, so its last pixels extend past the image.
    reduction = round(max(size) / max(image.size))
    source_height, source_width = (min(size[0] / reduction, image.height), min(size[1] / reduction, image.width))
    source_x0, source_x1 = ((x - left) * source_width / scaled_width for x in (x0, x1))
    source_y0, source_y1 = ((y - top) * source_height / scaled_height for y in (y0, y1))
    box = source_x0, source_y0, source_x1, source_y1
    resized = image.resize((x1 - x0, y1 - y0), Image.Resampling[preprocessing.interpolation.upper()], box)
    canvas = Image.new("RGB", (width, height), preprocessing.fill_color)
    canvas.paste(resized, (x0, y0))
    return np.asarray(canvas), placement
