"""The real images of a repair: a sample of each class, divided into held-out images and cross-validation folds."""

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from ...export.errors import InputError
from ..context.pipeline_context import PipelineContext
from ..data.decoding import DecodedImage
from ..data.image_record import ImageRecord
from ..data.splits import split_by_group
from .cross_validation import FOLD_COUNT
from .labeled_images import get_class_name
from .shortcuts import Shortcut

MIN_IMAGES = 20  # of each repaired class, and of all other classes together
HELD_OUT = -1  # in place of a fold

_MAX_PER_CLASS, _MAX_OTHER_IMAGES, _MIN_PER_OTHER_CLASS = 400, 1200, 4
_MAX_ADDED_IMAGES = 100  # for each shortcut
_HELD_OUT_FRACTION, _MAX_HELD_OUT_PER_CLASS = 0.3, 48
_MAX_SCARCE_FRACTION = 0.25  # of a class's images


def sample_images(
    context: PipelineContext, records: Sequence[ImageRecord], shortcuts: Sequence[Shortcut]
) -> tuple[list[DecodedImage], list[DecodedImage]]:
    """Return a random sample of each class of `records`, and the images of rare `shortcuts` that it missed."""
    repaired_classes = {class_index for shortcut in shortcuts for class_index in shortcut.class_indices}
    by_class: dict[int, list[ImageRecord]] = {}
    for record in sorted(records, key=lambda record: record.class_index or 0):
        by_class.setdefault(record.class_index or 0, []).append(record)
    samples: dict[int, tuple[list[ImageRecord], int]] = {}
    for class_index, class_records in by_class.items():
        is_repaired = class_index in repaired_classes
        sharing_count = len(repaired_classes) if is_repaired else len(by_class.keys() - repaired_classes)
        min_count = 2 * MIN_IMAGES if is_repaired else _MIN_PER_OTHER_CLASS
        max_count = min(max(_MAX_OTHER_IMAGES // sharing_count, min_count), _MAX_PER_CLASS)
        samples[class_index] = context.images.sample_unique_images(class_records, max_count, len(by_class)), max_count
    names = {name for shortcut in shortcuts for name in shortcut.image_names[:_MAX_ADDED_IMAGES]}
    named = context.images.sample_unique_images([record for record in records if record.name in names])
    images: list[DecodedImage] = []
    for class_index, (candidates, max_count) in samples.items():
        candidates = context.images.identify_images(candidates)  # reading later classes can merge their groups
        images += context.images.decode_first_images(candidates, max_count, get_class_name(context, class_index))
    counts = Counter(image.record.class_index for image in images)
    for class_index in sorted(repaired_classes):
        if min(counts[class_index], other_count := len(images) - counts[class_index]) < MIN_IMAGES:
            raise InputError(
                f"A repair needs {MIN_IMAGES} images of {context.model.classes.get_name(class_index)} and as many of "
                f"other classes, and there are {counts[class_index]} and {other_count}. "
                f"Give more with `photos`.{context.images.format_skipped_note()}"
            )
    digests = {image.record.digest for image in images}
    return images, list(context.images.decode_images(record for record in named if record.digest not in digests))


def assign_folds(
    context: PipelineContext,
    records: Sequence[ImageRecord],
    has_shortcut: np.ndarray,
    repaired_classes: Collection[int],
) -> np.ndarray:
    """Return each image's fold, or HELD_OUT. Groups are kept whole, and each kind of image is spread over the folds.

    `has_shortcut` has shape (shortcut_count, image_count). A kind of image that is scarce in its class is too valuable
    to hold out, and cross-validation evaluates it anyway.
    """
    class_indices = np.array([record.class_index for record in records])
    group_ids = np.unique([record.group_id for record in records], return_inverse=True)[1]
    is_scarce = np.zeros(len(records), bool)
    for class_index in np.unique(class_indices):
        presence = has_shortcut[:, in_class := class_indices == class_index]
        frequencies = np.where(presence, presence.mean(axis=1)[:, None], 1 - presence.mean(axis=1)[:, None])
        is_scarce[in_class] = (frequencies <= _MAX_SCARCE_FRACTION).any(axis=0)
    is_held_out = _hold_out_groups(class_indices, group_ids, np.isin(group_ids, group_ids[is_scarce]))
    rows = np.lexsort([*has_shortcut, class_indices, ~is_scarce])
    rows, folds = rows[~is_held_out[rows]], np.full(len(records), HELD_OUT)
    for fold, indices in enumerate(
        split_by_group([records[i] for i in rows], [1] * FOLD_COUNT, [len(rows)] * FOLD_COUNT)
    ):
        folds[rows[indices]] = fold
    for class_index in sorted(repaired_classes):
        for side in (class_indices == class_index, class_indices != class_index):
            if not is_held_out[side].any() or len(np.unique(folds[side & ~is_held_out])) < 2:
                raise InputError(
                    f"The images of {context.model.classes.get_name(class_index)} or of the other classes are in too "
                    "few groups to be split. Near-copies of an image form one group."
                )
    return folds


def _hold_out_groups(class_indices: np.ndarray, group_ids: np.ndarray, is_protected: np.ndarray) -> np.ndarray:
    """Return which images to hold out: whole groups, up to a quota of each class, the `is_protected` ones last."""
    is_held_out = np.zeros(len(group_ids), bool)
    for class_index in np.unique(class_indices):
        rows = np.flatnonzero(class_indices == class_index)
        quota = min(round(_HELD_OUT_FRACTION * len(rows)), _MAX_HELD_OUT_PER_CLASS)
        for row in rows[np.argsort(is_protected[rows], kind="stable")]:
            count = np.count_nonzero(is_held_out[rows])
            if count >= quota or (count and is_protected[row]):
                break
            if (with_group := is_held_out | (group_ids == group_ids[row]))[rows].sum() <= len(rows) / 2:
                is_held_out = with_group
    return is_held_out
