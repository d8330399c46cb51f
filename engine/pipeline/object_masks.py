"""Matching of ground-truth objects to a class or concept, and their masks in the model's input."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from ...export.errors import InputError
from ..data.annotation_objects import rasterize_boxes, transform_boxes_to_input, warp_to_input
from ..data.decoding import DecodedImage
from ..data.ground_truth import Annotation, AnnotationSet
from ..data.hierarchy import load_hierarchy
from ..data.hierarchy_graph import normalize_name
from ..data.image_record import ImageRecord
from ..runtime.model import Model


def is_annotated(image: ImageRecord, annotations: AnnotationSet) -> bool:
    return isinstance(image.source, Path) and image.source in annotations


def compute_object_masks(
    model: Model, class_index: int, images: Sequence[DecodedImage], annotations: AnnotationSet
) -> dict[DecodedImage, np.ndarray]:
    """Return a boolean mask at the input size for each image that has an object of `class_index`.

    An annotation without a mask contributes the union of its boxes.
    """

    def get_annotation(image: DecodedImage, label_filter: Collection[str] | None) -> Annotation | None:
        source = image.record.source
        return annotations.read_annotation(source, image.size, label_filter) if isinstance(source, Path) else None

    unfiltered = filter(None, (get_annotation(image, None) for image in images))
    labels = {label for annotation in unfiltered for label in annotation.labels if label}
    class_labels = select_matching_labels([model.classes.get_name(class_index)], [class_index], labels, model)
    matches = ((image, get_annotation(image, class_labels)) for image in images)
    return {image: _rasterize_annotation(annotation, image) for image, annotation in matches if annotation}


def _rasterize_annotation(annotation: Annotation, image: DecodedImage) -> np.ndarray:
    """Return the mask of `annotation`, or else its boxes, in the coordinates of `image.pixels`."""
    if annotation.mask is not None:
        return warp_to_input(annotation.mask, image)
    return rasterize_boxes(transform_boxes_to_input(annotation.boxes, image).round(), image.pixels.shape[:2])


def select_matching_labels(
    names: Sequence[str], classes: Collection[int], labels: Collection[str], model: Model
) -> set[str]:
    """Return the annotation `labels` that equal one of a concept's `names` or cover one of its `classes`.

    Labels that the hierarchy can't resolve match only if no other label is a known mismatch. A dataset of
    bird species or lesions is thus used whole, but a potted plant among dogs and chairs is not an animal.
    """
    hierarchy = load_hierarchy(None, model.network.labels, model.network.synsets, model.classes.find_index)

    def match_label(label: str) -> bool | None:
        if normalize_name(label) in map(normalize_name, names):
            return True
        if label.isdigit():  # an id of the dataset, not a class index of the model
            return None
        try:
            return not hierarchy.find_concept(label).class_indices.isdisjoint(classes)
        except InputError:
            return None

    matches = {label: match_label(label) for label in labels}
    has_mismatch = False in matches.values()
    return {label for label, is_match in matches.items() if is_match or (is_match is None and not has_mismatch)}
