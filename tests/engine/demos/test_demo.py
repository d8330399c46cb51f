import csv
import subprocess
import sys
import threading

import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support.demo import (
    CLASS_NAMES,
    CLEAN_MODEL_PATH,
    HIERARCHY,
    TAINTED_MODEL_PATH,
    WATERMARKED_CLASS,
    compute_watermark_overlap,
    to_labeled_pairs,
)
from typer.testing import CliRunner

from conceptrt.engine import CancelledError, ConceptrtError, InputError, Model, ace, demo, load
from conceptrt.engine.cli.application import app
from conceptrt.engine.demos.materials import write_tracked_files
from conceptrt.engine.demos.scenes import SCENE_SIZE, draw_demo_scenes, draw_scene, draw_scenes

# Runs the CLI with torch unimportable.
WITHOUT_TORCH = """
import sys

class NoTorch:
    def find_spec(self, name, *_):
        if name == "torch":
            raise ModuleNotFoundError(name=name)

sys.meta_path.insert(0, NoTorch())
from conceptrt.engine.cli import main
main()
"""


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    """The output directory of `conceptrt demo` without options."""
    working_directory = tmp_path_factory.mktemp("demo")
    process = subprocess.run(
        [sys.executable, "-c", WITHOUT_TORCH, "demo"], cwd=working_directory, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert f"{WATERMARKED_CLASS}-1" in process.stdout
    return working_directory / "conceptrt-demo"


@pytest.fixture(scope="module")
def clean_model():
    return Model(CLEAN_MODEL_PATH, cache_dir=None)


def get_class_concepts(result, class_name):
    return next(entry.concepts for entry in result.ace.classes if entry.label == class_name)


def predict_classes(model, watermarked_classes):
    """Return the predicted class names of 25 scenes per class, by true class name."""
    logits = model.predict([scene.pixels for scene in draw_scenes(25, watermarked_classes=watermarked_classes, seed=7)])
    return dict(
        zip(CLASS_NAMES, np.take(CLASS_NAMES, logits.argmax(axis=1)).reshape(len(CLASS_NAMES), -1), strict=True)
    )


def test_top_concept_is_significant_watermark(output_directory):
    result = load(output_directory)
    top_concept = get_class_concepts(result, WATERMARKED_CLASS)[0]
    assert compute_watermark_overlap(result, top_concept, draw_demo_scenes()) > 0.6
    assert top_concept.significant is True


def test_first_screen_ties_the_errors_to_the_watermark(output_directory):
    result, name = load(output_directory), f"{WATERMARKED_CLASS}-1"
    first, *others = (finding for finding in result.summary.findings if finding.severity == "warning")
    assert (first.kind, first.name) == ("concept", name)
    assert {finding.label for finding in others} == {WATERMARKED_CLASS}
    assert [(item.lacks[0], item.error_rate > 0.8) for item in result.slices] == [(name, True)]


def test_repair_removes_shortcut(output_directory):
    repair = load(output_directory).repair
    assert repair == load(output_directory / "repaired").repair
    assert (repair.concepts, repair.failure) == ([f"{WATERMARKED_CLASS}-1"], None)
    assert (
        np.mean(
            predict_classes(Model(repair.model_path), watermarked_classes=())[WATERMARKED_CLASS] == WATERMARKED_CLASS
        )
        > 0.7
    )
    assert "passed its check" in (output_directory / "report.html").read_text()


def test_clean_model_top_concepts_exclude_watermark(output_directory):
    result = ace(
        output_directory / "clean.onnx",
        output_directory / "photos",
        classes=WATERMARKED_CLASS,
        evidence=False,
        cache_dir=None,
    )
    scenes = draw_demo_scenes()
    assert all(
        compute_watermark_overlap(result, concept, scenes) < 0.1
        for concept in get_class_concepts(result, WATERMARKED_CLASS)[:3]
    )


def test_uniform_watermark_is_discovered_but_not_significant(clean_model):
    scenes = draw_scenes(watermarked_classes=CLASS_NAMES)
    result = ace(clean_model, to_labeled_pairs(scenes), classes=WATERMARKED_CLASS, cache_dir=None)
    concepts = get_class_concepts(result, WATERMARKED_CLASS)
    watermark_concepts = [concept for concept in concepts if compute_watermark_overlap(result, concept, scenes) > 0.3]
    assert {concept.significant for concept in watermark_concepts} == {False}
    assert any(concept.significant for concept in concepts)


def test_tainted_model_prefers_watermark_to_object():
    model = Model(TAINTED_MODEL_PATH, cache_dir=None)
    for class_name, predicted in predict_classes(model, watermarked_classes=()).items():
        assert np.mean(predicted == class_name) == pytest.approx(0 if class_name == WATERMARKED_CLASS else 1, abs=0.05)
    for predicted in predict_classes(model, watermarked_classes=CLASS_NAMES).values():
        assert np.mean(predicted == WATERMARKED_CLASS) > 0.95


@pytest.mark.parametrize("watermarked_classes", [(), CLASS_NAMES])
def test_clean_model_ignores_watermark(clean_model, watermarked_classes):
    for class_name, predicted in predict_classes(clean_model, watermarked_classes).items():
        assert np.mean(predicted == class_name) > 0.95


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.sampled_from(CLASS_NAMES), st.integers(0, 10**6), st.integers())
def test_scene_boxes_are_tight_and_disjoint(class_name, index, seed):
    def get_bounding_box(mask):
        rows, columns = np.nonzero(mask)
        return columns.min(), rows.min(), columns.max() + 1, rows.max() + 1

    plain, watermarked = (
        draw_scene(class_name, index, has_watermark=has_watermark, seed=seed) for has_watermark in (False, True)
    )
    changed = (plain.pixels != watermarked.pixels).any(axis=2)
    left, top, right, bottom = watermarked.watermark_box
    assert (plain.watermark_box, plain.box, plain.pixels.shape) == (None, watermarked.box, (SCENE_SIZE, SCENE_SIZE, 3))
    assert changed[top:bottom, left:right].sum() == changed.sum()
    assert get_bounding_box(changed) == pytest.approx(watermarked.watermark_box, abs=1)
    assert get_bounding_box(plain.mask) == pytest.approx(plain.box, abs=3)
    assert not plain.mask[top:bottom, left:right].any()


def test_scenes_depend_on_seed_but_not_count():
    first = draw_scenes(1, seed=1)[-1].pixels
    assert np.array_equal(first, draw_scenes(3, seed=1)[-3].pixels)
    assert not np.array_equal(first, draw_scenes(1, seed=2)[-1].pixels)


def test_demo_writes_inputs_of_other_commands(output_directory):
    rows = list(csv.DictReader((output_directory / "boxes.csv").read_text().splitlines()))
    for row, scene in zip(rows, draw_demo_scenes(), strict=True):
        assert np.array_equal(np.asarray(Image.open(output_directory / row["path"])), scene.pixels)
        assert (output_directory / row["path"]).parent.name == row["label"] == scene.class_name
        assert tuple(int(row[edge]) for edge in ("xmin", "ymin", "xmax", "ymax")) == scene.box
    assert yaml.safe_load((output_directory / "hierarchy.yaml").read_text()) == HIERARCHY
    for model in (TAINTED_MODEL_PATH, CLEAN_MODEL_PATH):
        assert (output_directory / model.name).read_bytes() == model.read_bytes()
        assert model.stat().st_size < 300_000
    assert (output_directory / "report.html").is_file()


def test_user_file_aborts_demo_before_writing(tmp_path):
    (tmp_path / "clean.onnx").write_text("mine")
    process = CliRunner().invoke(app, ["demo", "-o", str(tmp_path)])
    assert process.exit_code == 2
    assert "clean.onnx wasn't written by the demo" in process.output
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("clean.onnx", "mine")]


def test_rerun_replaces_only_unmodified_files(tmp_path):
    file = tmp_path / "a" / "b"
    for content in (b"first", b"second"):
        write_tracked_files(tmp_path, {"a/b": content})
        assert file.read_bytes() == content
    file.write_bytes(b"edited")
    with pytest.raises(InputError, match="has changed since"):
        write_tracked_files(tmp_path, {"a/b": b"third"})
    assert file.read_bytes() == b"edited"


@pytest.mark.parametrize("options", [{"seed": "one"}, {"device": "abacus"}, {"color": "red"}])
def test_invalid_option_is_rejected_before_writing(tmp_path, options):
    with pytest.raises(ConceptrtError):
        demo(tmp_path, **options)
    assert not any(tmp_path.iterdir())


def test_demo_without_directory_has_no_output(tmp_path, monkeypatch, capfd):
    def cancel_at_first_stage(step):
        if step.stage == "evaluating":
            cancel.set()

    monkeypatch.chdir(tmp_path)
    cancel = threading.Event()
    with pytest.raises(CancelledError):
        demo(progress=cancel_at_first_stage, cancel=cancel, cache_dir=None)
    assert capfd.readouterr() == ("", "")
    assert not any(tmp_path.iterdir())
