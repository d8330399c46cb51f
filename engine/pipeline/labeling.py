"""Listing of a run's images and their assignment to classes."""

import logging
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from ...export.errors import InputError
from ..context.pipeline_context import PipelineContext
from ..data.image_record import ImageRecord, get_absolute_path
from ..data.image_sources import ImageSource
from ..data.image_table import to_image_table
from ..plurals import format_count
from ..results.settings import TableSettings
from .accuracy_check import AccuracyCheck, stream_logits
from .task_labels import label_task_images

logger = logging.getLogger(__name__)


def list_images_by_class(
    context: PipelineContext,
    source: ImageSource,
    *,
    check_accuracy: bool = True,
    classes: Collection[int] = (),
    requires_labels: bool = False,
) -> dict[int, list[ImageRecord]]:
    """Return the images of `source` by ascending class index. Unlabeled images get the predicted class.

    With `check_accuracy`, each of `classes` (by default, all) must pass the per-class accuracy check.
    """
    images = list_and_record_images(context, source)
    if context.model.task != "classification":
        return label_task_images(context, images, requires_labels)
    is_unlabeled = images[0].class_index is None
    if is_unlabeled and requires_labels:
        raise InputError(
            "The images have no labels, so errors can't be counted. Put them in a directory for each class, "
            "or list them in a CSV file with a label column."
        )
    if is_unlabeled and context.model.network.may_be_regressor:
        raise InputError(
            "The model has few outputs, and neither it nor the images have labels, so it may be a classifier or a "
            'regressor. Pass `task="classification"` or `task="regression"`.'
        )
    context.result.settings["labels_from"] = "model" if is_unlabeled else "photos"
    if is_unlabeled:
        outputs = stream_logits(context, context.images.sample_unique_images(images))
        outputs = context.track_items("labelling", outputs, total=len(images))
        images = [replace(image, class_index=int(logits.argmax())) for image, logits in outputs]
    elif context.images.reads_all_images(images):
        images = context.images.identify_images(images)
        _log_label_conflicts(context, images)
    images_by_class: dict[int, list[ImageRecord]] = defaultdict(list)
    for image in images:
        assert image.class_index is not None
        images_by_class[image.class_index].append(image)
    if not images_by_class:
        raise context.images.make_unreadable_error()
    images_by_class = dict(sorted(images_by_class.items()))
    if check_accuracy and not is_unlabeled:
        AccuracyCheck(context, images_by_class).run(classes)
    return images_by_class


def list_and_record_images(context: PipelineContext, source: ImageSource, *, labeled: bool = True) -> list[ImageRecord]:
    """List the images of `source`, and record its path and any table columns in `context.result.settings`."""
    context.result.settings["photos_path"] = get_absolute_path(source)
    table = to_image_table(source)
    if table and (settings := table.to_settings(context.model.classes if labeled else None)):
        context.result.settings["photo_table"] = TableSettings(**settings)
    return context.images.list_images(source, labeled=labeled)


def _log_label_conflicts(context: PipelineContext, images: list[ImageRecord]) -> None:
    if conflicts := context.images.list_label_conflicts(images):
        first = conflicts[0][0]
        second = next(image for image in conflicts[0] if image.class_indices != first.class_indices)
        count = format_count(len(conflicts), "image has", "images have")
        logger.warning("%s copies with conflicting labels, such as %s and %s.", count, first.name, second.name)
