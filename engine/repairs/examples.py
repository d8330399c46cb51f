"""Labeled images on which last layers are fitted and scored: the interface, and a classifier's."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from ...export.last_layer import LayerParameters
from ..attribution.logits import compute_logits
from ..context.run_context import RunContext
from ..data.annotation_objects import GroundTruth
from ..data.decoding import DecodedImage
from ..results.repair import RepairMeasure
from .refitter import Refitter
from .refitting import ClassifierRefitter, Labels, apply_last_layer
from .shortcuts import Counterfactual


@dataclass(frozen=True)
class ExampleSet(ABC):
    """Images, as they are or edited, with what the model of `context` should predict. A new set is empty."""

    context: RunContext
    old_layers: LayerParameters
    class_indices: list[int]
    """The classes whose outputs must be refitted."""

    @property
    @abstractmethod
    def measure(self) -> RepairMeasure:
        """What `score_layers` returns."""

    @abstractmethod
    def read_images(self, images: Sequence[DecodedImage], has_shortcut: np.ndarray, truth: GroundTruth | None) -> Self:
        """Return the set of `images`. `has_shortcut` has shape (shortcut_count, image_count)."""

    @abstractmethod
    def select_rows(self, rows: np.ndarray) -> Self:
        """Return the set of the examples at `rows`."""

    @abstractmethod
    def apply_edits(self, edits: Sequence[Counterfactual]) -> Self:
        """Return the set in which each example is replaced by its item of `edits`, with the same labels."""

    @abstractmethod
    def score_layers(self, layers: LayerParameters) -> np.ndarray:
        """Return each example's score in 0..1 under a model with `layers`."""

    @abstractmethod
    def create_refitter(self, edits: Sequence[Counterfactual], image_indices: np.ndarray) -> Refitter:
        """Return a refitter on these examples followed by `edits`. `image_indices` is as in `Refitter`."""


@dataclass(frozen=True)
class ClassifierExamples(ExampleSet):
    """Holds each example's input to the last layer, so that scoring needs no further pass."""

    features: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))
    labels: Labels = field(default_factory=lambda: Labels(np.empty(0, int)))

    @property
    def measure(self) -> RepairMeasure:
        return "accuracy"

    def read_images(self, images: Sequence[DecodedImage], has_shortcut: np.ndarray, truth: GroundTruth | None) -> Self:
        """Label `images` by their classes and, if the head is multi-label, by the sign of each repaired label.

        One label doesn't rule another out. So if the old model finds a repaired label in an image of another class
        that shows no shortcut, that prediction stands.
        """
        features = compute_logits(self.context, images, lambda image: image.pixels, ("reading images", ""), "features")
        labels = Labels(np.array([image.record.class_index for image in images]))
        if self.context.model.network.head == "multilabel":
            is_positive = (apply_last_layer(self.old_layers[0], features) > 0) & ~has_shortcut.any(axis=0)[:, None]
            for row, image in enumerate(images):
                is_positive[row, sorted(image.record.class_indices)] = True
            is_repaired = np.isin(np.arange(is_positive.shape[1]), self.class_indices)
            labels = replace(labels, signs=np.where(is_positive, 1, -1).astype(np.int8) * is_repaired)
        return replace(self, features=features, labels=labels)

    def select_rows(self, rows: np.ndarray) -> Self:
        return replace(self, features=self.features[rows], labels=self.labels.select_rows(rows))

    def apply_edits(self, edits: Sequence[Counterfactual]) -> Self:
        if not edits:
            return self
        features = compute_logits(
            self.context, edits, Counterfactual.render_pixels, ("counterfactuals", ""), "features"
        )
        return replace(self, features=features)

    def score_layers(self, layers: LayerParameters) -> np.ndarray:
        return (self.labels.compute_margins(layers[0], self.features) > 0).astype(float)

    def create_refitter(self, edits: Sequence[Counterfactual], image_indices: np.ndarray) -> Refitter:
        edited = self.select_rows(image_indices[len(self.features) :]).apply_edits(edits)
        features = np.concatenate([self.features, edited.features])
        return ClassifierRefitter(self.old_layers[0], features, image_indices, self.labels, self.class_indices)
