"""Resizing, cropping and normalization of a model's input."""

import shlex

import numpy as np
import pytest
from PIL import Image
from support.graphs import build_small_cnn, load_test_network, make_random_images, open_session, run_network, save_model

from conceptrt.engine.data.resizing import resize_to_input
from conceptrt.export import ModelError, Preprocessing, export, load_network


@pytest.fixture(scope="module")
def cropping_network(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cropping")
    return load_test_network(build_small_cnn(), directory, crop_pct="16/20", interpolation="bilinear")


@pytest.fixture(scope="module")
def cropping_export(cropping_network, tmp_path_factory):
    return export(cropping_network.source, tmp_path_factory.mktemp("export") / "out.onnx", **cropping_network.options)


def test_export_preserves_resize_options(cropping_network, cropping_export):
    assert cropping_export.preprocessing == cropping_network.preprocessing


def test_cropped_fraction_depends_on_aspect_ratio(cropping_export):
    assert cropping_export.preprocessing.unseen_share_of((16, 16)) == pytest.approx(1 - 0.8**2)
    assert cropping_export.preprocessing.unseen_share_of((100, 200)) == pytest.approx(1 - 0.8 * 0.4)


def test_summary_describes_crop(cropping_export):
    expected = "cover 20 × 20 (bilinear) and the central 16 × 16 is kept, which hides 51%"
    assert expected in str(cropping_export.preprocessing)


def test_resize_option_resets_all_stored_resize_options(cropping_export):
    preprocessing = load_network(cropping_export.source, cache_dir=None, resize="stretch").preprocessing
    assert preprocessing == Preprocessing((16, 16), 1 / 255, (0, 0, 0), (1, 1, 1))
    assert preprocessing.unseen_share_of((100, 200)) == 0


def test_reduced_decoding_does_not_shift_image():
    image = Image.new("RGB", (65, 65))
    image.paste("white", (48, 0, 65, 65))
    preprocessing = Preprocessing((8, 8), 1, (0,), (1,), interpolation="bilinear")
    full_size, reduced = (
        resize_to_input(variant, (65, 65), preprocessing)[0].astype(int) for variant in (image, image.reduce(4))
    )
    assert np.abs(full_size - reduced).max() < 12


@pytest.mark.parametrize(
    ("shape", "first", "channels"),
    [
        ("3,16,16", "image = Identity(x)", "rgb"),
        ("3,16,16", "image = Identity(x)", "bgr"),
        ("3,16,16", "image = Identity(x)", "gray"),
        ("1,16,16", "image = Identity(x)", "gray"),
        ("16,16,3", "image = Transpose<perm=[0,3,1,2]>(x)", "bgr"),
        ("16,16,1", "image = Transpose<perm=[0,3,1,2]>(x)", "gray"),
        ("16,16", "image = Unsqueeze(x, axes)", "gray"),
    ],
)
def test_graph_preprocessing_matches_numpy(shape, first, channels, tmp_path):
    channel_count = 3 if "3" in shape else 1
    model = build_small_cnn(f"float[N,{shape}] x", first=first, channel_count=channel_count, axes=[1])
    mean, std = [0.4, 0.5, 0.6][:channel_count], [0.1, 0.2, 0.3][:channel_count]
    network = load_test_network(model, tmp_path, scale=0.01, mean=mean, std=std, channels=channels)
    images = make_random_images()
    pixels = {"rgb": images, "bgr": images[..., ::-1], "gray": images @ [[0.299], [0.587], [0.114]]}[channels]
    x = ((pixels * 0.01 - mean) / std).astype(np.float32)
    x = x.transpose(0, 3, 1, 2) if "Identity" in first else x[..., 0] if "Unsqueeze" in first else x
    (expected,) = open_session(model.SerializeToString()).run(None, {"x": x})

    logits, gradient = run_network(network, ["logits", "gradient:photos"], images, [0, 0, 0])
    np.testing.assert_allclose(logits, expected, atol=1e-4)
    step = np.sign(gradient) * np.float32(0.05)
    increased, decreased = (run_network(network, ["logits"], images + sign * step)[0][:, 0] for sign in (1, -1))
    np.testing.assert_allclose((increased - decreased) / 2, (gradient * step).sum((1, 2, 3)), rtol=0.05)


def test_missing_preprocessing_error_suggests_valid_command(tmp_path):
    source = save_model(build_small_cnn("float[N,3,H,W] x"), tmp_path, "my model.onnx")
    network = load_network(source, cache_dir=None, size=16)
    assert network.resolve_layer().name == "relu_2"
    with pytest.raises(ModelError, match="a guess") as error:
        network.build_graph(["logits"])
    (command,) = (line for line in str(error.value).splitlines() if "conceptrt export" in line)
    _, _, model, _, output, *arguments = shlex.split(command)
    options = {flag.removeprefix("--"): value for flag, value in zip(arguments[::2], arguments[1::2], strict=True)}
    assert export(model, tmp_path / output, **options).preprocessing.scale == 1 / 255
