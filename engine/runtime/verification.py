"""Verification of each GPU graph against the CPU, before any result depends on it."""

import functools
import logging
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ...export.assembly import POSITION_WEIGHTS_INPUT
from ...export.errors import ConceptrtError, DeviceError
from ...export.graphs import get_dims
from ...export.passes.dequantization import fold_dequantized_weights, is_quantized
from ...export.passes.float16 import convert_to_float16
from ...export.storage import SerializedModel, serialize_model
from ...export.verification import make_test_images
from .batching import Batcher
from .device import CPU, Device
from .device_array import DeviceArray
from .ops.parsing import parse_graph
from .ops.transfers import download_array
from .session import Feeds, Outputs, Session

logger = logging.getLogger(__name__)

# Relative L2 errors. Rounding flips ReLUs and quantization steps, so gradients and quantized outputs have a
# larger tolerance.
_MAX_FORWARD_ERROR = 0.02
_MAX_DISCONTINUOUS_ERROR = 0.25
_GRADIENT_PREFIXES = ("gradient:", "guided:", "lead:")
_MAX_OPERATOR_ERROR = 1e-3  # relative to the largest absolute value
_MAX_INDEX_MISMATCH = 0.01  # an argmax can differ at a near tie


@functools.cache
def open_operator(graph_text: str, device: Device) -> Session:
    """Return a float32 session for a small graph in ONNX text syntax. On a GPU, its first run is verified."""
    graph = parse_graph(graph_text)
    if not device.is_cuda:
        return Session(graph, device, is_small=True)
    return _VerifiedSession(graph, device.full_precision, graph_text.split(maxsplit=1)[0])


class _VerifiedSession(Session):
    """Repeats its first call on the CPU, and raises `DeviceError` if an output differs."""

    def __init__(self, graph: SerializedModel, device: Device, name: str) -> None:
        super().__init__(graph, device, is_small=True)
        self._graph, self._name = graph, name
        self._is_verified, self._verification_lock = False, threading.Lock()

    def execute(
        self, feeds: Feeds, device_outputs: Mapping[str, DeviceArray | None]
    ) -> tuple[Outputs, dict[str, DeviceArray]]:
        host_arrays, device_arrays = super().execute(feeds, device_outputs)
        with self._verification_lock:
            if not self._is_verified:
                expected = Session(self._graph, CPU).run(_download_arrays(feeds))
                for name, actual in _download_arrays(host_arrays | device_arrays).items():
                    if not _is_close(actual, expected[name]):
                        raise _create_mismatch_error(self.device, f"the {self._name} graph's output {name!r}")
                self._is_verified = True
        return host_arrays, device_arrays


def _download_arrays(arrays: Feeds) -> Outputs:
    return {name: download_array(array) if isinstance(array, DeviceArray) else array for name, array in arrays.items()}


def _is_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    """Compare floats to within rounding, pixels to within one level, and indices in all but a few entries."""
    if actual.shape != expected.shape:
        return False
    if expected.dtype == np.int64:
        return bool(np.count_nonzero(actual != expected) <= _MAX_INDEX_MISMATCH * expected.size)
    if expected.dtype == np.uint8:
        return bool(np.all(np.maximum(actual, expected) - np.minimum(actual, expected) <= 1))
    max_magnitude = np.abs(expected).max(initial=0, where=np.isfinite(expected))
    return np.allclose(actual, expected, rtol=0, atol=_MAX_OPERATOR_ERROR * max_magnitude, equal_nan=True)


def open_verified_batcher(model: ir.Model, device: Device, size: tuple[int, int], *, small_batch: bool) -> Batcher:
    """Return a batcher for `model` in the fastest precision, up to `device`'s, that agrees with the CPU.

    Tries float16, TF32 and float32 in order on synthetic images of `size`, which also warms up the session.
    Raises `DeviceError` if none agrees.
    """
    has_quantization = is_quantized(model)
    images = _create_probe_images(size)
    pixel_dtype = next(value.dtype for value in model.graph.inputs if value.name == "photos")
    assert pixel_dtype is not None
    feeds = {"photos": images.astype(pixel_dtype.numpy()), "target": np.zeros(len(images), np.int64)}
    for value in model.graph.inputs:
        if value.name == POSITION_WEIGHTS_INPUT:  # zeros, as the batcher feeds by default
            feeds[POSITION_WEIGHTS_INPUT] = np.zeros((len(images), get_dims(value)[1]), np.float32)
    # A separate executor, because the caller may be the shared pool's only thread.
    cpu_graph, executor = serialize_model(model), ThreadPoolExecutor(1)
    cpu_future = executor.submit(lambda: Session(cpu_graph, CPU).run(feeds))
    executor.shutdown(wait=False)
    fold_dequantized_weights(model)
    fastest = replace(device, float16=device.float16 and not has_quantization)
    mismatch = None
    for candidate in dict.fromkeys([fastest, replace(device, float16=False), device.full_precision]):
        converted = model.clone()
        if candidate.float16:
            convert_to_float16(converted)
        try:
            batcher = Batcher(Session(serialize_model(converted), candidate), candidate, size, small_batch=small_batch)
            stream = batcher.stream_outputs(images, np.asarray, lambda _: 0, feeds["photos"].dtype.name)
            rows = [row for _, row in stream]
        except ConceptrtError as error:  # an overflow, or an operator with no float16 kernel
            if not candidate.float16:
                raise
            logger.info("Not using float16 on %s: %s", device, error)
            continue
        mismatch = _find_mismatch(rows, cpu_future.result(), has_quantization)
        if mismatch is None:
            return batcher
        logger.info("In %s on %s, %r differs from the CPU's", candidate.precision, device, mismatch)
    raise _create_mismatch_error(device, f"the model's output {mismatch!r}")


def _create_probe_images(size: tuple[int, int]) -> np.ndarray:
    """Return four uint8 images. Two have full contrast, so that activations near float16's limit overflow."""
    images = make_test_images(*size)
    return np.concatenate([images, np.where(images > 127, np.uint8(255), np.uint8(0))[:, ::-1]])


def _find_mismatch(rows: list[Outputs], expected_outputs: Outputs, has_quantization: bool) -> str | None:
    """Return the name of the first output whose `rows` are too far from `expected_outputs`, or None."""
    for name, expected in expected_outputs.items():
        is_discontinuous = has_quantization or name.startswith(_GRADIENT_PREFIXES)
        max_error = _MAX_DISCONTINUOUS_ERROR if is_discontinuous else _MAX_FORWARD_ERROR
        expected = expected.astype(np.float64)
        error = np.linalg.norm(np.stack([row[name] for row in rows]) - expected)
        if np.isfinite(expected).all() and not error <= max_error * np.linalg.norm(expected):
            return name
    return None


def _create_mismatch_error(device: Device, subject: str) -> DeviceError:
    return DeviceError(
        f'On {device}, {subject} differs from the CPU\'s, so findings there would be wrong. Use `device="cpu"`.'
    )
