"""A normalized graph has the logits and the head type of its source file."""

import numpy as np
import pytest
from scipy import special
from support.graphs import (
    build_small_cnn,
    load_test_network,
    make_random_images,
    open_session,
    run_network,
    save_model,
    to_channels_first,
)

from conceptrt.export import ModelError, export
from conceptrt.export.passes import opset

IMAGES = make_random_images(4)


def run_source(model, inputs=None):
    return open_session(model.SerializeToString()).run(
        None, {"x": to_channels_first(IMAGES) if inputs is None else inputs}
    )[0]


def compute_logits(network):
    return run_network(network, ["logits"], IMAGES)[0]


def build_resize_cnn(operator, mode, version, factor):
    scales = np.array([1, 1, factor, factor], np.float32)
    if version < 9:
        return build_small_cnn(middle=f'hidden = Upsample<mode="{mode}", scales={scales.tolist()}>(r1)', opset=version)
    return build_small_cnn(middle=f'hidden = {operator}<mode="{mode}">(r1, s)', opset=version, s=scales)


@pytest.mark.parametrize("mode", ["linear", "nearest"])
@pytest.mark.parametrize(
    ("operator", "version", "factor"),
    [("Upsample", 7, 2), ("Upsample", 9, 1.5), ("Resize", 10, 2), ("Resize", 10, 0.4)],
)
def test_legacy_resize_preserves_logits(operator, version, factor, mode, tmp_path):
    model = build_resize_cnn(operator, mode, version, factor)
    np.testing.assert_allclose(compute_logits(load_test_network(model, tmp_path)), run_source(model), atol=1e-5)


def test_verification_detects_incorrect_pass(tmp_path, monkeypatch):
    def set_incorrect_mode(node):
        opset.set_attributes(node, coordinate_transformation_mode="half_pixel")

    monkeypatch.setattr(opset, "restore_legacy_resize", set_incorrect_mode)
    with pytest.raises(ModelError, match="off those that ONNX Runtime gives for the untouched model"):
        load_test_network(build_resize_cnn("Resize", "linear", 10, 0.25), tmp_path)


def test_image_scaler_is_decomposed(tmp_path):
    model = build_small_cnn(first="image = ImageScaler<scale=0.5, bias=[-1.0, 0.0, 1.0]>(x)", opset=7)
    expected = run_source(build_small_cnn(), to_channels_first(IMAGES) / 2 + np.float32([-1, 0, 1])[:, None, None])
    np.testing.assert_allclose(compute_logits(load_test_network(model, tmp_path)), expected, atol=1e-5)


def test_erfc_is_decomposed_and_differentiable(tmp_path):
    outputs = ["logits", "gradient:photos"]
    actual = run_network(
        load_test_network(build_small_cnn(first="image = Erfc(x)", opset=15), tmp_path), outputs, IMAGES
    )
    inputs = special.erfc(to_channels_first(IMAGES))
    np.testing.assert_allclose(actual[0], run_source(build_small_cnn(), inputs), atol=1e-5)
    reference = load_test_network(build_small_cnn(), tmp_path, scale=1)
    (reference_gradient,) = run_network(reference, outputs[1:], np.ascontiguousarray(inputs.transpose(0, 2, 3, 1)))
    slope = -2 / np.sqrt(np.pi) * np.exp(-((IMAGES / 255) ** 2)) / 255
    np.testing.assert_allclose(actual[1], reference_gradient * slope, atol=1e-8)


SECOND_MEMBER = "c3 = Conv(image, w4) r3 = Relu(c3) g = GlobalMaxPool(r3) f = Flatten(g) z = MatMul(f, w5) "


@pytest.mark.parametrize(
    ("last", "head"),
    [
        ("p = Softmax(scores) q = Softmax(z) y = Mean(p, q)", "softmax"),
        ("p = Softmax(scores) q = Softmax(z) y = Add(p, q)", "softmax"),
        ("p = Softmax(scores) q = Softmax(z) s = Mul(p, half) t = Mul(q, half) y = Add(s, t)", "softmax"),
        ("p = Sigmoid(scores) q = Sigmoid(z) y = Mean(p, q)", "multilabel"),
    ],
)
def test_ensemble_is_detected_and_converted_to_logits(last, head, tmp_path):
    model = build_small_cnn(last=SECOND_MEMBER + last, w4=(8, 3, 3, 3), w5=(8, 4), half=0.5)
    network = export(save_model(model, tmp_path), tmp_path / "out.onnx", scale="1/255")
    expected = run_source(model)
    assert network.head == head
    if head == "softmax":
        actual, expected = special.softmax(compute_logits(network), 1), expected / expected.sum(1, keepdims=True)
    else:
        actual = special.expit(compute_logits(network))
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert "only one member of an ensemble" in network.get_caveat(network.resolve_layer())


@pytest.mark.parametrize(
    "last",
    [
        "n = Neg(scores) e = Exp(n) d = Add(e, one) y = Reciprocal(d)",
        "h = Mul(scores, half) t = Tanh(h) u = Add(t, one) y = Mul(u, half)",
    ],
)
def test_decomposed_sigmoid_is_converted_to_logit(last, tmp_path):
    network = load_test_network(
        build_small_cnn(outputs="float[N,1] y", last=last, classes=1, one=1.0, half=0.5), tmp_path
    )
    expected = run_source(build_small_cnn(outputs="float[N,1] y", classes=1))
    np.testing.assert_allclose(compute_logits(network), np.hstack([-expected, expected]), atol=1e-5)


@pytest.mark.parametrize("last", ["y = Abs(scores)", "a = Abs(scores) s = Sigmoid(a) y = Mul(a, s)"])
def test_logits_in_unit_interval_are_not_converted(last, tmp_path):
    model = build_small_cnn(middle="c = Conv(image, w) hidden = Add(r1, c)", last=last, w=(8, 3, 1, 1))
    network = load_test_network(model, tmp_path)
    np.testing.assert_allclose(compute_logits(network), run_source(model), atol=1e-5)
    assert network.head == "softmax"
    assert not any(map(network.get_caveat, network.layers))  # its two stems merge before the head
