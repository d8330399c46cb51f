"""A worker process on this machine.

A worker imports this module before it selects its GPU and cores, so it must not import ONNX Runtime.
"""

import ctypes
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

from ..runtime.threads import set_threads

_CONTEXT = multiprocessing.get_context("spawn")  # neither CUDA nor thread pools survive a fork


class WorkerAllocation(NamedTuple):
    """A worker's CPU core indices, its thread count, and its GPU's ID in CUDA_VISIBLE_DEVICES."""

    cores: list[int]
    thread_count: int
    gpu_id: str | None


class WorkerProcess:
    """A pool of one process, which `submit` starts, and replaces if it has died.

    A process that dies fails all futures of its pool, so workers don't share a pool.
    """

    def __init__(self, allocation: WorkerAllocation) -> None:
        self._allocation = allocation
        self._stop_reader, self._stop_writer = _CONTEXT.Pipe(duplex=False)
        self._has_started = _CONTEXT.RawValue(ctypes.c_bool)
        self._executor: ProcessPoolExecutor | None = None

    @property
    def has_started(self) -> bool:
        """Whether any of this worker's processes completed its initialization."""
        return self._has_started.value

    def submit[Value](self, function: Callable[..., Value], *arguments: object) -> Future[Value]:
        """Run `function(*arguments)` in the process. The future raises `BrokenExecutor` if the process dies."""
        if self._executor is not None:
            with suppress(BrokenExecutor):
                return self._executor.submit(function, *arguments)
            self._executor.shutdown()
        initargs = self._allocation, self._stop_reader, self._has_started
        self._executor = ProcessPoolExecutor(1, _CONTEXT, _initialize_process, initargs)
        future = self._executor.submit(function, *arguments)
        # While this process holds the write end too, the pool blocks forever on a partially sent result.
        self._executor._result_queue._writer.close()  # pyright: ignore[reportAttributeAccessIssue]
        return future

    def close(self) -> None:
        """Stop the process, even during a call, and wait for it to exit."""
        with self._stop_reader, self._stop_writer:
            self._stop_writer.send(None)
            if self._executor is not None:
                self._executor.shutdown()


def _initialize_process(allocation: WorkerAllocation, stop_reader: Any, has_started: Any) -> None:
    # Ctrl-C signals the whole process group. The batch stops its workers itself, without tracebacks.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_on_stop, args=(stop_reader,), daemon=True).start()
    set_threads(allocation.thread_count)
    if allocation.gpu_id is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = allocation.gpu_id
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, allocation.cores)
    has_started.value = True


def _exit_on_stop(stop_reader: Any) -> None:
    """Exit when the parent process writes to `stop_reader`'s pipe, or closes it by dying."""
    with suppress(OSError):  # Windows reports a closed pipe as an error
        stop_reader.poll(None)
    os._exit(0)
