"""The built-in targets, against SciPy's `softmax` and `expit`."""

import numpy as np
import pytest
from scipy.special import expit, logit, softmax

from conceptrt.engine.targets import SigmoidTarget, SoftmaxTarget

TARGET_TYPES = [SoftmaxTarget, SigmoidTarget]


def sample_logits(*shape):
    return np.random.default_rng(0).normal(0, 3, shape).astype(np.float32)


@pytest.mark.parametrize(("class_index", "class_count"), [(0, 2), (1, 2), (3, 7), (6, 7)])
def test_softmax_score_is_log_odds(class_index, class_count):
    logits = sample_logits(5, 2, class_count)
    expected = logit(softmax(logits.astype(float), axis=-1)[..., class_index])
    np.testing.assert_allclose(SoftmaxTarget(class_index, class_count).compute_score(logits), expected, atol=1e-8)


def test_softmax_score_does_not_overflow():
    logits = np.array([[3000, 1000, 1000], [-3000, -1000, -1000]], np.float32)
    assert SoftmaxTarget(0, 3).compute_score(logits) == pytest.approx([2000 - np.log(2), -2000 - np.log(2)])


def test_sigmoid_score_is_the_class_logit():
    logits = sample_logits(5, 2, 4)
    np.testing.assert_array_equal(SigmoidTarget(2, 4).compute_score(logits), logits[..., 2])


@pytest.mark.parametrize(("target_type", "activation"), [(SoftmaxTarget, softmax), (SigmoidTarget, expit)])
def test_probability_matches_scipy(target_type, activation):
    for logits in sample_logits(10, 4):
        probabilities = [target_type(index, 4).compute_probability(logits) for index in range(4)]
        assert probabilities == pytest.approx(activation(logits.astype(float)))


def test_softmax_target_is_correct_for_the_most_probable_class():
    for logits in sample_logits(10, 4):
        correct_indices = [index for index in range(4) if SoftmaxTarget(index, 4).is_correct(logits)]
        assert correct_indices == [softmax(logits).argmax()]


def test_sigmoid_target_is_correct_above_probability_one_half():
    for logits in [*sample_logits(10, 4), np.zeros(4)]:
        assert [SigmoidTarget(index, 4).is_correct(logits) for index in range(4)] == list(expit(logits) > 0.5)


@pytest.mark.parametrize("class_index", [0, 1])
def test_two_class_softmax_logit_is_the_margin(class_index):
    target, logits = SoftmaxTarget(class_index, 2), sample_logits(2).astype(float)
    assert target.gradient_seed == {class_index: 1, 1 - class_index: -1}
    assert target.compute_logit(logits) == pytest.approx(logit(softmax(logits)[class_index]))


@pytest.mark.parametrize("target", [SoftmaxTarget(1, 3), SigmoidTarget(1, 2), SigmoidTarget(1, 3)])
def test_logit_is_the_class_output_by_default(target):
    logits = sample_logits(target.output_count)
    assert target.gradient_seed == {1: 1}
    assert target.compute_logit(logits) == logits[1]


@pytest.mark.parametrize("target_type", TARGET_TYPES)
def test_baselines_are_other_classes_or_unlabeled(target_type):
    assert [target_type(1, 3).is_baseline(index) for index in (0, 1, 2, None)] == [True, False, True, True]
