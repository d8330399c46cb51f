"""Summaries and charts of the `ace`, `evidence` and `tcav` sections."""

from typing import Any

import numpy as np

from ..plurals import format_count
from ..results.concepts import (
    MIN_PAIR_COUNT,
    MIN_SIGNIFICANT_SHARE,
    ClassResult,
    Concept,
    OcclusionMetrics,
    is_concept_present,
)
from ..results.result import StoredResult
from .charts import ACCENT_COLOR, MUTED_COLOR, WARNING_COLOR
from .findings import MAX_TOP_FINDINGS, Finding, format_class_name, get_shortcut_flags, list_audit_findings
from .thumbnails import get_rank_color

__all__ = [
    "MIN_SIGNIFICANT_SHARE",
    "build_occlusion_figure",
    "compute_effect_axis_limit",
    "describe_verdict",
    "get_rank_color",
    "get_shortcut_flags",
    "get_summary_step",
    "group_findings_by_class",
    "summarize_ace",
    "summarize_evidence",
    "summarize_tcav",
]

_MAX_SUMMARY_CLASSES = 12
_ORDER_STYLES = {
    "reverse": ("least important first", WARNING_COLOR),
    "random": ("random order", MUTED_COLOR),
    "importance": ("most important first", ACCENT_COLOR),
}


def summarize_ace(result: StoredResult) -> list[str]:
    """Return the summary sentences of `result.ace`."""
    assert result.ace is not None
    return _truncate_sentences(
        [finding.sentence for finding in list_audit_findings(result)], MAX_TOP_FINDINGS
    ) + _summarize_excluded_classes(result.ace.left_out)


def summarize_evidence(result: StoredResult) -> list[str]:
    """Return the summary sentences of the occlusion tests in `result.evidence`."""
    occlusion = result.evidence
    assert occlusion is not None
    step = get_summary_step(result)
    accuracy_text = f"On {occlusion.photos} held-out images the model is right {occlusion.accuracy:.0%} of the time."
    if result.provenance.settings.get("labels_from") == "model":
        accuracy_text = f"On {occlusion.photos} held-out images, the model's own answers stand in for the labels."
    return [
        f"{accuracy_text} Shown only the {'top concept' if step == 1 else 'top five concepts'} of the class, "
        f"{occlusion.area.importance[step]:.0%} of the image, it gives the class "
        f"{occlusion.ssc.importance[step]:.0%} of the time; occluding that breaks "
        f"{occlusion.broken.importance[step]:.0%} of its answers."
    ]


def group_findings_by_class(findings: list[Finding]) -> list[list[Finding]]:
    """Group `findings` by class, in the order of each class's first finding."""
    groups: dict[int, list[Finding]] = {}
    for finding in findings:
        groups.setdefault(id(finding.class_result), []).append(finding)
    return list(groups.values())


def get_summary_step(result: StoredResult) -> int:
    """Return the number of top concepts that the occlusion summary reports.

    One region covers about the same area as five ACE concepts.
    """
    return 1 if result.ace and any(class_result.is_partition for class_result in result.ace.classes) else 5


def summarize_tcav(result: StoredResult) -> list[str]:
    """Return the summary sentences of `result.tcav`."""
    assert result.tcav is not None
    class_results = result.tcav.classes
    has_multiple_layers = len({class_result.layer for class_result in class_results}) > 1
    sentences = [
        _describe_tcav_class(class_result, format_class_name(class_result, has_multiple_layers))
        for class_result in class_results
    ]
    return _truncate_sentences(sentences, _MAX_SUMMARY_CLASSES) + _summarize_excluded_classes(result.tcav.left_out)


def describe_verdict(concept: Concept) -> tuple[str, str, str]:
    """Return the CSS class, the text and the deciding statistic of the verdict on `concept`."""
    low, high, removal = concept.share_low, concept.share_high, concept.removal
    if low is not None and high is not None:
        if concept.significant:
            return "yes", "relied on", f"at least {low:.1%}"
        if high > MIN_SIGNIFICANT_SHARE:
            return "partly", "may matter", f"{low:z.0%} to {high:z.0%}"
        return "no", "matters little", f"at most {high:z.1%}"
    if concept.significant is None:
        return "unknown", "too few images to test" if concept.q is None or removal else "not confirmed", ""
    statistic = "" if concept.q is None else f"q = {concept.q:.3f}"
    if concept.verdict_from_removal and removal:
        if removal.photos < MIN_PAIR_COUNT:
            return "unknown", "too few images to test", f"seen in {removal.photos}"
        statistic += f", removal q = {removal.q:.3f}" if removal.q else ""
    if not concept.significant:
        return "no", "not shown to matter", statistic
    return ("against", "counts against", statistic) if (concept.effect or 0) <= 0 else ("yes", "relied on", statistic)


def describe_occurrence(result: StoredResult, class_result: ClassResult, concept: Concept) -> str:
    """Return a sentence on how many discovery images show `concept`, or "" if `result` has no masks."""
    if class_result.cells not in result.arrays:
        return ""
    packed_masks = result.arrays[class_result.cells][:, class_result.get_concept_rank(concept)]
    areas = np.bitwise_count(packed_masks).sum(axis=(1, 2))
    image_count = sum(is_concept_present(area, areas.mean()) for area in areas)
    return f"It appears in {image_count} of the {len(areas)} images that were searched for concepts."


def compute_effect_axis_limit(class_result: ClassResult) -> float:
    """Return the half-width of an axis that contains every effect and null of `class_result`."""
    return 1.1 * max(
        abs(value) for concept in class_result.concepts for value in (concept.effect or 0, *concept.null, 1e-9)
    )


def build_occlusion_figure(
    occlusion: OcclusionMetrics, key: str, title: str, action: str, y_label: str
) -> dict[str, Any]:
    """Return a line chart of the curves in the field `key` of `occlusion`, with one line per concept order."""
    curves = getattr(occlusion, key)
    traces: list[dict[str, Any]] = [
        {"y": getattr(curves, order), "name": name, "mode": "lines+markers", "line": {"color": color}}
        for order, (name, color) in _ORDER_STYLES.items()
    ]
    if intervals := getattr(occlusion, f"{key}_interval", None):
        pairs = list(zip(curves.importance, intervals, strict=True))
        traces[-1]["error_y"] = {
            "array": [high - value for value, (_, high) in pairs],
            "arrayminus": [value - low for value, (low, _) in pairs],
            "thickness": 1,
            "width": 2,
        }
    layout = {
        "title": {"text": title, "font": {"size": 14}},
        "xaxis": {"title": {"text": f"concepts {action}"}, "dtick": 1, "zeroline": False},
        "yaxis": {"title": {"text": y_label}, "range": [-0.03, 1.03], "tickformat": ".0%", "zeroline": False},
        "legend": {"orientation": "h", "y": -0.32, "traceorder": "reversed"},
    }
    return {"data": traces, "layout": layout}


def _describe_tcav_class(class_result: ClassResult, subject: str) -> str:
    first = class_result.concepts[0]
    if first.significant is None:
        reason = (
            "there were too few random images"
            if first.p is None
            else "discovered concepts need their share, from `audit`"
        )
        return f"For {subject}, {first.name} ranks first (effect {first.effect:+.3f}); for a verdict, {reason}."
    positive_names = [
        concept.name for concept in class_result.concepts if concept.significant and (concept.effect or 0) > 0
    ]
    negative_names = [
        concept.name for concept in reversed(class_result.concepts) if concept.significant and (concept.effect or 0) < 0
    ]
    suffix = f" Counting against it: {', '.join(negative_names[:5])}." if negative_names else ""
    if not positive_names:
        return f"For {subject}, no concept supports the class more than random images would.{suffix}"
    return f"For {subject}, the model relies on {', '.join(positive_names[:5])}.{suffix}"


def _truncate_sentences(sentences: list[str], max_count: int) -> list[str]:
    omitted_count = len(sentences) - max_count
    return sentences if omitted_count <= 0 else [*sentences[:max_count], f"The report has {omitted_count} more."]


def _summarize_excluded_classes(reasons: dict[str, str]) -> list[str]:
    return (
        [f"{format_count(len(reasons), 'class was', 'classes were')} left out for lack of images."] if reasons else []
    )
