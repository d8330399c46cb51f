"""The summary of the `search` section."""

from ..plurals import format_count
from ..results.naming import RareConceptMatch, SliceMatch
from ..results.result import StoredResult
from .findings import format_concept_name
from .shares import format_interval

_MAX_SUMMARY_CONCEPTS = 3


def summarize_search(result: StoredResult) -> list[str]:
    """Return the summary sentences of `result.search`."""
    search = result.search
    assert search is not None
    sentences = []
    for concept in [concept for concept in search.concepts if concept.is_match][:_MAX_SUMMARY_CONCEPTS]:
        share_text = "its share wasn't measured"
        if concept.share is not None:
            interval = format_interval(concept.share_low, concept.share_high)
            share_text = f"it brings {concept.share:z.0%}{interval} of the evidence for {concept.label}"
        sentences.append(f"“{search.text}” matches {format_concept_name(concept.name, concept.words)}: {share_text}.")
    sentences += (_describe_rare_match(search.text, match) for match in search.rare_concepts)
    sentences += (_describe_slice_match(search.text, match) for match in search.slices)
    if not (sentences or search.concepts or search.neurons):
        sentences.append(f"No leading neuron or slice clearly matches “{search.text}”.")
    elif search.concepts and not sentences:
        sentences.append(
            f"None of {search.searched} concepts clearly matches “{search.text}”; the nearest is "
            f"{search.concepts[0].name}. That doesn't show that the model ignores it, so look at the pictures."
        )
    if search.neurons:
        top_neuron, neuron_count = (
            search.neurons[0],
            format_count(len(search.neurons), "neuron matches", "neurons match"),
        )
        sentences.append(f"{neuron_count}, led by {top_neuron.index} of {top_neuron.layer}.")
    return sentences


def _describe_rare_match(text: str, match: RareConceptMatch) -> str:
    return (
        f"“{text}” matches the rare mark {format_concept_name(match.name, match.words)}, which is in "
        f"{match.prevalence:.0%} of the images of {match.label}. Pasted into other classes' images, it turns "
        f"{match.flip_rate:.0%} of them into {match.label}."
    )


def _describe_slice_match(text: str, match: SliceMatch) -> str:
    subject = format_count(match.image_count, "image") + (f" of {match.label}" if match.label else "")
    return (
        f"{match.name} looks {'more' if match.similarity > 0 else 'less'} like “{text}” than the other images do. "
        f"The model is wrong on {match.error_rate:.0%} of its {subject}, "
        f"against {match.other_error_rate:.0%} of the others."
    )
