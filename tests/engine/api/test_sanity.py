"""`sanity` on the demo's clean model, and on a model with fixed weights."""

import numpy as np
import pytest
from PIL import Image
from scipy.stats import spearmanr
from skimage.metrics import structural_similarity
from support.color_model import build_color_model, draw_labeled_color_scenes
from support.demo import CLEAN_MODEL_PATH, draw_labeled_scenes, write_class_directories
from typer.testing import CliRunner

from conceptrt.engine import InputError, Model, hint, load, sanity
from conceptrt.engine.cli.application import app
from conceptrt.engine.runtime.saliency import SALIENCY_METHODS

SCENES = draw_labeled_scenes(8, watermarked_classes=())
FAST_OPTIONS = {"concept": "car", "steps": 2, "passes": 2}


@pytest.fixture(scope="module")
def model():
    return Model(CLEAN_MODEL_PATH, device="cpu")


@pytest.fixture(scope="module")
def run(model):
    return hint(model, SCENES, concepts="car", tolerance=0.5)


@pytest.fixture(scope="module")
def result(run, model):
    return sanity(run, SCENES, concept="car", passes=2, model=model)


def get_method(result, name):
    return next(method for method in result.sanity.methods if method.name == name)


def test_vanilla_similarity_decreases_with_randomization(result):
    steps = get_method(result, "vanilla").steps
    for kind in ("saliency", "classifier"):
        first, *intermediate, last = (getattr(step, kind) for step in steps)
        assert (first.spearman, first.ssim) == pytest.approx((1, 1))
        assert max(similarity.spearman for similarity in intermediate) < 0.9
        assert last.spearman < 0.6


def test_all_methods_are_recomputed_at_every_step(result):
    section = result.sanity
    assert [method.name for method in section.methods] == list(SALIENCY_METHODS)
    assert {len(method.steps) for method in section.methods} == {len(section.randomized) + 1} == {5}
    assert section.photos == 8
    assert len({result.arrays[method.steps[-1].saliency.maps].tobytes() for method in section.methods}) == 5


def test_randomization_cascades_from_logits(result):
    steps = result.sanity.randomized
    layer_step = next(index for index, names in enumerate(steps) if any("block2" in name for name in names))
    assert result.sanity.intact_steps == layer_step > 0
    assert any("stem" in name for name in steps[-1])


def test_similarities_match_scipy_and_scikit_image(result):
    steps = get_method(result, "guided").steps
    pairs = list(zip(*(result.arrays[steps[k].saliency.maps] for k in (2, 0)), strict=True))
    spearman = np.mean([spearmanr(a.ravel(), b.ravel())[0] for a, b in pairs])
    ssim = np.mean([structural_similarity(a, b, data_range=1) for a, b in pairs])
    assert (steps[2].saliency.spearman, steps[2].saliency.ssim) == pytest.approx((spearman, ssim), abs=1e-3)


def test_original_model_is_unchanged(result, model):
    images = [pixels for pixels, _ in SCENES[:2]]
    assert np.array_equal(model.predict(images), Model(CLEAN_MODEL_PATH, device="cpu").predict(images))


def test_result_is_independent_of_order_and_labels(run, model):
    labeled = sanity(run, SCENES, saliency="smoothgrad", model=model, **FAST_OPTIONS)
    unlabeled = sanity(run, [pixels for pixels, _ in SCENES[::-1]], saliency="smoothgrad", model=model, **FAST_OPTIONS)
    assert unlabeled.sanity == labeled.sanity


@pytest.fixture(scope="module")
def linear_head_inputs(tmp_path_factory):
    """The arguments of `sanity` at a layer that only a linear head follows."""
    model, scenes = build_color_model(tmp_path_factory.mktemp("model")), draw_labeled_color_scenes(6)
    run = hint(model, scenes, layers="scores", concepts="red")
    return {"run": run, "photos": scenes, "concept": "red", "model": model}


def test_constant_saliency_methods_are_excluded(linear_head_inputs):
    result = sanity(**linear_head_inputs, steps=1, passes=2)
    assert set(result.sanity.left_out) == {"guided", "vanilla", "smoothgrad"}
    assert "vanilla was left out" in " ".join(result.findings())


def test_requesting_only_constant_saliency_is_rejected(linear_head_inputs):
    with pytest.raises(InputError, match="same at every position"):
        sanity(**linear_head_inputs, saliency="vanilla")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "`steps`"),
        ({"max_photos": 10**6}, "`max_photos`"),
        ({"passes": 1.5}, "`passes`"),
        ({"saliency": "lime"}, "Unknown saliency method"),
        ({"concept": "zebra"}, "'car'"),
        ({"photos": SCENES[:10]}, "2 of the images show 'car'"),
    ],
)
def test_invalid_input_is_rejected(run, model, options, message):
    with pytest.raises(InputError, match=message):
        sanity(run, **{"photos": SCENES, "model": model} | FAST_OPTIONS | options)


def test_report_shows_every_heatmap(result):
    assert result.to_html().count("<img") == 5 * 5 * 2 + 1


def test_private_report_has_no_images(result):
    assert '<img src="data' not in result.without_photos().to_html()


def test_command_accepts_flat_directory(run, tmp_path):
    run.save(tmp_path / "run")
    (tmp_path / "photos").mkdir()
    for index, (pixels, _) in enumerate(SCENES[6:14]):
        Image.fromarray(pixels).save(tmp_path / "photos" / f"{index}.bmp")
    arguments = ["sanity", f"{tmp_path}/run", f"{tmp_path}/photos", "--concept", "car", "--saliency", "vanilla"]
    assert CliRunner().invoke(app, [*arguments, "--steps", "1", "-o", f"{tmp_path}/out"]).exit_code == 0
    assert load(tmp_path / "out").sanity.photos == 6


def test_command_does_not_overwrite_source_run(run, tmp_path):
    run.save(tmp_path / "run")
    images = write_class_directories(tmp_path / "photos", 4, watermarked_classes=())
    arguments = ["sanity", f"{tmp_path}/run", str(images), "--concept", "car", "--saliency", "vanilla"]
    assert CliRunner().invoke(app, [*arguments, "-o", f"{tmp_path}/run"]).exit_code == 2
