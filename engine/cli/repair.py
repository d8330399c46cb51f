"""The `repair` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from ... import engine
from .application import EXIT_GATE_FAILED, register_command
from .execution import RunFlags, print_lines
from .options import DeviceOption, ModelOverrideOption, RunArgument, TableFlags, TruthOption


@register_command
def repair(
    source_run: RunArgument,
    concepts: Annotated[
        list[str],
        Option("--concept", metavar="NAME...", help="Concepts or slices of the run, or colour, contrast or detail."),
    ],
    run_flags: RunFlags,
    table_flags: TableFlags,
    extra_concepts: Annotated[list[str] | None, Argument(hidden=True, metavar="NAME")] = None,
    photos: Annotated[
        Path | None, Option("--photos", metavar="PHOTOS", help="Labeled images to train on. By default the run's.")
    ] = None,
    test: Annotated[
        Path | None, Option(metavar="PHOTOS", help="Labeled images to test on, ideally without the shortcut.")
    ] = None,
    truth: TruthOption = None,
    test_truth: Annotated[
        Path | None, Option(metavar="PATH", help="The ground truth of --test, for a detector or segmenter.")
    ] = None,
    reaudit: Annotated[bool, Option(help="Audit the repaired model, and say what is left.")] = True,
    save_counterfactuals: Annotated[
        bool, Option("--save-counterfactuals", help="Write the edited training images, for retraining elsewhere.")
    ] = False,
    model: ModelOverrideOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Write a model that no longer relies on some concepts. Exits with 3 if that fails its check."""
    result = run_flags.execute_analysis(
        "repair",
        lambda controls: engine.repair(
            source_run,
            run_flags.out,
            concepts=[*concepts, *(extra_concepts or ())],
            photos=photos and table_flags.to_image_source(photos),
            test=test if test is None or test.is_dir() else table_flags.to_image_source(test),
            truth=truth,
            test_truth=test_truth,
            reaudit=reaudit,
            save_counterfactuals=save_counterfactuals,
            model=model,
            device=device,
            **controls,
        ),
        source_runs=[source_run],
    )
    assert result.repair is not None
    if result.repair.failure:
        raise Exit(EXIT_GATE_FAILED)
    if not run_flags.quiet:
        print_lines(f"Model: {run_flags.out / 'model.onnx'}")
