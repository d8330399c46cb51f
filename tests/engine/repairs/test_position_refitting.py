"""Refitting on sampled positions, against scikit-learn and brute force."""

import numpy as np
import pytest
import torch
from scipy.special import expit, logit, softmax
from sklearn.linear_model import LinearRegression, LogisticRegression

from conceptrt.engine.repairs.position_refitting import Objective, PositionRefitter, PositionSample
from conceptrt.engine.repairs.position_sampling import interpolate_features, sample_positions
from conceptrt.engine.repairs.refitter import Penalties
from conceptrt.export.class_rows import RowBlock
from conceptrt.export.last_layer import LinearParameters

EXAMPLE_COUNT, POSITION_COUNT, CHANNEL_COUNT = 40, 20, 4


def fit_rows(loss, outputs, targets, features, layer, weights, gain=1.0):
    """Return the rows that `PositionRefitter` fits with a negligible penalty."""
    indices = np.arange(outputs.shape[1])
    parts = (np.split(x.astype(np.float32), EXAMPLE_COUNT) for x in (outputs, targets, weights, features))
    samples = [PositionSample(*row, [(np.arange(POSITION_COUNT), x)]) for *row, x in zip(*parts, strict=True)]
    block = RowBlock(0, indices, indices, np.full(len(indices), gain), None)
    objective = Objective(loss, indices, np.ones(len(indices), bool), np.ones(len(indices)))
    refitter = PositionRefitter(
        (layer,), [block], objective, samples, np.arange(EXAMPLE_COUNT), np.zeros(EXAMPLE_COUNT)
    )
    return refitter.fit_layers(np.ones(EXAMPLE_COUNT), Penalties(1e-9))[0]


def draw_problem(row_count, seed):
    rng = np.random.default_rng(seed)
    features = rng.normal(2, 3, (EXAMPLE_COUNT * POSITION_COUNT, CHANNEL_COUNT))
    layer = LinearParameters(rng.normal(0, 0.1, (row_count, CHANNEL_COUNT)), rng.normal(size=row_count))
    signal = features @ rng.normal(0, 0.3, (CHANNEL_COUNT, row_count)) + rng.gumbel(size=(len(features), row_count))
    return features, layer, features @ layer.weights.T + layer.bias, signal, rng.uniform(0.5, 2, len(features))


@pytest.mark.parametrize("seed", range(3))
def test_squared_loss_matches_linear_regression_behind_a_gain(seed):
    features, layer, outputs, signal, weights = draw_problem(2, seed)
    fitted = fit_rows("squared", -3 * outputs, signal, features, layer, weights, gain=-3)
    oracle = LinearRegression().fit(features, signal, weights)
    np.testing.assert_allclose(
        -3 * np.c_[fitted.weights, fitted.bias], np.c_[oracle.coef_, oracle.intercept_], atol=0.01
    )


@pytest.mark.parametrize("seed", range(3))
def test_sigmoid_loss_matches_logistic_regression_on_known_targets(seed):
    features, layer, outputs, signal, weights = draw_problem(1, seed)
    labels, is_known = signal[:, 0] > np.median(signal), np.arange(len(signal)) % 3 > 0
    fitted = fit_rows("sigmoid", outputs, np.where(is_known, labels, np.nan)[:, None], features, layer, weights)
    oracle = LogisticRegression(alpha=0).fit(features[is_known], labels[is_known], weights[is_known])
    np.testing.assert_allclose(np.c_[fitted.weights, fitted.bias], np.c_[oracle.coef_, oracle.intercept_], atol=0.02)


@pytest.mark.parametrize("seed", range(3))
def test_softmax_loss_matches_logistic_regression_with_a_frozen_class(seed):
    features, layer, outputs, signal, weights = draw_problem(3, seed)
    labels = (signal - signal.mean(axis=0)).argmax(axis=1)
    fitted = fit_rows(
        "softmax", logit(softmax(outputs, axis=1))[:, :2], np.eye(3)[labels, :2], features, layer, weights
    )
    expected = LogisticRegression(alpha=0).fit(features, labels, weights).predict_proba(features)
    np.testing.assert_allclose(softmax(features @ fitted.weights.T + fitted.bias, axis=1), expected, atol=0.02)
    assert fitted.weights[2].tolist() == layer.weights[2].tolist()


def test_weighted_sample_estimates_total_error_without_bias():
    rng = np.random.default_rng(0)
    logits, strata = rng.normal(-6, 2, (5000, 1)), np.digitize(rng.random(5000), [0.1, 0.99]) - 1
    targets = (strata == 1)[:, None].astype(float)
    errors = np.abs(expit(logits) - targets)[:, 0]
    samples = [sample_positions(logits, targets, strata, rng) for _ in range(200)]
    assert max(len(indices) for indices, _ in samples) < 100
    assert np.mean([errors[i] @ w for i, w in samples]) == pytest.approx(errors[strata >= 0].sum(), rel=0.02)


def test_interpolated_features_match_torch():
    features = np.random.default_rng(0).normal(size=(3, 5, 7)).astype(np.float32)
    expected = torch.nn.functional.interpolate(torch.from_numpy(features)[None], (20, 21), mode="bilinear")[0]
    np.testing.assert_allclose(
        interpolate_features(features, (20, 21), np.arange(420)), expected.flatten(1).T, atol=1e-5
    )
