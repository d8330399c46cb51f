"""The pass over all images for a detector, a segmenter, a regressor or a multi-label classifier."""

import heapq
import itertools
import operator
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ...export import Layer
from ..context.pipeline_context import PipelineContext
from ..context.run_context import RunContext
from ..data.annotation_objects import GroundTruth
from ..data.decoding import DecodedImage
from ..data.image_record import ImageRecord, select_one_per_image
from ..data.image_sources import ImageSource
from ..evaluation.slices import FeatureSet, find_slices
from ..evaluation.survey import Survey, survey_images
from ..evaluation.tasks.base import TaskEvaluator, Units, list_absent_classes
from ..evaluation.tasks.detection import DetectionEvaluator
from ..evaluation.tasks.labels import LabelSetEvaluator
from ..evaluation.tasks.regression import RegressionEvaluator
from ..evaluation.tasks.segmentation import SegmentationEvaluator
from ..features.whole_images import ImageFeatures, WholeImagePass, check_finite
from .dataset import Dataset
from .evaluation_job import Evaluation, EvaluationJob

_NO_CLASS = -1  # the prediction of a unit that is an error
_MAX_ABSENCE_IMAGES = 5000  # each has a unit for every class that it lacks


def create_evaluation_job(
    context: PipelineContext, layer: Layer, dataset: Dataset, sample: Iterable[ImageRecord], normal_index: int | None
) -> EvaluationJob:
    """Return the job for the model's task. The arguments are those of `EvaluationJob`."""
    is_single_label = context.model.task == "classification" and not context.model.classes.is_multilabel
    return (EvaluationJob if is_single_label else TaskEvaluationJob)(context, layer, dataset, sample, normal_index)


def create_task_evaluator(
    context: RunContext, truth: GroundTruth | None, class_indices: Collection[int]
) -> TaskEvaluator:
    """Return the evaluator for the model's task. Without `truth`, images are labeled with `class_indices`."""
    if truth is not None:
        return (DetectionEvaluator if context.model.task == "detection" else SegmentationEvaluator)(context, truth)
    if context.model.task == "regression":
        return RegressionEvaluator(context, range(len(context.model.classes)))
    return LabelSetEvaluator(context, class_indices)


class TaskEvaluationJob(EvaluationJob):
    """Reads every image once, whatever its classes. The survey that it returns has a row for each unit."""

    def run_pass(
        self,
        source: ImageSource,
        image_pass: WholeImagePass,
        shared_images: Sequence[ImageRecord] = (),
        shared_stream: Iterable[tuple[DecodedImage, ImageFeatures]] = (),
    ) -> Evaluation:
        context, parts = self._context, list[Units]()
        self._evaluator = create_task_evaluator(context, self._dataset.ground_truth, self._dataset.by_class)
        survey = survey_images(context, self._layer, self._stream_images(parts, shared_images, shared_stream))
        context.result.arrays |= survey.dictionary.to_arrays()
        if context.result.settings.get("labels_from") == "model":
            return Evaluation(survey)
        image_rows = np.repeat(np.arange(len(parts)), list(map(len, parts)))
        units = self._evaluator.finish_units(Units.concatenate(parts))
        performance = self._evaluator.compute_performance(units, image_rows, survey.group_ids, self._names)
        units, image_rows, kinds = self._select_slice_units(survey, units, image_rows)
        self._units, predictions = units, np.where(units.is_error, _NO_CLASS, units.class_indices)
        survey = survey.select_rows(image_rows, units.class_indices, predictions, units.scores)
        # Any feature of an image that goes with its class would tell false detections from true ones.
        feature_sets = [
            item._replace(values=np.where(kinds[:, None] == "false_detections", np.nan, item.values))
            for item in self._list_feature_sets(source, survey)
        ]
        feature_sets.append(FeatureSet("attribute", units.sizes[:, None], _describe_size))
        slices = find_slices(context, survey, feature_sets, self._names | {_NO_CLASS: ""}, self._class_indices, kinds)
        for item in slices if context.model.task == "regression" else ():
            item.record.mean_absolute_error = -float(units.scores[item.rows].mean())
            item.record.other_mean_absolute_error = -float(units.scores[item.other_rows].mean())
        self._illustrate_slices(survey, slices)
        return Evaluation(survey, performance, slices, units=units, error_kinds=kinds)

    def find_rare_concepts(
        self, evaluation: Evaluation, image_pass: WholeImagePass, class_indices: Iterable[int]
    ) -> dict[str, float]:
        """Search only a classifier's images: a pasted mark can't show what it adds to one object or to a value."""
        if self._context.model.task != "classification":
            return {}
        survey = evaluation.survey
        if evaluation.error_kinds is not None:
            survey = survey.select_rows(np.flatnonzero(evaluation.error_kinds == "misses"))
        labels = Evaluation(survey)
        min_prevalences = super().find_rare_concepts(labels, image_pass, class_indices)
        evaluation.rare_concepts = labels.rare_concepts
        return min_prevalences

    def _select_slice_units(
        self, survey: Survey, units: Units, image_rows: np.ndarray
    ) -> tuple[Units, np.ndarray, np.ndarray]:
        """Return the units to search for slices, the row of each one's image in `survey`, and its kind of error."""
        is_kept = ~units.is_prediction | isinstance(self._evaluator, DetectionEvaluator)
        absent_units, absent_rows = list_absent_classes(units, image_rows, survey.records[:_MAX_ABSENCE_IMAGES])
        kinds = np.where(units.is_prediction, "false_detections", self._evaluator.error_kind)[is_kept]
        kinds = np.concatenate([kinds, np.full(len(absent_rows), "false_positives")])
        image_rows = np.concatenate([image_rows[is_kept], absent_rows])
        # The slice test may take each group's first unit, which must not depend on the order of the annotations.
        order = np.lexsort([self._context.create_rng("units").random(len(image_rows)), image_rows])
        return (
            Units.concatenate([units.select_rows(is_kept), absent_units]).select_rows(order),
            image_rows[order],
            kinds[order],
        )

    def _select_images(self, sample: Iterable[ImageRecord]) -> list[ImageRecord]:
        records = itertools.chain(self._context.images.negative_images, *self._dataset.by_class.values())
        return select_one_per_image(records)

    def _stream_images(
        self,
        parts: list[Units],
        shared_images: Sequence[ImageRecord],
        shared_stream: Iterable[tuple[DecodedImage, ImageFeatures]],
    ) -> Iterator[tuple[DecodedImage, ImageFeatures]]:
        """Yield each image once with its features, in order of digest, and append its units to `parts`."""
        context, layer, activation_name = self._context, self._layer, f"activation:{self._layer.name}"
        has_labels, shared_names = (
            context.result.settings.get("labels_from") != "model",
            {x.name for x in shared_images},
        )

        def stream_other_images() -> Iterator[tuple[DecodedImage, ImageFeatures]]:
            if others := [record for record in self._images if record.name not in shared_names]:
                names = ["logits", activation_name, *self._evaluator.output_names]
                images = context.images.decode_images(others)
                for image, outputs in context.model.stream_outputs(images, names, operator.attrgetter("pixels")):
                    feature_map = check_finite(layer.to_feature_map(outputs[activation_name][None])[0], layer)
                    yield image, ImageFeatures(outputs["logits"], {layer.name: feature_map}, outputs)

        # HINT reads an image once for each of its classes.
        unique = (next(items) for _, items in itertools.groupby(shared_stream, lambda item: item[0].record.name))
        stream = heapq.merge(unique, stream_other_images(), key=lambda item: item[0].record.digest)
        for image, (logits, feature_maps, outputs) in context.track_items(
            "evaluating", stream, total=len(self._images)
        ):
            if has_labels:
                parts.append(self._evaluator.evaluate_image(image, {**(outputs or {}), "logits": logits}))
            yield image, ImageFeatures(logits.copy(), feature_maps)

    def _draw_example(self, image: DecodedImage, row: int) -> DecodedImage:
        pixels = self._evaluator.draw_unit(image, int(self._units.class_indices[row]), self._units.boxes[row])
        return replace(image, pixels=pixels, record=replace(image.record, digest=f"{image.record.digest}/{row}"))


def _describe_size(_: int, is_above: bool, threshold: float) -> str:
    return f"that are {'larger' if is_above else 'smaller'} than {threshold:.0f} pixels in size"
