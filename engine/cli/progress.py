"""Progress display: a bar on a terminal, plain lines otherwise."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..context.progress import Progress


_MIN_INTERVAL_SECONDS, _MAX_INTERVAL_SECONDS = 1.0, 15.0  # the interval doubles after each line


class ProgressPrinter:
    """A progress callback that periodically prints a line with the slowest running stage's remaining time."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._interval = clock, _MIN_INTERVAL_SECONDS
        self._start_time = self._last_print_time = clock()
        self._stage_starts: dict[str, float] = {}
        self._estimated_ends: dict[str, float] = {}

    def __call__(self, event: Progress) -> None:
        now = self._clock()
        if event.done == 0 or event.stage not in self._stage_starts:
            self._stage_starts[event.stage] = now
            self._estimated_ends.pop(event.stage, None)
        elif event.total:
            self._estimated_ends[event.stage] = now + (now - self._stage_starts[event.stage]) * (
                event.total / event.done - 1
            )
        slowest_stage = max(self._estimated_ends, key=self._estimated_ends.__getitem__, default="")
        remaining = self._estimated_ends.get(slowest_stage, now) - now
        # Without an estimate, wait twice the interval in case one becomes available.
        if now - self._last_print_time < self._interval * (1 if remaining > 0 else 2):
            return
        self._last_print_time, self._interval = now, min(2 * self._interval, _MAX_INTERVAL_SECONDS)
        counter = f" {event.done}/{event.total}" if event.total else ""
        estimate = f"; about {_format_duration(remaining)} left for {slowest_stage}" if remaining > 0 else ""
        line = f"[{_format_duration(now - self._start_time)}] {_format_stage(event)}{counter}{estimate}"
        print(sanitize_text(line), file=sys.stderr, flush=True)


@contextlib.contextmanager
def show_progress(quiet: bool) -> Iterator[Callable[[Progress], None] | None]:
    """Yield a progress callback that writes to standard error, or None if `quiet`."""
    if quiet or not sys.stderr.isatty():
        yield None if quiet else ProgressPrinter()
        return
    from rich import progress
    from rich.console import Console

    text_column = progress.TextColumn("{task.description}", markup=False)
    columns = progress.SpinnerColumn(), progress.BarColumn(), progress.MofNCompleteColumn(), text_column
    with progress.Progress(
        *columns, progress.TimeElapsedColumn(), console=Console(stderr=True), transient=True
    ) as display:
        task_id = display.add_task("loading the model", total=None)

        def update_bar(event: Progress) -> None:
            # Rich stops its timer once `completed` reaches `total`.
            total, description = event.total or event.done + 1, sanitize_text(_format_stage(event))
            display.update(task_id, description=description, completed=min(event.done, total - 0.01), total=total)

        yield update_bar


def sanitize_text(text: str) -> str:
    """Replace the non-printable characters in `text` with spaces.

    Labels come from files, and must not send escape sequences to the terminal.
    """
    return "".join(character if character.isprintable() else " " for character in text)


def _format_stage(event: Progress) -> str:
    return f"{event.subject}: {event.stage}" if event.subject else event.stage


def _format_duration(seconds: float) -> str:
    return f"{max(seconds, 1):.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
