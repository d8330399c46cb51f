import contextlib
import os
import subprocess
import sys
import time
from concurrent.futures import BrokenExecutor

import psutil
import pytest

from conceptrt.engine.batch_runs.worker_process import WorkerAllocation, WorkerProcess
from conceptrt.engine.runtime.threads import get_thread_count

TIMEOUT_SECONDS = 300
CORE_INDEX = max(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
# Writes the header of a 1 MB message to the pool's result pipe, as a process killed while sending does.
SEND_PARTIAL_RESULT = """
import gc, os, struct
from multiprocessing.queues import SimpleQueue
(queue,) = [item for item in gc.get_objects() if type(item) is SimpleQueue]
os.write(queue._writer.fileno(), struct.pack("!i", 10**6))
os._exit(1)
"""
PARENT_SCRIPT = f"""
import os, time
from conceptrt.engine.batch_runs.worker_process import WorkerAllocation, WorkerProcess
worker = WorkerProcess(WorkerAllocation([{CORE_INDEX}], 1, None))
print(worker.submit(os.getpid).result(), flush=True)
worker.submit(time.sleep, 600).result()
"""


@pytest.fixture
def worker():
    with contextlib.closing(WorkerProcess(WorkerAllocation([CORE_INDEX], 3, "5"))) as worker:
        yield worker


def test_allocation_is_applied(worker):
    assert worker.submit(get_thread_count).result() == 3
    assert worker.submit(os.getenv, "CUDA_VISIBLE_DEVICES").result() == "5"
    if hasattr(os, "sched_getaffinity"):
        assert worker.submit(os.sched_getaffinity, 0).result() == {CORE_INDEX}


def test_gpu_is_selected_before_onnx_runtime_is_imported(worker):
    assert not worker.submit(eval, "'onnxruntime' in __import__('sys').modules", {}).result()


def test_dead_process_is_replaced(worker):
    first_pid = worker.submit(os.getpid).result()
    assert isinstance(worker.submit(os._exit, 1).exception(TIMEOUT_SECONDS), BrokenExecutor)
    assert worker.submit(os.getpid).result(TIMEOUT_SECONDS) != first_pid


@pytest.mark.skipif(sys.platform == "win32", reason="Windows pipes deliver whole messages")
def test_death_during_result_transfer_is_detected(worker):
    assert isinstance(worker.submit(exec, SEND_PARTIAL_RESULT, {}).exception(TIMEOUT_SECONDS), BrokenExecutor)


def test_close_interrupts_running_call():
    with contextlib.closing(WorkerProcess(WorkerAllocation([CORE_INDEX], 1, None))) as worker:
        process = psutil.Process(worker.submit(os.getpid).result())
        future = worker.submit(time.sleep, TIMEOUT_SECONDS)
    assert isinstance(future.exception(0), BrokenExecutor)
    assert not process.is_running()


def test_worker_exits_when_parent_is_killed():
    with subprocess.Popen([sys.executable, "-c", PARENT_SCRIPT], stdout=subprocess.PIPE) as parent:
        assert int(parent.stdout.readline()) != parent.pid
        parent.kill()
        # The worker inherits standard output, so end of file means that it has exited.
        assert parent.communicate(timeout=TIMEOUT_SECONDS)[0] == b""
