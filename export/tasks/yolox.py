"""YOLOX: [N, anchors, 5 + classes], with undecoded boxes, objectness and class probabilities."""

import math

import numpy as np

from ..graphs import get_dims
from .channels import slice_channels
from .decoding import DecodedOutputs, RawOutputs
from .detection import (
    build_detection_outputs,
    convert_centers_to_corners,
    find_pyramid_grids,
    is_layer_output,
    list_grid_cells,
    move_axis,
    split_pairs,
)
from .log_odds import find_activations
from .postprocessing import Postprocessing

_PREPROCESSING = {
    "scale": 1.0,
    "channels": "bgr",
    "resize": "topleft",
    "interpolation": "bilinear",
    "rounding": "torchvision",
}


def decode_yolox(raw: RawOutputs) -> DecodedOutputs | None:
    b, rows = raw.b, raw.tensors[0]
    shape = get_dims(rows)
    if len(shape) != 3 or shape[2] < 6 or (grids := find_pyramid_grids(raw.input_format.size, shape[1])) is None:
        return None
    boxes, objectness, classes = (slice_channels(b, rows, 2, *span) for span in ((0, 4), (4, 5), (5, shape[2])))
    if not (find_activations(objectness) and find_activations(classes) and is_layer_output(boxes)):
        return None
    cells = np.concatenate([list_grid_cells(grid) for grid in grids.values()])
    strides = np.repeat(np.array(list(grids), np.float32), list(map(math.prod, grids.values())))[:, None]
    offsets, log_sizes = split_pairs(b, boxes)
    corners = convert_centers_to_corners(b, b.Mul(b.Add(offsets, cells), strides), b.Mul(b.Exp(log_sizes), strides))
    scores = b.Mul(move_axis(b, objectness, 2, 1), move_axis(b, classes, 2, 1))
    return build_detection_outputs(raw, corners, scores, Postprocessing(iou_threshold=0.45), _PREPROCESSING)
