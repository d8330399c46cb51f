"""Model repair: refitting the last layer to remove its reliance on given concepts."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Unpack

from ...export.errors import InputError
from ..context.pipeline_context import PipelineContext
from ..context.run_context import Controls
from ..data.image_record import get_absolute_path
from ..data.image_sources import ImageSource
from ..pipeline.run_loading import RunSource, load_model, load_run, resolve_run_images, resolve_run_truth
from ..repairs.evaluation import AFTER
from ..repairs.files import RepairFiles
from ..repairs.job import RepairJob
from ..repairs.labeled_images import LabeledImages
from ..repairs.reaudit import add_remaining_findings
from ..repairs.record import build_repair_section
from ..repairs.selection import RepairRequest, ShortcutSet
from ..report.result import Result
from ..results.run_writer import open_run
from ..runtime.model import Model


def repair(
    run: RunSource,
    out: str | os.PathLike[str] | None = None,
    *,
    concepts: str | Iterable[str],
    photos: ImageSource | None = None,
    test: ImageSource | None = None,
    truth: str | os.PathLike[str] | None = None,
    test_truth: str | os.PathLike[str] | None = None,
    reaudit: bool = True,
    save_counterfactuals: bool = False,
    overwrite: bool = False,
    model: Any = None,
    device: str = "auto",
    **controls: Unpack[Controls],
) -> Result:
    """Refit the model's last layer so that it ignores a shortcut, check the gain and the cost, and audit it again.

    A failed check raises nothing: `result.repair.failure` gives the reason, and no model is written.

    Parameters
    ----------
    run
        The result of `audit`, `ace` or `evaluate`, or its directory.
    out
        The directory for ``model.onnx``, ``head.safetensors`` and the report. With None, the repair is a dry run.
    concepts
        Names of the run's discovered concepts, slices or rare concepts, or the cues ``colour``, ``contrast`` and
        ``detail``.
    photos
        Labeled images for training and validation. By default those of the run.
    test
        Labeled images for evaluation only, ideally ones in which the shortcut is absent or misleading.
    truth
        The ground truth of the images, which a detector or segmenter needs. By default that of the run, if the images
        are the run's.
    test_truth
        The ground truth of `test`, for a detector or segmenter.
    reaudit
        False skips the audit of the repaired classes, which says what is left.
    save_counterfactuals
        Write the edited training images to ``counterfactuals/`` in `out`, even if the repair is refused.
    overwrite
        Allow replacing a run in `out` that is of another command or on another model.
    model
        The run's model, if it has moved or is already loaded.
    device
        ``auto``, ``cpu``, ``cuda`` or ``cuda:N``. Ignored if `model` is a `Model`.
    **controls
        `seed`, `progress`, `cancel` and `cache_dir`. See `Controls`.
    """
    if save_counterfactuals and out is None:
        raise InputError("`save_counterfactuals=True` needs a directory to write to. Give one with `out`.")
    source_result = load_run(run)
    if save_counterfactuals and (task := source_result.provenance.settings.get("task")):
        raise InputError(
            f"`save_counterfactuals` writes a directory for each class, which can't label images for {task}."
        )
    request = RepairRequest.from_names(source_result, [concepts] if isinstance(concepts, str) else list(concepts))
    image_source = resolve_run_images(source_result, photos)
    directory = None if out is None else Path(out).expanduser().absolute()
    with (
        open_run(directory, "repair", overwrite=overwrite) if directory else contextlib.nullcontext() as writer,
        PipelineContext("repair", load_model(source_result, model, controls, device), controls) as context,
    ):
        network, layers = context.model.network, source_result.provenance.settings.get("layers", [])
        network.find_last_layers()  # reject an unsupported last layer before the expensive work
        files, test_images = writer and RepairFiles(writer, network, layers), None
        truth = resolve_run_truth(source_result, photos, truth)
        images = LabeledImages.from_source(context, image_source, truth, "truth")
        if test is not None:
            # The run's own loader would read them with the training images.
            with PipelineContext("repair", context.model, controls) as test_context:
                test_images = LabeledImages.from_source(test_context, test, test_truth, "test_truth")
                context.images.skipped |= test_context.images.skipped
        context.result.settings |= {"layers": layers, "test_path": get_absolute_path(test)}

        shortcut_set = ShortcutSet(context, request, images)
        job = RepairJob(context, shortcut_set.shortcuts, shortcut_set.image_pass, images)
        job.read_images()
        job.refit_layers()
        section = build_repair_section(context, job, request, shortcut_set.selections, test_images)
        if reaudit and not section.failure:
            add_remaining_findings(context, job, section, controls)
        if files and save_counterfactuals:
            files.stage_counterfactuals(context, job.training_counterfactuals)
        if files and not section.failure:
            model_path, head_path = files.stage_model(job.last_layers[AFTER])
            section.model_path, section.head_path = get_absolute_path(model_path), get_absolute_path(head_path)
            device, window = str(context.model.device), context.model.window
            context = context.copy_with_model(Model(model_path, device=device, window=window, cache_dir=None))
        result = Result(**context.build_result_fields(), repair=section)
        return writer.set_result(result) if writer else result
