"""Scheduling of a sharded task: its first job, one job for each shard, and the job that finishes it."""

from collections import deque
from collections.abc import Generator, Iterable
from dataclasses import replace

from ..features.sharding import CompletedShards, Shard, ShardOutput
from .work import Job, JobOutcome, TaskOutcome


def schedule_shards(
    outcomes: Iterable[tuple[Job, JobOutcome]], pending: deque[Job]
) -> Generator[tuple[Job, TaskOutcome]]:
    """Yield the last of each task's `outcomes`, and add the jobs that follow from the others to `pending`.

    Those jobs precede other tasks, so that few tasks' outputs are in memory. A shard that fails ends its task.
    """
    outputs_by_task: dict[tuple[str, ...], dict[Shard, ShardOutput | None]] = {}
    for job, outcome in outcomes:
        names = job.task.names
        if isinstance(job.sharding, Shard) and names not in outputs_by_task:
            continue  # another shard has failed
        if isinstance(outcome, list):
            outputs_by_task[names] = dict.fromkeys(outcome)
            pending.extendleft(replace(job, sharding=shard) for shard in reversed(outcome))
        elif isinstance(outcome, ShardOutput):
            assert isinstance(job.sharding, Shard)
            outputs = outputs_by_task[names]
            outputs[job.sharding] = outcome
            if len(finished := list(filter(None, outputs.values()))) == len(outputs):
                pending.appendleft(replace(job, sharding=CompletedShards(list(outputs_by_task.pop(names)), finished)))
        else:
            if outputs_by_task.pop(names, None):
                other_jobs = [other for other in pending if other.task.names != names]
                pending.clear()
                pending.extend(other_jobs)
            yield job, outcome
