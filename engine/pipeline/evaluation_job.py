"""The pass over all images that `evaluate` is and every audit opens with, and the sections that follow from it."""

import heapq
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from ...export import Layer
from ..concepts.examples import store_images
from ..context.pipeline_context import PipelineContext
from ..data.decoding import DecodedImage
from ..data.image_record import ImageRecord, subtract_images
from ..data.image_sources import ImageSource
from ..data.image_table import to_image_table
from ..evaluation.columns import encode_columns
from ..evaluation.object_features import compute_object_features
from ..evaluation.performance import compute_performance
from ..evaluation.rare_concepts import MIN_IMAGE_COUNT, FoundMark, RareConceptFinder
from ..evaluation.slices import ConfirmedSlice, FeatureSet, find_slices, list_feature_sets, rank_slices
from ..evaluation.survey import Survey, survey_images
from ..evaluation.tasks.base import Units
from ..features.sharding import omit_sharded_images
from ..features.whole_images import ImageFeatures, WholeImagePass
from ..results.concepts import StoredImage
from ..results.evaluation import ErrorSlice, LabelConflict, Performance
from ..runtime.batching import SHORT_JOB_THRESHOLD
from .dataset import Dataset
from .object_removal import measure_object_removals

_EXAMPLE_COUNT, _MAX_EXAMPLE_HEIGHT = 12, 224
MAX_ILLUSTRATED_SLICES = 30


@dataclass
class Evaluation:
    """`performance` and `slices` are None if the images have no labels."""

    survey: Survey
    performance: Performance | None = None
    slices: list[ConfirmedSlice] | None = None
    rare_concepts: list[FoundMark] = field(default_factory=list)
    units: Units | None = None
    """What the rows of `survey` are, unless they are the images of a single-label classifier."""
    error_kinds: np.ndarray | None = None

    @property
    def slice_records(self) -> list[ErrorSlice] | None:
        return None if self.slices is None else [item.record for item in self.slices]


class EvaluationJob:
    """Evaluates all images of the requested classes, by default all, and the `sample` of the others' images."""

    def __init__(
        self,
        context: PipelineContext,
        layer: Layer,
        dataset: Dataset,
        sample: Iterable[ImageRecord],
        normal_index: int | None = None,
    ) -> None:
        self._context, self._layer, self._dataset, self._normal_index = context, layer, dataset, normal_index
        self._class_indices = list(dataset.class_indices or dataset.by_class)
        self._sampled_indices = dataset.by_class.keys() - self._class_indices
        self._images = sorted(context.images.identify_images(self._select_images(sample)), key=_get_order)
        labels = [context.model.classes.get_name(index) for index in range(len(context.model.classes))]
        counts = Counter(labels)
        self._names = {index: name if counts[name] == 1 else f"{name} ({index})" for index, name in enumerate(labels)}

    def run_pass(
        self,
        source: ImageSource,
        image_pass: WholeImagePass,
        shared_images: Sequence[ImageRecord] = (),
        shared_stream: Iterable[tuple[DecodedImage, ImageFeatures]] = (),
    ) -> Evaluation:
        """Read each image once. `shared_stream` yields the `shared_images`, which HINT reads, in order of digest."""
        context, others = self._context, subtract_images(self._images, shared_images)
        if shared_images and len(others) > SHORT_JOB_THRESHOLD:  # enough to repay a graph without the backward pass
            image_pass = WholeImagePass(context, [self._layer])
        others = omit_sharded_images(others)
        streams = shared_stream, image_pass.stream_images(context.images.decode_images(others))
        stream = heapq.merge(*streams, key=lambda item: _get_order(item[0].record))
        total = len(shared_images) + len(others)
        survey = survey_images(context, self._layer, context.track_items("evaluating", stream, total=total), others)
        context.result.arrays |= survey.dictionary.to_arrays()
        if context.result.settings.get("labels_from") == "model":
            return Evaluation(survey)
        feature_sets = self._list_feature_sets(source, survey)
        if self._dataset.annotations is not None:
            feature_sets.append(compute_object_features(survey, self._dataset.annotations))
        slices = find_slices(context, survey, feature_sets, self._names, self._class_indices)
        if (
            normal_index := self._normal_index
        ) is not None:  # confusions among defects would hide where they are missed
            predictions = np.where(survey.predictions == normal_index, normal_index, survey.class_indices)
            abnormal, kinds = set(self._class_indices) - {normal_index}, np.full(len(predictions), "misses")
            misses = find_slices(
                context, replace(survey, predictions=predictions), feature_sets, self._names, sorted(abnormal), kinds
            )
            slices = rank_slices(slices + misses, survey.is_error)
        self._illustrate_slices(survey, slices)
        return Evaluation(survey, self._measure_performance(survey), slices)

    def find_rare_concepts(
        self, evaluation: Evaluation, image_pass: WholeImagePass, class_indices: Iterable[int]
    ) -> dict[str, float]:
        """Add the rare concepts of `class_indices` to `evaluation`. Return each one's least detectable prevalence."""
        survey, min_prevalences = evaluation.survey, {}
        finder = RareConceptFinder(
            self._context,
            survey,
            image_pass,
            self._layer,
            self._normal_index,
            partial(self._dataset.compute_object_masks, self._context.model),
        )
        fitting_counts = Counter(survey.class_indices[: survey.fitting_count].tolist())
        for index in class_indices:
            if fitting_counts[index] and (marks := finder.find_concepts(index, self._names[index])) is not None:
                evaluation.rare_concepts += marks
                min_prevalences[self._names[index]] = min(MIN_IMAGE_COUNT / fitting_counts[index], 1)
        evaluation.rare_concepts.sort(key=lambda mark: (not mark.record.significant, -mark.record.effect))
        return min_prevalences

    def _select_images(self, sample: Iterable[ImageRecord]) -> list[ImageRecord]:
        images = [image for index in self._class_indices for image in self._dataset.by_class.get(index, ())]
        return images + list({image for image in sample if image.class_index in self._sampled_indices})

    def _list_feature_sets(self, source: ImageSource, survey: Survey) -> list[FeatureSet]:
        feature_sets = list_feature_sets(survey)
        if (table := to_image_table(source)) is not None:
            columns = table.read_other_columns(self._context.model.classes, [record.name for record in survey.records])
            feature_sets += filter(None, [encode_columns(columns)])
        return feature_sets

    def _measure_performance(self, survey: Survey) -> Performance:
        performance = compute_performance(survey, self._names, self._sampled_indices, self._normal_index)
        for copies in self._context.images.list_label_conflicts(survey.records):
            labels = [self._names[image.class_index or 0] for image in copies]
            performance.label_conflicts.append(LabelConflict(labels=labels, paths=[image.name for image in copies]))
        if self._dataset.annotations is not None:
            removals = measure_object_removals(
                self._context, survey, self._dataset.annotations, self._class_indices, self._normal_index
            )
            for item in performance.classes:
                item.object_removal = removals.get(item.index)
        return performance

    def _illustrate_slices(self, survey: Survey, slices: Sequence[ConfirmedSlice]) -> None:
        for item in slices[:MAX_ILLUSTRATED_SLICES]:
            others = item.other_rows[: len(item.other_rows) // 2 + 1]
            item.record.examples = self._store_examples(survey, item.rows)
            item.record.other_examples = self._store_examples(survey, others[:: max(len(others) // _EXAMPLE_COUNT, 1)])

    def _store_examples(self, survey: Survey, rows: np.ndarray) -> list[StoredImage]:
        record_rows = {survey.records[row]: row for row in survey.select_one_per_group(rows)[:_EXAMPLE_COUNT]}
        images = self._context.images.decode_images(record_rows)
        examples = [self._draw_example(image, record_rows[image.record]) for image in images]
        return store_images(self._context.result.thumbnails, examples, _MAX_EXAMPLE_HEIGHT)

    def _draw_example(self, image: DecodedImage, row: int) -> DecodedImage:
        """Return `image` as it is shown for the survey's `row`."""
        return image


def decode_one_per_group(context: PipelineContext, survey: Survey, rows: np.ndarray, count: int) -> list[DecodedImage]:
    """Decode the first `count` of `rows` that belong to different groups."""
    return list(context.images.decode_images(survey.records[row] for row in survey.select_one_per_group(rows)[:count]))


def _get_order(image: ImageRecord) -> tuple[str, int]:
    return image.digest, image.class_index or 0
