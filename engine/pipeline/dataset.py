"""A run's images by class, together with their ground truth."""

import copy
import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...export.errors import InputError
from ..context.pipeline_context import PipelineContext
from ..data.annotation_objects import GroundTruth, match_ground_truth
from ..data.classes import ClassNames
from ..data.decoding import DecodedImage
from ..data.ground_truth import AnnotationSet, load_annotations
from ..data.image_record import ImageRecord, get_absolute_path
from ..data.image_sources import ImageSource
from ..runtime.model import Model
from ..runtime.threads import map_parallel
from .class_selection import ClassSelection, resolve_class_indices
from .dense_objects import read_class_mask
from .labeling import list_and_record_images, list_images_by_class
from .object_masks import compute_object_masks, is_annotated
from .task_labels import group_by_labels


@dataclass(frozen=True)
class Dataset:
    """`class_indices` are the requested classes. A detector's or segmenter's `annotations` also give `ground_truth`."""

    by_class: dict[int, list[ImageRecord]]
    class_indices: list[int]
    annotations: AnnotationSet | None = None
    ground_truth: GroundTruth | None = None

    def compute_object_masks(
        self, model: Model, class_index: int, images: Sequence[DecodedImage]
    ) -> dict[DecodedImage, np.ndarray]:
        """Return a boolean mask at the input size for each of `images` with an annotated object of `class_index`."""
        if (truth := self.ground_truth) is not None:
            masks = {image: read_class_mask(truth, image, class_index, model.task) for image in images}
            return {image: mask for image, mask in masks.items() if mask.any()}
        return {} if self.annotations is None else compute_object_masks(model, class_index, images, self.annotations)


def load_dataset(
    context: PipelineContext,
    source: ImageSource,
    classes: ClassSelection,
    truth: str | os.PathLike[str] | None,
    *,
    check_accuracy: bool = False,
    requires_labels: bool = False,
) -> Dataset:
    """List and label the images of `source`. A model without labels takes the names in a dense `truth`."""
    context.result.settings["truth_path"] = get_absolute_path(truth)
    if context.model.task != "classification":
        context.result.settings["task"] = context.model.task
    annotations = None if truth is None else load_annotations(truth)
    if annotations is not None and context.model.network.dense_outputs:
        ground_truth = _match_dense_truth(context, source, annotations)
        by_class = group_by_labels(context, ((image, ground_truth.get_classes(image)) for image in ground_truth.images))
        return Dataset(by_class, resolve_class_indices(context, classes), annotations, ground_truth)
    class_indices = resolve_class_indices(context, classes)
    by_class = list_images_by_class(
        context, source, check_accuracy=check_accuracy, classes=class_indices, requires_labels=requires_labels
    )
    images = itertools.chain(*(by_class.get(index, ()) for index in class_indices or by_class))
    if annotations is not None and not any(is_annotated(image, annotations) for image in images):
        raise InputError(f"None of the images is in the ground truth {truth}. Do their file names match?")
    return Dataset(by_class, class_indices, annotations)


def _match_dense_truth(context: PipelineContext, source: ImageSource, annotations: AnnotationSet) -> GroundTruth:
    model, context.result.settings["labels_from"] = context.model, "photos"
    # Class directories name the objects of a ground truth without labels. Others, such as train and val, don't count.
    has_class_directories = isinstance(source, str | os.PathLike) and any(
        model.classes.find_index(name) is not None and not name.isdecimal()
        for name in next(os.walk(source), ("", []))[1]
    )
    records = list_and_record_images(context, source, labeled=has_class_directories)
    truth = match_ground_truth(
        records,
        annotations,
        model.classes,
        context.images.skipped.__setitem__,
        for_segmentation=model.task == "segmentation",
        map_function=map_parallel,
    )
    if truth.mapping.class_names != tuple(map(model.classes.get_name, range(len(model.classes)))):
        context.model = copy.copy(model)
        context.model.classes = ClassNames(truth.mapping.class_names, head=model.network.head)
    return truth
