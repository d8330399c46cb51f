"""Post-training int8 quantization, on a CPU, of the graphs that compute concept activations."""

import hashlib
import itertools
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np

from ...export import Layer
from ...export.errors import InputError, ModelError
from ...export.graphs import prune_graph
from ...export.passes.dequantization import is_quantized
from ...export.passes.int8 import add_range_outputs, benefits_from_int8, expose_quantized_output, quantize_convolutions
from ...export.passes.stem import pack_stem_pixels
from ...export.storage import serialize_model
from .batching import Batcher
from .device import Device
from .ops.int8_probe import get_max_int8_weight
from .runner import Runner
from .session import Session
from .threads import map_parallel

logger = logging.getLogger(__name__)

# Minimum cosine similarity with fp32's activations: for an explicit "int8", and for "auto" to select int8.
_MIN_EXPLICIT_COSINE = 0.9
_MIN_AUTO_COSINE = 0.95
_MIN_SAMPLE_COUNT = 8


@dataclass(frozen=True)
class QuantizedBatchers:
    """The int8 batchers of one layer. `calibration_digest` is the SHA-256 of their calibration images.

    `full` outputs the activation and its mean, and `pooled` only the mean. An activation of `dtype` uint8
    lacks its scale and zero point, to which concept vectors are invariant.
    """

    calibration_digest: str
    full: Batcher
    pooled: Batcher
    dtype: Literal["float32", "uint8"]


def parse_precision(precision: str, device: Device) -> str:
    """Return `precision` in lowercase. Raises `InputError` if `device` doesn't support it."""
    reduced, normalized = "fp16" if device.is_cuda else "int8", str(precision).strip().lower()
    if normalized not in ("auto", "fp32", reduced):
        raise InputError(f"The precision on {device} can be auto, fp32 or {reduced}, not {precision!r}.")
    return normalized


def open_quantized_batchers(
    model: Runner,
    precision: str,
    layer: Layer,
    calibration_images: Iterable[np.ndarray],
    probe_groups: Iterable[Iterable[np.ndarray]],
) -> QuantizedBatchers | None:
    """Return int8 batchers for `layer`, or None if `precision` doesn't resolve to int8.

    Half of `calibration_images` set the quantization ranges. On the other half, and on each of
    `probe_groups`, the activations must agree with fp32's. Otherwise "auto" returns None, and "int8" raises
    `ModelError`.
    """
    is_auto, activation_name = precision == "auto", f"activation:{layer.name}"
    if precision == "fp32" or model.device.is_cuda:
        return None
    graph = model.network.build_model([activation_name, f"mean:{layer.name}"])
    if (is_auto and not benefits_from_int8(graph)) or len(samples := list(calibration_images)) < _MIN_SAMPLE_COUNT:
        return None
    samples = [samples[index] for index in np.random.default_rng(0).permutation(len(samples))]
    range_samples, held_out = samples[::2], samples[1::2]
    range_graph = graph.clone()
    add_range_outputs(range_graph)
    fp32_session = Session(serialize_model(range_graph), model.device)
    range_outputs = _run_images(fp32_session, [*range_samples, _create_color_chart(model.preprocessing.size)])
    was_quantized = is_quantized(graph)
    quantize_convolutions(graph, range_outputs, get_max_int8_weight())
    if not was_quantized:
        pack_stem_pixels(graph)

    def open_session() -> Session:
        return Session(serialize_model(graph), model.device)

    int8_session, mean_activation = open_session(), range_outputs[activation_name][:-1].mean(axis=0)

    def compute_cosine(group: Sequence[np.ndarray]) -> float:
        """Return the cosine after subtracting the calibration mean, since concepts depend on differences."""
        a, b = (
            _run_images(session, group)[activation_name] - mean_activation for session in (fp32_session, int8_session)
        )
        return float(np.vdot(a, b) / max(np.linalg.norm(a) * np.linalg.norm(b), 1e-30)) if a.any() else 1.0

    min_cosine = float(np.min([compute_cosine(group) for group in map(list, (held_out, *probe_groups)) if group]))
    logger.info("In int8, %s has a cosine of %.3f with fp32's activations", layer.name, min_cosine)
    if not min_cosine >= (_MIN_AUTO_COSINE if is_auto else _MIN_EXPLICIT_COSINE):
        if is_auto:
            return None
        raise ModelError(
            f"In int8 this model's activations have a cosine of {min_cosine:.2f} with fp32's, "
            f"below the minimum of {_MIN_EXPLICIT_COSINE}. Omit `precision`."
        )
    has_uint8_output = expose_quantized_output(graph)
    full_session = open_session() if has_uint8_output else int8_session
    graph.graph.outputs.pop(0)
    prune_graph(graph.graph)
    full_batcher, pooled_batcher = (
        Batcher(session, model.device, model.preprocessing.size, double_batch=True)
        for session in (full_session, open_session())
    )
    digest = hashlib.sha256(np.array(range_samples).data).hexdigest()
    return QuantizedBatchers(digest, full_batcher, pooled_batcher, "uint8" if has_uint8_output else "float32")


def _create_color_chart(size: tuple[int, int]) -> np.ndarray:
    """Return an image of the RGB cube's corners, so that a rare bright marker in dark data isn't clipped."""
    corners = np.array(list(itertools.product((0, 255), repeat=3)), np.uint8)
    return cv2.resize(corners.reshape(2, 4, 3), size[::-1])


def _run_images(session: Session, images: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    rows = list(map_parallel(lambda image: session.run({"photos": image[None]}), images))
    return {name: np.concatenate([row[name] for row in rows]) for name in session.output_names}
