"""The values in a comparison that a gate selects."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from ..data.hierarchy_graph import normalize_name
from ..plurals import format_count, join_names
from ..results.comparison import AccuracyRow, ComparedRun, Comparison
from ..results.groups import find_worst_group
from .gates_file import EFFECT_METRICS, OVERALL_METRICS, PER_CONCEPT_METRICS, SHARED_METRICS, Gate


class UndecidedError(Exception):
    """A gate can't be decided. The message is stored as the outcome's `detail`."""


@dataclass(frozen=True)
class Measurement:
    """A metric's value in one run. Values of two runs are comparable if they have the same `subject_id`.

    `subject` follows the value in a sentence. A value with a `caveat` can fail a gate but not pass it, and a
    missing value must have one. `label` is set if the gate must hold for every class that the baseline has.
    """

    subject_id: Hashable
    subject: str
    layer: str
    value: float | None
    caveat: str | None = None
    label: str | None = None


def read_measurements(gate: Gate, comparison: Comparison, run_index: int) -> list[Measurement]:
    """Return the values of `gate.metric` in run `run_index`, or raise `UndecidedError` if it has none."""
    is_localization = any(entry.run == run_index for entry in comparison.localization)
    if gate.is_single_run_metric and not (gate.metric in SHARED_METRICS and gate.label is None and is_localization):
        return _read_evaluation(gate, comparison, run_index)
    readers = dict.fromkeys(PER_CONCEPT_METRICS, _read_shares) | dict.fromkeys(EFFECT_METRICS, _read_effects)
    readers |= {"outside_share": _read_outside_shares, "f1": _read_f1_scores}
    return readers.get(gate.metric, _read_localization)(gate, comparison, run_index)


def find_class_label(comparison: Comparison, run_index: int, class_index: int) -> str | None:
    """Return the label of the class `class_index` of run `run_index`, if `comparison` mentions it."""
    performance = comparison.runs[run_index].performance
    records = [
        *(performance.classes if performance else ()),
        *(comparison.performance if run_index == 0 else ()),
        *(entry for entry in comparison.outside if entry.run == run_index),
        *(row for row in (*comparison.shares, *comparison.effects) if row.found_in == run_index),
    ]
    return next((record.label for record in records if record.index == class_index), None)


def _read_evaluation(gate: Gate, comparison: Comparison, run_index: int) -> list[Measurement]:
    """Return the run's own figures. A change, or a run without any, takes those on the first run's images."""
    run = comparison.runs[run_index]
    layer = run.layers[-1] if run.layers else ""
    if gate.metric == "warning_count" and run.warning_count is not None:
        return [Measurement(None, "", layer, run.warning_count)]
    rows = [row for row in comparison.performance if row.kind == gate.metric]
    rows = [row for row in rows if not row.is_overall] or rows  # a regressor has both, and is judged by output
    is_paired = any(entry.run == run_index for row in rows for entry in row.runs)
    if is_paired and (gate.is_relative or run.performance is None):
        if not (rows := [row for row in rows if _matches_row(gate, row)]):
            raise UndecidedError(f"No image of the class {gate.label!r} was compared")
        return [_read_paired_accuracy(row, run_index, layer) for row in rows]
    measurements = _read_own_evaluation(gate, run, layer)
    if gate.metric == "slice_error_rate":  # a run on other images may not have found a slice that its model still has
        slices = [row for row in comparison.performance if row.kind == "slice" and _matches_row(gate, row)]
        if run_index:  # the first run's own figures cover them
            measurements += [_read_slice_error_rate(row, comparison, run_index, layer) for row in slices]
    return measurements


def _read_slice_error_rate(row: AccuracyRow, comparison: Comparison, run_index: int, layer: str) -> Measurement:
    name = f"{row.name} of {comparison.runs[0].name}"
    if (entry := next((entry for entry in row.runs if entry.run == run_index), None)) is None:
        return Measurement(row.name, "", layer, None, f"it wasn't measured on {name}")
    return Measurement(row.name, f" on {name}", layer, 1 - entry.accuracy)


def _read_paired_accuracy(row: AccuracyRow, run_index: int, layer: str) -> Measurement:
    subject = f" on {row.label}" if row.label else ""
    if (entry := next((entry for entry in row.runs if entry.run == run_index), None)) is None:
        return Measurement(
            row.label,
            subject,
            layer,
            None,
            f"the model has no class {row.label}" if row.label else "the model lacks some classes",
            row.label,
        )
    missing_count = row.image_count - entry.image_count
    caveat = f"the model lacks the classes of {format_count(missing_count, 'image')}" if missing_count else None
    return Measurement(row.label, subject, layer, entry.accuracy, caveat, row.label)


def _read_own_evaluation(gate: Gate, run: ComparedRun, layer: str) -> list[Measurement]:
    if run.performance is None:
        raise UndecidedError(f"{run.name} isn't an audit or an evaluation of labeled images")
    if gate.metric in ("accuracy", *OVERALL_METRICS):
        value = getattr(run.performance, gate.metric)
        caveat = f"{run.performance.task} has no {gate.metric}" if value is None else None
        return [Measurement((run.image_set, run.performance.image_count), "", layer, value, caveat)]
    classes = [item for item in run.performance.full_classes if _matches_class(gate, item.label, item.index)]
    if not classes:
        raise UndecidedError(f"{run.name} didn't evaluate the class {gate.label!r}")
    if gate.metric == "slice_error_rate":
        labels = {None, *(item.label for item in classes)}
        rates = [(rate, label) for label, rate in run.slice_error_rates or () if label in labels]
        rate, label = max(rates, key=lambda pair: pair[0], default=(0, None))
        return [Measurement((run.image_set, run.performance.image_count), f" on {label}" if label else "", layer, rate)]
    if gate.metric == "precision" and run.performance.sampled_classes:
        raise UndecidedError(f"{run.name} read only a sample of the other classes, which overstates precision")
    missing_reason = "{} was never predicted" if gate.metric == "precision" else f"{{}} has no {gate.metric}"
    return [
        Measurement(
            (run.image_set, normalize_name(item.label), item.image_count),
            f" on {item.label}",
            layer,
            value := getattr(item, gate.metric),
            missing_reason.format(item.label) if value is None else None,
            item.label,
        )
        for item in classes
    ]


def _read_shares(gate: Gate, comparison: Comparison, run_index: int) -> list[Measurement]:
    rows, measurements = enumerate(comparison.shares), []
    entries = [(row_index, row, entry) for row_index, row in rows for entry in row.runs if entry.run == run_index]
    for row_index, row, entry in entries:
        if not (_matches_concept(gate, row.concept) and _matches_class(gate, row.label, row.index)):
            continue
        if gate.metric == "worst_group":
            group, missing = find_worst_group(entry.groups), join_names(entry.missing_classes)
            subject = f" on {format_count(group.photos, 'image')} of {group.label or 'other things'}"
            subject += " with it" if group.has_concept else " without it"
            caveat = entry.caveat or (f"{missing} couldn't be measured" if missing else None)
            measurements.append(Measurement(row_index, subject, row.layer, group.accuracy, caveat))
        elif entry.interval is None:  # the model doesn't clearly separate the class, so a share is meaningless
            reason = f"the share of {row.concept} couldn't be told from {format_count(row.photos, 'image')}"
            measurements.append(Measurement(row_index, "", row.layer, None, reason))
        else:
            measurements.append(Measurement(row_index, f" on {row.label}", row.layer, entry.share, entry.caveat))
    if not measurements:
        run_name, available = comparison.runs[run_index].name, _list_names(row.concept for _, row, _ in entries)
        raise UndecidedError(f"{gate.concept!r} wasn't measured on {run_name}. These were: {available}")
    return measurements


def _read_outside_shares(gate: Gate, comparison: Comparison, run_index: int) -> list[Measurement]:
    run = comparison.runs[run_index]
    measurements = [
        Measurement(
            normalize_name(entry.label),
            f" on {entry.label}",
            entry.layer,
            entry.interval and entry.share,
            None if entry.interval else f"it couldn't be told for {entry.label}",
            entry.label,
        )
        for entry in comparison.outside
        if entry.run == run_index and _matches_class(gate, entry.label, entry.index)
    ]
    if not measurements:
        raise UndecidedError(f"{run.name} has no such share. Audit that class with --truth")
    return measurements + [
        Measurement(None, "", gate.layer or "", None, f"{label} had too few images", label)
        for label in run.unanalyzed_classes
        if _matches_class(gate, label, None)
    ]


def _read_effects(gate: Gate, comparison: Comparison, run_index: int) -> list[Measurement]:
    concept_rows = [(i, row) for i, row in enumerate(comparison.effects) if _matches_concept(gate, row.concept)]
    if not concept_rows:
        available = _list_names(row.concept for row in comparison.effects)
        raise UndecidedError(f"No run has a concept {gate.concept!r}. Theirs include: {available}")
    # A name refers to the first run that uses it: another run's boat-1 is a different concept.
    source_index = min(row.found_in for _, row in concept_rows)
    concept_rows = [(i, row) for i, row in concept_rows if row.found_in == source_index]
    class_rows = [(i, row) for i, row in concept_rows if _matches_class(gate, row.label, row.index)]
    if not class_rows:
        available = _list_names(row.label for _, row in concept_rows)
        raise UndecidedError(f"{gate.concept} wasn't scored for the class {gate.label!r}, only for {available}")
    measurements = []
    for row_index, row in class_rows:
        effects = [effect for effect in row.effects if effect.run == run_index]
        for effect in effects:
            value = getattr(effect, gate.metric)
            reason = "it had too few random images" if value is None else None
            measurements.append(Measurement(row_index, f" on {row.label}", effect.layer, value, reason))
        if not effects:
            reason = f"the {row.concept} of {comparison.runs[source_index].name} wasn't scored for {row.label}"
            measurements.append(Measurement(row_index, "", gate.layer or "", None, reason))
    return measurements


def _read_f1_scores(gate: Gate, comparison: Comparison, run_index: int) -> list[Measurement]:
    measurements = [
        Measurement(
            row_index, "", entry.layer, entry.f1, "it had too few images for an F1" if entry.f1 is None else None
        )
        for row_index, row in enumerate(comparison.neurons)
        for entry in row.runs
        if entry.run == run_index and _matches_concept(gate, row.concept)
    ]
    if not measurements:
        raise UndecidedError(f"{comparison.runs[run_index].name} has no classifier of {gate.concept!r}")
    return measurements


def _read_localization(gate: Gate, comparison: Comparison, run_index: int) -> list[Measurement]:
    run_name = comparison.runs[run_index].name
    entry = next((entry for entry in comparison.localization if entry.run == run_index), None)
    if entry is None or not _matches_concept(gate, entry.concept):
        raise UndecidedError(f"{run_name} isn't a run of `locate`{f' for {gate.concept!r}' if gate.concept else ''}")
    if entry.task is None and (gate.metric != "highlighted" or gate.is_relative):
        raise UndecidedError(f"{run_name} has no ground truth. Run `locate` with --truth")
    if entry.floods and gate.metric != "highlighted":
        raise UndecidedError(f"{run_name} highlights {entry.highlighted:.0%} of an image, so its scores don't count")
    return [Measurement(entry.task, "", entry.layer, getattr(entry, gate.metric))]


def _matches_concept(gate: Gate, concept_name: str) -> bool:
    return gate.concept is None or normalize_name(gate.concept) == normalize_name(concept_name)


def _matches_class(gate: Gate, class_name: str, class_index: int | None) -> bool:
    return gate.label in (None, class_index) or normalize_name(str(gate.label)) == normalize_name(class_name)


def _matches_row(gate: Gate, row: AccuracyRow) -> bool:
    return row.label is None or _matches_class(gate, row.label, row.index)


def _list_names(names: Iterable[str]) -> str:
    return join_names(dict.fromkeys(names)) or "none"
