"""Assignment of vocabulary words to a run's concepts, top neurons and slices."""

from collections.abc import Iterable

import numpy as np

from ...export.encoders import EncoderFiles
from ..context.pipeline_context import PipelineContext
from ..data.image_record import get_absolute_path
from ..data.image_sources import ImageSource
from ..report.result import Result
from ..report.summary import build_summary
from ..results.concepts import ClassResult, Concept
from ..results.naming import Naming
from .embeddings import get_embeddings, get_top_neurons, list_concepts, list_rare_concepts
from .encoder import Encoder
from .text_similarity import MIN_WORD_Z_SCORE, TextScorer
from .vocabulary import VocabularySource

_EMBEDDINGS_KEY = "naming"
# A class name is informative only if one of the class's concepts reaches this similarity to it.
_MIN_CLASS_SIMILARITY = 3.5
_MIN_OBJECT_RATIO, _MAX_BACKGROUND_RATIO = 0.8, 0.6  # relative to the class's highest similarity


def add_words(
    context: PipelineContext,
    result: Result,
    encoder_files: EncoderFiles,
    words: list[str],
    vocabulary: VocabularySource | None,
    images: ImageSource | None = None,
) -> Result:
    """Return a copy of `result` with words for its concepts, neurons and slices. `words` is the loaded `vocabulary`."""
    encoder = Encoder(context, encoder_files)
    scorer, embeddings = TextScorer(encoder), get_embeddings(context, result, encoder, images)
    arrays = result.arrays | embeddings.to_arrays(_EMBEDDINGS_KEY)
    named_result = Result(**result.model_dump(), arrays=arrays, pictures=result.pictures)
    pairs, neurons = list_concepts(named_result), get_top_neurons(named_result)
    rare_concepts = list_rare_concepts(named_result)
    concept_contexts, neuron_contexts, rare_contexts = np.split(
        embeddings.contexts, np.cumsum([len(pairs), len(neurons)])
    )
    background_rows = list_background_rows(concept for _, concept in pairs)
    word_lists = scorer.select_words(embeddings.concepts, concept_contexts, words, background_rows)
    word_lists += scorer.select_words(embeddings.rare_concepts, rare_contexts, words, range(len(rare_concepts)))
    for concept, top_words in zip([*(concept for _, concept in pairs), *rare_concepts], word_lists, strict=True):
        concept.words = top_words
    # A discovered concept's words confirm the same words for the neurons that carry it.
    concept_words = {concept.name: concept.words for _, concept in pairs}
    confirmed_words = [
        [word for probe, _ in entries for word in concept_words.get(probe.name, ())] for entries in neurons.values()
    ]
    word_lists = scorer.select_words(embeddings.neurons, neuron_contexts, words, confirmed_words=confirmed_words)
    for entries, top_words in zip(neurons.values(), word_lists, strict=True):
        for _, neuron in entries:
            neuron.words = top_words
    for error_slice, inside, outside in embeddings.iter_slices(named_result):
        error_slice.words, error_slice.other_words = scorer.select_contrast_words(inside, outside, words)
    if pairs:
        _mark_class_objects(scorer, embeddings.concepts, pairs)
    named_result.naming = Naming(
        encoder=encoder_files.name,
        encoder_path=encoder_files.source_path,
        encoder_sha256=encoder_files.sha256,
        vocabulary_path=get_absolute_path(vocabulary),
        vocabulary_size=len(words),
        vectors=_EMBEDDINGS_KEY,
    )
    named_result.summary = result.summary and build_summary(named_result)
    return named_result


def list_background_rows(concepts: Iterable[Concept]) -> list[int]:
    """Return the indices of the `concepts` that lie in the surroundings, whatever an earlier naming said."""
    unnamed = (concept.model_copy(update={"named_as_object": None}) for concept in concepts)
    return [row for row, concept in enumerate(unnamed) if concept.on_object is False]


def _mark_class_objects(scorer: TextScorer, embeddings: np.ndarray, pairs: list[tuple[ClassResult, Concept]]) -> None:
    """Set each concept's `named_as_object` by its similarity to its class name. It is None if that is ambiguous."""
    class_names = list(dict.fromkeys(class_result.label for class_result, _ in pairs))
    columns = np.array([class_names.index(class_result.label) for class_result, _ in pairs])
    similarities = scorer.compute_similarities(embeddings, [name.replace("_", " ") for name in class_names])
    for row, ((_, concept), column) in enumerate(zip(pairs, columns, strict=True)):
        similarity, maximum = float(similarities[row, column]), float(similarities[columns == column, column].max())
        # A concept that the class name would be suggested for is never taken for the background.
        is_ambiguous = (
            min(_MAX_BACKGROUND_RATIO * maximum, MIN_WORD_Z_SCORE) <= similarity < _MIN_OBJECT_RATIO * maximum
        )
        is_known = maximum >= _MIN_CLASS_SIMILARITY and not is_ambiguous
        concept.named_as_object = similarity >= _MIN_OBJECT_RATIO * maximum if is_known else None
