"""Runs a benchmark job in a fresh process, and measures its wall time and peak memory."""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # conceptrt_jobs.py imports ONNX Runtime before the engine

COMMAND = str(Path(sys.executable).with_name("conceptrt"))


@dataclass(frozen=True)
class Measurement:
    """A job's wall time, peak resident memory and return value."""

    seconds: float
    gigabytes: float
    value: Any = None


def run_process(arguments: Sequence[object], may_fail: bool = False) -> Measurement:
    """Measure a whole process, including startup. The measurement's `value` is the exit status."""
    start_time = time.perf_counter()
    process = subprocess.Popen(list(map(str, arguments)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode and not may_fail:
        raise SystemExit(f"Failed: {' '.join(map(str, arguments))}")
    return Measurement(time.perf_counter() - start_time, usage.ru_maxrss * 1024 / 1e9, process.returncode)


def run_function(qualified_name: str, *arguments: Any) -> Measurement:
    """Call "module.function" in a subprocess. It returns (seconds, value); None seconds means the process's time."""
    with tempfile.TemporaryDirectory() as directory:
        pickle_path = Path(directory, "call")
        pickle_path.write_bytes(pickle.dumps(arguments))
        process = run_process([sys.executable, __file__, qualified_name, pickle_path])
        seconds, value = pickle.loads(pickle_path.read_bytes())
    return Measurement(process.seconds if seconds is None else seconds, process.gigabytes, value)


def measure_min_time(function: Callable[[], Any], repeat_count: int = 2) -> tuple[float, Any]:
    """Return the minimum seconds of `repeat_count` calls of `function`, and the last return value."""
    durations, value = [], None
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        value = function()
        durations.append(time.perf_counter() - start_time)
    return min(durations), value


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*column_names: str) -> None:
    print()
    print_row(*column_names)
    print_row(*["---"] * len(column_names))


if __name__ == "__main__":
    module_name, function_name = sys.argv[1].split(".")
    job, call_path = getattr(__import__(module_name), function_name), Path(sys.argv[2])
    call_path.write_bytes(pickle.dumps(job(*pickle.loads(call_path.read_bytes()))))
