"""A self-contained audit and repair that need no input files."""

import os
from pathlib import Path
from typing import Unpack

from ..api.audit import audit
from ..api.repair import repair
from ..context.pipeline_context import PipelineContext
from ..context.run_context import Controls
from ..data.image_sources import ImageSource
from ..report.findings import list_audit_findings
from ..report.result import Result
from ..results.run_writer import open_run
from ..runtime.model import Model
from .materials import (
    BOXES_FILE,
    IMAGE_DIRECTORY,
    TAINTED_MODEL_PATH,
    encode_demo_files,
    encode_scenes,
    stage_tracked_files,
)
from .scenes import HIERARCHY, draw_demo_scenes


def demo(
    folder: str | os.PathLike[str] | None = None,
    *,
    device: str = "auto",
    overwrite: bool = False,
    **controls: Unpack[Controls],
) -> Result:
    """Audit, on synthetic scenes, a small model that classifies boats by a watermark, and then repair it.

    Parameters
    ----------
    folder
        The directory for the scenes (``photos/``), ``hierarchy.yaml``, ``boxes.csv``, the model
        (``tainted.onnx``), a control model without the shortcut (``clean.onnx``) and the repair
        (``repaired/``), beside the audit's report. Only files that the demo wrote are replaced. With None, nothing
        is written.
    device
        ``auto``, ``cpu``, ``cuda`` or ``cuda:N``.
    overwrite
        Replace a run in `folder` that is of another command or on another model.
    """
    model = Model(TAINTED_MODEL_PATH, device=device, cache_dir=None)
    # `device` and `controls` are validated before anything is written.
    scenes = draw_demo_scenes(seed=int(PipelineContext("demo", model, controls).seed))
    if folder is None:
        png_files = encode_scenes(scenes).values()
        images = [(png, scene.class_name) for png, scene in zip(png_files, scenes, strict=True)]
        return _audit_and_repair(model, images, None, None, controls)
    with open_run(Path(folder), "audit", overwrite=overwrite) as writer:
        stage_tracked_files(writer.directory_writer, encode_demo_files(scenes))
        # Audit the staged copies, whose paths `set_result` turns into the final ones.
        inputs = writer.directory_writer.staging_directory
        model = Model(inputs / TAINTED_MODEL_PATH.name, device=device, cache_dir=None)
        repair_directory = Path(folder, "repaired")
        with open_run(repair_directory, "repair", overwrite=True):
            result = _audit_and_repair(model, inputs / IMAGE_DIRECTORY, inputs / BOXES_FILE, repair_directory, controls)
        return writer.set_result(result)


def _audit_and_repair(
    model: Model, images: ImageSource, boxes_path: Path | None, repair_directory: Path | None, controls: Controls
) -> Result:
    result = audit(model, images, hierarchy=HIERARCHY, truth=boxes_path, **controls)
    # Repair the concept of the report's first finding, as a user would.
    if concept := list_audit_findings(result)[0].concept:
        repaired = repair(result, repair_directory, concepts=concept.name, photos=images, model=model, **controls)
        if repair_directory is not None:
            repaired.save(repair_directory)
        result.repair, result.pictures = repaired.repair, repaired.pictures | result.pictures
    return result
