"""Execution of one analysis from the command line: progress, saving and the printed summary."""

import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from ...export.errors import InputError
from .options import PrivateOption, QuietOption, ThreadsOption
from .progress import sanitize_text, show_progress

if TYPE_CHECKING:
    from ..context.run_context import Controls
    from ..report.result import Result

OverwriteOption = Annotated[
    bool, Option("--overwrite", help="Replace a run in OUT that is of another command or on another model.")
]


@dataclass
class RunFlags:
    """Options that all analyses share: output directory, seed, privacy, verbosity and thread count."""

    out: Annotated[Path, Option("-o", "--out", metavar="OUT", help="The directory for the report and results.")]
    seed: Annotated[int, Option(help="The same seed gives the same results.")] = 0
    overwrite: OverwriteOption = False
    private: PrivateOption = False
    quiet: QuietOption = False
    threads: ThreadsOption = None

    def execute_analysis(
        self,
        command: str,
        analyze: Callable[[Controls], Result],
        print_result: Callable[[Result], None] | None = None,
        source_runs: Sequence[Path] = (),
    ) -> Result:
        """Call `analyze` with the controls, save its result to `out`, and print the findings.

        `print_result` prints command-specific output before the findings. `source_runs` are the paths of the
        runs that `analyze` reads, which `out` must not overwrite.
        """
        from ..results.run_writer import open_run
        from ..results.storage import CHECKPOINT_DIRECTORY, resolve_run_directory

        if any(self.out.resolve() == resolve_run_directory(run).resolve() for run in source_runs):
            raise InputError(f"Writing to {self.out} would replace what is being read. Choose another directory.")
        # Per-class checkpoints let a rerun resume, and are deleted once the whole result is saved.
        # A run that reopens another's model has none, and needs the default cache for the export.
        checkpoint_directory, is_resumable = (self.out / CHECKPOINT_DIRECTORY, not (self.private or source_runs))
        with open_run(self.out, command, overwrite=self.overwrite) as writer:
            if source_runs:
                writer.check_source_run(resolve_run_directory(source_runs[-1]))
            with show_progress(self.quiet) as progress:
                controls: Controls = {"seed": self.seed, "progress": progress}
                result = analyze(controls | {"cache_dir": checkpoint_directory} if is_resumable else controls)
            writer.set_result(result.without_photos() if self.private else result)
        if not self.quiet:
            if print_result is not None:
                print_result(result)
            layers = ", ".join(result.provenance.settings.get("layers", ()))
            layer_suffix = f" at {layers}" if layers else ""
            print_lines(
                *result.findings(),
                f"Ran on {result.provenance.device}{layer_suffix} in {result.timings['total']:.1f} s.",
            )
            print_lines(f"Report: {writer.report_path}")
            if result.ace and not (result.naming or self.private):
                print_lines(f"To put words to the concepts, run: conceptrt name {shlex.quote(str(self.out))}")
        return result


def print_lines(*lines: str) -> None:
    """Print `lines` to standard output, with non-printable characters replaced."""
    for line in lines:
        print(sanitize_text(line))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print `rows` under `header` to standard output. A None cell is shown as a dash."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(name, overflow="fold") for name in header), box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*("–" if cell is None else sanitize_text(str(cell)) for cell in row))
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else 200
    console.print(table)
