"""Saliency maps, and the sampling of activations from salient regions."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.color_model import WARM, build_color_model, draw_labeled_color_scenes

from conceptrt.engine import InputError
from conceptrt.engine.data.image_record import ImageRecord
from conceptrt.engine.neurons.association import associate_neurons
from conceptrt.engine.neurons.salient_regions import SalientActivationSampler, check_layer, compute_saliency_map


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return build_color_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def layer(model):
    return model.resolve_layers("features")[0]


def test_probe_that_detects_any_salient_region_is_rejected(model, layer):
    """Yellow squares get two alternating labels, so both classes have the same salient region."""
    images = [pixels for pixels, color in draw_labeled_color_scenes(30) if color == "yellow"]
    class_indices = [model.classes.resolve_index(name) for name in ("red", "blue")]
    sampler = SalientActivationSampler(layer, len(images))
    for index, (pixels, feature_map) in enumerate(zip(images, model.activations(images, "features"), strict=True)):
        record = ImageRecord(pixels, "", class_indices[index % 2], digest=str(index))
        sampler.add_image(record, feature_map, feature_map[WARM])
    (concept,) = associate_neurons(sampler.build_dataset([[0]])).concepts
    assert concept.f1 > 2 * concept.chance_f1
    assert "can't tell its regions" in concept.rejection_reason


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(1, 4096), st.integers(0, 64))
def test_dataset_is_bounded_and_positives_are_salient(layer, max_images, salient_count):
    sampler = SalientActivationSampler(layer, max_images)
    saliency = (np.random.default_rng(salient_count).permutation(64) < salient_count).reshape(8, 8).astype(float)
    sampler.add_image(ImageRecord(b"", "a", 0), np.broadcast_to(saliency, (12, 8, 8)), saliency)
    dataset = sampler.build_dataset([[0], [1]])
    assert len(dataset.vectors) * max_images <= 32_768
    np.testing.assert_array_equal(dataset.vectors[:, 0] == 1, dataset.positives[:, 0])
    assert dataset.positives[:, 0].any() == (salient_count > 0)
    assert not dataset.positives[:, 1].any()


def test_region_below_one_percent_is_salient(layer):
    saliency = np.zeros((12, 40, 40), np.float32)
    saliency[3, 5, 7] = 1e-20
    assert np.argwhere(compute_saliency_map(layer, saliency, "norm") > 0.5).tolist() == [[5, 7]]


@pytest.mark.parametrize(
    ("changes", "message"), [({"grid": (1, 1)}, "has no grid"), ({"channel_count": 25_088}, "the limit is 4096")]
)
def test_unsupported_layer_is_rejected(layer, changes, message):
    with pytest.raises(InputError, match=message):
        check_layer(replace(layer, **changes))
