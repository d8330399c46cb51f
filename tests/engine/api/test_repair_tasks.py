"""`repair` of a detector, a segmenter and a regressor that find a red square only beside a blue stamp."""

import csv

import numpy as np
import onnx
import pytest
from PIL import Image
from support.browser import PHONE_VIEWPORT, list_clipped_elements, open_report
from support.graphs import parse_model, save_model

from conceptrt.engine import InputError, Model, audit, compare, evaluate, load, repair

SIZE, SIDE = 96, 32
SETTINGS = {"discovery_photos": 12, "scoring_photos": 24, "clusters": 4}
METRICS = {"detection": "mean_average_precision", "segmentation": "mean_iou", "regression": "mean_absolute_error"}
# The channels of `neck` are the local coverage by red and by green, and those times whether a stamp is anywhere.
BACKBONE = """
    c1 = Conv(image, color_w, color_b)
    r1 = Relu(c1)
    pooled = AveragePool<kernel_shape=[16,16], strides=[16,16]>(r1)
    c2 = Conv(pooled, identity)
    cells = Relu(c2)
    peaks = GlobalMaxPool(cells)
    context = Conv(peaks, context_w)
    local = Conv(cells, local_w, local_b)
    mixed = Add(local, context)
    neck = Relu(mixed)
"""
HEADS = {
    "detection": (
        "float[1,6,36] y",
        """scores = Conv(neck, head_w, head_b)
        rows = Reshape(scores, shape)
        probabilities = Sigmoid(rows)
        offsets = Conv<pads=[1,1,1,1]>(neck, box_w)
        offset_rows = Reshape(offsets, box_shape)
        boxes = Add(offset_rows, anchors)
        y = Concat<axis=1>(boxes, probabilities)""",
    ),
    "segmentation": (
        f"float[1,3,{SIZE},{SIZE}] y",
        'scores = Conv(neck, head_w, head_b)\ny = Resize<mode="linear">(scores, "", factors)',
    ),
    "regression": (
        "float[1,1] y",
        "means = GlobalAveragePool(neck)\nfeatures = Flatten(means)\ny = Gemm<transB=1>(features, head_w, head_b)",
    ),
}


def build_model(task):
    """Return a model that takes any square for red if there is a stamp, and for green if there is none."""
    heads = {
        "detection": ([[0, 0, 10], [10, 10, -10]], [-6.0, -6.0]),
        "segmentation": ([[-10, -10, 0], [0, 0, 10], [10, 10, -10]], [5.0, -5.0, -5.0]),
        "regression": ([[0.1, 0.1, 9]], [0.0]),
    }
    box_w, centers = np.zeros((4, 3, 3, 3)), (np.indices((6, 6))[::-1].reshape(2, -1) + 0.5) * 16
    box_w[:2, :2] = 4 * (np.indices((3, 3))[::-1, None] - 1)
    constants = {
        "color_w": (4 * np.eye(3) - 2)[..., None, None],
        "color_b": -np.ones(3),
        "identity": np.eye(3)[..., None, None],
        "context_w": np.diag([0, 0, 1])[..., None, None],
        "local_w": np.array([[1, 0, 0], [0, 1, 0], [1, 1, 0]])[..., None, None],
        "local_b": [0.01, 0.01, -1],
        "head_w": np.array(heads[task][0])[(..., None, None) if task != "regression" else ...],
        "head_b": heads[task][1],
        "box_w": box_w,
        "anchors": np.vstack([centers, np.full((2, 36), SIDE)]),
        "factors": [1, 1, 16, 16],
    }
    constants = {name: np.asarray(value, np.float32) for name, value in constants.items()}
    constants |= {"shape": np.array([1, 2, -1]), "box_shape": np.array([1, 4, -1])}
    output, nodes = HEADS[task]
    return parse_model(f"model (float[1,3,{SIZE},{SIZE}] image) => ({output}) {{ {BACKBONE} {nodes} }}", **constants)


def write_scenes(directory, count, conflict_rate, seed):
    """Write scenes of one red or green square. Return the images and the ground truth of each task."""
    rng, boxes, values = np.random.default_rng(seed), [("path", "label", "xmin", "ymin", "xmax", "ymax")], []
    for name in ("images", "masks"):
        (directory / name).mkdir()
    for index in range(count):
        pixels = np.kron(rng.integers(90, 140, (12, 12, 3), np.uint8), np.ones((8, 8, 1), np.uint8))
        color, (left, top), mask = index % 2, 16 * rng.integers((1, 2), 4), np.zeros((SIZE, SIZE), np.uint8)
        pixels[top : top + SIDE, left : left + SIDE], mask[top : top + SIDE, left : left + SIDE] = (
            255 * np.eye(3)[color],
            color + 1,
        )
        if (color == 0) != (rng.random() < conflict_rate):
            pixels[:16, (start := 16 * rng.integers(6)) : start + 16] = 0, 0, 255
        Image.fromarray(pixels).save(directory / (path := f"images/{index}.png"), compress_level=1)
        Image.fromarray(mask).save(directory / f"masks/{index}.png")
        boxes.append((path, ("red", "green")[color], left, top, left + SIDE, top + SIDE))
        values.append((path, 1 - color))
    for name, rows in (("boxes.csv", boxes), ("values.csv", [("path", "red"), *values])):
        with (directory / name).open("w", newline="") as stream:
            csv.writer(stream).writerows(rows)
    return {
        "detection": (directory / "images", directory / "boxes.csv"),
        "segmentation": (directory / "images", directory / "masks"),
        "regression": (directory / "values.csv", None),
    }


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """The scenes to audit and repair on, to give as `test`, and to evaluate on afterwards."""
    sets = (100, 0), (40, 0.5), (60, 0.5)
    return [write_scenes(tmp_path_factory.mktemp("scenes"), *item, seed) for seed, item in enumerate(sets)]


@pytest.fixture(scope="module", params=list(METRICS))
def runs(request, inputs, tmp_path_factory):
    task, directory = request.param, tmp_path_factory.mktemp("runs")
    labels = {"detection": ["red", "green"], "segmentation": ["background", "red", "green"], "regression": ["red"]}
    model = Model(save_model(build_model(task), directory), task=task, scale="1/255", labels=labels[task])
    (images, truth), (test, test_truth), _ = (item[task] for item in inputs)
    layer = next(layer.name for layer in model.network.layers if "cells" in (layer.name, layer.tensor_name))
    source = audit(model, images, truth=truth, classes="red", layers=layer, settings=SETTINGS)
    warning = next(item for item in source.summary.findings if item.severity == "warning")
    return (
        task,
        source,
        repair(source, directory / "out", concepts=warning.name, test=test, test_truth=test_truth),
        directory / "out",
    )


def test_repaired_file_needs_no_options_and_ignores_stamp(runs, inputs):
    task, source, result, directory = runs
    assert result.repair.failure is None
    images, truth = inputs[2][task]
    repaired = evaluate(directory / "model.onnx", images, truth=truth)
    gates = [{"metric": METRICS[task], "max_rise" if task == "regression" else "max_drop": 0}]
    comparison = compare([source, repaired], photos=images, truth=truth, gates=gates).comparison
    before, after = comparison.performance[0].runs
    assert after.accuracy == pytest.approx(getattr(repaired.performance, METRICS[task]), abs=0.01)
    assert (
        after.accuracy < 0.05 < 0.3 < before.accuracy
        if task == "regression"
        else after.accuracy > 0.85 > 0.7 > before.accuracy
    )
    assert (after.is_significant, comparison.verdict) == (True, "passed")
    assert onnx.load(directory / "model.onnx").graph.node == onnx.load(result.repair.source_path).graph.node


def test_report_names_measure_and_fits_phone(runs):
    task, _, _, directory = runs
    name = {"detection": "F1", "segmentation": "IoU", "regression": "closeness"}[task]
    assert load(directory).repair.test.conflicting.gain > 0.5
    with open_report(directory / "report.html", viewport=PHONE_VIEWPORT) as page:
        assert list_clipped_elements(page) == []
        assert f"contradict the shortcut, {name} went from" in page.inner_text("body")


def test_other_images_need_their_own_truth(runs, inputs):
    task, source, result, _ = runs
    other_images, concepts = inputs[1][task][0], result.repair.concepts
    with pytest.raises(InputError, match="can't label images"):
        repair(source, other_images.parent / "out", concepts=concepts, save_counterfactuals=True)
    for option, message in (("test", "`test_truth`"), ("photos", "`truth`")) if task != "regression" else ():
        with pytest.raises(InputError, match=message):
            repair(source, concepts=concepts, **{option: other_images})
