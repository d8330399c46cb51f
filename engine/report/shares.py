"""Selection and formatting of a class's attribution shares for the report."""

from ..results.concepts import ClassResult, Concept

_UNIFORMITY_THRESHOLD = 0.15  # total variation distance between the shares and the normalized areas


def list_attributed_concepts(class_result: ClassResult) -> list[Concept]:
    """Return the concepts whose shares sum to one: those with a share and without `duplicate_of`."""
    return [concept for concept in class_result.concepts if concept.share is not None and concept.duplicate_of is None]


def is_attribution_uniform(class_result: ClassResult) -> bool:
    """Return whether the concepts' shares are approximately proportional to their areas."""
    concepts = list_attributed_concepts(class_result)
    total_area = sum(concept.area or 0 for concept in concepts)  # above one where ACE's concepts overlap
    return (
        bool(total_area)
        and sum(abs((concept.share or 0) - (concept.area or 0) / total_area) for concept in concepts) / 2
        < _UNIFORMITY_THRESHOLD
    )


def format_interval(low: float | None, high: float | None) -> str:
    """Return " (LOW to HIGH)" in percent, or an empty string if `low` or `high` is None."""
    return "" if low is None or high is None else f" ({low:z.0%} to {high:z.0%})"
