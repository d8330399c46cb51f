import numpy as np
import pytest
from support.demo import TAINTED_MODEL_PATH, draw_labeled_scenes, draw_scenes, write_class_directories

from conceptrt.engine import Model, audit
from conceptrt.engine.concepts.loading import make_bank_loader
from conceptrt.engine.concepts.presence import FALSE_ALARM_RATE, calibrate_threshold
from conceptrt.engine.context.pipeline_context import PipelineContext
from conceptrt.engine.data.image_record import ImageRecord


@pytest.mark.parametrize("baseline_count", [5, 19, 45, 60])
@pytest.mark.parametrize("distribution", ["normal", "exponential"])
def test_false_alarms_keep_to_the_stated_rate(distribution, baseline_count):
    rng = np.random.default_rng(0)
    sample = getattr(rng, distribution)
    trials = [calibrate_threshold(sample(size=baseline_count), np.empty(0)) for _ in range(1000)]
    thresholds, rates = np.array(trials).T
    assert set(rates) == {max(FALSE_ALARM_RATE, 1 / (baseline_count + 1))}
    assert 0.7 * rates[0] < np.mean(sample(size=(100, 1000)) > thresholds) < 1.1 * rates[0]


def test_baseline_images_that_show_the_concept_do_not_hide_it():
    rng = np.random.default_rng(0)
    baseline_scores = np.concatenate([rng.normal(0, 1, 50), rng.normal(10, 1, 10)])
    threshold, _ = calibrate_threshold(baseline_scores, rng.normal(10, 1, 30))
    assert 3 < threshold < 7


def test_without_baseline_images_no_rate_is_claimed():
    threshold, rate = calibrate_threshold(np.empty(0), np.array([3.0, 5.0]))
    assert (2.99 < threshold < 3, rate) == (True, 1)


@pytest.mark.parametrize("source", ["stored test", "stored images", "files"])
def test_watermark_is_found_only_where_it_is(source, tmp_path):
    model = Model(TAINTED_MODEL_PATH, device="cpu")
    if source == "stored images":
        result = audit(model, draw_labeled_scenes(30), classes=["boat", "car", "tree"], evidence=False)
    else:
        result = audit(model, write_class_directories(tmp_path, 30), classes="boat", evidence=False)
    presence_keys = [key for key in result.arrays if key.endswith("-thresholds")]
    assert len(presence_keys) == len(result.ace.classes)
    if source != "stored test":  # as in the results of 0.3.0
        result.arrays = {key: array for key, array in result.arrays.items() if key not in presence_keys}
    boat = result.classes["boat"]
    bank = make_bank_loader(PipelineContext("test", model, {}), result, boat.layer)(boat)

    scenes = draw_scenes(15, watermarked_classes=["car", "tree"], seed=7)
    masks = bank.compute_present_masks([model.decode_image(ImageRecord(scene.pixels, "")) for scene in scenes])
    is_found = np.array([image_masks[0].any() for image_masks in masks])
    is_marked = np.array([scene.watermark_box is not None for scene in scenes])
    assert is_found[is_marked].mean() >= 0.9
    assert is_found[~is_marked].mean() <= 0.1
    assert bank.presence_test.false_alarm_rates[0] == FALSE_ALARM_RATE
    assert bank.presence_test.prevalences[0] > 0.9
