"""Loading of a source run, with the model and the image table that produced it."""

import copy
import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ...export import Preprocessing
from ...export.errors import InputError, ModelError
from ..context.run_context import Controls, get_scratch_dir
from ..data.image_record import get_absolute_path
from ..data.image_sources import ImageSource
from ..data.image_table import PhotoTable, to_image_table
from ..data.windows import parse_window
from ..report.result import Result, load
from ..results.result import UNRECORDED, Provenance
from ..runtime.model import Model
from ..targets import RegressionTarget, SigmoidTarget, SoftmaxTarget

RunSource = Result | str | os.PathLike[str]


def load_run(run: RunSource) -> Result:
    """Return `run` if it is a `Result`, or else load it from that path."""
    return run if isinstance(run, Result) else load(run)


def load_model(result: Result, model: Model | Any | None, controls: Controls, device: str = "auto") -> Model:
    """Return the model of `result`, from `model` or, if that is None, from the recorded path.

    Raise `InputError` if it differs from the model in the result's provenance.
    """
    provenance = result.provenance
    loaded = model if isinstance(model, Model) else _open_model(provenance, model, controls, device)
    if loaded.window == "declared":
        loaded = copy.copy(loaded)
        loaded.window = parse_window(provenance.model_identity["window"].strip("()"))
    if differences := _list_differences(provenance, loaded):
        raise InputError(
            f"{loaded.network.source} isn't the model that this run was made with: they differ in "
            f"{' and '.join(differences)}. Give the run's own file, with the same options."
        )
    return loaded


def resolve_image_source(result: Result, images: ImageSource) -> ImageSource:
    """Return `images` or, if it is the table that `result` used, that table with the recorded columns."""
    settings, table = result.provenance.settings, to_image_table(images)
    recorded_path = settings.get("photos_path")
    if (
        table is None
        or recorded_path is None
        or "photo_table" not in settings
        or Path(recorded_path).resolve() != Path(table).resolve()
    ):
        return images
    overrides = {key: value for key, value in asdict(table).items() if value is not None}
    return replace(PhotoTable.from_settings(recorded_path, settings["photo_table"]), **overrides)


def resolve_run_images(result: Result, images: ImageSource | None) -> ImageSource:
    """Apply `resolve_image_source` to `images` or, if that is None, to the run's recorded image path."""
    if images is None:
        images = result.provenance.settings.get("photos_path")
        if not (isinstance(images, str) and Path(images).exists()):
            raise InputError(
                f"The run's images ({images or 'given in memory'}) aren't there. Point to them with `photos`."
            )
    return resolve_image_source(result, images)


def resolve_run_truth(
    result: Result, images: ImageSource | None, truth: str | os.PathLike[str] | None
) -> str | os.PathLike[str] | None:
    """Return `truth` or else, for the run's own images, the run's. Other images could match it by name, wrongly."""
    settings = result.provenance.settings
    recorded_path, image_path = settings.get("truth_path"), get_absolute_path(images)
    is_own = images is None or (image_path is not None and image_path == settings.get("photos_path"))
    if truth is not None or not is_own or recorded_path is None or not Path(recorded_path).exists():
        return truth
    return recorded_path


def _open_model(provenance: Provenance, source: Any, controls: Controls, device: str) -> Model:
    if source is None and not _is_source_available(source := provenance.model_path):
        raise ModelError(f"The run's model ({source or 'not recorded'}) isn't there. Point to it with `model`.")
    # Pass the recorded preprocessing, since the source's defaults may have changed since the run.
    preprocessing = {name: value for name, value in provenance.preprocessing.items() if name != "size"}
    options: dict[str, Any] = {**preprocessing, **provenance.model_options}
    return Model(
        source,
        device=device,
        # A reduced precision becomes "auto", since `device` may differ from the run's.
        precision="fp32" if provenance.precision == "fp32" and not provenance.tf32 else "auto",
        cache_dir=get_scratch_dir(controls),
        **options,
    )


def _list_differences(provenance: Provenance, model: Model) -> list[str]:
    """Return the names of the properties in which `model` differs from the recorded model."""
    preprocessing: dict[str, Any] = {
        key: tuple(value) if isinstance(value, list) else value for key, value in provenance.preprocessing.items()
    }
    expected: dict[str, object] = {**provenance.model_identity, "preprocessing": Preprocessing(**preprocessing)}
    has_custom_target = model.target_type not in (SoftmaxTarget, SigmoidTarget, RegressionTarget)
    options = model.network.options | {"target": model.target_type if has_custom_target else None}
    actual = model.identity
    for key in [key for key, value in expected.items() if value == UNRECORDED]:  # compare the options instead
        actual[key], expected[key] = options.get(key), provenance.model_options.get(key)
    return [key for key, value in actual.items() if value != expected.get(key)]


def _is_source_available(source: str | None) -> bool:
    return source is not None and (source.startswith(("timm:", "torchvision:", "hf:")) or Path(source).exists())
