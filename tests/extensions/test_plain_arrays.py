"""Concept extraction, share estimation and the neurons' Shapley values need no run context."""

import numpy as np
import pytest

from conceptrt.engine import TrainingData
from conceptrt.engine.attribution.pasting import sample_shapley_values
from conceptrt.engine.attribution.shares import estimate_shares
from conceptrt.engine.concepts.ace import AceExtractor
from conceptrt.engine.concepts.regions import RegionExtractor
from conceptrt.engine.neurons.association import ActivationDataset, associate_neurons
from conceptrt.engine.results.settings import DiscoverySettings
from conceptrt.engine.targets import SigmoidTarget


@pytest.mark.parametrize("extractor_type", [RegionExtractor, AceExtractor])
def test_extractor_recovers_synthetic_clusters(extractor_type):
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=(12, 64) if extractor_type.uses_segments else (12, 8, 8))
    features = np.moveaxis(np.eye(16)[labels] + rng.normal(0, 0.05, (*labels.shape, 16)), -1, 1).astype(np.float32)
    extractor = extractor_type(DiscoverySettings(method=extractor_type.name, clusters=3))
    extractor.fit(TrainingData(list(features)), rng)
    predicted = np.array([extractor.concept_indices[extractor.transform(array).argmax(axis=0)] for array in features])
    assert len(set(zip(labels.ravel(), predicted.ravel(), strict=True))) == len(np.unique(predicted)) == 3


def test_shares_of_a_linear_model_are_its_weights():
    rng = np.random.default_rng(0)
    weights, is_left = np.array([3, 3, 1, 1]), np.broadcast_to(np.arange(4) < 2, (4, 4))
    pairs = [(np.full((4, 4, 3), level, np.uint8), np.zeros((4, 4, 3), np.uint8)) for level in range(100, 108)]

    def predict(composites):
        return np.array([[composite.to_pixels().mean(axis=(0, 2)) @ weights] for composite in composites])

    masks = [np.array([is_left, ~is_left])] * 8
    values = sample_shapley_values(predict, SigmoidTarget(0, 1), pairs, masks, rng.spawn(8)).shapley_values
    assert estimate_shares(values, values.sum(axis=1), list("abcdefgh")).shares == pytest.approx([0.75, 0.25])


def test_neuron_shapley_values_find_the_informative_neuron():
    rng = np.random.default_rng(0)
    positives, vectors = rng.random((600, 1)) < 0.3, rng.normal(size=(600, 8)).astype(np.float32)
    vectors[:, 5] += 4 * positives[:, 0]
    (concept,) = associate_neurons(ActivationDataset(vectors, positives, np.arange(600) // 10)).concepts
    assert concept.attribution.responsible.tolist() == [5]
