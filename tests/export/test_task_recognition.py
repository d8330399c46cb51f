"""The task is recognized, or the import stops and asks for it."""

import numpy as np
import pytest
from support.graphs import (
    build_small_cnn,
    load_test_network,
    open_session,
    quantize_model,
    run_network,
    save_model,
    to_channels_first,
)
from support.task_models import CLASS_NAMES, build_detector, build_regressor, build_segmenter, draw_scene

from conceptrt.export import ModelError, export, load_network

IMAGES = np.stack([draw_scene([(0, 10, 20), (2, 84, 70)]), draw_scene([(1, 48, 48)])])
DENSE_OUTPUTS = ["dense_logits", "boxes"]
SELECTED_OUTPUTS = "float[M,4] boxes, float[M] scores, int64[M] labels"
# As in Ultralytics' `nms=True`: one image at a time, a threshold, the best class, and boxes offset by class.
PER_IMAGE_NMS = """
    packed = Concat<axis=2>(corners, class_rows)
    all_boxes, all_scores = Split<axis=2>(packed, split_sizes)
    best = ReduceMax<axes=[2], keepdims=0>(all_scores)
    best_labels = ArgMax<axis=2, keepdims=0>(all_scores)
    image_boxes = Gather(all_boxes, zero)
    image_scores = Gather(best, zero)
    image_labels = Gather(best_labels, zero)
    is_kept = Greater(image_scores, score_threshold)
    nonzero = NonZero(is_kept)
    kept = Transpose(nonzero)
    kept_boxes = GatherND(image_boxes, kept)
    kept_scores = GatherND(image_scores, kept)
    kept_labels = GatherND(image_labels, kept)
    float_labels = Cast<to=1>(kept_labels)
    label_column = Unsqueeze(float_labels, one_axis)
    class_offsets = Mul(label_column, side)
    offset_boxes = Add(kept_boxes, class_offsets)
    threshold_vector = Reshape(iou_threshold, one_axis)
    nms_boxes = Unsqueeze(offset_boxes, zero_axis)
    nms_scores = Unsqueeze(kept_scores, two_axes)
    selected = NonMaxSuppression(nms_boxes, nms_scores, twenty, threshold_vector)
    column = Gather<axis=1>(selected, two)
    boxes = GatherND(kept_boxes, column)
    scores = GatherND(kept_scores, column)
    labels = GatherND(kept_labels, column)
"""
# With a dynamic batch, Ultralytics first pads the batch to a fixed size.
PADDED_BATCH_NMS = PER_IMAGE_NMS.replace(
    "packed = Concat<axis=2>(corners, class_rows)",
    "unpadded = Concat<axis=2>(corners, class_rows) packed = Concat<axis=0>(unpadded, padding)",
)
# As in YOLOX's postprocessing: objectness times the best class, then NMS over all classes at once.
OBJECTNESS_NMS = """
    best = ReduceMax<axes=[1]>(probabilities)
    best_labels = ArgMax<axis=1>(probabilities)
    product = Mul(objectness, best)
    selected = NonMaxSuppression(corners, product, twenty, iou_threshold)
    scores = GatherND(product, selected)
    labels = GatherND(best_labels, selected)
    box_indices = Gather<axis=1>(selected, batch_and_anchor)
    boxes = GatherND(corners, box_indices)
"""
CONSTANTS = {
    "padding": np.zeros((1, 336, 7)),
    "split_sizes": [4, 3],
    "zero": 0,
    "zero_axis": [0],
    "one_axis": [1],
    "two_axes": [0, 1],
}


def assert_same_dense_outputs(network, reference):
    for actual, expected in zip(*(run_network(x, DENSE_OUTPUTS, IMAGES) for x in (network, reference)), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("last", "reference", "is_class_agnostic"),
    [(PER_IMAGE_NMS, "yolov8", False), (PADDED_BATCH_NMS, "yolov8", False), (OBJECTNESS_NMS, "yolov5", True)],
)
def test_scores_of_all_anchors_are_found_before_nms(tmp_path, last, reference, is_class_agnostic):
    network = load_test_network(build_detector("nms", outputs=SELECTED_OUTPUTS, last=last, **CONSTANTS), tmp_path)
    postprocessing = network.postprocessing
    assert (postprocessing.iou_threshold, postprocessing.is_class_agnostic) == (0.6, is_class_agnostic)
    assert_same_dense_outputs(network, load_test_network(build_detector(reference), tmp_path))


@pytest.mark.parametrize("options", [{}, {"output": "scores"}, {"head": "multilabel"}])
def test_top_k_detector_has_classes_and_not_anchors(tmp_path, options):
    network = load_test_network(build_detector("top_k"), tmp_path, **options)
    assert (network.task, len(network.labels), network.position_count) == ("detection", 3, 336)


def test_detector_that_decodes_after_top_k_is_refused(tmp_path):
    last = """best = ReduceMax<axes=[2], keepdims=0>(class_rows)
        scores, top = TopK(best, twenty)
        top_column = Unsqueeze(top, two)
        gathered = GatherND<batch_dims=1>(corners, top_column)
        boxes = Add(gathered, shift)"""
    model = build_detector(
        "top_k", outputs="float[1,20,4] boxes, float[1,20] scores", last=last, shift=[3.0, 9, 30, 50]
    )
    with pytest.raises(ModelError, match=r"after its TopK or NMS.*few lines of Python"):
        load_test_network(model, tmp_path)


def test_channels_after_the_classes_are_ignored(tmp_path):
    last = "output0 = Concat<axis=1>(centers, sizes, probabilities, raw_boxes)"
    network = load_test_network(build_detector(outputs="float[1,11,336] output0", last=last), tmp_path)
    assert network.labels == CLASS_NAMES
    assert_same_dense_outputs(network, load_test_network(build_detector(), tmp_path))


def test_unknown_layout_is_read_with_a_decoder(tmp_path):
    outputs = "float[1,3,336] class_logits, float[1,2,336] top_left, float[1,2,336] bottom_right"
    path = save_model(build_detector("top_k", outputs=outputs, last=" "), tmp_path, "unknown.onnx")
    with pytest.raises(ModelError, match=r"few lines of Python.*`decoder`"):
        load_network(path, cache_dir=None)

    def decode(ops, tensors):
        boxes = ops.Concat(tensors["top_left"], tensors["bottom_right"], axis=1)
        return ops.Transpose(boxes, perm=[0, 2, 1]), ops.Transpose(ops.Sigmoid(tensors["class_logits"]), perm=[0, 2, 1])

    network = export(path, tmp_path / "exported.onnx", decoder=decode, scale="1/255")
    assert_same_dense_outputs(network, load_test_network(build_detector(), tmp_path))
    with pytest.raises(ModelError, match=r"must return \[N, anchors, 4\]"):
        load_network(path, cache_dir=None, decoder=lambda _, tensors: (tensors["top_left"], tensors["class_logits"]))


def test_layout_implies_preprocessing_unless_the_user_states_it(tmp_path):
    path = save_model(build_detector("yolox"), tmp_path)
    preprocessing = load_network(path, cache_dir=None).preprocessing
    assert (preprocessing.scale, preprocessing.channels, preprocessing.fill_color) == (1, "bgr", (114, 114, 114))
    assert preprocessing.compute_image_box((100, 200)) == (0, 0, 128, 64)
    assert not load_network(path, cache_dir=None, mean=0.5).has_preprocessing
    assert load_network(path, cache_dir=None, resize="stretch").preprocessing.resize == "stretch"


def test_quantized_detector_has_weighted_gradients(tmp_path):
    source = save_model(build_detector(), tmp_path)
    path = quantize_model(
        source,
        tmp_path / "int8.onnx",
        [{"image": x[None]} for x in to_channels_first(IMAGES)],
        op_types_to_quantize=["Conv"],
    )
    feeds = {"photos": IMAGES[1:], "target": np.array([1]), "position_weights": np.ones((1, 336), np.float32)}
    graphs = [load_network(x, cache_dir=None).build_graph(["gradient:relu_3"], weighted=True) for x in (source, path)]
    expected, actual = (open_session(x.proto, x.weights).run(None, feeds)[0] for x in graphs)
    # Outside the object the activations are 0, where quantization clips them.
    np.testing.assert_allclose(actual[..., 3:5, 3:5], expected[..., 3:5, 3:5], atol=0.05 * np.abs(expected).max())


def test_scores_do_not_depend_on_the_box_branch(tmp_path):
    graph = load_test_network(build_detector("yolox"), tmp_path).build_model(["logits"]).graph
    assert [name for name in graph.initializers if name.startswith(("box_w", "class_w"))] == [
        f"class_w{stride}" for stride in (8, 16, 32)
    ]


@pytest.mark.parametrize(
    ("output_count", "last", "reason"),
    [
        (1, "y = Relu(counts)", "a Relu"),
        (1, "unit = Sigmoid(counts) y = Mul(unit, mean)", "a Sigmoid"),
        (1, "scaled = Mul(counts, two) y = Add(scaled, mean)", "constant offset"),
        (3, "y = Add(counts, mean)", "over 20"),
        (3, "unit = Tanh(counts) y = Mul(unit, mean)", "a Tanh"),
    ],
)
def test_apparent_regressor_is_asked_for_its_task(tmp_path, output_count, last, reason):
    model = build_regressor(output_count, last, mean=37.0, two=2.0)
    with pytest.raises(ModelError, match=f'{reason}.*`task="regression"`'):
        load_test_network(model, tmp_path)
    assert len(load_test_network(model, tmp_path, task="regression").labels) == output_count
    assert load_test_network(model, tmp_path, task="classification").task == "classification"


def test_single_linear_logit_stays_a_binary_classifier(tmp_path):
    network = load_test_network(build_small_cnn(outputs="float[N,1] y", classes=1), tmp_path)
    assert (network.task, network.head, network.dense_outputs) == ("classification", "binary", ())


def test_two_labels_do_not_make_a_classifier_of_a_positive_output(tmp_path):
    with pytest.raises(ModelError, match="may be a regressor"):
        load_test_network(build_regressor(1, "y = Add(counts, mean)", mean=37.0), tmp_path, labels=["young", "old"])
    assert load_test_network(build_regressor(1, "y = Tanh(counts)"), tmp_path, labels=["no", "yes"]).head == "binary"


def test_regressor_with_several_outputs_is_labeled_by_their_names(tmp_path):
    model = build_regressor(1, "area = Identity(counts) side = Abs(counts)", "float[1,1] area, float[1,1] side")
    assert load_test_network(model, tmp_path, task="regression").labels == ("area", "side")


@pytest.mark.parametrize(
    ("model", "task", "message"),
    [
        (build_small_cnn(), "detection", "no known layout"),
        (build_small_cnn(), "segmentation", "where a segmenter's is"),
        (build_segmenter(), "classification", "where a classifier's is"),
        (build_segmenter(), "regression", "a regressor's is"),
        (build_small_cnn(), "detect", "`task` must be one of"),
    ],
)
def test_task_that_does_not_fit_is_refused(tmp_path, model, task, message):
    with pytest.raises(ModelError, match=message):
        load_test_network(model, tmp_path, task=task)
