"""Group accuracies and the intervals of their changes, on synthetic predictions."""

import numpy as np
import pytest
from scipy.stats import beta

from conceptrt.engine.repairs.cue_shortcuts import GlobalShortcut
from conceptrt.engine.repairs.evaluation import GroupPredictions, Observations, measure_change


def make_correctness(gain_count, loss_count, image_count=100):
    indices = np.arange(image_count)
    return np.array([indices >= gain_count, indices < image_count - loss_count])


@pytest.mark.parametrize(
    ("gain_count", "loss_count"), [(0, 0), (0, 1), (0, 3), (0, 6), (7, 0), (10, 5), (20, 5), (4, 16)]
)
def test_change_is_significant_as_in_bayesian_sign_test(gain_count, loss_count):
    low, high = measure_change(
        make_correctness(gain_count, loss_count), np.arange(100), np.random.default_rng(0)
    ).interval
    loss_probability = beta(gain_count + 1, loss_count + 1).cdf(0.5)
    assert (low > 0, high < 0) == (loss_probability < 0.025, loss_probability > 0.975)


def test_copies_of_one_image_are_not_significant():
    group_ids = np.maximum(np.arange(100), 29)
    assert measure_change(make_correctness(30, 0), group_ids, np.random.default_rng(0)).interval[0] < 0


@pytest.fixture
def check():
    """Of 50 images of each class, three of the first lack its cue. The repair corrects two, which were added."""
    class_indices, rows = np.arange(100) // 50, np.arange(100)
    is_correct = np.array([rows >= 3, rows != 2])
    observations = [Observations(GlobalShortcut("colour", 0), rows, (rows >= 3) & (rows < 50), is_correct)]
    predictions = GroupPredictions(class_indices, rows, is_correct, rows >= 2, observations)
    return predictions.build_check("ab".__getitem__, np.random.default_rng(0))


def test_small_group_is_worst_group(check):
    assert (check.before.worst_group, check.after.worst_group) == (0, 2 / 3)
    assert [(group.label, group.photos) for group in check.after.groups] == [("a", 47), ("a", 3), ("b", 50)]


def test_added_images_count_as_conflicting_but_not_in_overall_accuracy(check):
    assert (check.conflicting.image_count, check.conflicting.after, check.aligned.image_count) == (3, 2 / 3, 97)
    assert check.before.accuracy == check.after.accuracy == 97 / 98
