"""`explain` and `locate` find a concept only where it is, and `explain` doesn't measure its own edit."""

import numpy as np
import pytest
from support.browser import PHONE_VIEWPORT, list_clipped_elements, open_report
from support.color_model import build_color_model
from support.demo import CLASS_NAMES, TAINTED_MODEL_PATH, draw_scenes, to_labeled_pairs, write_class_directories
from support.graphs import parse_model, save_model

from conceptrt.engine import Model, audit, detector, evaluate, explain, locate
from conceptrt.engine.attribution.local import ConceptRegion, ImagePatterns, explain_images
from conceptrt.engine.attribution.occlusion import evaluate_occlusion
from conceptrt.engine.context.pipeline_context import PipelineContext
from conceptrt.engine.data.image_record import ImageRecord
from conceptrt.engine.demos.scenes import draw_scene

# Boats lack the watermark here and cars have it, so the model gets the boats and the cars wrong.
SCENES = draw_scenes(12, watermarked_classes=["car"], seed=31)
IS_MARKED = np.array([scene.watermark_box is not None for scene in SCENES])


@pytest.fixture(scope="module")
def audit_result(tmp_path_factory):
    images = write_class_directories(tmp_path_factory.mktemp("images"), 40, seed=30)
    return audit(TAINTED_MODEL_PATH, images, classes="boat", tolerance=0.5)


@pytest.fixture(scope="module")
def result(audit_result):
    return explain(audit_result, to_labeled_pairs(SCENES))


def test_watermark_is_found_only_in_marked_images(result):
    is_found = np.array([image.find_concept("boat-1") is not None for image in result.explanations])
    assert is_found[IS_MARKED].all()
    assert is_found[~IS_MARKED].sum() <= 1
    assert result.ranking.false_alarm_rate == 0.05


def test_removing_the_watermark_corrects_marked_images(result):
    """A car's body is nearer to the watermark than to the other concepts of boat, and must not be removed with it."""
    assert result.ranking.accounts_for["boat-1"] >= 9


def test_image_may_show_no_concept(audit_result, result):
    index = next(index for index, image in enumerate(result.explanations) if not image.concepts)
    assert explain(audit_result, [SCENES[index].pixels]).findings()[0].startswith("None of the run's concepts")


def test_locate_counts_the_images_with_the_concept(audit_result):
    located = locate(audit_result, [scene.pixels for scene in SCENES], concept="boat-1")
    assert [image.is_found for image in located.localization.located] == IS_MARKED.tolist()
    assert located.findings()[0].startswith("boat-1 is found in 12 of 48 images")


@pytest.mark.parametrize(("has_images", "expected_rate"), [(True, 0.05), (False, None)])
def test_detector_of_a_run_whose_files_have_moved_is_calibrated_on_given_images(
    audit_result, tmp_path, has_images, expected_rate
):
    moved = audit_result.model_copy(deep=True)
    moved.provenance.settings["photos_path"] = str(tmp_path / "absent")
    images = [scene.pixels for scene in draw_scenes(12, seed=35)] if has_images else None
    (concept,) = detector(moved, tmp_path / "watch.onnx", concepts="boat-1", photos=images).concepts
    assert (concept.false_alarm_rate, concept.threshold > 0) == (expected_rate, has_images)


def test_page_with_mistakes_fits_a_phone(result, tmp_path):
    with open_report(result.save(tmp_path), viewport=PHONE_VIEWPORT) as page:
        first_row = page.locator(".listing tbody tr").first.inner_text().split()
        assert {"mistake", "boat-1", "car"} <= set(first_row)
        assert list_clipped_elements(page) == []
        assert "(s)" not in page.locator("main").inner_text()


def test_class_that_any_edit_produces_is_not_attributed_to_the_concept(tmp_path):
    """The model calls an image a defect if any part of it is smooth, as every fill is."""
    text = """smoothness (float[N,3,64,64] x) => (float[N,2] y) {
        edges = Conv(x, kernel)
        features = Abs(edges)
        roughness = AveragePool<kernel_shape=[8,8]>(features)
        smoothness = Neg(roughness)
        pooled = GlobalMaxPool(smoothness)
        flat = Flatten(pooled)
        y = Gemm(flat, head, bias)
    }"""
    weights = {"kernel": np.tile([1, -1], (1, 3, 1, 1)), "head": np.array([[0, 20]]), "bias": np.array([0, 4])}
    graph = parse_model(text, **{name: value.astype(np.float32) for name, value in weights.items()})
    model = Model(save_model(graph, tmp_path), scale="1/255", labels=["free", "defect"])
    mask = np.zeros((64, 64), bool)
    mask[4:24, 4:24] = True
    image = model.decode_image(ImageRecord(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8), "", 1))
    patterns = [ImagePatterns(regions=[ConceptRegion("texture", 0, mask)])]
    stream = explain_images(PipelineContext("test", model, {}), [image], [], None, find_patterns=lambda _: patterns)
    ((_, explanation),) = stream
    assert model.predict(np.where(mask[..., None], np.uint8(117), image.pixels)).argmax() == 1
    assert (explanation.predicted, explanation.concepts[0].predicted_without) == ("free", "free")
    assert abs(explanation.concepts[0].push) < 0.5


def draw_partly_marked_images(marked_period, is_marked_rare, seed):
    return [
        (
            draw_scene(
                name, i, has_watermark=name == "boat" and (i % marked_period == 0) == is_marked_rare, seed=seed
            ).pixels,
            name,
        )
        for name in CLASS_NAMES[:2]
        for i in range(80)
    ]


def test_new_images_fall_in_the_slice_of_an_evaluation():
    evaluation = evaluate(TAINTED_MODEL_PATH, draw_partly_marked_images(3, False, 32))
    name, images = evaluation.slices[0].name, draw_partly_marked_images(3, False, 33)[50:100]
    result = explain(evaluation, images, concept=name.upper())
    in_slice = np.array([name in image.slices for image in result.explanations])
    is_unmarked_boat = (np.arange(50, 100) % 3 == 0) & (np.arange(50, 100) < 80)
    assert np.mean(in_slice == is_unmarked_boat) > 0.9
    assert in_slice[result.ranking.order[: in_slice.sum()]].all()
    assert f"{in_slice.sum()} images fall in {name}" in " ".join(result.findings())


def test_rare_concept_is_found_and_removed_in_another_class():
    audited = audit(TAINTED_MODEL_PATH, draw_partly_marked_images(8, True, 34), classes="boat", check_accuracy=False)
    name = next(concept.name for concept in audited.rare_concepts if concept.significant)
    explanations = explain(audited, to_labeled_pairs(SCENES), concept=name).explanations
    assert np.mean([name in image.rare_concepts for image in explanations] == IS_MARKED) > 0.9
    assert np.median([concept.push for image in explanations if (concept := image.find_concept(name))]) > 1


@pytest.mark.parametrize(("image_count", "expected"), [(4, None), (5, None), (10, True)])
def test_removal_test_that_cannot_reach_significance_gives_none(tmp_path, image_count, expected):
    model, masks = build_color_model(tmp_path), np.zeros((4, 32, 32), bool)
    for index in range(4):
        masks[index, 8 * index : 8 * index + 8, :8] = True
    pixels = np.where(masks[0, ..., None], np.uint8([250, 10, 10]), np.uint8(117))
    images = [model.decode_image(ImageRecord(pixels, ""))] * image_count
    occlusion = evaluate_occlusion(PipelineContext("test", model, {}), 0, images, [masks] * image_count, 117)
    assert occlusion.removals[0].confirmed is expected
