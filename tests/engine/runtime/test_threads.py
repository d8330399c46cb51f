"""Thread counts, in this process and in workers, and task priorities."""

import contextvars
import re
import shlex
import threading
from concurrent.futures import wait
from contextlib import closing
from pathlib import Path

import joblib
import pytest
from distributed.cli.dask_worker import main as dask_worker
from distributed.worker_memory import parse_memory_limit

from conceptrt.engine import InputError, set_threads
from conceptrt.engine.batch_runs.local import allocate_workers
from conceptrt.engine.batch_runs.worker_process import WorkerProcess
from conceptrt.engine.runtime import threads
from conceptrt.engine.runtime.threads import get_thread_count, map_parallel


@pytest.fixture(autouse=True)
def _reset_thread_count():
    set_threads(None)
    yield
    set_threads(None)


def count_used_threads(party_count):
    barrier = threading.Barrier(party_count, timeout=30)
    return len(set(map_parallel(lambda _: (barrier.wait(), threading.get_ident())[1], range(8 * party_count))))


def test_thread_count_defaults_to_the_cpu_quota(monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 1)
    monkeypatch.delenv("CONCEPTRT_THREADS", raising=False)
    assert (count_used_threads(1), len(allocate_workers(task_count=9, gpu_count=0))) == (1, 1)


def test_environment_variable_overrides_the_cpu_quota(monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 1)
    monkeypatch.setenv("CONCEPTRT_THREADS", "3")
    assert count_used_threads(3) == 3


def test_set_threads_overrides_the_environment_variable(monkeypatch):
    monkeypatch.setenv("CONCEPTRT_THREADS", "3")
    assert count_used_threads(3) == 3
    set_threads(5)
    assert count_used_threads(5) == 5


@pytest.mark.parametrize("text", ["0", "many", "1.5"])
def test_invalid_thread_count_raises(monkeypatch, text):
    monkeypatch.setenv("CONCEPTRT_THREADS", text)
    for call in (get_thread_count, lambda: set_threads(text)):
        with pytest.raises(InputError, match="positive integer"):
            call()


def test_local_workers_divide_the_threads():
    set_threads(6)
    with closing(WorkerProcess(allocate_workers(task_count=2, gpu_count=0)[0])) as worker:
        assert worker.submit(get_thread_count).result() == 3


def test_documented_worker_command_sets_no_memory_limit():
    docs = (Path(__file__).parents[3] / "docs/deployment.md").read_text()
    options = dask_worker.make_context("worker", shlex.split(re.search(r"dask worker (.*?)`", docs)[1])).params
    assert options["nthreads"] == 1
    assert parse_memory_limit(options["memory_limit"], 1, 64, logger=None) is None


def test_lowest_priority_task_runs_last():
    pool, release_event, order = threads._PriorityPool(1), threading.Event(), []
    pool.submit(release_event.wait)
    with threads.use_lowest_priority():
        last = pool.submit(lambda: order.append("last"))
    first = pool.submit(lambda: order.append("first"))
    release_event.set()
    wait([last, first])
    assert order == ["first", "last"]


def test_tasks_run_in_priority_order():
    pool, release_event, order = threads._PriorityPool(1), threading.Event(), []
    pool.submit(release_event.wait, False)

    def submit(priority, is_low_priority):
        threads.task_priority.set(priority)
        return pool.submit(lambda: order.append((is_low_priority, priority)), is_low_priority)

    tasks = [(0, True), (2, False), (1, False), (3, False)]
    futures = [contextvars.copy_context().run(submit, *task) for task in tasks]
    futures.pop().cancel()
    release_event.set()
    wait(futures)
    assert order == [(False, 1), (False, 2), (True, 0)]
