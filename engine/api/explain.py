"""Per-image explanations in terms of the concepts that a source run discovered."""

import functools
from typing import Any, Unpack

from ..attribution.local import draw_explanation, explain_images, rank_images
from ..concepts.bank import ConceptBank
from ..concepts.loading import make_bank_loader
from ..context.pipeline_context import PipelineContext
from ..context.run_context import Controls
from ..data.image_record import select_one_per_image
from ..data.image_sources import ImageSource
from ..evaluation.patterns import StoredPatterns
from ..localization.pattern_matching import PatternFinder, select_explained_concepts
from ..pipeline.dense_objects import outline_prediction
from ..pipeline.labeling import list_and_record_images
from ..pipeline.run_loading import RunSource, load_model, load_run, resolve_image_source
from ..report.result import Result
from ..results.concepts import ClassResult

_MAX_THUMBNAILS = 100


def explain(
    run: RunSource,
    photos: ImageSource,
    *,
    concept: str | None = None,
    model: Any = None,
    device: str = "auto",
    **controls: Unpack[Controls],
) -> Result:
    """Find the concepts and slices of a run in `photos`, and measure each concept's `push`.

    `push` is the drop in the predicted class's logit when the concept is inpainted, less that for a control region.
    An image may show none of the concepts. `Result.explanations` has the images in input order, and
    `Result.ranking` orders them by `push`.

    Parameters
    ----------
    run
        The result of `ace`, `audit` or `evaluate`, or its directory.
    photos
        The images to explain. A directory of class subdirectories, a CSV file, a flat directory, or in-memory images.
    concept
        The concept, rare concept or slice to rank by, in all images whatever their class. Other concepts are
        then measured only in misclassified images.
    model
        The run's model, if it has moved or is already loaded.
    device
        ``auto``, ``cpu``, ``cuda`` or ``cuda:N``. Ignored if `model` is a `Model`.
    **controls
        `seed`, `progress`, `cancel` and `cache_dir`. See `Controls`.
    """
    source_result = load_run(run)
    patterns = StoredPatterns.from_result(source_result)
    class_results, concept_name = select_explained_concepts(source_result, patterns, concept)
    with PipelineContext("explain", load_model(source_result, model, controls, device), controls) as context:
        image_records = list_and_record_images(context, resolve_image_source(source_result, photos))
        image_records = select_one_per_image(image_records)
        get_loader, banks = functools.cache(functools.partial(make_bank_loader, context, source_result)), []

        def load_bank(class_result: ClassResult) -> ConceptBank:
            banks.append(get_loader(class_result.layer)(class_result))
            return banks[-1]

        stream = explain_images(
            context,
            context.images.decode_images(image_records),
            class_results,
            load_bank,
            concept_name=concept_name,
            find_patterns=patterns and PatternFinder(context, patterns, concept_name),
        )
        if not (pairs := list(context.track_items("photos", stream, total=len(image_records)))):
            raise context.images.make_unreadable_error()
        explanations = [explanation for _, explanation in pairs]
        ranking = rank_images(explanations, concept_name)
        ranking.false_alarm_rate = max((bank.presence_test.false_alarm_rates.max() for bank in banks), default=None)
        top_indices = {pairs[index][0]: index for index in ranking.order[:_MAX_THUMBNAILS]}
        for image in context.images.decode_images(top_indices):
            index = top_indices[image.record]
            draw_explanation(context, outline_prediction(context, image), explanations[index], index)
        return Result(**context.build_result_fields(), explanations=explanations, ranking=ranking)
