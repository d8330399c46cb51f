"""ONNX Runtime session setup. Importing this module is slow, so import it only to run a graph."""

import contextlib
import functools
import os
from typing import Any

from .storage import SerializedModel

# ONNX Runtime's official builds send model telemetry to Microsoft and store a device id on disk.
# An audited model is often confidential. The variable is read once, when ONNX Runtime is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime as ort

_GPU_ARENA_CONFIG = {"max_power_of_two_extend_bytes": 2**29}  # unbounded doubling would waste gigabytes

if os.environ["ORT_DISABLE_TELEMETRY"] == "1":  # in case the program imported ONNX Runtime first
    ort.disable_telemetry_events()


@functools.cache
def _register_shared_arena(gpu_index: int | None) -> None:
    """Register one arena for GPU `gpu_index`, or for the CPU if it is None. Only sessions that opt in use it.

    An arena never shrinks, so per-session arenas would accumulate memory.
    """
    allocator_name, provider, arena_config = (
        ("Cpu", "CPU", {}) if gpu_index is None else ("Cuda", "CUDA", _GPU_ARENA_CONFIG)
    )
    memory_info = ort.OrtMemoryInfo(
        allocator_name, ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, gpu_index or 0, ort.OrtMemType.DEFAULT
    )
    with contextlib.suppress(Exception):  # the program has registered one already
        ort.create_and_register_allocator_v2(
            f"{provider}ExecutionProvider", memory_info, {}, ort.OrtArenaCfg(arena_config)
        )


class GraphSession(ort.InferenceSession):
    """A deterministic, single-threaded session that never falls back to other providers."""

    def __init__(self, graph: SerializedModel, providers: list[Any], *, optimize: bool = True) -> None:
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4  # failures are raised as exceptions
        options.use_deterministic_compute = True
        for provider in providers:
            _register_shared_arena(None if isinstance(provider, str) else provider[1]["device_id"])
        options.add_session_config_entry("session.use_env_allocators", "1")
        if not optimize:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        # ONNX Runtime borrows these buffers, so they must live as long as the session.
        self._weights = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in graph.weights.items()}
        if self._weights:
            options.add_external_initializers(list(self._weights), list(self._weights.values()))
        super().__init__(graph.proto, options, providers=providers, enable_fallback=False)
