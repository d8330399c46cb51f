"""Gates on one run of `audit` or `evaluate`."""

from collections.abc import Sequence

from ...export.errors import InputError
from ..report.result import Result
from ..results.comparison import Comparison, GateOutcome, Verdict
from .gates import evaluate_gates
from .gates_file import RUN_METRICS, SHARED_METRICS, Gate, GateSource, load_gates
from .runs import describe_run


def load_single_run_gates(source: GateSource | None) -> list[Gate]:
    """Return the gates of `source`. Raise `InputError` for one that needs a comparison of runs."""
    gates = [] if source is None else load_gates(source)
    for number, gate in enumerate(gates, start=1):
        if not gate.is_single_run_metric or gate.is_relative or gate.run is not None:
            metrics = ", ".join((*SHARED_METRICS, *RUN_METRICS))
            raise InputError(f"Gate {number} needs `conceptrt compare`. One run takes max and min of {metrics}.")
    return gates


def check_gates(gates: Sequence[Gate], result: Result) -> tuple[list[GateOutcome], Verdict | None]:
    """Return the outcome of each of `gates` on `result`, and the worst verdict."""
    runs = [describe_run("this run", result, result)]
    return evaluate_gates(gates, Comparison(runs=runs, effects=[], neurons=[], localization=[], notes=[]))
