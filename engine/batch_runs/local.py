"""Scheduling of jobs on worker processes of this machine."""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait

from ..errors import InputError
from ..runtime.device import count_cuda_devices, resolve_device
from ..runtime.threads import get_thread_count
from .work import POLL_INTERVAL_SECONDS, Job, JobOutcome, Worker, describe_worker_error
from .worker_process import WorkerAllocation, WorkerProcess

_CORES_PER_WORKER, _MAX_CPU_WORKERS = 4, 8
_MAX_ATTEMPTS = 4  # as on a Dask scheduler with default settings
_STARTUP_FAILURE_MESSAGE = (
    "The worker processes exit while starting. A script that starts them must call batch() under "
    'an `if __name__ == "__main__":` guard.'
)
_job_runner = Worker()  # used only in worker processes


def allocate_workers(task_count: int, gpu_count: int, worker_count: int | None = None) -> list[WorkerAllocation]:
    """Partition the cores and threads among at most `task_count` workers, and assign the GPUs round-robin.

    `worker_count` defaults to one per GPU or, without GPUs, to a count derived from the thread count.
    """
    cores = sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))
    default_count = min(max(get_thread_count() // _CORES_PER_WORKER, 2), get_thread_count(), _MAX_CPU_WORKERS)
    allocation_count = min(worker_count or gpu_count or default_count, task_count)
    thread_count = max(get_thread_count() // allocation_count, 1)
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpu_ids = visible_devices.split(",") if visible_devices else [str(gpu) for gpu in range(gpu_count)]
    allocations = []
    for index in range(allocation_count):
        start, stop = (len(cores) * boundary // allocation_count for boundary in (index, index + 1))
        gpu_id = gpu_ids[index % gpu_count] if gpu_count else None
        allocations.append(WorkerAllocation(cores[start : max(stop, start + 1)], thread_count, gpu_id))
    return allocations


def run_locally(
    pending: deque[Job], worker_count: int | None, on_poll: Callable[[], None], max_job_count: int
) -> Generator[tuple[Job, JobOutcome]]:
    """Yield each job with its outcome, in order of completion. A job whose process dies is retried.

    The consumer may add to `pending`, and expects at most `max_job_count` jobs to be ready at once.
    `on_poll` is called at least once per polling interval. Closing the generator stops the workers.
    """
    device_name = pending[0].task.device
    gpu_count = count_cuda_devices() if resolve_device(device_name).is_cuda else 0
    if ":" in device_name:  # all workers use the GPU that the plan names
        gpu_count, worker_count = 0, worker_count or 1
    retries: deque[tuple[Job, int]] = deque()
    running: dict[Future[JobOutcome], tuple[WorkerProcess, Job, int]] = {}
    with contextlib.ExitStack() as stack:
        allocations = allocate_workers(max_job_count, gpu_count, worker_count)
        workers = [stack.enter_context(contextlib.closing(WorkerProcess(allocation))) for allocation in allocations]
        idle_workers = deque(workers)
        while retries or pending or running:
            on_poll()
            while (retries or pending) and idle_workers:
                job, attempt = retries.popleft() if retries else (pending.popleft(), 1)
                worker = idle_workers.popleft()
                running[worker.submit(_run_job, job)] = worker, job, attempt
            for future in wait(running, POLL_INTERVAL_SECONDS, FIRST_COMPLETED).done:
                worker, job, attempt = running.pop(future)
                idle_workers.append(worker)
                error = future.exception()
                has_died = isinstance(error, BrokenExecutor)
                if has_died and attempt < _MAX_ATTEMPTS:
                    retries.append((job, attempt + 1))
                elif has_died and not any(worker.has_started for worker in workers):
                    raise InputError(_STARTUP_FAILURE_MESSAGE)
                else:
                    yield job, future.result() if error is None else describe_worker_error(error, has_died)


def _run_job(job: Job) -> JobOutcome:
    return _job_runner.run_job(job, lambda _: None)
