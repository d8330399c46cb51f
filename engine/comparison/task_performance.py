"""The paired difference between detectors, segmenters or regressors in their own metric, on the same images."""

import itertools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..context.pipeline_context import PipelineContext
from ..data.image_record import ImageRecord, select_one_per_image
from ..evaluation.tasks.base import Units
from ..metrics.bootstrap import ClassScores, ScoreFunction, estimate_class_scores, estimate_differences
from ..pipeline.dataset import Dataset
from ..pipeline.task_evaluation_job import create_task_evaluator
from ..results.comparison import AccuracyKind, AccuracyRow, RunAccuracy
from .models import ModelSet, map_class_indices

_MAX_IMAGES = 20_000
# For each task, the kind of the overall row and that of a class's.
_ROW_KINDS: dict[str, tuple[AccuracyKind, AccuracyKind]] = {
    "detection": ("mean_average_precision", "average_precision"),
    "segmentation": ("mean_iou", "iou"),
    "regression": ("mean_absolute_error", "mean_absolute_error"),
}


class _Scores(NamedTuple):
    """One model's scores for the first model's classes, and their `differences` from that model's."""

    own: ClassScores
    differences: ClassScores | None


def measure_task_rows(context: PipelineContext, models: ModelSet) -> list[AccuracyRow]:
    """Evaluate every model of the task of `context.model`, the first run's, on that run's images."""
    sample, task = models.sample_images(context, 0, _MAX_IMAGES), context.model.task
    records = select_one_per_image(itertools.chain(sample.negative_images, *sample.by_class.values()))
    records = sorted(records, key=lambda record: context.hash_with_seed(record.digest))[:_MAX_IMAGES]
    if not records or (sample.dataset.ground_truth is None and records[0].target_values is None):
        models.notes.append("The models' scores weren't compared, for lack of images with a ground truth (--truth).")
        return []
    first, records = _evaluate_model(context, sample.dataset, records)
    group_count, class_count = len({record.group_id for record in records}), len(context.model.classes)
    scores = {0: _Scores(estimate_class_scores(first, group_count, context.create_rng("scores")), None)}
    for run_index, model in list(models.by_run.items())[1:]:
        with PipelineContext("compare", model, models.runs.controls) as other:
            dataset = models.load_dataset(other, 0) if model.task == task else Dataset({}, [])
            by_name = {x.name: x for x in itertools.chain(other.images.negative_images, *dataset.by_class.values())}
            if any(record.name not in by_name for record in records):
                models.notes.append(f"{models.runs.names[run_index]} can't be scored on the same images and labels.")
                continue
            own_records = [replace(by_name[x.name], digest=x.digest, merged_group_id=x.group_id) for x in records]
            class_map = map_class_indices(context.model, other.model, range(class_count))
            function = _select_classes(_evaluate_model(other, dataset, own_records)[0], class_map, class_count)
        scores[run_index] = _Scores(
            estimate_class_scores(function, group_count, context.create_rng("scores")),
            estimate_differences(first, function, group_count, context.create_rng("differences")),
        )
    return _build_rows(context, scores, records)


def _evaluate_model(
    context: PipelineContext, dataset: Dataset, records: Sequence[ImageRecord]
) -> tuple[ScoreFunction, list[ImageRecord]]:
    """Return the score function of `context.model` on those of `records` that can be decoded, and those records."""
    evaluator, parts, decoded = create_task_evaluator(context, dataset.ground_truth, ()), list[Units](), []
    images, names = context.images.decode_images(records), ["logits", *evaluator.output_names]
    stream = context.model.stream_outputs(images, names, operator.attrgetter("pixels"))
    for image, outputs in context.track_items("evaluating", stream, total=len(records)):
        parts.append(evaluator.evaluate_image(image, outputs))
        decoded.append(image.record)
    if not decoded:
        raise context.images.make_unreadable_error()
    indices: dict[str, int] = {}
    groups = [indices.setdefault(record.group_id, len(indices)) for record in decoded]
    return evaluator.build_score_function(Units.concatenate(parts), np.repeat(groups, list(map(len, parts)))), decoded


def _select_classes(function: ScoreFunction, class_map: Mapping[int, int], class_count: int) -> ScoreFunction:
    """Return `function` for the first model's classes, with NaN for those that `class_map` lacks."""
    rows = np.array([class_map.get(index, -1) for index in range(class_count)])
    return lambda *weights: np.where(rows[:, None, None] < 0, np.nan, function(*weights)[rows])


def _build_rows(
    context: PipelineContext, scores: Mapping[int, _Scores], records: Sequence[ImageRecord]
) -> list[AccuracyRow]:
    """Return the overall row, then one for each class. A model that lacks a class has no overall figure."""
    (overall_kind, class_kind), indices = (
        _ROW_KINDS[context.model.task],
        np.flatnonzero(~np.isnan(scores[0].own.values)),
    )
    is_regression = context.model.task == "regression"

    def build_entry(run_index: int, index: int | None, image_count: int) -> RunAccuracy | None:
        own, differences = scores[run_index]
        if np.isnan(own.values[indices if index is None else index]).any():
            return None
        (value, interval), (difference, difference_interval) = (
            (None, None)
            if x is None
            else (x.mean, x.mean_interval)
            if index is None
            else (x.values[index], x.intervals[index].tolist())
            for x in (own, differences)
        )
        if index is None:  # a segmenter may predict further classes, which the first model's mean doesn't count
            value = own.values[indices].mean()
        return RunAccuracy.model_validate(
            {"run": run_index, "image_count": image_count, "accuracy": value, "interval": interval}
            | {"difference": difference, "difference_interval": difference_interval}
        )

    rows = []
    for index in (None, *indices.tolist()):
        count = len(records) if index is None or is_regression else sum(index in x.class_indices for x in records)
        entries = list(filter(None, (build_entry(run_index, index, count) for run_index in scores)))
        label, kind = (None, overall_kind) if index is None else (context.model.classes.get_name(index), class_kind)
        rows.append(AccuracyRow(kind=kind, label=label, index=index, image_count=count, runs=entries))
    return rows
