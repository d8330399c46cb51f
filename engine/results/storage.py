"""The files of a stored result: their names, their encoding, and reading them."""

import contextlib
import functools
import json
import os
import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ...export.errors import InputError
from ...export.files import recover_directory
from . import archive
from .migrations import migrate_result
from .paths import PathMapping, make_relative, resolve_stored_path
from .result import FORMAT_VERSION, StoredResult

REPORT_GENERATOR_TAG = '<meta name="generator" content="conceptrt">'
BATCH_TITLE_PREFIX = "Batch of "  # distinguishes a batch's index page from a run's report

RESULTS_FILE, REPORT_FILE = "results.json", "report.html"
CHECKPOINT_DIRECTORY = ".conceptrt-unfinished"  # in an output directory; a rerun resumes from it
ORIGIN_FILE = ".conceptrt-origin"  # the directory that a run was saved to, for a run that moves without its inputs

_ARCHIVE_NAME_PATTERN = re.compile(r"arrays-[0-9a-f]{12}\.npz")
_NUMBER_INDENT_PATTERN = re.compile(rb"\n +(?=[-\d])")  # removed to keep a list of numbers on one line


def encode_results_file(result: StoredResult, directory: Path, archive_name: str) -> tuple[bytes, bool]:
    """Return the results.json of `result` for a run in `directory`, and whether it has any path."""
    stored_paths = functools.cache(lambda path: make_relative(path, directory))
    fields = result.model_dump(mode="json", context=PathMapping(stored_paths)) | {"arrays_file": archive_name}
    content = _NUMBER_INDENT_PATTERN.sub(b"", json.dumps(fields, indent=1).encode())
    return content, stored_paths.cache_info().currsize > 0


def pack_archive(result: StoredResult) -> tuple[str, bytes]:
    """Return the file name and the content of the archive of `result`."""
    content = archive.pack_attachments(result.arrays, result.pictures)
    return _compute_archive_name(content), content


def list_archive_names(directory: Path) -> list[str]:
    """Return the archives in `directory`, which are recognized by the content hash in their names."""
    files = filter(Path.is_file, directory.glob("arrays-*.npz"))
    return [file.name for file in files if file.name == _compute_archive_name(file.read_bytes())]


def build_results_schema() -> dict[str, Any]:
    """Return the JSON Schema of results.json."""
    schema = StoredResult.model_json_schema(mode="serialization")
    schema["properties"]["arrays_file"] = {"type": "string", "pattern": f"^{_ARCHIVE_NAME_PATTERN.pattern}$"}
    schema["required"] += ["format", "arrays_file"]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def resolve_run_directory(path: Path) -> Path:
    """Return the directory of a run, where `path` is that directory or the results file in it."""
    return path.parent if path.is_file() else path


def is_run_directory(directory: Path) -> bool:
    """Return whether `directory` contains results.json."""
    recover_directory(directory)
    return (directory / RESULTS_FILE).is_file()


def read_result[ResultT: StoredResult](result_type: type[ResultT], directory: Path) -> ResultT:
    """Read, migrate and validate the `result_type` in `directory`, which may also be its results.json."""
    if directory.name == RESULTS_FILE:
        directory = directory.parent
    try:
        fields, content = _read_files(directory)
    except InputError:  # a commit may have begun between two reads
        fields, content = _read_files(directory)
    # Format 1 stored paths as they were given.
    run_directories = _list_run_directories(directory) if fields["format"] > 1 else None
    mapping = run_directories and PathMapping(lambda path: resolve_stored_path(path, run_directories))
    arrays, thumbnails = archive.unpack_attachments(content)
    try:
        migrate_result(fields, arrays)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{directory / RESULTS_FILE} is damaged: {error!r} in format {fields['format']}.") from error
    try:
        return result_type.model_validate(fields | {"arrays": arrays, "pictures": thumbnails}, context=mapping)
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"]))
        raise InputError(f"{directory / RESULTS_FILE} is damaged at {location}: {first_error['msg']}.") from error


def _read_files(directory: Path) -> tuple[dict[str, Any], bytes]:
    """Return the fields of the run in `directory`, and the content of its archive."""
    recover_directory(directory)
    fields = _read_fields(directory)
    file = directory / fields.pop("arrays_file")
    try:
        content = file.read_bytes()
    except OSError as error:
        raise InputError(f"Can't read {file}: {error.strerror}. Copy the whole output directory.") from error
    if _compute_archive_name(content) != file.name:
        raise InputError(f"{file} is damaged.")
    return fields, content


def _list_run_directories(directory: Path) -> list[str]:
    """Return the directories that the stored paths of the run in `directory` may be relative to, the best first."""
    directories = [os.path.abspath(directory), str(directory.resolve())]  # noqa: PTH100 (keeps symbolic links)
    with contextlib.suppress(OSError):
        origin = os.fsdecode((directory / ORIGIN_FILE).read_bytes())
        directories = [origin] if origin == directories[0] else [*directories, origin]
    return list(dict.fromkeys(directories))


def _compute_archive_name(content: bytes) -> str:
    return f"arrays-{archive.compute_digest(content)[:12]}.npz"


def _read_fields(directory: Path) -> dict[str, Any]:
    """Parse the results.json in `directory`, and check its format version and archive name."""
    file = directory / RESULTS_FILE
    try:
        fields = json.loads(file.read_bytes())
    except OSError as error:
        raise InputError(f"{directory} isn't the output of a run: can't read its {RESULTS_FILE}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is damaged: {error}.") from error
    version = fields.get("format") if isinstance(fields, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"{file} has format {version}, which needs a newer conceptrt.")
    if version not in range(1, FORMAT_VERSION + 1) or not _ARCHIVE_NAME_PATTERN.fullmatch(
        str(fields.get("arrays_file"))
    ):
        raise InputError(f"{file} wasn't written by conceptrt.")
    return fields
