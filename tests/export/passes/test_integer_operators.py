"""For each ONNX Runtime quantization scheme, logits match the file and gradients match the float model."""

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic
from support.architectures import compute_cosine
from support.graphs import (
    build_small_cnn,
    load_test_network,
    make_random_images,
    open_session,
    quantize_model,
    run_network,
    save_model,
    to_channels_first,
)

from conceptrt.engine.runtime.gradient_check import check_gradient
from conceptrt.export import ModelError, export, load_network

IMAGES = make_random_images(16)
RESIDUAL_BLOCK = """p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r1) c = Conv<pads=[1,1,1,1]>(p, w) a = Add(p, c)
    s = Sigmoid(a) m = Mul(a, s) l = LeakyRelu(p) j = Concat<axis=2>(m, l) hidden = Pad(j, pads)"""
QOPERATOR_SETTINGS = {"quant_format": QuantFormat.QOperator, "activation_type": QuantType.QUInt8, "reduce_range": True}
INT16_SETTINGS = {"activation_type": QuantType.QUInt16, "weight_type": QuantType.QInt16}
STATIC_SCHEMES = {
    "operators": (17, QOPERATOR_SETTINGS, "QLinearAdd"),
    "operators at opset 11": (11, QOPERATOR_SETTINGS, "QLinearConv"),
    "operators per channel": (13, QOPERATOR_SETTINGS | {"per_channel": True}, "QGemm"),
    "16 bits": (17, INT16_SETTINGS | {"extra_options": {"UseQDQContribOps": True}}, "QuantizeLinear"),
    "16 bits at opset 21": (21, INT16_SETTINGS, "QuantizeLinear"),
}


def build_residual_cnn(opset, last="y = Identity(scores)"):
    return build_small_cnn(middle=RESIDUAL_BLOCK, last=last, opset=opset, w=(8, 8, 3, 3), pads=[0, 0, 1, 1, 0, 0, 0, 1])


def check_quantized_export(path, operator, directory):
    """Check the gradients of the export of `path`. Return its logits and the output of the source file."""
    assert operator in {node.op_type for node in onnx.load(path).graph.node}
    network = export(path, directory / "exported.onnx", scale="1/255")
    logits, gradient = run_network(network, ["logits", "gradient:photos"], IMAGES, [0] * 16)
    (expected,) = run_network(
        load_test_network(build_residual_cnn(17), directory), ["gradient:photos"], IMAGES, [0] * 16
    )
    assert compute_cosine(gradient, expected) > 0.9
    assert check_gradient(network, network.resolve_layer("conv_1")).outcome == "passed"
    return logits, open_session(path).run(None, {"x": to_channels_first(IMAGES)})[0]


@pytest.mark.parametrize("scheme", STATIC_SCHEMES)
def test_static_quantization_preserves_logits(scheme, tmp_path):
    opset, settings, operator = STATIC_SCHEMES[scheme]
    feeds = [{"x": to_channels_first(IMAGES)}]
    path = quantize_model(
        save_model(build_residual_cnn(opset), tmp_path), tmp_path / "quantized.onnx", feeds, **settings
    )
    logits, expected = check_quantized_export(path, operator, tmp_path)
    np.testing.assert_allclose(logits, expected, atol=0.01 * np.ptp(expected))


def test_integer_softmax_is_removed(tmp_path):
    source, feeds = (
        save_model(build_residual_cnn(17, "y = Softmax(scores)"), tmp_path),
        [{"x": to_channels_first(IMAGES)}],
    )
    path = quantize_model(source, tmp_path / "quantized.onnx", feeds, **QOPERATOR_SETTINGS)
    logits, expected = check_quantized_export(path, "QLinearSoftmax", tmp_path)
    np.testing.assert_allclose(np.exp(logits) / np.exp(logits).sum(1, keepdims=True), expected, atol=0.01)


def test_inaccurate_float_copy_is_rejected(tmp_path):
    # One unused channel dominates the range, so the channels that the model reads round to zero.
    gain = np.float32([1e5, *[1] * 7])[:, None, None]
    model = build_small_cnn(middle="hidden = Mul(r1, gain)", last="y = Sub(scores, b3)", gain=gain)
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    for name, factor in (("w2", gain == 1), ("b2", 0)):
        array = (onnx.numpy_helper.to_array(weights[name]) * factor).astype(np.float32)
        weights[name].CopyFrom(onnx.numpy_helper.from_array(array, name))
    quantize_dynamic(save_model(model, tmp_path), tmp_path / "quantized.onnx", weight_type=QuantType.QUInt8)
    with pytest.raises(ModelError, match="Audit the float model that it was quantized from"):
        load_network(tmp_path / "quantized.onnx", cache_dir=None, scale="1/255")


@pytest.mark.parametrize("per_channel", [False, True])
def test_dynamic_quantization_uses_float_copy(per_channel, tmp_path):
    path = tmp_path / "quantized.onnx"
    quantize_dynamic(
        save_model(build_residual_cnn(17), tmp_path), path, weight_type=QuantType.QUInt8, per_channel=per_channel
    )
    logits, expected = check_quantized_export(path, "ConvInteger", tmp_path)
    np.testing.assert_allclose(logits, expected, atol=0.01 * np.ptp(expected))
