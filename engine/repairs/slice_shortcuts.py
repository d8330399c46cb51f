"""Error slices as shortcuts. They can't be edited, so they are repaired by balancing real images."""

from collections.abc import Collection, Sequence

import numpy as np

from ...export.errors import InputError
from ..data.decoding import DecodedImage
from ..evaluation.patterns import StoredPatterns
from ..features.whole_images import WholeImagePass
from ..results.evaluation import ErrorSlice
from .shortcuts import Shortcut
from .surroundings import BorderReader, SurroundingsProbe

_MIN_SURROUNDINGS_AUC = 0.8


class SliceShortcut(Shortcut):
    """Membership in `error_slice`, which divides `class_indices`. `image_pass` gives the feature maps of `patterns`.

    If its images turn out to lack their class's usual surroundings, `background` becomes its `cause`. A slice of images
    that merely look alike, with no such sign and without `lacks_shortcut`, may be defined by the object itself.
    """

    def __init__(
        self,
        error_slice: ErrorSlice,
        class_indices: Collection[int],
        patterns: StoredPatterns,
        image_pass: WholeImagePass,
        background: Shortcut | None,
        lacks_shortcut: bool,
    ) -> None:
        super().__init__()
        self._background, self._lacks_shortcut = background, lacks_shortcut
        self._slice, self._patterns, self._image_pass = error_slice, patterns, image_pass
        self.name, self.class_indices, self.image_names = error_slice.name, frozenset(class_indices), error_slice.paths
        self._mirrored_classes: list[int] = []

    def fit(self, images: Sequence[DecodedImage]) -> None:
        is_member = np.array(self.detect_presence(images))
        self.presence = dict(zip(images, is_member.tolist(), strict=True))
        class_indices = np.array([image.record.class_index for image in images])
        if not is_member[self._is_divided(class_indices)].any():
            raise InputError(f"None of these images is in {self.name}. Give the run's own images with `photos`.")
        if self._slice.error_kind == "false_positives":
            return
        if self._slice.label is not None and self._lacks_usual_surroundings(images, class_indices, is_member):
            self.cause = self._background
        else:
            self.is_on_object = self._slice.source == "concept" and not self._lacks_shortcut
        if not (self.cause or self._lacks_shortcut):  # those tell the other classes' conflicts more precisely
            self._mirrored_classes = [
                index
                for index in set(class_indices.tolist()) - self.class_indices
                if is_member[class_indices == index].mean() > 0.5
            ]

    def detect_presence(self, images: Sequence[DecodedImage]) -> list[bool]:
        return [
            self._patterns.compute_margins(image, features.feature_maps[self._patterns.layer_name])[self.name] >= 0
            for image, features in zip(images, self._image_pass.stream_features(images), strict=True)
        ]

    def find_conflicts(self, class_indices: np.ndarray, has_shortcut: np.ndarray) -> np.ndarray:
        """Return the slice's images and, in a class that mostly looks like them, the images that don't."""
        in_slice = has_shortcut & self._is_divided(class_indices)
        return in_slice | (~has_shortcut & np.isin(class_indices, self._mirrored_classes))

    def _is_divided(self, class_indices: np.ndarray) -> np.ndarray:
        """Return whether the slice divides each of `class_indices`. False positives are in other classes' images."""
        is_own = np.isin(class_indices, list(self.class_indices))
        return (~is_own | (self._slice.label is None)) if self._slice.error_kind == "false_positives" else is_own

    def _lacks_usual_surroundings(
        self, images: Sequence[DecodedImage], class_indices: np.ndarray, is_member: np.ndarray
    ) -> bool:
        """Return whether the slice's images have the borders of other classes, unlike the rest of their class."""
        in_class = np.isin(class_indices, list(self.class_indices))
        borders = BorderReader(self._image_pass, self._patterns.layer_name).pool_borders(images)
        margins = SurroundingsProbe.fit(borders, in_class).compute_margins(borders)
        is_lower = margins[in_class & is_member, None] < margins[in_class & ~is_member]
        return bool(is_lower.sum() > _MIN_SURROUNDINGS_AUC * is_lower.size)
