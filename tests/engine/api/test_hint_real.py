"""HINT's main result: an `animal` probe that is fitted on ImageNet localizes the birds of CUB."""

import pytest

from conceptrt.engine import Model, hint, locate

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def locate_birds(data):
    model = Model("timm:resnet50.tv_in1k", resize="stretch")  # a crop would hide part of the box
    hint_options = {"layers": "layer3.5", "max_photos": 400, "check_accuracy": False}
    result = hint(model, data / "imagenet-1k", concepts="animal", **hint_options)
    cub_inputs = {"photos": data / "cub/images", "truth": data / "cub"}
    return lambda **options: locate(result, concept="animal", model=model, **cub_inputs, **options).localization


def test_resnet50_localization_accuracy_exceeds_82_percent(locate_birds):
    localization = locate_birds()
    assert localization.photos == 208
    assert localization.accuracy > 0.82 > localization.centre_accuracy + 0.2


def test_top_shapley_neurons_outperform_random_neurons(locate_birds):
    assert locate_birds(neurons=20).accuracy > locate_birds(neurons=20, select="random").accuracy + 0.2
