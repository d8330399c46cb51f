"""`evaluate` and `audit` for detectors, segmenters, regressors and multi-label classifiers."""

import csv
import json

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy import stats
from sklearn import metrics
from support.browser import PHONE_VIEWPORT, list_clipped_elements, open_report
from support.encoder import write_encoder
from support.graphs import save_model
from support.task_models import CLASS_NAMES, OBJECT_SIDE, SIZE, build_detector, build_regressor, build_segmenter

from conceptrt.engine import InputError, Model, audit, batch, compare, evaluate, explain, hint, load, locate, name, tcav

IMAGE_COUNT, SMALL_SIDE = 90, 6
SETTINGS = {"discovery_photos": 12, "scoring_photos": 24, "clusters": 6}


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """Return the directory of the scenes, and each one's (class_index, left, top, side) squares.

    A scene has up to two squares of different classes. A third are too small for the detector. In every ninth scene,
    the ground truth omits a red square.
    """
    directory, rng, all_objects = tmp_path_factory.mktemp("scenes"), np.random.default_rng(0), []
    for subdirectory in ("images", "masks"):
        (directory / subdirectory).mkdir()
    for index in range(IMAGE_COUNT):
        objects = [
            (
                class_index,
                left + 16 * int(rng.integers(2)),
                16 * int(rng.integers(6)),
                int(rng.choice([SMALL_SIDE, OBJECT_SIDE, OBJECT_SIDE])),
            )
            for class_index, left in zip(rng.permutation(3).tolist()[: index % 3 or 2], (0, 64), strict=False)
        ] * (index % 9 > 0)
        pixels = np.kron(rng.integers(90, 140, (16, 16, 3), np.uint8), np.ones((8, 8, 1), np.uint8))
        mask = np.zeros((SIZE, SIZE), np.uint8)
        for class_index, left, top, side in objects or [(0, 48, 48, OBJECT_SIDE)]:
            pixels[top : top + side, left : left + side] = 255 * np.eye(3)[class_index]
            mask[top : top + side, left : left + side] = (class_index + 1) * bool(objects)
        Image.fromarray(pixels).save(directory / f"images/{index:02}.png", compress_level=1)
        Image.fromarray(mask).save(directory / f"masks/{index:02}.png")
        all_objects.append(objects)
    annotations = [
        {
            "image_id": index,
            "category_id": class_index + 1,
            "bbox": [left, top, side, side],
            "area": side**2,
            "iscrowd": 0,
        }
        for index, objects in enumerate(all_objects)
        for class_index, left, top, side in objects
    ]
    coco = {
        "images": [{"id": i, "file_name": f"{i:02}.png", "width": SIZE, "height": SIZE} for i in range(IMAGE_COUNT)],
        "annotations": [item | {"id": number} for number, item in enumerate(annotations, start=1)],
        "categories": [{"id": number, "name": name} for number, name in enumerate(CLASS_NAMES, start=1)],
    }
    (directory / "coco.json").write_text(json.dumps(coco))
    return directory, all_objects


def list_paths(directory):
    return sorted((directory / "images").iterdir())


def write_table(path, header, rows):
    with path.open("w", newline="") as stream:
        csv.writer(stream).writerows([header, *rows])
    return path


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    return Model(save_model(build_detector(), tmp_path_factory.mktemp("detector")))


@pytest.fixture(scope="module")
def detection_audit(detector, scenes):
    directory, _ = scenes
    return audit(detector, directory / "images", truth=directory / "coco.json", classes="red", settings=SETTINGS)


@pytest.fixture(scope="module")
def segmenter(tmp_path_factory):
    path = save_model(build_segmenter(), tmp_path_factory.mktemp("segmenter"))
    return Model(path, scale="1/255", labels=["background", *CLASS_NAMES])


@pytest.fixture(scope="module")
def segmentation_audit(segmenter, scenes):
    directory, _ = scenes
    return audit(segmenter, directory / "images", truth=directory / "masks", classes="green", settings=SETTINGS)


@pytest.fixture(scope="module")
def regression(tmp_path_factory, scenes):
    """Return the regressor, the true counts of red and green squares, and the audit."""
    directory, all_objects = scenes
    path = save_model(build_regressor(2), tmp_path_factory.mktemp("regressor"))
    model = Model(path, task="regression", scale="1/255", labels=CLASS_NAMES[:2])
    counts = np.array([[sum(item[0] == index for item in objects) for index in range(2)] for objects in all_objects])
    rows = [(path, *row) for path, row in zip(list_paths(directory), counts, strict=True)]
    table_path = write_table(directory / "counts.csv", ("path", *CLASS_NAMES[:2]), rows)
    return model, counts, audit(model, table_path, classes="green", settings=SETTINGS)


@pytest.fixture(scope="module")
def regression_audit(regression):
    return regression[2]


def test_average_precision_matches_pycocotools(detector, scenes, detection_audit):
    directory, _ = scenes
    detections = [
        {"image_id": index, "category_id": int(label) + 1, "bbox": [*box[:2], *(box[2:] - box[:2])], "score": score}
        for index, found in enumerate(detector.detect(list_paths(directory), min_score=0.001))
        for box, score, label in zip(found.boxes, found.scores, found.class_indices, strict=True)
    ]
    truth = COCO(directory / "coco.json")
    truth.dataset["info"] = {}
    oracle = COCOeval(truth, truth.loadRes(detections), "bbox")
    oracle.evaluate()
    oracle.accumulate()
    expected = oracle.eval["precision"][0, :, :, 0, -1].mean(axis=0)
    assert 0.3 < expected.min() < 0.9
    assert [item.average_precision for item in detection_audit.performance.classes] == pytest.approx(expected, abs=5e-3)


def test_small_objects_are_the_slice_of_the_misses(detection_audit):
    (error_slice,) = (item for item in detection_audit.slices if item.error_kind == "misses")
    assert error_slice.description.startswith("that are smaller than")
    assert (error_slice.error_rate, error_slice.other_error_rate) == (1, 0)


def test_false_detections_rest_on_the_unannotated_squares(detection_audit):
    red = detection_audit.classes["red"]
    assert red.false_detection_count == 10
    assert red.concepts[0].false_detection_share > 0.8


@pytest.mark.parametrize("fixture_name", ["detection_audit", "segmentation_audit"])
def test_leading_concept_is_the_object_and_little_is_context(request, fixture_name):
    result = request.getfixturevalue(fixture_name)
    (class_result,) = result.classes.values()
    leading = class_result.concepts[0]
    assert (leading.significant, leading.location) == (True, "object")
    assert abs(class_result.outside_share) < 0.15
    assert not [item for item in result.summary.findings if (item.kind, item.severity) == ("concept", "warning")]


def test_detector_without_ground_truth_is_audited_on_its_own_detections(detector, scenes):
    result = audit(detector, scenes[0] / "images", classes="blue", settings=SETTINGS)
    assert result.performance is None
    assert result.classes["blue"].concepts[0].share > 0.8
    with pytest.raises(InputError, match="Give the ground truth as `truth`"):
        evaluate(detector, scenes[0] / "images")


def test_iou_matches_scikit_learn(segmenter, scenes, segmentation_audit):
    directory, _ = scenes
    true = np.ravel([np.asarray(Image.open(path)) for path in sorted((directory / "masks").iterdir())])
    predicted, performance = np.ravel(segmenter.segment(list_paths(directory))), segmentation_audit.performance
    expected = [score(true, predicted, average=None) for score in (metrics.jaccard_score, metrics.recall_score)]
    np.testing.assert_allclose([(item.iou, item.recall) for item in performance.classes], np.transpose(expected)[1:])
    assert performance.mean_iou == pytest.approx(expected[0].mean())


def test_masks_that_count_classes_from_one_are_rejected(segmenter, scenes, tmp_path):
    for path in (scenes[0] / "masks").iterdir():
        Image.fromarray(np.minimum(np.asarray(Image.open(path)), 2) + 1).save(tmp_path / path.name)
    with pytest.raises(InputError, match=r"one above the model's class.*classes\.txt"):
        evaluate(segmenter, scenes[0] / "images", truth=tmp_path)


def test_regressor_without_any_labels_is_not_taken_for_classifier(scenes, tmp_path):
    model = Model(save_model(build_regressor(3), tmp_path), scale="1/255")
    with pytest.raises(InputError, match='`task="classification"` or `task="regression"`'):
        audit(model, scenes[0] / "images")


def test_name_and_batch_take_a_detector(detector, detection_audit, scenes, tmp_path):
    named = name(
        detection_audit, encoder=write_encoder(tmp_path / "encoder"), vocabulary=["watermark", "stempel", "sky"]
    )
    assert named.naming is not None
    assert named.classes["red"].concepts[0].share == detection_audit.classes["red"].concepts[0].share
    (tmp_path / "plan.toml").write_text(
        f"models.yolo = '{detector.network.source}'\nphotos.all = '{scenes[0] / 'images'}'\n"
        f"[analyses.audit]\ntruth = '{scenes[0] / 'coco.json'}'\nclasses = ['red']\nclusters = 6"
    )
    batch(tmp_path / "plan.toml", tmp_path / "out")
    (path,) = (tmp_path / "out").glob("*/**/results.json")
    assert load(path).performance == detection_audit.performance


def test_class_in_every_image_is_played_against_images_without_their_object(segmenter, scenes):
    directory, all_objects = scenes
    paths = [path for path, items in zip(list_paths(directory), all_objects, strict=True) if 1 in [x[0] for x in items]]
    result = audit(segmenter, paths, truth=directory / "masks", classes="green", settings=SETTINGS)
    assert result.classes["green"].concepts[0].significant


def test_regression_errors_match_scikit_learn(scenes, regression):
    model, counts, result = regression
    expected = metrics.mean_absolute_error(counts, model.predict(list_paths(scenes[0])), multioutput="raw_values")
    assert [item.mean_absolute_error for item in result.performance.classes] == pytest.approx(expected, rel=1e-4)
    assert result.performance.mean_absolute_error == pytest.approx(expected.mean(), rel=1e-4)


def test_regressors_leading_concept_raises_its_output(regression_audit):
    leading = regression_audit.classes["green"].concepts[0]
    assert leading.significant
    assert leading.share > 0.7 > 0.2 > leading.area


def test_multilabel_performance_matches_scikit_learn(scenes, tmp_path):
    directory, all_objects = scenes
    path = save_model(build_regressor(3, head_b=np.full(3, -0.5)), tmp_path)
    model = Model(path, head="multilabel", scale="1/255", labels=CLASS_NAMES)
    true = np.array([[any(item[0] == index for item in objects) for index in range(3)] for objects in all_objects], int)
    rows = [(path, *row) for path, row in zip(list_paths(directory), true, strict=True)]
    performance = evaluate(model, write_table(tmp_path / "labels.csv", ("path", *CLASS_NAMES), rows)).performance
    predicted = model.predict(list_paths(directory)) > 0
    expected = np.transpose(metrics.precision_recall_fscore_support(true, predicted, average=None)[:2])
    np.testing.assert_allclose([(item.precision, item.recall) for item in performance.classes], expected)
    assert 0.2 < performance.accuracy == metrics.accuracy_score(true, predicted) < 0.9


@pytest.mark.parametrize("fixture_name", ["detection_audit", "segmentation_audit", "regression_audit"])
def test_run_is_saved_and_its_report_fits_a_phone(request, fixture_name, tmp_path):
    result = request.getfixturevalue(fixture_name)
    report_path = result.save(tmp_path)
    assert load(tmp_path) == result
    with open_report(report_path, viewport=PHONE_VIEWPORT) as page:
        assert list_clipped_elements(page) == []
        assert result.findings()[0] in page.locator("#findings").inner_text()


@pytest.fixture(params=["detection_audit", "segmentation_audit", "regression_audit"])
def task_audit(request):
    return request.getfixturevalue(request.param)


def split_paths(scenes, result):
    """Return the scenes with a large square of the audited class, and those with none of that class."""
    (directory, all_objects), class_index = scenes, CLASS_NAMES.index(next(iter(result.classes)))
    sides = [[side for index, _, _, side in objects if index == class_index] for objects in all_objects]
    pairs = [
        pair
        for pair, objects in zip(zip(list_paths(directory), sides, strict=True), all_objects, strict=True)
        if objects
    ]
    return [[path for path, found in pairs if found == expected] for expected in ([OBJECT_SIDE], [])]


def test_explain_and_locate_find_the_leading_concept(task_audit, scenes):
    concept_name = next(iter(task_audit.classes.values())).concepts[0].name
    present, absent = (paths[:4] for paths in split_paths(scenes, task_audit))
    concepts = [
        item.find_concept(concept_name)
        for item in explain(task_audit, present + absent, concept=concept_name).explanations
    ]
    assert concepts[4:] == [None] * 4
    assert min(concept.own_push for concept in filter(None, concepts)) > 0.5
    assert all(len(image.boxes) for image in locate(task_audit, present, concept=concept_name).localization.located)


def test_compare_gives_a_model_its_own_shares(task_audit):
    leading = next(iter(task_audit.classes.values())).concepts[0]
    metric = {"detection": "mean_average_precision", "segmentation": "mean_iou", "regression": "mean_absolute_error"}
    gates = [{"metric": metric[task_audit.performance.task], "max_drop": 0}]
    comparison = compare([task_audit, task_audit], gates=gates).comparison
    assert comparison.verdict == "passed"
    row = next(row for row in comparison.shares if row.concept == leading.name)
    assert [run.share for run in row.runs] == pytest.approx([leading.share] * 2, abs=0.25)
    with_object, without_object = row.runs[0].groups[:2]
    assert with_object.accuracy > 0.6 > 0.3 > without_object.accuracy  # a third of the squares are too small


def test_tcav_and_hint_take_a_detector(detector, detection_audit, scenes):
    present, absent = split_paths(scenes, detection_audit)
    (red,) = tcav(detector, scenes[0] / "images", concepts={"red square": present[:8]}, classes="red").tcav.classes
    assert red.concepts[0].effect > 0
    probes = hint(detector, present + absent, concepts="red", tolerance=0.5).hint.concepts
    assert probes[0].responsible[0].index == 0


def test_compare_pairs_detectors_on_same_objects(detector, scenes, detection_audit, tmp_path):
    biases = {f"class_b{stride}": [-10.0, -10.0, -30.0] for stride in (8, 16, 32)}
    inputs = {"photos": scenes[0] / "images", "truth": scenes[0] / "coco.json"}
    blind = evaluate(save_model(build_detector(**biases), tmp_path), **inputs)
    gates = [{"metric": "average_precision", "class": name, "max_drop": 0.05} for name in ("red", "blue")]
    result = compare({"old": detection_audit, "new": blind}, gates=gates)
    overall, red, _, blue = result.comparison.performance
    expected = [run.performance.mean_average_precision for run in (detection_audit, blind)]
    assert [entry.accuracy for entry in overall.runs] == pytest.approx(expected, abs=5e-3)
    assert (red.runs[1].difference, red.runs[1].is_significant, blue.runs[1].is_significant) == (0, False, True)
    assert [gate.verdict for gate in result.comparison.gates] == ["passed", "failed"]
    assert "clearly worse in average precision of blue" in " ".join(result.findings())


def test_compare_pairs_regressors_by_output_name(scenes, regression, tmp_path):
    model, counts, first = regression
    path = save_model(
        build_regressor(2, "y = Gather<axis=1>(counts, order)", order=[1, 0], head_b=[0.0, 2.0]), tmp_path
    )
    swapped = Model(path, task="regression", scale="1/255", labels=["green", "red"])
    second = evaluate(swapped, first.provenance.settings["photos_path"])
    result = compare([first, second])
    _, red, green = result.comparison.performance
    errors = np.abs(model.predict(list_paths(scenes[0])) + np.array([[[0, 0]], [[0, 2]]]) - counts)
    differences = (errors[1] - errors[0])[:, 1]
    assert (red.runs[1].difference, green.runs[1].difference) == pytest.approx((0, differences.mean()), abs=1e-4)
    expected = stats.ttest_1samp(differences, 0).confidence_interval()
    assert green.runs[1].difference_interval == pytest.approx(expected, abs=0.03)
    assert "clearly worse in mean absolute error of green" in " ".join(result.findings())


def test_compare_needs_truth_for_other_images(segmentation_audit, scenes):
    runs, paths = [segmentation_audit] * 2, list_paths(scenes[0])[:30]
    assert "(--truth)" in " ".join(compare(runs, photos=paths).comparison.notes)
    overall = compare(runs, photos=paths, truth=scenes[0] / "masks").comparison.performance[0]
    assert (overall.kind, overall.image_count, overall.runs[1].difference) == ("mean_iou", 30, 0)
