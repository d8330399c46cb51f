"""Measure a hub's image pipeline with probe images, and keep only the model options that reproduce its output."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from PIL import Image

from ..options import RESIZE_OPTIONS, check_options
from ..preprocessing import InputFormat, Preprocessing

Pipeline = Callable[[Image.Image], Any]
"""Maps an RGB image to the model's input, shape (3, height, width)."""

_PROBE_SHAPES = ((600, 900), (800, 500))
_BLOCK_SIDE = 8  # in input pixels
# The mean absolute error on the scale 0..255. A shift by one input pixel gives about 10.
_MAX_PIXEL_ERROR = 8.0


def fit_options(pipeline: Pipeline, declared: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `declared` preprocessing options, corrected so that they reproduce the output of `pipeline`.

    An option that can't reproduce it is omitted, so the user has to state it: `scale` if the colors differ,
    `resize` if the geometry differs, and also `size` if that depends on the image.
    """
    declared = check_options(declared)
    output_shapes = {np.shape(pipeline(Image.new("RGB", (width, height)))) for height, width in _PROBE_SHAPES}
    options = {"size": list(next(iter(output_shapes))[1:])} if len(output_shapes) == 1 else {}
    color_options = _measure_color_options(pipeline, declared)
    if not options or not color_options:
        return options | color_options
    return options | color_options | _fit_resize_options(pipeline, declared, options | color_options)


def _measure_color_options(pipeline: Pipeline, declared: Mapping[str, Any]) -> dict[str, Any]:
    """Return the channel order and normalization of `pipeline`, or {} unless it is affine in RGB or BGR order."""

    def map_color(color: tuple[int, ...]) -> np.ndarray:
        output = np.asarray(pipeline(Image.new("RGB", (64, 64), color)), np.float64)
        return output[:, output.shape[1] // 2, output.shape[2] // 2]

    probe_color = (200, 120, 30)
    black, white, colored = map(map_color, ((0, 0, 0), (255, 255, 255), probe_color))
    if len(black) != 3 or (white <= black).any():
        return {}
    gain = (white - black) / 255
    orders = {"rgb": probe_color, "bgr": probe_color[::-1]}
    channels = next(
        (name for name, color in orders.items() if np.allclose((colored - black) / gain, color, 0, 1)), None
    )
    if channels is None:
        return {}
    scale = declared.get("scale", 1)
    measured = {"mean": -black * scale / gain, "std": scale / gain}
    options = {"scale": scale} | ({"channels": "bgr"} if channels == "bgr" else {})
    for name, values in measured.items():  # prefer a declared value, which has no rounding error
        stated = declared.get(name, [])
        candidates = (x for x in (stated, stated[::-1], [0.0], [1.0], values.tolist()) if x)
        options[name] = next(x for x in candidates if np.allclose(x, values, 1e-4, 1e-6))
    return options


def _fit_resize_options(pipeline: Pipeline, declared: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the resize options that come closest to `pipeline`, or {} if even those differ from it."""
    probes = [_make_probe(shape, options["size"]) for shape in _PROBE_SHAPES]
    outputs = [np.asarray(pipeline(probe), np.float64).transpose(1, 2, 0) for probe in probes]
    pixels = [(output * options["std"] + options["mean"]) / options["scale"] for output in outputs]
    expected = np.stack(pixels)[..., :: -1 if options.get("channels") == "bgr" else 1]

    def measure_error(resize_options: Mapping[str, Any]) -> float:
        input_format = InputFormat("NCHW", 3, tuple(options["size"]), ir.DataType.FLOAT)
        preprocessing = Preprocessing.from_options(input_format, {**options, **resize_options})
        assert preprocessing is not None
        return float(np.abs(np.stack([_resize_probe(probe, preprocessing) for probe in probes]) - expected).mean())

    stated = {name: declared[name] for name in RESIZE_OPTIONS if name in declared}
    if "resize" in stated and measure_error(stated) <= _MAX_PIXEL_ERROR:
        return stated
    crop_pct = options["size"][0] / max(_measure_resized_height(pipeline), 1)
    candidates = [
        stated | {"resize": resize, "crop_pct": fraction}
        for fraction in dict.fromkeys([1.0, crop_pct if 0.1 <= crop_pct <= 2 else 1.0])
        for resize in ("stretch", "crop", "pad")
    ]
    closest = min(candidates, key=measure_error)
    return closest if measure_error(closest) <= _MAX_PIXEL_ERROR else {}


def _make_probe(shape: tuple[int, int], input_size: list[int]) -> Image.Image:
    """Return an image of `shape` with randomly colored blocks, whose edges reveal a shift or a change of scale."""
    block_count = np.clip(min(input_size) // _BLOCK_SIDE, 4, 32)
    colors = np.random.default_rng(0).integers(0, 256, (block_count, block_count, 3), np.uint8)
    return Image.fromarray(colors).resize((shape[1], shape[0]), Image.Resampling.NEAREST)


def _resize_probe(probe: Image.Image, preprocessing: Preprocessing) -> np.ndarray:
    left, top, right, bottom = preprocessing.compute_image_box((probe.height, probe.width))
    height, width = preprocessing.size
    canvas = Image.new("RGB", (width, height), preprocessing.fill_color)
    resample = Image.Resampling[preprocessing.interpolation.upper()]
    canvas.paste(probe.resize((right - left, bottom - top), resample), (left, top))
    return np.asarray(canvas)


def _measure_resized_height(pipeline: Pipeline) -> int:
    """Return the height of a landscape probe after resizing and before cropping, from the slope of a ramp."""
    shape = _PROBE_SHAPES[0]

    def compute_profile(levels: np.ndarray) -> np.ndarray:
        image = Image.fromarray(levels.astype(np.uint8)).convert("RGB")
        return np.asarray(pipeline(image), np.float64)[0].mean(axis=1)

    black, white = (compute_profile(np.full(shape, level)).mean() for level in (0, 255))
    dither = np.random.default_rng(0).random(shape)  # integer levels then average to the exact ramp
    ramp = compute_profile(255 * np.indices(shape)[0] / shape[0] + dither)[2:-2]
    slope = np.polyfit(np.arange(len(ramp)), ramp, 1)[0]
    return round((white - black) / slope) if slope > 0 else 0
