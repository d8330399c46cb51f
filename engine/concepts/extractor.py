"""The interface of a method that finds concepts. It works on plain arrays."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from ...export.grid_geometry import GridGeometry
from ..results.settings import EXTRACTION_METHODS, DiscoverySettings
from ..runtime.device import CPU, Device

_EXTRACTOR_TYPES: dict[str, type[ConceptExtractor]] = {}

# Returns the (h, w) boolean positions of one mark in a feature map.
MarkLocator = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class TrainingData:
    """What an extractor is fitted on. A method may use the optional fields, but must work without them."""

    features: Sequence[np.ndarray]
    """For each image, its (channels, h, w) feature map or, with `uses_segments`, (channels, segment_count)."""
    images: Sequence[np.ndarray] | None = None
    """The images, uint8 (height, width, 3)."""
    encode_images: Callable[[Iterable[np.ndarray]], Iterable[np.ndarray]] | None = None
    """Returns the feature maps of other images of that size, such as augmented ones."""
    baseline_mean: np.ndarray | None = None
    """The mean activation of images of other things, shape (channels,)."""
    geometry: GridGeometry | None = None
    """Where the feature map's positions lie in an image. By default they tile it evenly."""


class ConceptExtractor(ABC):
    """A method that finds concepts in activations. A subclass is available to `audit` under its `name`.

    Its whole state, which a result stores, is `directions`, shape (concept_count, channels), and the arrays in
    `parameters`. Two of those have a fixed meaning: `weights` scales the channels before similarities are taken, and
    `concepts` maps each row of `transform` to a concept, if a concept has several rows.
    """

    name: ClassVar[str]
    uses_segments: ClassVar[bool] = False
    """Whether the features are those of image segments, each embedded on its own, and not feature maps."""

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            _EXTRACTOR_TYPES[cls.name] = cls
            EXTRACTION_METHODS[cls.name] = cls.uses_segments

    def __init__(self, settings: DiscoverySettings | None = None, device: Device = CPU) -> None:
        self.settings, self.device = settings or DiscoverySettings.model_validate({"method": self.name}), device
        self.directions = np.empty((0, 0), np.float32)
        self.parameters: dict[str, np.ndarray] = {}
        self.mark_locators: Sequence[MarkLocator] = ()
        """Marks that `fit` should keep apart from all other concepts. A method may ignore them."""

    @abstractmethod
    def fit(self, data: TrainingData, rng: np.random.Generator) -> Self:
        """Find the concepts in `data`, set `directions` and `parameters`, and return this extractor."""

    @abstractmethod
    def transform(self, features: np.ndarray) -> np.ndarray:
        """Return scores of shape (row_count, ...) for one image's `features`, shape (channels, ...).

        A position belongs to the concept of its highest row.
        """

    def refit(self, features: Sequence[np.ndarray]) -> Self | None:
        """Return a copy with the same concepts, estimated anew from other images' `features`, or None if unsupported.

        The copy lets the images of `fit` count towards the shares, which matters for a class with few groups.
        """
        return None

    def compute_prominence(self, features: np.ndarray) -> np.ndarray | float:
        """Return a weight for each position of `features`, which multiplies its scores when examples are chosen."""
        return 1.0

    @property
    def concept_indices(self) -> np.ndarray:
        """The concept of each row of `transform`."""
        return self.parameters.get("concepts", np.arange(len(self.directions)))

    def reorder_concepts(self, order: Sequence[int]) -> Self:
        """Return a copy whose concept i is this extractor's concept `order[i]`."""
        reordered = copy.copy(self)
        reordered.directions = self.directions[list(order)]
        if "concepts" in self.parameters:
            reordered.parameters = self.parameters | {"concepts": np.argsort(order)[self.concept_indices]}
        return reordered


def get_extractor_type(name: str) -> type[ConceptExtractor]:
    """Return the extractor called `name`, which `DiscoverySettings` has validated."""
    return _EXTRACTOR_TYPES[name]
