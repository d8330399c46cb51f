"""Execution of one task, in this process or on a cluster worker."""

import logging
import shutil
import threading
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from ...export.files import get_default_cache_dir
from ..api.ace import ace
from ..api.audit import audit
from ..api.evaluate import evaluate
from ..api.hint import hint
from ..api.name import name
from ..api.tcav import tcav
from ..context.pipeline_context import PipelineContext
from ..context.progress import Progress
from ..context.run_context import Controls
from ..errors import CancelledError, ConceptrtError, InputError
from ..features.sharding import CompletedShards, Shard, ShardOutput, ShardRequest, sharding
from ..report.result import Result
from ..runtime.model import Model
from .plan import NAMING_KEYS
from .tasks import Task

logger = logging.getLogger(__name__)

TaskOutcome = Result | str
"""A task's result, or its error message."""

JobOutcome = TaskOutcome | list[Shard] | ShardOutput
"""That, or the shards that a job asks for, or the output of one of them."""

POLL_INTERVAL_SECONDS = 0.1
_ANALYSES: dict[str, Callable[..., Result]] = {
    "audit": audit,
    "evaluate": evaluate,
    "ace": ace,
    "tcav": tcav,
    "hint": hint,
}
_MAX_CACHED_MODELS = 2  # tasks are ordered by model; the second slot serves a lost worker's rescheduled task


def describe_worker_error(error: BaseException | None, has_died: bool) -> str:
    """Return the message of a task for which a worker returned no outcome."""
    if has_died:
        return "Every worker that tried this task died. The usual cause is too little memory."
    return f"The worker couldn't run the task ({type(error).__name__}: {error})."


@dataclass(frozen=True)
class Job:
    """A task with the directory of its per-class checkpoints, from which a rerun resumes.

    A relative `checkpoint_directory` is inside the worker's cache directory, and the worker deletes it.
    `model_cache_dir` is passed to `Model` as `cache_dir`. `sharding` is a shard to run, or else the value of
    `features.sharding.sharding` during the analysis.
    """

    task: Task
    checkpoint_directory: Path | None
    model_cache_dir: Path | Literal[True] | None
    sharding: Shard | CompletedShards | int | None = None
    version: str = metadata.version("conceptrt")


class Worker:
    """Runs jobs, with an LRU cache of loaded models. Thread-safe."""

    def __init__(self) -> None:
        self._model_cache: dict[tuple[str, ...], Model] = {}
        self._lock = threading.Lock()

    def run_job(self, job: Job, progress: Callable[[Progress], None]) -> JobOutcome:
        """Return the outcome of `job`. Only a `CancelledError` from `progress` propagates."""
        try:
            return self._run_analysis(job, progress)
        except ShardRequest as request:
            return request.shards
        except CancelledError:
            raise
        except ConceptrtError as error:
            return str(error)
        except Exception as error:  # no failure of one task may stop the others
            logger.info("The task %s failed", job.task.title, exc_info=True)
            return f"{type(error).__name__}: {error}"

    def _run_analysis(self, job: Job, progress: Callable[[Progress], None]) -> Result | ShardOutput:
        if (version := metadata.version("conceptrt")) != job.version:
            raise InputError(f"The worker has conceptrt {version}. Install {job.version} there too.")
        task, checkpoint_directory = job.task, job.checkpoint_directory
        cache_dir = None if checkpoint_directory is None else get_default_cache_dir() / checkpoint_directory
        model, controls = self._get_model(job), Controls(seed=task.seed, progress=progress)
        if cache_dir is not None or job.model_cache_dir is not True:  # a private task still uses the default cache
            controls["cache_dir"] = cache_dir
        if isinstance(job.sharding, Shard):
            with PipelineContext(task.analysis.kind, model, controls) as context:
                return job.sharding.run(context)
        with sharding.set(job.sharding):
            result = _run_task(task, model, controls)
        if cache_dir is not None and cache_dir != checkpoint_directory:
            shutil.rmtree(cache_dir, ignore_errors=True)
        return result

    def _get_model(self, job: Job) -> Model:
        task, entry = job.task, job.task.model
        key = task.model_fingerprint, entry.source, repr(entry.options), entry.precision, task.device
        with self._lock:
            if (model := self._model_cache.pop(key, None)) is None:
                if len(self._model_cache) == _MAX_CACHED_MODELS:
                    del self._model_cache[next(iter(self._model_cache))]
                model = Model(
                    entry.source,
                    device=task.device,
                    precision=entry.precision,
                    cache_dir=job.model_cache_dir,
                    **entry.options,
                )
                if model.fingerprint != task.model_fingerprint:
                    raise InputError(
                        f"{entry.source} isn't the model that the batch began with: it has changed, or the "
                        "worker has another file at that path."
                    )
            self._model_cache[key] = model  # reinsertion marks it as most recently used
            return model


def _run_task(task: Task, model: Model, controls: Controls) -> Result:
    kind = task.analysis.kind
    options: dict[str, Any] = task.analysis.options | {"layer" if kind == "evaluate" else "layers": task.layer}
    naming_options = {} if kind == "audit" else {key: options.pop(key) for key in NAMING_KEYS if key in options}
    result = _ANALYSES[kind](model, task.image_source, **options, **controls)
    return (
        name(result, model=model, photos=task.image_source, **naming_options, **controls) if naming_options else result
    )
