"""Shortcuts with a location: marks, which are pasted in and covered, and backgrounds, which are exchanged."""

from collections.abc import Callable, Sequence
from itertools import compress

import numpy as np

from ..attribution.counterfactuals import blend_region, dilate_mask, feather_region, paste_region, remove_region
from ..context.run_context import RunContext
from ..data.decoding import DecodedImage
from .mask_dilation import select_dilation_margin
from .regions import ConceptSelection, Region
from .shortcuts import EditableShortcut
from .surroundings import BorderReader, SurroundingsProbe

LARGE_AREA_THRESHOLD = 1 / 3  # fraction of the image

_MIN_DILATION_SHARE = 0.25  # attribution share
_MAX_NAMED_CONCEPTS = 3
# Fractions of the image's side by which the new background overlaps the object, whose mask includes some of the old.
_TRAINING_OVERLAPS, _VALIDATION_OVERLAP = (0.03, 0.06, 0.01), 0.04


class RegionShortcut(EditableShortcut):
    """One region for each of some classes. An image of those classes is tested for its own, and any other for all."""

    def __init__(self, context: RunContext, regions: Sequence[Region], image_names: Sequence[str] = ()) -> None:
        super().__init__()
        self._context, self._regions = context, {region.class_index: region for region in regions}
        self._masks: dict[DecodedImage, np.ndarray] = {}
        self.name, self.image_names = _join_names(self.list_names()), image_names
        self.class_indices = frozenset(self._regions)
        self.is_significant = any(region.is_significant for region in regions)
        self.is_on_object = any(region.is_on_object for region in regions)

    def list_names(self) -> list[str]:
        return [name for region in self._regions.values() for name in region.names]

    def get_name(self, class_index: int | None) -> str:
        return _join_names(self._regions[class_index].names) if class_index in self._regions else self.name

    def fit(self, images: Sequence[DecodedImage]) -> None:
        self._masks = self._compute_masks(images)
        self.presence = {image: image in self._masks for image in images}
        if not any(image.record.class_index in self.class_indices for image in self._masks):
            raise self.make_absence_error()
        self._prepare_edits(images)

    def detect_presence(self, images: Sequence[DecodedImage]) -> list[bool]:
        masks = self._compute_masks(images)
        return [image in masks for image in images]

    def make_training_counterfactual(self, image: DecodedImage, partner: DecodedImage, variant: int) -> np.ndarray:
        if not self.presence[image]:
            return blend_region(image.pixels, partner.pixels, self._masks[partner])
        if not self.presence[partner]:
            return remove_region(image.pixels, self._masks[image], partner.pixels)
        # Both have their class's concepts: exchange them, without copying the partner's object.
        edited = remove_region(image.pixels, self._masks[image], remove_region(partner.pixels, ~self._masks[partner]))
        return edited if self.has_large_edit_area else blend_region(edited, partner.pixels, self._masks[partner])

    def make_validation_counterfactual(self, image: DecodedImage, partner: DecodedImage) -> np.ndarray:
        if self.presence[image]:
            return remove_region(image.pixels, self._masks[image])
        return paste_region(image.pixels, partner.pixels, self._masks[partner])

    def _compute_masks(self, images: Sequence[DecodedImage]) -> dict[DecodedImage, np.ndarray]:
        """Return the masks of those of `images` that show the shortcut."""
        masks: dict[DecodedImage, np.ndarray] = {}
        for class_index, region in self._regions.items():
            other_classes = self.class_indices - {class_index}
            candidates = [image for image in images if image.record.class_index not in other_classes]
            for image, mask in zip(candidates, region.compute_present_masks(candidates), strict=True):
                if mask.any():
                    masks[image] = mask | masks.get(image, False)
        return masks

    def _prepare_edits(self, images: Sequence[DecodedImage]) -> None:
        """Dilate the masks as far as is needed for a pasted region to keep its effect."""
        for class_index, region in self._regions.items():
            donors = [item for item in self._masks.items() if item[0].record.class_index == class_index]
            # Dilating the mask of a large or low-share concept would only add part of the object.
            if donors and region.area <= LARGE_AREA_THRESHOLD and region.share >= _MIN_DILATION_SHARE:
                other_images = [image for image in images if image.record.class_index != class_index]
                margin = select_dilation_margin(self._context, class_index, donors, other_images)
                donors = [(image, dilate_mask(mask, margin)) for image, mask in donors]
                self._masks.update(donors)
            total_area = sum(float(mask.mean()) for _, mask in donors)
            self.has_large_edit_area |= total_area > LARGE_AREA_THRESHOLD * len(donors)


class BackgroundShortcut(RegionShortcut):
    """The surroundings of some classes' objects. An edit pastes the object on its partner's inpainted background.

    `selections` has an item, which may be empty, for every class with discovered concepts. In an image of any other
    class, the object is taken to be where it usually is in those classes. `compute_object_masks` overrides both for
    the images that have a ground truth.
    """

    has_large_edit_area = True
    min_penalty = 1.0

    def __init__(
        self,
        context: RunContext,
        selections: Sequence[ConceptSelection],
        reader: BorderReader,
        compute_object_masks: Callable[[Sequence[DecodedImage]], dict[DecodedImage, np.ndarray]] = lambda _: {},
    ) -> None:
        super().__init__(context, [selection for selection in selections if selection.concepts])
        self._selections, self._reader, self._compute_object_masks = selections, reader, compute_object_masks
        self._annotated: set[DecodedImage] = set()
        self._surroundings: dict[DecodedImage, np.ndarray] = {}
        self._probes: dict[int | None, SurroundingsProbe] = {}

    def fit(self, images: Sequence[DecodedImage]) -> None:
        borders = self._reader.pool_borders(images)
        class_indices = np.array([image.record.class_index for image in images])
        self._probes = {index: SurroundingsProbe.fit(borders, class_indices == index) for index in self.class_indices}
        self.presence = dict(zip(images, self._apply_probes(images, borders), strict=True))
        if not any(image.record.class_index in self.class_indices and self.presence[image] for image in images):
            raise self.make_absence_error()
        self._prepare_edits(images)

    def detect_presence(self, images: Sequence[DecodedImage]) -> list[bool]:
        return self._apply_probes(images, self._reader.pool_borders(images))

    def make_training_counterfactual(self, image: DecodedImage, partner: DecodedImage, variant: int) -> np.ndarray:
        mask = self._dilate_surroundings(image, _TRAINING_OVERLAPS[variant % len(_TRAINING_OVERLAPS)])
        return feather_region(image.pixels, self._remove_object(partner), mask)

    def make_validation_counterfactual(self, image: DecodedImage, partner: DecodedImage) -> np.ndarray:
        mask = self._dilate_surroundings(image, _VALIDATION_OVERLAP)
        return paste_region(image.pixels, self._remove_object(partner), mask)

    def _apply_probes(self, images: Sequence[DecodedImage], borders: np.ndarray) -> list[bool]:
        matches = {index: (probe.compute_margins(borders) > 0).tolist() for index, probe in self._probes.items()}
        matches_any = np.any(list(matches.values()), axis=0).tolist()
        return [matches.get(image.record.class_index, matches_any)[row] for row, image in enumerate(images)]

    def _dilate_surroundings(self, image: DecodedImage, overlap: float) -> np.ndarray:
        return dilate_mask(self._surroundings[image], 0 if image in self._annotated else overlap)

    def _remove_object(self, image: DecodedImage) -> np.ndarray:
        return remove_region(image.pixels, ~self._surroundings[image])

    def _prepare_edits(self, images: Sequence[DecodedImage]) -> None:
        self._surroundings = {image: ~mask for image, mask in self._compute_object_masks(images).items()}
        self._annotated = set(self._surroundings)
        unannotated = [image for image in images if image not in self._annotated]
        for selection in self._selections:
            class_images = [image for image in unannotated if image.record.class_index == selection.class_index]
            masks = selection.compute_surroundings(class_images)
            is_divided = [mask.any() and not mask.all() for mask in masks]
            self._surroundings.update(compress(zip(class_images, masks, strict=True), is_divided))
        if not (known_masks := list(self._surroundings.values())):
            raise self.make_absence_error()
        frequency = sum(known_masks, np.zeros(known_masks[0].shape)) / len(known_masks)
        usual_mask = frequency >= np.quantile(frequency, 1 - frequency.mean())
        self._surroundings = dict.fromkeys(images, usual_mask) | self._surroundings


def _join_names(names: Sequence[str]) -> str:
    return " or ".join(names) if len(names) <= _MAX_NAMED_CONCEPTS else "the concepts"
