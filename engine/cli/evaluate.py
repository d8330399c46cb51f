"""The `evaluate` command."""

from typing import Annotated

from typer import Option

from ... import engine
from .application import exit_for_verdict, register_command
from .concepts import ClassOption
from .execution import RunFlags
from .options import GatesOption, ImagesArgument, ModelArgument, ModelFlags, TableFlags, TruthOption

NormalClassOption = Annotated[
    str | None, Option(metavar="C", help="The class with nothing to find, such as parts without a defect.")
]


@register_command
def evaluate(
    model: ModelArgument,
    photos: ImagesArgument,
    table_flags: TableFlags,
    run_flags: RunFlags,
    model_flags: ModelFlags,
    classes: ClassOption = None,
    layer: Annotated[str | None, Option(metavar="L", help="The layer that describes the images.")] = None,
    truth: TruthOption = None,
    normal_class: NormalClassOption = None,
    gates: GatesOption = None,
) -> None:
    """Measure accuracy, recall and precision, and find where the model fails."""
    result = run_flags.execute_analysis(
        "evaluate",
        lambda controls: engine.evaluate(
            model_flags.open_model(model),
            table_flags.to_image_source(photos),
            classes=classes,
            layer=layer,
            truth=truth,
            normal_class=normal_class,
            gates=gates,
            **controls,
        ),
    )
    exit_for_verdict(result.verdict)
