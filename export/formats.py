"""Detect unsupported model and weight file formats, and explain how to convert them."""

import contextlib
import os
import zipfile
from pathlib import Path

_KERAS_HINT = "Convert it first: in Keras, model.export('model.onnx', format='onnx')."
_TF_HINT = "Convert it first: python -m tf2onnx.convert {} --output model.onnx"
_TORCH_EXPORT_HINT = "In Python, pass torch.export.load(path) to conceptrt.export.export, which writes an .onnx file."


def describe_unsupported_format(path: Path) -> str | None:
    """Return a message with the format of `path` and how to convert it, if it is a known unsupported one."""
    if os.path.isfile(path / "saved_model.pb"):  # noqa: PTH113 (unlike Path.is_file, it never raises)
        return f"{path} is a TensorFlow SavedModel. {_TF_HINT.format(f'--saved-model {path.name}')}"
    header, members = _inspect_file(path)
    if header.startswith(b"\x89HDF") or "model.weights.h5" in members:
        return f"{path} is a Keras model. {_KERAS_HINT}"
    if header[4:8] == b"TFL3":
        return f"{path} is a TensorFlow Lite model. {_TF_HINT.format(f'--tflite {path.name}')}"
    if members & {"archive_format", "serialized_exported_program.json"}:
        return f"{path} is a torch.export program. {_TORCH_EXPORT_HINT}"
    if "constants.pkl" in members:
        return (
            f"{path} is a TorchScript module, which today's torch can't load. Convert it first, with the torch "
            "that saved it: torch.onnx.export(torch.jit.load(path), (images,), 'model.onnx', dynamo=False)."
        )
    if header.startswith(b"version https://git-lfs"):
        return f"{path} is only a Git LFS pointer. Fetch the file itself with `git lfs pull`."
    return None


def _inspect_file(path: Path) -> tuple[bytes, set[str]]:
    """Return the first 32 bytes of `path` and, for a zip archive, the base names of its members.

    Errors are suppressed, since the next reader of the file reports them.
    """
    header, names = b"", []
    with contextlib.suppress(OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        if path.is_file():
            with path.open("rb") as file:
                header = file.read(32)
                names = zipfile.ZipFile(file).namelist()
    return header, {name.rpartition("/")[2] for name in names}
