"""`audit` with the method `regions`, and the commands that read its result."""

import csv
import random
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from support.color_model import COLORS, build_color_model
from support.demo import (
    CLEAN_MODEL_PATH,
    TAINTED_MODEL_PATH,
    draw_labeled_scenes,
    draw_scenes,
    to_labeled_pairs,
    write_class_directories,
)
from support.runs import dump_findings

from conceptrt.engine import InputError, Model, audit, compare, detector, explain, locate, tcav
from conceptrt.engine.attribution.pasting import pair_with_baselines
from conceptrt.engine.attribution.shares import make_group_mask_getter, measure_shares
from conceptrt.engine.concepts.loading import make_bank_loader
from conceptrt.engine.context.pipeline_context import PipelineContext
from conceptrt.engine.context.run_context import RunContext
from conceptrt.engine.data.image_record import ImageRecord
from conceptrt.engine.features.whole_images import WholeImagePass
from conceptrt.engine.pipeline.dataset import Dataset
from conceptrt.engine.pipeline.discovery_job import DiscoveryJob
from conceptrt.engine.pipeline.labeling import list_images_by_class
from conceptrt.engine.results.settings import DiscoverySettings

SCENES = draw_scenes(40)
UNSEEN_SCENES = draw_scenes(12, seed=9)


@pytest.fixture(scope="module")
def model():
    return Model(TAINTED_MODEL_PATH, device="cpu")


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    return write_class_directories(tmp_path_factory.mktemp("images"), 40)


@pytest.fixture(scope="module")
def annotations_path(image_directory, tmp_path_factory):
    path = tmp_path_factory.mktemp("annotations") / "boxes.csv"
    image_paths = sorted(image_directory.glob("*/*"))
    rows = [(image_path, *scene.box) for image_path, scene in zip(image_paths, SCENES, strict=True)]
    with path.open("w") as stream:
        csv.writer(stream).writerows([("path", "xmin", "ymin", "xmax", "ymax"), *rows])
    return path


@pytest.fixture(scope="module")
def result(model, image_directory, annotations_path):
    return audit(model, image_directory, classes="boat", truth=annotations_path, full=True)


@pytest.fixture(scope="module")
def clean_result(image_directory, annotations_path):
    return audit(CLEAN_MODEL_PATH, image_directory, classes="boat", truth=annotations_path)


@pytest.fixture(scope="module")
def two_class_result(model):
    return audit(model, draw_labeled_scenes(24), classes=["boat", "car"])


@pytest.fixture(scope="module")
def concepts(result):
    return result.ace.classes[0].concepts


@pytest.fixture(scope="module")
def bank(model, result):
    (class_result,) = result.ace.classes
    return make_bank_loader(PipelineContext("test", model, {}), result, class_result.layer)(class_result)


def decode_scenes(model, scenes):
    return [
        model.decode_image(ImageRecord(scene.pixels, "", digest=f"{scene.class_name} {index}"))
        for index, scene in enumerate(scenes)
    ]


def test_watermark_is_one_small_concept_with_most_of_the_share(result, concepts):
    assert result.ace.classes[0].method == "regions"
    assert concepts[0].significant is True
    assert concepts[0].share_low > 0.6
    assert concepts[0].area < 0.15


def test_watermark_is_reported_outside_the_object(result, concepts):
    assert concepts[0].inside < 0.3 < 0.6 < max(concept.inside for concept in concepts[1:])
    assert "off the object" in result.findings()[0]


def test_background_share_separates_tainted_from_clean_model(result, clean_result):
    assert clean_result.ace.classes[0].outside_interval[1] < 0.4 < 0.7 < result.ace.classes[0].outside_interval[0]


def test_every_global_cue_is_measured(result):
    (boat,) = result.ace.classes
    assert set(boat.swaps) == set(boat.swap_intervals) == {"colour", "contrast", "detail"}


def test_shares_and_areas_sum_to_one(concepts):
    assert sum(concept.share for concept in concepts) == pytest.approx(1)
    assert sum(concept.area for concept in concepts) == pytest.approx(1)


def test_concepts_are_sorted_by_share(concepts):
    shares = [concept.share for concept in concepts]
    assert shares == sorted(shares, reverse=True)


def test_share_interval_determines_significance(concepts):
    for concept in concepts:
        assert concept.share_low <= concept.share <= concept.share_high
        assert concept.significant == (concept.share_low > 0.05)


def test_stored_bank_segments_the_watermark_in_unseen_images(model, bank):
    scenes = UNSEEN_SCENES[:12]
    for scene, masks in zip(scenes, bank.compute_masks(decode_scenes(model, scenes)), strict=True):
        left, top, right, bottom = np.array(scene.watermark_box) // 2
        assert (masks.sum(axis=0) == 1).all()
        assert masks[0, top:bottom, left:right].mean() > 0.8


def test_second_model_is_measured_on_the_same_concepts(model, bank):
    pairs = pair_with_baselines(decode_scenes(model, UNSEEN_SCENES[:12]), decode_scenes(model, UNSEEN_SCENES[12::3]))
    get_masks = make_group_mask_getter(bank, np.arange(len(bank.extractor.directions)), "")
    tainted, clean = (
        measure_shares(RunContext(source, {}), 0, pairs, get_masks) for source in (model, CLEAN_MODEL_PATH)
    )
    assert clean.estimate.intervals[0, 1] < 0.3 < 0.6 < tainted.estimate.intervals[0, 0]
    assert np.array_equal(tainted.areas, clean.areas)


def test_hint_section_covers_only_the_requested_class(result):
    assert [probe.name for probe in result.hint.concepts] == ["boat"]


def test_only_significant_concepts_have_neuron_attribution(concepts):
    for concept in concepts:
        assert bool(concept.neurons and concept.neurons.responsible) == concept.significant
    assert (concepts[-1].neurons, concepts[-1].classifier.shapley) == (None, [])


def test_locate_accepts_an_insignificant_concept(model, result, concepts):
    localization = locate(result, [UNSEEN_SCENES[0].pixels], concept=concepts[-1].name, model=model).localization
    assert localization.f1 == concepts[-1].classifier.f1


def test_detector_rejects_neuron_selection_for_an_insignificant_concept(model, result, concepts, tmp_path):
    with pytest.raises(InputError, match="isn't relied on"):
        detector(result, tmp_path / "detector.onnx", concepts=concepts[-1].name, neurons=3, model=model)


def test_locate_points_at_the_watermark(result):
    scenes = UNSEEN_SCENES[:8]
    localization = locate(result, [scene.pixels for scene in scenes], concept="boat-1").localization
    for scene, image in zip(scenes, localization.located, strict=True):
        assert image.point == pytest.approx(np.reshape(scene.watermark_box, (2, 2)).mean(axis=0), abs=24)


def test_explain_attributes_misclassification_to_the_watermark(result):
    cars = [scene for scene in draw_scenes(2, watermarked_classes=("car",), seed=5) if scene.class_name == "car"]
    for explanation in explain(result, to_labeled_pairs(cars)).explanations:
        assert (explanation.predicted, explanation.concepts[0].name) == ("boat", "boat-1")


def test_tcav_reproduces_the_audit_effect(model, image_directory, result, concepts):
    effects = {
        concept.name: concept.effect for concept in tcav(model, image_directory, result).tcav.classes[0].concepts
    }
    assert effects["boat-1"] == pytest.approx(concepts[0].effect, rel=0.3)


def test_sigma_gate_fails_only_the_tainted_model(result, clean_result):
    gates = [{"metric": "sigmas", "concept": "boat-1", "max": 4, "run": run} for run in (1, 2)]
    comparison = compare([result, clean_result], gates=gates).comparison
    assert [gate.verdict for gate in comparison.gates] == ["failed", "passed"]


def test_compare_matches_concepts_by_content(result, concepts):
    reranked = result.model_copy(deep=True)
    for concept, name_source in zip(reranked.ace.classes[0].concepts, reversed(concepts), strict=True):
        concept.name = name_source.name
    rows = compare([result, reranked], rescore=False).comparison.effects
    assert len(rows) == len(concepts)
    assert all(row.effects[0].effect == row.effects[1].effect for row in rows)


def test_report_of_200_classes_lists_all_and_limits_thumbnails(result):
    class_names = [f"class {index}" for index in range(200)]
    large_result = result.model_copy(deep=True)
    large_result.ace.classes = [result.ace.classes[0].model_copy(update={"label": name}) for name in class_names]
    html = large_result.to_html()
    assert all(name in html for name in class_names)
    assert html.count("<img") < 35 * result.to_html().count("<img")


def test_findings_are_independent_of_input_order(model, two_class_result):
    shuffled = random.Random(0).sample(draw_labeled_scenes(24), 96)
    assert dump_findings(audit(model, shuffled, classes=["car", "boat"])) == dump_findings(two_class_result)


def test_classes_run_concurrently_without_shared_state(model, two_class_result):
    with PipelineContext("test", model, {}) as context, ThreadPoolExecutor(2) as executor:
        (layer,) = context.resolve_and_verify_layers(None)
        images_by_class = list_images_by_class(context, draw_labeled_scenes(24))
        image_pass = WholeImagePass(context, [layer], {layer.name: "guided"})
        job = DiscoveryJob(context, Dataset(images_by_class, [0, 1]), DiscoverySettings(), None, image_pass)
        resources = job.create_resources(layer, fit_probes=True)
        class_results = list(executor.map(lambda index: job.run_class(index, resources)[0].class_result, [1, 0]))
    input_fields = {"kept_photos", "photos_given"}
    for actual, expected in zip(reversed(class_results), two_class_result.ace.classes, strict=True):
        assert actual.model_dump(exclude=input_fields) == expected.model_dump(exclude=input_fields)
    assert not context.result.arrays


def test_global_color_cue_is_detected(tmp_path):
    rng = np.random.default_rng(0)

    def draw_tinted_image(color):
        noise = cv2.resize(rng.uniform(-25, 25, (4, 4)), (32, 32))[..., None]
        return (0.8 * np.array(COLORS[color]) + 25 + noise).clip(0, 255).astype(np.uint8)

    images = [(draw_tinted_image(color), color) for color in ("red", "blue") for _ in range(30)]
    model = build_color_model(tmp_path)
    result = audit(model, images, classes="red", layers="features", saliency="gradient-x-activation")
    cue_shares = result.ace.classes[0].swaps
    assert cue_shares["colour"] > 0.9 > 0.1 > max(abs(cue_shares["contrast"]), abs(cue_shares["detail"]))
    assert "when the overall colour is swapped" in result.findings()[0]
    assert "spread evenly" in " ".join(result.findings())


def test_too_few_groups_are_inconclusive(model):
    images = [(pixels, label, f"{label} {index % 4}") for index, (pixels, label) in enumerate(draw_labeled_scenes(24))]
    result = audit(model, images, classes="boat")
    assert {concept.significant for concept in result.ace.classes[0].concepts} == {None}
    assert "nothing can be concluded, because there are too few independent images" in result.findings()[0]


def test_uniform_images_produce_a_report(model):
    uniform_images = [(np.full((96, 96, 3), level, np.uint8), "boat") for level in range(100, 120)]
    result = audit(model, uniform_images + draw_labeled_scenes(6)[6:], classes="boat", check_accuracy=False)
    assert "For boat" in result.to_html()


def test_annotations_of_other_images_are_rejected(model, image_directory, tmp_path):
    (tmp_path / "boxes.csv").write_text("path,xmin,ymin,xmax,ymax\nother.png,1,1,9,9\n")
    with pytest.raises(InputError, match="None of the images is in the ground truth"):
        audit(model, image_directory, truth=tmp_path / "boxes.csv")
