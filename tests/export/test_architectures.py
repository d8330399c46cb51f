"""Small models of each architecture, exported by both torch exporters and compared with torch.autograd."""

import warnings

import numpy as np
import onnx
import pytest
import torch
from support.architectures import FAMILIES, compute_cosine, compute_torch_gradients, create_module
from support.graphs import make_random_images, open_session, run_network, to_channels_first

from conceptrt.engine.runtime.gradient_check import check_gradient
from conceptrt.export import export

TARGET = np.array([0, 3, 1])


def export_with_torchscript(module, size, path, **settings):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (torch.zeros(1, 3, size, size),), path, dynamo=False, **settings)
    return path


@pytest.mark.parametrize("exporter", ["dynamo", "torchscript", "torchscript with batch 1"])
@pytest.mark.parametrize("name", FAMILIES)
def test_export_matches_autograd(name, exporter, tmp_path):
    family, module = FAMILIES[name], create_module(name)
    source, layer = module, family.layer
    if exporter != "dynamo":
        dynamic_batch = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}} if exporter == "torchscript" else {}
        source = export_with_torchscript(
            module, family.size, tmp_path / "source.onnx", opset_version=17, **dynamic_batch
        )
        # This exporter folds batch normalization, so only later modules keep their outputs.
        layer = {"vgg": "0.2", "resnet": "maxpool"}.get(name, layer)
    path = tmp_path / "model.onnx"
    network = export(source, path, layers=[layer], size=family.size, scale="1/255", cache_dir=None)

    images = make_random_images(3, (family.size, family.size))
    logits, activation, gradient, input_gradient = compute_torch_gradients(
        module, to_channels_first(images), layer, TARGET
    )
    onnx.checker.check_model(path, full_check=True)
    session = open_session(path)
    outputs = session.run(
        ["logits", f"activation:{layer}", f"gradient:{layer}"],
        {session.get_inputs()[0].name: to_channels_first(images), "target": TARGET},
    )
    np.testing.assert_allclose(outputs[0], logits, atol=1e-3 * np.abs(logits).max())
    np.testing.assert_allclose(outputs[1], activation, atol=1e-3 * np.abs(activation).max())
    assert compute_cosine(outputs[2], gradient) > 0.999

    (image_gradient,) = run_network(network, ["gradient:photos"], images, TARGET)
    assert compute_cosine(image_gradient.transpose(0, 3, 1, 2), input_gradient) > 0.999
    assert np.linalg.norm(image_gradient) * 255 == pytest.approx(np.linalg.norm(input_gradient), rel=0.02)
    if layer == family.layer:
        resolved = network.resolve_layer(layer)
        assert (resolved.grid, resolved.channel_count) == (family.grid, family.channel_count)
    assert check_gradient(network, network.resolve_layer()).outcome == "passed"
