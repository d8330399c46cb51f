"""`repair` of slices and rare concepts, on scenes in which only some boats have the watermark."""

from unittest import mock

import numpy as np
import pytest
from support.demo import CLASS_NAMES, TAINTED_MODEL_PATH, draw_scenes, to_labeled_pairs

from conceptrt.engine import InputError, Model, audit, evaluate, repair
from conceptrt.engine.demos.scenes import draw_scene
from conceptrt.engine.repairs.job import RepairJob


def draw_images(marked_count):
    """Return 80 boats, of which `marked_count` have the watermark, and 40 unmarked scenes of each other class."""
    return to_labeled_pairs(
        draw_scene(name, index, has_watermark=name == "boat" and index < marked_count, seed=5)
        for name in CLASS_NAMES
        for index in range(80 if name == "boat" else 40)
    )


def compute_accuracy(model, class_names, is_marked):
    scenes = draw_scenes(20, watermarked_classes=CLASS_NAMES * is_marked, seed=9)
    scenes = [scene for scene in scenes if scene.class_name in class_names]
    predictions = np.take(CLASS_NAMES, Model(model).predict([scene.pixels for scene in scenes]).argmax(axis=1))
    return np.mean(predictions == [scene.class_name for scene in scenes])


@pytest.fixture(scope="module")
def evaluation():
    return evaluate(TAINTED_MODEL_PATH, images := draw_images(60)), images


def test_slice_of_evaluation_is_repaired_by_balancing(evaluation, tmp_path):
    run, images = evaluation
    section = repair(run, tmp_path, concepts="Slice-1", photos=images, reaudit=False).repair
    assert (section.failure, section.method, section.gain_measured_on) == (None, "balancing", "real")
    assert compute_accuracy(TAINTED_MODEL_PATH, ["boat"], is_marked=False) == 0
    assert compute_accuracy(section.model_path, ["boat"], is_marked=False) > 0.7
    assert compute_accuracy(section.model_path, CLASS_NAMES, is_marked=False) > 0.85


def test_new_audit_shows_slice_that_is_left(evaluation):
    """The original model is audited in place of the repaired one, so its slice must remain."""
    run, images = evaluation
    with mock.patch.object(RepairJob, "create_repaired_model", return_value=Model(TAINTED_MODEL_PATH)):
        result = repair(run, concepts="slice-1", photos=images)
    assert "slice" in [finding.kind for finding in result.repair.remaining.findings if finding.severity == "warning"]
    assert result.repair.remaining_pictures["slice-1"] in result.pictures
    assert "What is left: a new audit, with its own concept names" in " ".join(result.findings())


def test_unknown_slice_is_rejected_with_suggestion(evaluation):
    with pytest.raises(InputError, match=r"doesn't name a concept, slice or rare concept.*slice-1"):
        repair(evaluation[0], concepts="slice-7")


def test_rare_concept_is_repaired(tmp_path):
    run = audit(TAINTED_MODEL_PATH, images := draw_images(6), classes="boat", check_accuracy=False)
    section = repair(run, tmp_path, concepts=run.rare_concepts[0].name, photos=images, reaudit=False).repair
    assert section.failure is None
    assert compute_accuracy(TAINTED_MODEL_PATH, CLASS_NAMES[1:], is_marked=True) == 0
    assert compute_accuracy(section.model_path, CLASS_NAMES[1:], is_marked=True) > 0.8
    assert compute_accuracy(section.model_path, ["boat"], is_marked=False) > 0.7
