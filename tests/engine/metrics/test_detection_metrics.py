import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest
from support.coco import evaluate_with_pycocotools, get_average_precision

from conceptrt.engine.metrics.detection import DetectionScorer, match_detections

BOX, FAR_BOX = [0, 0, 10, 10], [50, 50, 60, 60]
CLASS_COUNT = 3


def draw_boxes(rng, count):
    """Return x, y, width, height on a coarse grid, so that equal overlaps and an IoU of exactly 0.5 occur."""
    return np.hstack([rng.integers(0, 3, (count, 2)), rng.integers(2, 5, (count, 2))])


def convert_to_corners(boxes):
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(0, 10**6), st.integers(1, 5), st.sampled_from([3, 12, 400]))
def test_matches_and_average_precision_agree_with_pycocotools(seed, image_count, max_detection_count):
    rng, scorer = np.random.default_rng(seed), DetectionScorer(CLASS_COUNT)
    annotations, results, true_ids, false_ids, hit_ids = [], [], set(), set(), set()
    for image_id in range(image_count):
        objects, boxes = (
            draw_boxes(rng, rng.integers(8)),
            draw_boxes(rng, rng.integers(image_id == 0, max_detection_count)),
        )
        object_classes, classes = (
            rng.integers(CLASS_COUNT, size=len(objects)),
            rng.integers(CLASS_COUNT, size=len(boxes)),
        )
        scores, is_crowd = rng.integers(20, size=len(boxes)) / 20, rng.random(len(objects)) < 0.2
        matches = match_detections(
            convert_to_corners(boxes), scores, classes, convert_to_corners(objects), object_classes, is_crowd
        )
        scorer.add_image(matches, image_id)
        true_ids.update(np.flatnonzero(matches.is_true) + len(results) + 1)
        false_ids.update(np.flatnonzero(matches.is_false) + len(results) + 1)
        hit_ids.update(np.flatnonzero(matches.find_hits(0)) + len(annotations) + 1)
        for box, class_index, crowd in zip(objects.tolist(), object_classes.tolist(), is_crowd, strict=True):
            item = {"image_id": image_id, "category_id": class_index, "bbox": box, "iscrowd": int(crowd)}
            annotations.append(item | {"id": len(annotations) + 1, "area": 1})
        for box, class_index, score in zip(boxes.tolist(), classes.tolist(), scores, strict=True):
            results.append({"image_id": image_id, "category_id": class_index, "bbox": box, "score": score})
    images, categories = ([{"id": index} for index in range(count)] for count in (image_count, CLASS_COUNT))
    expected = evaluate_with_pycocotools(
        {"images": images, "categories": categories, "annotations": annotations}, results
    )

    outcomes = [
        (detection_id, object_id)
        for item in filter(None, expected.evalImgs)
        for detection_id, object_id, is_ignored in zip(
            item["dtIds"], item["dtMatches"][0], item["dtIgnore"][0], strict=True
        )
        if not is_ignored
    ]
    assert true_ids == {detection_id for detection_id, object_id in outcomes if object_id}
    assert false_ids == {detection_id for detection_id, object_id in outcomes if not object_id}
    assert hit_ids == {object_id for _, object_id in outcomes if object_id}
    np.testing.assert_allclose(
        scorer.compute_average_precision(rng).values, get_average_precision(expected), atol=1e-12
    )


def test_difficult_object_is_neither_hit_nor_missed():
    matches = match_detections([BOX], [0.9], [0], [BOX, FAR_BOX], [0, 0], is_difficult=[True, True])
    assert matches.matched_objects.tolist() == [0]
    assert not np.concatenate([matches.is_true, matches.is_false, matches.find_hits(0), matches.find_misses(0)]).any()


def test_score_threshold_turns_hit_into_miss():
    matches = match_detections([FAR_BOX, BOX], [0.2, 0.9], [0, 0], [BOX, FAR_BOX], [0, 0])
    assert (matches.find_misses(0.1).tolist(), matches.find_misses(0.5).tolist()) == ([False, False], [False, True])


def test_nan_score_is_rejected():
    with pytest.raises(ValueError, match="NaN"):
        match_detections([BOX], [np.nan], [0], [], [])


def score_hits(hits, group_ids):
    scorer = DetectionScorer(2)
    for is_hit, group_id in zip(hits, group_ids, strict=True):
        scorer.add_image(match_detections([BOX] * is_hit, [1] * is_hit, [0] * is_hit, [BOX], [0]), group_id)
    return scorer.compute_average_precision(np.random.default_rng(0))


@pytest.mark.parametrize("hit_count", [0, 14, 20])
@pytest.mark.parametrize("copy_count", [1, 5])
def test_interval_without_false_detections_is_binomial_over_groups(hit_count, copy_count):
    scores = score_hits([index < hit_count for index in range(20)] * copy_count, [*range(20)] * copy_count)
    expected = binomtest(hit_count, 20).proportion_ci()
    np.testing.assert_allclose([scores.intervals[0], scores.mean_interval], [expected] * 2, atol=0.03)
    assert np.isnan([scores.values[1], *scores.intervals[1]]).all()


def test_scorer_without_images_gives_nan():
    assert np.isnan(score_hits([], []).mean)
