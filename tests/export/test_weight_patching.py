"""A model with a new last layer keeps its inputs and outputs, and matches torch with the same head."""

import shutil
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import timm
import torch
from safetensors.torch import load_file
from support.graphs import build_small_cnn, load_test_network, open_session

from conceptrt.engine import Model
from conceptrt.engine.repairs.files import RepairFiles
from conceptrt.engine.repairs.refitting import apply_last_layer
from conceptrt.engine.results.run_writer import open_run
from conceptrt.export import export
from conceptrt.export.last_layer import LinearParameters

RNG = np.random.default_rng(0)


def write_perturbed_head(network, directory):
    """Write `network` with noise added to its last layer. Return the files and that layer's parameters."""
    original = network.find_last_layers()[0].parameters
    perturbed = (
        None if x is None else x + RNG.normal(0, 0.1, x.shape).astype(np.float32) for x in vars(original).values()
    )
    parameters = LinearParameters(*perturbed)
    with open_run(directory / "out", "repair") as writer:
        paths = RepairFiles(writer, network, [network.resolve_layer().name]).stage_model((parameters,))
        model_path, head_path = (shutil.copy(path, directory / f"patched-{path.name}") for path in paths)
    return SimpleNamespace(model_path=model_path, head_path=head_path), parameters


def read_signature(path):
    session = open_session(str(path))
    return [[(x.name, x.type, len(x.shape)) for x in ports] for ports in (session.get_inputs(), session.get_outputs())]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("test_resnet", {"num_classes": 5}),
        ("test_vit", {"num_classes": 5, "img_size": 32}),
        ("test_resnet", {"num_classes": 1}),
    ],
    ids=["cnn", "vit", "single-logit"],
)
def test_patched_export_matches_torch_with_saved_head(name, options, tmp_path):
    module = timm.create_model(name, **options).eval()
    network = export(module, source := tmp_path / "model.onnx", size=32, cache_dir=None)
    source_bytes = source.read_bytes()
    files, _ = write_perturbed_head(network, tmp_path)
    assert not module.load_state_dict(load_file(files.head_path), strict=False).unexpected_keys
    session, images = open_session(str(files.model_path)), torch.randn(3, 3, 32, 32)
    (logits,) = session.run(["logits"], {session.get_inputs()[0].name: images.numpy()})
    np.testing.assert_allclose(logits[:, -options["num_classes"] :], module(images).detach(), atol=1e-4)
    assert (read_signature(files.model_path), source.read_bytes()) == (read_signature(source), source_bytes)


@pytest.mark.parametrize(
    "parts",
    [
        {"last": "y = Softmax(scores)"},
        {"last": "y = Sigmoid(scores)", "classes": 1, "outputs": "float[N,1] y"},
        {
            "last": "transposed = Transpose(w4)\nproduct = MatMul(scores, transposed)\ny = Add(b4, product)",
            "w4": (4, 4),
            "b4": (4,),
        },
        {"last": "y = MatMul(scores, w4)", "w4": (4, 4)},
        {
            "last": "maps = Conv(r2, w4, b4)\nmean = GlobalAveragePool(maps)\ny = Flatten(mean)",
            "w4": (4, 8, 1, 1),
            "b4": (4,),
        },
    ],
    ids=["softmax", "sigmoid", "transposed", "no-bias", "convolution"],
)
def test_patched_third_party_file_keeps_graph_and_needs_no_options(parts, tmp_path):
    network = load_test_network(build_small_cnn(**parts), tmp_path)
    files, parameters = write_perturbed_head(network, tmp_path)
    images = RNG.integers(0, 256, (3, 16, 16, 3), np.uint8)
    features = np.array(
        [x["features"] for _, x in Model(network.source, scale="1/255").stream_outputs(images, ["features"])]
    )
    np.testing.assert_allclose(
        Model(files.model_path).predict(images), apply_last_layer(parameters, features), atol=1e-4
    )
    assert onnx.load(files.model_path).graph.node == onnx.load(network.source).graph.node
    assert read_signature(files.model_path) == read_signature(network.source)
