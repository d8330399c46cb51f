"""Every release must load what earlier ones stored. Add a sample for a new format, and never change one."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from support.demo import draw_labeled_scenes, write_class_directories
from support.encoder import write_encoder

from conceptrt.engine import Detector, Model, compare, explain, load, locate, name, repair, tcav
from conceptrt.engine.results.archive import unpack_attachments

STORED_DIRECTORY = Path(__file__).with_name("stored")
RUN_DIRECTORIES = sorted(file.parent for file in STORED_DIRECTORY.glob("*/*/results.json"))


def is_subset(stored, loaded):
    """Return whether `loaded` has every value of `stored`, at any depth."""
    if isinstance(stored, dict):
        return all(key in loaded and is_subset(value, loaded[key]) for key, value in stored.items())
    if isinstance(stored, list):
        return len(loaded) == len(stored) and all(map(is_subset, stored, loaded, strict=True))
    return loaded == stored


@pytest.fixture(scope="module", params=sorted(STORED_DIRECTORY.iterdir()), ids=lambda path: path.name)
def sample_directory(request):
    return request.param


@pytest.fixture(params=RUN_DIRECTORIES, ids=lambda path: f"{path.parent.name}/{path.name}")
def run_directory(request):
    return request.param


@pytest.fixture(scope="module")
def model(sample_directory):
    return Model(sample_directory / "model.onnx", device="cpu")


@pytest.fixture(scope="module")
def result(sample_directory):
    return load(sample_directory / "run")


@pytest.fixture(scope="module")
def images():
    return draw_labeled_scenes(30, seed=1)


@pytest.fixture(scope="module")
def named_result(result, model, tmp_path_factory):
    return name(
        result, encoder=write_encoder(tmp_path_factory.mktemp("naming") / "encoder"), model=model, cache_dir=None
    )


@pytest.fixture(scope="module")
def watermark_name(named_result):
    return next(concept.name for concept in named_result.ace.classes[0].concepts if "watermark" in concept.words)


def test_load_keeps_every_field(run_directory):
    stored = json.loads((run_directory / "results.json").read_text())
    del stored["arrays_file"], stored["format"]
    assert is_subset(stored, load(run_directory).model_dump(mode="json"))


def test_load_keeps_every_attachment(run_directory):
    arrays, thumbnails = unpack_attachments(next(run_directory.glob("*.npz")).read_bytes())
    loaded = load(run_directory)
    assert loaded.pictures == thumbnails
    assert all(np.array_equal(array, loaded.arrays[key]) for key, array in arrays.items())


def test_report_has_thumbnails(run_directory):
    assert "data:image/jpeg" in load(run_directory).to_html()


@pytest.mark.parametrize("is_private", [False, True])
def test_save_replaces_stored_run_with_current_format(run_directory, tmp_path, is_private):
    directory = shutil.copytree(run_directory, tmp_path / "run")
    expected = load(directory).without_photos() if is_private else load(directory)
    expected.save(directory)
    assert json.loads((directory / "results.json").read_text())["format"] == 2
    assert len(list(directory.glob("*.npz"))) == 1
    assert load(directory) == expected


def test_tcav_scores_stored_concepts(result, model):
    scored_concepts = tcav(model, draw_labeled_scenes(seed=1), result).tcav.classes[0].concepts
    assert {concept.name for concept in scored_concepts} == {concept.name for concept in result.ace.classes[0].concepts}


def test_detector_agrees_with_model_and_result(sample_directory, model):
    pixels = np.random.default_rng(0).integers(0, 256, (3, *model.preprocessing.size, 3), np.uint8)
    session = onnxruntime.InferenceSession(sample_directory / "detector.onnx", providers=["CPUExecutionProvider"])
    logits, heatmaps = session.run(["logits", "maps:block2"], {"photos": pixels})
    metadata = Detector.model_validate_json(session.get_modelmeta().custom_metadata_map["conceptrt.detector"])
    channel = next(concept.channel for concept in metadata.concepts if concept.name == "boat")
    located = locate(sample_directory / "run", pixels, concept="boat", model=model)
    assert model.network.labels == ("boat", "car", "flower", "tree")
    np.testing.assert_allclose(model.predict(pixels), logits, atol=1e-3)
    np.testing.assert_allclose(located.arrays[located.localization.heat], heatmaps[:, channel], atol=1e-4)


def test_naming_keeps_stored_concepts(result, named_result):
    assert len(named_result.ace.classes[0].concepts) == len(result.ace.classes[0].concepts)


def test_explain_ranks_by_stored_concept(result, model, images, watermark_name):
    assert len(explain(result, images[:4], concept=watermark_name, model=model).ranking.order) == 4


def test_repair_of_stored_concept_improves_worst_group(result, model, images, watermark_name):
    section = repair(result, concepts=watermark_name, photos=images, model=model).repair
    assert section.after.worst_group > section.before.worst_group


def test_stored_repair_can_be_compared_with_its_source(tmp_path):
    directory = STORED_DIRECTORY / "format-1-0.3.0"
    source, repaired = load(directory / "run"), load(directory / "repaired")
    source.provenance.model_path = str(directory / "model.onnx")
    repaired.provenance.model_path = str(directory / "repaired/model.onnx")
    comparison = compare([source, repaired], photos=write_class_directories(tmp_path, seed=1)).comparison
    before, after = next(row for row in comparison.shares if row.concept == "boat-1").runs
    assert after.share < before.share
