"""Local explanations: the concepts that one image shows, and the logit drop from removing each."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np

from ..concepts.bank import ConceptBank
from ..context.pipeline_context import PipelineContext
from ..data.decoding import DecodedImage
from ..data.image_record import ImageRecord, compute_content_digest
from ..results.concepts import ClassResult, ImageConcept, ImageExplanation, ImageRanking
from ..visualization.thumbnails import THUMBNAIL_SIZE, encode_jpeg, outline_mask, resize_to_height
from .counterfactuals import remove_region, sample_control_mask
from .logits import compute_logits

_MAX_CONCEPT_THUMBNAILS = 4
_IMAGE_BATCH_SIZE = 32
_MAX_FALLBACK_CLASSES = 3
_CONTROL_COUNT = 3  # their median ignores one that covers the object


class ConceptRegion(NamedTuple):
    """The boolean `mask` in one image of the concept `name` of the class `class_index`."""

    name: str
    class_index: int
    mask: np.ndarray


class ImagePatterns(NamedTuple):
    """The names of an image's slices and rare concepts, and the regions of those to remove."""

    slices: Sequence[str] = ()
    rare_concepts: Sequence[str] = ()
    regions: Sequence[ConceptRegion] = ()


def explain_images(
    context: PipelineContext,
    images: Iterable[DecodedImage],
    class_results: Sequence[ClassResult],
    get_bank: Callable[[ClassResult], ConceptBank],
    *,
    concept_name: str | None = None,
    find_patterns: Callable[[Sequence[DecodedImage]], list[ImagePatterns]] | None = None,
) -> Iterator[tuple[ImageRecord, ImageExplanation]]:
    """Explain each of `images` by the concepts of its predicted and true classes, or else of the likeliest ones.

    With `concept_name`, all concepts are removed from a misclassified image, and only that one from the others.
    """
    model, by_index = context.model, {result.index: result for result in class_results}
    load_bank = functools.cache(lambda class_index: get_bank(by_index[class_index]))
    image_index, predictions = 0, model.stream_outputs(images, ["logits"], lambda image: image.pixels)
    for prediction_batch in batched(predictions, _IMAGE_BATCH_SIZE, strict=False):
        batch, logits = [image for image, _ in prediction_batch], [outputs["logits"] for _, outputs in prediction_batch]
        labels = [image.record.class_index for image in batch]
        class_sets = [_select_classes(class_results, *pair) for pair in zip(logits, labels, strict=True)]
        patterns = find_patterns(batch) if find_patterns else [ImagePatterns()] * len(batch)
        regions = [list(item.regions) for item in patterns]
        for class_set in filter(None, dict.fromkeys(class_sets)):
            rows = [row for row, row_classes in enumerate(class_sets) if row_classes == class_set]
            bank, *other_banks = map(load_bank, class_set)
            keys = [(concept.name, index) for index in class_set for concept in by_index[index].concepts]
            for row, masks in zip(
                rows, bank.compute_present_masks([batch[i] for i in rows], "", other_banks), strict=True
            ):
                regions[row] += [ConceptRegion(*key, mask) for key, mask in zip(keys, masks, strict=True) if mask.any()]
        is_mistake = [
            None
            if image.record.class_index is None or model.task == "regression"
            else not all(model.get_target(label).is_correct(row) for label in image.record.class_indices)
            for image, row in zip(batch, logits, strict=True)
        ]
        removals = [
            (row, region)
            for row in range(len(batch))
            for region in regions[row]
            if is_mistake[row] or concept_name in (None, region.name)
        ]
        edited_logits = _compute_removal_logits(context, [(batch[row].pixels, region) for row, region in removals])
        for row, image in enumerate(batch):
            outcomes = [
                (region, edited) for (i, region), edited in zip(removals, edited_logits, strict=True) if i == row
            ]
            explanation = ImageExplanation(
                path=image.record.name,
                label=None if (label := labels[row]) is None else model.classes.get_name(label),
                predicted=model.classes.get_name(int(logits[row].argmax())),
                concepts=_build_concepts(context, image_index, logits[row], outcomes),
                is_mistake=is_mistake[row],
                slices=list(patterns[row].slices),
                rare_concepts=list(patterns[row].rare_concepts),
            )
            yield image.record, explanation
            image_index += 1


def rank_images(explanations: Sequence[ImageExplanation], concept_name: str | None) -> ImageRanking:
    """Order `explanations` with misclassifications first, then by the deciding concept's logit drop, descending.

    If `concept_name` is a slice's, its images come first of all. Also count, for each concept, the
    misclassifications that its removal corrects.
    """

    def get_sort_key(index: int) -> tuple[bool, bool, bool, float]:
        explanation, concept = explanations[index], explanations[index].find_concept(concept_name)
        is_outside = concept_name not in explanation.slices
        return is_outside, not explanation.is_mistake, concept is None, -concept.push if concept else 0

    misclassified = [explanation for explanation in explanations if explanation.is_mistake]
    correction_counts = Counter(
        concept.name
        for explanation in misclassified
        for concept in explanation.concepts
        if concept.predicted_without == explanation.label != explanation.predicted
    )
    return ImageRanking(
        concept=concept_name,
        order=sorted(range(len(explanations)), key=get_sort_key),
        mistakes=None if explanations[0].is_mistake is None else len(misclassified),
        accounts_for=dict(sorted(correction_counts.items(), key=lambda item: (-item[1], item[0]))),
    )


def draw_explanation(
    context: PipelineContext, image: DecodedImage, explanation: ImageExplanation, image_index: int
) -> None:
    """Store `image` and an outlined thumbnail of each top concept, and set their keys in `explanation`."""
    explanation.picture = f"explanations/{image_index}"
    context.result.thumbnails[explanation.picture] = encode_jpeg(image.pixels)
    thumbnail = resize_to_height(image.pixels, THUMBNAIL_SIZE)
    for concept in explanation.concepts[:_MAX_CONCEPT_THUMBNAILS]:
        mask = np.unpackbits(context.result.arrays[concept.mask], axis=1, count=image.pixels.shape[1])
        concept.picture = concept.mask
        context.result.thumbnails[concept.picture] = encode_jpeg(outline_mask(thumbnail, mask))


def _select_classes(
    class_results: Sequence[ClassResult], logits: np.ndarray, true_class: int | None
) -> tuple[int, ...]:
    """Return the predicted and true classes among `class_results`, or else those with the highest `logits`."""
    candidates = [result.index for result in class_results]
    matches = [index for index in candidates if index in (logits.argmax(), true_class)]
    return tuple(sorted(matches or sorted(candidates, key=lambda index: -logits[index])[:_MAX_FALLBACK_CLASSES]))


def _compute_removal_logits(
    context: PipelineContext, removals: Sequence[tuple[np.ndarray, ConceptRegion]]
) -> Sequence[np.ndarray]:
    """Return, for each image's pixels and region, the logits without the region and then without each control."""

    def render_edit(edit: tuple[np.ndarray, ConceptRegion, int]) -> np.ndarray:
        pixels, region, control_number = edit
        if not control_number:
            return remove_region(pixels, region.mask)
        rng = context.create_rng("control", compute_content_digest(pixels), region.name, control_number)
        return remove_region(pixels, sample_control_mask(region.mask, rng))

    if not (edits := [(*removal, number) for removal in removals for number in range(_CONTROL_COUNT + 1)]):
        return []
    return np.split(compute_logits(context, edits, render_edit, ("removing concepts", "")), len(removals))


def _build_concepts(
    context: PipelineContext, image_index: int, logits: np.ndarray, outcomes: list[tuple[ConceptRegion, np.ndarray]]
) -> list[ImageConcept]:
    """Return the records of one image's regions, each paired with its output of `_compute_removal_logits`."""
    model, predicted_class = context.model, int(logits.argmax())

    def compute_push(edited_logits: np.ndarray, class_index: int) -> float:
        removed, *controls = map(model.get_target(class_index).compute_logit, edited_logits)
        return float(np.median(controls)) - removed

    concepts = []
    for rank, (region, edited) in enumerate(sorted(outcomes, key=lambda pair: -compute_push(pair[1], predicted_class))):
        new_class, *control_classes = edited.argmax(axis=1).tolist()
        is_artifact = 2 * control_classes.count(new_class) > _CONTROL_COUNT
        concept = ImageConcept(
            name=region.name,
            area=np.count_nonzero(region.mask) / region.mask.size,
            push=compute_push(edited, predicted_class),
            own_push=compute_push(edited, region.class_index),
            predicted_without=model.classes.get_name(predicted_class if is_artifact else new_class),
            mask=f"explanations/{image_index}/{rank}",
        )
        context.result.arrays[concept.mask] = np.packbits(region.mask, axis=1)
        concepts.append(concept)
    return concepts
