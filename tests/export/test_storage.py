"""Reading and writing .onnx files and their external data."""

import hashlib

import numpy as np
import onnx
import pytest
from support.graphs import (
    build_small_cnn,
    load_test_network,
    make_random_images,
    open_session,
    parse_model,
    run_network,
    save_model,
    to_channels_first,
)

from conceptrt.export import ModelError, export, load_network, storage

OUTPUTS = ["logits", "gradient:relu_1"]
IMAGES = make_random_images()


def save_with_external_data(directory, model=None):
    directory.mkdir(exist_ok=True)
    path = directory / "model.onnx"
    onnx.save(
        model or build_small_cnn(opset=11), path, save_as_external_data=True, location="weights", size_threshold=0
    )
    return path


def set_data_location(path, location):
    model = onnx.load(path, load_external_data=False)
    for weight in model.graph.initializer:
        next(entry for entry in weight.external_data if entry.key == "location").value = str(location)
    path.write_bytes(model.SerializeToString())


def test_external_data_is_loaded_and_inlined_in_export(tmp_path):
    expected = run_network(load_test_network(build_small_cnn(), tmp_path), OUTPUTS, IMAGES)
    source = save_with_external_data(tmp_path / "external")
    external_outputs = run_network(load_network(source, cache_dir=None, scale="1/255"), OUTPUTS, IMAGES)
    export(source, tmp_path / "inline.onnx", scale="1/255")
    source.with_name("weights").unlink()
    inline_outputs = run_network(load_network(tmp_path / "inline.onnx", cache_dir=None), OUTPUTS, IMAGES)
    np.testing.assert_equal(external_outputs, expected)
    np.testing.assert_equal(inline_outputs, expected)


def test_hash_is_sha256_of_file(tmp_path):
    inline_path = save_model(build_small_cnn(), tmp_path)
    assert load_network(inline_path, cache_dir=None).sha256 == hashlib.sha256(inline_path.read_bytes()).hexdigest()


def test_hash_covers_external_data(tmp_path):
    source = save_with_external_data(tmp_path / "external")
    original_hash = load_network(source, cache_dir=None).sha256
    source.with_name("weights").write_bytes(bytes(source.with_name("weights").stat().st_size))
    assert load_network(source, cache_dir=None).sha256 != original_hash


@pytest.mark.parametrize("reference_type", ["parent", "absolute", "link"])
def test_external_data_outside_model_directory_is_rejected(reference_type, tmp_path):
    source = save_with_external_data(tmp_path / "inner")
    outside_path = source.with_name("weights").rename(tmp_path / "weights")
    if reference_type == "link":
        source.with_name("weights").symlink_to(outside_path)
    else:
        set_data_location(source, "../weights" if reference_type == "parent" else outside_path)
    with pytest.raises(ModelError, match="outside its own directory"):
        load_network(source, cache_dir=None)


def test_truncated_external_data_is_rejected(tmp_path):
    source = save_with_external_data(tmp_path)
    source.with_name("weights").write_bytes(b"short")
    with pytest.raises(ModelError, match="cut short"):
        load_network(source, cache_dir=None)


def test_missing_external_data_is_rejected(tmp_path):
    source = save_with_external_data(tmp_path)
    source.with_name("weights").unlink()
    with pytest.raises(ModelError, match="weights, which is missing"):
        load_network(source, cache_dir=None)


def test_model_over_protobuf_limit_uses_external_data(tmp_path, monkeypatch):
    expected = run_network(load_test_network(build_small_cnn(), tmp_path), OUTPUTS, IMAGES)
    monkeypatch.setattr(storage, "MAX_PROTO_BYTES", 1000)
    monkeypatch.setattr(storage, "_MAX_INLINE_BYTES", 500)
    network = export(tmp_path / "model.onnx", tmp_path / "large" / "model.onnx", scale="1/255")
    assert len(list((tmp_path / "large").glob("model.onnx.*.data"))) == 1
    assert len(network.build_graph(OUTPUTS).weights) == 2
    np.testing.assert_equal(run_network(network, OUTPUTS, IMAGES), expected)
    (logits,) = open_session(network.source).run(["logits"], {"x": to_channels_first(IMAGES)})
    np.testing.assert_allclose(logits, expected[0], atol=1e-6)


@pytest.mark.real
def test_model_over_two_gigabytes_is_exported_and_runs(tmp_path):
    model = parse_model(
        """g (float[1,3,96,96] x) => (float[1,4] y) {
            c = Conv(x, w1) r = Relu(c) f = Reshape(r, n) a = MatMul(f, w2) b = MatMul(f, w3)
            s = Add(a, b) y = MatMul(s, w4)
        }""",
        11,
        w1=(4, 3, 1, 1),
        n=[1, -1],
        w4=(7400, 4),
    )
    for name in ("w2", "w3"):
        np.full((4 * 96 * 96, 7400), 2.0**-10, np.float32).tofile(tmp_path / name)
        weight = model.graph.initializer.add(name=name, data_type=1, dims=[4 * 96 * 96, 7400], data_location=1)
        weight.external_data.add(key="location", value=name)
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    network = export(tmp_path / "model.onnx", tmp_path / "out" / "model.onnx", scale="1/255")
    (gradient,) = run_network(network, ["gradient:relu_1"], make_random_images(2, (96, 96)), [1, 1])
    w4 = onnx.numpy_helper.to_array(model.graph.initializer[2])
    np.testing.assert_allclose(gradient, w4[:, 1].sum() * 2.0**-9, rtol=1e-3)


@pytest.mark.parametrize(
    "content", [b"", b"PK\x03\x04 a zip of torch weights", build_small_cnn().SerializeToString()[:900]]
)
def test_invalid_onnx_file_is_rejected(content, tmp_path):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(ModelError, match="is not an ONNX model"):
        load_network(tmp_path / "model.onnx", cache_dir=None)
