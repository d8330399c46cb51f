"""Third-party detectors, segmenters and a regressor, against plain ONNX Runtime and each layout's arithmetic."""

import numpy as np
import pytest
import torch
from scipy.special import expit
from support.graphs import open_session
from torchvision.ops import batched_nms, box_convert

from conceptrt.engine import Model, ModelError
from conceptrt.engine.data.image_record import ImageRecord

pytestmark = pytest.mark.real

MIN_SCORE = 0.3


def prepare_inputs(data, name, **options):
    """Return the model, four preprocessed images, and ONNX Runtime's output of the untouched file for each."""
    path = data / "onnx-tasks" / name
    model, session = Model(path, device="cpu", **options), open_session(str(path))
    paths = sorted((data / "coco-160" / "val2017").iterdir())[:4]
    images = [model.decode_image(ImageRecord.from_source(image_path, 0)).pixels for image_path in paths]
    # The conventions of each file's own repository.
    scale, order = (1 if "yolox" in name else 1 / 255), (-1 if name.startswith(("yolox", "Fastest")) else 1)
    axes = (0, 1, 2, 3) if "selfie" in name else (0, 3, 1, 2)
    inputs = [(image[None, ..., ::order] * np.float32(scale)).transpose(axes).copy() for image in images]
    assert model.check_gradient(model.network.resolve_layer()).outcome == "passed"
    return model, images, [session.run(None, {session.get_inputs()[0].name: x})[0][0] for x in inputs]


def suppress_boxes(centered_boxes, class_scores, iou_threshold):
    boxes = box_convert(torch.tensor(centered_boxes, dtype=torch.float32), "cxcywh", "xyxy")
    scores, classes = torch.tensor(class_scores, dtype=torch.float32).max(dim=1)
    indices = batched_nms(boxes, scores, classes, iou_threshold)
    return np.column_stack([boxes[indices], scores[indices], classes[indices]])


def decode_yolox(rows):
    cells = np.array([(x, y, s) for s in (8, 16, 32) for y in range(416 // s) for x in range(416 // s)])
    boxes = np.hstack([rows[:, :2] + cells[:, :2], np.exp(rows[:, 2:4])]) * cells[:, 2:]
    return suppress_boxes(boxes, rows[:, 4:5] * rows[:, 5:], 0.45)


def decode_fastestdet(grid):
    rows, cells = grid.reshape(85, -1).T, np.array([(x, y) for y in range(22) for x in range(22)])
    boxes = np.hstack([(np.tanh(rows[:, 1:3]) + cells) / 22, expit(rows[:, 3:5])]) * 352
    return suppress_boxes(boxes, rows[:, :1] ** 0.6 * rows[:, 5:] ** 0.4, 0.45)


@pytest.mark.parametrize(
    ("name", "decode", "tolerance"),
    [
        ("yolox_nano.onnx", decode_yolox, 1e-4),
        ("FastestDet.onnx", decode_fastestdet, 1e-4),
        ("yolo26n-end-to-end.onnx", lambda rows: rows, 1e-4),
        ("yolo26n-fp16.onnx", lambda columns: suppress_boxes(columns[:4].T, columns[4:].T, 0.7), 5e-3),
    ],
)
def test_detections_match_onnx_runtime(data, name, decode, tolerance):
    model, images, outputs = prepare_inputs(data, name)
    side = model.preprocessing.size[0]
    assert (model.task, model.network.labels[16]) == ("detection", "dog")
    assert model.network.resolve_layer().grid == (side // 16, side // 16)
    all_detections = model.detect(images, min_score=MIN_SCORE)
    assert sum(map(len, all_detections)) >= 4
    for detections, output in zip(all_detections, outputs, strict=True):
        expected = (rows := decode(output))[rows[:, 4] >= MIN_SCORE]
        np.testing.assert_allclose(detections.scores, expected[:, 4], atol=tolerance)
        np.testing.assert_allclose(detections.boxes, expected[:, :4].clip(0, side), atol=tolerance * side)
        np.testing.assert_array_equal(detections.class_indices, expected[:, 5])


@pytest.mark.parametrize("name", ["selfie_segmentation.onnx", "SINet_Softmax_simple.onnx"])
def test_masks_match_onnx_runtime(data, name):
    model, images, outputs = prepare_inputs(data, name, scale="1/255")
    expected = np.array([output[..., 0] if "selfie" in name else output[1] for output in outputs])
    dense_logits = np.array([row["dense_logits"][1] for _, row in model.stream_outputs(images, ["dense_logits"])])
    np.testing.assert_allclose(expit(dense_logits).reshape(expected.shape), expected, atol=1e-3)
    assert (expected > 0.5).any()
    assert (np.array(model.segment(images)) != (expected > 0.5)).mean() < 1e-4


def test_head_pose_matches_onnx_runtime_once_its_task_is_stated(data):
    with pytest.raises(ModelError, match='`task="regression"`'):
        Model(data / "onnx-tasks" / "fsanet.onnx", scale="1/255")
    model, images, outputs = prepare_inputs(data, "fsanet.onnx", scale="1/255", task="regression")
    np.testing.assert_allclose(model.predict(images), outputs, atol=1e-3)
