"""The `name`, `search` and `encoder` commands, which use an image–text model."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ... import engine
from .application import register_command
from .execution import RunFlags, print_lines, print_table
from .options import DeviceOption, ModelOverrideOption, QuietOption, RunArgument, ThreadsOption
from .progress import show_progress

_MAX_ROWS = 30

EncoderOption = Annotated[
    str | None,
    Option(
        "--encoder",
        metavar="SOURCE",
        help="An image–text model on Hugging Face, or its directory. By default SigLIP, which is downloaded once.",
    ),
]
VocabularyOption = Annotated[Path | None, Option(metavar="FILE", help="Your own words or phrases, one per line.")]
ImagesOverrideOption = Annotated[
    Path | None, Option("--photos", metavar="PHOTOS", help="The current path of a `hint` run's images.")
]


@register_command
def name(
    source_run: RunArgument,
    encoder: EncoderOption = None,
    vocabulary: VocabularyOption = None,
    photos: ImagesOverrideOption = None,
    model: ModelOverrideOption = None,
    device: DeviceOption = "auto",
    quiet: QuietOption = False,
    threads: ThreadsOption = None,
) -> None:
    """Add suggested words to a run's concepts and top neurons, and to its report."""
    from ..naming.embeddings import list_concepts
    from ..results.storage import resolve_run_directory

    with show_progress(quiet) as progress:
        result = engine.name(
            source_run,
            encoder=encoder,
            vocabulary=vocabulary,
            photos=photos,
            model=model,
            device=device,
            progress=progress,
        )
    if not quiet:
        displayed = [concept for _, concept in list_concepts(result) if concept.significant is not False][:_MAX_ROWS]
        if displayed:
            print_table(
                ("Concept", "Suggested words"),
                [(concept.name, ", ".join(concept.words) or None) for concept in displayed],
            )
        print_lines(*result.findings(), f"Report: {resolve_run_directory(source_run) / 'report.html'}")


@register_command
def search(
    source_run: RunArgument,
    text: Annotated[str, Argument(metavar="TEXT", help='What to look for, such as "a ruler".')],
    run_flags: RunFlags,
    encoder: EncoderOption = None,
    photos: ImagesOverrideOption = None,
    model: ModelOverrideOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Find the concepts that match a text, with their shares, neurons and images."""
    run_flags.execute_analysis(
        "search",
        lambda controls: engine.search(
            source_run, text, encoder=encoder, photos=photos, model=model, device=device, **controls
        ),
        source_runs=[source_run],
    )


@register_command
def encoder(
    out: Annotated[Path, Option("-o", "--out", metavar="FOLDER", help="The directory to write.")],
    source: Annotated[str | None, Argument(metavar="[SOURCE]", help="By default SigLIP.")] = None,
    quiet: QuietOption = False,
) -> None:
    """Export an image–text model as a directory for --encoder, which needs neither torch nor a network."""
    from ...export.encoders import DEFAULT_ENCODER, export_encoder

    export_encoder(source or DEFAULT_ENCODER, out)
    if not quiet:
        print_lines(f"Wrote {out}. Copy the whole directory, and pass it as --encoder.")
