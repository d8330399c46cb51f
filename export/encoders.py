"""Export image–text encoders to a directory that loads without torch or network access."""

import hashlib
import importlib.metadata
import json
import logging
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from .errors import ModelError
from .files import DirectoryWriter, FileSignature, check_replaceable, recover_directory, translate_write_errors
from .importers.revisions import fetch_current_revision
from .importers.sources import TORCH_EXPORT_LOCK, hash_files, list_model_files, require_libraries
from .storage import hash_model, write_model

logger = logging.getLogger(__name__)

DEFAULT_ENCODER = "google/siglip-base-patch16-224"

_FORMAT_VERSION = 1
_MANIFEST_NAME = "encoder.json"
_FILE_NAMES = ("image.onnx", "text.onnx", "tokenizer.json")
_WRITER = "conceptrt encoder"


@dataclass(frozen=True)
class EncoderFiles:
    """An exported encoder. `sha256` covers both towers, and `revision` is the Hugging Face revision.

    `source_path` is the directory that the user specified, if any.
    """

    directory: Path
    name: str
    revision: str | None
    sha256: str
    source_path: str | None = None

    @property
    def paths(self) -> list[Path]:
        """The paths of the image tower, the text tower and the tokenizer."""
        return [self.directory / name for name in _FILE_NAMES]


def open_encoder(source: str | os.PathLike[str], cache_dir: Path | None) -> EncoderFiles:
    """Return the export in directory `source`, or the cached export of a Hugging Face name or directory."""
    recover_directory(directory := Path(source).expanduser().absolute())
    if (directory / _MANIFEST_NAME).is_file():
        return replace(_read_manifest(directory), source_path=str(directory))
    name, is_local = _resolve_source(source)
    return replace(_load_or_export(name, is_local, cache_dir), source_path=name if is_local else None)


def _load_or_export(name: str, is_local: bool, cache_dir: Path | None) -> EncoderFiles:
    if cache_dir is None:
        raise ModelError(f"{name} has to be exported first: conceptrt encoder {name} -o DIRECTORY")
    cache_key = [_FORMAT_VERSION, hash_files(list_model_files(Path(name))) if is_local else name]
    entry = cache_dir / "encoders" / hashlib.sha256(json.dumps(cache_key).encode()).hexdigest()[:32]
    try:
        cached = _read_manifest(entry)
        if is_local or fetch_current_revision(name, "config.json") in (cached.revision, None):
            return cached
    except ModelError as error:
        logger.debug("No usable export of %s in the cache: %s", name, error)
    return _write_encoder(name, is_local, entry)


def export_encoder(source: str | os.PathLike[str], folder: str | os.PathLike[str]) -> Path:
    """Export an image–text model to the directory `folder`, for `name` and `search`. Return its path.

    `source` is a Hugging Face model name or a directory that contains such a model.
    """
    target = Path(folder).expanduser().absolute()
    manifest_signature = FileSignature.from_header_pattern(rb'{"conceptrt encoder":', _WRITER)
    part_signature = FileSignature(_WRITER, lambda _: (target / _MANIFEST_NAME).is_file())
    check_replaceable(target, {_MANIFEST_NAME: manifest_signature} | dict.fromkeys(_FILE_NAMES, part_signature))
    return _write_encoder(*_resolve_source(source), target).directory


def _resolve_source(source: str | os.PathLike[str]) -> tuple[str, bool]:
    """Return the name or path to pass to transformers, and whether it is a local directory."""
    name = os.fspath(source).removeprefix("hf:")
    if ((path := Path(name).expanduser()) / "config.json").is_file():
        return str(path.absolute()), True
    if path.exists() or path.is_absolute() or name.count("/") != 1 or name.startswith("."):
        raise ModelError(
            f"There is no encoder at {name}. An encoder is a name on Hugging Face, such as {DEFAULT_ENCODER}, "
            "a directory of such a model, or a directory that `conceptrt encoder` wrote."
        )
    return name, False


def _write_encoder(name: str, is_local: bool, directory: Path) -> EncoderFiles:
    try:
        require_libraries("torch", "onnxscript", "transformers")
    except ModelError as error:
        raise ModelError(
            f"The encoder {name} hasn't been exported here, which needs the `export` extra. Or run `conceptrt "
            "encoder -o DIRECTORY` on a machine that has it, copy that directory, and pass it as `encoder`."
        ) from error
    from .importers.towers import export_towers

    logger.info("Exporting %s to ONNX", name)
    with TORCH_EXPORT_LOCK:
        towers = export_towers(name)
    exported = EncoderFiles(
        directory,
        Path(name).name if is_local else name,
        None if is_local else fetch_current_revision(name, "config.json"),
        hashlib.sha256((hash_model(towers.image) + hash_model(towers.text)).encode()).hexdigest(),
    )
    image_path, text_path, tokenizer_path = exported.paths
    fields = {key: value for key, value in asdict(exported).items() if key in ("name", "revision", "sha256")}
    fields["version"] = importlib.metadata.version("conceptrt")
    with DirectoryWriter(directory) as writer, translate_write_errors(directory):
        write_model(towers.image, writer.stage_path(image_path.name))
        write_model(towers.text, writer.stage_path(text_path.name))
        writer.stage_bytes(tokenizer_path.name, towers.tokenizer.to_str().encode())
        writer.stage_bytes(_MANIFEST_NAME, json.dumps({_WRITER: _FORMAT_VERSION} | fields).encode())
        writer.commit()
    return exported


def _read_manifest(directory: Path) -> EncoderFiles:
    try:
        fields = json.loads((directory / _MANIFEST_NAME).read_bytes())
        is_newer = fields.pop(_WRITER) > _FORMAT_VERSION
        is_verified = fields.pop("version", None) is not None  # recorded since towers are compared with their source
        encoder = None if is_newer else EncoderFiles(directory, **fields)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"The encoder in {directory} is unfinished or damaged. Export it again.") from error
    if encoder is None:
        raise ModelError(f"The encoder in {directory} was exported by a newer conceptrt.")
    if missing := [path.name for path in encoder.paths if not path.is_file()]:
        raise ModelError(f"The encoder in {directory} lacks {missing[0]}. Copy the whole directory.")
    if not is_verified and _has_bert_tokenizer(encoder):
        raise ModelError(
            f"The encoder in {directory} was exported by conceptrt 0.3.0, which omitted the attention mask of a BERT "
            "text tower, so its names are wrong. Export it again."
        )
    return encoder


def _has_bert_tokenizer(encoder: EncoderFiles) -> bool:
    try:
        return '"[CLS]"' in json.dumps(json.loads(encoder.paths[2].read_bytes())["post_processor"])
    except OSError, ValueError, KeyError, TypeError:
        return False  # the text tower reports a damaged tokenizer when it is used
