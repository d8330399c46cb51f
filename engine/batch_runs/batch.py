"""Resumable execution of all tasks of a plan."""

import contextlib
import hashlib
import importlib.util
import os
import re
import shutil
import time
from collections import deque
from collections.abc import Generator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Unpack

import numpy as np

from ...export.encoders import open_encoder
from ...export.files import DirectoryWriter, get_default_cache_dir
from ..context.progress import Progress
from ..context.run_context import Controls, validate_controls
from ..errors import CancelledError, InputError
from ..results.storage import CHECKPOINT_DIRECTORY
from ..runtime.device import CPU, Device, resolve_device
from ..runtime.model import Model
from ..runtime.quantization import parse_precision
from .keys import TaskHasher
from .local import run_locally
from .output import BatchOutput, check_batch_directory, check_index_files
from .plan import SURVEY_KINDS, ModelEntry, Plan, prefix_errors, read_plan
from .shards import schedule_shards
from .summary import BatchResult
from .tasks import Task, expand_plan
from .work import Job, JobOutcome, TaskOutcome, Worker

_INDEX_INTERVAL_SECONDS = 10  # the cost of writing the index grows with the task count
_INPUTS_CHANGED_MESSAGE = "Its files changed while it ran, so its result was dropped. Run the plan again."


def batch(
    plan: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    cluster: Any = None,
    workers: int | None = None,
    device: str | None = None,
    private: bool = False,
    **controls: Unpack[Controls],
) -> BatchResult:
    """Run a TOML plan of models × image sets × layers × analyses, and write the results under `out`.

    A task is skipped if `out` already holds its result for the same inputs. A task that fails is listed in
    the result's `failed` and doesn't stop the others.

    Parameters
    ----------
    plan, out
        The plan's file, and the output directory.
    cluster
        None runs the tasks sequentially in this process. ``"local"`` starts worker processes on this machine.
        The address of a Dask scheduler, or a ``distributed.Client``, uses that scheduler's workers.
        Workers share the images of a large `evaluate` or `audit` task.
    workers
        The worker count for ``"local"``. By default one per GPU, or else one per four cores and at least two.
    device, seed
        Override the plan's values.
    private
        Omit images and paths from everything in `out`, including the tasks of earlier runs.
    cache_dir
        The directory for the per-class checkpoints of unfinished tasks. By default inside `out` or, with a
        scheduler, in each worker's cache directory.
    """
    validate_controls("batch", controls)
    cluster = _validate_cluster(cluster, workers)
    parsed_plan = read_plan(plan)
    if not isinstance(seed := controls.get("seed", parsed_plan.seed), int | np.integer):
        raise InputError(f"`seed` must be a whole number, not {seed!r}.")
    parsed_plan = replace(parsed_plan, seed=int(seed), device=(device or parsed_plan.device).strip().lower())
    output_directory = Path(out).expanduser().absolute()
    check_batch_directory(output_directory, parsed_plan)
    with DirectoryWriter(output_directory) as writer:
        check_index_files(output_directory, parsed_plan)
        return _BatchRunner(parsed_plan, writer, cluster, private, controls).run(workers)


def _validate_cluster(cluster: Any, worker_count: int | None) -> Any:
    """Return `cluster` normalized, or raise InputError if it or `worker_count` is invalid."""
    if isinstance(cluster, str):
        cluster = "local" if cluster.strip().lower() == "local" else cluster.strip()
    if worker_count is not None and (cluster != "local" or not isinstance(worker_count, int) or worker_count < 1):
        raise InputError('`workers` must be a whole number of at least 1, and requires `cluster="local"`.')
    if cluster not in (None, "local"):
        if importlib.util.find_spec("distributed") is None:
            raise InputError("A scheduler needs Dask: install conceptrt's 'cluster' extra, or use `cluster=\"local\"`.")
        from distributed import Client

        if not (cluster and isinstance(cluster, str | Client)):
            raise InputError(f"`cluster` must be 'local', a scheduler's address or a Client, not {cluster!r}.")
    return cluster


class _BatchRunner:
    """Executor of one plan. The constructor validates the plan against its models; `run` runs the tasks."""

    def __init__(self, plan: Plan, writer: DirectoryWriter, cluster: Any, private: bool, controls: Controls) -> None:
        self._private, self._shard_size = private, plan.shard_size
        self._output_directory, self._cluster, self._controls = writer.directory, cluster, controls
        self._is_remote = cluster not in (None, "local")
        self._cache_dir: Path | Literal[True] | None = True  # True selects the default directories
        if "cache_dir" in controls:
            self._cache_dir = None if controls["cache_dir"] is None else Path(controls["cache_dir"]).absolute()
        self._device: Device | None = None
        # Remote workers may have GPUs even if this machine has none.
        if not (self._is_remote and re.fullmatch(r"auto|cuda(:\d+)?", plan.device)):
            with prefix_errors(plan.file, "device"):
                self._device = resolve_device(plan.device)
        self._tasks, classes_by_model = expand_plan(plan, lambda entry: self._load_model(entry, plan.models))
        self._hasher = TaskHasher(classes_by_model, self._hash_encoders(plan), self._check_cancellation)
        self._output = BatchOutput(writer, plan, self._tasks, private)

    def run(self, worker_count: int | None) -> BatchResult:
        """Run the tasks that have no reusable result, and return the status of all tasks."""
        output, keys = self._output, self._compute_pending_keys()
        pending_tasks = [task for task in self._tasks if task.names in keys]
        jobs = deque(map(self._create_job, pending_tasks))
        output.write_index()
        last_index_time = time.monotonic()
        try:
            with contextlib.closing(self._run_jobs(jobs, worker_count)) as outcomes:
                for job, outcome in schedule_shards(outcomes, jobs):
                    self._record_outcome(job, keys[job.task.names], outcome)
                    if time.monotonic() - last_index_time > _INDEX_INTERVAL_SECONDS:
                        output.write_index()
                        last_index_time = time.monotonic()
                    self._report_task_count(job.task.title)
        finally:
            output.write_index()
            with contextlib.suppress(OSError):
                (self._output_directory / CHECKPOINT_DIRECTORY).rmdir()
        return output.summary

    def _load_model(self, entry: ModelEntry, entries: list[ModelEntry]) -> Model:
        self._report_progress(Progress("checking models", entry.name, entries.index(entry), len(entries)))
        parse_precision(entry.precision, self._device or (Device(0) if entry.precision == "fp16" else CPU))
        return Model(entry.source, device="cpu", cache_dir=self._cache_dir, **entry.options)

    def _hash_encoders(self, plan: Plan) -> dict[str | Path, str]:
        """Return the hash of each encoder of `plan`. This exports it once, instead of in every worker."""
        digests = {}
        for analysis in plan.analyses:
            if (source := analysis.options.get("encoder")) is not None and source not in digests:
                self._report_progress(Progress("checking models", str(source), 0, 1))
                with prefix_errors(plan.file, f"analyses.{analysis.name}"):
                    digests[source] = open_encoder(source, self._cache_dir and get_default_cache_dir()).sha256
        return digests

    def _create_job(self, task: Task) -> Job:
        shard_size = self._shard_size if self._count_shards(task) > 1 else None
        return Job(task, self._get_checkpoint_directory(task), self._cache_dir, shard_size)

    def _count_shards(self, task: Task) -> int:
        """Return about how many workers `task` can occupy."""
        if self._cluster is None or task.analysis.kind not in SURVEY_KINDS:
            return 1
        return max(self._hasher.image_counts[task.image_source] // self._shard_size, 1)

    def _compute_pending_keys(self) -> dict[tuple[str, ...], str]:
        """Return the cache key of each task that has to run, indexed by the task's names."""
        keys = {}
        for task_index, task in enumerate(self._tasks):
            self._report_progress(Progress("checking photos", task.title, task_index, len(self._tasks)))
            try:
                key = self._hasher.compute_key(task)
            except InputError as error:  # an image set may match one model's classes and not another's
                self._output.record_failure(task, str(error))
                continue
            if not self._output.reuse_result(task, key):
                keys[task.names] = key
        return keys

    def _get_checkpoint_directory(self, task: Task) -> Path | None:
        # Named by output path, not by cache key, so that one changed image doesn't invalidate other classes.
        name = hashlib.sha256(os.fsencode(self._output_directory / task.directory)).hexdigest()[:16]
        if self._cache_dir is not True:
            return None if self._cache_dir is None else self._cache_dir / CHECKPOINT_DIRECTORY / name
        if self._private:
            return None
        relative_directory = Path(CHECKPOINT_DIRECTORY, name)
        return relative_directory if self._is_remote else self._output_directory / relative_directory

    def _run_jobs(self, jobs: deque[Job], worker_count: int | None) -> Generator[tuple[Job, JobOutcome]]:
        self._report_task_count()
        if self._cluster is None:
            worker = Worker()
            for job in jobs:
                yield job, worker.run_job(job, lambda step, task=job.task: self._forward_progress(task, step))
        elif jobs and self._cluster == "local":
            max_job_count = sum(self._count_shards(job.task) for job in jobs)
            yield from run_locally(jobs, worker_count, self._check_cancellation, max_job_count)
        elif jobs:
            from .cluster import run_on_cluster

            yield from run_on_cluster(jobs, self._cluster, self._check_cancellation)

    def _record_outcome(self, job: Job, key: str, outcome: TaskOutcome) -> None:
        if isinstance(outcome, str):
            self._output.record_failure(job.task, outcome)
        elif not self._is_key_current(job.task, key):
            self._output.record_failure(job.task, _INPUTS_CHANGED_MESSAGE)
        else:
            self._output.store_result(job.task, key, outcome)
            if job.checkpoint_directory is not None and job.checkpoint_directory.is_absolute():
                shutil.rmtree(job.checkpoint_directory, ignore_errors=True)

    def _is_key_current(self, task: Task, key: str) -> bool:
        try:
            return self._hasher.compute_key(task) == key
        except InputError:
            return False

    def _forward_progress(self, task: Task, step: Progress) -> None:
        prefix = f"task {self._output.finished_count + 1} of {len(self._tasks)}, {task.title}"
        self._report_progress(replace(step, subject=f"{prefix}, {step.subject}" if step.subject else prefix))

    def _report_task_count(self, last_title: str = "") -> None:
        self._report_progress(Progress("tasks", last_title, self._output.finished_count, len(self._tasks)))

    def _report_progress(self, step: Progress) -> None:
        self._check_cancellation()
        if (callback := self._controls.get("progress")) is not None:
            callback(step)

    def _check_cancellation(self) -> None:
        if (cancel_event := self._controls.get("cancel")) is not None and cancel_event.is_set():
            raise CancelledError("The batch was cancelled. Its finished tasks are kept.")
