"""Files from other exporters give the same outputs as a canonical graph with the same weights."""

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantType
from support.graphs import (
    build_small_cnn,
    load_test_network,
    make_random_images,
    open_session,
    parse_model,
    quantize_model,
    run_network,
    save_model,
    to_channels_first,
)

from conceptrt.engine.runtime.gradient_check import check_gradient
from conceptrt.export import ModelError, export, load_network

OUTPUTS = ["logits", "activation:relu_1", "gradient:relu_1", "gradient:photos"]
IMAGES = make_random_images(16)
FIXED_BATCH = {"inputs": "float[1,3,16,16] x", "outputs": "float[1,4] y"}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return run_network(load_test_network(build_small_cnn(), tmp_path_factory.mktemp("reference")), OUTPUTS, IMAGES)


def assert_outputs_close(actual_outputs, expected_outputs, tolerance=1e-5):
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max(), strict=True)


def build_cnn_with_input_weights():
    model = build_small_cnn(opset=7)
    model.ir_version = 3
    for weight in model.graph.initializer:
        model.graph.input.append(onnx.helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims))
    return model


def build_cnn_with_constant_nodes():
    model = build_small_cnn(opset=11)
    for weight in model.graph.initializer:
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], [weight.name], value=weight))
    del model.graph.initializer[:]
    return model


def build_cnn_with_sparse_weights():
    model = build_small_cnn()
    for weight, find_indices in zip(list(model.graph.initializer), [np.flatnonzero, np.argwhere] * 3, strict=True):
        array = onnx.numpy_helper.to_array(weight)
        parts = (
            onnx.numpy_helper.from_array(array.ravel(), weight.name),
            onnx.numpy_helper.from_array(find_indices(array)),
        )
        model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, array.shape))
    del model.graph.initializer[:]
    return model


GRAPH_VARIANTS = {
    **{f"opset {opset}": lambda opset=opset: build_small_cnn(opset=opset) for opset in (7, 9, 13, 20, 22, 24)},
    "batch 1": lambda: build_small_cnn(**FIXED_BATCH),
    "batch 1 in a reshape": lambda: build_small_cnn(**FIXED_BATCH, flatten="flat = Reshape(pooled, n)", n=[1, 8]),
    "batch 1 beside -1": lambda: build_small_cnn(**FIXED_BATCH, flatten="flat = Reshape(pooled, n)", n=[1, -1]),
    "batch 1 in a reshape only": lambda: build_small_cnn(flatten="flat = Reshape(pooled, n)", n=[1, -1]),
    "batch 4": lambda: build_small_cnn(
        "float[4,3,16,16] x", "float[4,4] y", flatten="flat = Reshape(pooled, n)", n=[4, 8]
    ),
    "batch 1 in a slice": lambda: build_small_cnn(**FIXED_BATCH, middle="hidden = Slice(r1, a, b)", a=[0, 0], b=[1, 8]),
    "softmax": lambda: build_small_cnn(last="y = Softmax(scores)", opset=9),
    "softmax twice": lambda: build_small_cnn(last="p = Softmax(scores) q = Identity(p) y = Softmax(q)"),
    "log of softmax": lambda: build_small_cnn(last="p = Softmax(scores) y = Log(p)"),
    "decomposed softmax": lambda: build_small_cnn(
        last="m = ReduceMax<axes=[1]>(scores) d = Sub(scores, m) e = Exp(d) t = ReduceSum(e, a) y = Div(e, t)", a=[1]
    ),
    "four-axis softmax": lambda: build_small_cnn(
        outputs="float[N,4,1,1] y", last="u = Unsqueeze<axes=[2,3]>(scores) y = Softmax(u)", opset=7
    ),
    "dropout": lambda: build_small_cnn(middle="hidden, mask = Dropout<ratio=0.5>(r1)", opset=7),
    "weights as inputs": build_cnn_with_input_weights,
    "weights as nodes": build_cnn_with_constant_nodes,
    "channels last": lambda: build_small_cnn("float[N,16,16,3] x", first="image = Transpose<perm=[0,3,1,2]>(x)"),
    "features and labels as extra outputs": lambda: build_small_cnn(
        outputs="float[N,8,8,8] r2, int64[N,1] best, float[N,4] scores, float[N,4] y",
        last="y = Softmax(scores) best = ArgMax<axis=1>(y)",
    ),
    "label and confidence": lambda: build_small_cnn(
        outputs="int64[N,1] best, float[N,1] y",
        last="p = Softmax(scores) best = ArgMax<axis=1>(p) y = ReduceMax<axes=[1]>(p)",
    ),
    "confidence only": lambda: build_small_cnn(
        outputs="float[N] y", last="p = Softmax(scores) y = ReduceMax<axes=[1], keepdims=0>(p)"
    ),
    "confidence gathered": lambda: build_small_cnn(
        outputs="float[N,1] y", last="best = ArgMax<axis=1>(scores) y = GatherElements<axis=1>(scores, best)"
    ),
    "label only": lambda: build_small_cnn(outputs="int64[N,1] y", last="y = ArgMax<axis=1>(scores)"),
    "top three": lambda: build_small_cnn(
        outputs="float[N,3] y, int64[N,3] best", last="p = Softmax(scores) y, best = TopK(p, k)", k=[3]
    ),
    "sparse weights": build_cnn_with_sparse_weights,
    "a branch on shapes": lambda: build_small_cnn(
        middle="""s = Shape<start=1, end=2>(r1) single = Equal(s, one)
        hidden = If(single) <then_branch = a () => (n) { n = Neg(r1) },
                             else_branch = b () => (m) { m = Identity(r1) }>""",
        one=[1],
    ),
}


@pytest.mark.parametrize("variant", GRAPH_VARIANTS)
def test_graph_variant_preserves_outputs_before_and_after_export(variant, reference, tmp_path):
    network = load_test_network(GRAPH_VARIANTS[variant](), tmp_path)
    assert network.head == "softmax"
    assert_outputs_close(run_network(network, OUTPUTS, IMAGES), reference)
    exported = export(network.source, tmp_path / "exported.onnx", **network.options)
    onnx.checker.check_model(exported.source, full_check=True)
    assert_outputs_close(run_network(exported, OUTPUTS, IMAGES), reference)


@pytest.mark.parametrize("first", ["f = Cast<to=1>(t) image = Mul(f, step)", "image = DequantizeLinear(t, step)"])
def test_uint8_input_has_gradients_and_keeps_dtype_in_export(first, reference, tmp_path):
    model = build_small_cnn("uint8[N,16,16,3] x", first=f"t = Transpose<perm=[0,3,1,2]>(x) {first}", step=1 / 255)
    network = export(save_model(model, tmp_path), tmp_path / "exported.onnx", scale=1)
    assert_outputs_close(run_network(network, OUTPUTS, IMAGES), reference)
    assert_outputs_close(open_session(network.source).run(["logits"], {"x": IMAGES}), reference[:1])


def test_half_precision_is_computed_in_float32(reference, tmp_path):
    model = build_small_cnn("float16[N,3,16,16] x", "float16[N,4] y")
    for weight in model.graph.initializer:
        weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight).astype("f2"), weight.name))
    network = load_test_network(model, tmp_path)
    assert_outputs_close(run_network(network, OUTPUTS[:2], IMAGES), reference[:2], 2e-3)
    assert check_gradient(network, network.resolve_layer("relu_1")).outcome == "passed"


@pytest.mark.parametrize("activation_type", [QuantType.QUInt8, QuantType.QInt8])
@pytest.mark.parametrize("per_channel", [False, True])
def test_qdq_gradient_matches_float_model(activation_type, per_channel, reference, tmp_path):
    feeds = [{"x": to_channels_first(IMAGES)}]
    settings = {"activation_type": activation_type, "per_channel": per_channel, "reduce_range": True}
    path = quantize_model(save_model(build_small_cnn(), tmp_path), tmp_path / "int8.onnx", feeds, **settings)
    assert "Relu" not in {node.op_type for node in onnx.load(path).graph.node}
    network = load_network(path, cache_dir=None, scale="1/255")
    activation, gradient = run_network(
        network, ["activation:conv_1", "gradient:conv_1"], IMAGES, reference[0].argmax(1)
    )
    assert activation.min() == 0
    assert np.vdot(gradient, reference[2]) / np.linalg.norm(gradient) / np.linalg.norm(reference[2]) > 0.95
    assert network.has_rectifiers("conv_1")
    assert check_gradient(network, network.resolve_layer("conv_1")).outcome == "passed"


def test_saturated_quantized_logit_has_gradient(tmp_path):
    feeds = [{"x": to_channels_first(IMAGES)}]
    model = onnx.load(quantize_model(save_model(build_small_cnn(), tmp_path), tmp_path / "int8.onnx", feeds))
    (scale,) = (weight for weight in model.graph.initializer if weight.name == "scores_scale")
    scale.CopyFrom(onnx.numpy_helper.from_array(np.float32(1e-4), scale.name))
    logits, gradient = run_network(load_test_network(model, tmp_path), ["logits", "gradient:conv_2"], IMAGES)
    assert np.ptp(logits.max(1)) == 0
    assert gradient.any(axis=(1, 2, 3)).all()


@pytest.mark.parametrize("last", ["y = Sigmoid(scores)", "y = Squeeze(scores)"])
def test_single_logit_becomes_binary_head(last, tmp_path):
    model = build_small_cnn(outputs="y", last=last, classes=1)
    network = export(save_model(model, tmp_path), tmp_path / "out.onnx", scale="1/255", labels=["healthy", "ill"])
    (z,) = open_session(build_small_cnn(outputs="float[N,1] y", classes=1).SerializeToString()).run(
        None, {"x": to_channels_first(IMAGES)}
    )
    assert (network.head, network.labels) == ("binary", ("healthy", "ill"))
    assert_outputs_close(run_network(network, ["logits"], IMAGES), [np.hstack([-z, z])])
    negative, positive = (run_network(network, ["gradient:relu_1"], IMAGES, [k] * 16)[0] for k in (0, 1))
    np.testing.assert_array_equal(negative, -positive)


def test_trailing_sigmoid_becomes_multilabel_head(reference, tmp_path):
    network = export(
        save_model(build_small_cnn(last="y = Sigmoid(scores)"), tmp_path), tmp_path / "out.onnx", scale="1/255"
    )
    assert network.head == "multilabel"
    assert_outputs_close(run_network(network, OUTPUTS, IMAGES), reference)


@pytest.fixture
def two_output_model():
    return build_small_cnn(outputs="float[N,8] flat, float[N,4] y")


def test_ambiguous_output_is_rejected(two_output_model, tmp_path):
    with pytest.raises(ModelError, match=r'several outputs: flat .*, y .*`output="flat"`'):
        load_test_network(two_output_model, tmp_path)


@pytest.mark.parametrize("output", ["y", 1])
def test_output_is_selected_by_name_or_index(output, two_output_model, reference, tmp_path):
    network = load_test_network(two_output_model, tmp_path, output=output)
    assert_outputs_close(run_network(network, OUTPUTS, IMAGES), reference)


def test_unknown_output_is_rejected(two_output_model, tmp_path):
    with pytest.raises(ModelError, match="no output 'z'"):
        load_test_network(two_output_model, tmp_path, output="z")


def test_dynamic_image_size_requires_size_option(tmp_path):
    model = build_small_cnn("float[N,3,H,W] x")
    with pytest.raises(ModelError, match="`size=224`"):
        load_test_network(model, tmp_path)
    network = load_test_network(model, tmp_path, size="12x40")
    assert network.resolve_layer("relu_2").grid == (6, 20)
    assert run_network(network, ["gradient:relu_2"], make_random_images(2, (12, 40)))[0].shape == (2, 8, 6, 20)


def test_fixed_batch_class_token_is_broadcast(tmp_path):
    model = parse_model(
        """g (float[1,3,16,16] x) => (float[1,8] y) {
            c = Conv<strides=[4,4]>(x, w) r = Reshape(c, n) t = Transpose<perm=[0,2,1]>(r)
            tokens = Concat<axis=1>(token, t) s = Sin(tokens) y = ReduceMean<axes=[1], keepdims=0>(s)
        }""",
        w=(8, 3, 4, 4),
        n=[1, 8, 16],
        token=(1, 1, 8),
    )
    source_session = open_session(model.SerializeToString())
    expected = np.vstack([source_session.run(None, {"x": x[None]})[0] for x in to_channels_first(IMAGES)])
    assert_outputs_close(run_network(load_test_network(model, tmp_path), ["logits"], IMAGES), [expected])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (build_small_cnn(middle="m = ReduceMean<axes=[0]>(r1) hidden = Sub(r1, m)"), "mixes or drops the images"),
        (build_small_cnn("float[N,3,16,16] x, float[1] gain", middle="hidden = Mul(r1, gain)"), "needs 2: 'x', 'gain'"),
        (build_small_cnn("float[N,5,16,16] x", channel_count=5), "with 1 or 3 channels"),
        (build_small_cnn(outputs="float[N,8,8,8] r2"), r"where a classifier's is \[N, classes\]"),
        (build_small_cnn(outputs="int64[N,1] y", last="y = Cast<to=7>(scores)"), "not class scores"),
        (build_small_cnn(flatten="flat = Reshape(pooled, n)", n=[1, 9]), "doesn't fit"),
        (build_small_cnn(middle="hidden = Add(r1, missing)"), "missing is undefined"),
        (build_small_cnn(middle="hidden = Spindle(r1)", opset=9), "not part of ONNX .*: Spindle"),
        (build_small_cnn(outputs="float[N,1] y", last="y = ReduceMax<axes=[1]>(scores)"), "largest of several"),
        (build_small_cnn(middle="a = com.example.Fold(r1) hidden = com.example.Spindle(a)"), "Fold.*Spindle"),
    ],
)
def test_invalid_classifier_is_rejected(model, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        load_test_network(model, tmp_path)


THIRD_PARTY_OPTIONS = {
    "SqueezeNet_fp16": {"scale": 1, "mean": "104,117,123", "channels": "bgr", "labels": "imagenet"},
    "mnist": {"scale": "1/255"},
    "ImageClassifier": {"scale": "1/255", "mean": 0.5, "std": 0.5},
    "mobilenet_v2_0.35_128_tfs_channel_first": {"scale": "1/127.5", "mean": 1},
    "ch_ppocr_mobile_v2.0_cls_infer": {"scale": "1/255", "mean": 0.5, "std": 0.5, "size": "48x192"},
}


@pytest.mark.real
@pytest.mark.parametrize("name", THIRD_PARTY_OPTIONS)
def test_third_party_file_matches_source_and_passes_gradient_check(name, data, tmp_path):
    source = data / "onnx" / f"{name}.onnx"
    network = export(source, tmp_path / "exported.onnx", **THIRD_PARTY_OPTIONS[name])
    preprocessing = network.preprocessing
    images = np.repeat(make_random_images(16, preprocessing.size)[..., :1], 3, axis=-1)
    logits, _ = run_network(network, ["logits", f"gradient:{network.resolve_layer().name}"], images)

    original = open_session(source)
    (graph_input,) = original.get_inputs()
    inputs = (images[..., : len(preprocessing.mean)] * preprocessing.scale - preprocessing.mean) / preprocessing.std
    inputs = inputs.transpose(0, 3, 1, 2).astype("f2" if "16" in graph_input.type else "f4")
    expected = np.vstack([original.run(None, {graph_input.name: x[None]})[0].reshape(1, -1) for x in inputs])
    if np.allclose(expected.sum(1), 1, atol=0.01):
        logits = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
    np.testing.assert_allclose(logits, expected, atol=0.01)
    for layer in (network.resolve_layer(), network.layers[0]):
        assert check_gradient(network, layer).outcome == "passed"
