"""The parts of an image that a repair edits: discovered concepts, and rare concepts."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Protocol

import numpy as np

from ...export import Layer
from ..concepts.bank import ConceptBank
from ..data.decoding import DecodedImage
from ..evaluation.patterns import StoredPatterns
from ..features.whole_images import WholeImagePass
from ..results.concepts import ClassResult, Concept
from ..results.evaluation import RareConcept

_MASK_BATCH_SIZE = 64
_MAX_MARK_AREA = 0.12  # the border test takes a mark in the middle for the object, so smaller concepts are exempt


class Region(Protocol):
    """Something with a location in the images of one class. `area` is its mean fraction of an image."""

    @property
    def names(self) -> list[str]: ...
    @property
    def class_index(self) -> int: ...
    @property
    def area(self) -> float: ...
    @property
    def share(self) -> float: ...
    @property
    def is_significant(self) -> bool: ...
    @property
    def is_on_object(self) -> bool: ...

    def compute_present_masks(self, images: Sequence[DecodedImage]) -> list[np.ndarray]:
        """Return its mask in each of `images`, which is empty if the image doesn't show it."""
        ...


@dataclass(frozen=True)
class ConceptSelection:
    """A subset of one class's concepts, treated as one `Region`."""

    class_result: ClassResult
    concepts: Sequence[Concept]
    bank: ConceptBank

    @property
    def names(self) -> list[str]:
        return [concept.name for concept in self.concepts]

    @property
    def class_index(self) -> int:
        return self.class_result.index

    @property
    def membership(self) -> np.ndarray:
        """A boolean mask over the class's concepts: the selected ones and their near-duplicates."""
        group_ids = np.array(self.class_result.get_concept_group_ids())
        return np.isin(group_ids, group_ids[[self.class_result.get_concept_rank(concept) for concept in self.concepts]])

    @property
    def area(self) -> float:
        """The concepts' total area as a fraction of the image, counting near-duplicates once."""
        return sum({concept.duplicate_of or concept.name: concept.area or 0 for concept in self.concepts}.values())

    @property
    def share(self) -> float:
        return sum(concept.share or 0 for concept in self.concepts)

    @property
    def is_significant(self) -> bool:
        return any(concept.significant for concept in self.concepts)

    @property
    def is_on_object(self) -> bool:
        return any(map(_is_part_of_object, self.concepts))

    def compute_present_masks(self, images: Sequence[DecodedImage]) -> list[np.ndarray]:
        membership = self.membership
        return [
            np.logical_or.reduce(masks[membership])
            for batch in batched(images, _MASK_BATCH_SIZE, strict=False)
            for masks in self.bank.compute_present_masks(batch, self.class_result.label)
        ]

    def compute_surroundings(self, images: Sequence[DecodedImage]) -> list[np.ndarray]:
        """Return the mask of the selected concepts and of all others off the object, for `images` of the class."""
        membership = self.membership | [concept.on_object is False for concept in self.class_result.concepts]
        return [
            np.logical_or.reduce(masks[membership])
            for batch in batched(images, _MASK_BATCH_SIZE, strict=False)
            for masks in self.bank.compute_masks(batch, self.class_result.label)
        ]


@dataclass(frozen=True)
class RareRegion:
    """The `Region` of a rare concept of `patterns`. `image_pass` gives feature maps at `layer`."""

    concept: RareConcept
    class_index: int
    patterns: StoredPatterns
    image_pass: WholeImagePass
    layer: Layer
    share = 1.0  # of the images that show it
    is_significant = True  # the check on edited images is the test that found it, with more images
    is_on_object = False

    @property
    def names(self) -> list[str]:
        return [self.concept.name]

    @property
    def area(self) -> float:
        return self.concept.area

    def compute_present_masks(self, images: Sequence[DecodedImage]) -> list[np.ndarray]:
        masks = []
        for image, features in zip(images, self.image_pass.stream_features(images), strict=True):
            feature_map, size = features.feature_maps[self.layer.name], image.pixels.shape[:2]
            is_present = self.patterns.compute_margins(image, feature_map)[self.concept.name] >= 0
            mask = self.patterns.compute_mask(self.concept, feature_map, self.layer, size) if is_present else None
            masks.append(np.zeros(size, bool) if mask is None else mask)
        return masks


def _is_part_of_object(concept: Concept) -> bool:
    """Return whether `concept` lies on the object, and isn't merely a small mark away from the image's border."""
    return bool(concept.on_object) and not (concept.is_located_by_border and (concept.area or 0) <= _MAX_MARK_AREA)
