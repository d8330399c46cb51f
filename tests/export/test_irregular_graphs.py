"""Graphs with a flat input, MXNet's operator conventions, random operators or damaged tensors."""

import numpy as np
import onnx
import pytest
from support.graphs import (
    build_small_cnn,
    load_test_network,
    make_random_images,
    open_session,
    run_network,
    save_model,
    to_channels_first,
)

from conceptrt.engine import Model
from conceptrt.export import ModelError, export

IMAGES = make_random_images()
CHANNEL_VALUES = np.linspace(0.1, 0.9, 8, dtype=np.float32)


def run_source(model, inputs):
    return open_session(model.SerializeToString()).run(None, {"x": inputs})[0]


def assert_logits_match(model, expected, directory, images=IMAGES):
    imported = Model(save_model(model, directory), device="cpu", scale="1/255")
    np.testing.assert_allclose(imported.predict(images), expected, atol=1e-5)
    assert imported.check_gradient(imported.network.resolve_layer()).outcome == "passed"


@pytest.mark.parametrize(
    ("first", "shape", "is_channels_last"),
    [
        ("image = Reshape(x, shape)", [-1, 3, 12, 16], False),
        ("image = Reshape(x, shape)", [0, 3, -1, 16], False),
        (
            "half = Mul(x, factor) grid = Reshape(half, shape) image = Transpose<perm=[0,3,1,2]>(grid)",
            [-1, 12, 16, 3],
            True,
        ),
        ("n = Shape<end=1>(x) target = Concat<axis=0>(n, shape) image = Reshape(x, target)", [3, 12, 16], False),
    ],
)
def test_flat_input_is_read_in_the_shape_of_its_reshape(first, shape, is_channels_last, tmp_path):
    model = build_small_cnn("float[N,576] x", first=first, shape=shape, factor=0.5)
    images = make_random_images(size=(12, 16))
    inputs = images / np.float32(255) if is_channels_last else to_channels_first(images)
    expected = run_source(model, inputs.reshape(3, -1))
    assert_logits_match(model, expected, tmp_path, images)
    exported = export(tmp_path / "model.onnx", tmp_path / "exported.onnx", scale="1/255")
    assert exported.resolve_layer().grid == (6, 8)
    np.testing.assert_allclose(run_network(exported, ["logits"], images)[0], expected, atol=1e-5)


def test_flat_input_without_reshape_is_rejected_with_next_step(tmp_path):
    model = build_small_cnn(
        "float[N,5] x", first="wide = MatMul(x, w) image = Reshape(wide, s)", w=(5, 48), s=[-1, 3, 4, 4]
    )
    with pytest.raises(ModelError, match=r"no Reshape .* Export it with an input of shape"):
        load_test_network(model, tmp_path)


def test_batch_normalization_with_spatial_0_and_vectors_is_per_channel(tmp_path):
    mxnet, standard = (
        build_small_cnn(
            middle=f"hidden = BatchNormalization<spatial={spatial}>(r1, p, p, p, p)", opset=7, p=CHANNEL_VALUES
        )
        for spatial in (0, 1)
    )
    assert_logits_match(mxnet, run_source(standard, to_channels_first(IMAGES)), tmp_path)


def test_prelu_slopes_are_per_channel_if_one_fits_only_that_axis(tmp_path):
    middle = """wide = PRelu(c1, slope)
        narrow = AveragePool<kernel_shape=[2,2], strides=[2,2]>(wide)
        hidden = PRelu(narrow, slope)"""  # its width equals its channel count
    mxnet, standard = (
        build_small_cnn(middle=middle, opset=9, slope=CHANNEL_VALUES.reshape(shape)) for shape in ((8,), (8, 1, 1))
    )
    assert_logits_match(mxnet, run_source(standard, to_channels_first(IMAGES)), tmp_path)


def test_prelu_slope_that_fits_the_last_axis_follows_the_standard(tmp_path):
    model = build_small_cnn("float[N,3,8,8] x", middle="hidden = PRelu(c1, slope)", slope=CHANNEL_VALUES)
    images = make_random_images(size=(8, 8))
    assert_logits_match(model, run_source(model, to_channels_first(images)), tmp_path, images)


@pytest.mark.parametrize(
    ("middle", "name"),
    [
        ("noise = RandomNormalLike(r1) hidden = Add(r1, noise)", "RandomNormalLike"),
        ("noise = RandomUniform<shape=[8,1,1]>() hidden = Mul(r1, noise)", "RandomUniform"),
        ("p = Sigmoid(r1) mask = Bernoulli(p) hidden = Mul(r1, mask)", "Bernoulli"),
        ("hidden = Dropout(r1, ratio, training)", "Dropout in training mode"),
    ],
)
def test_random_operator_is_rejected_by_name(middle, name, tmp_path):
    with pytest.raises(ModelError, match=rf"draws random numbers \({name}\)"):
        load_test_network(build_small_cnn(middle=middle, ratio=0.2, training=True), tmp_path)


def test_random_operator_outside_the_logits_is_ignored(tmp_path):
    model = build_small_cnn(
        outputs="float[N,4] logits, float[N,4] sample",
        last="logits = Identity(scores) sample = RandomNormalLike(scores)",
    )
    assert_logits_match(model, run_source(model, to_channels_first(IMAGES)), tmp_path)


@pytest.mark.parametrize("data", [{"raw_data": bytes(12)}, {"raw_data": bytes(33)}, {"float_data": [1.0] * 9}])
def test_inline_tensor_of_wrong_length_is_rejected_by_name(data, tmp_path):
    model = build_small_cnn()
    model.graph.initializer[1].CopyFrom(onnx.TensorProto(name="b1", dims=[8], data_type=1, **data))
    with pytest.raises(ModelError, match=r"is damaged: the data of its tensor 'b1'"):
        load_test_network(model, tmp_path)
