"""Load a `Network` from any supported source, and export it to an ONNX file."""

import os
from collections.abc import Mapping, Sequence
from enum import Enum
from pathlib import Path
from typing import Any, Unpack

from .errors import InputError, ModelError
from .files import FileSignature, check_replaceable, get_default_cache_dir, translate_write_errors
from .importers.earlier_exports import add_export_status
from .importers.embedded_metadata import read_embedded_labels, read_embedded_options
from .importers.sources import open_source
from .labels import Labels, read_labels
from .metadata import METADATA_KEY, Metadata
from .network import Network
from .options import NORMALIZATION_OPTIONS, ModelOptions, check_options, merge_options
from .passes.normalize import normalize_classifier
from .storage import write_model
from .tasks.custom import CustomDecoder
from .tasks.hints import LayoutHints


class _Default(Enum):
    """Sentinel for an omitted `cache_dir`, since None disables caching."""

    CACHE = "the user's cache directory"


def load_network(
    source: Any,
    *,
    cache_dir: str | os.PathLike[str] | None,
    decoder: CustomDecoder | None = None,
    **options: Unpack[ModelOptions],
) -> Network:
    """Load a classifier, detector, segmenter or regressor.

    `source` is a torch module, the path of an .onnx file or a Hugging Face directory, or "timm:NAME",
    "torchvision:NAME" or "hf:NAME". Exports of hub models are cached in `cache_dir`; None disables caching.
    `decoder(ops, tensors)` returns the boxes and scores of a detector in an .onnx file of an unknown layout.
    """
    user_options = check_options(options)
    imported = open_source(source, user_options, None if cache_dir is None else Path(cache_dir))
    metadata = Metadata.from_model(imported.model)
    embedded_labels = read_embedded_labels(imported.model)
    source_options = metadata.options or read_embedded_options(imported.model, user_options)
    if "head" in metadata.options:  # earlier releases exported only classifiers, and stored no task
        source_options = {"task": "classification"} | source_options
        _reject_changed_task(source_options["task"], user_options, decoder)
    settings = merge_options(source_options, user_options)
    # For a source that is not a file, the importer has already selected the output.
    graph_settings = settings if imported.is_file else settings | {"output": None}
    graph_settings = graph_settings if decoder is None else graph_settings | {"task": "detection"}
    hints = LayoutHints(settings.get("labels"), embedded_labels, metadata.postprocessing, decoder)
    classifier = normalize_classifier(imported.model, graph_settings, metadata.layers, hints)
    classifier = add_export_status(classifier, metadata, settings)
    default_labels = next((labels for labels in embedded_labels if len(labels) == classifier.class_count), None)
    # Mixing the parameters of two normalizations would match neither.
    excluded = NORMALIZATION_OPTIONS if NORMALIZATION_OPTIONS & settings.keys() else set()
    defaults = {name: value for name, value in classifier.defaults.items() if name not in excluded}
    settings = merge_options(defaults | ({"labels": default_labels} if default_labels else {}), settings)
    labels = read_labels(settings.get("labels"), classifier.class_count)
    if "labels" not in user_options and metadata.synsets and len(metadata.synsets) == classifier.class_count:
        labels = Labels(labels.names, tuple(metadata.synsets))
    return Network(
        classifier, source=imported.name, sha256=imported.sha256, options=user_options, settings=settings, labels=labels
    )


def _reject_changed_task(stored_task: str, user_options: Mapping[str, Any], decoder: CustomDecoder | None) -> None:
    if decoder is not None or user_options.get("task", stored_task) != stored_task:
        raise ModelError(
            f"The model was exported for {stored_task}, without its original outputs. `task` and `decoder` apply "
            "to the original .onnx file."
        )


def export(
    source: Any,
    path: str | os.PathLike[str],
    *,
    layers: Sequence[str] = (),
    cache_dir: str | os.PathLike[str] | _Default | None = _Default.CACHE,
    decoder: CustomDecoder | None = None,
    **options: Unpack[ModelOptions],
) -> Network:
    """Write a standard ONNX file to `path` that outputs logits, and activations and gradients for `layers`.

    `layers` defaults to one deep spatial layer. The preprocessing, the labels and the names of all layers are
    stored in the file's metadata. Returns the network loaded from that file.
    See `load_network` for `source` and `decoder`.
    """
    output_path = Path(path).expanduser().absolute()
    if output_path.is_dir():
        raise InputError(f"{output_path} is a directory. Name the file to write, such as {output_path / 'model.onnx'}.")
    if output_path.suffix.lower() != ".onnx":
        raise InputError(f"The exported file's name has to end in .onnx, unlike {output_path.name!r}.")
    if isinstance(source, str | os.PathLike) and Path(source).expanduser().resolve() == output_path.resolve():
        raise ModelError(f"{output_path} is the source model, which exporting would overwrite. Choose another name.")
    check_replaceable(
        output_path.parent, {output_path.name: FileSignature.from_onnx_metadata_key(METADATA_KEY, "conceptrt export")}
    )
    cache_directory = get_default_cache_dir() if isinstance(cache_dir, _Default) else cache_dir
    network = load_network(source, cache_dir=cache_directory, decoder=decoder, **options)
    layer_names = [layers] if isinstance(layers, str) else list(layers)
    model = network.build_export_model(layer_names or [network.resolve_layer().name])
    with translate_write_errors(output_path):
        write_model(model, output_path)
    return load_network(output_path, cache_dir=None)
