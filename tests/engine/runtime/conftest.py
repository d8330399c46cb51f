"""Mocks of the CUDA driver and of GPU sessions, so that these tests need no GPU."""

import ctypes
import math

import numpy as np
import pytest

from conceptrt.engine.runtime import device, session, verification
from conceptrt.engine.runtime.device import CPU, Device
from conceptrt.engine.runtime.ops import transfers


@pytest.fixture
def mock_driver(monkeypatch):
    """A function that sets the GPU count, the available providers and the CUDA probe."""

    def configure_driver(gpu_count, providers=("CUDAExecutionProvider", "CPUExecutionProvider"), probe=lambda _: None):
        monkeypatch.setattr(device, "count_cuda_devices", lambda: gpu_count)
        monkeypatch.setattr(device.ort, "get_available_providers", lambda: list(providers))
        monkeypatch.setattr(device, "run_cuda_probe", probe)

    return configure_driver


@pytest.fixture
def mock_gpu(monkeypatch, mock_driver):
    """One GPU, whose sessions run on the CPU."""

    class CpuBackedSession(session.GraphSession):
        def __init__(self, graph, _providers):
            super().__init__(graph, CPU.list_providers())

        def get_providers(self):
            return ["CUDAExecutionProvider"]

    mock_driver(1)
    monkeypatch.setattr(Device, "memory_location", CPU.memory_location)
    monkeypatch.setattr(session, "GraphSession", CpuBackedSession)
    yield
    verification.open_operator.cache_clear()
    transfers._open_transfer.cache_clear()


@pytest.fixture
def corrupt_outputs(monkeypatch, mock_gpu):
    """A function that corrupts the outputs of each GPU session for which `is_affected(session)` is true."""
    execute = session.Session.execute

    def install_fault(is_affected):
        def execute_with_fault(self, feeds, device_outputs):
            host_arrays, device_arrays = execute(self, feeds, device_outputs)
            if self.device.is_cuda and is_affected(self):
                host_arrays = {name: np.flip(array) + 3 for name, array in host_arrays.items()}
                for array in device_arrays.values():
                    ctypes.memset(array.address, 0x42, math.prod(array.shape) * array.dtype.itemsize)
            return host_arrays, device_arrays

        monkeypatch.setattr(session.Session, "execute", execute_with_fault)

    return install_fault
