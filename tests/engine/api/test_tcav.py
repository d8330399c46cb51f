"""`tcav` on concepts of example images, and on those that a run discovered."""

import numpy as np
import pytest
import torch
from PIL import Image
from support.demo import CLEAN_MODEL_PATH, TAINTED_MODEL_PATH, draw_labeled_scenes, draw_scenes
from support.runs import SMALL_SETTINGS, dump_findings

from conceptrt.engine import InputError, Model, ace, tcav
from conceptrt.engine.scoring.cav import CavNullModel

FAST_SETTINGS = {"examples": 20, "random_sets": 3, "null_draws": 199}


def draw_class_images(class_name, count, watermarked_classes=(), seed=7):
    scenes = draw_scenes(count, watermarked_classes=watermarked_classes, seed=seed)
    return [scene.pixels for scene in scenes if scene.class_name == class_name]


@pytest.fixture(scope="module")
def model():
    return Model(TAINTED_MODEL_PATH, device="cpu")


@pytest.fixture(scope="module")
def concepts():
    return {
        "marked": draw_class_images("tree", 20, ("tree",)),
        "cars": draw_class_images("car", 20),
        "flowers": draw_class_images("flower", 20),
    }


@pytest.fixture(scope="module")
def result(model, concepts):
    return tcav(model, draw_labeled_scenes(30), concepts, classes=["boat", "car"], settings=FAST_SETTINGS)


def test_relevant_concept_ranks_first(result):
    top_concepts = [
        (class_result.label, class_result.concepts[0].name, class_result.concepts[0].significant)
        for class_result in result.tcav.classes
    ]
    assert top_concepts == [("boat", "marked", True), ("car", "cars", True)]
    assert "For boat, the model relies on marked" in result.findings()[0]


def test_only_significant_concept_gets_extra_null_draws(model, concepts, monkeypatch):
    draw_counts, fit = [], CavNullModel.fit
    monkeypatch.setattr(CavNullModel, "fit", lambda *arguments: draw_counts.append(arguments[-1]) or fit(*arguments))
    other_images = [pixels for pixels, label in draw_labeled_scenes(20, seed=3) if label != "boat"]
    rng, settings = np.random.default_rng(0), {"examples": 5, "random_sets": 2}
    random_concepts = {f"random {n}": [other_images[i] for i in rng.permutation(60)[:5]] for n in range(59)}
    result = tcav(
        model,
        draw_labeled_scenes(10),
        random_concepts | {"marked": concepts["marked"]},
        classes="boat",
        settings=settings,
    )
    top_concept = result.tcav.classes[0].concepts[0]
    assert (top_concept.name, top_concept.p < 0.001, top_concept.significant) == ("marked", True, True)
    assert sum(draw_counts) <= 60 * (999 + 40)


def test_result_is_independent_of_input_order(model, concepts, result):
    reordered = {name: images[::-1] for name, images in reversed(concepts.items())}
    reordered_result = tcav(
        model, draw_labeled_scenes(30)[::-1], reordered, classes=["car", "boat"], settings=FAST_SETTINGS
    )
    assert dump_findings(reordered_result) == dump_findings(result)


def test_effect_is_mean_cosine_with_logit_gradient(model):
    boats, trees, cars = (
        draw_class_images("boat", 8, ("boat",)),
        draw_class_images("tree", 8),
        draw_class_images("car", 8),
    )
    result = tcav(model, {"boat": boats}, {"trees": trees}, random=cars, settings={"vector": "pattern"})
    vector = (model.activations(trees).mean(axis=0) - model.activations(cars).mean(axis=0)).ravel()
    gradients = model.gradients(boats, target="boat").reshape(8, -1)
    cosines = gradients @ vector / np.linalg.norm(gradients, axis=1) / np.linalg.norm(vector)
    concept = result.tcav.classes[0].concepts[0]
    assert (concept.effect, concept.score) == pytest.approx((cosines.mean(), np.mean(cosines > 0)), abs=1e-5)
    assert (concept.p, concept.q, concept.significant) == (None, None, None)


def test_linear_head_gives_constant_scores_and_distinct_effects():
    torch.manual_seed(0)
    nn = torch.nn
    module = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))
    model = Model(module, scale="1/255", size=32, cache_dir=None)
    concepts = {"trees": draw_class_images("tree", 8), "flowers": draw_class_images("flower", 8)}
    images, random_images = {0: draw_class_images("boat", 8)}, draw_class_images("car", 8)
    result = tcav(model, images, concepts, random=random_images, layers="1", check_accuracy=False)
    class_result = result.tcav.classes[0]
    assert class_result.flat_score
    assert {concept.score for concept in class_result.concepts} <= {0, 1}
    assert class_result.concepts[0].effect > class_result.concepts[1].effect
    assert "the model is linear" in result.to_html()


@pytest.fixture(scope="module")
def discovery(model):
    """Labeled images, and the result of `ace` on them."""
    images = draw_labeled_scenes(40)
    return images, ace(model, images, classes="boat", evidence=False, settings=SMALL_SETTINGS | {"clusters": 12})


def test_saved_concepts_are_rescored_on_another_model(model, discovery, tmp_path):
    images, source_result = discovery
    source_result.save(tmp_path)
    original = source_result.ace.classes[0].concepts[0]
    tainted, clean = (tcav(source, images, tmp_path).tcav.classes[0] for source in (model, CLEAN_MODEL_PATH))
    assert tainted.scoring_photos < 30  # the images that supplied examples are not scored
    assert tainted.concepts[0].name == original.name
    assert tainted.concepts[0].effect == pytest.approx(original.effect, rel=0.25)
    assert tainted.concepts[0].p <= 0.05 < next(c for c in clean.concepts if c.name == original.name).p


def test_run_without_examples_is_rejected(model, discovery):
    images, source_result = discovery
    with pytest.raises(InputError, match="without its images"):
        tcav(model, images, source_result.without_photos())


def test_empty_concept_directory_is_rejected(model, tmp_path):
    with pytest.raises(InputError, match="no concepts"):
        tcav(model, draw_labeled_scenes(), tmp_path)


def test_concept_with_too_few_images_is_rejected(model, tmp_path):
    (tmp_path / "dots").mkdir()
    Image.new("RGB", (8, 8)).save(tmp_path / "dots/a.png")
    with pytest.raises(InputError, match="'dots' has 1 usable image"):
        tcav(model, draw_labeled_scenes(), tmp_path)


@pytest.mark.real
def test_stripes_rank_first_for_zebra_on_resnet50(data):
    result = tcav(
        "timm:resnet50.tv_in1k",
        data / "classes",
        data / "textures",
        classes="zebra",
        random=data / "imagenet-1k",
        layers="layer3",
        settings={"random_sets": 5},
    )
    top_concept = result.tcav.classes[0].concepts[0]
    assert (top_concept.name, top_concept.significant) == ("striped", True)
