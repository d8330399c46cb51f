"""Images and masks as another model's preprocessing shows them, so that an edit is made before its resize and crop."""

from dataclasses import replace

import cv2
import numpy as np

from ..data.decoding import DecodedImage
from ..runtime.model import Model


class InputFrame:
    """Converts images that were decoded for the model `source`, and masks in them, to the input of `target`."""

    def __init__(self, source: Model, target: Model) -> None:
        self._source, self._target = source, target
        self._is_same = (source.preprocessing, source.window) == (target.preprocessing, target.window)

    def convert_image(self, image: DecodedImage) -> DecodedImage:
        """Decode the file of `image` again, for the target."""
        return image if self._is_same else self._target.decode_image(image.record)

    def convert_stored_image(self, image: DecodedImage) -> DecodedImage:
        """Warp an image of which only the source's input is known."""
        return replace(image, pixels=self._warp(image.pixels, image, cv2.INTER_CUBIC))

    def convert_mask(self, mask: np.ndarray, image: DecodedImage) -> np.ndarray:
        """Warp a boolean (height, width) `mask` in `image`. Its edges extend to what only the target sees."""
        return self._warp(mask.view(np.uint8), image, cv2.INTER_NEAREST) > 0

    def compute_visible_fraction(self, mask: np.ndarray, image: DecodedImage) -> float:
        """Return the fraction of `mask` in `image` that the target doesn't crop away."""
        points = self._compute_affine(image) @ np.vstack([*np.nonzero(mask)[::-1], np.ones(np.count_nonzero(mask))])
        size = np.array(self._target.preprocessing.size)[::-1, None]
        return float(((points >= -0.5) & (points < size - 0.5)).all(axis=0).mean()) if mask.any() else 1.0

    def _warp(self, array: np.ndarray, image: DecodedImage, interpolation: int) -> np.ndarray:
        if self._is_same:
            return array
        size = self._target.preprocessing.size[::-1]
        return cv2.warpAffine(array, self._compute_affine(image), size, None, interpolation, cv2.BORDER_REPLICATE)

    def _compute_affine(self, image: DecodedImage) -> np.ndarray:
        """Return the (2, 3) matrix from a pixel's (x, y, 1) in the source's input to its (x, y) in the target's."""
        source_box, target_box = (
            np.reshape(model.preprocessing.compute_image_box(image.size), (2, 2))
            for model in (self._source, self._target)
        )
        scale = (target_box[1] - target_box[0]) / (source_box[1] - source_box[0])
        return np.column_stack([np.diag(scale), target_box[0] + (0.5 - source_box[0]) * scale - 0.5])
