"""Progress reporting and cancellation, in the caller's thread and for classes that run concurrently."""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass

from ..errors import CancelledError
from ..runtime.threads import task_priority

_POLL_INTERVAL_SECONDS = 0.1


@dataclass(frozen=True)
class Progress:
    """`done` of `total` steps of `stage` are complete. `subject` is the current class or layer, if any."""

    stage: str
    subject: str
    done: int
    total: int | None


class ProgressReporter:
    """Passes progress events to `callback`, always in the caller's thread, and checks `cancel_event`."""

    def __init__(self, callback: Callable[[Progress], None] | None, cancel_event: threading.Event | None) -> None:
        self._callback, self._cancel_event = callback, cancel_event
        self._event_queue: queue.SimpleQueue[Progress] = queue.SimpleQueue()
        self._worker_ids: set[int] = set()
        self._is_aborted = False

    def report(self, stage: str, subject: str, done: int, total: int | None) -> None:
        """Emit a `Progress` event, or raise `CancelledError` if the run was canceled or has failed."""
        if self._is_aborted or (self._cancel_event is not None and self._cancel_event.is_set()):
            raise CancelledError(f"Cancelled while {stage}.")
        if self._callback is not None:
            emit = self._event_queue.put if threading.get_ident() in self._worker_ids else self._callback
            emit(Progress(stage, subject, done, total))

    def map_concurrently[Item, Value](
        self, function: Callable[[Item], Value], items: Iterable[Item], worker_count: int
    ) -> Iterator[Value]:
        """Like `map`, in `worker_count` threads. After a failure, other tasks stop at their next `report`."""
        if worker_count == 1:
            yield from map(function, items)
            return

        def run_task(priority: int, item: Item) -> Value:
            task_priority.set(priority)
            return function(item)

        with ThreadPoolExecutor(
            worker_count, "conceptrt-class", lambda: self._worker_ids.add(threading.get_ident())
        ) as executor:
            try:
                for future in [executor.submit(run_task, *arguments) for arguments in enumerate(items)]:
                    is_done = False
                    while not is_done:
                        is_done = bool(wait([future], _POLL_INTERVAL_SECONDS).done)
                        self._flush_events()
                    yield future.result()
            except BaseException:
                self._is_aborted = True
                executor.shutdown(cancel_futures=True)
                raise

    def _flush_events(self) -> None:
        while self._callback and threading.get_ident() not in self._worker_ids and not self._event_queue.empty():
            self._callback(self._event_queue.get())
