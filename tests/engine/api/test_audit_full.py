"""What the default audit omits, and what `full=True` adds."""

from collections import Counter

import pytest
from support.demo import TAINTED_MODEL_PATH, draw_labeled_scenes

from conceptrt.engine import Model, audit, compare
from conceptrt.engine.data.image_record import ImageRecord
from conceptrt.engine.runtime.session import Session


@pytest.fixture(scope="module")
def images():
    return draw_labeled_scenes(60)


@pytest.fixture(scope="module")
def default_result(images):
    return audit(TAINTED_MODEL_PATH, images, classes="boat", tolerance=0.5)


@pytest.fixture(scope="module")
def full_result(images):
    return audit(TAINTED_MODEL_PATH, images, classes="boat", tolerance=0.5, full=True)


def test_default_audit_omits_tcav_occlusion_and_stitching(default_result):
    (class_result,) = default_result.ace.classes
    assert (default_result.evidence, class_result.evidence, class_result.stitching_picture) == (None, None, None)
    assert {(concept.effect, concept.removal) for concept in class_result.concepts} == {(None, None)}


def test_full_audit_has_the_same_shares_and_significance(default_result, full_result):
    default_shares, full_shares = (
        [(concept.share, concept.significant) for concept in result.ace.classes[0].concepts]
        for result in (default_result, full_result)
    )
    assert default_shares == full_shares


def test_removal_test_confirms_the_watermark(full_result):
    removal = full_result.ace.classes[0].concepts[0].removal
    assert full_result.evidence.photos == 36
    assert removal.confirmed
    assert removal.accuracy < 0.2 < 0.8 < removal.random_accuracy


def test_tcav_confirms_the_watermark(full_result):
    watermark = full_result.ace.classes[0].concepts[0]
    assert watermark.q <= 0.05 < watermark.score


def test_audit_runs_each_whole_image_once(monkeypatch):
    images, pass_counts, execute = draw_labeled_scenes(40), Counter(), Session.execute

    def execute_and_count(session, feeds, device_outputs):
        if any(name.startswith("activation:") for name in session.output_names):
            pass_counts.update(pixels.tobytes() for pixels in feeds["photos"])
        return execute(session, feeds, device_outputs)

    monkeypatch.setattr(Session, "execute", execute_and_count)
    model = Model(TAINTED_MODEL_PATH, device="cpu")
    audit(model, images, tolerance=0.5)
    decoded_images = (model.decode_image(ImageRecord.from_source(pixels, 0)) for pixels, _ in images)
    assert {pass_counts[image.pixels.tobytes()] for image in decoded_images} == {1}


def test_effect_gate_rescores_a_default_audit(default_result, images):
    gate = {"metric": "effect", "concept": "boat-1", "max_rise": 0.001}
    assert compare([default_result, default_result], gates=[gate], photos=images).comparison.verdict == "passed"
