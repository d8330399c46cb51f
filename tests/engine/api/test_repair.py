"""`repair` on the demo's models, and `compare` and `explain` on the same audit."""

import csv
import re
import shutil

import numpy as np
import onnx
import onnx_ir
import pytest
from support.browser import PHONE_VIEWPORT, list_clipped_elements, open_report
from support.color_model import build_color_model, draw_labeled_color_scenes
from support.demo import (
    CLASS_NAMES,
    CLEAN_MODEL_PATH,
    TAINTED_MODEL_PATH,
    draw_scenes,
    to_labeled_pairs,
    write_class_directories,
)
from typer.testing import CliRunner

from conceptrt.engine import InputError, Model, audit, compare, load, repair
from conceptrt.engine.cli.application import app

BALANCED_SCENES = [
    scene for classes in ((), CLASS_NAMES) for scene in draw_scenes(20, watermarked_classes=classes, seed=9)
]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("repair")
    images = write_class_directories(directory / "photos", 60)
    audit(shutil.copy(TAINTED_MODEL_PATH, directory), images, classes="boat").save(directory / "run")
    assert invoke_cli("repair", directory / "run", "-o", directory / "repaired", "--concept", "BOAT-1").exit_code == 0
    return directory


def invoke_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def compute_worst_group_accuracy(model):
    predicted = Model(model).predict([scene.pixels for scene in BALANCED_SCENES]).argmax(axis=1)
    return (
        (np.take(CLASS_NAMES, predicted) == [scene.class_name for scene in BALANCED_SCENES])
        .reshape(8, -1)
        .mean(axis=1)
        .min()
    )


def test_repair_raises_worst_group_accuracy(directory):
    section = load(directory / "repaired").repair
    assert compute_worst_group_accuracy(TAINTED_MODEL_PATH) == section.before.worst_group == 0
    assert min(compute_worst_group_accuracy(directory / "repaired/model.onnx"), section.after.worst_group) > 0.6


def test_repair_lowers_watermark_share(directory):
    section = load(directory / "repaired").repair
    assert section.after.share < 0.3 < 0.7 < section.before.share
    assert sum(change.after for change in section.shares) == pytest.approx(1)


def test_source_model_is_unchanged(directory):
    assert (directory / "tainted.onnx").read_bytes() == TAINTED_MODEL_PATH.read_bytes()


@pytest.fixture(scope="module")
def tested_repair(directory):
    test_images = to_labeled_pairs(BALANCED_SCENES)
    options = {"test": test_images, "reaudit": False, "save_counterfactuals": True}
    return repair(directory / "run", directory / "tested", concepts="boat-1", **options).repair


def test_test_images_do_not_affect_model(directory, tested_repair):
    assert (directory / "tested/model.onnx").read_bytes() == (directory / "repaired/model.onnx").read_bytes()


def test_test_accuracies_match_written_model(tested_repair):
    test = tested_repair.test
    for accuracies, model in ((test.before, TAINTED_MODEL_PATH), (test.after, tested_repair.model_path)):
        logits = Model(model).predict([scene.pixels for scene in BALANCED_SCENES])
        predicted = np.take(CLASS_NAMES, logits.argmax(axis=1))
        assert accuracies.accuracy == np.mean(predicted == [scene.class_name for scene in BALANCED_SCENES])
    assert test.gain_interval[0] > 0


def test_counterfactuals_are_written_under_true_labels(directory, tested_repair):
    paths = list((directory / "tested/counterfactuals").glob("*/*.png"))
    assert len(paths) == tested_repair.counterfactuals
    assert {path.name[:16] for path in paths} == {digest[:16] for digest in tested_repair.fitted_digests}
    labels = [path.parent.name for path in paths]
    for model, low, high in ((CLEAN_MODEL_PATH, 0.8, 1), (TAINTED_MODEL_PATH, 0, 0.2)):
        assert low <= np.mean(np.take(CLASS_NAMES, Model(model).predict(paths).argmax(axis=1)) == labels) <= high


@pytest.fixture(scope="module")
def result_with_ordinary_test(directory):
    return repair(directory / "run", concepts="boat-1", test=directory / "photos", reaudit=False)


def test_training_images_are_excluded_from_test(result_with_ordinary_test):
    section = result_with_ordinary_test.repair
    assert section.test.photos == section.checked_photos
    assert len(result_with_ordinary_test.skipped) == section.fitted_photos == len(section.fitted_digests)


def test_ordinary_test_set_without_loss_accepts_repair(result_with_ordinary_test):
    section = result_with_ordinary_test.repair
    assert (section.failure, section.test.before.accuracy, section.test.conflicting) == (None, 1, None)


def test_new_audit_reports_repaired_class_with_pictures(directory):
    result = load(directory / "repaired")
    findings = result.repair.remaining.findings
    assert {finding.label for finding in findings} == {"boat"}
    assert findings[0].text != load(directory / "run").summary.findings[0].text
    assert result.repair.remaining_pictures[findings[0].name] in result.pictures
    assert "What is left: a new audit" in " ".join(result.findings())


@pytest.fixture(scope="module")
def refused_repair(directory):
    """The repair of the concept by which the clean model rightly knows trees."""
    run = audit(CLEAN_MODEL_PATH, directory / "photos", classes="tree")
    test_images = to_labeled_pairs(draw_scenes(30, seed=3))
    return repair(run, directory / "refused", concepts="tree-1", test=test_images).repair


def test_removal_of_object_is_refused(directory, refused_repair):
    assert refused_repair.failure
    assert not (directory / "refused/model.onnx").exists()


@pytest.mark.parametrize(
    ("name", "decision", "basis"),
    [
        ("repaired", "Ship model.onnx", "held-out images that contradict the shortcut"),
        ("tested", "Ship model.onnx", "real test images that contradict the shortcut"),
        ("refused", "Don't change your model", "your 120 test images"),
    ],
)
def test_page_opens_with_decision_and_fits_phone(directory, tested_repair, refused_repair, name, decision, basis):
    with open_report(directory / name / "report.html", viewport=PHONE_VIEWPORT) as page:
        items = page.locator("main li")
        first, gain, cost = items.all_inner_texts()[:3]
        assert first.startswith(decision)
        assert basis in gain + cost
        assert all(re.search(r"points? \([−+]?\d+ to [−+]?\d+\)", text) for text in (gain, cost))
        assert items.nth(2).bounding_box()["y"] < PHONE_VIEWPORT["height"]
        assert list_clipped_elements(page) == []
        assert page.get_by_role("heading", name="On the test images").count() == (name != "repaired")
        page.emulate_media(media="print")
        assert page.locator("#repair figure img").first.is_visible()


@pytest.fixture(scope="module")
def compare_result(directory):
    """The original and repaired models, with two gates on the repaired one and then the same on the original."""
    gates = [
        {"metric": "share", "concept": "boat-1", "max": 0.3},
        {"metric": "Worst group", "concept": "boat-1", "min": 0.6},
    ]
    return compare([directory / "run", directory / "repaired"], gates=gates + [gate | {"run": 1} for gate in gates])


def test_share_gates_fail_before_repair_and_pass_after(compare_result):
    assert [outcome.verdict for outcome in compare_result.comparison.gates] == ["passed", "passed", "failed", "failed"]


def test_comparison_measures_group_accuracies(compare_result):
    before, _ = compare_result.comparison.shares[0].runs
    assert [group.accuracy for group in before.groups] == pytest.approx([1, 0, *[0, 1] * 3], abs=0.15)


def test_compared_shares_sum_to_one(compare_result):
    assert sum(row.runs[1].share for row in compare_result.comparison.shares) == pytest.approx(1)


def test_comparison_report_shows_share(compare_result):
    _, after = compare_result.comparison.shares[0].runs
    assert f"{after.share:.0%}" in compare_result.to_html()


def test_shares_are_measured_on_model_with_other_size_and_labels(directory, tmp_path):
    model = build_color_model(tmp_path)
    other_result = audit(
        Model(model.network.source, scale="1/255", labels=["tree", "boat", "car"]),
        [(pixels, index % 3) for index, (pixels, _) in enumerate(draw_labeled_color_scenes(22))],
        classes="boat",
        layers="features",
        check_accuracy=False,
        saliency="gradient-x-activation",
        evidence=False,
    )
    comparison = compare([directory / "run", other_result], gates=[{"metric": "outside share", "max": 0.5}]).comparison
    assert {len(row.runs) for row in comparison.shares} == {2}
    assert comparison.verdict == "undecided"


def test_failed_repair_exits_with_3_and_keeps_accepted_model(directory, tmp_path):
    shutil.copytree(directory / "repaired", tmp_path / "out")
    concept = load(directory / "run").ace.classes[0].concepts[1]
    outcome = invoke_cli("repair", directory / "run", "-o", tmp_path / "out", "--concept", concept.name)
    assert (outcome.exit_code, "no model was written" in outcome.output) == (3, True)
    assert (tmp_path / "out/model.onnx").read_bytes() == (directory / "repaired/model.onnx").read_bytes()
    assert load(tmp_path / "out").repair.failure is None
    assert load(tmp_path / "out/refused").repair.failure


def test_refusal_of_large_edit_names_images_to_collect(directory):
    result = repair(directory / "run", concepts="detail")
    assert result.repair.failure
    assert "boat without detail (it had" in " ".join(result.findings())


def test_copies_of_one_image_are_too_few_groups(directory):
    scenes = draw_scenes(20)
    pixels = next(scene.pixels for scene in scenes if scene.class_name == "boat")
    images = [(scene.pixels, scene.class_name) for scene in scenes if scene.class_name != "boat"]
    for index in range(30):
        images.append((pixels.copy(), "boat"))
        images[-1][0][0, index] ^= 1
    with pytest.raises(InputError, match="too few groups"):
        repair(directory / "run", concepts="boat-1", photos=images)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"concepts": "boat1"}, "Did you mean 'boat-1'"),
        ({"save_counterfactuals": True}, "needs a directory"),
        ({"photos": to_labeled_pairs(draw_scenes(10))}, "needs 20 images of boat"),
    ],
)
def test_invalid_input_is_rejected(directory, options, message):
    with pytest.raises(InputError, match=message):
        repair(directory / "run", **{"concepts": "boat-1"} | options)


def test_removing_all_concepts_is_rejected(directory):
    run = load(directory / "run")
    with pytest.raises(InputError, match="all the concepts"):
        repair(run, concepts=[concept.name for concept in run.ace.classes[0].concepts])


def test_unlabeled_images_are_rejected(directory):
    with pytest.raises(InputError, match="have no labels"):
        repair(directory / "run", concepts="boat-1", photos=directory / "photos/boat")


def test_foreign_output_file_is_not_replaced(directory, tmp_path):
    (tmp_path / "model.onnx").write_text("user data")
    with pytest.raises(InputError, match="isn't replaced"):
        repair(directory / "run", tmp_path, concepts="boat-1")
    assert (tmp_path / "model.onnx").read_text() == "user data"


def test_source_model_as_output_is_rejected(directory):
    run = audit(directory / "repaired/model.onnx", directory / "photos", classes="boat")
    with pytest.raises(InputError, match="is the model that is being repaired"):
        repair(run, directory / "repaired", concepts="boat-1", overwrite=True)


def test_multilabel_head_is_repaired_and_other_labels_are_unchanged(directory, tmp_path):
    model, pixels = Model(TAINTED_MODEL_PATH, head="multilabel"), [scene.pixels for scene in BALANCED_SCENES]
    run = audit(model, directory / "photos", classes="boat", check_accuracy=False)
    repaired = Model(repair(run, tmp_path, concepts="boat-1", reaudit=False).repair.model_path)
    before, after = model.predict(pixels), repaired.predict(pixels)
    is_boat = np.array([scene.class_name == "boat" for scene in BALANCED_SCENES])
    worst_before, worst_after = (((x[:, 0] > 0) == is_boat).reshape(8, -1).mean(axis=1).min() for x in (before, after))
    assert worst_before == 0 < 0.6 < worst_after
    assert repaired.network.head == "multilabel"
    np.testing.assert_allclose(after[:, 1:], before[:, 1:], atol=1e-4)


def test_foreign_single_logit_model_is_repaired(tmp_path):
    graph = Model(TAINTED_MODEL_PATH).network.build_export_model([])
    graph.metadata_props.clear()
    proto = onnx_ir.to_proto(graph)
    for tensor in (tensor for tensor in proto.graph.initializer if tensor.name.startswith("classifier.")):
        rows = onnx.numpy_helper.to_array(tensor)
        tensor.CopyFrom(onnx.numpy_helper.from_array(rows[:1] - rows[1:2], tensor.name))
    proto.graph.ClearField("value_info")
    proto.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 1
    onnx.save(proto, tmp_path / "foreign.onnx")
    preprocessing = vars(Model(TAINTED_MODEL_PATH).preprocessing)
    model = Model(tmp_path / "foreign.onnx", labels=["car", "boat"], **preprocessing)
    images = to_labeled_pairs(draw_scenes(60)[:120])
    result = repair(
        audit(model, images, classes="boat"), tmp_path, concepts="boat-1", photos=images, model=model, reaudit=False
    )
    test_scenes = [scene for scene in BALANCED_SCENES if scene.class_name in ("car", "boat")]
    for candidate, low, high in ((model, 0, 0.6), (Model(result.repair.model_path), 0.85, 1)):
        is_boat = candidate.predict([scene.pixels for scene in test_scenes])[:, 1] > 0
        assert low <= np.mean(is_boat == [scene.class_name == "boat" for scene in test_scenes]) <= high
    assert onnx.load(result.repair.model_path).graph.output == proto.graph.output


def test_unseen_classes_keep_accuracy(directory, tmp_path):
    images = {label: directory / "photos" / label for label in ("boat", "car")}
    section = repair(directory / "run", tmp_path, concepts="boat-1", photos=images, reaudit=False).repair
    unseen = [scene for scene in draw_scenes(30, watermarked_classes=(), seed=4) if scene.class_name not in images]
    predicted = np.take(
        CLASS_NAMES, Model(section.model_path).predict([scene.pixels for scene in unseen]).argmax(axis=1)
    )
    assert (section.unseen_classes, np.mean(predicted == [scene.class_name for scene in unseen]) > 0.95) == (2, True)


@pytest.fixture(scope="module")
def explain_output(directory):
    """The result and the CSV rows of `explain` for the watermark, on images where cars have it too."""
    images = write_class_directories(directory / "marked", 8, watermarked_classes=("boat", "car"), seed=3)
    invoke_cli("explain", directory / "run", images, "--concept", "boat-1", "-o", directory / "explained")
    lines = (directory / "explained/photos.csv").read_text("utf-8-sig").splitlines()
    return load(directory / "explained"), list(csv.DictReader(lines))


def test_explain_ranks_misclassifications_first_then_by_push(explain_output):
    _, rows = explain_output
    assert [row["label"] for row in rows[:16]] == ["car"] * 8 + ["boat"] * 8
    assert [row["is_mistake"] for row in rows] == ["True"] * 8 + ["False"] * 24
    for group in (rows[:8], rows[8:]):
        assert [float(row["push"]) for row in group] == sorted((float(row["push"]) for row in group), reverse=True)


def test_explain_attributes_misclassifications_to_watermark(explain_output):
    result, _ = explain_output
    assert (result.ranking.mistakes, next(iter(result.ranking.accounts_for.items()))) == (8, ("boat-1", 8))
    assert "Removing boat-1 corrects 8." in result.findings()[0]


def test_explanations_keep_input_order(explain_output):
    result, rows = explain_output
    assert [explanation.path for explanation in result.explanations] == sorted(row["path"] for row in rows)
