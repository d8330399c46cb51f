"""Global cues as shortcuts: color, contrast and fine detail, which are transferred between images."""

from collections.abc import Sequence

import cv2
import numpy as np

from ..attribution.global_cues import transfer_cue
from ..concepts.presence import calibrate_threshold
from ..data.decoding import DecodedImage
from ..runtime.threads import map_parallel
from .shortcuts import EditableShortcut


class GlobalShortcut(EditableShortcut):
    """The global cue `name`, as it appears in `class_index`, the class that relies on it most.

    Linear discriminant analysis of per-channel statistics detects the images that have it.
    """

    has_large_edit_area = True
    is_significant = False  # until the held-out images show it

    def __init__(self, name: str, class_index: int) -> None:
        from sklearn.discriminant_analysis import LinearDiscriminantAnalysis  # slow to import

        super().__init__()
        self.name, self.class_indices = name, frozenset([class_index])
        self._discriminant = LinearDiscriminantAnalysis("lsqr", shrinkage=1e-3, priors=[0.5, 0.5])
        self._threshold = 0.0

    def fit(self, images: Sequence[DecodedImage]) -> None:
        in_class = np.array([image.record.class_index in self.class_indices for image in images])
        statistics = self._compute_statistics(images)
        scores = self._discriminant.fit(statistics, in_class).decision_function(statistics)
        examples = scores[in_class & (scores >= np.median(scores[in_class]))]  # not all of the class has the cue
        self._threshold, _ = calibrate_threshold(scores[~in_class], examples)
        self.presence = dict(zip(images, (scores > self._threshold).tolist(), strict=True))
        if not (scores[in_class] > self._threshold).any():
            raise self.make_absence_error()

    def detect_presence(self, images: Sequence[DecodedImage]) -> list[bool]:
        return (self._discriminant.decision_function(self._compute_statistics(images)) > self._threshold).tolist()

    def make_training_counterfactual(self, image: DecodedImage, partner: DecodedImage, variant: int) -> np.ndarray:
        return transfer_cue(image.pixels, partner.pixels, self.name)

    def make_validation_counterfactual(self, image: DecodedImage, partner: DecodedImage) -> np.ndarray:
        pixels, donor = (source.pixels.astype(np.float32) for source in (image, partner))
        if self.name == "detail":
            edited = donor + cv2.blur(pixels - donor, (5, 5))
        elif self.name == "colour":
            edited = pixels - pixels.mean(axis=(0, 1)) + donor.mean(axis=(0, 1))
        else:
            mean = pixels.mean(axis=(0, 1))
            edited = mean + (pixels - mean) * donor.std(axis=(0, 1)) / np.maximum(pixels.std(axis=(0, 1)), 1)
        return np.rint(edited).clip(0, 255).astype(np.uint8)

    def _compute_statistics(self, images: Sequence[DecodedImage]) -> np.ndarray:
        """Return the cue's log-scaled per-channel statistic, shape (image_count, 3)."""

        def measure_image(image: DecodedImage) -> np.ndarray:
            pixels = image.pixels.astype(np.float32)
            mean, std = cv2.meanStdDev(pixels - cv2.blur(pixels, (3, 3)) if self.name == "detail" else pixels)
            return np.log1p(mean if self.name == "colour" else std).ravel()

        return np.array(list(map_parallel(measure_image, images)))
