"""Plain attributes of an image, by which a model's errors may vary."""

import cv2
import numpy as np

from ..data.decoding import DecodedImage

ATTRIBUTE_NAMES = ("size in pixels", "aspect ratio", "brightness", "contrast", "sharpness", "saturation")


def compute_attributes(image: DecodedImage) -> list[float]:
    """Return the values of `ATTRIBUTE_NAMES`. The size is the original's shorter side, and levels are out of 255."""
    height, width = image.size
    gray = cv2.cvtColor(image.pixels, cv2.COLOR_RGB2GRAY)
    brightness, contrast = np.ravel(cv2.meanStdDev(gray))
    sharpness = cv2.meanStdDev(cv2.Laplacian(gray, cv2.CV_16S))[1].item()
    saturation = cv2.mean(cv2.cvtColor(image.pixels, cv2.COLOR_RGB2HSV))[1]
    return [min(height, width), width / height, float(brightness), float(contrast), sharpness, saturation]
