"""The summary and the row selection of the `comparison` section."""

from collections import Counter

from ..plurals import format_count, join_names
from ..results.comparison import (
    MIN_NOTABLE_SIGMAS,
    AccuracyRow,
    Comparison,
    EffectRow,
    NeuronRow,
    RunAccuracy,
    RunEffect,
    RunShare,
)
from ..results.groups import find_worst_group
from ..results.result import StoredResult
from .findings import format_concept_name

_MAX_SUMMARY_CONCEPTS = 3
_MAX_DISPLAYED_CLASSES = 10


def summarize_comparison(result: StoredResult) -> list[str]:
    """Return the summary sentences of `result.comparison`."""
    comparison = result.comparison
    assert comparison is not None
    return [
        *_summarize_gates(comparison),
        *_summarize_performance(comparison),
        *(_summarize_shares(comparison) or _summarize_effects(comparison)),
        *_summarize_localizations(comparison),
        *_summarize_neurons(comparison),
        *comparison.notes,
    ]


def name_accuracy_row(row: AccuracyRow) -> str:
    """Return what `row` measures, such as "recall of boat"."""
    if row.kind == "slice":
        return f"accuracy on {row.name}"
    metric = row.kind.replace("_", " ").replace("iou", "IoU")
    return metric if row.label is None else f"{metric} of {row.label}"


def format_score(row: AccuracyRow, value: float) -> str:
    return f"{value:.3g}" if row.is_error else f"{value:.1%}"


def format_difference(row: AccuracyRow, entry: RunAccuracy) -> str:
    """Format the difference of `entry` from the first run with its interval, or for that run, its own interval."""
    if entry.difference is None or entry.difference_interval is None:
        return "({} to {})".format(*(format_score(row, bound) for bound in entry.interval))
    values = entry.difference, *entry.difference_interval
    if row.is_error:
        return "{:+z.3g} ({:+z.3g} to {:+z.3g})".format(*values)
    return "{:+z.1f} points ({:+z.1f} to {:+z.1f})".format(*(100 * value for value in values))


def split_accuracy_rows(comparison: Comparison) -> tuple[list[AccuracyRow], list[AccuracyRow]]:
    """Return the rows to show, and those to collapse: of many classes, the ones whose score changes least."""
    recalls = [row for row in comparison.performance if not row.is_overall and row.name is None]
    recalls.sort(key=lambda row: max((entry.is_significant, abs(entry.difference or 0)) for entry in row.runs))
    collapsed_ids = {id(row) for row in recalls[:-_MAX_DISPLAYED_CLASSES]}
    displayed = [row for row in comparison.performance if id(row) not in collapsed_ids]
    return displayed, [row for row in comparison.performance if id(row) in collapsed_ids]


def describe_worst_group(entry: RunShare) -> str:
    """Return the accuracy of the worst group of `entry`, with its name and size."""
    group = find_worst_group(entry.groups)
    images = f"{format_count(group.photos, 'image')} of {group.label or 'other things'}"
    return f"{group.accuracy:.0%} ({images} {'with' if group.has_concept else 'without'} it)"


def list_shared_effects(comparison: Comparison) -> list[EffectRow]:
    """Return the effect rows that more than one run has."""
    return [row for row in comparison.effects if len(get_deepest_effects(row)) > 1]


def split_featured_effects(comparison: Comparison) -> tuple[list[EffectRow], list[EffectRow]]:
    """Split the shared effects into those that get a card, including all in the summary, and the rest."""
    rows = list_shared_effects(comparison)
    unconfirmed = [index for index, row in enumerate(rows) if row.is_unconfirmed and row.is_notable][
        :_MAX_SUMMARY_CONCEPTS
    ]
    featured = {*range(2 * _MAX_SUMMARY_CONCEPTS), *unconfirmed}
    return [row for i, row in enumerate(rows) if i in featured], [
        row for i, row in enumerate(rows) if i not in featured
    ]


def list_shared_neurons(comparison: Comparison) -> list[NeuronRow]:
    """Return the neuron rows that more than one run has."""
    return [row for row in comparison.neurons if len({entry.run for entry in row.runs}) > 1]


def get_deepest_effects(row: EffectRow) -> dict[int, RunEffect]:
    """Return the effect at each run's deepest layer, by run index."""
    return {effect.run: effect for effect in row.effects}


def format_effect(effect: RunEffect | None) -> str | None:
    """Format `effect` with its z-score if it has one. Return None for None."""
    if effect is None:
        return None
    return f"{effect.effect:+.4f}" + ("" if effect.sigmas is None else f" ({effect.sigmas:+.1f} σ)")


def compute_null_axis_limit(row: EffectRow, effect: RunEffect) -> float:
    """Return the half-width of the axis of `effect`, such that all nulls of `row` are drawn equally wide."""

    def compute_extent(entry: RunEffect) -> float:
        return max(abs(value) for value in (entry.effect, *entry.null, 1e-9))

    if any(entry.sigmas is None for entry in row.effects):
        return 1.1 * max(map(compute_extent, row.effects))
    relative_extent = max(compute_extent(entry) / (entry.null[5] - entry.null[1]) for entry in row.effects)
    return 1.1 * relative_extent * (effect.null[5] - effect.null[1])


def _summarize_gates(comparison: Comparison) -> list[str]:
    counts = Counter(gate.verdict for gate in comparison.gates)
    counts_text = ", ".join(
        f"{counts[verdict]} {verdict}" for verdict in ("failed", "undecided", "passed") if counts[verdict]
    )
    return [f"Gates: {counts_text}."] * bool(comparison.gates) + [
        f"Gate {gate.number}{f' ({gate.name})' if gate.name else ''} "
        f"{'failed' if gate.verdict == 'failed' else 'is undecided'}: {gate.rule}. {gate.detail}"
        for gate in comparison.gates
        if gate.verdict != "passed"
    ]


def _summarize_performance(comparison: Comparison) -> list[str]:
    """Return a sentence on each later run's accuracy, and on the classes and slices that change significantly."""
    sentences, first_name = [], comparison.runs[0].name
    rows = [row for row in comparison.performance if not row.is_overall]
    for overall, entry in ((row, entry) for row in comparison.performance if row.is_overall for entry in row.runs[1:]):
        sentence = (
            f"On the same {format_count(entry.image_count, 'image')}, {comparison.runs[entry.run].name} has "
            f"{'an' if overall.kind == 'accuracy' else 'a'} {name_accuracy_row(overall)} of "
            f"{format_score(overall, entry.accuracy)}, which is {format_difference(overall, entry)} from {first_name}."
        )
        changes = [
            (item.difference or 0, row)
            for row in rows
            for item in row.runs
            if item.run == entry.run and item.is_significant
        ]
        for word, sign in (("worse", -1), ("better", 1)):
            direction = -sign if overall.is_error else sign
            if names := [
                f"{name_accuracy_row(row)} ({f'{change:+.3g}' if row.is_error else f'{100 * change:+.0f}'})"
                for change, row in sorted(changes, key=lambda change: -direction * change[0])
                if direction * change > 0
            ]:
                sentence += f" It is clearly {word} in {join_names(names)}."
        sentences.append(sentence)
    return sentences


def _summarize_shares(comparison: Comparison) -> list[str]:
    sentences = []
    for row in comparison.shares[:_MAX_SUMMARY_CONCEPTS]:
        names = [comparison.runs[entry.run].name for entry in row.runs]
        shares = join_names(
            f"{'unknown' if entry.interval is None else format(entry.share, 'z.0%')} in {name}"
            for name, entry in zip(names, row.runs, strict=True)
        )
        worst_groups = join_names(
            f"{describe_worst_group(entry)} in {name}" for name, entry in zip(names, row.runs, strict=True)
        )
        sentences.append(
            f"The share of {format_concept_name(row.concept, row.words)} in the evidence for {row.label} is {shares}. "
            f"With it taken out or pasted in, the worst group's accuracy is {worst_groups}."
        )
    return sentences


def _summarize_effects(comparison: Comparison) -> list[str]:
    if not (rows := list_shared_effects(comparison)):
        return []
    if all(row.difference is None for row in rows):
        return [
            f"{format_count(len(rows), 'shared concept')} had too few random images to put the effects on one scale."
        ]
    notable = [row for row in rows if row.is_notable]
    confirmed, unconfirmed = ([row for row in notable if row.is_unconfirmed == flag] for flag in (False, True))
    prefix = f"The effect that differs most{' among confirmed concepts' if unconfirmed else ''} is that of"
    sentences = [
        f"{'Next is' if index else prefix} {_describe_effect(comparison, row)}"
        for index, row in enumerate(confirmed[:_MAX_SUMMARY_CONCEPTS] if notable else rows[:1])
    ]
    sentences += [
        f"The models differ in the effect of {_describe_effect(comparison, row)}"
        for row in unconfirmed[:_MAX_SUMMARY_CONCEPTS]
    ]
    return [
        *sentences,
        f"The models differ by {MIN_NOTABLE_SIGMAS} σ or more in {len(notable)} of "
        f"{format_count(len(rows), 'shared concept')}, where σ is the "
        "standard deviation of random concepts' effects in each model.",
    ]


def _describe_effect(comparison: Comparison, row: EffectRow) -> str:
    values = ", ".join(
        f"{format_effect(effect)} in {comparison.runs[run].name}" for run, effect in get_deepest_effects(row).items()
    )
    sentence = f"{row.concept} on {row.label}: {values}."
    if row.is_unconfirmed:
        return f"{sentence} No audit has confirmed it, so it is a lead, not a finding."
    if row.discovered:
        run = next(comparison.runs[effect.run].name for effect in row.effects if effect.significant)
        return f"{sentence} The audit of {run} confirmed that it is relied on."
    return sentence


def _summarize_localizations(comparison: Comparison) -> list[str]:
    sentences = []
    run_counts = Counter(entry.task for entry in comparison.localization if entry.task is not None)
    for task in (task for task, count in run_counts.items() if count > 1):
        entries = [entry for entry in comparison.localization if entry.task == task]
        scores = "; ".join(
            f"{comparison.runs[entry.run].name} has IoU {entry.iou:.0%} and pointing {entry.pointing:.0%}, "
            f"highlighting {entry.highlighted:.0%}"
            for entry in entries
        )
        best_names = " and ".join(comparison.runs[entry.run].name for entry in entries if entry.best)
        outcome = (
            f"is localized best by {best_names}" if best_names else "is localized by no run better than by a fixed box"
        )
        sentences.append(
            f"On {entries[0].photos} annotated images, {entries[0].concept} {outcome}: {scores}. A fixed center "
            f"box has {entries[0].centre_iou:.0%} and {entries[0].centre_pointing:.0%}."
        )
    return sentences + [
        f"{comparison.runs[entry.run].name} highlights {entry.highlighted:.0%} of an image, so its scores don't count."
        for entry in comparison.localization
        if entry.floods
    ]


def _summarize_neurons(comparison: Comparison) -> list[str]:
    rows = list_shared_neurons(comparison)
    return [f"The report has each run's top neurons for {format_count(len(rows), 'shared concept')}."] if rows else []
