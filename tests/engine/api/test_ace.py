"""`ace` on the demo's watermarked scenes."""

import random

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from support.demo import (
    TAINTED_MODEL_PATH,
    compute_watermark_overlap,
    draw_labeled_scenes,
    draw_scenes,
    to_labeled_pairs,
    write_class_directories,
)
from support.runs import SMALL_SETTINGS, dump_findings

from conceptrt.engine import InputError, Model, ace, audit, explain
from conceptrt.engine.attribution.counterfactuals import remove_region
from conceptrt.engine.concepts.loading import make_bank_loader
from conceptrt.engine.context.pipeline_context import PipelineContext
from conceptrt.engine.data.image_record import ImageRecord
from conceptrt.engine.runtime import vector_table

SETTINGS = SMALL_SETTINGS | {"clusters": 12}


@pytest.fixture(scope="module")
def model():
    return Model(TAINTED_MODEL_PATH, device="cpu")


@pytest.fixture(scope="module")
def scenes():
    return [scene for scene in draw_scenes(40) if scene.class_name in ("boat", "car")]


@pytest.fixture(scope="module")
def images(scenes):
    return to_labeled_pairs(scenes)


@pytest.fixture(scope="module")
def result(model, images):
    return ace(model, images, settings=SETTINGS)


@pytest.fixture(scope="module")
def default_result(model, images):
    return ace(model, images, classes="boat")


@pytest.fixture(scope="module")
def overclustered_concepts(model, images):
    return ace(model, images, classes="boat", settings=SMALL_SETTINGS | {"clusters": 25}).ace.classes[0].concepts


@pytest.fixture(scope="module")
def unlabeled_result(model, scenes):
    trees = [scene for scene in draw_scenes(3) if scene.class_name == "tree"]
    return ace(model, [scene.pixels for scene in scenes + trees], evidence=False, settings=SMALL_SETTINGS)


@pytest.fixture(scope="module")
def explanation_result(model, result):
    return explain(result, to_labeled_pairs(draw_watermarked_cars(2)), model=model)


def draw_watermarked_cars(count):
    return [scene for scene in draw_scenes(count, watermarked_classes=("car",), seed=5) if scene.class_name == "car"]


def test_default_sample_sizes_for_40_images(default_result):
    (boat,) = default_result.ace.classes
    assert (boat.discovery_photos, boat.scoring_photos, boat.evidence.photos) == (20, 12, 8)
    assert boat.random_examples == 900


def test_concepts_are_sorted_by_importance(default_result):
    importances = [concept.importance for concept in default_result.ace.classes[0].concepts]
    assert importances == sorted(importances, reverse=True)


def test_top_concept_is_the_watermark(default_result, scenes):
    top_concept = default_result.ace.classes[0].concepts[0]
    assert compute_watermark_overlap(default_result, top_concept, scenes) > 0.2
    assert top_concept.significant


def test_findings_are_independent_of_input_order(model, images, result):
    shuffled = random.Random(0).sample(images, len(images))
    assert dump_findings(ace(model, shuffled, classes=["car", "boat"], settings=SETTINGS)) == dump_findings(result)


def test_findings_depend_on_the_seed(model, images, result):
    assert dump_findings(ace(model, images, settings=SETTINGS, seed=1)) != dump_findings(result)


def test_class_result_is_independent_of_other_classes(model, images, result):
    (car,) = ace(model, images, classes="car", settings=SETTINGS).ace.classes
    expected = [concept.effect for concept in result.ace.classes[1].concepts]
    assert [concept.effect for concept in car.concepts] == pytest.approx(expected, abs=1e-5)


def test_spilling_to_disk_preserves_findings(model, images, result, tmp_path, monkeypatch):
    monkeypatch.setattr(vector_table, "_MAX_DEVICE_BYTES", 0)
    assert dump_findings(ace(model, images, settings=SETTINGS, cache_dir=tmp_path)) == dump_findings(result)


def test_evidence_pools_all_classes(result):
    assert result.evidence.photos == 16


def test_insertion_starts_from_a_blank_image(result):
    expected = 0.5 if result.ace.blank_label in ("boat", "car") else 0
    assert result.evidence.ssc.importance[0] == result.evidence.ssc.random[0] == expected


def test_deletion_starts_from_the_whole_image(result):
    assert result.evidence.sdc.importance[0] == result.evidence.sdc.reverse[0] == result.evidence.accuracy


def test_deleted_area_increases_from_zero(result):
    assert result.evidence.area.importance[0] == 0
    assert result.evidence.area.importance == sorted(result.evidence.area.importance)


def test_deleting_top_concepts_lowers_accuracy_more(result):
    assert result.evidence.sdc.importance[2] < result.evidence.sdc.reverse[2]


def test_intervals_contain_the_insertion_curve(result):
    for accuracy, (low, high) in zip(result.evidence.ssc.importance, result.evidence.ssc_interval, strict=True):
        assert low <= accuracy <= high


def test_class_without_clusters_has_no_concepts(model, images, monkeypatch):
    monkeypatch.setattr("conceptrt.engine.concepts.ace.find_clusters", lambda *_: [])
    result = audit(model, images, method="ace", classes="boat", settings=SMALL_SETTINGS)
    assert (result.ace.classes[0].concepts, result.evidence) == ([], None)
    assert "no concept recurs" in result.to_html()


def test_significance_is_undefined_without_evidence(model, images):
    result = ace(model, images, classes="boat", evidence=False, settings=SMALL_SETTINGS)
    assert result.evidence is None
    assert {concept.significant for concept in result.ace.classes[0].concepts} == {None}


def test_near_duplicate_has_the_share_of_its_original(overclustered_concepts):
    concepts_by_name = {concept.name: concept for concept in overclustered_concepts}
    duplicates = [concept for concept in overclustered_concepts if concept.duplicate_of]
    assert duplicates
    for duplicate in duplicates:
        original = concepts_by_name[duplicate.duplicate_of]
        assert (duplicate.share, duplicate.significant) == (original.share, original.significant)
        assert original.duplicate_of is None


def test_shares_without_duplicates_sum_to_one(overclustered_concepts):
    assert sum(concept.share for concept in overclustered_concepts if not concept.duplicate_of) == pytest.approx(1)


def test_stored_channel_weights_determine_segment_assignment(model, scenes, result):
    reweighted = result.model_copy(deep=True)
    boat, image = reweighted.ace.classes[0], model.decode_image(ImageRecord.from_source(scenes[0].pixels, 0))
    reweighted.arrays[f"{boat.bank}/weights"] *= np.arange(32) < 4
    bank = make_bank_loader(PipelineContext("test", model, {}), reweighted, boat.layer)(boat)
    (segments,), (features,) = bank.embedder.embed_segments([image], ("", ""))
    nearest_concepts = cdist(features[:4].T, bank.extractor.directions[:, :4]).argmin(axis=1)
    expected = np.zeros((len(boat.concepts), 96, 96), bool)
    for segment, concept_index in zip(segments, nearest_concepts, strict=True):
        expected[concept_index] |= segment.to_mask()
    assert np.array_equal(bank.compute_masks([image])[0], expected)


def test_explain_attributes_misclassification_to_the_watermark(scenes, result, explanation_result):
    concepts = result.ace.classes[0].concepts
    watermark_names = [concept.name for concept in concepts if compute_watermark_overlap(result, concept, scenes) > 0.2]
    for explanation in explanation_result.explanations:
        assert (explanation.label, explanation.predicted) == ("car", "boat")
        assert explanation.concepts[0].name in watermark_names
    assert "car, taken for boat" in explanation_result.to_html()


def test_push_is_the_logit_drop_from_inpainting_where_the_control_changes_little(model, explanation_result):
    for scene, explanation in zip(draw_watermarked_cars(2), explanation_result.explanations, strict=True):
        concept = explanation.concepts[0]
        mask = np.unpackbits(explanation_result.arrays[concept.mask], axis=1).astype(bool)
        pixels = model.decode_image(ImageRecord.from_source(scene.pixels, 0)).pixels
        logit, ablated_logit = model.predict([pixels, remove_region(pixels, mask)])[:, 0]
        assert concept.push == pytest.approx(logit - ablated_logit, rel=0.1)


def test_report_explains_held_out_misclassifications(model, scenes):
    result = ace(model, to_labeled_pairs(scenes + draw_watermarked_cars(20)), settings=SETTINGS)
    assert {(explanation.label, explanation.predicted) for explanation in result.ace.mistakes} == {("car", "boat")}
    assert f"of the {result.ace.mistakes_found} held-out images that the model gets wrong" in result.to_html()


def test_each_layer_has_separate_concepts(model, images):
    result = ace(model, images, classes="boat", layers=["block2", "block1"], settings=SMALL_SETTINGS)
    assert [class_result.concepts[0].name for class_result in result.ace.classes] == ["boat-1@block1", "boat-1@block2"]
    assert result.evidence.layer == "block2"


def test_unlabeled_images_get_predicted_labels(unlabeled_result):
    assert [class_result.label for class_result in unlabeled_result.ace.classes] == ["boat", "car"]
    assert any("model's own prediction" in sentence for sentence in unlabeled_result.findings())


def test_small_class_is_excluded(unlabeled_result):
    assert [name.split()[0] for name in unlabeled_result.ace.left_out] == ["tree"]


def test_unreadable_and_duplicate_files_are_skipped(model, tmp_path):
    boat_directory = write_class_directories(tmp_path, 22) / "boat"
    png = (boat_directory / "boat-000.png").read_bytes()
    for name, content in {"empty.jpg": b"", "cut.png": png[:500], "copy.png": png}.items():
        (boat_directory / name).write_bytes(content)
    result = ace(model, tmp_path, classes="boat", evidence=False, settings=SMALL_SETTINGS)
    assert [file.path.rpartition("/")[2] for file in result.skipped] == ["copy.png", "cut.png", "empty.jpg"]


@pytest.mark.parametrize(
    ("make_images", "options", "message"),
    [
        (lambda: draw_labeled_scenes(19), {}, "No class has enough images.*19 usable image.*needs 20"),
        (lambda: draw_labeled_scenes(3), {"classes": "bot"}, "Did you mean 'boat'"),
        (lambda: [pair for pair in draw_labeled_scenes() if pair[1] == "boat"], {}, "`random`"),
        (lambda: [(*pair, "one patient") for pair in draw_labeled_scenes()], {}, "too few groups"),
        (list, {}, "no images"),
        (list, {"settings": {"clusters": 1}}, "clusters = 1"),
        (list, {"layers": "blok2"}, "Did you mean 'block2'"),
        (list, {"sead": 1}, "no option 'sead'"),
    ],
)
def test_invalid_input_is_rejected(model, make_images, options, message):
    with pytest.raises(InputError, match=message):
        ace(model, make_images(), **options)


@pytest.mark.parametrize("options", [{"labels": ["flower", "tree", "boat", "car"]}, {"scale": 1e-6}])
def test_misconfigured_model_fails_the_accuracy_check(options):
    with pytest.raises(InputError, match=r"guessing gives 25\.0%.*preprocessing.*order"):
        ace(Model(TAINTED_MODEL_PATH, **options), draw_labeled_scenes())
