"""The paired difference in accuracy between the compared models, on the same unedited images."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...export.errors import InputError
from ..context.image_loader import ImageLoader
from ..context.pipeline_context import PipelineContext
from ..context.run_context import RunContext
from ..data.image_record import ImageRecord
from ..evaluation.patterns import StoredPatterns
from ..features.whole_images import WholeImagePass
from ..localization.pattern_matching import match_patterns
from ..metrics.intervals import compute_grouped_interval
from ..metrics.paired import compute_paired_interval
from ..plurals import join_names
from ..results.comparison import AccuracyRow, RunAccuracy
from ..results.evaluation import ErrorSlice
from ..results.result import SkippedFile
from .models import ModelSet, map_class_indices
from .task_performance import measure_task_rows

logger = logging.getLogger(__name__)

_MAX_IMAGES, _MIN_IMAGES_PER_CLASS = 20_000, 50
_STAGE_NAME = "evaluating"


def compare_performance(models: ModelSet) -> list[AccuracyRow]:
    """Evaluate the first run's labeled images with every model, and return the rows of `Comparison.performance`."""
    runs, first = models.runs, models.runs.results[0]
    is_labeled_audit = first.ace and first.provenance.settings.get("labels_from") != "model"
    has_images = first.performance or is_labeled_audit or first.repair or runs.images is not None
    if not (has_images and 0 in models.by_run and len(models.by_run) > 1):
        return []
    with PipelineContext("compare", models.by_run[0], runs.controls) as context:
        try:
            rows = (_measure_rows if context.model.task == "classification" else measure_task_rows)(context, models)
        except InputError as error:
            logger.warning("Can't compare the accuracies: %s", error)
            models.notes.append(f"Accuracy wasn't compared, because {runs.names[0]} lacks its images (--photos).")
            return []
    runs.skipped.extend(
        SkippedFile(path=path, reason=reason) for path, reason in sorted(context.images.skipped.items())
    )
    return rows


def _measure_rows(context: PipelineContext, models: ModelSet) -> list[AccuracyRow]:
    by_class, result = models.sample_images(context, 0, _MAX_IMAGES).by_class, models.runs.results[0]
    if not by_class or context.result.settings.get("labels_from") == "model":
        return []
    max_count = max(_MAX_IMAGES // len(by_class), _MIN_IMAGES_PER_CLASS)
    if any(len(records) > max_count for records in by_class.values()):
        models.notes.append(f"Accuracy was compared on at most {max_count} images of each class.")
    records = [record for class_records in by_class.values() for record in class_records[:max_count]]
    class_indices = np.array([record.class_index for record in records])
    group_ids = np.array([record.group_id for record in records])
    patterns = StoredPatterns.from_result(result) if result.slices else None
    first_outcomes, in_slice = _evaluate_first_model(context, records, patterns)
    outcomes = {0: first_outcomes}
    for run_index, model in list(models.by_run.items())[1:]:
        class_map = map_class_indices(context.model, model, by_class) if model.task == "classification" else {}
        outcomes[run_index] = _evaluate_model(context.copy_with_model(model), records, class_map)

    def build_row(is_member: np.ndarray, **fields: Any) -> AccuracyRow:
        rows = np.flatnonzero(is_member & ~np.isnan(first_outcomes))
        entries = (_summarize_run(i, item[rows], first_outcomes[rows], group_ids[rows]) for i, item in outcomes.items())
        return AccuracyRow(image_count=len(rows), runs=list(filter(None, entries)), **fields)

    is_multilabel = (
        context.model.classes.is_multilabel
    )  # then a record is one label of an image, so only recall is known
    rows = [] if is_multilabel else [build_row(np.ones(len(records), bool), kind="accuracy")]
    for index in by_class:
        label = context.model.classes.get_name(index)
        rows.append(build_row(class_indices == index, kind="recall", label=label, index=index))
    for item in result.slices or ():
        if item.name in in_slice and not is_multilabel:
            rows.append(
                build_row(
                    in_slice[item.name], kind="slice", **item.model_dump(include={"name", "label", "description"})
                )
            )
    if empty_names := [row.name for row in rows if row.name and not row.runs]:
        first_name = models.runs.names[0]
        models.notes.append(
            f"None of the compared images falls in {join_names(empty_names)}, where {first_name} fails most, so the "
            "accuracies are for easier images. Give some that do with --photos."
        )
    return [row for row in rows if row.runs or row.name]


def _evaluate_first_model(
    context: PipelineContext, records: Sequence[ImageRecord], patterns: StoredPatterns | None
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the outcomes, as `_evaluate_model` does, and the mask of `records` in each slice of `patterns`."""
    model, rows = context.model, {record: row for row, record in enumerate(records)}
    layers = [model.network.resolve_layer(patterns.layer_name)] if patterns else []
    slices = [item for item in patterns.by_name.values() if isinstance(item, ErrorSlice)] if patterns else []
    outcomes, in_slice = np.full(len(records), np.nan), {item.name: np.zeros(len(records), bool) for item in slices}
    stream = WholeImagePass(context, layers).stream_images(context.images.decode_images(records))
    for image, (logits, feature_maps, _) in context.track_items(_STAGE_NAME, stream, total=len(records)):
        row, class_index = rows[image.record], image.record.class_index
        assert class_index is not None
        outcomes[row] = model.get_target(class_index).is_correct(logits)
        for pattern in match_patterns(patterns, image, feature_maps[layers[0].name], model.classes) if patterns else ():
            if pattern.name in in_slice:
                in_slice[pattern.name][row] = True
    return outcomes, in_slice


def _evaluate_model(context: RunContext, records: Sequence[ImageRecord], class_map: Mapping[int, int]) -> np.ndarray:
    """Return 1 for each of `records` that `context.model` gets right, 0 for an error, and NaN if it can't be judged."""
    rows = {record: row for row, record in enumerate(records) if record.class_index in class_map}
    outcomes, images = np.full(len(records), np.nan), ImageLoader(context).decode_images(rows)
    stream = context.model.stream_outputs(images, ["logits"], lambda image: image.pixels)
    for image, outputs in context.track_items(_STAGE_NAME, stream, total=len(rows)):
        target = context.model.get_target(class_map[image.record.class_index or 0])
        outcomes[rows[image.record]] = target.is_correct(outputs["logits"])
    return outcomes


def _summarize_run(
    run_index: int, outcomes: np.ndarray, first_outcomes: np.ndarray, group_ids: np.ndarray
) -> RunAccuracy | None:
    if not (is_judged := ~np.isnan(outcomes)).any():
        return None
    is_correct, is_first_correct, group_ids = (
        outcomes[is_judged] > 0,
        first_outcomes[is_judged] > 0,
        group_ids[is_judged],
    )
    return RunAccuracy(
        run=run_index,
        image_count=len(is_correct),
        accuracy=is_correct.mean(),
        interval=compute_grouped_interval(is_correct, group_ids),
        difference=is_correct.mean() - is_first_correct.mean() if run_index else None,
        difference_interval=compute_paired_interval(is_first_correct, is_correct, group_ids) if run_index else None,
    )
