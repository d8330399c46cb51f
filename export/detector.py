"""Build a serving graph that maps images of any size to logits, concept maps and presence scores."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from .graphs import BATCH_DIM, GraphBuilder, get_dims
from .network import Network
from .preprocessing import ROUNDING_OPS, Preprocessing

DETECTOR_KEY = "conceptrt.detector"

_CUBIC = {"mode": "cubic", "cubic_coeff_a": -0.5, "antialias": 1, "exclude_outside": 1}
_LINEAR = {"mode": "linear", "antialias": 1, "exclude_outside": 1}
# ONNX implements the first three of these Pillow filters. The others map to the closest one.
_FILTERS = {
    "bicubic": _CUBIC,
    "bilinear": _LINEAR,
    "nearest": {"mode": "nearest", "nearest_mode": "round_prefer_ceil"},
    "lanczos": _CUBIC,
    "box": _LINEAR,
    "hamming": _LINEAR,
}

LinearHead = tuple[np.ndarray, np.ndarray]
"""Linear classifiers on a layer's channels: weights [concepts, channels] and biases [concepts]."""


def build_detector_model(
    network: Network, heads: Mapping[str, LinearHead], description: str, thresholds: Sequence[float] = (0,)
) -> ir.Model:
    """Return `network` with the classifiers in `heads`, keyed by layer name.

    `description` is the model's only metadata. The input is `photos`, uint8 RGB [N, height, width, 3]. The
    outputs are `logits`; `presence`, the maximum log-odds of each concept in the order of `heads`, less its
    item of `thresholds`; and for each layer L, `maps:L`, [N, concepts, h, w].
    """
    model = network.build_model(["logits", *(f"grid:{layer}" for layer in heads)])
    graph, b = model.graph, GraphBuilder(model.graph)
    logits, *grids = graph.outputs
    maps, max_log_odds = [], []
    for (layer, (weights, bias)), grid in zip(heads.items(), grids, strict=True):
        log_odds = b.Conv(grid, weights[:, :, None, None], bias)
        maps.append(_declare_output(b, b.Sigmoid(log_odds), f"maps:{layer}", len(bias), *get_dims(grid)[2:]))
        # Pool before the sigmoid, which would saturate at 1 for all high-confidence images.
        max_log_odds.append(b.Flatten(b.GlobalMaxPool(log_odds)))
    margins = b.Sub(b.Concat(*max_log_odds, axis=1), np.array(thresholds, np.float32))
    presence = _declare_output(b, margins, "presence", sum(len(bias) for _, bias in heads.values()))
    graph.outputs.clear()
    graph.outputs.extend([logits, presence, *maps])
    _add_resizing_input(b, network.preprocessing)
    _strip_metadata(model)
    model.metadata_props[DETECTOR_KEY] = description
    return model


def _declare_output(b: GraphBuilder, value: ir.Value, name: str, *shape: int) -> ir.Value:
    value.dtype, value.shape = ir.DataType.FLOAT, ir.Shape([BATCH_DIM, *shape])
    b.claim_name(value, name)
    return value


def _add_resizing_input(b: GraphBuilder, preprocessing: Preprocessing) -> None:
    """Make the input's size dynamic, and resize images to the model's input size as the engine does."""
    fixed_input = b.graph.inputs[0]
    images = ir.Value(type=fixed_input.type, shape=ir.Shape([BATCH_DIM, "height", "width", 3]))
    b.claim_name(images, "photos")
    b.graph.inputs[0], b.anchor = images, b.graph[0]
    size, scaled_size = list(preprocessing.size), list(preprocessing.resize_size)
    round_size, round_offset = (getattr(b, name) for name in ROUNDING_OPS[preprocessing.rounding])
    if preprocessing.resize != "stretch":
        image_size = b.Cast(b.Shape(images, start=1, end=3), to=ir.DataType.DOUBLE)
        ratios = b.Div(b.Cast(scaled_size, to=ir.DataType.DOUBLE), image_size)
        scale = b.ReduceMax(ratios) if preprocessing.resize == "crop" else b.ReduceMin(ratios)
        exact_size = b.Add(b.Mul(image_size, scale), b.Cast(1e-9, to=ir.DataType.DOUBLE))
        scaled_size = b.Max(b.Cast(round_size(exact_size), to=ir.DataType.INT64), 1)
    sizes = b.Concat(b.Shape(images, end=1), [3], scaled_size, axis=0)
    planes = b.Resize(
        b.Transpose(images, perm=[0, 3, 1, 2]), None, None, sizes, **_FILTERS[preprocessing.interpolation]
    )
    if scaled_size != size:
        padding = b.Sub(size, scaled_size)  # negative when cropping, and a negative pad crops
        crop_margin = b.Mul(b.Cast(padding, to=ir.DataType.FLOAT), -0.5)
        offset = b.Where(b.Greater(crop_margin, 0.0), round_offset(crop_margin), b.Ceil(crop_margin))
        leading_pads = b.Cast(b.Neg(offset), to=ir.DataType.INT64)
        if preprocessing.resize == "topleft":
            leading_pads = [0, 0]
        pads = b.Concat([0, 0], leading_pads, [0, 0], b.Sub(padding, leading_pads), axis=0)
        channels = zip(b.add_node("Split", [planes, [1, 1, 1]], {"axis": 1}, 3), preprocessing.fill_color, strict=True)
        planes = b.Concat(*(b.Pad(plane, pads, np.uint8(fill)) for plane, fill in channels), axis=1)
    # The reshape is a no-op that tells the runtime that all downstream shapes are static.
    resized = b.Transpose(b.Reshape(planes, [-1, 3, *size]), perm=[0, 2, 3, 1])
    ir.convenience.replace_all_uses_with(fixed_input, resized)


def _strip_metadata(model: ir.Model) -> None:
    """Remove docstrings and metadata, in which exporters leave stack traces and file names."""
    ClearMetadataAndDocStringPass()(model)
    model.graph.name, model.doc_string = "detector", None
    model.metadata_props.clear()
    model.graph.metadata_props.clear()
    for value in ir.convenience.create_value_mapping(model.graph).values():
        value.doc_string = None
        value.metadata_props.clear()
        if (tensor := value.const_value) is not None and (tensor.doc_string or tensor.metadata_props):
            value.const_value = ir.Tensor(tensor.numpy(), tensor.dtype, name=tensor.name)
