"""`attack` on the demo's clean model."""

import numpy as np
import pytest
from support.demo import CLASS_NAMES, CLEAN_MODEL_PATH, HIERARCHY, draw_scenes, to_labeled_pairs
from typer.testing import CliRunner

from conceptrt.engine import InputError, Model, attack, hint, load
from conceptrt.engine.cli.application import app
from conceptrt.engine.data.image_record import ImageRecord
from conceptrt.engine.demos.materials import write_demo_files

SCENES = to_labeled_pairs(draw_scenes(8, watermarked_classes=(), seed=1))
CARS = [scene for scene in SCENES if scene[1] == "car"]
NON_CARS = [scene for scene in SCENES if scene[1] != "car"]


@pytest.fixture(scope="module")
def model():
    return Model(CLEAN_MODEL_PATH, device="cpu")


@pytest.fixture(scope="module")
def run(model):
    return hint(model, to_labeled_pairs(draw_scenes(16, watermarked_classes=())), hierarchy=HIERARCHY, tolerance=0.5)


@pytest.fixture(scope="module")
def result(run, model):
    return attack(run, SCENES, concept="car", model=model)


def test_attack_reaches_target_within_epsilon(result, model):
    section, pixels = result.attack, result.arrays[result.attack.pixels]
    originals = [SCENES[int(record.path.split()[1])][0] for record in section.attacked]
    inputs = np.array([model.decode_image(ImageRecord.from_source(image, 0)).pixels for image in originals])
    distances = np.abs(pixels.astype(int) - inputs).max(axis=(1, 2, 3))
    is_reached = model.predict(pixels).argmax(axis=1) == CLASS_NAMES.index("car")
    assert pixels.dtype == np.uint8
    assert distances.tolist() == [record.distance for record in section.attacked]
    assert distances.max() <= section.epsilon
    assert is_reached.tolist() == [record.reached for record in section.attacked]
    assert section.success == is_reached.mean() >= 0.95


def test_attack_stops_at_target_confidence(result):
    steps = [record.steps for record in result.attack.attacked]
    assert 0 < min(steps) < np.median(steps) < 50


def test_concept_images_are_used_only_for_transfer(result):
    section = result.attack
    assert {record.label for record in section.attacked} == {"boat", "flower", "tree"}
    assert [(row.trained_on, row.photos) for row in section.transfer] == [("real", 8), ("attacked", 8), ("before", 8)]
    assert (section.against, section.training_photos) == ("guided", 0)


def test_target_area_grows_and_original_area_shrinks(result):
    section = result.attack
    assert section.area_after > 2 * section.area_before
    assert section.original_area_after < section.original_area_before


def test_original_concept_excludes_target_class(result):
    section = result.attack
    # Vehicle contains the target too, so it can't be a boat's original concept.
    assert {record.original_concept for record in section.attacked if record.label == "boat"} <= {"boat", None}


def test_image_already_classified_as_concept_is_skipped(run, model):
    mislabeled = [(pixels, "tree") for pixels, _ in CARS[:3]]
    section = attack(run, mislabeled + NON_CARS[:2], concept="car", epsilon=1, steps=2, model=model).attack
    assert (section.already, section.photos, section.success) == (3, 2, 0)
    assert not section.transfer
    assert "--real" in section.no_transfer


def test_target_is_class_of_concept(run, model):
    automatic = attack(run, CARS[:4], concept="plant", steps=1, model=model).attack
    explicit = attack(run, CARS[:4], concept="plant", target="flower", steps=1, model=model).attack
    assert {record.target for record in automatic.attacked} <= {"flower", "tree"}
    assert {record.target for record in explicit.attacked} == {"flower"}


def test_result_is_independent_of_image_order(run, model):
    first, second = (attack(run, images, concept="car", max_photos=3, model=model) for images in (SCENES, SCENES[::-1]))
    assert np.array_equal(first.arrays["attack/pixels"], second.arrays["attack/pixels"])
    assert first.attack.transfer == second.attack.transfer


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epsilon": 0.03}, "whole number from 1 to 255"),
        ({"steps": 0}, "`steps`"),
        ({"target": "tree"}, "isn't a class of 'car'"),
        ({"objects": "car"}, "`truth`"),
        ({"photos": CARS}, "nothing to attack"),
    ],
)
def test_invalid_input_is_rejected(run, model, options, message):
    with pytest.raises(InputError, match=message):
        attack(run, **{"photos": SCENES, "concept": "car", "model": model} | options)


@pytest.fixture(scope="module")
def cli_directory(run, tmp_path_factory):
    """The inputs of the `attack` command with a ground truth, and its output in `out`."""
    directory = tmp_path_factory.mktemp("attack")
    run.save(directory / "run")
    write_demo_files(directory, draw_scenes(8, watermarked_classes=(), seed=1))
    arguments = ["attack", f"{directory}/run", f"{directory}/photos", "--concept", "car", "-o", f"{directory}/out"]
    assert CliRunner().invoke(app, [*arguments, "--truth", f"{directory}/boxes.csv"]).exit_code == 0
    return directory


def test_probe_trained_on_attacked_regions_localizes_real_concept(cli_directory):
    _, attacked, control = load(cli_directory / "out").attack.transfer
    assert attacked.iou > attacked.centre_iou
    assert attacked.iou != control.iou


def test_report_shows_concept_after_attack(cli_directory):
    assert "car after" in load(cli_directory / "out").to_html()


def test_private_result_has_no_paths(cli_directory):
    private = load(cli_directory / "out").without_photos()
    assert str(cli_directory) not in private.to_html() + private.model_dump_json()
