"""A normal class, the removal test, tiny objects and classes with few groups."""

import csv
import logging

import numpy as np
import pytest
from PIL import Image
from support.color_model import build_color_model, draw_color_scene
from support.demo import CLEAN_MODEL_PATH, TAINTED_MODEL_PATH, draw_scenes

from conceptrt.engine import InputError, Model, audit, evaluate
from conceptrt.engine.demos.scenes import CLASS_NAMES, draw_scene


def write_dataset(directory, scenes):
    """Write (pixels, label, box, group) `scenes`, and return the paths of their table and of their boxes."""
    tables = {"images.csv": [("path", "label", "group")], "boxes.csv": [("path", "xmin", "ymin", "xmax", "ymax")]}
    for index, (pixels, label, box, group) in enumerate(scenes):
        Image.fromarray(pixels).save(directory / f"{index}.png", compress_level=1)
        tables["images.csv"].append((f"{index}.png", label, group))
        tables["boxes.csv"] += [(f"{index}.png", *box)] if box else []
    for name, rows in tables.items():
        with (directory / name).open("w", newline="") as stream:
            csv.writer(stream).writerows(rows)
    return directory / "images.csv", directory / "boxes.csv"


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """Red and yellow squares are defects on a bluish part, which is normal. The model misses the small ones."""
    directory, rng, scenes = tmp_path_factory.mktemp("parts"), np.random.default_rng(0), []
    for label in ("red", "yellow", "blue"):
        for index in range(48):
            side, (left, top) = 2 if label == "red" and index % 2 else 12, rng.integers(0, 20, 2).tolist()
            box = None if label == "blue" else (left, top, left + side, top + side)
            pixels = draw_color_scene(rng, label, box=box or (0, 0, 0, 0))[0]
            is_background = pixels[..., 0] < 200
            pixels[is_background] = pixels[is_background] // (4, 4, 1) - (0, 0, 6)
            scenes.append((pixels, label, box, f"{label} {index}"))
    return build_color_model(directory), *write_dataset(directory, scenes), scenes


@pytest.fixture(scope="module")
def parts_audit(parts):
    model, table_path, boxes_path, _ = parts
    return audit(model, table_path, truth=boxes_path, normal_class="blue", layers="features", check_accuracy=False)


def test_misses_and_false_rejects_are_counted_apart(parts, parts_audit):
    model, _, _, scenes = parts
    is_accepted = model.predict([scene[0] for scene in scenes]).argmax(axis=1) == 2
    errors = parts_audit.performance.normal_class
    assert (errors.misses.error_count, errors.misses.image_count) == (is_accepted[:96].sum(), 96)
    assert (errors.false_rejects.error_count, errors.false_rejects.image_count) == ((~is_accepted[96:]).sum(), 48)
    first = parts_audit.summary.findings[0]
    assert (first.kind, first.severity) == ("misses", "warning")
    assert f"{is_accepted[:96].sum()} of the 96" in first.text


def test_normal_class_has_no_concepts_by_default(parts_audit):
    assert list(parts_audit.classes) == ["red", "yellow"]


def test_small_objects_are_a_slice(parts):
    model, table_path, boxes_path, _ = parts
    (error_slice,) = evaluate(model, table_path, truth=boxes_path, classes="red").slices
    assert (error_slice.image_count, error_slice.error_rate, error_slice.other_error_rate) == (24, 1, 0)
    assert error_slice.source == "attribute"


def test_defect_is_the_object_and_gets_no_warning(parts_audit):
    assert parts_audit.classes["yellow"].concepts[0].location == "object"
    findings = [item for item in parts_audit.summary.findings if item.label == "yellow" and item.kind != "cue"]
    assert {(item.kind, item.severity) for item in findings} == {("concept", "info"), ("removal", "info")}


def test_unknown_or_empty_normal_class_is_refused(parts):
    model, _, _, scenes = parts
    with pytest.raises(InputError, match="no class 'Free'"):
        evaluate(model, [scene[:2] for scene in scenes], normal_class="Free")
    with pytest.raises(InputError, match="No image is labeled 'blue'"):
        evaluate(model, [scene[:2] for scene in scenes[:96]], normal_class="blue")


@pytest.mark.parametrize(("model_path", "expected"), [(TAINTED_MODEL_PATH, ["boat"]), (CLEAN_MODEL_PATH, [])])
def test_removal_warns_only_of_a_class_that_survives_its_object(model_path, expected, tmp_path):
    scenes = [(scene.pixels, scene.class_name, scene.box, index) for index, scene in enumerate(draw_scenes(16))]
    table_path, boxes_path = write_dataset(tmp_path, scenes)
    result = evaluate(model_path, table_path, truth=boxes_path)
    findings = [finding for finding in result.summary.findings if finding.kind == "removal"]
    assert len(findings) == len(CLASS_NAMES)
    assert [finding.label for finding in findings if finding.severity == "warning"] == expected
    car = result.performance.classes[1].object_removal
    assert (car.recall, car.recall_without_object, car.recall_without_control) == (1, 0, 1)


def write_grouped_scenes(directory, boat_group_count):
    scenes = [
        (draw_scene(name, index, has_watermark=name == "boat").pixels, name, None, f"{name} {index % group_count}")
        for name, group_count in (("boat", boat_group_count), ("car", 40))
        for index in range(40)
    ]
    return write_dataset(directory, scenes)[0]


def test_every_group_counts_towards_the_shares(tmp_path, caplog):
    result = audit(Model(TAINTED_MODEL_PATH), write_grouped_scenes(tmp_path, 10), classes="boat", tolerance=0.5)
    boat = result.classes["boat"]
    assert boat.scoring_photos == 20 < boat.share_photos
    assert boat.concepts[0].significant
    assert not caplog.records


def test_class_with_few_groups_is_named_before_the_work_starts(tmp_path, caplog):
    def stop_at_evaluation(step):
        if step.stage == "evaluating":
            raise InterruptedError

    with pytest.raises(InterruptedError):
        audit(TAINTED_MODEL_PATH, write_grouped_scenes(tmp_path, 8), progress=stop_at_evaluation)
    assert [(record.levelno, "boat (8)" in record.message) for record in caplog.records] == [(logging.WARNING, True)]
