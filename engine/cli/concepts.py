"""The `ace`, `tcav` and `explain` commands."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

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
    RunArgument,
    TableFlags,
    TruthOption,
)

if TYPE_CHECKING:
    from ..report.result import Result


_MAX_ROWS = 30
_SHARE_COLUMNS = {
    "Share": ("share", "z.0%"),
    "From": ("share_low", "z.0%"),
    "To": ("share_high", "z.0%"),
    "Area": ("area", ".0%"),
}
_TCAV_COLUMNS = {"Effect": ("effect", "+.4f"), "Score": ("score", ".2f"), "q": ("q", ".3f")}

ClassOption = Annotated[
    list[str] | None,
    Option("--class", metavar="C", help="A label, WordNet id or index. Repeatable. By default all classes."),
]
RandomOption = Annotated[
    Path | None, Option(metavar="PHOTOS", help="Baseline images to compare with. By default the other classes'.")
]


@dataclass
class TcavFlags:
    """Options that override the defaults of `TcavSettings`."""

    vector: Annotated[str | None, Option(metavar="KIND", help="ridge (the default) or pattern.")] = None
    examples: Annotated[
        int | None, Option(metavar="N", help="The maximum number of examples per concept (40; 20 for regions).")
    ] = None


@dataclass
class AceFlags(TcavFlags):
    """Options that override the defaults of `AceSettings`."""

    evidence: Annotated[bool, Option(help="Test the concepts on held-out images.")] = True
    clustering: Annotated[
        str | None, Option(metavar="M", help="For ACE: kmeans (the default), affinity or dbscan.")
    ] = None
    clusters: Annotated[
        int | None, Option(metavar="K", help="Clusters per class: 20 regions before merging, or 25 for ACE.")
    ] = None
    fill: Annotated[float | None, Option(metavar="GREY", help="The gray level around a segment (117.5).")] = None


@register_command
def ace(
    model: ModelArgument,
    photos: ImagesArgument,
    table_flags: TableFlags,
    run_flags: RunFlags,
    ace_flags: AceFlags,
    model_flags: ModelFlags,
    truth: TruthOption = None,
    classes: ClassOption = None,
    random: RandomOption = None,
    layer: LayerOption = None,
    accuracy_check: AccuracyCheckOption = True,
) -> None:
    """Discover the concepts that each class relies on, and rank them."""
    run_flags.execute_analysis(
        "ace",
        lambda controls: engine.ace(
            model_flags.open_model(model),
            table_flags.to_image_source(photos),
            truth=truth,
            classes=classes,
            random=random,
            layers=layer,
            settings=asdict(ace_flags),
            check_accuracy=accuracy_check,
            **controls,
        ),
        _print_concepts,
    )


@register_command
def tcav(
    model: ModelArgument,
    photos: ImagesArgument,
    table_flags: TableFlags,
    concepts: Annotated[
        Path, Option(metavar="DIR", help="One directory of images per concept, or the output of `ace` or `audit`.")
    ],
    run_flags: RunFlags,
    tcav_flags: TcavFlags,
    model_flags: ModelFlags,
    classes: ClassOption = None,
    random: RandomOption = None,
    layer: LayerOption = None,
    accuracy_check: AccuracyCheckOption = True,
) -> None:
    """Measure how much each class relies on your own concepts."""
    run_flags.execute_analysis(
        "tcav",
        lambda controls: engine.tcav(
            model_flags.open_model(model),
            table_flags.to_image_source(photos),
            concepts,
            classes=classes,
            random=random,
            layers=layer,
            settings=asdict(tcav_flags),
            check_accuracy=accuracy_check,
            **controls,
        ),
        _print_concepts,
        [concepts],
    )


@register_command
def explain(
    source_run: RunArgument,
    photos: ImagesArgument,
    table_flags: TableFlags,
    run_flags: RunFlags,
    concept: Annotated[
        str | None, Option(metavar="NAME", help="Rank the images by how much this concept decides them.")
    ] = None,
    model: ModelOverrideOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Show which images a run's concepts decide, misclassified images first."""
    run_flags.execute_analysis(
        "explain",
        lambda controls: engine.explain(
            source_run, table_flags.to_image_source(photos), concept=concept, model=model, device=device, **controls
        ),
        source_runs=[source_run],
    )


def _print_concepts(result: Result) -> None:
    from ..report.concepts import describe_verdict

    class_results = [
        class_result for section in (result.ace, result.tcav) if section for class_result in section.classes
    ]
    rows_per_class = min(max(_MAX_ROWS // max(len(class_results), 1), 1), 8 if len(class_results) == 1 else 3)
    displayed = [
        (class_result.label, concept)
        for class_result in class_results[:_MAX_ROWS]
        for concept in class_result.concepts[:rows_per_class]
    ]
    has_shares = any(concept.share is not None for _, concept in displayed)
    columns = _SHARE_COLUMNS if has_shares else _TCAV_COLUMNS
    rows = [
        (
            class_name,
            concept.name,
            *(_format_value(getattr(concept, field), format_spec) for field, format_spec in columns.values()),
            describe_verdict(concept)[1],
        )
        for class_name, concept in displayed
    ]
    if rows:
        print_table(("Class", "Concept", *columns, "Verdict"), rows)


def _format_value(value: float | None, format_spec: str) -> str | None:
    return None if value is None else format(value, format_spec)
