"""Measurements against ground-truth object masks: the background's share, and each concept's overlap."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..context.run_context import RunContext
from .counterfactuals import dilate_mask
from .pasting import ImagePair, sample_model_shapley_values
from .shares import ShareEstimate, estimate_shares

_MAX_TINY_AREA = 0.05


class ObjectOverlap(NamedTuple):
    """The fields of the same names in `Concept`."""

    inside: float
    enrichment: float | None
    object_coverage: float | None


def measure_background_share(
    context: RunContext, class_index: int, pairs: Sequence[ImagePair], object_masks: Sequence[np.ndarray]
) -> ShareEstimate:
    """Return the background's share in a two-player game with the object, exact with four passes per pair."""
    # A tiny object is seen by its edges, which its exact mask cuts off.
    widened = (dilate_mask(mask) if mask.mean() < _MAX_TINY_AREA else mask for mask in object_masks)
    masks = [np.array([~mask, mask]) for mask in widened]
    values = sample_model_shapley_values(context, class_index, pairs, masks, "object and surroundings").shapley_values
    return estimate_shares(values[:, :1], values.sum(axis=1), [pair.group_id for pair in pairs])


def compute_object_overlaps(
    concept_masks: Sequence[np.ndarray], object_masks: Sequence[np.ndarray]
) -> list[ObjectOverlap | None]:
    """Return each concept's overlap with `object_masks`, or None if it has no pixels.

    For each image, `concept_masks` holds `[concepts, height, width]` and `object_masks` `[height, width]`.
    """
    areas = np.array([masks.sum(axis=(1, 2)) for masks in concept_masks])
    pairs = zip(concept_masks, object_masks, strict=True)
    overlaps = np.array([masks[:, is_object].sum(axis=1) for masks, is_object in pairs])
    object_areas = np.sum(object_masks, axis=(1, 2))
    # Each image's object counts equally, or a few large ones would decide.
    weights = np.divide(1, object_areas, out=np.zeros(len(object_areas)), where=object_areas > 0)
    coverages, chance_coverages = weights @ overlaps, (object_areas > 0) @ areas / object_masks[0].size
    return [
        ObjectOverlap(
            float(overlap / area),
            float(coverage / chance_coverage) if chance_coverage else None,
            float(coverage / np.count_nonzero(weights)) if weights.any() else None,
        )
        if area
        else None
        for overlap, area, coverage, chance_coverage in zip(
            overlaps.sum(axis=0), areas.sum(axis=0), coverages, chance_coverages, strict=True
        )
    ]
