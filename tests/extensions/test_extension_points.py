"""An extractor and a target that are defined outside the package work in an audit."""

import numpy as np
import pytest
from extensions.contrast_target import ContrastTarget
from extensions.nmf_extractor import NmfExtractor
from support.demo import TAINTED_MODEL_PATH, compute_watermark_overlap, draw_scenes, to_labeled_pairs

from conceptrt.engine import InputError, Model, audit, explain, load
from conceptrt.engine.demos.scenes import SCENE_SIZE

SCENES = draw_scenes(40)
# The expected overlap of a randomly placed mask is the watermark's fraction of the image.
CHANCE_OVERLAP = np.diff(np.reshape(SCENES[0].watermark_box, (2, 2)), axis=0).prod() / SCENE_SIZE**2
MIN_WATERMARK_OVERLAP = 5 * CHANCE_OVERLAP


@pytest.fixture(scope="module")
def nmf_result():
    options = {"method": NmfExtractor.name, "settings": {"clusters": 8}, "full": True, "tolerance": 0.5}
    return audit(TAINTED_MODEL_PATH, to_labeled_pairs(SCENES), classes="boat", **options)


@pytest.fixture(scope="module")
def nmf_overlaps(nmf_result):
    """Each concept's overlap with the watermark, by name. NMF splits the watermark into several components."""
    concepts = nmf_result.ace.classes[0].concepts
    return {concept.name: compute_watermark_overlap(nmf_result, concept, SCENES) for concept in concepts}


@pytest.fixture(scope="module")
def contrast_model():
    return Model(TAINTED_MODEL_PATH, device="cpu", target_type=ContrastTarget)


@pytest.fixture(scope="module")
def contrast_result(contrast_model):
    return audit(contrast_model, to_labeled_pairs(SCENES), classes="boat", tolerance=0.5)


def test_result_records_the_custom_method(nmf_result):
    assert [class_result.method for class_result in nmf_result.ace.classes] == ["nmf"]


def test_top_nmf_concept_overlaps_the_watermark(nmf_result, nmf_overlaps):
    concepts = nmf_result.ace.classes[0].concepts
    insignificant_overlaps = [nmf_overlaps[concept.name] for concept in concepts if not concept.significant]
    assert concepts[0].significant
    assert nmf_overlaps[concepts[0].name] > MIN_WATERMARK_OVERLAP
    assert nmf_overlaps[concepts[0].name] > 2 * max(insignificant_overlaps)


def test_watermark_components_have_most_of_the_share(nmf_result, nmf_overlaps):
    concepts = nmf_result.ace.classes[0].concepts
    assert sum(concept.share for concept in concepts if nmf_overlaps[concept.name] > MIN_WATERMARK_OVERLAP) > 0.8
    assert max(nmf_overlaps[concept.name] for concept in concepts if concept.significant) > 0.5


def test_explain_uses_a_stored_custom_extractor(nmf_result, nmf_overlaps, tmp_path):
    nmf_result.save(tmp_path)
    cars = [scene for scene in draw_scenes(2, watermarked_classes=("car",), seed=5) if scene.class_name == "car"]
    explanations = explain(load(tmp_path), to_labeled_pairs(cars)).explanations
    assert len(explanations) == 2
    assert all(nmf_overlaps[explanation.concepts[0].name] > MIN_WATERMARK_OVERLAP for explanation in explanations)


def test_custom_target_determines_score_and_baselines(contrast_model, contrast_result):
    concepts = contrast_result.ace.classes[0].concepts
    logits = contrast_model.predict([scene.pixels for scene in SCENES])
    boat_score, car_score = (logits[:, 0] - logits[:, 1]).reshape(4, -1).mean(axis=1)[:2]
    expected_total = boat_score - car_score
    assert sum(concept.importance for concept in concepts) == pytest.approx(expected_total, rel=0.05)


def test_custom_target_ranks_the_watermark_first(contrast_result):
    assert compute_watermark_overlap(contrast_result, contrast_result.ace.classes[0].concepts[0], SCENES) > 0.5


def test_custom_target_seeds_the_gradient(contrast_model):
    image = np.random.default_rng(0).integers(0, 256, (*contrast_model.preprocessing.size, 3), np.uint8)
    ((_, outputs),) = contrast_model.stream_outputs(
        [image], ["gradient:block2"], get_target=lambda _: 0, use_target_seed=True
    )
    boat_gradient, car_gradient = contrast_model.gradients([image, image], "block2", target=[0, 1])
    np.testing.assert_allclose(outputs["gradient:block2"], boat_gradient - car_gradient, atol=1e-5)


def test_explain_rejects_a_model_with_another_target(contrast_result):
    with pytest.raises(InputError, match="differ in target"):
        explain(contrast_result, to_labeled_pairs(SCENES[:1]))
