"""The result that `batch` returns and writes to batch.json."""

from typing import Literal

from ..results.comparison import Verdict
from ..results.record import Record


class TaskRecord(Record):
    """The status of one task. `model`, `photos` and `analysis` are the names of entries of the plan."""

    model: str
    photos: str
    layer: str
    analysis: str
    kind: str
    status: Literal["done", "failed", "unfinished"] = "unfinished"
    message: str | None = None
    """The error message of a failed task."""
    folder: str | None = None
    """The result's directory, relative to the output directory. `load` reads it."""
    key: str | None = None
    """The cache key: a hash of all inputs that the result depends on."""
    reused: bool = False
    """Whether the result was reused from an earlier run of the plan."""
    device: str | None = None
    seconds: float | None = None
    verdict: Verdict | None = None
    """The worst verdict of the task's gates."""
    findings: list[str] = []  # noqa: RUF012


class BatchResult(Record):
    """The status of every task of a plan, in the plan's order."""

    format: Literal[1] = 1
    command: Literal["batch"] = "batch"
    plan: str
    """The plan's file name."""
    seed: int
    tasks: list[TaskRecord]

    @property
    def failed(self) -> list[TaskRecord]:
        """The tasks whose status is "failed"."""
        return [task for task in self.tasks if task.status == "failed"]
