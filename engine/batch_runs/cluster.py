"""Submission of jobs to the workers of a user's Dask scheduler."""

import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable, Generator
from typing import Any, cast

from distributed import Client, Future, KilledWorker, get_worker

from ..context.progress import Progress
from ..errors import CancelledError, ConceptrtError, InputError
from .work import POLL_INTERVAL_SECONDS, Job, JobOutcome, Worker, describe_worker_error

logger = logging.getLogger(__name__)

_SCHEDULER_LOST_MESSAGE = (
    "The Dask scheduler went away or dropped the batch. Finished tasks are kept: run the plan again."
)


def run_on_cluster(
    pending: deque[Job], cluster: str | Client, on_poll: Callable[[], None]
) -> Generator[tuple[Job, JobOutcome]]:
    """Yield each job with its outcome, in order of completion. The consumer may add to `pending`.

    `on_poll` is called once per polling interval. Closing the generator cancels the running jobs.
    """
    running: dict[Future, Job] = {}
    # A client that the caller passed in stays open.
    with contextlib.nullcontext(cluster) if isinstance(cluster, Client) else _connect_client(cluster) as client:
        try:
            if not _count_workers(client):
                logger.warning("The cluster has no workers yet. Waiting for one to join.")
            while pending or running:
                on_poll()
                # One job per worker: a job saturates the cores, and a crash then affects no other job.
                while pending and len(running) < max(_count_workers(client), 1):
                    job = pending.popleft()
                    running[client.submit(_run_conceptrt_task, job, pure=False)] = job
                time.sleep(POLL_INTERVAL_SECONDS)
                for future in [submitted for submitted in running if submitted.done()]:
                    yield running.pop(future), _get_outcome(future)
                    future.release()
        except Exception as error:
            if isinstance(error, ConceptrtError) or (client.status == "running" and not isinstance(error, OSError)):
                raise
            raise InputError(_SCHEDULER_LOST_MESSAGE) from error
        finally:
            for future in running:
                future.release()


def _connect_client(address: str) -> Client:
    try:
        return Client(address, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"Can't reach a Dask scheduler at {address!r}: {error}. Give the address that "
            '`dask scheduler` printed, such as tcp://HOST:8786, or use `cluster="local"`.'
        ) from error


def _count_workers(client: Client) -> int:
    return len(cast(dict[str, int], client.nthreads()))


def _get_outcome(future: Future) -> JobOutcome:
    if future.cancelled():
        raise InputError(_SCHEDULER_LOST_MESSAGE)
    if future.status != "error":
        return cast(JobOutcome, future.result())
    error = cast(BaseException, future.exception())
    return describe_worker_error(error, isinstance(error, KilledWorker))


def _run_conceptrt_task(job: Job) -> JobOutcome:
    """Run `job` on a Dask worker. Dask's logs and dashboard label tasks with this function's name."""
    dask_worker: Any = get_worker()
    task_state = dask_worker.state.tasks[dask_worker.get_current_task()]

    def check_cancellation(_: Progress) -> None:
        # Dask doesn't interrupt a running task whose future was released; it only marks it as cancelled.
        if task_state.state == "cancelled":
            raise CancelledError("The batch was stopped.")

    return vars(dask_worker).setdefault("_conceptrt_worker", Worker()).run_job(job, check_cancellation)
