"""One comparison: its tables, its notes and the outcomes of its gates."""

from collections.abc import Sequence

from ..pipeline.run_loading import RunSource
from ..results.comparison import Comparison
from .effects import EffectTable
from .gates import evaluate_gates
from .gates_file import EFFECT_METRICS, Gate
from .models import ModelSet
from .performance import compare_performance
from .runs import RunSet, describe_run
from .shares import compare_shares
from .stored_metrics import compare_localization, compare_neurons, list_outside_shares
from .tcav import rescore_concepts


def build_comparison(runs: RunSet, sources: Sequence[RunSource], gates: Sequence[Gate], rescore: bool) -> Comparison:
    """Compare `runs`, which were loaded from `sources`. Models are run only with `rescore`."""
    models = ModelSet(runs)
    performance, shares = (compare_performance(models), compare_shares(models)) if rescore else ([], [])
    notes = list(dict.fromkeys(models.notes))
    table = EffectTable()
    for run_index, result in enumerate(runs.results):
        table.add_result(run_index, result)
    notes += rescore_concepts(runs, table, rescore, any(gate.metric in EFFECT_METRICS for gate in gates))
    comparison = Comparison(
        runs=list(map(describe_run, runs.names, sources, runs.results, strict=True)),
        performance=performance,
        shares=shares,
        outside=list_outside_shares(runs.results),
        effects=table.build_rows(runs),
        neurons=compare_neurons(runs),
        localization=compare_localization(runs.results),
        notes=notes,
    )
    image_paths = [result.provenance.settings.get("photos_path") for result in runs.results]
    for run, path in zip(comparison.runs, image_paths, strict=True):
        run.image_set = image_paths.index(path)
    comparison.notes += _describe_missing_data(comparison)
    comparison.gates, comparison.verdict = evaluate_gates(gates, comparison)
    return comparison


def _describe_missing_data(comparison: Comparison) -> list[str]:
    """Return notes on what `comparison` couldn't compare, and on the commands that would supply it."""
    notes = []
    if len(comparison.localization) > 1 and {entry.task for entry in comparison.localization} != {0}:
        notes.append(
            "Only localization on the same images against the same ground truth is ranked. "
            "Run `locate` with the same PHOTOS and --truth for each model."
        )
    has_shared_effects = any(len({effect.run for effect in row.effects}) > 1 for row in comparison.effects)
    has_shared_neurons = any(len({entry.run for entry in row.runs}) > 1 for row in comparison.neurons)
    runs_with_effects = {effect.run for row in comparison.effects for effect in row.effects}
    if len(runs_with_effects) > 1 and not (has_shared_effects or comparison.notes):
        notes.append("No concept has the same examples in two runs. Run `tcav` on each model with the same --concepts.")
    has_shared_rows = comparison.performance or comparison.shares or has_shared_effects or has_shared_neurons
    if not (has_shared_rows or len(comparison.localization) > 1):
        notes.append("These runs have no concept, neurons or localization in common.")
    return notes
