"""Inference sessions: one graph on one device."""

import contextlib
import functools
import math
import re
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnxruntime as ort

from ...export import SerializedModel
from ...export.errors import DeviceError, ModelError
from ...export.onnx_runtime import GraphSession
from .device import CPU, Device, DeviceMemoryError
from .device_array import DeviceArray
from .threads import make_lazy

runtime_version: str = ort.__version__

_OUT_OF_MEMORY_PATTERN = re.compile(
    r"failed to allocate|out of memory|bad_alloc|ALLOC(ATION)?_FAILED|available memory of", re.IGNORECASE
)

Feeds = Mapping[str, np.ndarray | DeviceArray]
Outputs = dict[str, np.ndarray]

# Limits per GPU, which bound its memory use. A second concurrent run uses the idle time of the first.
_MAX_CONCURRENT_RUNS, _MAX_CONCURRENT_SMALL_RUNS = 2, 4
_DEVICE_SEMAPHORES: dict[tuple[int | None, bool], threading.Semaphore] = {}


class Session:
    """A thread-safe ONNX Runtime session.

    A call uses one core. Callers run several batches concurrently instead, which needs no barrier
    between operators and avoids contention with a second thread pool.
    """

    def __init__(self, graph: SerializedModel, device: Device, *, is_small: bool = False) -> None:
        self.device = device
        self._open_session = functools.partial(_open_graph, graph, device)
        self._get_session = make_lazy(self._open_session)
        session = self._get_session()
        run_limit = _MAX_CONCURRENT_SMALL_RUNS if is_small else _MAX_CONCURRENT_RUNS
        semaphore = _DEVICE_SEMAPHORES.setdefault((device.gpu_index, is_small), threading.Semaphore(run_limit))
        self._device_semaphore = semaphore if device.is_cuda else contextlib.nullcontext()
        self.input_names = [value.name for value in session.get_inputs()]
        self.input_shapes = {value.name: value.shape for value in session.get_inputs()}
        self.output_names = [value.name for value in session.get_outputs()]
        # The size of each output per batch item.
        self.output_bytes = {
            value.name: 4 * math.prod(dim for dim in value.shape[1:] if isinstance(dim, int))
            for value in session.get_outputs()
        }

    def run(self, feeds: Feeds) -> Outputs:
        """Return all outputs as host arrays. Entries of `feeds` that aren't graph inputs are ignored."""
        return self.execute(feeds, {})[0]

    def run_on_device(self, feeds: Feeds, destination: DeviceArray | None = None) -> DeviceArray:
        """Return the only output in device memory, or write it to `destination` on the device or host."""
        (name,) = self.output_names
        return self.execute(feeds, {name: destination})[1][name]

    def execute(
        self, feeds: Feeds, device_outputs: Mapping[str, DeviceArray | None]
    ) -> tuple[Outputs, dict[str, DeviceArray]]:
        """Run the graph and return (host outputs, device outputs).

        `device_outputs` maps each output that isn't downloaded to its destination; None allocates one.
        """
        inputs = {name: feeds[name] for name in self.input_names}
        session = self._get_session()
        try:
            binding = session.io_binding()
            # Binding uploads on this thread's CUDA stream, which orders the copy before this thread's run.
            for name, array in inputs.items():
                if isinstance(array, DeviceArray):
                    binding.bind_input(name, *_get_binding_args(array))
                else:
                    binding.bind_cpu_input(name, np.ascontiguousarray(array))
            for name in self.output_names:
                if (destination := device_outputs.get(name)) is not None:
                    binding.bind_output(name, *_get_binding_args(destination))
                else:
                    binding.bind_output(name, *(self.device if name in device_outputs else CPU).memory_location)
            with self._device_semaphore:
                session.run_with_iobinding(binding)
            # An output keeps its binding alive, and with it the uploaded inputs.
            binding.clear_binding_inputs()
            values = dict(zip(self.output_names, binding.get_outputs(), strict=True))
        except Exception as error:
            translated = _translate_error(error, self.device)
            if isinstance(translated, DeviceMemoryError) and self.device.is_cuda:
                self._get_session = make_lazy(self._open_session)  # the failed session may hold a stale cuDNN plan
            raise translated from error
        device_arrays = {
            name: destination or DeviceArray.from_ort_value(values[name], self.device)
            for name, destination in device_outputs.items()
        }
        return {name: value.numpy() for name, value in values.items() if name not in device_outputs}, device_arrays


def _open_graph(graph: SerializedModel, device: Device) -> GraphSession:
    try:
        session = GraphSession(graph, device.list_providers())
    except Exception as error:  # ONNX Runtime's exceptions have no narrower base class
        raise _translate_error(error, device) from error
    if device.is_cuda and session.get_providers() == ["CPUExecutionProvider"]:
        raise DeviceError(f"ONNX Runtime did not use {device} for this model.")
    return session


def _get_binding_args(array: DeviceArray) -> tuple[str, int, Any, tuple[int, ...], int]:
    return *array.device.memory_location, array.dtype.type, array.shape, array.address


def _translate_error(error: Exception, device: Device) -> Exception:
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY_PATTERN.search(str(error)):
        return DeviceMemoryError(f"The model doesn't fit in the memory of {device}.")
    return ModelError(f"ONNX Runtime can't run this model on {device}: {error}")
