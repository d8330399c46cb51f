"""The concepts that a detector's false detections rest on."""

import operator
from collections.abc import Callable, Sequence

import numpy as np

from ..attribution.pasting import pair_with_baselines, sample_model_shapley_values
from ..concepts.bank import ConceptBank
from ..context.pipeline_context import PipelineContext
from ..data.decoding import DecodedImage
from ..results.concepts import ClassResult
from ..runtime.dense_outputs import compute_anchor_weights
from .evaluation_job import Evaluation

_MIN_DETECTION_COUNT, _MAX_DETECTION_COUNT = 3, 10


def attribute_false_detections(
    context: PipelineContext,
    evaluation: Evaluation,
    class_result: ClassResult,
    load_bank: Callable[[ClassResult], ConceptBank],
    decode_baselines: Callable[[int, int], Sequence[DecodedImage]],
) -> None:
    """Set each concept's share of the evidence for the class's most confident false detections, one from each group."""
    if (units := evaluation.units) is None or context.model.task != "detection":
        return
    model, survey, class_index = context.model, evaluation.survey, class_result.index
    rows = np.flatnonzero(
        (evaluation.error_kinds == "false_detections") & units.is_error & (units.class_indices == class_index)
    )
    rows = survey.select_one_per_group(rows[np.argsort(units.scores[rows], kind="stable")])[:_MAX_DETECTION_COUNT]
    if len(rows) < _MIN_DETECTION_COUNT or not class_result.concepts:
        return
    boxes = {survey.records[row]: units.boxes[row] for row in rows}
    images = list(context.images.decode_images(boxes))
    stream = model.stream_outputs(images, model.network.dense_outputs, operator.attrgetter("pixels"), quick_start=True)
    weights = {
        image.record: compute_anchor_weights(
            outputs["dense_logits"][class_index], outputs["boxes"], boxes[image.record]
        )
        for image, outputs in stream
    }
    pairs = pair_with_baselines(images, decode_baselines(class_index, len(images)), weights)
    masks = load_bank(class_result).compute_masks(images, class_result.label)
    totals = sample_model_shapley_values(context, class_index, pairs, masks, "false detections").shapley_values.sum(
        axis=0
    )
    if totals.sum() > 0:
        class_result.false_detection_count = len(images)
        for concept, total in zip(class_result.concepts, totals, strict=True):
            concept.false_detection_share = float(total / totals.sum())
