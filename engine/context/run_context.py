"""The context that all stages of a run share: the model, the seed, progress and timing."""

import contextlib
import copy
import hashlib
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from pathlib import Path
from typing import Any, Self, TypedDict

import numpy as np

from ...export.errors import InputError
from ...export.files import get_default_cache_dir
from ..results.storage import CHECKPOINT_DIRECTORY
from ..runtime.model import Model
from ..runtime.threads import single_threaded_libraries
from .progress import Progress, ProgressReporter
from .timing import StageTimer


class Controls(TypedDict, total=False):
    """The keywords that every analysis accepts.

    `progress` is called in the caller's thread. Setting `cancel` raises `CancelledError` in that thread.
    `cache_dir` stores checkpoints, from which a rerun resumes. If it is omitted, no checkpoints are written,
    and exports and anonymous scratch files go to the user's cache directory. With None, nothing is written.
    """

    seed: int
    progress: Callable[[Progress], None] | None
    cancel: threading.Event | None
    cache_dir: str | os.PathLike[str] | None


def validate_controls(command: str, controls: Controls) -> None:
    """Raise `InputError` if `controls` has a key that `Controls` doesn't declare."""
    if unknown_keys := set(controls) - set(Controls.__annotations__):
        raise InputError(f"{command}() has no option {min(unknown_keys)!r}.")


def get_scratch_dir(controls: Controls) -> Path | None:
    """Return the directory for exports and anonymous scratch files, or None if nothing may be written."""
    cache_dir = controls.get("cache_dir", get_default_cache_dir())
    return None if cache_dir is None else Path(cache_dir)


class RunContext:
    """The model, seed, progress and timing of one run. As a context manager, it limits BLAS to one thread."""

    def __init__(self, model: Model | Any, controls: Controls) -> None:
        self.seed = controls.get("seed", 0)
        if not isinstance(self.seed, int | np.integer):
            raise InputError(f"`seed` must be a whole number, not {self.seed!r}.")
        self.reporter = ProgressReporter(controls.get("progress"), controls.get("cancel"))
        cache_dir = controls.get("cache_dir")
        self.cache_dir = None if cache_dir is None else Path(cache_dir)
        self.scratch_dir = get_scratch_dir(controls)
        # An output directory's checkpoints are deleted when the run ends, so encoders are cached elsewhere.
        is_temporary = self.cache_dir is not None and CHECKPOINT_DIRECTORY in self.cache_dir.parts
        self.shared_dir = get_default_cache_dir() if is_temporary else self.scratch_dir
        self._start_time, self._timer = time.perf_counter(), StageTimer()
        with self.track_stage("loading"):
            self.model = model if isinstance(model, Model) else Model(model, cache_dir=self.scratch_dir)

    def __enter__(self) -> Self:
        single_threaded_libraries.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        single_threaded_libraries.__exit__()

    def copy_with_model(self, model: Model) -> Self:
        """Return a shallow copy that uses `model` and shares all other state."""
        context = copy.copy(self)
        context.model = model
        return context

    def create_rng(self, *purpose: object) -> np.random.Generator:
        """Return a generator that depends only on the seed and `purpose`, not on earlier draws."""
        return np.random.default_rng(int.from_bytes(self.hash_with_seed(*purpose)))

    @contextlib.contextmanager
    def track_stage(self, name: str, subject: str = "", total: int | None = None) -> Iterator[Callable[..., None]]:
        """Time stage `name`, excluding nested stages. Yield a callback that reports `step_count` steps."""
        done_count = -1

        def advance_progress(step_count: int = 1) -> None:
            nonlocal done_count
            done_count += step_count
            self.reporter.report(name, subject, done_count, total)

        advance_progress()
        with self._timer.time_stage(name):
            yield advance_progress

    def track_items[Item](
        self, name: str, items: Iterable[Item], subject: str = "", total: int | None = None
    ) -> Iterator[Item]:
        """Yield `items` within stage `name`, reporting one step per item."""
        with self.track_stage(name, subject, len(items) if isinstance(items, Sized) else total) as advance:
            for item in items:
                yield item
                advance()

    def get_timings(self) -> dict[str, float]:
        """Return the seconds spent in each stage so far, and the `total`."""
        return {**self._timer.seconds, "total": time.perf_counter() - self._start_time}

    def hash_with_seed(self, *parts: object) -> bytes:
        return hashlib.sha256("\0".join(map(str, (self.seed, *parts))).encode()).digest()
