"""Detectors, segmenters and regressors through `Model`."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, logsumexp
from support.graphs import open_session, save_model, to_channels_first
from support.task_models import DETECTOR_LAYOUTS, build_detector, build_regressor, build_segmenter, draw_scene
from torchvision.ops import batched_nms

from conceptrt.engine import InputError, Model, ModelError
from conceptrt.engine.attribution.logits import compute_composite_logits
from conceptrt.engine.attribution.pasting import sample_shapley_values
from conceptrt.engine.context.run_context import RunContext
from conceptrt.engine.runtime.dense_outputs import compute_anchor_weights, compute_mask_weights, decode_detections
from conceptrt.export import export
from conceptrt.export.tasks.postprocessing import Postprocessing

OBJECTS = [(0, 10, 20), (2, 84, 70)]
SCENE = draw_scene(OBJECTS)


def open_model(model, directory, **options):
    return Model(save_model(model, directory), device="cpu", cache_dir=None, **options)


def compute_outputs(model, image, names, **keywords):
    ((_, outputs),) = model.stream_outputs([image], names, quick_start=True, **keywords)
    return outputs


def run_source(model, inputs):
    session = open_session(model.SerializeToString())
    return session.run(None, {session.get_inputs()[0].name: inputs})


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    return open_model(build_detector(), tmp_path_factory.mktemp("detector"))


@pytest.mark.parametrize("layout", DETECTOR_LAYOUTS)
def test_each_layout_detects_objects_in_original_pixels(tmp_path, layout):
    options = {"scale": "1/255", "resize": "letterbox"} if layout in ("nms", "top_k", "detr") else {}
    model = open_model(build_detector(layout), tmp_path, **options)
    assert (model.task, len(model.classes), model.network.resolve_layer().grid) == ("detection", 3, (8, 8))
    (detections,) = model.detect(draw_scene([(0, 32, 32), (2, 168, 104)], (192, 256), side=64), min_score=0.7)
    expected = {0: [32, 32, 96, 96], 2: [168, 104, 232, 168]}
    assert set(detections.class_indices) == {0, 2}
    for box, class_index in zip(detections.boxes, detections.class_indices, strict=True):
        np.testing.assert_allclose(box, expected[class_index], atol=6)
    assert model.check_gradient(model.network.resolve_layer()).outcome == "passed"


@pytest.mark.parametrize("layout", ["nms", "top_k"])
def test_detections_match_the_graphs_own_selection(tmp_path, layout):
    source = build_detector(layout)
    boxes, scores, labels = (
        output.reshape(-1, *output.shape[-1:] if index == 0 else ())
        for index, output in enumerate(run_source(source, to_channels_first(SCENE[None])))
    )
    (detections,) = open_model(source, tmp_path, scale="1/255").detect(SCENE)
    order = np.argsort(-scores)[: np.count_nonzero(scores >= 0.25)]
    assert len(order) >= 2
    np.testing.assert_allclose(detections.scores, scores[order], atol=1e-5)
    np.testing.assert_allclose(detections.boxes, boxes[order].clip(0, 128), atol=1e-3)
    np.testing.assert_array_equal(detections.class_indices, labels[order])


def test_dense_logits_include_objectness_and_pool_by_maximum(tmp_path):
    source = build_detector("yolov5")
    rows = run_source(source, to_channels_first(SCENE[None]))[0][0]
    outputs = compute_outputs(open_model(source, tmp_path), SCENE, ["logits", "dense_logits"])
    np.testing.assert_allclose(expit(outputs["dense_logits"]), (rows[:, 4:5] * rows[:, 5:]).T, atol=1e-5)
    np.testing.assert_array_equal(outputs["logits"], outputs["dense_logits"].max(axis=1))


def test_position_weights_select_one_of_two_objects(detector):
    image, layer = draw_scene([(0, 16, 16), (0, 80, 80)]), detector.network.resolve_layer()
    dense = compute_outputs(detector, image, ["logits", "dense_logits", "boxes"])
    weights = compute_anchor_weights(dense["dense_logits"][0], dense["boxes"], np.array([80, 80, 112, 112]))
    names = ["logits", f"gradient:{layer.name}"]
    stream = detector.stream_outputs([3 * weights, None], names, lambda _: image, lambda _: 0, get_weights=lambda x: x)
    weighted, unweighted = (outputs for _, outputs in stream)
    np.testing.assert_allclose(weighted["logits"], dense["dense_logits"] @ weights, atol=1e-4)
    np.testing.assert_allclose(unweighted["logits"], dense["logits"], atol=1e-4)
    red_gradient = weighted[names[1]][0]
    assert red_gradient[5:7, 5:7].sum() == pytest.approx(14, abs=0.1)
    assert not red_gradient[:4, :4].any()


@pytest.mark.parametrize(
    ("class_count", "activation", "layout"),
    [(1, None, "NCHW"), (1, "Sigmoid", "NHWC"), (4, None, "NHWC"), (4, "Softmax", "NCHW"), (4, "ArgMax", "NCHW")],
)
def test_segmenter_gives_masks_in_original_pixels(tmp_path, class_count, activation, layout):
    model = open_model(build_segmenter(class_count, activation, layout), tmp_path, scale="1/255", resize="pad")
    assert (model.task, model.network.postprocessing.grid) == ("segmentation", (128, 128))
    assert model.network.resolve_layer().grid == (8, 8)
    (mask,) = model.segment(draw_scene([(0, 32, 32), (2, 160, 96)], (192, 256), side=64))
    expected = np.zeros((192, 256), int)
    expected[32:96, 32:96], expected[96:160, 160:224] = 1, min(class_count, 3)
    assert (mask != expected).mean() < 0.01
    assert model.check_gradient(model.network.resolve_layer()).outcome == "passed"


def test_segmenter_logits_pool_the_log_odds(tmp_path):
    source = build_segmenter(4, "Softmax")
    probabilities = run_source(source, to_channels_first(SCENE[None]))[0].reshape(4, -1)
    model = open_model(source, tmp_path, scale="1/255")
    outputs = compute_outputs(model, SCENE, ["logits", "dense_logits"])
    np.testing.assert_allclose(expit(outputs["dense_logits"]), probabilities, atol=1e-5)
    np.testing.assert_allclose(outputs["logits"], logsumexp(outputs["dense_logits"], 1) - np.log(128**2), atol=1e-3)
    assert (outputs["logits"] > 0).tolist() == [True, True, False, True]
    mask = SCENE[..., 0] == 255
    weights = compute_mask_weights(mask, model.network.postprocessing)
    logits = compute_outputs(model, SCENE, ["logits"], get_weights=lambda _: weights)["logits"]
    np.testing.assert_allclose(logits, outputs["dense_logits"][:, mask.ravel()].mean(axis=1), atol=1e-3)


def test_sigmoid_segmenter_gives_one_mask_for_each_class(tmp_path):
    (masks,) = open_model(build_segmenter(4, "Sigmoid"), tmp_path, scale="1/255").segment(SCENE)
    assert (masks.shape, masks.dtype) == ((4, 128, 128), bool)
    assert masks[:, 36, 26].tolist() == [False, True, False, False]


@pytest.mark.parametrize(("output_count", "last"), [(1, "y = Sigmoid(counts)"), (3, "y = Identity(counts)")])
def test_regressor_outputs_are_unchanged(tmp_path, output_count, last):
    source = build_regressor(output_count, last)
    model = open_model(source, tmp_path, scale="1/255", task="regression")
    np.testing.assert_allclose(model.predict(SCENE), run_source(source, to_channels_first(SCENE[None]))[0], atol=1e-5)


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (build_detector("yolox"), {}),
        (build_segmenter(1, "Sigmoid"), {"scale": "1/255"}),
        (build_regressor(), {"scale": "1/255", "task": "regression"}),
    ],
    ids=["detection", "segmentation", "regression"],
)
def test_exported_file_needs_no_options(tmp_path, source, options):
    original = open_model(source, tmp_path, **options)
    export(tmp_path / "model.onnx", tmp_path / "exported.onnx", **options)
    exported = Model(tmp_path / "exported.onnx", device="cpu")
    for name in ("task", "head", "labels", "preprocessing", "dense_outputs"):
        assert getattr(exported.network, name) == getattr(original.network, name)
    assert exported.network.resolve_layer().name == original.network.resolve_layer().name
    names = ["logits", *original.network.dense_outputs]
    for name, expected in compute_outputs(original, SCENE, names).items():
        np.testing.assert_allclose(compute_outputs(exported, SCENE, names)[name], expected, atol=1e-4)
    with pytest.raises(ModelError, match=f"exported for {original.task}"):
        Model(tmp_path / "exported.onnx", task="classification")


def test_methods_reject_other_tasks_and_bad_limits(detector):
    with pytest.raises(ModelError, match="task is detection"):
        detector.segment(SCENE)
    with pytest.raises(InputError, match="`min_score`"):
        detector.detect(SCENE, min_score=25)
    assert len(detector.detect(draw_scene([]))[0]) == 0


def test_composites_score_only_the_weighted_object(detector):
    image, baseline = draw_scene([(0, 16, 16), (0, 80, 80)]), draw_scene([], seed=1)
    dense = compute_outputs(detector, image, ["dense_logits", "boxes"])
    weights = compute_anchor_weights(dense["dense_logits"][0], dense["boxes"], np.array([80, 80, 112, 112]))
    is_top = np.broadcast_to(np.arange(128)[:, None] < 64, (128, 128))
    context = RunContext(detector, {})
    samples = sample_shapley_values(
        lambda composites: compute_composite_logits(context, composites, ("pasting", "red")),
        detector.get_target(0),
        [(image, baseline)],
        [np.stack([is_top, ~is_top])],
        [np.random.default_rng(0)],
        position_weights=[weights],
    )
    np.testing.assert_allclose(samples.shapley_values, [[0, 14]], atol=0.3)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.floats(0.1, 0.9), st.booleans())
def test_suppression_matches_torchvision(seed, iou_threshold, is_class_agnostic):
    rng = np.random.default_rng(seed)
    logits, origins = rng.normal(size=(3, 60)), rng.uniform(0, 20, (60, 2))
    boxes = np.hstack([origins, origins + rng.uniform(5, 20, (60, 2))])
    detections = decode_detections(logits, boxes, Postprocessing(None, iou_threshold, is_class_agnostic), 0, 20)
    scores, classes = torch.tensor(logits).max(dim=0)
    expected = batched_nms(torch.tensor(boxes), scores, classes * (not is_class_agnostic), iou_threshold)
    assert detections.anchor_indices.tolist() == expected[:20].tolist()
