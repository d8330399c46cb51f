"""A stored run's slices and rare concepts, as tests that apply to any image."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from ...export import Layer
from ..attribution.counterfactuals import dilate_mask
from ..data.decoding import DecodedImage
from ..results.evaluation import ErrorSlice, RareConcept
from ..results.result import StoredResult
from .attributes import compute_attributes
from .dictionary import ConceptDictionary

Pattern = ErrorSlice | RareConcept

PEAK_FRACTION = 0.6  # of the strongest peak: where an image shows an entry, and where its mask ends
_MASK_MARGIN = 0.03  # of the image's side; a tight mask cuts a mark's edges off


@dataclass(frozen=True)
class StoredPatterns:
    """The slices and rare concepts of a run by name. They read feature maps of the run's model at `layer_name`."""

    by_name: dict[str, Pattern]
    dictionary: ConceptDictionary
    layer_name: str

    @classmethod
    def from_result(cls, result: StoredResult) -> Self | None:
        """Return the patterns of `result`, or None if it has none or was saved as private."""
        patterns = {pattern.name: pattern for pattern in (*(result.slices or ()), *(result.rare_concepts or ()))}
        if not patterns or (dictionary := ConceptDictionary.from_arrays(result.arrays)) is None:
            return None
        return cls(patterns, dictionary, result.provenance.settings.get("layers", [""])[-1])

    def compute_margins(self, image: DecodedImage, feature_map: np.ndarray) -> dict[str, float]:
        """Return each pattern's margin for `image`, whatever its class: at least 0 if the image has the pattern.

        A slice by a table's column or by the ground truth can't be told from the pixels. Its margin is 0 for the
        images that it lists, and NaN for all others.
        """
        features = {"attribute": compute_attributes(image), "concept": self.dictionary.transform(feature_map)}

        def compute_margin(pattern: Pattern) -> float:
            if (rule := pattern.rule) is None:
                return 0 if image.record.name in map(str, pattern.paths) else math.nan
            values = features[pattern.source if isinstance(pattern, ErrorSlice) else "concept"]
            return float(rule.sign * values[rule.column] - rule.threshold)

        return {name: compute_margin(pattern) for name, pattern in self.by_name.items()}

    def compute_mask(
        self, concept: RareConcept, feature_map: np.ndarray, layer: Layer, size: tuple[int, int]
    ) -> np.ndarray:
        """Return the boolean mask of `concept`, of shape `size`, in an image that shows it."""
        return compute_mark_mask(self.dictionary.project(feature_map)[concept.entries], layer, size)


def locate_mark(concept: RareConcept, dictionary: ConceptDictionary, feature_map: np.ndarray) -> np.ndarray:
    """Return the (h, w) boolean positions of `concept` in `feature_map`, which are none if the image lacks it."""
    projections = dictionary.project(feature_map)[concept.entries]
    peaks = projections.max(axis=(1, 2), keepdims=True)
    return (projections >= PEAK_FRACTION * peaks).any(axis=0) & (peaks[0] >= concept.rule.threshold)


def compute_mark_mask(projections: np.ndarray, layer: Layer, size: tuple[int, int]) -> np.ndarray:
    """Return the pixels near the peak of any of `projections`, shape (entry_count, h, w), as a mask of shape `size`."""
    upsampled = layer.geometry.upsample_maps(projections, size)
    is_near_peak = upsampled >= PEAK_FRACTION * upsampled.max(axis=(1, 2), keepdims=True)
    return dilate_mask(is_near_peak.any(axis=0), _MASK_MARGIN)
