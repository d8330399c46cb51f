"""Performance, slices, rare concepts and gates, from `evaluate` and from `audit`."""

import csv
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from PIL import Image
from sklearn import metrics
from support.browser import open_report
from support.demo import CLASS_NAMES, CLEAN_MODEL_PATH, TAINTED_MODEL_PATH, draw_labeled_scenes
from typer.testing import CliRunner

from conceptrt.engine import InputError, Model, PhotoTable, audit, compare, evaluate, load
from conceptrt.engine.cli.application import app
from conceptrt.engine.demos.scenes import draw_scene

SCENES_PER_CLASS, UNMARKED_BOAT_COUNT = 80, 20


def has_watermark(class_name, index):
    return class_name == "boat" and index >= UNMARKED_BOAT_COUNT


@pytest.fixture(scope="module")
def table_path(tmp_path_factory):
    """A table of scenes. The model, which tells boats by their watermark, fails on the boats that lack it."""
    directory = tmp_path_factory.mktemp("secret-scenes")
    rows = [("path", "label")]
    for name in CLASS_NAMES:
        for index in range(SCENES_PER_CLASS):
            scene = draw_scene(name, index, has_watermark=has_watermark(name, index))
            Image.fromarray(scene.pixels).save(directory / f"{name}-{index}.png", compress_level=1)
            rows.append((f"{name}-{index}.png", name))
    with (directory / "scenes.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows(rows)
    return directory / "scenes.csv"


@pytest.fixture(scope="module")
def evaluation(table_path):
    return evaluate(TAINTED_MODEL_PATH, table_path)


@pytest.fixture(scope="module")
def audit_result(table_path):
    return audit(TAINTED_MODEL_PATH, table_path, tolerance=0.5)


def is_unmarked_boat(path):
    name, index = path.rpartition("/")[2].removesuffix(".png").split("-")
    return name == "boat" and not has_watermark(name, int(index))


def run_command(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def test_performance_matches_scikit_learn(table_path, evaluation):
    paths = sorted(table_path.parent.glob("*.png"))
    expected = [CLASS_NAMES.index(path.name.split("-")[0]) for path in paths]
    predicted = Model(TAINTED_MODEL_PATH).predict(paths).argmax(axis=1)
    performance = evaluation.performance
    precisions, recalls, _, counts = metrics.precision_recall_fscore_support(expected, predicted, average=None)
    assert performance.accuracy == pytest.approx(metrics.accuracy_score(expected, predicted))
    assert performance.accuracy < 0.97
    actual = [(item.precision, item.recall, item.image_count) for item in performance.classes]
    np.testing.assert_allclose(actual, np.column_stack([precisions, recalls, counts]))
    confusion = [[performance.confusion[true].get(name, 0) for name in CLASS_NAMES] for true in CLASS_NAMES]
    assert confusion == metrics.confusion_matrix(expected, predicted).tolist()


def test_only_slice_is_the_boats_without_the_watermark(evaluation):
    (error_slice,) = evaluation.slices
    assert error_slice.label == "boat"
    assert all(map(is_unmarked_boat, error_slice.paths[:10]))
    assert error_slice.error_rate > 0.8 > 0.1 > error_slice.other_error_rate


def test_table_column_that_explains_the_errors_is_the_slice(table_path):
    header, *rows = table_path.read_text().splitlines()
    sites = [";" + ("Annex" if is_unmarked_boat(row.split(",")[0]) else "main") for row in rows]
    lines = [header + ";site", *map(str.__add__, rows, sites, strict=True)]
    (path := table_path.with_name("sites.csv")).write_text("\n".join(lines).replace(",", ";"))
    (error_slice,) = evaluate(TAINTED_MODEL_PATH, PhotoTable(path, group_column="none")).slices
    assert (error_slice.source, error_slice.image_count) == ("column", UNMARKED_BOAT_COUNT)
    assert error_slice.description in ("whose site is “Annex”", "whose site is not “main”")


def test_attribute_that_explains_the_errors_is_the_slice():
    scenes = draw_labeled_scenes(60, watermarked_classes=())
    images = [(pixels // 16 if index % 4 == 0 else pixels, label) for index, (pixels, label) in enumerate(scenes)]
    error_slice = evaluate(CLEAN_MODEL_PATH, images).slices[0]
    assert (error_slice.source, error_slice.label) == ("attribute", None)
    assert all(int(path.split()[-1]) % 4 == 0 for path in error_slice.paths)


def test_requested_class_is_read_whole_and_others_are_sampled(table_path):
    performance = evaluate(TAINTED_MODEL_PATH, table_path, classes="boat").performance
    assert (performance.classes[0].image_count, performance.image_count) == (SCENES_PER_CLASS, SCENES_PER_CLASS + 100)
    assert performance.sampled_classes == ["car", "flower", "tree"]


def test_wordnet_class_has_its_short_name(tmp_path):
    graph = (
        '<ir_version: 9, opset_import: ["": 20]> net (float[N, 3, 16, 16] x) => (float[N, 1000] y) {'
        "c = Conv(x, w) r = Relu(c) p = GlobalAveragePool(r) f = Flatten(p) y = MatMul(f, v) }"
    )
    proto, rng = onnx.parser.parse_model(graph), np.random.default_rng(0)
    for name, shape in {"w": (4, 3, 3, 3), "v": (4, 1000)}.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(rng.normal(size=shape).astype(np.float32), name))
    onnx.save(proto, tmp_path / "net.onnx")
    model = Model(tmp_path / "net.onnx", scale="1/255", labels="imagenet")
    images = {"tench": list(rng.integers(256, size=(4, 16, 16, 3), dtype=np.uint8))}
    result = evaluate(model, images, gates=[{"metric": "recall", "class": "tench", "min": 0}])
    assert (result.performance.classes[0].label, result.verdict) == ("tench", "passed")


def test_unlabeled_images_are_refused():
    with pytest.raises(InputError, match="no labels"):
        evaluate(TAINTED_MODEL_PATH, [pixels for pixels, _ in draw_labeled_scenes(2)])


def test_audit_of_unlabeled_images_says_that_errors_were_not_counted():
    result = audit(TAINTED_MODEL_PATH, [pixels for pixels, _ in draw_labeled_scenes(30)], classes="boat", tolerance=0.5)
    assert (result.performance, result.slices) == (None, None)
    assert "errors can't be counted" in result.summary.unchecked[0]


def test_audit_has_the_evaluations_figures(evaluation, audit_result):
    assert audit_result.performance == evaluation.performance
    assert audit_result.slices[0].paths == evaluation.slices[0].paths


def test_audit_links_the_slice_to_the_concept_that_it_lacks(audit_result):
    assert "boat-1" in audit_result.slices[0].lacks
    assert any(finding.kind == "slice" and "boat-1" in finding.text for finding in audit_result.summary.findings)


def test_summary_lists_warnings_first(audit_result):
    severities = [finding.severity for finding in audit_result.summary.findings]
    assert severities == sorted(severities, reverse=True)
    assert (audit_result.summary.findings[0].label, severities[0]) == ("boat", "warning")


def test_object_and_surroundings_are_told_apart_without_ground_truth(audit_result):
    concepts = audit_result.classes["car"].concepts
    assert concepts[0].location == "object"
    assert max(concepts, key=lambda concept: concept.area).location == "surroundings"


@pytest.mark.parametrize(("model_path", "expected_count"), [(TAINTED_MODEL_PATH, 1), (CLEAN_MODEL_PATH, 0)])
def test_rare_mark_is_a_warning_only_if_the_model_uses_it(model_path, expected_count):
    images = [
        (draw_scene(name, index, has_watermark=name == "boat" and index < 8).pixels, name)
        for name in CLASS_NAMES
        for index in range(SCENES_PER_CLASS)
    ]
    result = audit(model_path, images, classes="boat", check_accuracy=False, tolerance=0.5)
    significant = [concept for concept in result.rare_concepts if concept.significant]
    assert len(significant) == expected_count
    for concept in significant:
        assert len(concept.paths) >= 6
        assert {int(path.split()[-1]) for path in concept.paths} <= set(range(8))
    assert sum(finding.kind == "rare_concept" for finding in result.summary.findings) == expected_count


def test_saved_run_lists_the_slices_files_and_loads_again(audit_result, tmp_path):
    audit_result.save(tmp_path)
    with (tmp_path / "slices.csv").open(encoding="utf-8-sig") as stream:
        assert [row["path"] for row in csv.DictReader(stream)] == audit_result.slices[0].paths
    assert load(tmp_path) == audit_result


def test_private_run_leaves_no_path_of_an_earlier_one(audit_result, tmp_path):
    audit_result.save(tmp_path)
    audit_result.without_photos().save(tmp_path)
    assert [path.name for path in tmp_path.iterdir() if b"boat-3.png" in path.read_bytes()] == []
    assert [path.name for path in tmp_path.iterdir() if b"secret-scenes" in path.read_bytes()] == []


@pytest.mark.parametrize(
    ("gate", "expected"),
    [
        ({"metric": "recall", "min": 0.9}, "failed"),
        ({"metric": "recall", "class": "car", "min": 0.9}, "passed"),
        ({"metric": "recall", "class": "plane", "min": 0.9}, "undecided"),
        ({"metric": "precision", "class": "boat", "min": 0.9}, "passed"),
        ({"metric": "accuracy", "min": 0.99}, "failed"),
        ({"metric": "slice_error_rate", "max": 0.5}, "failed"),
        ({"metric": "slice_error_rate", "class": "car", "max": 0.5}, "passed"),
        ({"metric": "warning_count", "max": 0}, "failed"),
        ({"metric": "warning_count", "max": 5}, "passed"),
    ],
)
def test_gate_verdict(evaluation, gate, expected):
    assert compare([evaluation, evaluation], gates=[gate]).comparison.verdict == expected


def test_gate_that_needs_two_runs_is_refused_early():
    with pytest.raises(InputError, match="Gate 1 needs"):
        evaluate("absent.onnx", "absent", gates=[{"metric": "recall", "max_drop": 0.1}])


def test_failed_gate_sets_the_exit_status_and_the_junit_file(table_path, tmp_path):
    (tmp_path / "gates.toml").write_text('[[gate]]\nname = "<recall>"\nmetric = "recall"\nmin = 0.9\n')
    words = "evaluate", TAINTED_MODEL_PATH, table_path, "-o", tmp_path / "out"
    assert run_command(*words, "--gates", tmp_path / "gates.toml").exit_code == 3
    (case,) = ElementTree.parse(tmp_path / "out/gates.junit.xml").getroot()
    assert (case.get("name"), [child.tag for child in case]) == ("<recall>", ["failure"])
    assert run_command(*words).exit_code == 0
    assert not (tmp_path / "out/gates.junit.xml").exists()


@pytest.mark.parametrize("fixture_name", ["evaluation", "audit_result"])
def test_first_screen_shows_the_slice_and_the_limits_on_a_phone(request, fixture_name, tmp_path):
    with open_report(
        request.getfixturevalue(fixture_name).save(tmp_path), viewport={"width": 390, "height": 800}
    ) as page:
        text = page.inner_text("#findings")
        assert all(words in text for words in ("is right on", "error slice", "What this run could not check"))
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
