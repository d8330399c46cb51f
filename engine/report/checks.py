"""Summaries and charts of the `sanity` and `attack` sections."""

from typing import Any

from ..plurals import format_count
from ..results.checks import Attack, SanityMethod, SanityResult
from ..results.result import StoredResult
from .charts import MUTED_COLOR, PALETTE

TRAINING_SET_LABELS = {
    "real": "Real images (the run's classifier)",
    "attacked": "The attacked regions",
    "before": "The same positions before the attack",
}

_METHOD_COLORS = (*PALETTE[:4], MUTED_COLOR)
_SIMILARITY_THRESHOLD = 0.5  # the rank correlation above which two maps clearly have the same layout


def summarize_sanity(result: StoredResult) -> list[str]:
    """Return the summary sentences of `result.sanity`."""
    sanity = result.sanity
    assert sanity is not None
    sentences = [
        f"The model's weights were shuffled in {format_count(len(sanity.randomized), 'step')} from the logits down, "
        f"and the maps of {sanity.concept} at {sanity.layer} were made again "
        f"for {format_count(sanity.photos, 'image')}. "
        "Correlations are Spearman's, with the intact model's maps."
    ]
    sentences += [_describe_method(sanity, method) for method in sanity.methods]
    return sentences + [f"{name} was left out: {reason}." for name, reason in sanity.left_out.items()]


def _describe_method(sanity: SanityResult, method: SanityMethod) -> str:
    last_step = method.steps[-1]
    correlations = (
        f"{last_step.saliency.spearman:.2f} with all layers random (the refitted classifier's: "
        f"{last_step.classifier.spearman:.2f})"
    )
    if sanity.intact_steps:
        early_correlation = method.steps[sanity.intact_steps].saliency.spearman
        correlations = f"{early_correlation:.2f} with only layers above {sanity.layer} random, and {correlations}"
    if last_step.saliency.spearman > _SIMILARITY_THRESHOLD:
        verdict = "It largely survives without the learned weights, so it says little about them"
    elif sanity.intact_steps and method.steps[sanity.intact_steps].saliency.spearman > _SIMILARITY_THRESHOLD:
        verdict = "It depends on the weights up to the layer, and far less on those that decide the class"
    else:
        verdict = "It depends on the learned weights"
    return f"{method.name}: the saliency's correlation is {correlations}. {verdict}."


def build_sanity_figure(sanity: SanityResult, map_kind: str, metric: str, title: str) -> dict[str, Any]:
    """Return a line chart of map similarity by randomization step, with one line per saliency method.

    `map_kind` names a field of SanityStep, and `metric` a field of MapSimilarity.
    """
    traces = []
    for index, method in enumerate(sanity.methods):
        points = [getattr(step, map_kind) for step in method.steps]
        trace = {
            "y": [getattr(point, metric) for point in points],
            "name": method.name,
            "mode": "lines+markers",
            "line": {"color": _METHOD_COLORS[index]},
        }
        if metric == "spearman":
            trace["error_y"] = {"array": [2 * point.spearman_se for point in points], "thickness": 1, "width": 2}
        traces.append(trace)
    layout = {
        "title": {"text": title, "font": {"size": 14}},
        "xaxis": {"title": {"text": "steps of randomisation"}, "dtick": 1, "zeroline": False},
        "yaxis": {"title": {"text": "Spearman" if metric == "spearman" else "SSIM"}, "rangemode": "tozero"},
        "legend": {"orientation": "h", "y": -0.3},
        "showlegend": True,
    }
    return {"data": traces, "layout": layout}


def summarize_attack(result: StoredResult) -> list[str]:
    """Return the summary sentences of `result.attack`."""
    attack = result.attack
    assert attack is not None
    success_count = sum(image.reached for image in attack.attacked)
    advice = " A larger --epsilon or more --steps would reach more." if attack.success < 0.95 else ""
    original_clause = ""
    if attack.original_area_before is not None:
        original_clause = (
            f"; the image's own concept goes from {attack.original_area_before:.0%} to {attack.original_area_after:.0%}"
        )
    sentences = [
        f"With no pixel value changed by more than {attack.epsilon} of 255, the model takes {success_count} of "
        f"{format_count(attack.photos, 'other image')} ({attack.success:.0%}) "
        f"for {attack.concept}.{advice}",
        f"At {attack.layer}, the classifier of {attack.concept} fires on {attack.area_before:.0%} of an image "
        f"before the attack and {attack.area_after:.0%} after{original_clause}.",
        _describe_transfer(attack),
    ]
    if attack.warning:
        sentences.append(f"Don't rely on these maps of {attack.concept}: {attack.warning}.")
    if attack.already:
        sentences.append(
            f"The attack skipped {format_count(attack.already, 'image')} that the model already took for it."
        )
    if attack.training_photos:
        sentences.append(
            f"{attack.training_photos} of the real images also trained the run's classifier, which flatters it."
        )
    return sentences


def _describe_transfer(attack: Attack) -> str:
    if not attack.transfer:
        return f"No classifier trained on the attacked regions was tested: {attack.no_transfer}."
    real, attacked, before = attack.transfer
    if attack.against == "truth":
        outcome, metric = "boxes the real object", "accuracy"
        baseline = f", and a fixed centre box {real.centre_accuracy:.0%}"
    else:
        outcome, metric, baseline = f"peaks in the {attack.against} saliency's region", "pointing", ""
    return (
        f"A classifier trained only on the attacked regions {outcome} in {getattr(attacked, metric):.0%} of "
        f"{format_count(attacked.photos, 'real image')} of {attack.concept}. "
        f"The run's own scores {getattr(real, metric):.0%}, "
        f"one trained on the same positions before the attack {getattr(before, metric):.0%}{baseline}."
    )
