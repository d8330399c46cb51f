"""The `compare` command, whose exit code can gate a CI job."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ... import engine
from .application import exit_for_verdict, register_command
from .execution import RunFlags, print_table
from .options import DeviceOption, GatesOption, TableFlags, TruthOption

if TYPE_CHECKING:
    from ..report.result import Result


_MAX_ROWS = 10


@register_command
def compare(
    runs: Annotated[list[Path], Argument(metavar="RUN RUN...", help="The output directories of earlier runs.")],
    run_flags: RunFlags,
    table_flags: TableFlags,
    gates: GatesOption = None,
    rescore: Annotated[bool, Option(help="Measure every model's accuracy, and the first run's concepts on it.")] = True,
    photos: Annotated[
        Path | None, Option("--photos", metavar="PHOTOS", help="The images to rescore on. By default each run's own.")
    ] = None,
    truth: TruthOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Compare runs of different models, layers or versions."""
    result = run_flags.execute_analysis(
        "compare",
        lambda controls: engine.compare(
            runs,
            gates=gates,
            rescore=rescore,
            photos=photos and table_flags.to_image_source(photos),
            truth=truth,
            device=device,
            private=run_flags.private,
            **controls,
        ),
        _print_comparison,
        source_runs=runs,
    )
    assert result.comparison is not None
    exit_for_verdict(result.comparison.verdict)


def _print_comparison(result: Result) -> None:
    from ..report.comparison import (
        format_effect,
        format_score,
        get_deepest_effects,
        list_shared_effects,
        name_accuracy_row,
        split_accuracy_rows,
    )

    assert result.comparison is not None
    run_names = [run.name for run in result.comparison.runs]
    accuracy_rows = []
    for row in split_accuracy_rows(result.comparison)[0]:
        texts = {entry.run: format_score(row, entry.accuracy) for entry in row.runs}
        accuracy_rows.append((name_accuracy_row(row), *map(texts.get, range(len(run_names)))))
    if accuracy_rows:
        print_table(("On the same images", *run_names), accuracy_rows)
    rows = [
        (
            row.concept,
            row.label,
            *(format_effect(get_deepest_effects(row).get(index)) for index in range(len(run_names))),
        )
        for row in list_shared_effects(result.comparison)[:_MAX_ROWS]
    ]
    if shares := result.comparison.shares[:_MAX_ROWS]:
        cells = [{entry.run: entry.interval and f"{entry.share:z.0%}" for entry in row.runs} for row in shares]
        rows = [
            (row.concept, row.label, *map(row_cells.get, range(len(run_names))))
            for row, row_cells in zip(shares, cells, strict=True)
        ]
    if rows:
        print_table(("Concept", "Class", *run_names), rows)
