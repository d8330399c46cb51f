"""The `demo` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from .application import register_command
from .execution import OverwriteOption, RunFlags, print_lines
from .options import DeviceOption, QuietOption

if TYPE_CHECKING:
    from ..report.result import Result


@register_command
def demo(
    out: Annotated[
        Path, Option("-o", "--out", metavar="OUT", help="The directory for the report, scenes and models.")
    ] = Path("conceptrt-demo"),
    device: DeviceOption = "auto",
    seed: Annotated[int, Option(help="The same seed gives the same scenes and results.")] = 0,
    overwrite: OverwriteOption = False,
    quiet: QuietOption = False,
) -> None:
    """Audit a tiny model that learned a shortcut, and repair it, on generated scenes."""
    from ..demos.demo import demo

    RunFlags(out, seed=seed, overwrite=overwrite, quiet=quiet).execute_analysis(
        "audit", lambda controls: demo(out, device=device, **controls), _print_description
    )


def _print_description(result: Result) -> None:
    from ..demos.scenes import WATERMARKED_CLASS

    print_lines(
        f"This model was trained on scenes in which every {WATERMARKED_CLASS} carries a magenta watermark.",
        "The audit wasn't told. It finds the mark and the failures on boats without it, and then repairs the model.",
    )
