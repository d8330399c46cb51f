"""Device selection and CUDA diagnostics."""

import ctypes
import functools
import logging
import re
import sys
from dataclasses import dataclass, replace
from importlib import metadata
from typing import Any

import onnxruntime as ort

from ...export.errors import DeviceError, InputError
from .ops.cuda_probe import CUDA_PROVIDER, run_cuda_probe

logger = logging.getLogger(__name__)

# Before 1.26, an input's upload can race with the run that reads it.
# Version 1.26 lacks CUDA kernels that our graphs need.
_MIN_CUDA_ORT_VERSION = (1, 27)


class DeviceMemoryError(DeviceError):
    """The device is out of memory."""


@dataclass(frozen=True)
class Device:
    """The CPU, or the CUDA device `gpu_index`, and the reduced precisions that it may use.

    TF32 and float16 both round a product's operands to a 10-bit mantissa; float16 also has a narrower range.
    """

    gpu_index: int | None = None
    tf32: bool = False
    float16: bool = False

    def __str__(self) -> str:
        return "cpu" if self.gpu_index is None else f"cuda:{self.gpu_index}"

    @property
    def is_cuda(self) -> bool:
        return self.gpu_index is not None

    @property
    def full_precision(self) -> Device:
        """The same device with TF32 and float16 disabled."""
        return replace(self, tf32=False, float16=False)

    @property
    def precision(self) -> str:
        """The name of the fastest enabled precision."""
        return "fp16" if self.float16 else "tf32" if self.tf32 else "fp32"

    @property
    def memory_location(self) -> tuple[str, int]:
        """The (device type, device id) pair for ONNX Runtime's I/O binding."""
        return ("cpu", 0) if self.gpu_index is None else ("cuda", self.gpu_index)

    def list_providers(self) -> list[Any]:
        """Return ONNX Runtime's execution providers, with their options."""
        if self.gpu_index is None:
            return ["CPUExecutionProvider"]
        options = {
            "device_id": self.gpu_index,
            "prefer_nhwc": 1,
            "fuse_conv_bias": int(not self.float16),  # in float16, cuDNN takes seconds to compile it
            "cudnn_conv_algo_search": "HEURISTIC",
            "use_tf32": int(self.tf32),
        }
        return [(CUDA_PROVIDER, options), "CPUExecutionProvider"]


CPU = Device()


def resolve_device(device_name: str) -> Device:
    """Resolve `auto`, `cpu`, `cuda` or `cuda:N`. Only `auto` may fall back to the CPU."""
    match = re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", str(device_name).strip().lower())
    if match is None:
        raise InputError(f"Unknown device {device_name!r}. Use auto, cpu, cuda or cuda:N.")
    if match[0] == "cpu":
        return CPU
    device = Device(int(match[1] or 0))
    failure_reason = _diagnose_cuda(device)
    if failure_reason is None:
        return device
    if match[0] != "auto":
        raise DeviceError(f"Can't use {device}: {failure_reason}")
    # Warn only if the machine has a GPU that goes unused.
    logger.log(logging.WARNING if count_cuda_devices() else logging.INFO, "Using the CPU: %s", failure_reason)
    return CPU


@functools.cache
def count_cuda_devices() -> int:
    """Return the driver's GPU count. Querying it is much faster than letting ONNX Runtime fail."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def _diagnose_cuda(device: Device) -> str | None:
    """Return the reason that `device` is unusable, or None if it works."""
    if CUDA_PROVIDER not in ort.get_available_providers():
        if _is_installed("onnxruntime") and _is_installed("onnxruntime-gpu"):
            return (
                "onnxruntime and onnxruntime-gpu are both installed, and the CPU build hides the other. "
                "Run `pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu`."
            )
        return "this build of ONNX Runtime has no CUDA support. Replace it with onnxruntime-gpu."
    if tuple(map(int, ort.__version__.split(".")[:2])) < _MIN_CUDA_ORT_VERSION:
        return f"ONNX Runtime {ort.__version__} is too old for CUDA. Install onnxruntime-gpu 1.27 or later."
    gpu_count = count_cuda_devices()
    if gpu_count == 0:
        return "no NVIDIA driver or GPU was found."
    if (device.gpu_index or 0) >= gpu_count:
        return f"this machine has {gpu_count} GPU(s), numbered from 0."
    try:
        run_cuda_probe(device.list_providers())
    except Exception as error:  # ONNX Runtime's exceptions have no narrower base class
        return f"CUDA failed to start; the [cuda] extra installs NVIDIA's libraries. Cause: {error}"
    return None


def _is_installed(distribution: str) -> bool:
    return any(True for _ in metadata.distributions(name=distribution))
