import os
from collections import Counter, deque
from concurrent.futures import BrokenExecutor, Future
from types import SimpleNamespace

import pytest

from conceptrt.engine.batch_runs import local
from conceptrt.engine.batch_runs.local import allocate_workers, run_locally


@pytest.fixture(autouse=True)
def _mock_eight_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(local, "get_thread_count", lambda: 8)


def test_workers_are_assigned_one_gpu_each(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5,6")
    assert allocate_workers(10, gpu_count=3) == [([0, 1], 2, "3"), ([2, 3, 4], 2, "5"), ([5, 6, 7], 2, "6")]


def test_workers_partition_cores_and_threads():
    assert allocate_workers(10, gpu_count=0) == [([0, 1, 2, 3], 4, None), ([4, 5, 6, 7], 4, None)]


def test_worker_count_is_at_most_task_count():
    assert allocate_workers(1, gpu_count=0) == [(list(range(8)), 8, None)]


def test_oversubscribed_workers_have_one_core_and_thread():
    allocations = allocate_workers(20, gpu_count=0, worker_count=12)
    assert [(len(cores), thread_count) for cores, thread_count, _ in allocations] == [(1, 1)] * 12


def run_mock_jobs(monkeypatch, errors_by_job):
    """Return the outcomes and attempt counts of jobs whose first attempts raise `errors_by_job[name]`."""
    attempt_counts = Counter()

    def submit_job(_, job):
        future, errors = Future(), errors_by_job[job.name][attempt_counts[job.name] :]
        attempt_counts[job.name] += 1
        future.set_exception(errors[0]) if errors else future.set_result("result")
        return future

    worker = SimpleNamespace(submit=submit_job, close=lambda: None, has_started=True)
    monkeypatch.setattr(local, "WorkerProcess", lambda _: worker)
    jobs = [SimpleNamespace(name=name, task=SimpleNamespace(device="cpu")) for name in errors_by_job]
    return {job.name: outcome for job, outcome in run_locally(deque(jobs), 2, lambda: None, len(jobs))}, attempt_counts


def test_job_fails_after_four_worker_deaths(monkeypatch):
    errors_by_job = {"fatal": [BrokenExecutor()] * 9, "healthy": [], "flaky": [BrokenExecutor()] * 3}
    outcomes, attempt_counts = run_mock_jobs(monkeypatch, errors_by_job)
    assert attempt_counts == {"fatal": 4, "healthy": 1, "flaky": 4}
    assert "Every worker that tried this task died" in outcomes.pop("fatal")
    assert outcomes == {"healthy": "result", "flaky": "result"}


def test_other_worker_error_is_not_retried(monkeypatch):
    outcomes, attempt_counts = run_mock_jobs(monkeypatch, {"job": [TypeError("not picklable")]})
    assert (outcomes["job"], attempt_counts["job"]) == (
        "The worker couldn't run the task (TypeError: not picklable).",
        1,
    )
