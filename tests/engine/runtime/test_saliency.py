"""Saliency at hidden layers, against Captum and autograd."""

import numpy as np
import onnx
import pytest
import torch
from captum.attr import GuidedBackprop, LayerConductance, LayerGradientXActivation
from support.color_model import build_color_model
from support.graphs import build_small_cnn, save_model
from torch import nn

from conceptrt.engine import InputError, Model
from conceptrt.engine.runtime.saliency import (
    SALIENCY_METHODS,
    compute_saliency,
    resolve_saliency_method,
    stream_saliency,
)

PIXELS = np.random.default_rng(0).integers(0, 256, (3, 16, 16, 3), np.uint8)
INPUTS = torch.tensor(PIXELS / 255, dtype=torch.float32).permute(0, 3, 1, 2)
TARGETS = [2, 0, 3]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(save_model(build_small_cnn(), tmp_path_factory.mktemp("cnn")), device="cpu", scale="1/255")


@pytest.fixture(scope="module")
def torch_model():
    """The same network in torch. Its module 0 is the layer `c1`."""
    weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in build_small_cnn().graph.initializer}
    convolutions = nn.Conv2d(3, 8, 3, 1, 1), nn.ReLU(), nn.Conv2d(8, 8, 3, 2, 1), nn.ReLU()
    network = nn.Sequential(*convolutions, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4))
    for parameter, name in zip(network.parameters(), ["w1", "b1", "w2", "b2", "w3", "b3"], strict=True):
        parameter.data = torch.tensor(weights[name])
    return network


def compute_maps(model, method, layers=("c1",), pixels=PIXELS, targets=TARGETS, **settings):
    maps = compute_saliency(model, pixels, model.resolve_layers(layers), targets, method, **settings)
    return np.stack([layer_maps[model.resolve_layers(layers[0])[0].name] for layer_maps in maps])


def compute_relative_error(actual, expected):
    expected = expected.detach().numpy()
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("method", ["vanilla", "gradient-x-activation"])
def test_single_pass_methods_match_captum(model, torch_model, method):
    oracle = LayerGradientXActivation(torch_model, torch_model[0], multiply_by_inputs=method != "vanilla")
    assert compute_relative_error(compute_maps(model, method), oracle.attribute(INPUTS, TARGETS)) < 1e-5


@pytest.mark.filterwarnings("ignore:Setting backward hooks")
def test_default_method_matches_captum_guided_backprop(model, torch_model):
    expected = GuidedBackprop(torch_model[1:]).attribute(torch_model[0](INPUTS).detach().requires_grad_(), TARGETS)
    assert compute_relative_error(compute_maps(model, None), expected) < 1e-5
    assert compute_relative_error(compute_maps(model, "vanilla"), expected) > 0.1


def test_integrated_gradients_converge_to_captum_conductance(model, torch_model):
    expected = LayerConductance(torch_model, torch_model[0]).attribute(
        INPUTS, target=TARGETS, n_steps=500, method="riemann_trapezoid"
    )
    assert compute_relative_error(compute_maps(model, "integrated-gradients", steps=300), expected) < 0.01
    assert compute_relative_error(compute_maps(model, "integrated-gradients"), expected) < 0.05


@pytest.mark.parametrize("layer", ["c1", "r1", "c2", "r2"])
def test_integrated_gradients_satisfy_completeness(model, layer):
    logit_changes = (model.predict(PIXELS) - model.predict(np.zeros_like(PIXELS)))[range(3), TARGETS]
    totals = compute_maps(model, "integrated-gradients", [layer]).sum(axis=(1, 2, 3))
    np.testing.assert_allclose(totals, logit_changes, atol=1e-6)


def test_residual_branch_gets_only_its_own_attribution(tmp_path):
    """`hidden` is twice `r1`, and half of it passes through `branch`."""
    graph = build_small_cnn(middle="branch = Relu(r1)\n hidden = Add(branch, r1)")
    model = Model(save_model(graph, tmp_path), device="cpu", scale="1/255")
    trunk, branch = (compute_maps(model, "integrated-gradients", [layer], steps=200) for layer in ("r1", "branch"))
    assert compute_relative_error(2 * branch, torch.tensor(trunk)) < 0.01


def test_binary_integrated_gradients_sum_to_the_margin(tmp_path):
    model = Model(save_model(build_small_cnn(outputs="float[N,2] y", classes=2), tmp_path), device="cpu", scale="1/255")
    name, logit_changes = (
        model.resolve_layers("c1")[0].name,
        model.predict(PIXELS) - model.predict(np.zeros_like(PIXELS)),
    )
    stream = stream_saliency(
        model, PIXELS, {name: "integrated-gradients"}, np.asarray, lambda _: 1, use_target_seed=True
    )
    totals = [outputs[f"saliency:{name}"].sum() for _, outputs in stream]
    np.testing.assert_allclose(totals, logit_changes[:, 1] - logit_changes[:, 0], atol=1e-6)


def test_smoothgrad_matches_mean_gradient_of_noisy_copies(model, torch_model):
    torch.manual_seed(0)
    noisy = INPUTS[:1] + 0.15 * torch.randn(1000, 3, 16, 16)
    expected = (
        LayerGradientXActivation(torch_model, torch_model[0], multiply_by_inputs=False).attribute(noisy, 2).mean(0)
    )
    first_image = {"pixels": PIXELS[:1], "targets": [2]}
    assert compute_relative_error(compute_maps(model, "smoothgrad", steps=1000, **first_image)[0], expected) < 0.04
    assert compute_relative_error(compute_maps(model, "vanilla", **first_image)[0], expected) > 0.2


@pytest.mark.parametrize("method", SALIENCY_METHODS)
def test_saliency_is_independent_of_image_order_and_other_layers(model, method):
    reversed_maps = compute_maps(model, method, ["c1", "c2"], PIXELS[::-1], TARGETS[::-1])
    np.testing.assert_allclose(reversed_maps[::-1], compute_maps(model, method), atol=1e-7)


@pytest.mark.parametrize("method", SALIENCY_METHODS)
def test_negative_target_is_the_prediction_for_the_unperturbed_image(tmp_path, method):
    model, blue = build_color_model(tmp_path), np.full((1, 32, 32, 3), (10, 10, 100), np.uint8)
    assert model.predict(blue).argmax() == 2 != model.predict(blue // 2).argmax()
    predicted, explicit = (compute_maps(model, method, ["features"], blue, [target]) for target in (-1, 2))
    np.testing.assert_array_equal(predicted, explicit)


def test_default_without_rectifiers_is_gradient_x_activation(tmp_path):
    softplus_model = build_color_model(tmp_path, "Softplus")
    (layer,) = softplus_model.resolve_layers("features")
    assert resolve_saliency_method(softplus_model, layer, None) == "gradient-x-activation"


def test_guided_without_rectifiers_raises(tmp_path):
    softplus_model = build_color_model(tmp_path, "Softplus")
    (layer,) = softplus_model.resolve_layers("features")
    with pytest.raises(InputError, match="No rectifier"):
        resolve_saliency_method(softplus_model, layer, "guided")


def test_method_name_is_normalized(model):
    (layer,) = model.resolve_layers("c1")
    assert resolve_saliency_method(model, layer, "Integrated_Gradients") == "integrated-gradients"


def test_unknown_method_raises(model):
    (layer,) = model.resolve_layers("c1")
    with pytest.raises(InputError, match="smoothgrad"):
        resolve_saliency_method(model, layer, "gradcam")


def test_zero_steps_raises(model):
    (layer,) = model.resolve_layers("c1")
    with pytest.raises(InputError, match="steps"):
        compute_saliency(model, PIXELS, [layer], TARGETS, "smoothgrad", steps=0)
