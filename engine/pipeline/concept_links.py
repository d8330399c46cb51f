"""Ties between an audit's concepts and its slices and rare concepts."""

from collections.abc import Callable, Sequence

import numpy as np

from ...export import Layer
from ..concepts.bank import ConceptBank
from ..concepts.loading import make_bank_loader
from ..context.pipeline_context import PipelineContext
from ..data.decoding import DecodedImage
from ..evaluation.patterns import compute_mark_mask
from ..features.whole_images import WholeImagePass
from ..results.result import StoredResult
from .evaluation_job import MAX_ILLUSTRATED_SLICES, Evaluation, decode_one_per_group
from .false_detections import attribute_false_detections

_TYPICAL_IMAGE_COUNT = 12
_MAX_LACKING_LEVEL = 0.3
_MIN_MARK_OVERLAP = 0.3  # the intersection over union of a rare concept and a region that shows the same thing


def link_concepts(
    context: PipelineContext,
    evaluation: Evaluation,
    result: StoredResult,
    image_pass: WholeImagePass,
    layer: Layer,
    decode_baselines: Callable[[int, int], Sequence[DecodedImage]],
) -> None:
    """Note which significant concepts each slice's typical images lack, and which concept each rare concept is.

    A detector's concepts also get their shares of its false detections. `decode_baselines` takes a class and a count.
    """
    class_results = {
        class_result.index: class_result
        for class_result in (result.ace.classes if result.ace else ())
        if class_result.layer == layer.name and class_result.is_partition
    }
    slices = [
        item
        for item in evaluation.slices or ()
        if item.class_index in class_results and not item.record.error_kind.startswith("false")
    ]
    marks = [item for item in evaluation.rare_concepts if item.class_index in class_results and item.record.significant]
    survey, load_bank = evaluation.survey, make_bank_loader(context, result, layer.name, image_pass)
    for class_result in class_results.values():
        attribute_false_detections(context, evaluation, class_result, load_bank, decode_baselines)
    for item in slices[:MAX_ILLUSTRATED_SLICES]:
        class_result = class_results[item.class_index or 0]
        other_rows = item.other_rows[:: max(len(item.other_rows) // _TYPICAL_IMAGE_COUNT, 1)]
        image_sets = [
            decode_one_per_group(context, survey, rows, _TYPICAL_IMAGE_COUNT) for rows in (item.rows, other_rows)
        ]
        image_sets.append(list(decode_baselines(class_result.index, _TYPICAL_IMAGE_COUNT)))
        levels = _measure_concept_levels(load_bank(class_result), *image_sets)
        pairs = zip(class_result.concepts, levels, strict=True)
        item.record.lacks = [
            concept.name for concept, level in pairs if concept.significant and level < _MAX_LACKING_LEVEL
        ]
    for mark in marks:
        class_result, size = class_results[mark.class_index], context.model.preprocessing.size
        images = decode_one_per_group(context, survey, mark.rows, _TYPICAL_IMAGE_COUNT // 2)
        masks = np.array(load_bank(class_result).compute_masks(images, class_result.label))
        projections = (
            survey.dictionary.project(item.feature_maps[layer.name]) for item in image_pass.stream_features(images)
        )
        mark_masks = np.array([[compute_mark_mask(maps[mark.record.entries], layer, size)] for maps in projections])
        overlaps = (masks & mark_masks).sum(axis=(0, 2, 3)) / (masks | mark_masks).sum(axis=(0, 2, 3))
        if overlaps.max() >= _MIN_MARK_OVERLAP:
            mark.record.concept = class_result.concepts[int(overlaps.argmax())].name


def _measure_concept_levels(
    bank: ConceptBank, images: Sequence[DecodedImage], usual: Sequence[DecodedImage], baselines: Sequence[DecodedImage]
) -> np.ndarray:
    """Return how much of each concept `images` have, where the class's `usual` images have 1 and `baselines` 0.

    Area alone can't tell, since a concept also takes in a background that its class has never shown. So the
    activations under each mask are summed, and projected on the difference between `usual` and `baselines`.
    """
    reader, geometry = bank.embedder.reader, bank.embedder.layer.geometry

    def pool_activations(subset: Sequence[DecodedImage]) -> tuple[np.ndarray, np.ndarray]:
        """Return each concept's mean sum of activations, shape (concept_count, channels), and its mean area."""
        coverage = np.array([geometry.downsample_masks(masks) for masks in bank.compute_masks(subset)])
        feature_maps = np.array(list(reader.stream_feature_maps(subset, ("finding concepts", ""))))
        return np.einsum("nkyx,ncyx->kc", coverage, feature_maps, optimize=True) / len(subset), coverage.sum(
            axis=(2, 3)
        ).mean(axis=0)

    pooled = list(map(pool_activations, (images, usual, baselines)))
    origin = pooled[2][0].sum(axis=0) / pooled[2][1].sum()
    own, typical, baseline = (sums - np.outer(areas, origin) for sums, areas in pooled)
    return np.vecdot(own - baseline, typical - baseline) / np.maximum(np.square(typical - baseline).sum(axis=1), 1e-30)
