"""The steps that detectors' decoders share."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from ..graphs import find_trailing_nodes, get_dims
from ..options import load_coco_labels
from .builder import ShapedBuilder
from .channels import PASSTHROUGH_OPS
from .decoding import DecodedOutputs, RawOutputs
from .log_odds import MOVEMENT_OPS, add_log_odds
from .postprocessing import Postprocessing

_MIN_VALID_FRACTION = 0.9  # a background anchor's box is unconstrained by training
_MAX_NORMALIZED_COORDINATE = 2.0


def build_detection_outputs(
    raw: RawOutputs, boxes: ir.Value, scores: ir.Value, postprocessing: Postprocessing, preprocessing: Mapping[str, Any]
) -> DecodedOutputs:
    """Return the canonical form of the probabilities `scores` [N, classes, anchors] and the corners `boxes`.

    `preprocessing` holds the options that the layout implies, for a graph that doesn't normalize its input.
    """
    first_ops = {node.op_type for node in raw.b.graph.inputs[0].consumers()}
    is_plain_input = (
        raw.input_format.dtype.is_floating_point()
        and raw.input_format.channel_count == 3
        and first_ops.isdisjoint({"Add", "Sub", "Mul", "Div", "BatchNormalization"})
    )
    defaults = {
        name: value for name, value in preprocessing.items() if is_plain_input or name not in ("scale", "channels")
    }
    if get_dims(scores)[1] == len(labels := load_coco_labels()):
        defaults["labels"] = labels
    return DecodedOutputs("detection", "multilabel", add_log_odds(raw.b, scores), boxes, postprocessing, defaults)


def is_layer_output(value: ir.Value) -> bool:
    """Return whether `value` only rearranges the outputs of weighted operators."""
    return {node.op_type for node in find_trailing_nodes(value)} <= MOVEMENT_OPS | PASSTHROUGH_OPS


def move_axis(b: ShapedBuilder, value: ir.Value, source: int, destination: int) -> ir.Value:
    """Return the rank-3 `value` with its axis `source` at `destination`, each of which is 1 or 2."""
    return value if source == destination else b.Transpose(value, perm=[0, 2, 1])


def convert_centers_to_corners(b: ShapedBuilder, centers: ir.Value, sizes: ir.Value) -> ir.Value:
    """Return [N, anchors, 4] corners for `centers` (x, y) and `sizes` (width, height), both [N, anchors, 2]."""
    half_sizes = b.Mul(sizes, 0.5)
    return b.Concat(b.Sub(centers, half_sizes), b.Add(centers, half_sizes), axis=2)


def split_pairs(b: ShapedBuilder, boxes: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Return the first two and the last two columns of `boxes` [N, anchors, 4]."""
    return b.Slice(boxes, [0], [2], [2]), b.Slice(boxes, [2], [4], [2])


def convert_to_pixel_corners(
    raw: RawOutputs, boxes: ir.Value, sample: np.ndarray, is_centered: bool
) -> ir.Value | None:
    """Return `boxes` [N, anchors, 4] as corners in pixels, or None if they are not decoded boxes.

    `sample` [anchors, 4], their value for a test image, shows whether they are normalized, and, unless
    `is_centered` says so, whether they are centers and sizes.
    """
    b, (height, width) = raw.b, raw.input_format.size
    if is_centered or np.all(sample[:, 2:] >= sample[:, :2], axis=1).mean() < _MIN_VALID_FRACTION:
        if np.all(sample[:, 2:] >= 0, axis=1).mean() < _MIN_VALID_FRACTION:
            return None
        boxes = convert_centers_to_corners(b, *split_pairs(b, boxes))
    if np.quantile(np.abs(sample), _MIN_VALID_FRACTION) > _MAX_NORMALIZED_COORDINATE:
        return boxes
    # TensorFlow's normalized boxes put y first, which their values don't show.
    return None if raw.input_format.layout == "NHWC" else b.Mul(boxes, np.array([width, height] * 2, np.float32))


def list_grid_cells(grid: tuple[int, int]) -> np.ndarray:
    """Return the (x, y) index of each cell of `grid` (height, width) in row-major order, shape (cells, 2)."""
    return np.indices(grid, np.float32)[::-1].reshape(2, -1).T


def find_pyramid_grids(size: tuple[int, int], cell_count: float) -> dict[int, tuple[int, int]] | None:
    """Return the grid at each stride of the feature pyramid that has `cell_count` cells for `size`, or None."""
    for strides in ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32)):
        grids = {stride: (math.ceil(size[0] / stride), math.ceil(size[1] / stride)) for stride in strides}
        if sum(map(math.prod, grids.values())) == cell_count:
            return grids
    return None
