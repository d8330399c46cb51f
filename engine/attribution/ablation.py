"""Concept ablation: the model's logits for images in which some concepts are replaced with gray."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..context.run_context import RunContext
from ..data.decoding import DecodedImage
from ..runtime.threads import map_parallel
from .composites import Composite, MaskPartition
from .logits import compute_composite_logits


class Ablation(NamedTuple):
    """An image with the concepts at `concept_indices` removed or, with `keep_only`, with all else removed.

    `shift` rolls the mask by (y, x) pixels, which preserves its area and shape but not its content.
    """

    image_index: int
    concept_indices: frozenset[int] = frozenset()
    keep_only: bool = False
    shift: tuple[int, int] = (0, 0)

    def compute_mask(self, masks: Sequence[np.ndarray]) -> np.ndarray:
        """Return the shifted union of the concepts' masks. `masks` is as in `AblationRunner`."""
        union = np.logical_or.reduce(masks[self.image_index][sorted(self.concept_indices)])
        return np.roll(union, self.shift, axis=(0, 1)) if any(self.shift) else union


class AblationRunner:
    """Ablates `images` with the gray level `fill`. `masks` holds each image's `[concepts, height, width]`."""

    def __init__(
        self, context: RunContext, images: Sequence[DecodedImage], masks: Sequence[np.ndarray], fill: float
    ) -> None:
        self._context, self._images, self._masks = context, images, masks
        self._partitions = list(map_parallel(MaskPartition.from_masks, masks))
        self._background = np.full_like(images[0].pixels, round(fill))

    def list_present_concepts(self, image_index: int) -> list[int]:
        """Return the indices of the concepts that occur in the image at `image_index`."""
        return self._partitions[image_index].find_nonempty_masks().tolist()

    def compute_area(self, ablation: Ablation) -> float:
        """Return the fraction of the image that the concepts of `ablation` cover."""
        partition = self._partitions[ablation.image_index]
        return int(partition.areas @ partition.compute_union(ablation.concept_indices)) / len(partition.part_ids)

    def compute_logits(self, ablations: Iterable[Ablation], stage: tuple[str, str]) -> dict[Ablation, np.ndarray]:
        """Return the logits for each of `ablations`.

        Ablations that leave the same pixels visible, as insertions and deletions often do, use one forward pass.
        """
        composites, keys = {}, {}
        for ablation in dict.fromkeys(ablations):
            partition = self._partitions[ablation.image_index]
            is_selected = partition.compute_union(ablation.concept_indices)
            if any(ablation.shift) and is_selected.any() and not is_selected.all():
                shifted = MaskPartition.from_masks(ablation.compute_mask(self._masks)[None])
                partition, is_selected = shifted, shifted.membership[0]
            is_visible = is_selected == ablation.keep_only
            keys[ablation] = key = (partition, is_visible.tobytes()) if is_visible.any() else None
            pixels = self._images[ablation.image_index].pixels
            composites[key] = Composite(pixels, self._background, partition, is_visible)
        logits = compute_composite_logits(self._context, list(composites.values()), stage)
        logits_by_key = dict(zip(composites, logits, strict=True))
        return {ablation: logits_by_key[key] for ablation, key in keys.items()}
