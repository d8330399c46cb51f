"""Analyses of layers in other memory layouts, and of models with sigmoid heads."""

import numpy as np
import pytest
import torch
from scipy.special import expit
from support.demo import draw_scenes
from support.runs import SMALL_SETTINGS
from torch import nn

from conceptrt.engine import Model, audit, locate, tcav

IMAGES = {
    name: [scene.pixels for scene in draw_scenes(20) if scene.class_name == name] for name in ("boat", "car", "tree")
}
AUDIT_OPTIONS = {"settings": SMALL_SETTINGS, "full": True, "check_accuracy": False, "saliency": "vanilla"}
LAYER_NAMES = ["channels_first", "channels_last", "tokens"]


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class MultiLayoutNetwork(nn.Module):
    """Exposes one hidden tensor as channels-first, as channels-last, and as tokens after a class token."""

    def __init__(self):
        super().__init__()
        self.channels_first = nn.Sequential(nn.Conv2d(3, 12, 8, 8), nn.ReLU())
        self.channels_last = Lambda(lambda x: x.permute(0, 2, 3, 1))
        self.class_token = nn.Parameter(torch.randn(1, 1, 12))
        self.tokens = Lambda(lambda x: torch.cat([self.class_token.expand(x.shape[0], -1, -1), x.flatten(1, 2)], 1))
        self.head = nn.Sequential(nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 3))

    def forward(self, x):
        return self.head(self.tokens(self.channels_last(self.channels_first(x)))).mean(1)


@pytest.fixture(scope="module")
def layout_model():
    torch.manual_seed(0)
    return Model(MultiLayoutNetwork(), scale="1/64", mean=2, size=48, labels=list(IMAGES), cache_dir=None)


@pytest.fixture(scope="module")
def layout_result(layout_model):
    return audit(layout_model, IMAGES, classes="boat", concepts="boat", layers=LAYER_NAMES, **AUDIT_OPTIONS)


@pytest.fixture(scope="module", params=["binary", "multilabel"])
def head_type(request):
    return request.param


@pytest.fixture(scope="module")
def sigmoid_model(head_type):
    """A model with a grayscale, non-square input."""
    torch.manual_seed(0)
    body = (nn.Conv2d(1, 8, 8, 8), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    module = nn.Sequential(*body, nn.Linear(8, 1 if head_type == "binary" else 2), nn.Sigmoid())
    return Model(module, cache_dir=None, scale="1/64", mean=2, size="32x64", channels="gray", labels=["boat", "car"])


@pytest.fixture(scope="module")
def sigmoid_result(sigmoid_model):
    return audit(sigmoid_model, {name: IMAGES[name] for name in ("boat", "car")}, layers="1", **AUDIT_OPTIONS)


def test_layer_shape_is_in_the_native_layout(layout_model):
    shapes = [layout_model.network.resolve_layer(name).shape for name in LAYER_NAMES]
    assert shapes == [(12, 6, 6), (6, 6, 12), (37, 12)]


def test_discovered_effects_are_independent_of_layout(layout_result):
    effects = [[concept.effect for concept in class_result.concepts] for class_result in layout_result.ace.classes]
    assert len(effects[0]) > 2
    np.testing.assert_allclose(effects[1:], [effects[0]] * 2, atol=1e-4)


def test_probe_f1_is_independent_of_layout(layout_result):
    assert np.ptp([probe.f1 for probe in layout_result.hint.concepts]) < 0.02


def test_tcav_effect_is_independent_of_layout(layout_model):
    concepts = {"trees": IMAGES["tree"]}
    result = tcav(layout_model, IMAGES, concepts, classes="boat", layers=LAYER_NAMES, check_accuracy=False)
    assert np.ptp([class_result.concepts[0].effect for class_result in result.tcav.classes]) < 1e-4


def test_sigmoid_head_is_detected(sigmoid_model, head_type):
    (logits,) = sigmoid_model.predict(IMAGES["car"][:1])
    assert sigmoid_model.network.head == head_type
    assert sigmoid_model.get_target(1).compute_probability(logits) == pytest.approx(expit(logits[1]))


def test_non_square_input_has_a_non_square_grid(sigmoid_result):
    assert sigmoid_result.hint.layers[0].grid == (4, 8)


def test_sigmoid_accuracy_thresholds_the_logit(sigmoid_model, sigmoid_result):
    logits = sigmoid_model.predict(IMAGES["car"])
    assert 0 <= sigmoid_result.ace.classes[1].evidence.accuracy == np.mean(logits[:, 1] > 0).round()


def test_locate_reports_the_original_image_size(sigmoid_model, sigmoid_result):
    localization = locate(sigmoid_result, IMAGES["car"], concept="car-1", model=sigmoid_model).localization
    assert localization.located[0].size == (192, 192)
