"""What a repair needs to know of a shortcut: which images show it, and how to add or remove it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...export.errors import InputError
from ..data.decoding import DecodedImage


class Shortcut(ABC):
    """A spurious feature of the classes `class_indices`. Call `fit` first, with all images to be trained on.

    `is_significant` is whether the source run showed that the model relies on it. If it `is_on_object`, it may be a
    fair reason for the class. `image_names` are images that are known to show it, which a sample must not miss.
    `fit` may find that another shortcut is its `cause`, and should be repaired with it.
    """

    name: str
    class_indices: frozenset[int]
    is_significant = True
    is_on_object = False
    image_names: Sequence[str] = ()
    cause: Shortcut | None = None

    def __init__(self) -> None:
        self.presence: dict[DecodedImage, bool] = {}

    @abstractmethod
    def fit(self, images: Sequence[DecodedImage]) -> None:
        """Record in `presence` whether each of `images` has the shortcut."""

    @abstractmethod
    def detect_presence(self, images: Sequence[DecodedImage]) -> list[bool]:
        """Return whether each of `images`, which `fit` need not have seen, has the shortcut."""

    def list_names(self) -> list[str]:
        """Return the names by which the source run knows the shortcut's parts."""
        return [self.name]

    def get_name(self, class_index: int | None) -> str:
        """Return the name of what `presence` means for images of `class_index`."""
        return self.name

    def find_conflicts(self, class_indices: np.ndarray, has_shortcut: np.ndarray) -> np.ndarray:
        """Return whether each image contradicts the shortcut: it lacks its class's, or has another class's."""
        return has_shortcut != np.isin(class_indices, list(self.class_indices))

    def make_absence_error(self) -> InputError:
        """Return the error to raise if no image of `class_indices` shows the shortcut."""
        return InputError(
            f"None of these images shows {self.name} more clearly than the other classes' images do, so it isn't tied "
            "to its class in them. Name another concept, or give images like the audit's with `photos`."
        )


class EditableShortcut(Shortcut):
    """A shortcut with two independent edits that add or remove it.

    If `has_large_edit_area`, an edit changes too much of an image to be trusted without evidence from real images.
    A refit with an L2 penalty below `min_penalty` would learn the edit's traces.
    """

    has_large_edit_area = False
    min_penalty = 0.0

    @abstractmethod
    def make_training_counterfactual(self, image: DecodedImage, partner: DecodedImage, variant: int) -> np.ndarray:
        """Return the pixels of `image` with the shortcut removed if present, or else added from `partner`.

        `variant` numbers the counterfactuals of one image, so that they can differ in more than their partners.
        """

    @abstractmethod
    def make_validation_counterfactual(self, image: DecodedImage, partner: DecodedImage) -> np.ndarray:
        """Return that counterfactual by another edit, so that learning the training edit gains nothing."""

    def sample_partners(
        self, images: Sequence[DecodedImage], preferred: Sequence[DecodedImage], rng: np.random.Generator
    ) -> list[DecodedImage]:
        """Return a random partner for each of `images`: one of `preferred` if possible, or else any fitted image.

        An image without the shortcut gets one that has it, and an image with it gets one that lacks it.
        """
        pools: dict[tuple[int | None, bool], list[DecodedImage]] = {}
        partners = []
        for image in images:
            if (key := (image.record.class_index, self.presence[image])) not in pools:
                pools[key] = self._list_partners(image, preferred) or self._list_partners(image, list(self.presence))
                pools[key] = pools[key] or [other for other in self.presence if other.record.class_index != key[0]]
            partners.append(pools[key][rng.integers(len(pools[key]))])
        return partners

    def _list_partners(self, image: DecodedImage, candidates: Sequence[DecodedImage]) -> list[DecodedImage]:
        def is_donor(other: DecodedImage) -> bool:
            return self.presence[other] and other.record.class_index in self.class_indices

        if not self.presence[image]:
            return list(filter(is_donor, candidates))
        class_index = image.record.class_index
        return [
            other
            for other in candidates
            if (other.record.class_index not in self.class_indices and not self.presence[other])
            or (class_index in self.class_indices and other.record.class_index != class_index and is_donor(other))
        ]


class Counterfactual(NamedTuple):
    """`image` with `shortcut` added or removed. `variant` numbers training edits, and is None for a validation edit."""

    shortcut: EditableShortcut
    image: DecodedImage
    partner: DecodedImage
    variant: int | None

    def render_pixels(self) -> np.ndarray:
        if self.variant is None:
            return self.shortcut.make_validation_counterfactual(self.image, self.partner)
        return self.shortcut.make_training_counterfactual(self.image, self.partner, self.variant)
