"""Open each type of model source, and cache the exports from torch."""

import hashlib
import importlib.metadata
import importlib.util
import json
import logging
import os
import sys
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir

from ..errors import ModelError
from ..formats import describe_unsupported_format
from ..metadata import FORMAT_VERSION, Metadata
from ..storage import hash_model, read_model, write_model
from .revisions import fetch_current_revision

logger = logging.getLogger(__name__)

_HUB_LIBRARIES = {"timm": "timm", "torchvision": "torchvision", "hf": "transformers"}
_CHECKSUM_KEY = "conceptrt.seal"
_REVISION_KEY = "conceptrt.revision"
_EXPORTER_VERSION = 4  # increment when a change here makes cached exports stale
TORCH_EXPORT_LOCK = threading.Lock()  # torch's tracing uses process-wide state


class OpenedSource(NamedTuple):
    """The graph of a model source, with the source's name and SHA-256 digest."""

    model: ir.Model
    name: str
    sha256: str
    is_file: bool = False


def open_source(source: Any, options: Mapping[str, Any], cache_dir: Path | None) -> OpenedSource:
    """Return the graph of `source`, with the model options that the source specifies as metadata."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(source, torch.nn.Module | torch.export.ExportedProgram):
        _reject_weights_option(options, "a torch module: load them into it yourself")
        require_libraries("onnxscript")
        from .pytorch import export_module, read_module_options
        from .wrappers import unwrap_module

        source = unwrap_module(source)
        with TORCH_EXPORT_LOCK:
            model = export_module(source, read_module_options(source), options)
        return OpenedSource(model, type(source).__name__, hash_model(model))
    if not isinstance(source, str | os.PathLike):
        raise ModelError(f"A model is a torch module, a path or a hub name, not {type(source).__name__}.")
    hub, separator, name = os.fspath(source).partition(":")
    if separator and hub.lower() in _HUB_LIBRARIES:
        return _open_hub_model(hub.lower(), name.strip(), f"{hub.lower()}:{name.strip()}", options, cache_dir)
    path = Path(source).expanduser().absolute()
    if format_error := describe_unsupported_format(path):
        raise ModelError(format_error)
    if os.path.isfile(path / "config.json"):  # noqa: PTH113 (unlike Path.is_file, it never raises)
        return _open_hub_model("hf", str(path), str(path), options, cache_dir)
    if not os.path.isfile(path):  # noqa: PTH113
        raise ModelError(
            f"There is no model at {path}. A model is an .onnx file, timm:NAME, torchvision:NAME, hf:NAME or "
            "a Hugging Face directory with a config.json."
        )
    _reject_weights_option(options, "an .onnx file, which has its own")
    model, sha256 = read_model(path)
    return OpenedSource(model, str(path), sha256, is_file=True)


def _reject_weights_option(options: Mapping[str, Any], source_description: str) -> None:
    if "weights" in options:
        raise ModelError(f"`weights` is for timm:, torchvision: and hf: models, not for {source_description}.")


def require_libraries(*libraries: str) -> None:
    """Raise ModelError if any of `libraries` is not installed."""
    if missing := [name for name in libraries if importlib.util.find_spec(name) is None]:
        raise ModelError(
            f"Exporting this model needs {', '.join(missing)}: install conceptrt with its 'export' extra. "
            "An exported .onnx file needs none of that."
        )


def _open_hub_model(
    hub: str, name: str, source: str, options: Mapping[str, Any], cache_dir: Path | None
) -> OpenedSource:
    opened = _load_or_export(hub, name, source, options, cache_dir)
    hub_options = Metadata.from_model(opened.model).options
    if "scale" in hub_options and "resize" not in hub_options and not {"resize", "weights"} & options.keys():
        raise ModelError(
            f"The image processor of {source} resizes a probe image in a way that no `resize` mode reproduces, such "
            "as to a size that depends on the image. Predictions would differ from the hub's. To accept that, state "
            'the closest `size` and mode, such as `resize="stretch"`.'
        )
    return opened


def _load_or_export(
    hub: str, name: str, source: str, options: Mapping[str, Any], cache_dir: Path | None
) -> OpenedSource:
    cache_path = None if cache_dir is None else cache_dir / "exports" / f"{_compute_cache_key(hub, name, options)}.onnx"
    if cache_path is not None:
        try:
            model, _ = read_model(cache_path)
            sha256 = hash_model(model)
            if model.metadata_props.pop(_CHECKSUM_KEY, None) == _compute_checksum(model, sha256) and _is_current(model):
                return OpenedSource(model, source, sha256)
        except ModelError as error:
            logger.debug("No usable export of %s in the cache: %s", source, error)
    require_libraries("torch", "onnxscript", _HUB_LIBRARIES[hub])
    from .hubs import create_module, get_source_repository
    from .pytorch import export_module

    logger.info("Exporting %s to ONNX", source)
    with TORCH_EXPORT_LOCK:
        module, hub_options = create_module(hub, name, options)
        model = export_module(module, hub_options, options)
    sha256 = hash_model(model)
    if cache_path is not None:
        if (repository_file := get_source_repository(hub, name, module, options)) is not None:
            model.metadata_props[_REVISION_KEY] = json.dumps(
                [*repository_file, fetch_current_revision(*repository_file)]
            )
        model.metadata_props[_CHECKSUM_KEY] = _compute_checksum(model, sha256)
        try:
            write_model(model, cache_path)
        except OSError as error:
            logger.warning("The export of %s can't be cached in %s: %s", source, cache_dir, error.strerror)
    return OpenedSource(model, source, sha256)


def _is_current(cached_model: ir.Model) -> bool:
    """Return whether the revision of `cached_model` is current, or can't be checked.

    The cache entry stores its repository, because resolving it from the model name would import torch.
    """
    if _REVISION_KEY not in cached_model.metadata_props:
        return True
    repository, filename, revision = json.loads(cached_model.metadata_props[_REVISION_KEY])
    return fetch_current_revision(repository, filename) in (revision, None)


def _compute_checksum(model: ir.Model, sha256: str) -> str:
    """Hash the graph's digest `sha256` and the metadata, since a bit flip in either would still parse."""
    return hashlib.sha256(json.dumps([sha256, dict(model.metadata_props)], sort_keys=True).encode()).hexdigest()


def _compute_cache_key(hub: str, name: str, options: Mapping[str, Any]) -> str:
    """Hash everything that the export depends on. The other options are applied at load time."""
    files = [Path(options["weights"])] if "weights" in options else []
    directory = Path(name.removeprefix("local-dir:"))
    if (hub == "hf" or name.startswith("local-dir:")) and directory.is_dir():
        files += list_model_files(directory)
    graph_options = [options.get("size"), options.get("output"), options.get("channels") == "gray"]
    graph_options += [(name, options[name]) for name in ("task", "head") if name in options]
    key_parts = [
        FORMAT_VERSION,
        _EXPORTER_VERSION,
        hub,
        name,
        _get_library_version(_HUB_LIBRARIES[hub]),
        hash_files(files),
        graph_options,
    ]
    return hashlib.sha256(json.dumps(key_parts).encode()).hexdigest()[:32]


def list_model_files(directory: Path) -> list[Path]:
    """Return the configuration and weight files of the Hugging Face model in `directory`, sorted."""
    return sorted(file for file in directory.iterdir() if file.suffix in (".json", ".safetensors", ".bin"))


def hash_files(files: Iterable[Path]) -> list[str]:
    """Return the SHA-256 hex digest of each of `files`."""
    digests = []
    for file in files:
        try:
            with file.open("rb") as stream:
                digests.append(hashlib.file_digest(stream, "sha256").hexdigest())
        except OSError as error:
            raise ModelError(f"Can't read {file}: {error.strerror}.") from error
    return digests


def _get_library_version(library: str) -> str | None:
    """Return the installed version of `library`, since a release may change a model's default weights."""
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return None
