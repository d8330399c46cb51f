"""Concept activation vectors against scikit-learn, and the calibration of their permutation test."""

import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import Ridge

from conceptrt.engine import TcavSettings
from conceptrt.engine.scoring.cav import CavNullModel
from conceptrt.kernels.concept_vectors import fit_dual_weights


def create_rng(*purpose):
    return np.random.default_rng(zlib.crc32(repr(purpose).encode()))


def sample_activations(rng, row_count, channel_count=300):
    """Return rectified vectors with a nonzero mean and a few dominant directions, like a layer's."""
    mixing = np.random.default_rng(0).normal(size=(8, channel_count))
    signal = rng.normal(size=(row_count, 8)) @ mixing
    return np.maximum(signal + 2 * rng.normal(size=(row_count, channel_count)) + 1, 0)


def create_null_model(pool, **overrides):
    return CavNullModel(pool @ pool.T, np.arange(len(pool)), TcavSettings(**overrides), create_rng)


def score_concept(null_model, pool, concept, gradients, image_ids=None):
    """Return the CAVs of the examples `concept`, and their sensitivity."""
    group_ids = -1 - (np.arange(len(concept)) if image_ids is None else image_ids)
    cavs = null_model.fit(concept @ concept.T, concept @ pool.T, group_ids, null_model._settings.null_draws or 999)
    unit_gradients = gradients / np.linalg.norm(gradients, axis=1, keepdims=True)
    return cavs, cavs.compute_sensitivity(np.vstack([concept, pool]) @ unit_gradients.T)


def fit_ridge(examples, is_positive, penalty=None):
    penalty = penalty or 0.01 * np.square(examples - examples.mean(axis=0)).sum(axis=1).mean()
    return Ridge(alpha=penalty).fit(examples, is_positive)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(0, 2**31), st.integers(1, 45), st.integers(1, 45))
def test_dual_weights_match_ridge_and_mean_difference(seed, positive_count, negative_count):
    rng = np.random.default_rng(seed)
    activations = sample_activations(rng, 100)
    indices = rng.permutation(100)[None, : positive_count + negative_count]
    examples, weights = activations[indices[0]], np.empty(indices.shape)
    expected_by_penalty = {
        0.01: fit_ridge(examples, np.arange(len(examples)) < positive_count).coef_,
        np.inf: examples[:positive_count].mean(axis=0) - examples[positive_count:].mean(axis=0),
    }
    for penalty, expected in expected_by_penalty.items():
        fit_dual_weights(activations @ activations.T, indices, positive_count, penalty, weights)
        np.testing.assert_allclose(weights[0] @ examples, expected / np.linalg.norm(expected), atol=1e-7)


def test_score_and_effect_summarize_the_cosines():
    rng = np.random.default_rng(1)
    pool, concept = sample_activations(rng, 40), sample_activations(rng, 25) + 0.3
    gradients = rng.normal(size=(30, 300))
    cav = fit_ridge(np.vstack([concept, pool]), np.arange(65) < 25).coef_
    cosines = gradients @ cav / np.linalg.norm(gradients, axis=1) / np.linalg.norm(cav)
    _, sensitivity = score_concept(create_null_model(pool, null_draws=19), pool, concept, gradients)
    assert (sensitivity.score, sensitivity.effect) == pytest.approx((np.mean(cosines > 0), cosines.mean()))


@pytest.mark.parametrize("vector_type", ["ridge", "pattern"])
def test_accuracy_matches_leave_one_image_out(vector_type):
    rng = np.random.default_rng(2)
    pool, concept, image_ids = sample_activations(rng, 30), sample_activations(rng, 24) + 0.35, np.arange(24) // 3
    examples, is_positive = np.vstack([concept, pool]), np.arange(54) < 24
    group_ids, penalty = np.concatenate([image_ids, 100 + np.arange(30)]), fit_ridge(examples, is_positive).alpha
    is_correct = np.zeros(54)
    for group_id in np.unique(group_ids):
        is_test, is_train = group_ids == group_id, group_ids != group_id
        if vector_type == "ridge":
            regression = fit_ridge(examples[is_train], is_positive[is_train], penalty)
            predictions = regression.predict(examples[is_test]) > is_positive[is_train].mean()
        else:
            means = (examples[is_train & is_member].mean(axis=0) for is_member in (is_positive, ~is_positive))
            positive_distances, negative_distances = (
                np.linalg.norm(examples[is_test] - mean, axis=1) for mean in means
            )
            predictions = positive_distances < negative_distances
        is_correct[is_test] = predictions == is_positive[is_test]
    cavs, _ = score_concept(
        create_null_model(pool, vector=vector_type, null_draws=19), pool, concept, pool[:2], image_ids
    )
    assert 0.55 < cavs.accuracy < 1
    assert cavs.accuracy == pytest.approx((is_correct[:24].mean() + is_correct[24:].mean()) / 2)


# The guarantee is over pools as well as concepts, and a single small pool can be biased in either direction.
@pytest.mark.parametrize(("pool_size", "pool_count", "draw_count"), [(900, 1, None), (60, 200, 39)])
def test_random_concepts_have_uniform_p_values_and_chance_accuracy(pool_size, pool_count, draw_count):
    rng = np.random.default_rng(3)
    gradients = rng.normal(size=300) + rng.normal(size=(40, 300))
    p_values, accuracies = [], []
    for _ in range(pool_count):
        pool = sample_activations(rng, pool_size)
        null_model = create_null_model(pool, null_draws=draw_count)
        for _ in range(200 // pool_count):
            cavs, sensitivity = score_concept(null_model, pool, sample_activations(rng, 40), gradients)
            p_values.append(sensitivity.p)
            accuracies.append(cavs.accuracy)
    assert len(p_values) == 200
    assert 0.02 <= np.mean(np.array(p_values) <= 0.05) <= 0.085
    assert np.mean(p_values) == pytest.approx(0.5, abs=0.06)
    assert np.mean(accuracies) == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("pool_size", [900, 60])
def test_concept_parallel_to_the_gradient_has_minimal_p_value(pool_size):
    rng = np.random.default_rng(4)
    pool, direction = sample_activations(rng, pool_size), rng.normal(size=300)
    gradients = direction + rng.normal(size=(20, 300))
    for sign in (1, -1):
        concept = sample_activations(rng, 40) + sign * direction
        _, sensitivity = score_concept(create_null_model(pool, null_draws=99), pool, concept, gradients)
        assert (sensitivity.p, np.sign(sensitivity.effect), round(sensitivity.score)) == (0.01, sign, sign > 0)


def test_pool_below_20_images_gives_no_p_value():
    rng = np.random.default_rng(5)
    pool = sample_activations(rng, 19)
    _, sensitivity = score_concept(create_null_model(pool), pool, sample_activations(rng, 10), pool[:3])
    assert sensitivity.p is None


def test_identical_examples_give_zero_effect():
    pool = np.ones((30, 10))
    cavs, sensitivity = score_concept(create_null_model(pool, null_draws=19), pool, pool[:8], pool[:3])
    assert (sensitivity.effect, sensitivity.p, cavs.accuracy) == (0, 1, 0.5)
