"""The removal test: whether the model still predicts a class once its annotated object is gone."""

import itertools
from collections.abc import Collection, Sequence

import numpy as np

from ..attribution.counterfactuals import remove_region, sample_control_mask
from ..attribution.logits import compute_logits
from ..context.pipeline_context import PipelineContext
from ..data.decoding import DecodedImage
from ..data.ground_truth import AnnotationSet
from ..evaluation.survey import Survey
from ..metrics.hypotheses import compute_fisher_p_value
from ..results.evaluation import ObjectRemoval
from .object_masks import compute_object_masks, is_annotated

_MAX_IMAGE_COUNT = 24  # of each class, and of all the classes that weren't asked for together
_MAX_OBJECT_AREA = 0.9


def measure_object_removals(
    context: PipelineContext,
    survey: Survey,
    annotations: AnnotationSet,
    class_indices: Collection[int],
    normal_index: int | None,
) -> dict[int, ObjectRemoval]:
    """Return the test of each of `class_indices` that has objects in `annotations`.

    An object is filled from an image of the class `normal_index` if there is one, and is inpainted otherwise.
    """
    is_normal = survey.class_indices == normal_index
    fill_rows = survey.select_one_per_group(np.flatnonzero(is_normal & ~survey.is_error))[:_MAX_IMAGE_COUNT]
    fills = list(context.images.decode_images(survey.records[row] for row in fill_rows))
    is_eligible = np.array([is_annotated(record, annotations) for record in survey.records]) & ~is_normal
    is_requested = np.isin(survey.class_indices, list(class_indices))
    subsets = [is_eligible & (survey.class_indices == index) for index in class_indices] + [is_eligible & ~is_requested]
    rows = np.concatenate([survey.select_one_per_group(np.flatnonzero(mask))[:_MAX_IMAGE_COUNT] for mask in subsets])
    predictions = {
        index: _predict_edited_images(context, survey, rows[survey.class_indices[rows] == index], annotations, fills)
        for index in np.unique(survey.class_indices[rows]).tolist()
    }
    removals = {}
    for index, own in predictions.items():
        if index not in class_indices or not len(own):
            continue
        others = [table[:, 1] for other_index, table in predictions.items() if other_index != index]
        other_predictions = np.concatenate([*others, survey.predictions[is_normal]])
        if not len(other_predictions):
            other_predictions = survey.predictions[survey.class_indices != index]
        is_predicted = np.concatenate([own[:, 1], other_predictions]) == index
        recall, recall_without_object, recall_without_control = (own == index).mean(axis=0)
        removals[index] = ObjectRemoval(
            image_count=len(own),
            recall=recall,
            recall_without_object=recall_without_object,
            recall_without_control=recall_without_control,
            other_rate=is_predicted[len(own) :].mean() if len(other_predictions) else None,
            p=compute_fisher_p_value(np.arange(len(is_predicted)) < len(own), is_predicted),
        )
    return removals


def _predict_edited_images(
    context: PipelineContext,
    survey: Survey,
    rows: np.ndarray,
    annotations: AnnotationSet,
    fills: Sequence[DecodedImage],
) -> np.ndarray:
    """Return the predictions for one class's `rows`, shape (image_count, 3): unedited, without object, control."""
    class_index = int(survey.class_indices[rows[0]])
    unedited = {survey.records[row]: survey.predictions[row] for row in rows}
    masks = compute_object_masks(context.model, class_index, list(context.images.decode_images(unedited)), annotations)
    images = [image for image, mask in masks.items() if 0 < mask.mean() <= _MAX_OBJECT_AREA]
    if not images:
        return np.empty((0, 3), int)

    def render_edit(item: tuple[int, bool]) -> np.ndarray:
        image, is_control = images[item[0]], item[1]
        mask = masks[image]
        if is_control:
            mask = sample_control_mask(mask, context.create_rng("removal control", image.record.digest))
        return remove_region(image.pixels, mask, fills[item[0] % len(fills)].pixels if fills else None)

    items = list(itertools.product(range(len(images)), (False, True)))
    stage = "removing the object", context.model.classes.get_name(class_index)
    logits = compute_logits(context, items, render_edit, stage)
    edited = np.reshape(list(map(context.model.get_target(class_index).predict_class, logits)), (-1, 2))
    return np.column_stack([[unedited[image.record] for image in images], edited])
