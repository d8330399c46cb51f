"""The deployment commands, `detector` and `batch`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ...export.errors import InputError
from ..plurals import format_count
from .application import exit_for_verdict, register_command
from .execution import print_lines, print_table
from .options import (
    ModelOverrideOption,
    NeuronsOption,
    PrivateOption,
    QuietOption,
    RunArgument,
    RunLayerOption,
    SelectOption,
    ThreadsOption,
)
from .progress import show_progress

if TYPE_CHECKING:
    from ..context.run_context import Controls


_MAX_ROWS = 30


@register_command
def detector(
    source_run: RunArgument,
    out: Annotated[Path, Option("-o", "--out", metavar="FILE.onnx", help="The file to write.")],
    concepts: Annotated[
        list[str] | None,
        Option("--concept", metavar="NAME", help="Repeatable. By default all whose classifiers beat chance."),
    ] = None,
    layer: RunLayerOption = None,
    neurons: NeuronsOption = None,
    select: SelectOption = "shapley",
    photos: Annotated[
        Path | None, Option("--photos", metavar="PHOTOS", help="The images to calibrate on. By default the run's.")
    ] = None,
    model: ModelOverrideOption = None,
    seed: Annotated[int, Option(help="For --select random.")] = 0,
    quiet: QuietOption = False,
) -> None:
    """Write one ONNX file that outputs logits, concept maps and presence scores in plain onnxruntime."""
    from ..api.detector import detector

    with show_progress(quiet) as progress:
        summary = detector(
            source_run,
            out,
            concepts=concepts,
            layer=layer,
            neurons=neurons,
            select=select,
            photos=photos,
            model=model,
            seed=seed,
            progress=progress,
        )
    if quiet:
        return
    rows = [
        (column, concept.name, f"{concept.output}[{concept.channel}]", concept.f1 and f"{concept.f1:.2f}")
        for column, concept in enumerate(summary.concepts[:_MAX_ROWS])
    ]
    print_table(("Presence", "Concept", "Map", "F1"), rows)
    print_lines(
        *(f"Don't rely on {concept.name}: {concept.warning}." for concept in summary.concepts if concept.warning)
    )
    if summary.left_out:
        name, reason = min(summary.left_out.items())
        print_lines(f"Left out {format_count(len(summary.left_out), 'concept')}, such as {name}: {reason}.")
    print_lines(f"Wrote {out}, with {format_count(len(summary.concepts), 'concept')}.")


@register_command
def batch(
    plan: Annotated[Path, Argument(metavar="PLAN.toml", help="The models, image sets, layers and analyses.")],
    out: Annotated[Path, Option("-o", "--out", metavar="OUT", help="The directory for the index and all results.")],
    cluster: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="A Dask scheduler, or `local` for worker processes. By default neither."),
    ] = None,
    workers: Annotated[
        int | None, Option(metavar="N", help="With --cluster local. By default one per GPU, or a few.")
    ] = None,
    device: Annotated[
        str | None, Option("--device", metavar="DEVICE", help="auto, cpu, cuda or cuda:N. Overrides the plan's device.")
    ] = None,
    seed: Annotated[int | None, Option(help="Overrides the plan's seed.")] = None,
    private: PrivateOption = False,
    quiet: QuietOption = False,
    threads: ThreadsOption = None,
) -> None:
    """Run a plan of many analyses, locally or on a cluster. A rerun resumes."""
    from ..batch_runs.batch import batch

    with show_progress(quiet) as progress:
        controls: Controls = {"progress": progress} if seed is None else {"progress": progress, "seed": seed}
        summary = batch(plan, out, cluster=cluster, workers=workers, device=device, private=private, **controls)
    tasks, failed_tasks, report_path = summary.tasks, summary.failed, out / "report.html"
    if not quiet:
        rows = [
            (task.model, task.photos, task.layer, task.analysis, "reused" if task.reused else task.status, task.verdict)
            for task in tasks[:_MAX_ROWS]
        ]
        print_table(("Model", "Images", "Layer", "Analysis", "Status", "Gates"), rows)
        reused_count = sum(task.reused for task in tasks)
        print_lines(
            f"{len(tasks) - len(failed_tasks)} of {format_count(len(tasks), 'task')} done, "
            f"{reused_count} of them from an earlier run."
        )
        print_lines(f"Report: {report_path}")
    if failed_tasks:
        first = failed_tasks[0]
        raise InputError(
            f"{len(failed_tasks)} of {format_count(len(tasks), 'task')} failed; {report_path} lists them. The first is "
            f"{first.model} / {first.photos} / {first.layer} / {first.analysis}: {first.message}"
        )
    verdicts = {task.verdict for task in tasks}
    exit_for_verdict(next((verdict for verdict in ("failed", "undecided") if verdict in verdicts), None))
