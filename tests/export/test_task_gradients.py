"""The dense log-odds and their gradients, against torch in float64."""

import numpy as np
import onnx
import pytest
import torch
from support.graphs import load_test_network, open_session, parse_model
from support.task_models import build_detector, build_regressor, build_segmenter, draw_scene
from torch.nn import functional

IMAGES = np.stack([draw_scene([(0, 10, 20), (2, 84, 70)]), draw_scene([(1, 45, 50)], seed=1)])
TARGETS = np.array([0, 1])


def get_weights(model):
    return {x.name: torch.tensor(onnx.numpy_helper.to_array(x)).double() for x in model.graph.initializer}


def compute_backbone(pixels, w):
    r1 = functional.conv2d(pixels.permute(0, 3, 1, 2) / 255, w["color_w"], w["color_b"]).relu()
    p8 = functional.conv2d(functional.avg_pool2d(r1, 8), w["w8"], padding=1).relu()
    return r1, p8, functional.conv2d(functional.avg_pool2d(p8, 2), w["w16"], padding=1).relu()


def compute_detector_logits(r1, p8, neck, w):
    levels = {8: functional.interpolate(neck, scale_factor=2) + p8, 16: neck, 32: functional.avg_pool2d(neck, 2)}
    scores = [
        functional.conv2d(x, w[f"class_w{s}"], w[f"class_b{s}"]).sigmoid()
        * functional.conv2d(x, w["object_w"], w["object_b"]).sigmoid()
        for s, x in levels.items()
    ]
    return torch.cat([x.flatten(2) for x in scores], dim=2).logit()


def compute_segmenter_logits(r1, p8, neck, w):
    merged = functional.interpolate(neck, scale_factor=16, mode="bilinear") + r1
    return functional.conv2d(merged, w["head_w"], w["head_b"]).softmax(dim=1).flatten(2).logit()


def compute_regressor_outputs(r1, p8, neck, w):
    return functional.linear(neck.mean(dim=(2, 3)), w["head_w"], w["head_b"])[..., None]


def run_graph(network, names, feeds, **settings):
    graph = network.build_graph(names, **settings)
    return open_session(graph.proto, graph.weights).run(names, feeds)


@pytest.mark.parametrize(
    ("model", "task", "compute_dense", "is_weighted"),
    [
        (build_detector("yolov5"), "detection", compute_detector_logits, False),
        (build_detector("yolov5"), "detection", compute_detector_logits, True),
        (build_segmenter(4, "Softmax"), "segmentation", compute_segmenter_logits, False),
        (build_segmenter(4), "segmentation", compute_segmenter_logits, True),
        (build_regressor(3), "regression", compute_regressor_outputs, False),
    ],
)
def test_logits_and_gradient_match_torch(tmp_path, model, task, compute_dense, is_weighted):
    w, pixels = get_weights(model), torch.tensor(IMAGES, dtype=torch.float64, requires_grad=True)
    r1, p8, neck = compute_backbone(pixels, w)
    dense, feeds = compute_dense(r1, p8, neck, w), {"photos": IMAGES, "target": TARGETS}
    if is_weighted:
        weights = feeds["position_weights"] = np.random.default_rng(0).random((2, dense.shape[2]), np.float32)
        expected = (dense * torch.tensor(weights / weights.sum(axis=1, keepdims=True))[:, None]).sum(dim=2)
    else:
        expected = dense.logsumexp(dim=2) - np.log(dense.shape[2]) if task == "segmentation" else dense.amax(dim=2)
    (expected_gradient,) = torch.autograd.grad(expected[range(2), TARGETS].sum(), neck)
    network = load_test_network(model, tmp_path, task=task)
    logits, gradient = run_graph(network, ["logits", "gradient:neck"], feeds, weighted=is_weighted)
    np.testing.assert_allclose(logits, expected.detach(), atol=2e-3)
    np.testing.assert_allclose(gradient, expected_gradient, atol=1e-3 * expected_gradient.abs().max().item())


@pytest.mark.parametrize("attribute", ["output_shape=[16,16]", 'auto_pad="SAME_UPPER"', 'auto_pad="SAME_LOWER"'])
def test_transposed_convolution_with_implicit_pads_matches_torch(tmp_path, attribute):
    model = parse_model(
        f"""decoder (float[1,3,16,16] x) => (float[1,1,16,16] y) {{
            hidden = Conv<strides=[2,2]>(x, w1)
            y = ConvTranspose<strides=[2,2], {attribute}>(hidden, w2)
        }}""",
        w1=(8, 3, 2, 2),
        w2=(8, 1, 3, 3),
    )
    feeds = {"photos": IMAGES[:1, :16, :16], "target": np.array([1])}
    hidden, gradient = run_graph(load_test_network(model, tmp_path), ["activation:hidden", "gradient:hidden"], feeds)
    hidden, start = torch.tensor(hidden, dtype=torch.float64, requires_grad=True), int("UPPER" not in attribute)
    logits = functional.conv_transpose2d(hidden, get_weights(model)["w2"], stride=2)
    (expected,) = torch.autograd.grad(
        logits[..., start : start + 16, start : start + 16].flatten().logsumexp(0), hidden
    )
    np.testing.assert_allclose(gradient, expected, atol=1e-5)
