"""conceptrt's benchmark jobs, and the raw ONNX Runtime inference that is a lower bound on their time."""

import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
from harness import measure_min_time

from conceptrt.engine import Model
from conceptrt.engine.runtime.batching import SHORT_CALL_THRESHOLD
from conceptrt.engine.runtime.threads import get_thread_count

_MAX_TIMED_IMAGES = 600


def time_raw_inference(model_path: Path, device: str, pass_counts: Mapping[tuple[str, ...], int]) -> tuple[float, None]:
    """Return the seconds for `pass_counts[outputs]` images per set of outputs, excluding preprocessing."""
    model = Model(model_path, device=device)
    return sum(count * _measure_pass_time(model, outputs, count) for outputs, count in pass_counts.items()), None


def _measure_pass_time(model: Model, outputs: tuple[str, ...], pass_count: int) -> float:
    """Return the seconds per image: the minimum of one multithreaded caller and one single-threaded caller per core."""
    proto, durations = ir.to_proto(model.network.build_model(outputs)).SerializeToString(), []
    for thread_count, caller_count, batch_size in (
        [(0, 1, 256)] if model.device.is_cuda else [(get_thread_count(), 1, 8), (1, get_thread_count(), 2)]
    ):
        options = ort.SessionOptions()
        options.intra_op_num_threads = thread_count
        session = ort.InferenceSession(proto, options, providers=model.device.list_providers())
        images = np.random.default_rng(0).integers(0, 256, (batch_size, *model.preprocessing.size, 3), np.uint8)
        inputs = {"photos": images, "target": np.zeros(batch_size, np.int64)}
        feeds = {graph_input.name: inputs[graph_input.name] for graph_input in session.get_inputs()}
        call_count = max(min(pass_count, _MAX_TIMED_IMAGES) // batch_size // caller_count, 4) * caller_count
        with ThreadPoolExecutor(caller_count) as pool:
            list(pool.map(session.run, [None] * 2 * caller_count, [feeds] * 2 * caller_count))
            start_time = time.perf_counter()
            for _ in pool.map(session.run, [None] * call_count, [feeds] * call_count):
                pass
            durations.append((time.perf_counter() - start_time) / (call_count * batch_size))
        del session
    return min(durations)


def time_saliency(
    model_path: Path, device: str, layer: str, images: np.ndarray, method: str
) -> tuple[float, np.ndarray]:
    """Return the seconds and the maps of the saliency `method`, after a warm-up call."""
    model = Model(model_path, device=device, resize="stretch")  # the peer gets the same pixels, uncropped

    def compute_maps(image_subset: np.ndarray) -> np.ndarray:
        if method != "activations and gradients":
            return model.saliency(image_subset, layer, 0, method)
        outputs = [f"activation:{layer}", f"gradient:{layer}"]
        return np.array(
            [arrays[outputs[1]] for _, arrays in model.stream_outputs(image_subset, outputs, get_target=lambda _: 0)]
        )

    compute_maps(images[:SHORT_CALL_THRESHOLD])
    return measure_min_time(lambda: compute_maps(images))
