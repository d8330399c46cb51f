"""An audit's findings, by descending severity. Each is one sentence, for the reader to judge."""

from dataclasses import dataclass
from typing import Literal

from ..results.concepts import MIN_SIGNIFICANT_SHARE, ClassResult, Concept
from ..results.result import StoredResult
from .shares import format_interval, is_attribution_uniform

MAX_TOP_FINDINGS = 6

SMALL_AREA, OFF_OBJECT, GLOBAL_CUE, INCONCLUSIVE = "small area", "off the object", "global cue", "no conclusion"

_MIN_SUSPICIOUS_SHARE = 0.2
# The threshold for detail is higher, because most real objects are recognized by their fine detail.
_OFF_OBJECT_SHARE_THRESHOLD, _MAJORITY_SHARE, _MIN_DETAIL_SHARE = 1 / 3, 0.5, 0.6
_MIN_DENSITY, _MIN_ON_OBJECT_DENSITY = 3, 5  # share divided by area
_MAX_MARK_AREA, _MIN_OBJECT_COVERAGE = 0.12, 0.25
_BORDER_LOCATION_WEIGHT = 0.7  # of the severity, since the border is weaker evidence than a ground truth or a name
_CUE_DESCRIPTIONS = {"colour": "the overall colour", "contrast": "the contrast", "detail": "the fine detail"}


@dataclass(frozen=True)
class Finding:
    """A finding about one `concept` or one global `cue` of a class, or else about the whole class.

    `flags` holds the shortcut indicators, or INCONCLUSIVE.
    """

    class_result: ClassResult
    sentence: str
    interval_text: str = ""
    flags: tuple[str, ...] = ()
    severity: float = 0
    concept: Concept | None = None
    cue: str | None = None
    is_about_false_detections: bool = False

    @property
    def kind(self) -> Literal["false_detections", "concept", "cue", "class"]:
        if self.is_about_false_detections:
            return "false_detections"
        return "concept" if self.concept else "cue" if self.cue else "class"

    @property
    def is_warning(self) -> bool:
        """Whether the finding is conclusive and has a shortcut indicator."""
        return bool(self.flags) and INCONCLUSIVE not in self.flags


def list_audit_findings(result: StoredResult) -> list[Finding]:
    """Return the findings of `result.ace`, sorted by tier and then by descending severity.

    The tiers are: shortcut warnings, inconclusive findings, each class's first finding and off-object
    concepts, and the rest.
    """
    assert result.ace is not None
    class_results, keyed_findings = result.ace.classes, []
    has_multiple_layers = len({class_result.layer for class_result in class_results}) > 1
    performances = result.performance.classes if result.performance else ()
    needing_object = {item.index for item in performances if item.object_removal and item.object_removal.needs_object}
    for class_result in class_results:
        subject = format_class_name(class_result, has_multiple_layers)
        for index, finding in enumerate(
            _list_class_findings(class_result, subject, class_result.index in needing_object)
        ):
            is_primary = not index or (finding.concept is not None and finding.concept.on_object is False)
            tier = 0 if finding.is_warning else 1 if finding.flags else 2 if is_primary else 3
            keyed_findings.append(((tier, -finding.severity), finding))
    return [finding for _, finding in sorted(keyed_findings, key=lambda pair: pair[0])]


def format_class_name(class_result: ClassResult, has_multiple_layers: bool) -> str:
    """Return the class name, followed by the layer if `has_multiple_layers`."""
    return f"{class_result.label} (at {class_result.layer})" if has_multiple_layers else class_result.label


def format_concept_name(name: str, words: list[str]) -> str:
    """Return `name`, followed by the first of the suggested `words` if there is one."""
    return f"{name} (perhaps “{words[0]}”)" if words else name


def get_shortcut_flags(class_result: ClassResult, concept: Concept) -> tuple[str, ...]:
    """Return the shortcut indicators of `concept`. Only a significant concept has any."""
    if not concept.significant or concept.share is None:
        return ()
    share, area = concept.share, concept.area or 0
    may_be_object = concept.on_object or (concept.on_object is None and area > _MAX_MARK_AREA)
    is_small = share >= max(_MIN_SUSPICIOUS_SHARE, area * (_MIN_ON_OBJECT_DENSITY if may_be_object else _MIN_DENSITY))
    if concept.on_object and not concept.is_located_by_border:  # only a small patch of a known object may be a mark
        is_small &= concept.inside is not None and (concept.object_coverage or 0) < _MAX_MARK_AREA
    # A background that only occludes the baseline image's object gets a share below its area.
    is_off_object = concept.on_object is False and share >= min(area, _OFF_OBJECT_SHARE_THRESHOLD)
    # The object's fringe, which carries some of its evidence, often reaches the image's border.
    is_off_object &= share >= _MIN_SUSPICIOUS_SHARE or (not concept.is_located_by_border and share >= 2 * area)
    is_off_object &= not _is_share_from_object(class_result, concept)
    return (OFF_OBJECT,) * is_off_object + (SMALL_AREA,) * is_small


def _is_share_from_object(class_result: ClassResult, concept: Concept) -> bool:
    """Return whether `concept` covers much of the object, outside of which the ground truth shows no evidence."""
    interval, coverage = class_result.outside_interval, concept.object_coverage or 0
    return interval is not None and interval[1] < MIN_SIGNIFICANT_SHARE and coverage > _MIN_OBJECT_COVERAGE


def _list_class_findings(class_result: ClassResult, subject: str, needs_object: bool) -> list[Finding]:
    significant = [concept for concept in class_result.concepts if concept.significant and not concept.duplicate_of]
    findings = [_make_concept_finding(class_result, concept, subject) for concept in significant] or [
        _make_inconclusive_finding(class_result, subject)
    ]
    if significant and (first := class_result.concepts[0]) is not significant[0] and first.share is not None:
        name, interval = format_concept_name(first.name, first.words), _describe_share_interval(class_result, first)
        sentence = f"For {subject}, {name} may matter most, but varies too much to tell."
        findings.append(Finding(class_result, sentence, interval, (INCONCLUSIVE,), concept=first))
    # Pasting a tiny object's exact mask cuts off the edges by which it is seen, so the removal test takes precedence.
    findings += [] if needs_object else _list_background_findings(class_result, subject)
    findings += _list_lowering_findings(class_result, subject) + _list_false_detection_findings(class_result, subject)
    return findings + _list_cue_findings(class_result, subject)


def _list_lowering_findings(class_result: ClassResult, subject: str) -> list[Finding]:
    """Return a finding for each concept whose whole interval is clearly negative."""
    return [
        Finding(
            class_result,
            f"For {subject}, {format_concept_name(concept.name, concept.words)} lowers the model's score: "
            f"it takes away {-concept.share:.0%} of the evidence, from {concept.area:.0%} of the image.",
            _describe_share_interval(class_result, concept),
            concept=concept,
        )
        for concept in class_result.concepts
        if concept.share is not None and (concept.share_high or 0) < -MIN_SIGNIFICANT_SHARE and not concept.duplicate_of
    ]


def _list_false_detection_findings(class_result: ClassResult, subject: str) -> list[Finding]:
    if not class_result.false_detection_count:
        return []
    concept = max(class_result.concepts, key=lambda concept: concept.false_detection_share or 0)
    sentence = (
        f"The {class_result.false_detection_count} most confident false detections of {subject} rest mainly on "
        f"{format_concept_name(concept.name, concept.words)}, "
        f"which brings {concept.false_detection_share:.0%} of their evidence."
    )
    return [Finding(class_result, sentence, concept=concept, is_about_false_detections=True)]


def _make_concept_finding(class_result: ClassResult, concept: Concept, subject: str) -> Finding:
    prefix = f"For {subject}, the model relies on {format_concept_name(concept.name, concept.words)}"
    if concept.verdict_from_removal:
        return Finding(class_result, f"{prefix}, by TCAV and by removal.", concept=concept)
    assert concept.share is not None
    flags, density = get_shortcut_flags(class_result, concept), concept.share / max(concept.area or 0, 0.01)
    severity = (concept.share_low or 0) * min(density, 1) * (1 + len(flags))
    if concept.is_located_by_border and OFF_OBJECT in flags:
        severity *= _BORDER_LOCATION_WEIGHT
    suffix = ""
    if concept.is_located_by_border:
        suffix = ", apparently on the object" if concept.on_object else ", apparently in the background"
    elif concept.on_object is False:
        suffix = ", off the object" if concept.inside is not None else ", and looks unlike the object"
    elif concept.on_object:
        suffix = ", on the object" if concept.inside is not None else ", and looks like the object"
    is_placed = concept.on_object is not None and not concept.is_located_by_border
    if not is_placed and concept is class_result.concepts[0] and is_attribution_uniform(class_result):
        conclusion = "the object adds no more than the rest" if flags else "this share comes from its size"
        suffix += f". The evidence is spread evenly over the image, so {conclusion}"
    return Finding(
        class_result,
        f"{prefix}: it brings {concept.share:.0%} of the evidence from {concept.area:.0%} of the image{suffix}.",
        _describe_share_interval(class_result, concept) + _explain_missing_flag(class_result, concept, flags),
        flags,
        severity / (4 if concept.on_object else 1),  # a part of the object is the least suspicious
        concept,
    )


def _explain_missing_flag(class_result: ClassResult, concept: Concept, flags: tuple[str, ...]) -> str:
    """Return why a significant `concept` that lies off the object has no flag, or "" for any other."""
    if flags or concept.on_object is not False:
        return ""
    if _is_share_from_object(class_result, concept):
        return " This is no warning: it also covers part of the object, and no evidence lies outside that."
    if (concept.share or 0) < (concept.area or 0):
        return " This is no warning, since any background of that size earns about as much."
    return f" This is no warning: under {_MIN_SUSPICIOUS_SHARE:.0%}, it may be just the object's fringe."


def _describe_share_interval(class_result: ClassResult, concept: Concept) -> str:
    return _describe_interval(concept.share_low, concept.share_high, class_result.share_photos)


def _describe_interval(low: float | None, high: float | None, image_count: int | None = None) -> str:
    suffix = f", measured on {image_count} held-out images" if image_count else ""
    return "" if low is None else f"Very likely between {low:z.0%} and {high:z.0%}{suffix}."


def _make_inconclusive_finding(class_result: ClassResult, subject: str) -> Finding:
    """Return the finding for a class without a significant concept."""
    first = next(iter(class_result.concepts), None)
    if first is None:
        sentence = "no concept recurs in enough images."
    elif class_result.inconclusive:
        sentence = f"nothing can be concluded, because {class_result.inconclusive}."
    elif first.share is None:
        sentence = (
            f"{format_concept_name(first.name, first.words)} ranks first of {len(class_result.concepts)} concepts. "
            "Its share wasn't measured on held-out images, so this is a lead, not a finding."
        )
    else:
        sentence = (
            f"{class_result.share_photos} images are too few to show that any concept has over "
            f"{MIN_SIGNIFICANT_SHARE:.0%} of the evidence. {first.name} leads, with {first.share:z.0%}"
            f"{format_interval(first.share_low, first.share_high)}."
        )
    return Finding(class_result, f"For {subject}, {sentence}", flags=(INCONCLUSIVE,), concept=first)


def _list_background_findings(class_result: ClassResult, subject: str) -> list[Finding]:
    """Return at most one finding on the attribution share outside the object."""
    if class_result.truth_photos is None:
        return []
    if class_result.outside_share is None or class_result.outside_interval is None:
        sentence = (
            f"too few images have a ground truth ({class_result.truth_photos}) to show how much lies outside the object"
        )
        return [Finding(class_result, f"For {subject}, {sentence}.", flags=(INCONCLUSIVE,))]
    off_object = [
        concept
        for concept in class_result.concepts
        if OFF_OBJECT in get_shortcut_flags(class_result, concept) and not concept.duplicate_of
    ]
    if off_object and (off_object[0].share or 0) > class_result.outside_share - _MIN_SUSPICIOUS_SHARE:
        return []  # redundant with that concept's finding
    is_majority = class_result.outside_share >= _MAJORITY_SHARE
    return [
        Finding(
            class_result,
            f"For {subject}, {class_result.outside_share:z.0%} of the evidence lies outside the object.",
            _describe_interval(*class_result.outside_interval, class_result.truth_photos),
            (OFF_OBJECT,) * is_majority,
            2 * class_result.outside_interval[0],
        )
    ]


def _list_cue_findings(class_result: ClassResult, subject: str) -> list[Finding]:
    """Return a finding for each global cue that carries most of the log-odds difference."""
    return [
        Finding(
            class_result,
            f"For {subject}, {class_result.swaps[cue]:.0%} of the evidence moves when "
            f"{_CUE_DESCRIPTIONS[cue]} is swapped with that of baseline images.",
            _describe_interval(low, high),
            (GLOBAL_CUE,),
            low,
            cue=cue,
        )
        for cue, (low, high) in class_result.swap_intervals.items()
        if class_result.swaps[cue] >= (_MIN_DETAIL_SHARE if cue == "detail" else _MAJORITY_SHARE)
        and low > _MIN_SUSPICIOUS_SHARE
    ]
