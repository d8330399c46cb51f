"""Concept probes: fitting from moments, cross-validation, neuron ranking and storage."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge
from sklearn.metrics import f1_score

from conceptrt.engine.neurons.association import ActivationDataset, associate_neurons
from conceptrt.engine.neurons.discriminant import RIDGE, Moments
from conceptrt.engine.neurons.storage import load_moments, serialize_moments

PROPERTY_SETTINGS = settings(derandomize=True, deadline=None, max_examples=20)
SEEDS, NEURON_SUBSETS = st.integers(0, 1000), st.sets(st.integers(0, 23), min_size=1).map(sorted)


def make_dataset(seed=0, image_count=60, neuron_count=24):
    """Concept 0 raises neuron 3 and lowers neuron 5, concept 1 raises neuron 7, and concept 2 affects none."""
    rng = np.random.default_rng(seed)
    groups = np.repeat(np.arange(image_count), 20)
    is_salient = np.arange(len(groups)) % 2 == 0
    positives = np.column_stack([is_salient & (groups % 3 == 0), is_salient & (groups % 3 == 1), groups % 4 == 0])
    vectors = rng.normal(size=(len(groups), neuron_count)).astype(np.float32)
    vectors[:, [3, 5]] += positives[:, [0]] * np.array([2.4, -2.2])
    vectors[:, 7] += positives[:, 1] * 5
    return ActivationDataset(vectors, positives, groups)


@pytest.fixture(scope="module")
def dataset():
    return make_dataset()


@pytest.fixture(scope="module")
def associations(dataset):
    return associate_neurons(dataset)


@PROPERTY_SETTINGS
@given(SEEDS, NEURON_SUBSETS)
def test_unregularized_fit_matches_lda(seed, neurons):
    dataset = make_dataset(seed)
    columns = dataset.vectors[:, neurons].astype(float)
    lda = LinearDiscriminantAnalysis(solver="lsqr").fit(columns, dataset.positives[:, 0])
    probes = Moments.from_vectors(dataset.vectors, dataset.positives).fit(neurons, ridge=0)
    probabilities = expit(probes.compute_logits(dataset.vectors)[:, 0])
    np.testing.assert_allclose(probabilities, lda.predict_proba(columns)[:, 1], atol=1e-5)


@PROPERTY_SETTINGS
@given(SEEDS, NEURON_SUBSETS)
def test_regularized_fit_matches_ridge_regression(seed, neurons):
    dataset = make_dataset(seed)
    columns = dataset.vectors[:, neurons].astype(float)
    ridge = Ridge(RIDGE * len(columns)).fit(columns / columns.std(axis=0), dataset.positives[:, 0])
    probes = Moments.from_vectors(dataset.vectors, dataset.positives).fit(neurons)
    weights = probes.weights[0, neurons] * columns.std(axis=0)
    np.testing.assert_allclose(weights / np.linalg.norm(weights), ridge.coef_ / np.linalg.norm(ridge.coef_), atol=1e-4)


def test_heatmaps_apply_the_probes_at_each_position(dataset):
    probes = Moments.from_vectors(dataset.vectors, dataset.positives).fit()
    heatmaps = probes.compute_heatmaps(dataset.vectors[:6].T.reshape(-1, 2, 3))
    np.testing.assert_allclose(heatmaps.reshape(3, 6).T, expit(probes.compute_logits(dataset.vectors[:6])), atol=1e-6)


def test_informative_neurons_and_signs_are_recovered(associations):
    first, second, _ = associations.concepts
    assert first.attribution.responsible.tolist() == [3, 5]
    assert first.attribution.signs[[3, 5]].tolist() == [1, -1]
    assert second.attribution.responsible.tolist() == [7]


def test_f1_matches_held_out_predictions(dataset, associations):
    assert (
        associations.concepts[0].f1 == f1_score(dataset.positives[:, 0], associations.held_out_logits[:, 0] > 0) > 0.8
    )


def test_unencoded_concept_is_rejected(associations):
    assert associations.concepts[2].attribution is None
    assert "near chance" in associations.concepts[2].rejection_reason


def test_grouped_folds_reject_memorized_images():
    rng = np.random.default_rng(0)
    image_ids = np.repeat(np.arange(40), 20)
    vectors = (rng.normal(size=(40, 100))[image_ids] + 0.1 * rng.normal(size=(800, 100))).astype(np.float32)
    positives = (image_ids % 2 == 0)[:, None]
    ungrouped, grouped = (
        associate_neurons(ActivationDataset(vectors, positives, groups), should_attribute=False)
        for groups in (np.arange(800), image_ids)
    )
    assert ungrouped.concepts[0].f1 > 0.99
    assert grouped.concepts[0].rejection_reason


@pytest.mark.parametrize("seed", range(5))
def test_validation_requires_two_positive_images(seed):
    dataset = make_dataset()
    positives = np.column_stack([np.isin(dataset.groups, image_ids) for image_ids in ([4, 9], [11], [])])
    dataset.vectors[:, 0] += 9 * positives[:, 0]
    dataset = ActivationDataset(dataset.vectors, positives, dataset.groups)
    two_images, one_image, no_images = associate_neurons(dataset, seed=seed, should_attribute=False).concepts
    assert two_images.f1 > 0.9
    assert (one_image.f1, no_images.f1) == (None, None)
    assert "fewer than two" in one_image.rejection_reason


def test_result_is_independent_of_concept_order(dataset, associations):
    reversed_dataset = ActivationDataset(dataset.vectors, dataset.positives[:, ::-1], dataset.groups)
    expected, actual = associations.concepts, associate_neurons(reversed_dataset).concepts[::-1]
    assert [concept.f1 for concept in expected] == [concept.f1 for concept in actual]
    np.testing.assert_allclose(expected[0].attribution.shapley, actual[0].attribution.shapley, rtol=2e-3)


@settings(PROPERTY_SETTINGS, max_examples=25)
@given(st.integers(1, 90), st.integers(3, 200), st.floats(0, 30))
def test_moments_round_trip_within_quantization_error(neuron_count, row_count, factor_scale):
    rng = np.random.default_rng(row_count)
    vectors = rng.normal(size=(row_count, neuron_count))
    vectors += factor_scale * rng.normal(size=(row_count, 1)) * rng.normal(size=neuron_count)
    vectors[:, 1:2] = 3
    moments = Moments.from_vectors(vectors.astype(np.float32), np.arange(row_count)[:, None] % 2 == 0)
    result = SimpleNamespace(arrays=serialize_moments(moments, "key"))
    loaded = load_moments(result, SimpleNamespace(moments="key", column=0))
    np.testing.assert_allclose(loaded.correlation, moments.correlation, atol=0.0021)
    weights, loaded_weights = moments.fit().weights[0], loaded.fit().weights[0]
    assert weights @ loaded_weights >= 0.99 * np.linalg.norm(weights) * np.linalg.norm(loaded_weights)


def test_prefix_fits_match_separate_fits():
    rng = np.random.default_rng(0)
    vectors = (rng.normal(size=(300, 20)) @ rng.normal(size=(20, 20))).astype(np.float32)
    moments, ranking = Moments.from_vectors(vectors, vectors[:, :1] > 1), rng.permutation(20)
    probes = moments.fit_prefixes(ranking, np.array([1, 4, 13]))
    expected = np.hstack([moments.fit(ranking[:count]).compute_logits(vectors) for count in (1, 4, 13)])
    np.testing.assert_allclose(probes.compute_logits(vectors), expected, atol=1e-4)
