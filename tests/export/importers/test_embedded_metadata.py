"""Labels and preprocessing that other tools embed in an .onnx file."""

import onnx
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

from conceptrt.export import ModelError, load_network


@pytest.fixture
def windows_ml_model():
    model = build_small_cnn(last="p = Softmax(scores)")
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    zip_map = onnx.helper.make_node("ZipMap", ["p"], ["y"], domain="ai.onnx.ml", classlabels_strings=list("dcba"))
    model.graph.node.append(zip_map)
    map_type = onnx.helper.make_map_type_proto(onnx.TensorProto.STRING, onnx.helper.make_tensor_type_proto(1, []))
    model.graph.output[0].type.CopyFrom(onnx.helper.make_sequence_type_proto(map_type))
    metadata = {"Image.BitmapPixelFormat": "Bgr8", "Image.NominalPixelRange": "Normalized_0_1"}
    onnx.helper.set_model_props(model, metadata)
    return model


def test_windows_ml_metadata_sets_labels_channels_and_scale(windows_ml_model, tmp_path):
    path, images = save_model(windows_ml_model, tmp_path), make_random_images(4)
    network = load_network(path, cache_dir=None)
    (logits,) = run_network(network, ["logits"], images)
    (expected_rows,) = open_session(path).run(None, {"x": to_channels_first(images[..., ::-1])})
    for row, expected in zip(logits, expected_rows, strict=True):
        assert dict(zip(network.labels, special.softmax(row), strict=True)) == pytest.approx(expected)


def test_mean_option_discards_embedded_scale(windows_ml_model, tmp_path):
    network = load_network(save_model(windows_ml_model, tmp_path), cache_dir=None, mean=1)
    with pytest.raises(ModelError, match="--channels bgr\n"):
        _ = network.preprocessing


def test_options_override_embedded_metadata(windows_ml_model, tmp_path):
    network = load_test_network(windows_ml_model, tmp_path, scale=1, channels="rgb", labels=list("wxyz"))
    assert (network.preprocessing.scale, network.preprocessing.channels, network.labels[0]) == (1, "rgb", "w")


def test_ultralytics_metadata_sets_labels_size_and_crop(tmp_path):
    model = build_small_cnn("float[N,3,H,W] x")
    metadata = {"task": "classify", "imgsz": "[24, 32]", "names": "{1: 'bee', 0: 'ant', 2: 'fly', 3: \"it's\"}"}
    onnx.helper.set_model_props(model, metadata | {"classes": "4", "labels": "see the paper"})
    network = load_test_network(model, tmp_path)
    assert network.labels == ("ant", "bee", "fly", "it's")
    assert (network.preprocessing.size, network.preprocessing.resize) == ((24, 32), "crop")
