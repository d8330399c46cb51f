"""Thread-safe timing of the stages of a run."""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Iterator


class StageTimer:
    """Accumulates in `seconds` the time of each stage, summed over threads and excluding nested stages."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._lock = threading.Lock()
        self._stage_stacks: dict[int, list[str]] = defaultdict(list)
        self._last_timestamps: dict[int, float] = {}

    @contextlib.contextmanager
    def time_stage(self, stage: str) -> Iterator[None]:
        """Attribute the calling thread's time within the block to `stage`."""
        thread_id = threading.get_ident()
        self._record_elapsed_time(thread_id)
        self._stage_stacks[thread_id].append(stage)
        try:
            yield
        finally:
            self._record_elapsed_time(thread_id)
            self._stage_stacks[thread_id].remove(stage)

    def _record_elapsed_time(self, thread_id: int) -> None:
        now = time.perf_counter()
        if stack := self._stage_stacks[thread_id]:
            with self._lock:
                self.seconds[stack[-1]] += now - self._last_timestamps[thread_id]
        self._last_timestamps[thread_id] = now
