"""Labels, input size and preprocessing options that other tools embed in an .onnx file."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import onnx_ir as ir

from ..errors import ModelError
from ..graphs import get_attribute, get_dims
from ..label_files import parse_json_labels
from ..options import NORMALIZATION_OPTIONS, check_options

_LABEL_KEYS = ("names", "labels", "classes", "class_names", "id2label")
_ULTRALYTICS_DETECTION_TASKS = ("detect", "segment", "pose")  # masks and keypoints are ignored
# Written by Windows ML and Azure Custom Vision, and defined in ONNX's documentation of image metadata.
_CHANNELS_BY_PIXEL_FORMAT = {"bgr8": "bgr", "rgb8": "rgb", "gray8": "gray"}
_OPTIONS_BY_PIXEL_RANGE = {
    "nominalrange_0_255": {"scale": 1},
    "normalized_0_1": {"scale": 1 / 255},
    "normalized_1_1": {"scale": 1 / 127.5, "mean": 1},
}


def _get_metadata(model: ir.Model) -> dict[str, str]:
    return {key.lower(): value for key, value in model.metadata_props.items()}


def read_embedded_options(model: ir.Model, user_options: Mapping[str, Any]) -> dict[str, Any]:
    """Return defaults from the metadata of `model` for the options that are not in `user_options`."""
    metadata = _get_metadata(model)
    options: dict[str, Any] = {
        "channels": _CHANNELS_BY_PIXEL_FORMAT.get(metadata.get("image.bitmappixelformat", "").lower())
    }
    # Mixing the parameters of two normalizations would match neither.
    if not NORMALIZATION_OPTIONS & user_options.keys():
        options |= _OPTIONS_BY_PIXEL_RANGE.get(metadata.get("image.nominalpixelrange", "").lower(), {})
    if "imgsz" in metadata and metadata.get("task") == "classify":  # Ultralytics
        options |= {"resize": "crop", "interpolation": "bilinear", "rounding": "torchvision"}
    if "imgsz" in metadata and metadata.get("task") == "obb":
        raise ModelError("The model detects rotated boxes, which can't be audited: boxes must be axis-aligned.")
    if "imgsz" in metadata and metadata.get("task") in _ULTRALYTICS_DETECTION_TASKS:
        is_detr = "rtdetr" in metadata.get("description", "").lower().replace("-", "")
        options |= {"task": "detection", "resize": "stretch" if is_detr else "letterbox", "interpolation": "bilinear"}
        options |= {} if NORMALIZATION_OPTIONS & user_options.keys() else {"scale": 1 / 255}
    if "imgsz" in metadata and "size" not in user_options and any(_has_dynamic_size(x) for x in model.graph.inputs):
        options["size"] = metadata["imgsz"]
    return check_options(options)


def _has_dynamic_size(value: ir.Value) -> bool:
    return value.shape is None or min(get_dims(value)[1:], default=1) <= 0


def read_embedded_labels(model: ir.Model) -> list[list[str]]:
    """Return every label list in `model`. Only a list with one label per class fits the selected output."""
    label_lists = [
        [
            str(label)
            for label in get_attribute(node, "classlabels_strings") or get_attribute(node, "classlabels_int64s", ())
        ]
        for node in model.graph
        if node.op_type == "ZipMap"
    ]
    metadata = _get_metadata(model)
    for key in _LABEL_KEYS:
        with suppress(KeyError, ValueError):  # other tools use these generic keys for other data
            label_lists.append(parse_json_labels(metadata[key]))
    return label_lists
