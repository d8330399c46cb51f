"""TCAV scores of a set of concepts for each class and layer, for `tcav` and `compare`."""

from collections.abc import Mapping, Sequence

from ...export import Layer
from ...export.errors import InputError
from ..context.pipeline_context import PipelineContext
from ..data.image_record import ImageRecord
from ..data.image_sources import ImageSource
from ..results.concepts import ClassResult, TcavResult
from ..scoring.random_examples import RandomExamplePlan, RandomExamplePool
from .class_selection import select_classes
from .tcav_concepts import DiscoveredConcepts, UserConcepts


def build_tcav_section(
    context: PipelineContext,
    source: UserConcepts | DiscoveredConcepts,
    layers: Sequence[Layer],
    by_class: Mapping[int, Sequence[ImageRecord]],
    class_indices: Sequence[int],
    random: ImageSource | None,
) -> TcavResult:
    """Score the concepts of `source` for `class_indices` or, if that is empty, for the source's default classes."""
    settings, max_image_count = source.settings, source.settings.scoring_photos
    context.result.settings["tcav"] = settings.model_dump(mode="json")
    context.result.settings["concepts_discovered"] = source.method is not None
    class_indices = class_indices or source.list_default_classes(by_class)
    samples, excluded = select_classes(context, by_class, class_indices, max_image_count, source.get_exclusion_reason)
    digests = {index: {image.digest for image in images} | source.example_digests for index, images in samples.items()}
    plan, class_results = RandomExamplePlan(context, by_class, random, digests, settings, source.method), []
    for layer in layers:
        pool = RandomExamplePool(plan, plan.create_embedder(layer, source.iter_check_examples()))
        for class_index, concept_set in zip(samples, source.iter_concept_sets(list(samples), pool), strict=True):
            class_name = context.model.classes.get_name(class_index)
            records = source.exclude_examples(samples[class_index])
            if not (images := context.images.decode_first_images(records, max_image_count, class_name)):
                raise InputError(f"No image of {class_name} could be decoded.{context.images.format_skipped_note()}")
            gradients = pool.embedder.compute_gradients(images, class_index)
            scores, random_example_count = concept_set.score_concepts(gradients)
            sorted_scores = sorted(scores.items(), key=lambda item: (-item[1].effect, item[0]))
            class_result = ClassResult(
                label=class_name,
                index=class_index,
                layer=layer.name,
                method=source.method or "ace",
                concepts=[source.build_record(*item) for item in sorted_scores],
                scoring_photos=len(images),
                random_examples=random_example_count,
                flat_score=gradients.is_constant,
            )
            class_results.append(class_result)
    return TcavResult(classes=class_results, left_out=excluded)
