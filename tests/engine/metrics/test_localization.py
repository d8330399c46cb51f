import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from sklearn.metrics import average_precision_score

from conceptrt.engine.data.annotation import Annotation, find_component_boxes
from conceptrt.engine.metrics.localization import (
    LocalizationScorer,
    compute_box_iou,
    compute_enclosing_box,
    compute_saliency_agreement,
    find_peak,
    score_image,
)
from conceptrt.export.errors import InputError


def draw_boxes(*boxes, size=(40, 60)):
    heatmap = np.zeros(size, np.float32)
    for x0, y0, x1, y1 in boxes:
        heatmap[y0:y1, x0:x1] = 1
    return heatmap


def create_annotation(*boxes, **masks):
    return Annotation(np.array(boxes, float), **masks)


def create_smooth_map(seed):
    return cv2.resize(np.random.default_rng(seed).random((5, 5)), (224, 224))


def find_scipy_boxes(mask):
    components = ndimage.find_objects(ndimage.label(mask, np.ones((3, 3)))[0])
    return [[x.start, y.start, x.stop, y.stop] for y, x in components]


def compute_summary(samples):
    scorer = LocalizationScorer()
    for heatmap, annotation in samples:
        scorer.add_image(heatmap, annotation)
    return scorer.compute_summary()


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(0, 10**6), st.floats(0, 0.6))
def test_component_boxes_match_scipy(seed, density):
    mask = np.random.default_rng(seed).random((9, 13)) < density
    assert sorted(find_component_boxes(mask).tolist()) == sorted(find_scipy_boxes(mask))


def test_largest_component_is_first():
    mask = draw_boxes((0, 0, 3, 3), (10, 20, 30, 35)) > 0
    assert find_component_boxes(mask).tolist() == [[10, 20, 30, 35], [0, 0, 3, 3]]


def test_enclosing_box_covers_all_components():
    mask = draw_boxes((0, 0, 3, 3), (10, 20, 30, 35)) > 0
    assert compute_enclosing_box(mask).tolist() == [0, 0, 30, 35]


def test_empty_mask_has_no_enclosing_box():
    assert compute_enclosing_box(draw_boxes() > 0) is None


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.tuples(*[st.integers(1, 15)] * 4), min_size=2, max_size=2))
def test_box_iou_matches_pixel_counts(extents):
    boxes = [(x, y, x + width, y + height) for x, y, width, height in extents]
    first, second = (draw_boxes(box) > 0 for box in boxes)
    assert compute_box_iou(boxes, boxes)[0, 1] == pytest.approx((first & second).sum() / (first | second).sum())


def test_peak_is_the_center_of_the_thickest_plateau():
    heatmap = draw_boxes((0, 0, 30, 2), (30, 10, 51, 21))
    heatmap[0, 0] += 2e-7
    assert find_peak(heatmap) == (15, 40)


def test_summary_of_exact_noisy_and_empty_heatmaps():
    box = (20, 10, 40, 30)
    summary = compute_summary(
        [
            (heatmap, create_annotation(box))
            for heatmap in (draw_boxes(box), draw_boxes(box, (0, 0, 2, 2)), draw_boxes())
        ]
    )
    assert (summary.photos, summary.pxap) == (3, None)
    assert (summary.accuracy, summary.enclosing_accuracy, summary.pointing) == (2 / 3, 1 / 3, 2 / 3)
    assert summary.iou == pytest.approx((1 + 400 / 404) / 3)
    assert summary.highlighted == pytest.approx(804 / 2400 / 3)
    assert (summary.centre_accuracy, summary.centre_pointing) == (0, 1)
    assert summary.centre_iou == pytest.approx(1 / 3, abs=0.01)


def test_mask_decides_pointing_and_void_pixels_are_ignored():
    box = (10, 10, 30, 30)
    mask = draw_boxes((10, 10, 15, 30)) > 0
    score = score_image(
        draw_boxes(box), create_annotation(box, mask=mask, void=draw_boxes((20, 0, 60, 40)) > 0)
    ).heatmap_score
    assert (score.box_iou, score.pointed, score.iou) == (1, False, 0.5)


def test_score_is_independent_of_resolution():
    box, true_box = (10, 5, 40, 30), np.array([15, 5, 45, 35])
    small = score_image(draw_boxes(box), create_annotation(true_box)).heatmap_score
    large = score_image(
        draw_boxes(np.multiply(box, 50), size=(2000, 3000)), create_annotation(true_box * 50)
    ).heatmap_score
    assert vars(large) == pytest.approx(vars(small), abs=0.01)


def test_pxap_and_max_box_accuracy_match_their_definitions_in_any_order():
    samples, scores, labels, curves = [], [], [], []
    for seed in range(5):
        heatmap = create_smooth_map(seed)
        mask, void = heatmap + create_smooth_map(seed + 50) > 1.2, create_smooth_map(seed + 99) > 0.8
        annotation = Annotation(find_component_boxes(mask)[:2], mask=mask, void=void)
        samples.append((heatmap, annotation))
        normalized = (heatmap - heatmap.min()) / np.ptp(heatmap)
        scores.append(normalized[~void])
        labels.append(mask[~void])
        curves.append(
            [compute_box_iou(find_scipy_boxes(normalized > t / 100), annotation.boxes).max() for t in range(100)]
        )
    summary = compute_summary(samples)
    expected = average_precision_score(np.concatenate(labels), np.concatenate(scores))
    assert summary.pxap == pytest.approx(expected, abs=2e-3)
    accuracies = [(np.array(curves) >= threshold).mean(axis=0).max() for threshold in (0.3, 0.5, 0.7)]
    assert summary.max_box_acc_v2 == pytest.approx(np.mean(accuracies))
    assert compute_summary(samples[::-1]) == summary


def test_agreement_with_itself_is_perfect():
    heatmap = create_smooth_map(0)
    assert compute_saliency_agreement(heatmap, heatmap) == pytest.approx((True, 1, 1))


def test_rank_correlation_is_invariant_to_monotonic_transforms():
    heatmap = create_smooth_map(0)
    assert compute_saliency_agreement(heatmap[::80, ::60], heatmap[::80, ::60] ** 3)[1] == pytest.approx(1)


def test_inverted_map_misses_and_is_anticorrelated():
    heatmap = create_smooth_map(0)
    assert compute_saliency_agreement(heatmap, 1 - heatmap)[:2] == pytest.approx((False, -1))


def test_constant_map_has_no_agreement():
    heatmap = create_smooth_map(0)
    assert compute_saliency_agreement(heatmap * 0, heatmap)[:2] == (False, 0)


def test_empty_summary_raises():
    with pytest.raises(InputError, match="None of the images"):
        LocalizationScorer().compute_summary()


def test_non_finite_heatmap_raises():
    with pytest.raises(InputError, match="not finite"):
        score_image(draw_boxes() * np.nan, create_annotation((0, 0, 5, 5)))


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(0, 999), st.integers(2, 50))
def test_rank_correlation_is_pearson_correlation_of_midranks(seed, level_count):
    maps = np.random.default_rng(seed).integers(level_count, size=(2, 6, 7)) / level_count
    midranks = [[(values < x).sum() + (values == x).sum() / 2 for x in values.ravel()] for values in maps]
    assert compute_saliency_agreement(*maps)[1] == pytest.approx(np.corrcoef(midranks)[0, 1])
