"""The Shapley kernel against brute-force refitting, and the sampler against the exact values."""

from functools import cache
from itertools import combinations, permutations
from math import comb, factorial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from conceptrt.engine.neurons import shapley
from conceptrt.engine.neurons.discriminant import RIDGE, Moments
from conceptrt.engine.neurons.shapley import estimate_neuron_shapley_values, factorize_coalitions
from conceptrt.kernels.shapley import compute_sigmoid, sum_marginal_contributions

PROPERTY_SETTINGS = settings(derandomize=True, deadline=None, max_examples=15)
SEEDS, NEURON_COUNTS, POSITIVE_RATES = st.integers(0, 10**6), st.integers(2, 6), st.floats(0.05, 0.9)


def make_correlated_dataset(seed, neuron_count, row_count=200, positive_rate=0.3):
    rng = np.random.default_rng(seed)
    positives = (rng.permutation(row_count) < positive_rate * row_count)[:, None]
    mixing = np.eye(neuron_count) + 0.3 * rng.normal(size=(neuron_count, neuron_count))
    vectors = rng.normal(size=(row_count, neuron_count)) @ mixing + positives * rng.normal(size=neuron_count)
    return (3 * vectors + 5).astype(np.float32), positives


def compute_exact_values(vectors, positives, ridge=RIDGE):
    """Run the kernel on all coalitions. Return the signed values, shape (row_count, neuron_count)."""
    moments, n = Moments.from_vectors(vectors, positives), vectors.shape[1]
    subsets = [np.array(subset, np.int64) for size in range(n + 1) for subset in combinations(range(n), size)]
    weights = np.array([1 / ((n + 1) * comb(n, len(subset))) for subset in subsets])
    coalitions = factorize_coalitions(moments.correlation, subsets, weights, ridge)
    return sum_marginal_contributions(
        moments.standardize_vectors(vectors), moments.contrast[0], np.float32(moments.share[0]), coalitions
    )


def estimate_values(vectors, positives, **options):
    return estimate_neuron_shapley_values(vectors, positives, Moments.from_vectors(vectors, positives), **options)


def predict_with_lda(vectors, positives, neurons):
    columns = vectors[:, neurons].astype(float)
    return LinearDiscriminantAnalysis(solver="lsqr").fit(columns, positives[:, 0]).predict_proba(columns)[:, 1]


def predict_with_ridge(vectors, positives, neurons):
    return expit(Moments.from_vectors(vectors, positives).fit(neurons).compute_logits(vectors)[:, 0])


@pytest.fixture(scope="module")
def two_concept_dataset():
    vectors, positives = make_correlated_dataset(4, 20, row_count=600)
    return vectors, np.column_stack([vectors[:, 0] > 6, positives])


@pytest.fixture(scope="module")
def two_concept_values(two_concept_dataset):
    return estimate_values(*two_concept_dataset).values


def test_sigmoid_has_low_relative_error_in_the_tails():
    logits = np.linspace(-40, 40, 2001, dtype=np.float32)
    np.testing.assert_allclose([compute_sigmoid(logit) for logit in logits], expit(logits.astype(float)), rtol=5e-6)


def test_sigmoid_saturates_without_overflow():
    assert compute_sigmoid(np.float32(1e30)) == 1
    assert 0 <= compute_sigmoid(np.float32(-1e30)) < 1e-17


@pytest.mark.parametrize(("ridge", "fit_predict"), [(0, predict_with_lda), (RIDGE, predict_with_ridge)])
def test_kernel_matches_refitting_on_all_permutations(ridge, fit_predict):
    vectors, positives = make_correlated_dataset(0, 5)
    predict = cache(lambda neurons: fit_predict(vectors, positives, list(neurons)) if neurons else positives.mean())
    expected = np.zeros(vectors.shape)
    for order in permutations(range(5)):
        for index, neuron in enumerate(order):
            expected[:, neuron] += predict(frozenset(order[: index + 1])) - predict(frozenset(order[:index]))
    np.testing.assert_allclose(compute_exact_values(vectors, positives, ridge), expected / factorial(5), atol=1e-5)


@PROPERTY_SETTINGS
@given(SEEDS, NEURON_COUNTS, POSITIVE_RATES)
def test_efficiency_axiom(seed, neuron_count, positive_rate):
    vectors, positives = make_correlated_dataset(seed, neuron_count, positive_rate=positive_rate)
    expected = predict_with_ridge(vectors, positives, None) - positives.mean()
    np.testing.assert_allclose(compute_exact_values(vectors, positives).sum(axis=1), expected, atol=2e-5)


@PROPERTY_SETTINGS
@given(SEEDS, NEURON_COUNTS, POSITIVE_RATES)
def test_symmetry_axiom(seed, neuron_count, positive_rate):
    vectors, positives = make_correlated_dataset(seed, neuron_count, positive_rate=positive_rate)
    values = compute_exact_values(np.column_stack([vectors, 1 - 2 * vectors[:, 0]]), positives)
    np.testing.assert_allclose(values[:, 0], values[:, -1], atol=2e-5)


@PROPERTY_SETTINGS
@given(SEEDS, NEURON_COUNTS, POSITIVE_RATES)
def test_null_player_axiom(seed, neuron_count, positive_rate):
    vectors, positives = make_correlated_dataset(seed, neuron_count, positive_rate=positive_rate)
    independent_neuron = np.repeat([1, -1], len(vectors)).astype(np.float32)
    extended_vectors = np.column_stack([np.tile(vectors, (2, 1)), independent_neuron])
    values = compute_exact_values(extended_vectors, np.tile(positives, (2, 1)))
    np.testing.assert_allclose(values[:, -1], 0, atol=2e-6)
    np.testing.assert_allclose(values[: len(vectors), :-1], compute_exact_values(vectors, positives), atol=2e-5)


@pytest.mark.parametrize("positive_rate", [0.3, 0.01])
def test_estimates_match_exact_values_within_standard_errors(positive_rate):
    vectors, positives = make_correlated_dataset(1, 10, row_count=3000, positive_rate=positive_rate)
    expected = np.abs(compute_exact_values(vectors, positives)).mean(axis=0)
    estimates = [estimate_values(vectors, positives, seed=seed) for seed in range(8)]
    errors = np.array([estimate.values[0] - expected for estimate in estimates])
    assert np.linalg.norm(errors, axis=1).max() < 0.06 * np.linalg.norm(expected)
    assert 0.6 < np.linalg.norm(errors) / np.linalg.norm([estimate.standard_errors for estimate in estimates]) < 1.6


def test_sample_size_grows_with_precision_up_to_the_limit():
    dataset = make_correlated_dataset(2, 12, row_count=1000)
    loose, tight, capped = (estimate_values(*dataset, tolerance=tolerance) for tolerance in (0.1, 0.012, 1e-9))
    assert loose.coalition_counts[0] < tight.coalition_counts[0] < capped.coalition_counts[0]
    assert tight.relative_errors[0] <= 0.012
    assert capped.relative_errors[0] > 1e-9


def test_constant_neuron_has_zero_value():
    vectors, positives = make_correlated_dataset(3, 6)
    vectors[:, 2] = 0.7
    estimate = estimate_values(vectors, positives)
    assert estimate.values[0, 2] == estimate.standard_errors[0, 2] == 0
    assert np.delete(estimate.values[0], 2).min() > 0


def test_values_are_independent_of_threading(two_concept_dataset, two_concept_values, monkeypatch):
    monkeypatch.setattr(shapley, "map_parallel", lambda function, items, **_: map(function, items))
    np.testing.assert_array_equal(estimate_values(*two_concept_dataset).values, two_concept_values)


def test_values_are_independent_of_other_concepts(two_concept_dataset, two_concept_values):
    vectors, positives = two_concept_dataset
    np.testing.assert_allclose(estimate_values(vectors, positives[:, [1]]).values[0], two_concept_values[1], rtol=2e-3)
