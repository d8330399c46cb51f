"""The `sanity` and `attack` commands, which test a run's concept classifiers."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ... import engine
from .application import register_command
from .execution import RunFlags
from .neurons import ConceptOption
from .options import (
    DeviceOption,
    ImagesArgument,
    ModelOverrideOption,
    ObjectsOption,
    RunArgument,
    RunLayerOption,
    TableFlags,
)


@register_command
def sanity(
    source_run: RunArgument,
    photos: ImagesArgument,
    table_flags: TableFlags,
    concept: ConceptOption,
    run_flags: RunFlags,
    saliency: Annotated[
        list[str] | None, Option(metavar="M", help="A saliency method. Repeatable. By default all five.")
    ] = None,
    steps: Annotated[int, Option(metavar="N", help="Randomize the layers in this many steps.")] = 4,
    max_photos: Annotated[int, Option(metavar="N", help="The maximum number of images of the concept.")] = 16,
    passes: Annotated[int, Option(metavar="N", help="Passes per image for integrated gradients and SmoothGrad.")] = 8,
    layer: RunLayerOption = None,
    model: ModelOverrideOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Test whether saliency and a concept's classifier depend on the learned weights."""
    run_flags.execute_analysis(
        "sanity",
        lambda controls: engine.sanity(
            source_run,
            table_flags.to_image_source(photos),
            concept=concept,
            layer=layer,
            saliency=saliency,
            steps=steps,
            max_photos=max_photos,
            passes=passes,
            model=model,
            device=device,
            **controls,
        ),
        source_runs=[source_run],
    )


@register_command
def attack(
    source_run: RunArgument,
    photos: ImagesArgument,
    table_flags: TableFlags,
    concept: ConceptOption,
    run_flags: RunFlags,
    target: Annotated[
        str | None, Option(metavar="C", help="A class of the concept. By default the most probable one for each image.")
    ] = None,
    epsilon: Annotated[int, Option(metavar="N", help="The maximum change of a pixel value, out of 255.")] = 16,
    steps: Annotated[int, Option(metavar="N", help="The maximum number of steps per image.")] = 100,
    max_photos: Annotated[
        int, Option(metavar="N", help="The maximum number of images to attack, and of real images to use.")
    ] = 64,
    real: Annotated[
        Path | None, Option(metavar="PHOTOS", help="Real images of the concept. By default those among PHOTOS.")
    ] = None,
    truth: Annotated[
        Path | None, Option(metavar="PATH", help="The real images' boxes or masks, as for `locate`.")
    ] = None,
    objects: ObjectsOption = None,
    layer: RunLayerOption = None,
    model: ModelOverrideOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Turn images into adversarial examples of a concept, and show where the model then detects it."""
    run_flags.execute_analysis(
        "attack",
        lambda controls: engine.attack(
            source_run,
            table_flags.to_image_source(photos),
            concept=concept,
            layer=layer,
            target=target,
            epsilon=epsilon,
            steps=steps,
            max_photos=max_photos,
            real=real,
            truth=truth,
            objects=objects,
            model=model,
            device=device,
            **controls,
        ),
        source_runs=[source_run],
    )
