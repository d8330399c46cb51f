"""The `audit` command."""

from dataclasses import asdict
from typing import Annotated

from typer import Option

from ... import engine
from .application import exit_for_verdict, register_command
from .concepts import AceFlags, ClassOption, RandomOption
from .evaluate import NormalClassOption
from .execution import RunFlags
from .naming import EncoderOption, VocabularyOption
from .neurons import HintFlags
from .options import (
    AccuracyCheckOption,
    GatesOption,
    ImagesArgument,
    LayerOption,
    ModelArgument,
    ModelFlags,
    TableFlags,
    TruthOption,
)


@register_command
def audit(
    model: ModelArgument,
    photos: ImagesArgument,
    table_flags: TableFlags,
    run_flags: RunFlags,
    ace_flags: AceFlags,
    hint_flags: HintFlags,
    model_flags: ModelFlags,
    method: Annotated[
        str | None, Option(metavar="M", help="regions (the default), or ace for the paper's clusters of segments.")
    ] = None,
    full: Annotated[bool, Option("--full", help="Add TCAV, the occlusion tests and stitching.")] = False,
    truth: TruthOption = None,
    normal_class: NormalClassOption = None,
    names: Annotated[bool, Option("--names", help="Add suggested words, as `name` does.")] = False,
    encoder: EncoderOption = None,
    vocabulary: VocabularyOption = None,
    gates: GatesOption = None,
    classes: ClassOption = None,
    random: RandomOption = None,
    layer: LayerOption = None,
    accuracy_check: AccuracyCheckOption = True,
) -> None:
    """Run the main analysis: errors, concepts, their attribution shares and their neurons."""
    result = run_flags.execute_analysis(
        "audit",
        lambda controls: engine.audit(
            model_flags.open_model(model),
            table_flags.to_image_source(photos),
            method=method,
            full=full,
            gates=gates,
            truth=truth,
            normal_class=normal_class,
            names=names,
            encoder=encoder,
            vocabulary=vocabulary,
            layers=layer,
            classes=classes,
            random=random,
            settings=asdict(ace_flags),
            check_accuracy=accuracy_check,
            **hint_flags.to_kwargs(),
            **controls,
        ),
    )
    exit_for_verdict(result.verdict)
