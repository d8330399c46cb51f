"""Host-side parallelism: one thread pool for decoding and kernels, and a queue for each GPU."""

import contextlib
import contextvars
import functools
import itertools
import os
import queue
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from threadpoolctl import threadpool_limits

from ...export.errors import InputError

_THREAD_NAME_PREFIX = "conceptrt-worker"
_GPU_WORKER_COUNT = 6  # while one worker's batch runs, the others collate, upload or download theirs
_THREADS_ENV_VAR = "CONCEPTRT_THREADS"
_configured_thread_count: int | None = None

# Lower values run first. Prioritizing earlier classes staggers them, so that their host stages don't overlap.
task_priority = contextvars.ContextVar("task_priority", default=0)


@contextlib.contextmanager
def use_lowest_priority() -> Iterator[None]:
    """Give the tasks that this thread submits the lowest priority, so that they use only idle cores."""
    token = task_priority.set(sys.maxsize)
    try:
        yield
    finally:
        task_priority.reset(token)


def set_threads(count: int | None) -> None:
    """Set the number of threads that all later analyses of this process share.

    By default, or if `count` is None, it is ``CONCEPTRT_THREADS`` or else the number of cores available to
    the process under any container CPU quota. Results don't depend on it.
    """
    global _configured_thread_count
    if count is not None and not (isinstance(count, int) and count >= 1):
        raise InputError(f"The number of threads must be a positive integer, not {count!r}.")
    _configured_thread_count = count
    _reset_pools()


@functools.cache
def get_thread_count() -> int:
    """Return the size of the shared thread pool, as `set_threads` describes."""
    if _configured_thread_count is not None:
        return _configured_thread_count
    if text := os.environ.get(_THREADS_ENV_VAR, "").strip():
        if not text.isdecimal() or int(text) < 1:
            raise InputError(f"{_THREADS_ENV_VAR} must be a positive integer, not {text!r}.")
        return int(text)
    import joblib

    return joblib.cpu_count()


class _PriorityPool:
    """A thread pool that orders tasks by (`is_low_priority`, `task_priority`, submission order)."""

    def __init__(self, worker_count: int) -> None:
        self._executor = ThreadPoolExecutor(worker_count, thread_name_prefix=_THREAD_NAME_PREFIX)
        self._queue: queue.PriorityQueue[tuple[bool, int, int, Future[Any], Callable[[], Any]]] = queue.PriorityQueue()
        self._sequence = itertools.count()

    def submit[Value](self, task: Callable[[], Value], is_low_priority: bool = False) -> Future[Value]:
        future: Future[Value] = Future()
        self._queue.put((is_low_priority, task_priority.get(), next(self._sequence), future, task))
        self._executor.submit(self._run_next_task)
        return future

    def _run_next_task(self) -> None:
        *_, future, task = self._queue.get()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(task())
            except BaseException as error:
                future.set_exception(error)


@functools.cache
def _get_pool(gpu_index: int | None) -> _PriorityPool:
    return _PriorityPool(get_thread_count() if gpu_index is None else _GPU_WORKER_COUNT)


def _reset_pools() -> None:
    """Discard the cached pools. Their threads finish the queued tasks and exit."""
    get_thread_count.cache_clear()
    _get_pool.cache_clear()


if hasattr(os, "register_at_fork"):  # a forked server worker inherits the pool, but not its threads
    os.register_at_fork(after_in_child=_reset_pools)


def map_parallel[Item, Value](
    function: Callable[[Item], Value],
    items: Iterable[Item],
    prefetch_count: int | None = None,
    gpu_index: int | None = None,
    *,
    is_low_priority: bool = False,
) -> Iterator[Value]:
    """Yield `function(item)` in order, using all cores. `prefetch_count` bounds the pending results.

    This limits memory use. With `gpu_index`, GPU-bound tasks go to that device's own queue and leave the
    cores to other tasks. Set `is_low_priority` for long computations that no graph run depends on, so
    that other classes keep the device busy.
    """
    if threading.current_thread().name.startswith(_THREAD_NAME_PREFIX):
        # Workers that wait for workers could exhaust the pool and deadlock.
        yield from map(function, items)
        return
    prefetch_count = prefetch_count or 2 * get_thread_count()
    pending: deque[Future[Value]] = deque()
    try:
        for item in items:
            pending.append(_get_pool(gpu_index).submit(functools.partial(function, item), is_low_priority))
            if len(pending) >= prefetch_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


def map_on_device[Item, Value](
    function: Callable[[Item], Value], items: Iterable[Item], gpu_index: int | None
) -> Iterator[Value]:
    """Map runs of a small graph over `items`: on all cores, or inline for a GPU to bypass its batch queue."""
    return map_parallel(function, items, min(get_thread_count() + 1, 8)) if gpu_index is None else map(function, items)


def submit_task[Value](function: Callable[..., Value], *arguments: object) -> Future[Value]:
    """Run `function(*arguments)` in the shared pool, so that the caller can keep the device busy."""
    return _get_pool(None).submit(functools.partial(function, *arguments))


def make_lazy[Value](factory: Callable[[], Value]) -> Callable[[], Value]:
    """Return a getter whose first caller runs `factory` while others block. `factory` is then released."""
    lock, factories, cache = threading.Lock(), [factory], []

    def get_value() -> Value:
        with lock:
            if factories:
                cache.append(factories[0]())
                factories.clear()
        return cache[0]

    return get_value


class _SingleThreadedLibraries:
    """Limits BLAS and OpenCV to one thread while any analysis runs, since their idle threads busy-wait."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entry_count = 0
        self._exit_stack = contextlib.ExitStack()

    def __enter__(self) -> None:
        import cv2
        import scipy.linalg  # noqa: F401  (SciPy has a BLAS of its own, which must be loaded to be limited)

        with self._lock:
            if self._entry_count == 0:
                self._exit_stack.enter_context(threadpool_limits(1, "blas"))
                self._exit_stack.callback(cv2.setNumThreads, cv2.getNumThreads())
                cv2.setNumThreads(1)
            self._entry_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if self._entry_count == 0:
                self._exit_stack.close()


single_threaded_libraries = _SingleThreadedLibraries()
