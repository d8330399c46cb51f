"""Attribution shares of one run's discovered concepts, measured on the model of every compared run."""

import logging
from collections.abc import Mapping
from itertools import islice

import numpy as np

from ...export.errors import InputError
from ..concepts.loading import get_discovered_classes, make_bank_loader
from ..context.pipeline_context import PipelineContext
from ..data.decoding import DecodedImage
from ..data.image_record import ImageRecord
from ..data.splits import interleave
from ..plurals import format_count, join_names
from ..report.result import Result
from ..results.comparison import RunShare, ShareRow
from ..results.concepts import ClassResult
from .concept_sample import ConceptSample, sample_concepts
from .models import ModelSet, map_class_indices
from .share_measurement import ModelEvaluator

logger = logging.getLogger(__name__)

_IMAGES_PER_CLASS = 32
_MAX_OTHER_IMAGES, _MAX_OTHER_CLASSES = 72, 12
_MAX_THUMBNAILS = 30


def compare_shares(models: ModelSet) -> list[ShareRow]:
    """Measure the concepts of the first run that discovered any on every model. Sort by descending range of shares."""
    runs = models.runs
    if (source_index := runs.find_source_index()) is None or source_index not in models.by_run:
        return []
    try:
        with PipelineContext("compare", models.by_run[source_index], runs.controls) as context:
            rows = _measure_rows(context, models, source_index)
    except InputError as error:
        name = runs.names[source_index]
        logger.warning("Can't measure the shares of %s: %s", name, error)
        models.notes.append(f"No shares were measured, because {name} lacks its examples or its images (--photos).")
        return []
    rows.sort(key=lambda row: -max(shares := [entry.share or 0 for entry in row.runs]) + min(shares))
    for rank, row in enumerate(rows):
        row.picture = runs.copy_thumbnail(source_index, row.picture) if rank < _MAX_THUMBNAILS else None
    return rows


def _measure_rows(context: PipelineContext, models: ModelSet, source_index: int) -> list[ShareRow]:
    """Return a row for each concept at the last layer of run `source_index`."""
    result = models.runs.results[source_index]
    class_results, rows, unmeasured = get_discovered_classes(result), [], []
    by_class, negative_images, _ = models.sample_images(context, source_index, 4 * _IMAGES_PER_CLASS)
    load_bank = make_bank_loader(context, result, class_results[-1].layer)
    for class_result in (item for item in class_results if item.layer == class_results[-1].layer):
        class_images, other_images, baselines = _decode_images(context, result, class_result, by_class, negative_images)
        if not (class_images and baselines):
            unmeasured.append(class_result.label)
            continue
        sample = sample_concepts(result, class_result, load_bank(class_result), class_images, other_images or baselines)
        entries_by_run = _evaluate_models(context, models, source_index, sample, baselines, by_class)
        areas = np.mean([masks.mean(axis=(1, 2)) for masks in sample.masks], axis=0)
        rows += [
            ShareRow(
                concept=item.concept.name,
                found_in=source_index,
                **class_result.model_dump(include={"label", "index", "layer"}),
                words=item.concept.words,
                area=np.mean([donor.mask for donor in item.donors]) if item.missing_rows else area,
                photos=len(class_images),
                found_count=item.found_count,
                pasted_count=len(item.pasted_rows),
                runs=entries,
                picture=item.concept.context_picture,
            )
            for item, area, *entries in zip(sample.concepts, areas, *entries_by_run, strict=True)
        ]
    if unmeasured:
        models.notes.append(f"No shares were measured for {join_names(unmeasured)}, for lack of images (--photos).")
    if rows and len(by_class) - 1 > _MAX_OTHER_CLASSES:
        other_classes = format_count(len(by_class) - 1, "other class")
        models.notes.append(f"A concept's groups cover the {_MAX_OTHER_CLASSES} largest of the {other_classes}.")
    return rows


def _decode_images(
    context: PipelineContext,
    result: Result,
    class_result: ClassResult,
    by_class: Mapping[int, list[ImageRecord]],
    negative_images: list[ImageRecord],
) -> tuple[list[DecodedImage], list[DecodedImage], list[DecodedImage]]:
    """Return images of the class, images of the other classes for their groups, and baseline images."""
    loader, label, cache = context.images, class_result.label, {}
    others = [
        [item for item in records if class_result.index not in item.class_indices] for records in by_class.values()
    ]
    others = list(filter(None, others))
    baselines = list(islice(interleave([*others, negative_images]), 2 * _IMAGES_PER_CLASS))
    if random_path := result.provenance.settings.get("random_path"):
        baselines = loader.sample_unique_images(loader.list_images(random_path, labeled=False), _IMAGES_PER_CLASS)
    largest = sorted(others, key=len, reverse=True)[:_MAX_OTHER_CLASSES]
    count = min(_MAX_OTHER_IMAGES // max(len(largest), 1), _IMAGES_PER_CLASS)
    class_records = _sort_held_out_first(result, class_result, by_class.get(class_result.index, []))
    return (
        loader.decode_first_images(class_records, _IMAGES_PER_CLASS, label),
        [image for records in largest for image in loader.decode_first_images(records, count, label, cache)],
        loader.decode_first_images(baselines, _IMAGES_PER_CLASS, label, cache),
    )


def _evaluate_models(
    context: PipelineContext,
    models: ModelSet,
    source_index: int,
    sample: ConceptSample,
    baselines: list[DecodedImage],
    by_class: Mapping[int, list[ImageRecord]],
) -> list[list[RunShare]]:
    """Return the entries of the concepts of `sample` for each model that has their class."""
    source, performance = context.model, models.runs.results[source_index].performance
    expected_indices = sorted({*by_class, *(item.index for item in (performance.classes if performance else ()))})
    entries_by_run = []
    for run_index, model in models.by_run.items():
        class_map = map_class_indices(source, model, by_class)
        if sample.images[0].record.class_index in class_map:
            evaluator = ModelEvaluator(context.copy_with_model(model), source, sample, class_map)
            entries_by_run.append(entries := evaluator.evaluate_concepts(run_index, baselines))
            for entry in entries:
                entry.caveat = entry.caveat or models.describe_unknown_fit(run_index, source_index)
                entry.missing_classes = [source.classes.get_name(i) for i in expected_indices if i not in class_map]
    return entries_by_run


def _sort_held_out_first(result: Result, class_result: ClassResult, images: list[ImageRecord]) -> list[ImageRecord]:
    """Return `images` with the discovery split and its groups last, since the concepts were fitted on those."""
    digests = set(result.arrays.get(f"{class_result.cells}/photos", ()))
    group_ids = {image.group_id for image in images if image.digest in digests}
    return sorted(images, key=lambda image: image.group_id in group_ids)
