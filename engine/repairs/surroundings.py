"""The test of whether an image has a class's usual surroundings, from the border of its feature map.

A region concept can't tell, since a class's clusters also take in any background that they have never seen.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ..data.decoding import DecodedImage
from ..features.whole_images import WholeImagePass

_BORDER_FRACTION = 1 / 7  # of the feature map's shorter side


@dataclass(frozen=True)
class BorderReader:
    """Reads the feature maps of `image_pass` at `layer_name`."""

    image_pass: WholeImagePass
    layer_name: str

    def pool_borders(self, images: Sequence[DecodedImage]) -> np.ndarray:
        """Return the mean activation along the border of each of `images`, shape (image_count, channels)."""
        rows = []
        for features in self.image_pass.stream_features(images):
            feature_map = features.feature_maps[self.layer_name]
            is_border = np.ones(feature_map.shape[1:], bool)
            width = max(int(_BORDER_FRACTION * min(is_border.shape)), 1)
            is_border[width:-width, width:-width] = False
            rows.append(feature_map[:, is_border].mean(axis=1))
        return np.array(rows)


@dataclass(frozen=True)
class SurroundingsProbe:
    """A diagonal linear discriminant, which is too simple to memorize the images that contradict their class."""

    weights: np.ndarray
    threshold: float

    @classmethod
    def fit(cls, borders: np.ndarray, in_class: np.ndarray) -> Self:
        """Separate the rows of `borders`, shape (image_count, channels), that are `in_class` from the others."""
        variances = borders[in_class].var(axis=0) + borders[~in_class].var(axis=0)
        difference = borders[in_class].mean(axis=0) - borders[~in_class].mean(axis=0)
        scores = borders @ (weights := difference / (variances + 0.01 * variances.mean() + 1e-12))
        return cls(weights, float(np.median(scores[in_class]) + np.median(scores[~in_class])) / 2)

    def compute_margins(self, borders: np.ndarray) -> np.ndarray:
        """Return a margin for each row of `borders`, which is positive if it has the class's surroundings."""
        return borders @ self.weights - self.threshold
