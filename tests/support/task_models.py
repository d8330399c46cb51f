"""Tiny ONNX detectors, segmenters and a regressor with hand-set weights, which find red, green and blue squares.

Each takes RGB [1, 3, 128, 128] in 0..1, unless its layout implies another input. The tensor `neck` is
[1, 12, 8, 8]. `draw_scene` draws their images.
"""

import numpy as np
import onnx
from support.graphs import parse_model

SIZE = 128
OBJECT_SIDE = 32
CLASS_NAMES = ("red", "green", "blue")
DETECTOR_LAYOUTS = ("yolov8", "yolov5", "yolox", "end_to_end", "nms", "top_k", "detr")
_CHANNEL_COUNT = 12
_STRIDES = (8, 16, 32)
_ANCHOR_COUNT = sum((SIZE // stride) ** 2 for stride in _STRIDES)

_BACKBONE = """
    c1 = Conv(image, color_w, color_b)
    r1 = Relu(c1)
    pooled = AveragePool<kernel_shape=[8,8], strides=[8,8]>(r1)
    c8 = Conv<pads=[1,1,1,1]>(pooled, w8)
    p8 = Relu(c8)
    p16 = AveragePool<kernel_shape=[2,2], strides=[2,2]>(p8)
    c16 = Conv<pads=[1,1,1,1]>(p16, w16)
    neck = Relu(c16)
"""
_PYRAMID = """
    upsampled = Resize<mode="nearest">(neck, "", double)
    f8 = Add(upsampled, p8)
    f16 = Identity(neck)
    f32 = AveragePool<kernel_shape=[2,2], strides=[2,2]>(neck)
"""
_HEAD = """
    box{s} = Conv<pads=[1,1,1,1]>(f{s}, box_w{s}, box_b{s})
    class{s} = Conv(f{s}, class_w{s}, class_b{s})
    object{s} = Conv(f{s}, object_w, object_b)
    boxes{s} = Reshape(box{s}, rows4)
    classes{s} = Reshape(class{s}, rows3)
    objects{s} = Reshape(object{s}, rows1)
"""
_DECODING = """
    raw_boxes = Concat<axis=2>(boxes8, boxes16, boxes32)
    class_logits = Concat<axis=2>(classes8, classes16, classes32)
    object_logits = Concat<axis=2>(objects8, objects16, objects32)
    probabilities = Sigmoid(class_logits)
    objectness = Sigmoid(object_logits)
    offsets, log_sizes = Split<axis=1>(raw_boxes)
    cell_centers = Add(offsets, cells)
    centers = Mul(cell_centers, strides)
    cell_sizes = Add(log_sizes, size_offset)
    sizes = Mul(cell_sizes, strides)
    half_sizes = Mul(sizes, half)
    top_left = Sub(centers, half_sizes)
    bottom_right = Add(centers, half_sizes)
    corner_columns = Concat<axis=1>(top_left, bottom_right)
    corners = Transpose<perm=[0,2,1]>(corner_columns)
    class_rows = Transpose<perm=[0,2,1]>(probabilities)
"""
_TOP_K = """
    best_scores = ReduceMax<axes=[2], keepdims=0>(class_rows)
    best_labels = ArgMax<axis=2, keepdims=0>(class_rows)
    scores, top = TopK(best_scores, twenty)
    labels = GatherElements<axis=1>(best_labels, top)
    top_column = Unsqueeze(top, two)
    boxes = GatherND<batch_dims=1>(corners, top_column)
"""
# For each layout, its outputs and last nodes.
_DETECTOR_OUTPUTS = {
    "yolov8": (f"float[1,7,{_ANCHOR_COUNT}] output0", "output0 = Concat<axis=1>(centers, sizes, probabilities)"),
    "yolov5": (
        f"float[1,{_ANCHOR_COUNT},8] output0",
        """packed = Concat<axis=1>(centers, sizes, objectness, probabilities)
        output0 = Transpose<perm=[0,2,1]>(packed)""",
    ),
    "yolox": (
        f"float[1,{_ANCHOR_COUNT},8] output",
        """packed = Concat<axis=1>(raw_boxes, objectness, probabilities)
        output = Transpose<perm=[0,2,1]>(packed)""",
    ),
    "top_k": ("float[1,20,4] boxes, float[1,20] scores, int64[1,20] labels", _TOP_K),
    "end_to_end": (
        "float[1,20,6] output0",
        _TOP_K
        + """score_column = Unsqueeze(scores, two)
        float_labels = Cast<to=1>(labels)
        label_column = Unsqueeze(float_labels, two)
        output0 = Concat<axis=2>(boxes, score_column, label_column)""",
    ),
    "nms": (
        "float[M,4] boxes, float[M] scores, int64[M] labels",
        """selected = NonMaxSuppression(corners, probabilities, twenty, iou_threshold, score_threshold)
        scores = GatherND(probabilities, selected)
        labels = Gather<axis=1>(selected, one)
        box_indices = Gather<axis=1>(selected, batch_and_anchor)
        boxes = GatherND(corners, box_indices)""",
    ),
    "detr": (
        f"float[1,{_ANCHOR_COUNT},4] logits, float[1,{_ANCHOR_COUNT},4] pred_boxes",
        """background = Sigmoid(object_logits)
        all_logits = Concat<axis=1>(class_logits, background)
        logits = Transpose<perm=[0,2,1]>(all_logits)
        pixel_boxes = Concat<axis=1>(centers, sizes)
        unit_boxes = Div(pixel_boxes, side)
        pred_boxes = Transpose<perm=[0,2,1]>(unit_boxes)""",
    ),
}


def _make_backbone_weights(is_bgr_bytes=False):
    """The first three channels are the coverage by pure red, green and blue. The others are random."""
    rng = np.random.default_rng(0)
    color_w = rng.normal(size=(_CHANNEL_COUNT, 3))
    color_w[:3] = 4 * np.eye(3) - 2
    weights = {
        "color_w": (color_w[:, ::-1] / 255 if is_bgr_bytes else color_w)[..., None, None],
        "color_b": np.where(np.arange(_CHANNEL_COUNT) < 3, -1.0, 0.2),
    }
    for name in ("w8", "w16"):
        weights[name] = rng.normal(size=(_CHANNEL_COUNT, _CHANNEL_COUNT, 3, 3)) / 10
        weights[name][:3] = 0
        weights[name][range(3), range(3), 1, 1] = 1
    return weights


def _make_readout(color_weights):
    """Return a 1 x 1 kernel with `color_weights` [outputs, 3], and small random weights on the other channels."""
    noise = np.random.default_rng(1).normal(size=(len(color_weights), _CHANNEL_COUNT - 3)) / 20
    return np.hstack([color_weights, noise])[..., None, None]


def _build_model(inputs, outputs, nodes, weights, metadata=None):
    arrays = {name: np.asarray(value) for name, value in weights.items()}
    arrays = {name: x.astype(np.float32) if x.dtype.kind == "f" else x for name, x in arrays.items()}
    model = parse_model(f"model ({inputs}) => ({outputs}) {{ {nodes} }}", **arrays)
    onnx.helper.set_model_props(model, metadata or {})
    return model


def build_detector(layout="yolov8", *, has_metadata=None, outputs=None, last=None, **constants):
    """Return a detector of squares of `OBJECT_SIDE`, in one of `DETECTOR_LAYOUTS`.

    With `has_metadata`, the default for "yolov8" and "end_to_end", it declares what an Ultralytics file does and
    needs no options. `outputs` and `last` replace the outputs and last nodes, which may read `constants`.
    """
    weights = _make_backbone_weights(is_bgr_bytes=layout == "yolox")
    for stride in _STRIDES:
        box_w = np.zeros((4, _CHANNEL_COUNT, 3, 3))
        box_w[:2, :3] = (np.indices((3, 3))[::-1, None] - 1) / 4 * (stride == 16)  # the centroid of four cells
        weights |= {
            f"box_w{stride}": box_w,
            f"box_b{stride}": [0.5, 0.5, np.log(2), np.log(2)],
            f"class_w{stride}": _make_readout(np.eye(3) * (14 if stride == 16 else 2)),
            f"class_b{stride}": [-10.0] * 3,
        }
    grids = [np.indices((SIZE // stride,) * 2, float)[::-1].reshape(2, -1) for stride in _STRIDES]
    weights |= {
        "object_w": _make_readout(np.full((1, 3), 8.0)),
        "object_b": [-4.0],
        "cells": np.hstack(grids),
        "strides": np.repeat(np.array(_STRIDES, float), [grid.shape[1] for grid in grids]),
        **{f"rows{count}": [1, count, -1] for count in (1, 3, 4)},
        "double": [1.0, 1.0, 2.0, 2.0],
        "size_offset": 2 - np.log(2),
        "half": 0.5,
        "side": float(SIZE),
        "one": 1,
        "two": [2],
        "twenty": [20],
        "batch_and_anchor": [0, 2],
        "iou_threshold": [0.6],
        "score_threshold": [0.25],
    }
    default_outputs, default_last = _DETECTOR_OUTPUTS[layout]
    nodes = _BACKBONE + _PYRAMID + "".join(_HEAD.format(s=s) for s in _STRIDES) + _DECODING + (last or default_last)
    metadata = {"task": "detect", "imgsz": f"[{SIZE}, {SIZE}]", "names": str(dict(enumerate(CLASS_NAMES)))}
    has_metadata = layout in ("yolov8", "end_to_end") if has_metadata is None else has_metadata
    inputs = f"float[1,3,{SIZE},{SIZE}] image"
    return _build_model(
        inputs, outputs or default_outputs, nodes, weights | constants, metadata if has_metadata else None
    )


def build_segmenter(class_count=4, activation=None, layout="NCHW", **constants):
    """Return a segmenter of background, red, green and blue, or with `class_count=1`, of any of those colors.

    `activation` is None, "Softmax", "Sigmoid" or "ArgMax", and `layout` "NCHW" or "NHWC". It needs `scale="1/255"`.
    """
    colors = np.ones((1, 3)) if class_count == 1 else np.vstack([-np.ones(3), np.eye(3)])
    biases = [-5.0] if class_count == 1 else [5.0, -5.0, -5.0, -5.0]
    weights = _make_backbone_weights() | {"head_w": _make_readout(5 * colors), "head_b": biases} | constants
    pads = [weights["head_w"].shape[-1] // 2] * 4
    perms = ("[0,3,1,2]", "[0,2,3,1]") if layout == "NHWC" else ("[0,1,2,3]",) * 2
    nodes = f"""
        image = Transpose<perm={perms[0]}>(x)
        {_BACKBONE}
        upsampled = Resize<mode="linear">(neck, "", factors)
        merged = Add(upsampled, r1)
        scores = Conv<pads={pads}>(merged, head_w, head_b)
        activated = {activation or "Identity"}{"<axis=1>" if activation in ("Softmax", "ArgMax") else ""}(scores)
        y = Transpose<perm={perms[1]}>(activated)
    """
    shape = f"1,{SIZE},{SIZE},{{}}" if layout == "NHWC" else f"1,{{}},{SIZE},{SIZE}"
    output = f"int64[{shape.format(1)}] y" if activation == "ArgMax" else f"float[{shape.format(class_count)}] y"
    return _build_model(f"float[{shape.format(3)}] x", output, nodes, weights | {"factors": [1.0, 1.0, 16.0, 16.0]})


def build_regressor(output_count=1, last="y = Identity(counts)", outputs=None, **constants):
    """Return a regressor of the number of red, green and blue squares, or of the first `output_count` of those.

    It needs `task="regression"` and `scale="1/255"`.
    """
    head_w = _make_readout(np.eye(3)[:output_count] * (SIZE / OBJECT_SIDE) ** 2)[..., 0, 0]
    nodes = f"""{_BACKBONE}
        means = GlobalAveragePool(neck)
        features = Flatten(means)
        counts = Gemm<transB=1>(features, head_w, head_b)
        {last}
    """
    weights = _make_backbone_weights() | {"head_w": head_w, "head_b": np.zeros(output_count)} | constants
    return _build_model(f"float[1,3,{SIZE},{SIZE}] image", outputs or f"float[1,{output_count}] y", nodes, weights)


def draw_scene(objects, size=(SIZE, SIZE), side=OBJECT_SIDE, seed=0):
    """Return gray noise of `size` (height, width) with a square for each (class_index, left, top) in `objects`."""
    image = np.random.default_rng(seed).integers(90, 140, (*size, 3), np.uint8)
    for class_index, left, top in objects:
        image[top : top + side, left : left + side] = 255 * np.eye(3, dtype=np.uint8)[class_index]
    return image
