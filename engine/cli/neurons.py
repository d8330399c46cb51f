"""The `hint` and `locate` commands."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from ... import engine
from .application import register_command
from .execution import RunFlags, print_table
from .options import (
    AccuracyCheckOption,
    DeviceOption,
    ImagesArgument,
    LayerOption,
    ModelArgument,
    ModelFlags,
    ModelOverrideOption,
    NeuronsOption,
    ObjectsOption,
    RunArgument,
    RunLayerOption,
    SelectOption,
    TableFlags,
    TruthOption,
)

if TYPE_CHECKING:
    from ..report.result import Result


_MAX_ROWS = 30

ConceptOption = Annotated[str, Option("--concept", metavar="NAME", help="One of the run's concepts.")]


@dataclass
class HintFlags:
    """Options of the HINT analysis."""

    concepts: Annotated[
        list[str] | None,
        Option("--concept", metavar="NAME", help="Such as mammal. Repeatable. By default those that the images cover."),
    ] = None
    hierarchy: Annotated[
        Path | None, Option(metavar="FILE", help="JSON or YAML. By default WordNet, or else the classes.")
    ] = None
    saliency: Annotated[
        str | None,
        Option(
            metavar="M",
            help="guided (the default, where there are rectifiers), vanilla, gradient-x-activation, "
            "integrated-gradients or smoothgrad.",
        ),
    ] = None
    aggregate: Annotated[
        str | None, Option(metavar="A", help="norm (the default), filter-norm, max, abs-max or abs-sum.")
    ] = None
    tolerance: Annotated[
        float | None, Option(metavar="X", help="The relative error at which Shapley sampling stops (0.03).")
    ] = None
    max_photos: Annotated[
        int | None, Option(metavar="N", help="The maximum number of images that HINT uses (4096).")
    ] = None

    def to_kwargs(self) -> dict[str, Any]:
        """Return the options that are not None, as keyword arguments."""
        return {key: value for key, value in asdict(self).items() if value is not None}


@register_command
def hint(
    model: ModelArgument,
    photos: ImagesArgument,
    table_flags: TableFlags,
    run_flags: RunFlags,
    hint_flags: HintFlags,
    model_flags: ModelFlags,
    layer: LayerOption = None,
    accuracy_check: AccuracyCheckOption = True,
) -> None:
    """Find the neurons that encode each concept of a hierarchy."""
    run_flags.execute_analysis(
        "hint",
        lambda controls: engine.hint(
            model_flags.open_model(model),
            table_flags.to_image_source(photos),
            layers=layer,
            check_accuracy=accuracy_check,
            **hint_flags.to_kwargs(),
            **controls,
        ),
        _print_neurons,
    )


@register_command
def locate(
    source_run: RunArgument,
    photos: ImagesArgument,
    table_flags: TableFlags,
    concept: ConceptOption,
    run_flags: RunFlags,
    neurons: NeuronsOption = None,
    select: SelectOption = "shapley",
    truth: TruthOption = None,
    objects: ObjectsOption = None,
    layer: RunLayerOption = None,
    model: ModelOverrideOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Find a concept of a `hint` or `audit` run in new images: heatmaps, boxes and scores."""
    run_flags.execute_analysis(
        "locate",
        lambda controls: engine.locate(
            source_run,
            table_flags.to_image_source(photos),
            concept=concept,
            layer=layer,
            neurons=neurons,
            select=select,
            truth=truth,
            objects=objects,
            model=model,
            device=device,
            **controls,
        ),
        source_runs=[source_run],
    )


def _print_neurons(result: Result) -> None:
    from ..report.neurons import format_top_neurons

    rows = [
        (
            concept.name,
            concept.layer,
            concept.photos,
            concept.f1 and f"{concept.f1:.2f}",
            len(concept.responsible) or None,
            format_top_neurons(concept, 5) or None,
        )
        for concept in (result.hint.concepts[:_MAX_ROWS] if result.hint else [])
    ]
    if rows:
        print_table(("Concept", "Layer", "Photos", "F1", "Neurons", "Strongest"), rows)
