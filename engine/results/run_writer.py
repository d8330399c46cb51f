"""Saving a run: its result, its report and any other files of its command, together or not at all."""

import contextlib
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...export.errors import InputError
from ...export.files import DirectoryWriter, FileSignature, check_replaceable, translate_write_errors
from .junit import JUNIT_HEADER, encode_junit
from .result import OutputFile, StoredResult
from .storage import (
    BATCH_TITLE_PREFIX,
    CHECKPOINT_DIRECTORY,
    ORIGIN_FILE,
    REPORT_FILE,
    REPORT_GENERATOR_TAG,
    RESULTS_FILE,
    encode_results_file,
    list_archive_names,
    pack_archive,
)
from .tables import IMAGE_COLUMNS, SLICE_COLUMNS, build_image_rows, build_slice_rows, encode_csv, make_csv_signature

MODEL_FILE, HEAD_FILE = "model.onnx", "head.safetensors"  # of a repair
REFUSED_DIRECTORY = "refused"  # in the directory of an accepted repair, for a later repair that failed

_IMAGE_TABLE_FILE, _SLICE_TABLE_FILE, _JUNIT_FILE = "photos.csv", "slices.csv", "gates.junit.xml"
_HEADER_PATTERN = rb'{\s*"format":\s*\d+,\s*"command":\s*"(\w+)",\s*"provenance":\s*{\s*"model_'
_RUN_SIGNATURES = {
    RESULTS_FILE: FileSignature.from_header_pattern(_HEADER_PATTERN, "conceptrt for a run"),
    REPORT_FILE: FileSignature.from_header_pattern(
        f".*{REPORT_GENERATOR_TAG}.*<title>(?!{BATCH_TITLE_PREFIX})".encode(), "conceptrt for a run"
    ),
}
_SLICE_SIGNATURE = {_SLICE_TABLE_FILE: make_csv_signature(SLICE_COLUMNS)}
_JUNIT_SIGNATURE = {_JUNIT_FILE: FileSignature.from_header_pattern(re.escape(JUNIT_HEADER), "conceptrt")}
# The files with fixed names that a command may write. They are recognized by content, since 0.3.0 listed none.
_SIGNATURES_BY_COMMAND = {
    "audit": _SLICE_SIGNATURE | _JUNIT_SIGNATURE,
    "evaluate": _SLICE_SIGNATURE | _JUNIT_SIGNATURE,
    "compare": _JUNIT_SIGNATURE,
    "explain": {_IMAGE_TABLE_FILE: make_csv_signature(IMAGE_COLUMNS)},
}

_open_writers: ContextVar[tuple[RunWriter, ...]] = ContextVar("open_writers", default=())


@dataclass(frozen=True)
class _PreviousRun:
    """What decides whether the run in a directory may be replaced. `model_sha256` is None for a damaged run."""

    command: str
    model_sha256: str | None
    file_digests: Mapping[str, str]


@contextlib.contextmanager
def open_run(directory: Path, command: str | None, *, overwrite: bool = False) -> Iterator[RunWriter]:
    """Lock `directory` for a run of `command`, and commit on leaving without an exception. Call before the work.

    A `command` of None updates whichever run is there. A nested call for the same directory joins the outer one,
    which then commits, and one for a subdirectory commits as part of it.
    `overwrite` allows replacing a run of another command or model, but never a user's file.
    """
    writers = _open_writers.get()
    if outer := next((writer for writer in writers if writer.directory.resolve() == directory.resolve()), None):
        yield outer
        return
    parents = [writer for writer in writers if writer.directory.resolve() in directory.resolve().parents]
    with DirectoryWriter(directory) as directory_writer:
        writer = RunWriter(directory_writer, command, overwrite, parents[-1] if parents else None)
        with _open_writers.set((*writers, writer)):
            yield writer
        writer.commit()


def check_open_run(command: str, model_sha256: str) -> None:
    """Raise InputError if a run of `command` on this model won't be allowed into the directory that is open for it."""
    for writer in _open_writers.get():
        if writer.command == command != "compare":  # it opens several models
            writer.check_model(model_sha256)


class RunWriter:
    """The pending output of one command. `open_run` creates and commits it.

    Files that are staged directly in `directory_writer` are committed too, but don't belong to the run: the
    caller checks that they may be replaced, and a rerun never deletes them.
    """

    def __init__(
        self, directory_writer: DirectoryWriter, command: str | None, overwrite: bool, parent: RunWriter | None = None
    ) -> None:
        self.directory_writer, self.directory, self._overwrite = directory_writer, directory_writer.directory, overwrite
        self._parent = parent
        self._stale_child_names: list[str] = []
        self._result: StoredResult | None = None
        self._destination = self.directory
        self._shareable_by_prefix: dict[str, bool] = {}
        check_replaceable(self.directory, _RUN_SIGNATURES)
        self._previous = _read_previous_run(self.directory)
        self.command = command or (self._previous.command if self._previous else "")
        if self._previous and self._previous.command != self.command and not overwrite:
            raise self._make_conflict_error(f"a run of {self._previous.command}, which {self.command}")
        check_replaceable(self.directory, _SIGNATURES_BY_COMMAND.get(self.command, {}))

    @property
    def report_path(self) -> Path:
        """The path of the report, once `set_result` has been called."""
        return self._destination / REPORT_FILE

    def check_model(self, model_sha256: str) -> None:
        """Raise InputError if the directory holds a run on another model than the one with `model_sha256`."""
        if self._previous and self._previous.model_sha256 not in (None, model_sha256) and not self._overwrite:
            raise self._make_conflict_error(f"a run of {self._previous.command} on another model, which this one")

    def check_source_run(self, directory: Path) -> None:
        """Apply `check_model` to the model of the run in `directory`, which this run follows up."""
        if (source := _read_previous_run(directory)) and source.model_sha256 and source.command != "repair":
            self.check_model(source.model_sha256)

    def check_names(self, *names: str) -> None:
        """Raise InputError if a file of `names` exists and wasn't written by an earlier run. Call before the work."""
        check_replaceable(self.directory, {name: self._get_signature(name) for name in names})

    def stage_path(self, name: str, *, is_shareable: bool = False) -> Path:
        """Return the path at which to write the file or directory `name`, a relative POSIX path.

        Files whose names begin with `name` belong to the run. Unless `is_shareable`, they are taken to show images
        or paths, and are omitted from a private result.
        """
        self._shareable_by_prefix[name] = is_shareable
        return self.directory_writer.stage_path(name)

    def stage_bytes(self, name: str, content: bytes, *, is_shareable: bool = False) -> None:
        """Write `content` to `stage_path(name)`."""
        self._shareable_by_prefix[name] = is_shareable
        self.directory_writer.stage_bytes(name, content)

    def set_result[ResultT: StoredResult](self, result: ResultT) -> ResultT:
        """Make `result` the one to save, after staging its other files, and return it as it will be saved.

        The returned result lists those files, and its paths to staged files are their final paths.
        """
        is_refused = result.command == "repair" and result.repair is not None and bool(result.repair.failure)
        # The accepted model stays, and so must the report that describes it.
        has_model = (self.directory / MODEL_FILE).exists()
        self._destination = self.directory / REFUSED_DIRECTORY if is_refused and has_model else self.directory
        if self._result is None and (staged_names := self.directory_writer.list_staged_names()):
            staging_directory, destination = self.directory_writer.staging_directory, self._destination.absolute()
            result = result.map_paths(lambda path: _rebase_path(path, staging_directory, destination))
            result.files = {
                name: OutputFile(sha256=_hash_file(staging_directory / name), is_shareable=is_shareable)
                for name in staged_names
                if (is_shareable := self._get_shareability(name)) is not None
            }
        if parent := self._parent:
            source, target = parent.directory_writer.staging_directory, parent.directory.absolute()
            result = result.map_paths(lambda path: _rebase_path(path, source, target))
        self._result = result
        return result

    def commit(self) -> None:
        """Replace the previous run with the result that was set. Without one, change nothing."""
        if (result := self._result) is None:
            return
        self.check_model(get_subject_sha256(result))
        run_names = [
            name for name in self.directory_writer.list_staged_names() if self._get_shareability(name) is not None
        ]
        with translate_write_errors(self.directory):
            for name in set(run_names) - result.files.keys():
                self.directory_writer.stage_path(name).unlink()
            run_names = [name for name in run_names if name in result.files]
            if self._destination != self.directory:
                with open_run(self._destination, self.command, overwrite=True) as writer:
                    for name in run_names:
                        path = writer.stage_path(name, is_shareable=result.files[name].is_shareable)
                        self.directory_writer.stage_path(name).replace(path)
                    writer.set_result(result)
                return
            stale_names = self._list_stale_names(result)
            if MODEL_FILE in stale_names and MODEL_FILE not in result.files and not self._overwrite:
                raise self._make_conflict_error("a repaired model, which a repair without one")
            files = _encode_result(result, self.directory)
            self.check_names(*run_names, *(files.keys() & {_IMAGE_TABLE_FILE, _SLICE_TABLE_FILE, _JUNIT_FILE}))
            for name, content in files.items():
                self.directory_writer.stage_bytes(name, content)
            if self._parent is not None:
                self._parent._adopt_files(self.directory_writer, stale_names)
                return
            self.directory_writer.commit([*stale_names, *self._stale_child_names])
        shutil.rmtree(self.directory / CHECKPOINT_DIRECTORY, ignore_errors=True)

    def _adopt_files(self, child: DirectoryWriter, stale_names: list[str]) -> None:
        """Make the staged files and the `stale_names` of a subdirectory's run part of this run's commit."""
        prefix = child.directory.resolve().relative_to(self.directory.resolve()).as_posix()
        for name in child.list_staged_names():
            child.stage_path(name).replace(self.directory_writer.stage_path(f"{prefix}/{name}"))
        self._stale_child_names += [f"{prefix}/{name}" for name in stale_names]

    def _list_stale_names(self, result: StoredResult) -> list[str]:
        """Return the previous run's unedited files. They would pass for those of `result`, or reveal its images."""
        names = [ORIGIN_FILE, *list_archive_names(self.directory)]
        if self._previous is None:
            return names
        candidates = list(_SIGNATURES_BY_COMMAND.get(self._previous.command, ()))
        if self._previous.command == result.command:  # another command may be reading them, as an audit of model.onnx
            candidates += [
                name
                for name, digest in self._previous.file_digests.items()
                if name not in result.files or result.files[name].sha256 != digest
            ]
        root = self.directory.resolve()
        names += [
            name
            for name in candidates
            if (path := self.directory / name).is_file()
            and path.resolve().is_relative_to(root)
            and self._get_signature(name).matches_file(path)
        ]
        if result.command == "repair" and result.repair and not result.repair.failure and self._shareable_by_prefix:
            names += self._list_refused_names(result)
        return names

    def _list_refused_names(self, result: StoredResult) -> list[str]:
        """Return the files of the refused repair that the newly accepted `result` supersedes."""
        directory = self.directory / REFUSED_DIRECTORY
        if (refused := _read_previous_run(directory)) is None or refused.command != "repair":
            return []
        with DirectoryWriter(directory) as directory_writer:
            names = RunWriter(directory_writer, "repair", True)._list_stale_names(
                result.model_copy(update={"files": {}})
            )
        return [f"{REFUSED_DIRECTORY}/{name}" for name in (*names, *_RUN_SIGNATURES)]

    def _get_shareability(self, name: str) -> bool | None:
        """Return whether the staged file `name` is shareable, or None if it doesn't belong to the run."""
        if name in self._shareable_by_prefix:
            return self._shareable_by_prefix[name]
        return next((value for prefix, value in self._shareable_by_prefix.items() if name.startswith(prefix)), None)

    def _get_signature(self, name: str) -> FileSignature:
        if name in (MODEL_FILE, HEAD_FILE):
            return _make_repair_signature(name)
        for signatures in _SIGNATURES_BY_COMMAND.values():
            if name in signatures:
                return signatures[name]
        digest = self._previous.file_digests.get(name) if self._previous else None
        return FileSignature("an earlier run here, or has changed since", lambda path: _hash_file(path) == digest)

    def _make_conflict_error(self, description: str) -> InputError:
        return InputError(
            f"{self.directory} holds {description} would replace. "
            "Choose another directory, or allow that with `overwrite=True`."
        )


def get_subject_sha256(result: StoredResult) -> str:
    """Return the hash of the model that `result` was run on. A repair's provenance is that of its output."""
    return (
        result.repair.source_sha256 if result.command == "repair" and result.repair else result.provenance.model_sha256
    )


def _read_previous_run(directory: Path) -> _PreviousRun | None:
    """Read the run in `directory` without validating it, so that a damaged or newer one is protected too."""
    path = directory / RESULTS_FILE
    with translate_write_errors(directory):
        if not (path.is_file() and (header := re.match(_HEADER_PATTERN, content := path.read_bytes()))):
            return None
    command = header[1].decode()
    try:
        fields: dict[str, Any] = json.loads(content)
        digests = {name: file["sha256"] for name, file in fields.get("files", {}).items()}
        if command != "repair":
            return _PreviousRun(command, fields["provenance"]["model_sha256"], digests)
        return _PreviousRun(command, fields["repair"]["source_sha256"], digests)
    except ValueError, LookupError, TypeError, AttributeError:
        return _PreviousRun(command, None, {})


def _encode_result(result: StoredResult, directory: Path) -> dict[str, bytes]:
    """Return the content of each file that follows from `result` alone, for a run in `directory`."""
    with ThreadPoolExecutor(1) as executor:  # compression and hashing release the GIL for rendering
        archive_future = executor.submit(pack_archive, result)
        report = result.to_html()
    archive_name, archive_content = archive_future.result()
    results_content, has_paths = encode_results_file(result, directory, archive_name)
    files = {archive_name: archive_content, RESULTS_FILE: results_content, REPORT_FILE: report.encode()}
    if has_paths:
        files[ORIGIN_FILE] = os.fsencode(os.path.abspath(directory))  # noqa: PTH100 (keeps symbolic links)
    if rows := build_image_rows(result):
        files[_IMAGE_TABLE_FILE] = encode_csv(rows)
    if result.slices is not None:
        files[_SLICE_TABLE_FILE] = encode_csv(build_slice_rows(result), SLICE_COLUMNS)
    if gates := (result.comparison.gates if result.comparison else result.gates):
        files[_JUNIT_FILE] = encode_junit(gates)
    return files


def _make_repair_signature(name: str) -> FileSignature:
    from ...export.weight_patching import REPAIRED_KEY  # imports ONNX, which other commands' files don't need

    if name == MODEL_FILE:
        return FileSignature.from_onnx_metadata_key(REPAIRED_KEY, "conceptrt repair")
    return FileSignature.from_header_pattern(
        f'.{{8}}{{"__metadata__":{{.*"{REPAIRED_KEY}"'.encode(), "conceptrt repair"
    )


def _rebase_path(path: str, source: Path, destination: Path) -> str:
    return str(destination / Path(path).relative_to(source)) if Path(path).is_relative_to(source) else path


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
