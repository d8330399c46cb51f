"""Winograd filtering gives the results of direct convolution."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.graphs import (
    load_test_network,
    make_random_images,
    open_session,
    parse_model,
    quantize_model,
    save_model,
    to_channels_first,
)

from conceptrt.engine import Model
from conceptrt.export import load_network
from conceptrt.export.passes import winograd
from conceptrt.export.passes.winograd import apply_winograd


def build_convolution(channel_count, filter_count, size, pads, bias, **attributes):
    output_size = [
        side + pad_before + pad_after - 2 for side, pad_before, pad_after in zip(size, pads[:2], pads[2:], strict=True)
    ]
    extra_attributes = "".join(f", {name}={value}" for name, value in attributes.items())
    text = f"""g (float[N,{channel_count},{size[0]},{size[1]}] x)
    => (float[N,{filter_count},{output_size[0]},{output_size[1]}] y) {{
        y = Conv<kernel_shape=[3,3], pads={list(pads)}{extra_attributes}>(x, w{", b" if bias else ""})
    }}"""
    return ir.from_proto(parse_model(text, 20, w=(filter_count, channel_count, 3, 3), b=(filter_count,)))


def build_wide_cnn():
    text = """cnn (float[N,3,16,16] x) => (float[N,4] y) {
        c1 = Conv<pads=[1,1,1,1]>(x, w1)
        r1 = Relu(c1)
        c2 = Conv<pads=[1,1,1,1]>(r1, w2, b2)
        r2 = Relu(c2)
        c3 = Conv(r2, w3)
        r3 = Relu(c3)
        pooled = GlobalAveragePool(r3)
        flat = Flatten(pooled)
        y = Gemm<transB=1>(flat, w4)
    }"""
    return parse_model(text, w1=(96, 3, 3, 3), w2=(128, 96, 3, 3), b2=(128,), w3=(100, 128, 3, 3), w4=(4, 100))


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.tuples(st.integers(1, 6), st.integers(1, 6)),
    st.tuples(st.integers(9, 20), st.integers(9, 20)),
    st.tuples(*[st.integers(0, 2)] * 4),
    st.booleans(),
    st.integers(1, 3),
)
def test_matches_torch_for_any_size_and_padding(channel_counts, size, pads, bias, batch_size):
    model = build_convolution(*channel_counts, size, pads, bias)
    w, b = (torch.tensor(model.graph.initializers[name].const_value.numpy()) for name in "wb")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(winograd, "_MIN_SAVING_RATIO", 0)
        assert apply_winograd(model)
    x = np.random.default_rng(0).normal(size=(batch_size, channel_counts[0], *size)).astype(np.float32)
    padded = torch.nn.functional.pad(torch.tensor(x), [pads[1], pads[3], pads[0], pads[2]])
    expected = torch.nn.functional.conv2d(padded, w, b if bias else None)
    (actual,) = open_session(ir.to_proto(model).SerializeToString()).run(None, {"x": x})
    np.testing.assert_allclose(actual, expected, atol=3e-5)


@pytest.mark.parametrize(
    ("channel_count", "side", "attributes"),
    [
        (32, 14, {}),
        (128, 4, {}),
        (128, 112, {}),
        (128, 14, {"strides": [2, 2]}),
        (128, 14, {"dilations": [2, 2]}),
        (128, 14, {"group": 2}),
    ],
)
def test_unprofitable_convolution_is_not_rewritten(channel_count, side, attributes):
    assert not apply_winograd(
        build_convolution(channel_count, channel_count, (side, side), (1, 1, 1, 1), True, **attributes)
    )


def test_forward_and_backward_convolutions_are_rewritten(tmp_path):
    graph = load_test_network(build_wide_cnn(), tmp_path).build_model(["gradient:relu_1"])
    original_count = sum(node.op_type == "Conv" for node in graph.graph)
    apply_winograd(graph)
    assert (original_count, sum(node.op_type == "Conv" for node in graph.graph)) == (5, 1)


WEIGHT_VIEWS = {
    "slice with default axes": ("w = Slice(stored, a, b)", (7, 6, 3, 3), {"a": [1, 2], "b": [5, 2**62]}),
    "strided slice": (
        "w = Slice(stored, a, b, axes, steps)",
        (4, 9, 3, 6),
        {"a": [1, -8], "b": [6, 99], "axes": [-1, 1], "steps": [2, 2]},
    ),
    "reversed slice": (
        "w = Slice(stored, a, b, axes, steps)",
        (8, 4, 5, 3),
        {"a": [99, 3], "b": [-99, 0], "axes": [0, 2], "steps": [-2, -1]},
    ),
    "slice with steps but no axes": (
        "w = Slice(stored, a, b, , steps)",
        (8, 4, 3, 3),
        {"a": [1], "b": [8], "steps": [2]},
    ),
    "reshape with 0 and -1": ("w = Reshape(stored, shape)", (4, 36), {"shape": [0, -1, 3, 3]}),
    "transpose from HWIO": ("w = Transpose<perm=[3,2,0,1]>(stored)", (3, 3, 4, 4), {}),
    "transpose without perm": ("w = Transpose(stored)", (3, 3, 4, 4), {}),
    "chain": (
        "t = Transpose(stored) s = Slice(t, a, b) r = Reshape(s, shape) w = Transpose<perm=[1,3,0,2]>(r)",
        (12, 15),
        {"a": [2], "b": [-1], "shape": [3, 4, -1, 4]},
    ),
}


@pytest.mark.parametrize("view", WEIGHT_VIEWS)
def test_weights_behind_slice_reshape_and_transpose_match_direct_convolution(view, monkeypatch):
    nodes, stored_shape, parameters = WEIGHT_VIEWS[view]
    text = (
        f"g (float[N,4,9,9] x) => (float[N,4,9,9] y) {{ {nodes} y = Conv<kernel_shape=[3,3], pads=[1,1,1,1]>(x, w) }}"
    )
    proto = parse_model(text, 20, stored=stored_shape, **parameters)
    feeds = {"x": np.random.default_rng(0).normal(size=(2, 4, 9, 9)).astype(np.float32)}
    (expected,) = open_session(proto.SerializeToString()).run(None, feeds)
    model = ir.from_proto(proto)
    monkeypatch.setattr(winograd, "_MIN_SAVING_RATIO", 0)
    assert apply_winograd(model)
    (actual,) = open_session(ir.to_proto(model).SerializeToString()).run(None, feeds)
    np.testing.assert_allclose(actual, expected, atol=3e-5, strict=True)


OUTPUTS = ["logits", "activation:relu_2", "gradient:relu_1"]


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    return Model(save_model(build_wide_cnn(), tmp_path_factory.mktemp("wide")), device="cpu", scale="1/255")


def compute_outputs(model, images, **options):
    rows = [row for _, row in model.stream_outputs(images, OUTPUTS, **options)]
    return {name: np.array([row[name] for row in rows]) for name in OUTPUTS}


def test_model_outputs_match_direct_convolution(wide_model):
    images = make_random_images(5)
    actual, expected = compute_outputs(wide_model, images), compute_outputs(wide_model, images, quick_start=True)
    for name in OUTPUTS:
        tolerance = 1e-2 if "gradient" in name else 1e-5
        assert np.linalg.norm(actual[name] - expected[name]) < tolerance * np.linalg.norm(expected[name])


def test_model_outputs_are_independent_of_batch_size(wide_model):
    images = make_random_images(5)
    single, batched = compute_outputs(wide_model, images[3:4]), compute_outputs(wide_model, images)
    np.testing.assert_array_equal(single["activation:relu_2"][0], batched["activation:relu_2"][3])


def test_quantized_convolutions_are_not_rewritten(tmp_path):
    feeds = [{"x": to_channels_first(make_random_images())}]
    file = quantize_model(save_model(build_wide_cnn(), tmp_path), tmp_path / "int8.onnx", feeds)
    assert not apply_winograd(load_network(file, cache_dir=None, scale="1/255").build_model(["logits"]))


@pytest.mark.real
@pytest.mark.parametrize("name", ["resnet50.tv_in1k", "inception_v3.tv_in1k"])
def test_pretrained_model_preserves_logits_and_gradients(name, data):
    model = Model(f"timm:{name}", device="cpu")
    files = sorted((data / "classes/n02391049").iterdir())[:8]
    # A single image runs without Winograd filtering.
    for compute, min_cosine in ((model.predict, 1 - 1e-6), (model.gradients, 0.999)):
        a, b = compute(files)[0].astype(float), compute(files[0])[0].astype(float)
        assert not np.array_equal(a, b)
        assert np.vdot(a, b) > min_cosine * np.linalg.norm(a) * np.linalg.norm(b)
