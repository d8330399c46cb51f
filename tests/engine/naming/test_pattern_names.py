"""`name` and `search` on slices and rare concepts, with an encoder of fixed weights."""

import pytest
from support.browser import PHONE_VIEWPORT, list_clipped_elements, open_report
from support.demo import CLASS_NAMES, TAINTED_MODEL_PATH
from support.encoder import write_encoder

from conceptrt.engine import audit, evaluate, load, name, search
from conceptrt.engine.demos.scenes import draw_scene


def draw_images(marked_boat_count):
    return [
        (draw_scene(label, index, has_watermark=label == "boat" and index < marked_boat_count).pixels, label)
        for label in CLASS_NAMES
        for index in range(80 if label == "boat" else 20)
    ]


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    return {"encoder": write_encoder(tmp_path_factory.mktemp("patterns") / "encoder"), "cache_dir": None}


@pytest.fixture(scope="module")
def evaluation():
    return evaluate(TAINTED_MODEL_PATH, draw_images(56))


@pytest.fixture(scope="module")
def rare_result(options):
    result = audit(TAINTED_MODEL_PATH, draw_images(8), classes="boat", check_accuracy=False, tolerance=0.5)
    return name(result, **options)


def test_slice_is_named_by_what_it_lacks(evaluation, options, tmp_path):
    evaluation.save(tmp_path)
    name(tmp_path, vocabulary=["watermark", "boat", "ruler"], **options)
    result = load(tmp_path)
    assert (result.slices[0].words, result.slices[0].other_words) == ([], ["watermark"])
    assert "lack “watermark”" in result.summary.findings[0].text


def test_search_finds_slice_only_by_its_difference(evaluation, options):
    result = search(evaluation, "a watermark", **options)
    (match,) = result.search.slices
    assert (match.name, match.error_rate) == ("slice-1", evaluation.slices[0].error_rate)
    assert "slice-1 looks less like “a watermark”" in result.findings()[0]
    assert {image.path for image in result.search.photos} <= set(evaluation.slices[0].paths)
    assert search(evaluation, "a boat", **options).search.slices == []


def test_rare_concept_is_named(rare_result):
    concept = rare_result.rare_concepts[0]
    assert concept.words[0] == "watermark"
    assert f"{concept.name} (perhaps “watermark”)" in " ".join(rare_result.findings())


def test_search_finds_rare_concept(rare_result, options, tmp_path):
    result, concept = search(rare_result, "a watermark", **options), rare_result.rare_concepts[0]
    assert concept.name in [match.name for match in result.search.rare_concepts]
    assert search(rare_result, "a ruler", **options).search.rare_concepts == []
    with open_report(result.save(tmp_path), viewport=PHONE_VIEWPORT) as page:
        assert f"matches the rare mark {concept.name}" in page.inner_text(".summary")
        assert page.locator(f".tile[data-caption='{concept.name}'] .outline").count() == len(concept.examples)
        assert list_clipped_elements(page) == []
