"""Summaries and charts of the `hint` and `localization` sections."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from ..plurals import format_count
from ..results.neurons import ConceptProbe, HintResult, Interval, Localization, MultimodalNeuron, find_common_category
from ..results.result import StoredResult
from .charts import ACCENT_COLOR, MUTED_COLOR, PALETTE, WARNING_COLOR, escape_label

_MAX_SUMMARY_CONCEPTS = 4
_MAX_CHART_CONCEPTS, _MAX_SANKEY_NEURONS = len(PALETTE), 10
_MAX_BARS = 20


def summarize_hint(result: StoredResult) -> list[str]:
    """Return the summary sentences of `result.hint`, which describe its last layer."""
    hint = result.hint
    assert hint is not None
    layer = hint.layers[-1]
    probes = list_layer_probes(hint, layer.name)
    reported = [probe for probe in probes if not probe.withheld]
    sentences = [
        f"At {layer.name}, {len(probe.responsible)} of {layer.neurons} neurons {_conjugate_be(len(probe.responsible))} "
        f"enough to recognise {probe.name}, led by {format_top_neurons(probe, 3)}. With all of them, its F1 on "
        f"held-out images is {probe.f1:.2f} (chance {probe.chance_f1:.2f})."
        for probe in reported[:_MAX_SUMMARY_CONCEPTS]
    ]
    if remaining := reported[_MAX_SUMMARY_CONCEPTS:]:
        sentences.append(f"The report has the neurons of {format_count(len(remaining), 'more category')}.")
    if pair := next(_iter_unrelated_pairs(hint, layer.name), None):
        sentences.append(
            "Neuron {} is among the top ten of both {} and {}, which have no common category.".format(*pair)
        )
    if withheld := [probe for probe in probes if probe.withheld]:
        suffix = f" The same goes for {format_count(len(withheld) - 1, 'more category')}." if withheld[1:] else ""
        sentences.append(f"No neurons are named for {withheld[0].name}: {withheld[0].withheld}.{suffix}")
    if unconverged := [probe for probe in hint.concepts if is_unconverged(hint, probe)]:
        max_error = max(probe.shapley_error or 0 for probe in unconverged)
        sentences.append(
            f"Shapley sampling reached its cap for {format_count(len(unconverged), 'category')}, "
            f"with errors up to {max_error:.1%}."
        )
    if hint.photos < hint.photos_given:
        sentences.append(f"The neurons were found from {hint.photos} of the {hint.photos_given} images.")
    return sentences


def _iter_unrelated_pairs(hint: HintResult, layer: str) -> Iterator[tuple[int, str, str]]:
    """Yield a neuron's index and two of its categories that have no common ancestor."""
    for neuron in hint.multimodal:
        for first, second in combinations((role.concept for role in neuron.roles), 2):
            if neuron.layer == layer and find_common_category((first, second), hint.concepts) is None:
                yield neuron.index, first, second


def describe_relation(hint: HintResult, neuron: MultimodalNeuron) -> str:
    """Return a phrase on the narrowest category that contains all categories of `neuron`."""
    name = find_common_category((role.concept for role in neuron.roles), hint.concepts)
    return "no common category" if name is None else f"all within {name}"


def find_class_category(hint: HintResult, class_index: int) -> ConceptProbe | None:
    """Return the narrowest category that contains the class `class_index`, or None if there is none."""
    probes = (probe for probe in hint.concepts if class_index in probe.classes)
    return min(probes, key=lambda probe: (len(probe.classes), -len(probe.ancestors)), default=None)


def group_classes_by_category(result: StoredResult) -> dict[str | None, dict[int, str]]:
    """Map each category's name to the names of the classes for which it is the narrowest. None has all others."""
    assert result.hint is not None
    audited_names = {class_result.index: class_result.label for class_result in result.classes.values()}
    groups: dict[str | None, dict[int, str]] = {}
    for index, name in (audited_names | result.hint.class_names).items():
        category = find_class_category(result.hint, index)
        groups.setdefault(category.name if category else None, {})[index] = name
    return groups


def summarize_localization(result: StoredResult) -> list[str]:
    """Return the summary sentences of `result.localization`."""
    localization = result.localization
    assert localization is not None
    neuron_clause = (
        ""
        if localization.neurons is None
        else f" and {len(localization.neurons)} of its neurons (by {localization.select})"
    )
    found_count = sum(image.peak > 0.5 if image.is_found is None else image.is_found for image in localization.located)
    calibration = "The threshold wasn't calibrated on other classes' images, so some may be false alarms."
    if localization.false_alarm_rate is not None:
        calibration = f"At most about {localization.false_alarm_rate:.0%} of other classes' images give a false alarm."
    sentences = [
        f"{localization.concept} is found in {found_count} of {format_count(len(localization.located), 'image')}, "
        f"using {localization.layer}{neuron_clause}. {calibration}",
        _describe_metrics(localization),
    ]
    if localization.warning:
        sentences.append(f"Don't rely on these maps of {localization.concept}: {localization.warning}.")
    if localization.ignored_objects:
        sentences.append(
            f"Scored against the labels {_format_names(localization.objects)}, and not "
            f"{_format_names(localization.ignored_objects)}. --object changes that."
        )
    if localization.training_photos:
        sentences.append(
            f"{localization.training_photos} of the images also trained the classifier, which flatters it."
        )
    return sentences


def _describe_metrics(metrics: Localization) -> str:
    if metrics.accuracy_interval is None:
        return (
            f"With no ground truth, the maps are compared with {metrics.against} saliency: the peak is in the salient "
            f"region in {metrics.pointing:.1%} of the images; Spearman {metrics.spearman:.2f}, SSIM {metrics.ssim:.2f}."
        )
    return (
        f"The box matches a true one in {metrics.accuracy:.1%} {_format_range(metrics.accuracy_interval)} of the "
        f"{format_count(metrics.photos, 'annotated image')}, "
        f"where a fixed centre box scores {metrics.centre_accuracy:.1%}. The peak "
        f"is on the object in {metrics.pointing:.1%}, and {metrics.highlighted:.0%} of an image is highlighted."
    )


def _format_range(interval: Interval) -> str:
    return f"({interval[0]:.0%}–{interval[1]:.0%})"


def _conjugate_be(count: int) -> str:
    return "is" if count == 1 else "are"


def _format_names(names: Sequence[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if names[8:] else "")


def list_layer_probes(hint: HintResult, layer: str) -> list[ConceptProbe]:
    """Return the probes of `hint` at `layer`."""
    return [probe for probe in hint.concepts if probe.layer == layer]


def format_sign(sign: int) -> str:
    """Return "against" for a negative `sign`, else "for"."""
    return "against" if sign < 0 else "for"


def is_unconverged(hint: HintResult, probe: ConceptProbe) -> bool:
    """Return whether the Shapley sampling of `probe` stopped at its limit, above `hint.tolerance`."""
    return (probe.shapley_error or 0) > hint.tolerance


def format_top_neurons(probe: ConceptProbe, count: int) -> str:
    """Format the indices of the top `count` responsible neurons, with best word and negative sign if any."""
    notes = (
        [f"“{word}”" for word in neuron.words[:1]] + ["against"] * (neuron.sign < 0)
        for neuron in probe.responsible[:count]
    )
    return ", ".join(
        f"{neuron.index} ({', '.join(note)})" if note else str(neuron.index)
        for neuron, note in zip(probe.responsible, notes, strict=False)
    )


def flatten_hierarchy(hint: HintResult) -> list[tuple[int, list[ConceptProbe]]]:
    """Return each concept's depth and its probe at each layer, in preorder of the hierarchy."""
    probes_by_name: dict[str, list[ConceptProbe]] = {}
    for probe in hint.concepts:
        probes_by_name.setdefault(probe.name, []).append(probe)

    def iter_descendants(parent: str | None, depth: int) -> Iterator[tuple[int, list[ConceptProbe]]]:
        for name, probes in probes_by_name.items():
            if probes[0].parent == parent:
                yield depth, probes
                yield from iter_descendants(name, depth + 1)

    return list(iter_descendants(None, 0))


def build_sankey_figure(probes: Sequence[ConceptProbe]) -> tuple[dict[str, Any], int]:
    """Return a Sankey figure of the top neurons of `probes`, and its height in pixels.

    A link's width is the neuron's fraction of the concept's total Shapley value.
    """
    probes = probes[:_MAX_CHART_CONCEPTS]
    neuron_count = _MAX_SANKEY_NEURONS if len(probes) <= 6 else _MAX_SANKEY_NEURONS // 2
    links = [(i, probe, neuron) for i, probe in enumerate(probes) for neuron in probe.responsible[:neuron_count]]
    neuron_indices = list(dict.fromkeys(neuron.index for _, _, neuron in links))
    colors = list(PALETTE[: len(probes)])
    trace = {
        "type": "sankey",
        "valueformat": ".1%",
        "arrangement": "fixed",
        "node": {
            "label": [escape_label(probe.name) for probe in probes] + [f"neuron {index}" for index in neuron_indices],
            "color": colors + [MUTED_COLOR] * len(neuron_indices),
            "line": {"width": 0},
            "pad": 9,
            "thickness": 12,
        },
        "link": {
            "source": [len(probes) + neuron_indices.index(neuron.index) for _, _, neuron in links],
            "target": [i for i, _, _ in links],
            "value": [probe.shapley[neuron.index] / sum(probe.shapley) for _, probe, neuron in links],
            # Not "label": on hover, Plotly highlights every link with the same label.
            "customdata": [format_sign(neuron.sign) for _, _, neuron in links],
            "hovertemplate": "%{source.label} fires %{customdata} %{target.label}",
            "color": [_make_translucent(colors[i]) for i, _, _ in links],
        },
    }
    layout = {"margin": {"l": 8, "r": 8, "t": 8, "b": 8}}
    return {"data": [trace], "layout": layout}, 80 + 19 * max(len(neuron_indices), len(probes))


def _make_translucent(color: str) -> str:
    return "rgba({},{},{},0.35)".format(*bytes.fromhex(color[1:]))


def build_shapley_figure(probe: ConceptProbe) -> dict[str, Any]:
    """Return a bar chart of the largest Shapley values of `probe`, with error bars of two standard errors."""
    values, signs = np.array(probe.shapley), {neuron.index: neuron.sign for neuron in probe.responsible}
    top_indices = np.argsort(-values, kind="stable")[:_MAX_BARS].tolist()
    trace = {
        "type": "bar",
        "x": [str(index) for index in top_indices],
        "y": values[top_indices].tolist(),
        "error_y": {
            "array": [2 * probe.shapley_se[i] for i in top_indices],
            "thickness": 1,
            "width": 2,
            "color": "#1e293b",
        },
        "marker": {
            "color": [
                MUTED_COLOR if i not in signs else WARNING_COLOR if signs[i] < 0 else ACCENT_COLOR for i in top_indices
            ]
        },
    }
    mean_line = {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": values.mean(), "y1": values.mean()}
    layout = {
        "xaxis": {"title": {"text": "neuron"}, "type": "category", "tickangle": -90, "dtick": 1},
        "yaxis": {"title": {"text": "Shapley value", "standoff": 8}, "exponentformat": "e", "automargin": True},
        "shapes": [mean_line | {"line": {"width": 1, "dash": "dot"}}],
        "margin": {"l": 64, "r": 8, "t": 12, "b": 60},
    }
    return {"data": [trace], "layout": layout}


def build_layers_figure(hint: HintResult) -> dict[str, Any]:
    """Return a line chart of each concept's held-out F1 by layer."""
    traces = [
        {
            "x": [escape_label(probe.layer) for probe in probes],
            "y": [probe.f1 for probe in probes],
            "name": escape_label(probes[0].name),
            "mode": "lines+markers",
        }
        for _, probes in flatten_hierarchy(hint)[:_MAX_CHART_CONCEPTS]
    ]
    layout = {
        "xaxis": {"type": "category", "categoryarray": [escape_label(layer.name) for layer in hint.layers]},
        "yaxis": {"title": {"text": "F1 on held-out images"}, "range": [0, 1.02]},
        "showlegend": True,
    }
    return {"data": traces, "layout": layout}
