"""FastestDet: [N, 5 + classes, height, width], with objectness, undecoded boxes and a softmax over the classes."""

import numpy as np

from ..graphs import get_dims
from .channels import slice_channels
from .decoding import DecodedOutputs, RawOutputs
from .detection import build_detection_outputs, convert_centers_to_corners, list_grid_cells, move_axis, split_pairs
from .log_odds import find_activations
from .postprocessing import Postprocessing

_PREPROCESSING = {"scale": 1 / 255, "channels": "bgr", "resize": "stretch", "interpolation": "bilinear"}
_OBJECTNESS_EXPONENT = 0.6


def decode_fastestdet(raw: RawOutputs) -> DecodedOutputs | None:
    b, shape = raw.b, get_dims(raw.tensors[0])
    if len(shape) != 4 or shape[1] < 6:
        return None
    objectness, boxes, classes = (
        b.Reshape(slice_channels(b, raw.tensors[0], 1, start, stop), [-1, stop - start, shape[2] * shape[3]])
        for start, stop in ((0, 1), (1, 5), (5, shape[1]))
    )
    if list(map(find_activations, (objectness, boxes, classes))) != [{"Sigmoid"}, set(), {"Softmax"}]:
        return None
    size = np.array(raw.input_format.size[::-1], np.float32)
    offsets, size_logits = split_pairs(b, move_axis(b, boxes, 1, 2))
    centers = b.Mul(b.Add(b.Tanh(offsets), list_grid_cells((shape[2], shape[3]))), size / (shape[3], shape[2]))
    corners = convert_centers_to_corners(b, centers, b.Mul(b.Sigmoid(size_logits), size))
    scores = b.Mul(b.Pow(objectness, _OBJECTNESS_EXPONENT), b.Pow(classes, 1 - _OBJECTNESS_EXPONENT))
    return build_detection_outputs(raw, corners, scores, Postprocessing(iou_threshold=0.45), _PREPROCESSING)
