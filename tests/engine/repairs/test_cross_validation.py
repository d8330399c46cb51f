"""The choice of a repair's method and penalty, on synthetic features whose first channel is the shortcut."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from support.demo import TAINTED_MODEL_PATH

from conceptrt.engine.context.run_context import RunContext
from conceptrt.engine.repairs.cross_validation import TrainingSet, select_layers
from conceptrt.engine.repairs.refitting import ClassifierRefitter, Labels, fit_logit_scale
from conceptrt.export.last_layer import LinearParameters

IMAGE_COUNT, CHANNEL_COUNT = 200, 40
CLASS_INDICES = np.arange(IMAGE_COUNT) // 100
SIGNS = 2 * CLASS_INDICES - 1
BIASED_LAYER = LinearParameters(np.outer([-1, 1], np.eye(CHANNEL_COUNT)[0]), np.zeros(2))


@pytest.fixture(scope="module")
def context():
    return RunContext(TAINTED_MODEL_PATH, {})


def draw_features(is_conflicting, seed, object_strength=2):
    features = np.random.default_rng(seed).normal(size=(IMAGE_COUNT, CHANNEL_COUNT))
    features[:, 0] += 4 * np.where(is_conflicting, -SIGNS, SIGNS)
    features[:, 1] += object_strength * SIGNS
    return features


def build_training_set(conflict_count, edit_features=None, object_strength=2):
    is_conflicting = np.arange(IMAGE_COUNT) % 100 < conflict_count
    features = draw_features(is_conflicting, 0, object_strength)
    features = np.vstack([features, edit_features(features)]) if edit_features else features
    image_indices = np.arange(len(features)) % IMAGE_COUNT
    refitter = ClassifierRefitter(BIASED_LAYER, features, image_indices, Labels(CLASS_INDICES), [0, 1])
    shortcut_indices = np.zeros(len(features) - IMAGE_COUNT, int)
    return TrainingSet(refitter, ~is_conflicting[None], is_conflicting, shortcut_indices, np.arange(IMAGE_COUNT) % 4)


def compute_worst_accuracy(layer):
    margins = [Labels(CLASS_INDICES).compute_margins(layer, draw_features(value, 1)) for value in (False, True)]
    return (np.reshape(margins, (4, -1)) > 0).mean(axis=1).min()


def negate_channels(*channels):
    return lambda features: features * np.where(np.isin(np.arange(CHANNEL_COUNT), channels), -1, 1)


def test_balancing_repairs_shortcut_without_counterfactuals(context):
    selection = select_layers(context, build_training_set(12))
    assert selection.candidate.method == "balancing"
    assert compute_worst_accuracy(BIASED_LAYER) == 0
    assert compute_worst_accuracy(*selection.layers) > 0.75


def test_counterfactuals_repair_shortcut_without_conflicting_images(context):
    selection = select_layers(context, build_training_set(0, negate_channels(0)))
    assert selection.candidate.method == "counterfactuals"
    assert compute_worst_accuracy(*selection.layers) > 0.85


def test_real_images_overrule_counterfactuals_that_also_replace_object(context):
    selection = select_layers(context, build_training_set(20, negate_channels(0, 1)))
    assert selection.candidate.method == "balancing"
    assert compute_worst_accuracy(*selection.layers) > 0.75


def test_cross_validated_accuracy_is_chance_without_object(context):
    data = build_training_set(20, object_strength=0)
    fold_layers = select_layers(context, data).fold_layers
    is_correct = np.choose(data.folds, [data.refitter.compute_outcomes(fold_layers[fold]) for fold in range(4)]) > 0
    assert (is_correct[data.is_conflicting].mean() + is_correct[~data.is_conflicting].mean()) / 2 < 0.6


def test_logit_scale_matches_logistic_regression():
    margins = np.random.default_rng(0).normal(0.1, 0.1, 2000)
    regression = LogisticRegression(alpha=0, fit_intercept=False).fit(
        np.r_[margins, -margins][:, None], [1] * 2000 + [0] * 2000
    )
    assert fit_logit_scale(margins, np.ones(2000)) == pytest.approx(regression.coef_.item(), rel=0.02)
