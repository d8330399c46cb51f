"""The summary of the `explanations` section."""

from collections import Counter
from collections.abc import Sequence

from ..plurals import format_count, join_names
from ..results.concepts import ImageExplanation
from ..results.result import StoredResult

_MAX_SUMMARY_CONCEPTS = 3


def summarize_explanations(result: StoredResult) -> list[str]:
    """Return the summary sentences of `result.explanations` and `result.ranking`."""
    explanations, ranking = result.explanations, result.ranking
    assert explanations is not None
    name, sentences = ranking and ranking.concept, []
    if ranking and ranking.mistakes is not None:
        sentences.append(f"The model gets {ranking.mistakes} of {format_count(len(explanations), 'image')} wrong.")
        counts = list(ranking.accounts_for.items())[:_MAX_SUMMARY_CONCEPTS]
        corrections = join_names(f"{concept} corrects {count}" for concept, count in counts)
        sentences[0] += f" Removing {corrections or 'one concept corrects none'}." * bool(ranking.mistakes)
    patterns = _count_patterns(explanations)
    if not name:
        sentences += _describe_top_concepts(explanations)
    elif name not in patterns or any(image.find_concept(name) for image in explanations):
        sentences.append(_describe_concept(explanations, name))
    return sentences + [
        _describe_pattern(explanations, pattern)
        for pattern in sorted(patterns, key=lambda pattern: (pattern != name, -patterns[pattern]))[
            :_MAX_SUMMARY_CONCEPTS
        ]
    ]


def _count_patterns(explanations: Sequence[ImageExplanation]) -> Counter[str]:
    return Counter(name for image in explanations for name in (*image.slices, *image.rare_concepts))


def _describe_concept(explanations: Sequence[ImageExplanation], name: str) -> str:
    pairs = [(image, concept) for image in explanations if (concept := image.find_concept(name))]
    changed_count = sum(concept.predicted_without != image.predicted for image, concept in pairs)
    sentence = f"{name} is found in {len(pairs)} of {format_count(len(explanations), 'image')}."
    return sentence + f" Removing it changes the prediction for {changed_count} of them." * bool(pairs)


def _describe_top_concepts(explanations: Sequence[ImageExplanation]) -> list[str]:
    top_names = Counter(sorted(image.concepts[0].name for image in explanations if image.concepts))
    images, empty_count = format_count(len(explanations), "image"), len(explanations) - top_names.total()
    return [
        *(
            f"In {count} of {images}, the concept with the largest logit drop is {name}."
            for name, count in top_names.most_common(1)
        ),
        *[f"None of the run's concepts is found in {empty_count} of {images}."] * bool(empty_count),
    ]


def _describe_pattern(explanations: Sequence[ImageExplanation], name: str) -> str:
    members = [image for image in explanations if name in (*image.slices, *image.rare_concepts)]
    verbs = ("image falls in", "images fall in") if name in members[0].slices else ("image shows", "images show")
    errors = f", and the model gets {sum(bool(image.is_mistake) for image in members)} of them wrong"
    return f"{format_count(len(members), *verbs)} {name}{errors * (members[0].is_mistake is not None)}."
