"""The output directory of a batch: one subdirectory per task, and an index of all tasks."""

import contextlib
import json
import os
import shutil
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from ...export.errors import InputError
from ...export.files import DirectoryWriter, FileSignature, atomic_write, check_replaceable, translate_write_errors
from ..report.page import render_page
from ..report.result import Result, load
from ..results.archive import compute_digest
from ..results.run_writer import open_run
from ..results.storage import BATCH_TITLE_PREFIX, CHECKPOINT_DIRECTORY, REPORT_GENERATOR_TAG, is_run_directory
from ..results.tables import CONCEPT_COLUMNS, Row, build_concept_rows, build_performance_rows, encode_csv
from .plan import SURVEY_KINDS, Plan
from .summary import BatchResult, TaskRecord
from .tasks import Task

_REPORT_FILE, _SUMMARY_FILE, _TABLE_FILE, _MANIFEST_FILE = ("report.html", "batch.json", "table.csv", ".conceptrt-task")
_PERFORMANCE_FILE = "performance.csv"
_TASK_COLUMNS = ("model", "photos", "analysis", "status", "message", "folder")
_WRITER = "conceptrt for a batch"
_FILE_KINDS = {
    _REPORT_FILE: FileSignature.from_header_pattern(
        f".*{REPORT_GENERATOR_TAG}.*<title>{BATCH_TITLE_PREFIX}".encode(), _WRITER
    ),
    _SUMMARY_FILE: FileSignature.from_header_pattern(
        rb'{\s*"format":\s*\d+,\s*"command":\s*"batch",\s*"plan":', _WRITER
    ),
    _TABLE_FILE: FileSignature.from_header_pattern(encode_csv([], _TASK_COLUMNS).strip(), _WRITER),
}
_PERFORMANCE_SIGNATURE = _FILE_KINDS[_TABLE_FILE]  # both tables begin with `_TASK_COLUMNS`


def check_batch_directory(directory: Path, plan: Plan) -> None:
    """Raise InputError if writing to `directory` would alter `plan`'s inputs."""
    for input_path in plan.list_input_paths():
        if directory.resolve().is_relative_to(input_path.resolve()):
            raise InputError(
                f"{directory} is inside {input_path}, which the plan reads. Choose another output directory."
            )


def check_index_files(directory: Path, plan: Plan) -> None:
    """Raise InputError if the index of `plan` would replace files in `directory` that no batch wrote."""
    has_performance = any(analysis.kind in SURVEY_KINDS for analysis in plan.analyses)
    check_replaceable(directory, _FILE_KINDS | ({_PERFORMANCE_FILE: _PERFORMANCE_SIGNATURE} if has_performance else {}))


class BatchOutput:
    """Saves task results, and retains in memory only the data that the index shows."""

    def __init__(self, writer: DirectoryWriter, plan: Plan, tasks: Sequence[Task], private: bool) -> None:
        self._writer, self._directory, self._private = writer, writer.directory, private
        self._input_paths = [*plan.list_input_paths(), *(Path(entry.source) for entry in plan.models), plan.file]
        self.finished_count = 0
        self._rows: dict[tuple[str, ...], list[Row]] = {}
        self._performance_rows: dict[tuple[str, ...], list[Row]] = {}
        self._records = {
            task.names: TaskRecord(
                model=task.model.name,
                photos=task.image_set_name,
                layer=task.layer,
                analysis=task.analysis.name,
                kind=task.analysis.kind,
            )
            for task in tasks
        }
        self.summary = BatchResult(plan=plan.file.name, seed=plan.seed, tasks=list(self._records.values()))
        if private:
            self._remove_stored_images()

    def reuse_result(self, task: Task, key: str) -> bool:
        """Reuse the stored result of `task` if it is complete and has cache key `key`; return whether it was.

        Otherwise raise InputError if the task's directory holds files that must not be overwritten.
        """
        directory = self._directory / task.directory
        with contextlib.suppress(OSError, InputError):
            if (directory / _MANIFEST_FILE).read_bytes() == _build_manifest(directory, key, self._private):
                self._record_success(task, key, load(directory)).reused = True
                return True
        with open_run(directory, task.analysis.kind, overwrite=True):
            return False

    def store_result(self, task: Task, key: str, result: Result) -> None:
        """Save `result` under cache key `key`, and mark `task` as done."""
        self._record_success(task, key, self._save_result(self._directory / task.directory, key, result))

    def record_failure(self, task: Task, message: str) -> None:
        """Mark `task` as failed with the error `message`."""
        record = self._records[task.names]
        record.status, record.message = "failed", message.encode(errors="backslashreplace").decode()
        self.finished_count += 1

    def write_index(self) -> None:
        """Write the tables, batch.json and report.html with the current status of all tasks."""
        redacted_records = [
            record.model_copy(update={"message": self._redact_message(record.message)})
            for record in self._records.values()
        ]
        summary = self.summary.model_copy(update={"tasks": redacted_records})
        rows = [
            record.model_dump(include={*_TASK_COLUMNS, "layer"}) | row
            for names, record in zip(self._records, redacted_records, strict=True)
            for row in self._rows.get(names) or [{}]
        ]
        page = render_page("batch.html", title=BATCH_TITLE_PREFIX + self.summary.plan, summary=summary)
        files = {
            _TABLE_FILE: encode_csv(rows, (*_TASK_COLUMNS, *CONCEPT_COLUMNS)),
            _SUMMARY_FILE: json.dumps(summary.model_dump(), indent=1).encode(),
            _REPORT_FILE: page.encode(errors="backslashreplace"),
        }
        performance_rows = [
            record.model_dump(include={*_TASK_COLUMNS, "layer"}) | row
            for names, record in self._records.items()
            for row in self._performance_rows.get(names, ())
        ]
        if performance_rows:
            columns = dict.fromkeys(chain(_TASK_COLUMNS, *performance_rows))
            files[_PERFORMANCE_FILE] = encode_csv(performance_rows, list(columns))
        for name, content in files.items():
            self._writer.stage_bytes(name, content)
        old_path = self._directory / _PERFORMANCE_FILE
        self._writer.commit(
            [_PERFORMANCE_FILE] * (old_path.is_file() and _PERFORMANCE_SIGNATURE.matches_file(old_path))
        )

    def _save_result(self, directory: Path, key: str, result: Result) -> Result:
        result = result.without_photos() if self._private else result
        result.save(directory, overwrite=True)
        with translate_write_errors(directory):
            atomic_write(directory / _MANIFEST_FILE, _build_manifest(directory, key, self._private))
        return result

    def _remove_stored_images(self) -> None:
        """Remove the images of earlier runs, including interrupted tasks and tasks no longer in the plan.

        Finished tasks keep their numeric results.
        """
        shutil.rmtree(self._directory / CHECKPOINT_DIRECTORY, ignore_errors=True)
        for directory in filter(Path.is_dir, sorted(self._directory.glob("runs/*/*/*/*"))):
            with DirectoryWriter(directory):  # deletes what a killed save left
                pass
            if not is_run_directory(directory):
                continue
            manifest = (directory / _MANIFEST_FILE).read_bytes() if (directory / _MANIFEST_FILE).exists() else b""
            key = manifest.partition(b"\n")[0].decode(errors="replace")
            if manifest != _build_manifest(directory, key, private=True):
                is_complete = manifest == _build_manifest(directory, key, private=False)
                self._save_result(directory, key if is_complete else "", load(directory))

    def _redact_message(self, message: str | None) -> str | None:
        """Strip the inputs' parent directories from a task's error `message`, since the index may be shared.

        A private batch omits the whole message, which may name any image.
        """
        if message is None:
            return None
        if self._private:
            return "The reason is left out of a private batch; the command prints it."
        for directory in sorted(
            {str(path.parent) for path in self._input_paths if path.is_absolute()}, key=len, reverse=True
        ):
            message = message.replace(directory + os.sep, "")
        return message

    def _record_success(self, task: Task, key: str, result: Result) -> TaskRecord:
        record = self._records[task.names]
        record.status, record.folder, record.key = "done", str(task.directory), key
        record.device, record.seconds = result.provenance.device, result.timings["total"]
        record.findings, record.verdict = result.findings(), result.verdict
        self._performance_rows[task.names] = build_performance_rows(result)
        self._rows[task.names] = build_concept_rows(result)
        self.finished_count += 1
        return record


def _build_manifest(directory: Path, key: str, private: bool) -> bytes:
    """Return a manifest that binds cache key `key` to the digests of the files saved in `directory`.

    The manifest is written last, so an interrupted save has no valid one.
    """
    files = [file for name in ("results.json", _REPORT_FILE) if (file := directory / name).exists()]
    return "\n".join([key, *(compute_digest(file.read_bytes()) for file in files), *["private"] * private]).encode()
