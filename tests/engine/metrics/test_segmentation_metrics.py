import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn.metrics import jaccard_score

from conceptrt.engine.metrics.segmentation import SegmentationScorer, count_pixels


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.integers(0, 10**6), st.integers(1, 5), st.integers(2, 40))
def test_iou_agrees_with_scikit_learn(seed, image_count, class_count):
    rng, scorer = np.random.default_rng(seed), SegmentationScorer(class_count)
    true_maps = rng.integers(-1, class_count, (image_count, 4, 5), np.int16)
    predicted_maps = np.where(rng.random(true_maps.shape) < 0.5, true_maps.clip(0), rng.integers(class_count))
    for index, maps in enumerate(zip(true_maps, predicted_maps, strict=True)):
        scorer.add_image(count_pixels(*maps, class_count), index // 2)
    scores = scorer.compute_iou(rng)
    true_values, predictions = true_maps[true_maps >= 0], predicted_maps[true_maps >= 0]
    expected = np.full(class_count, np.nan)
    expected[np.union1d(true_values, predictions)] = jaccard_score(true_values, predictions, average=None)
    np.testing.assert_allclose(scores.values, expected)
    assert scores.mean == pytest.approx(jaccard_score(true_values, predictions, average="macro"))
    assert 0 <= scores.mean_interval[0] <= scores.mean <= scores.mean_interval[1] <= 1 + 1e-12


@pytest.mark.parametrize("correct_count", [0, 14, 20])
@pytest.mark.parametrize("copy_count", [1, 5])
def test_interval_of_all_or_nothing_masks_is_binomial_over_groups(correct_count, copy_count):
    scorer, true_map = SegmentationScorer(2), np.ones((3, 3), int)
    for group_id in [*range(20)] * copy_count:
        scorer.add_image(count_pixels(true_map, true_map * (group_id < correct_count), 2), group_id)
    interval = scorer.compute_iou(np.random.default_rng(0)).intervals[1]
    np.testing.assert_allclose(interval, binomtest(correct_count, 20).proportion_ci(), atol=0.03)


def test_image_iou_is_nan_for_absent_class():
    counts = count_pixels(np.array([0, 0, 1, -1]), np.array([0, 1, 1, 2]), 3)
    np.testing.assert_array_equal(counts.iou, [0.5, 0.5, np.nan])


def test_class_index_out_of_range_is_rejected():
    with pytest.raises(ValueError, match="class_count = 2"):
        count_pixels(np.array([255]), np.array([0]), 2)


def test_scorer_without_images_gives_nan():
    assert np.isnan(SegmentationScorer(2).compute_iou(np.random.default_rng(0)).mean)
