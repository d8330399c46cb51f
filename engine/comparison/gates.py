"""Evaluation of gates on a comparison. A gate that matches nothing or lacks data is undecided, not passed."""

from collections.abc import Iterable, Sequence

from ..data.hierarchy_graph import normalize_name
from ..plurals import join_names
from ..results.comparison import Comparison, GateOutcome, Verdict
from .gates_file import EFFECT_METRICS, Gate
from .measurements import Measurement, UndecidedError, find_class_label, read_measurements

_ROUNDING_TOLERANCE = 1e-12  # 0.8 − 0.75 is slightly over 0.05 in floating point
_MAX_LISTED_DETAILS = 8
_RELIANCE_METRICS = ("share", "outside_share")
_LAYER_METRICS = (*EFFECT_METRICS, "f1", "outside_share")
_METRIC_DESCRIPTIONS = {
    "sigmas": "the effect in σ",
    "outside_share": "the share outside the object",
    "worst_group": "the worst-group accuracy",
    "slice_error_rate": "the error rate of a slice",
    "warning_count": "the number of warnings",
}
_LIMIT_TEMPLATES = {
    "max": "exceed {:g}",
    "min": "be under {:g}",
    "max_drop": "drop by more than {:g}",
    "max_rise": "rise by more than {:g}",
}


def evaluate_gates(gates: Sequence[Gate], comparison: Comparison) -> tuple[list[GateOutcome], Verdict | None]:
    """Return the outcome of each of `gates`, and the worst verdict (None if `gates` is empty)."""
    outcomes = []
    for number, gate in enumerate(gates, start=1):
        try:
            verdict, detail = _evaluate_gate(gate, comparison)
        except UndecidedError as error:
            verdict, detail = "undecided", f"{error}."
        rule = _format_rule(gate)
        outcomes.append(GateOutcome(number=number, name=gate.name, rule=rule, verdict=verdict, detail=detail))
    return outcomes, _get_worst_verdict(outcome.verdict for outcome in outcomes)


def _get_worst_verdict(verdicts: Iterable[Verdict]) -> Verdict | None:
    return min(verdicts, key=("failed", "undecided", "passed").index, default=None)


def _format_rule(gate: Gate) -> str:
    subject = _METRIC_DESCRIPTIONS.get(gate.metric, f"the {gate.metric}")
    parts = (("of", gate.concept), ("on", gate.label), ("at", gate.layer))
    subject += "".join(f" {word} {value}" for word, value in parts if value is not None)
    limits = (_LIMIT_TEMPLATES[key].format(limit) for key, limit in gate.limits.items())
    return f"{subject} must not {' or '.join(limits)}"


def _evaluate_gate(gate: Gate, comparison: Comparison) -> tuple[Verdict, str]:
    """Return the worst verdict over the measurements that `gate` selects, and a sentence with the details."""
    run_index = _resolve_run_index(comparison, gate.run, len(comparison.runs) - 1)
    baseline_index = _resolve_run_index(comparison, gate.baseline, 0)
    run, baseline_run = comparison.runs[run_index], comparison.runs[baseline_index]
    if isinstance(gate.label, int) and (label := find_class_label(comparison, baseline_index, gate.label)):
        gate = gate.model_copy(update={"label": label})  # runs may number their classes differently
    measurements = read_measurements(gate, comparison, run_index)
    if not (measurements := [measurement for measurement in measurements if gate.layer in (None, measurement.layer)]):
        raise UndecidedError(f"{run.name} has no such figure at {gate.layer}")
    try:
        baselines = read_measurements(gate, comparison, baseline_index) if baseline_index != run_index else []
    except UndecidedError:
        baselines = []
    has_same_weights = gate.metric in _RELIANCE_METRICS and run.model_sha256 == baseline_run.model_sha256
    checks = [_check_limits(gate, item, baselines, baseline_run.name, has_same_weights) for item in measurements]
    labels = {normalize_name(item.label) for item in measurements if item.label}
    if missing := [item.label for item in baselines if item.label and normalize_name(item.label) not in labels]:
        checks.append(
            (
                "undecided",
                f"it wasn't measured on {join_names(dict.fromkeys(missing))}, as it was in {baseline_run.name}",
            )
        )
    worst_verdict = _get_worst_verdict(verdict for verdict, _ in checks)
    assert worst_verdict is not None
    details = [detail for verdict, detail in checks if verdict == worst_verdict]
    return worst_verdict, f"In {run.name}, {'; '.join(details[:_MAX_LISTED_DETAILS])}."


def _check_limits(
    gate: Gate, measurement: Measurement, baselines: Sequence[Measurement], baseline_name: str, has_same_weights: bool
) -> tuple[Verdict, str]:
    """Return the verdict and detail for `measurement`. Relative limits use its match in `baselines`.

    With `has_same_weights`, only the images or the preprocessing have changed, which cures nothing.
    """
    if (value := measurement.value) is None:
        return "undecided", measurement.caveat or "it has no value"
    detail = f"it is {value:.4g}{measurement.subject}" + f" at {measurement.layer}" * (gate.metric in _LAYER_METRICS)
    # Use the baseline's value at the same layer or, since layer names differ between models, at its deepest.
    matches = [other for other in baselines if other.subject_id == measurement.subject_id]
    baseline = next((other for other in matches if other.layer == measurement.layer), matches[-1] if matches else None)
    baseline_value = baseline and baseline.value
    if gate.is_relative and baseline_value is not None:
        detail += f", against {baseline_value:.4g} in {baseline_name}"
    if _breaks_limits(gate, value, baseline_value):
        return "failed", detail
    if gate.is_relative and baseline_value is None:
        return "undecided", f"{detail}, but the baseline must be another run with the same figure for the same data"
    if measurement.caveat:
        return "undecided", f"{detail}, but {measurement.caveat}"
    if has_same_weights and baseline_value is not None and _breaks_limits(gate, baseline_value, baseline_value):
        return "undecided", f"{detail}, but the same weights have {baseline_value:.4g} in {baseline_name}"
    return "passed", detail


def _breaks_limits(gate: Gate, value: float, baseline_value: float | None) -> bool:
    """Return whether `value` breaks a limit of `gate`. Without `baseline_value`, relative limits are ignored."""
    observed = {"max": value, "min": -value}
    if baseline_value is not None:
        observed |= {"max_drop": baseline_value - value, "max_rise": value - baseline_value}
    limits = {key: -limit if key == "min" else limit for key, limit in gate.limits.items()}
    return any(observed[key] > limit + _ROUNDING_TOLERANCE for key, limit in limits.items() if key in observed)


def _resolve_run_index(comparison: Comparison, selector: str | int | None, default: int) -> int:
    """Return the 0-based index of the run whose name or 1-based number is `selector`; `default` for None."""
    if selector is None:
        return default
    for index, run in enumerate(comparison.runs):
        has_name = isinstance(selector, str) and normalize_name(selector) == normalize_name(run.name)
        if has_name or selector == index + 1:
            return index
    raise UndecidedError(f"There is no run {selector!r}, only {join_names(run.name for run in comparison.runs)}")
