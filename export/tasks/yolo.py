"""YOLO's decoded layouts: [N, 4 + classes, anchors] since YOLOv8, and [N, anchors, 5 + classes] in YOLOv5."""

import numpy as np
import onnx_ir as ir

from ..errors import ModelError
from ..graphs import WEIGHTED_OPS, find_trailing_nodes, get_dims
from .channels import slice_channels
from .decoding import DecodedOutputs, RawOutputs
from .detection import build_detection_outputs, convert_to_pixel_corners, find_pyramid_grids, is_layer_output, move_axis
from .log_odds import find_activations
from .postprocessing import Postprocessing

_PREPROCESSING = {"scale": 1 / 255, "resize": "letterbox", "interpolation": "bilinear"}
_YOLOV5_ANCHORS_PER_CELL = 3


def decode_yolo(raw: RawOutputs) -> DecodedOutputs | None:
    b, rows = raw.b, raw.tensors[0]
    if len(get_dims(rows)) != 3:
        return None
    for axis in sorted((1, 2), key=lambda axis: get_dims(rows)[axis]):
        # Mask coefficients or keypoints may follow the probabilities.
        stop = _find_last_probability(raw, axis) + 1
        boxes = move_axis(b, slice_channels(b, rows, axis, 0, min(4, get_dims(rows)[axis])), axis, 2)
        if stop == 4 or (find_activations(boxes) and not raw.has_labels(stop - 4)):
            continue
        sample = np.moveaxis(raw.selection.samples[0], axis, 2)[0, :, :4]
        if (corners := convert_to_pixel_corners(raw, boxes, sample, bool(find_activations(boxes)))) is None:
            continue
        has_objectness = _has_objectness(raw, axis, stop)
        if has_objectness and is_layer_output(boxes):  # undecoded, as in a YOLOX with other strides
            continue
        scores = move_axis(b, slice_channels(b, rows, axis, 4 + has_objectness, stop), axis, 1)
        if has_objectness:
            scores = b.Mul(move_axis(b, slice_channels(b, rows, axis, 4, 5), axis, 1), scores)
        # Exponential sizes are YOLOX's or Darknet's, whose inputs differ. Sigmoid boxes are a DETR's, without NMS.
        is_other_family = "Exp" in {node.op_type for node in find_trailing_nodes(boxes)} or find_activations(boxes)
        iou_threshold = None if find_activations(boxes) else 0.45 if has_objectness else 0.7
        postprocessing = raw.selection.postprocessing or Postprocessing(iou_threshold=iou_threshold)
        return build_detection_outputs(raw, corners, scores, postprocessing, {} if is_other_family else _PREPROCESSING)
    return None


def _find_last_probability(raw: RawOutputs, axis: int) -> int:
    """Return the last index along `axis` up to which all channels from index 4 are sigmoids, or 3 if none is."""
    low, high = 4, get_dims(raw.tensors[0])[axis]
    stop = high
    while low < high:
        if find_activations(slice_channels(raw.b, raw.tensors[0], axis, 4, stop)) == {"Sigmoid"}:
            low = stop
        else:
            high = stop - 1
        stop = (low + high + 1) // 2
    return low - 1


def _has_objectness(raw: RawOutputs, axis: int, stop: int) -> bool:
    """Return whether channel 4 along `axis` is objectness, and not the first class. Classes end at `stop`."""
    if stop == 5 or raw.has_labels(stop - 4):
        return False
    if raw.has_labels(stop - 5):
        return True
    box_layers, first_layers, last_layers = (
        _find_weighted_sources(slice_channels(raw.b, raw.tensors[0], axis, index, index + 1))
        for index in (0, 4, stop - 1)
    )
    cell_count = get_dims(raw.tensors[0])[3 - axis] / _YOLOV5_ANCHORS_PER_CELL
    if first_layers != last_layers or find_pyramid_grids(raw.input_format.size, cell_count):
        return True
    if first_layers != box_layers:
        return False
    raise ModelError(
        f"The detector outputs a box and {stop - 4} probabilities for each anchor, of which the first may be "
        "objectness or a class. Pass `labels`, whose number tells which."
    )


def _find_weighted_sources(value: ir.Value) -> set[ir.Node]:
    predecessors = {source for node in find_trailing_nodes(value) for source in node.predecessors()}
    return {node for node in predecessors if node.op_type in WEIGHTED_OPS}
