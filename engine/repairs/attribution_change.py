"""The attribution shares of a repaired class, before and after the repair."""

from collections.abc import Sequence

import numpy as np

from ..attribution.global_cues import CUE_TRANSFORMS, measure_cue_shares
from ..attribution.logits import compute_logits
from ..attribution.pasting import ImagePair, pair_with_baselines
from ..attribution.shares import ShareEstimate, make_group_mask_getter, measure_shares
from ..context.run_context import RunContext
from ..data.decoding import DecodedImage
from ..data.splits import interleave
from ..results.repair import ShareChange
from .regions import ConceptSelection

_MAX_PAIRS = 24


def measure_concept_changes(
    contexts: Sequence[RunContext], selection: ConceptSelection, images: Sequence[DecodedImage]
) -> list[ShareChange]:
    """Return the change in the attribution share of each concept group of `selection`'s class.

    The selected concepts come first, as one group. `contexts` hold the old model and the new.
    """
    class_result = selection.class_result
    merged_ids = np.where(selection.membership, -1, class_result.get_concept_group_ids())
    group_ids, group_indices = np.unique(merged_ids, return_inverse=True)
    pairs = _build_pairs(images, class_result.index)
    class_images = [pair.image for pair in pairs]
    get_masks = make_group_mask_getter(selection.bank, group_indices, class_result.label)
    masks = dict(zip(class_images, get_masks(class_images), strict=True))
    estimates = [
        measure_shares(context, class_result.index, pairs, lambda batch: [masks[image] for image in batch]).estimate
        for context in contexts
    ]
    changes = []
    for index, group_id in enumerate(group_ids.tolist()):
        concepts = selection.concepts if group_id < 0 else [class_result.concepts[group_indices.tolist().index(index)]]
        name = ", ".join(concept.name for concept in concepts)
        change = _build_share_change(name, class_result.label, group_id < 0, estimates, index)
        change.words, change.picture = concepts[0].words, concepts[0].context_picture
        changes.append(change)
    return changes


def measure_global_cue_change(
    contexts: Sequence[RunContext], cue: str, class_index: int, images: Sequence[DecodedImage]
) -> ShareChange:
    """Return the change in the attribution share of a global `cue`. `contexts` hold the old and new model."""
    pairs, class_name = _build_pairs(images, class_index), contexts[0].model.classes.get_name(class_index)
    pixels = [image.pixels for pair in pairs for image in (pair.image, pair.baseline)]
    estimates = []
    for context in contexts:
        logits = compute_logits(context, pixels, np.asarray, ("swapping cues", class_name))
        estimates.append(measure_cue_shares(context, class_index, pairs, logits.reshape(len(pairs), 2, -1)))
    return _build_share_change(cue, class_name, True, estimates, list(CUE_TRANSFORMS).index(cue))


def _build_pairs(images: Sequence[DecodedImage], class_index: int) -> list[ImagePair]:
    """Pair images of `class_index` with baseline images taken round-robin from the other classes."""
    images_by_class: dict[int | None, list[DecodedImage]] = {}
    for image in images:
        images_by_class.setdefault(image.record.class_index, []).append(image)
    class_images = images_by_class.pop(class_index)[:_MAX_PAIRS]
    return pair_with_baselines(class_images, list(interleave(images_by_class.values())))


def _build_share_change(
    name: str, class_name: str, is_repaired: bool, estimates: Sequence[ShareEstimate], column: int
) -> ShareChange:
    before, before_interval = estimates[0].get_share_and_interval(column)
    after, after_interval = estimates[1].get_share_and_interval(column)
    return ShareChange(
        name=name,
        label=class_name,
        is_repaired=is_repaired,
        before=before,
        before_interval=before_interval,
        after=after,
        after_interval=after_interval,
    )
