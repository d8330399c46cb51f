"""Matching of a text against the embeddings of a run's concepts, top neurons and slices."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..context.pipeline_context import PipelineContext
from ..report.result import Result
from ..results.concepts import ClassResult, Concept, StoredImage
from ..results.naming import ConceptMatch, ImageMatch, NeuronMatch, RareConceptMatch, Search, SliceMatch
from .embeddings import EncoderEmbeddings, get_top_neurons, list_concepts, list_rare_concepts, load_distinct_examples
from .encoder import Encoder
from .text_similarity import TextScorer

_MIN_LISTED_CONCEPTS = 5
_MAX_THUMBNAILS = 30
_MAX_CONCEPTS_WITH_IMAGES = 3
# The match threshold is the median similarity of the run's concepts plus a margin, clipped to this range.
_MAX_THRESHOLD, _MIN_THRESHOLD, _MEDIAN_MARGIN = 3.5, 1.5, 1.3
_MIN_SLICE_Z_SCORE, _MIN_SLICE_T_STATISTIC = (
    2.0,
    3.0,
)  # lower than for words, since one text is tested and not thousands


def search_embeddings(
    context: PipelineContext, result: Result, encoder: Encoder, embeddings: EncoderEmbeddings, text: str
) -> Search:
    """Return the concepts, neurons, slices and images of `result` that match `text`, and store their thumbnails."""
    pairs, neurons = list_concepts(result), list(get_top_neurons(result).items())
    scorer = TextScorer(encoder)
    similarities = scorer.compute_similarities(embeddings.close_ups, [text])[:, 0]
    similarities, rare_similarities = np.split(similarities, [len(pairs) + len(neurons)])
    median = np.median(similarities[: len(pairs) or None]) if len(similarities) else np.inf
    threshold = min(_MAX_THRESHOLD, max(_MIN_THRESHOLD, float(median) + _MEDIAN_MARGIN))
    concepts = _sort_by_similarity(pairs, similarities[: len(pairs)])
    matching_pairs = [pair for pair, similarity in concepts if similarity >= threshold]
    concept_matches, neuron_matches = [], []
    for (class_result, concept), similarity in concepts[: max(len(matching_pairs), _MIN_LISTED_CONCEPTS)]:
        fields = concept.model_dump(include=set(ConceptMatch.model_fields))
        is_match, class_name = similarity >= threshold, class_result.label
        concept_matches.append(ConceptMatch(**fields, label=class_name, similarity=similarity, is_match=is_match))
    neuron_similarities = np.where(embeddings.neurons.any(axis=1), similarities[len(pairs) :], -np.inf)
    for ((layer, index), entries), similarity in _sort_by_similarity(neurons, neuron_similarities):
        if similarity >= threshold:
            names, words = [concept.name for concept, _ in entries], entries[0][1].words
            match = NeuronMatch(layer=layer, index=index, concepts=names, words=words, similarity=similarity)
            neuron_matches.append(match)
    image_matches = list(_collect_image_matches(context, result, matching_pairs[:_MAX_CONCEPTS_WITH_IMAGES]))
    rare_matches, slice_matches = [], []
    for rare_concept, similarity in _sort_by_similarity(list_rare_concepts(result), rare_similarities):
        if similarity >= threshold:
            fields = rare_concept.model_dump(include=set(RareConceptMatch.model_fields))
            rare_matches.append(RareConceptMatch(**fields, similarity=similarity))
            masks = result.arrays[rare_concept.masks or ""]
            for image, mask in zip(rare_concept.examples, masks, strict=True):
                image_matches.append(_store_image_match(context, result, rare_concept.name, image, mask))
    for error_slice, inside, outside in embeddings.iter_slices(result):
        (similarity,), (t_statistic,) = scorer.compute_contrasts(inside, outside, [text])
        if abs(similarity) >= _MIN_SLICE_Z_SCORE and abs(t_statistic) >= _MIN_SLICE_T_STATISTIC:
            fields = error_slice.model_dump(include=set(SliceMatch.model_fields))
            slice_matches.append(SliceMatch(**fields, similarity=float(similarity)))
            image_matches += (
                _store_image_match(context, result, error_slice.name, image) for image in error_slice.examples
            )
    thumbnail_keys = [match.picture for match in concept_matches[:_MAX_THUMBNAILS] if match.picture]
    context.result.thumbnails |= {key: result.pictures[key] for key in thumbnail_keys}
    return Search(
        text=text,
        encoder=encoder.files.name,
        concepts=concept_matches,
        neurons=neuron_matches,
        rare_concepts=rare_matches,
        slices=slice_matches,
        photos=image_matches,
        searched=len(pairs),
    )


def _sort_by_similarity[Item](items: Sequence[Item], similarities: np.ndarray) -> list[tuple[Item, float]]:
    """Return (item, similarity) pairs in descending order of similarity."""
    return sorted(zip(items, similarities.tolist(), strict=True), key=lambda pair: -pair[1])


def _collect_image_matches(
    context: PipelineContext, source_result: Result, pairs: Sequence[tuple[ClassResult, Concept]]
) -> Iterator[ImageMatch]:
    """Yield the example images of each concept in `pairs`, storing their thumbnails and masks in `context`."""
    for class_result, concept in pairs:
        for example, mask in load_distinct_examples(source_result, class_result, concept):
            key = example.image.record.name
            image = StoredImage(picture=key, path=class_result.get_image_path(key))
            yield _store_image_match(context, source_result, concept.name, image, np.packbits(mask, axis=1))


def _store_image_match(
    context: PipelineContext,
    source_result: Result,
    name: str,
    image: StoredImage,
    packed_mask: np.ndarray | None = None,
) -> ImageMatch:
    """Copy `image` and `packed_mask` to the result of `context`, and return the image's match for `name`."""
    match = ImageMatch(path=image.path, concept=name, picture=image.picture)
    context.result.thumbnails[image.picture] = source_result.pictures[image.picture]
    if packed_mask is not None:
        match.mask = mask_key = f"search/{name}/{image.picture}"
        context.result.arrays[mask_key] = packed_mask
    return match
