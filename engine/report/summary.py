"""The first screen of an audit or an evaluation: its findings of all kinds, and what it could not check."""

from dataclasses import dataclass
from typing import Literal

from ..metrics.hypotheses import ALPHA
from ..plurals import format_count
from ..results.evaluation import (
    ClassPerformance,
    ErrorCount,
    ErrorSlice,
    NormalClassErrors,
    Performance,
    RareConcept,
    Summary,
    SummaryFinding,
)
from ..results.result import StoredResult
from .error_texts import describe_low_score, describe_performance, describe_slice, get_main_score
from .findings import MAX_TOP_FINDINGS, Finding, format_concept_name, list_audit_findings
from .shares import format_interval
from .unchecked import list_unchecked

_LEADING_SHORTCUT_COUNT = 3  # further ones follow the errors that the model already makes
_MIN_RETAINED_FRACTION = 0.8  # of the recall, without the object; any model falls back on context to some degree
_MAX_ERROR_RATE = 0.05  # misses or false rejects whose whole interval lies above this get a warning
_MAX_RARE_PREVALENCE = 0.5


@dataclass(frozen=True)
class Card:
    """A finding, with the part of the result that illustrates it."""

    record: SummaryFinding
    subject: Finding | ErrorSlice | RareConcept | None = None
    tag: str = ""
    """The label of a card without a `subject`."""


def build_summary(result: StoredResult) -> Summary:
    """Return the summary of an audit or an evaluation."""
    findings = [card.record for card in list_cards(result)]
    if result.performance:
        text = describe_performance(result.performance)
        record = SummaryFinding(kind="performance", severity="info", label=None, name=None, text=text)
        findings.insert(sum(finding.severity == "warning" for finding in findings), record)
    return Summary(findings=findings, unchecked=list_unchecked(result))


def list_cards(result: StoredResult) -> list[Card]:
    """Return misses, the strongest shortcuts, the slices, the weak classes, the other warnings, and then the rest."""
    cards = _list_shortcut_cards(result)
    cards += [_make_slice_card(error_slice, result) for error_slice in result.slices or ()]
    leading = []
    if performance := result.performance:
        leading = _list_normal_class_cards(performance.normal_class) if performance.normal_class else []
        classes = sorted(performance.full_classes, key=lambda item: get_main_score(item)[1])
        cards += filter(None, (_make_low_score_card(item, performance) for item in classes))
        cards += filter(None, (_make_removal_card(item, len(classes)) for item in classes))
        cards += [_make_conflict_card(performance)] if performance.label_conflicts else []
    warnings = [card for card in leading + cards if card.record.severity == "warning"]
    shortcuts = [card for card in warnings if isinstance(card.subject, Finding | RareConcept)]
    trailing = shortcuts[_LEADING_SHORTCUT_COUNT:]
    others = [card for card in leading + cards if card.record.severity == "info"]
    return [card for card in warnings if not any(card is other for other in trailing)] + trailing + others


def summarize_first_screen(result: StoredResult) -> list[str]:
    """Return the sentences of the leading findings, and the one on performance."""
    sentences = [card.record.text for card in list_cards(result)]
    if len(sentences) > MAX_TOP_FINDINGS:
        sentences[MAX_TOP_FINDINGS:] = [f"The report has {len(sentences) - MAX_TOP_FINDINGS} more."]
    return sentences + ([describe_performance(result.performance)] if result.performance else [])


def summarize_performance(result: StoredResult) -> list[str]:
    """Return no sentences, since the first screen has them."""
    return []


def describe_rare_concept(concept: RareConcept) -> str:
    lead = (
        f"For {concept.label}, the mark {format_concept_name(concept.name, concept.words)} is in "
        f"{concept.prevalence:.0%} of the images, and covers {concept.area:.0%} of one. "
        "Pasted into images of other classes, it"
    )
    if concept.flip_rate >= concept.recall_gain / 2:
        return f"{lead} turns {concept.flip_rate:.0%} of them into {concept.label}."
    return (
        f"{lead} raises the log-odds of {concept.label} by {concept.effect:.1f}. "
        f"Recall is {100 * concept.recall_gain:.0f} points higher on the images that show it."
    )


def _list_shortcut_cards(result: StoredResult) -> list[Card]:
    """Return the cards of concepts, cues and rare concepts, with the warnings first and one card for each mark."""
    findings = list_audit_findings(result) if result.ace else []
    flagged = {finding.concept.name for finding in findings if finding.concept and finding.is_warning}
    marks = [
        mark
        for mark in result.rare_concepts or ()
        if mark.significant and (mark.prevalence <= _MAX_RARE_PREVALENCE or mark.concept not in flagged)
    ]
    covered = {mark.concept for mark in marks}
    cards = [_make_concept_card(item) for item in findings if not item.concept or item.concept.name not in covered]
    warnings = [card for card in cards if card.record.severity == "warning"] + list(map(_make_rare_card, marks))
    return sorted(warnings, key=_get_shortcut_rank) + [card for card in cards if card.record.severity == "info"]


def _list_normal_class_cards(errors: NormalClassErrors) -> list[Card]:
    def make_card(kind: Literal["misses", "false_rejects"], count: ErrorCount, text: str) -> Card:
        text = f"{text}. That is {count.rate:.0%}{format_interval(*count.interval)}."
        severity = "warning" if count.interval[0] > _MAX_ERROR_RATE else "info"
        record = SummaryFinding(kind=kind, severity=severity, label=errors.label, name=None, text=text)
        return Card(record, tag=kind.replace("_", " "))

    label, misses, rejects = errors.label, errors.misses, errors.false_rejects
    text = f"The model wrongly rejects {rejects.error_count:,} of the {rejects.image_count:,} images of {label}"
    cards = [make_card("false_rejects", rejects, text)]
    if misses is not None:
        images = f"{misses.error_count:,} of the {misses.image_count:,} images that aren't {label}"
        cards.insert(0, make_card("misses", misses, f"The model misses {images} by taking them for {label}"))
    return cards


def _make_removal_card(item: ClassPerformance, class_count: int) -> Card | None:
    if (test := item.object_removal) is None:
        return None
    recall, without_object, without_control = (
        round(rate * test.image_count)
        for rate in (test.recall, test.recall_without_object, test.recall_without_control)
    )
    retained = test.recall_without_object - (test.other_rate or 0)
    is_warning = test.p * class_count <= ALPHA and retained >= _MIN_RETAINED_FRACTION * test.recall
    text = (
        f"With the object removed, the model {'still ' * is_warning}finds {item.label} in {without_object} of "
        f"{test.image_count} images. It does in {recall} as they are, "
        f"and in {without_control} with an equal area removed elsewhere."
    )
    severity = "warning" if is_warning else "info"
    record = SummaryFinding(kind="removal", severity=severity, label=item.label, name=None, text=text)
    return Card(record, tag="works without the object" if is_warning else "object removed")


def _make_concept_card(finding: Finding) -> Card:
    record = SummaryFinding(
        kind=finding.kind,
        severity="warning" if finding.is_warning else "info",
        label=finding.class_result.label,
        name=finding.concept.name if finding.concept else finding.cue,
        text=finding.sentence,
    )
    return Card(record, finding)


def _make_rare_card(concept: RareConcept) -> Card:
    text = describe_rare_concept(concept)
    return Card(
        SummaryFinding(kind="rare_concept", severity="warning", label=concept.label, name=concept.name, text=text),
        concept,
    )


def _make_slice_card(item: ErrorSlice, result: StoredResult) -> Card:
    text = describe_slice(item, result)
    return Card(SummaryFinding(kind="slice", severity="warning", label=item.label, name=item.name, text=text), item)


def _make_low_score_card(item: ClassPerformance, performance: Performance) -> Card | None:
    """The normal class's recall is told as false rejects instead."""
    is_normal = performance.normal_class is not None and performance.normal_class.label == item.label
    if is_normal or (text := describe_low_score(item, performance)) is None:
        return None
    record = SummaryFinding(kind="recall", severity="warning", label=item.label, name=None, text=text)
    return Card(record, tag="low score" if item.score_interval else "low recall")


def _make_conflict_card(performance: Performance) -> Card:
    conflicts = performance.label_conflicts
    text = (
        f"{format_count(len(conflicts), 'image has', 'images have')} copies or near-copies with conflicting labels, "
        f"such as {' and '.join(sorted(set(conflicts[0].labels))[:2])}. Errors on these may be the labels' fault. "
        "results.json lists the files under label_conflicts."
    )
    record = SummaryFinding(kind="label_conflict", severity="info", label=None, name=None, text=text)
    return Card(record, tag="conflicting labels")


def _get_shortcut_rank(card: Card) -> float:
    """A flip rate counts as the share of a concept with one flag would."""
    assert isinstance(card.subject, Finding | RareConcept)
    if isinstance(card.subject, Finding):
        return -card.subject.severity
    return -max(2 * card.subject.flip_rate, card.subject.recall_gain)
