"""The classes of each image of a detector, a segmenter or a regressor, which need no class directories."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from ...export.errors import InputError
from ..context.pipeline_context import PipelineContext
from ..data.annotation_classes import normalize_class_name
from ..data.image_record import ImageRecord, select_one_per_image
from ..runtime.presence import find_present_classes


def label_task_images(
    context: PipelineContext, records: Sequence[ImageRecord], requires_labels: bool
) -> dict[int, list[ImageRecord]]:
    """Return the listed `records` by class. Unlabeled images get the classes that the model reports.

    For a regressor, each output is a class, which an image has if its value is above the median.
    """
    model, images = context.model, select_one_per_image(records)
    is_unlabeled = images[0].class_index is None
    if is_unlabeled and requires_labels:
        source = (
            "a table with a column for each output" if model.task == "regression" else "the ground truth as `truth`"
        )
        raise InputError(f"The images have no labels, so errors can't be counted. Give {source}.")
    context.result.settings["labels_from"] = "model" if is_unlabeled else "photos"
    if not is_unlabeled and model.task != "regression":
        return group_by_labels(context, [(image, image.class_indices) for image in images])
    if is_unlabeled:
        images, values = _predict_values(context, images)
    else:
        values = np.array([image.target_values for image in images], float)
    if model.task == "regression":
        # An image whose value is unknown is neither high nor low, so it must not be a baseline image.
        medians = np.nanmedian(np.where(np.isnan(values).all(axis=0), 0, values), axis=0)
        label_sets = [frozenset(np.flatnonzero(~(row <= medians)).tolist()) for row in values]
        by_class = group_by_labels(context, zip(images, label_sets, strict=True))
        for index, items in by_class.items():
            is_known = [image.target_values is None or not np.isnan(image.target_values[index]) for image in items]
            context.images.negative_images += [image for image, flag in zip(items, is_known, strict=True) if not flag]
            by_class[index] = list(itertools.compress(items, is_known))
        return {index: items for index, items in by_class.items() if items}
    return group_by_labels(
        context, zip(images, (frozenset(np.flatnonzero(row).tolist()) for row in values), strict=True)
    )


def group_by_labels(
    context: PipelineContext, labeled_images: Iterable[tuple[ImageRecord, frozenset[int]]]
) -> dict[int, list[ImageRecord]]:
    """Return a record of each image under each of its labels. Images without any become `negative_images`."""
    by_class = defaultdict(list)
    for image, labels in labeled_images:
        for index in labels:
            by_class[index].append(replace(image, class_index=index, label_set=labels))
        if not labels:
            context.images.negative_images.append(replace(image, class_index=None, label_set=labels))
    if not by_class:
        is_regression = context.model.task == "regression"
        problem = "The values don't vary over" if is_regression else "The model finds no object in"
        raise InputError(
            f"{problem} these images. Check the preprocessing (`scale`, `mean`, `std`, `channels`)."
            f"{context.images.format_skipped_note()}"
        )
    return dict(sorted(by_class.items()))


def _predict_values(context: PipelineContext, images: Sequence[ImageRecord]) -> tuple[list[ImageRecord], np.ndarray]:
    """Return the readable `images`, and for each a row of a regressor's outputs or of the classes that are present."""
    model, records, rows = context.model, [], []
    names = ["logits", "dense_logits"] if model.task == "segmentation" else ["logits"]
    is_object = np.array([normalize_class_name(label) != "background" for label in model.network.labels])
    is_object[0] &= model.network.head != "softmax" or not model.network.labels[0].isdecimal()
    stream = model.stream_outputs(context.images.decode_images(images), names, operator.attrgetter("pixels"))
    for image, outputs in context.track_items("labelling", stream, total=len(images)):
        records.append(image.record)
        rows.append(
            outputs["logits"].copy() if model.task == "regression" else find_present_classes(model, outputs) & is_object
        )
    if not records:
        raise context.images.make_unreadable_error()
    return records, np.array(rows)
