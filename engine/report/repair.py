"""The sentences of the `repair` section: the decision, the gain, the cost, and what is left."""

from ..plurals import format_count
from ..results.repair import Accuracies, AccuracyChange, CheckName, GroupAccuracy, ImageRequest, Repair
from ..results.result import StoredResult
from .findings import format_concept_name

_MAX_SUMMARY_CONCEPTS = 3
_MAX_SUMMARY_WARNINGS = 3
_METHOD_DESCRIPTIONS = {
    "counterfactuals": "adding counterfactuals: the same images with the shortcut removed or added, under their labels",
    "balancing": "giving more weight to the real images that contradict the shortcut",
    "both": "giving more weight to the real images that contradict the shortcut, and adding counterfactuals",
}
_MEASURES = {
    "accuracy": ("accuracy", ""),
    "f1": ("F1", "F1 is the mean over the images of the share of their objects and detections that are matched."),
    "iou": ("IoU", "IoU is the mean over the images of the overlap between their true and predicted masks."),
    "closeness": ("closeness", "Closeness is 100% minus the mean absolute error as a share of the values' range."),
}


def summarize_repair(result: StoredResult) -> list[str]:
    """Return the summary sentences of `result.repair`, the decision first."""
    repair = result.repair
    assert repair is not None
    sentences = [
        _describe_decision(repair, is_written=bool(repair.model_path) or "model.onnx" in result.files),
        _describe_gain(repair),
        _describe_cost(repair),
        _MEASURES[repair.measure][1],
        _describe_needed_images(repair),
        _describe_share(repair),
        _describe_remaining_warnings(repair),
    ]
    if repair.unseen_classes:
        count = format_count(repair.unseen_classes, "class")
        sentences.append(f"The repair had no images of {count} of the model, whose accuracy is therefore unchecked.")
    return list(filter(None, sentences))


def describe_method(repair: Repair) -> str:
    """Return the chosen method as a phrase that follows "by"."""
    return _METHOD_DESCRIPTIONS[repair.method]


def get_measure_name(repair: Repair) -> str:
    """Return the name of what the accuracies of `repair` measure, such as "accuracy" or "IoU"."""
    return _MEASURES[repair.measure][0]


def describe_group(repair: Repair, group: GroupAccuracy | ImageRequest) -> str:
    """Return the name of `group`, such as "boat without boat-1"."""
    prepositions = ("outside", "in") if group.concept in repair.slices else ("without", "with")
    return f"{group.label or 'other classes'} {prepositions[group.has_concept]} {group.concept}"


def find_worst_index(accuracies: Accuracies) -> int:
    """Return the index of the largest group whose accuracy is `accuracies.worst_group`."""
    groups = accuracies.groups
    return min(range(len(groups)), key=lambda i: (abs(groups[i].accuracy - accuracies.worst_group), -groups[i].photos))


def format_points(gain: float, interval: tuple[float, float]) -> str:
    """Return a change in accuracy and its interval in percentage points, such as "+5 points (−1 to +9)"."""
    gain_text, low, high = (f"{100 * value:+z.0f}".replace("-", "−").replace("+0", "0") for value in (gain, *interval))
    return f"{gain_text} {'point' if gain_text[1:] == '1' else 'points'} ({low} to {high})"


def _describe_decision(repair: Repair, is_written: bool) -> str:
    is_long = len(repair.concepts) > _MAX_SUMMARY_CONCEPTS
    subject = f"The repair of {f'{len(repair.concepts)} concepts' if is_long else ', '.join(repair.concepts)}"
    if repair.failure:
        return f"Don't change your model. {subject} failed its check, and no model was written: {repair.failure}."
    if is_written:
        return f"Ship model.onnx from the repair's directory. {subject} passed its check."
    return f"{subject} passed its check. It was a dry run, so there is no file to ship."


def _describe_gain(repair: Repair) -> str:
    check = repair.gain_check
    worst_before, worst_after = (item.groups[find_worst_index(item)] for item in (check.before, check.after))
    worst_group = (
        f"worst group went from {worst_before.accuracy:.0%} of {format_count(worst_before.photos, 'image')} "
        f"to {worst_after.accuracy:.0%} of {worst_after.photos}."
    )
    if check.conflicting is None:
        return f"Gain: on held-out images, the {worst_group}"
    sentence = f"Gain: on {_describe_conflicts(repair, repair.gain_measured_on, check.conflicting)} The {worst_group}"
    if check is repair and repair.real and (conflicting := repair.real.conflicting) and conflicting.gain:
        sentence += f" On {_describe_conflicts(repair, 'real', conflicting)}"
    return sentence


def _describe_conflicts(repair: Repair, check_name: CheckName, change: AccuracyChange) -> str:
    noun = {"test": "real test image", "real": "real image", "edited": "held-out image"}[check_name]
    note = {"test": "", "real": " (cross-validated)", "edited": " (mostly after an edit)"}[check_name]
    verb = "contradicts" if change.image_count == 1 else "contradict"
    outcome = _describe_change(repair, change.before, change.after, change.interval)
    return f"{format_count(change.image_count, noun)} that {verb} the shortcut{note}, {outcome}"


def _describe_cost(repair: Repair) -> str:
    sentences = [
        f"your {format_count(check.photos, noun)}{note}, "
        + _describe_change(repair, check.before.accuracy, check.after.accuracy, check.gain_interval)
        for check, noun, note in ((repair.test, "test image", ""), (repair.real, "own image", " (cross-validated)"))
        if check
    ]
    if not repair.real:
        before, after = repair.before.accuracy, repair.after.accuracy
        sentences.append(f"the held-out images as they are, accuracy went from {before:.0%} to {after:.0%}.")
    return f"Cost: on {' On '.join(sentences)}"


def _describe_change(repair: Repair, before: float, after: float, interval: tuple[float, float]) -> str:
    change = format_points(after - before, interval)
    return f"{get_measure_name(repair)} went from {before:.0%} to {after:.0%}, by {change}."


def _describe_needed_images(repair: Repair) -> str | None:
    kinds = [f"{describe_group(repair, item)} (it had {item.image_count})" for item in repair.needed_images]
    if not kinds:
        return None
    return f"Collect about 30 more real images of each kind: {'; '.join(kinds)}. Add them to --photos or --test."


def _describe_share(repair: Repair) -> str | None:
    before, after = repair.before.share, repair.after.share
    if before is None or after is None or repair.failure:
        return None
    other_changes = [change for change in repair.shares if not change.is_repaired]
    largest = max(other_changes, key=lambda change: (change.after or 0) - (change.before or 0), default=None)
    sentence = f"The shortcut's share of the evidence went from {before:z.0%} to {after:z.0%}."
    if largest and after < before:
        sentence += f" The share of {format_concept_name(largest.name, largest.words)} rose most."
    return sentence


def _describe_remaining_warnings(repair: Repair) -> str | None:
    if repair.remaining is None:
        return None if repair.failure else "The repaired model wasn't audited, so other shortcuts may be left."
    warnings = [finding.text for finding in repair.remaining.findings if finding.severity == "warning"]
    if not warnings:
        return "What is left: a new audit of the repaired classes gives no warning, within what it could check."
    count = format_count(len(warnings), "warning")
    return f"What is left: a new audit, with its own concept names, gives {count}. " + " ".join(
        warnings[:_MAX_SUMMARY_WARNINGS]
    )
