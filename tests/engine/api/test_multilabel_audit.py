"""An audit of a multi-label model with known weights."""

from support.color_model import RED, WARM, build_color_model, draw_labeled_color_scenes

from conceptrt.engine import audit


def test_label_relies_only_on_its_own_square(tmp_path):
    """A softmax score would also credit the background, for hiding the baseline image's square."""
    scenes = draw_labeled_color_scenes(40)
    result = audit(build_color_model(tmp_path, head="multilabel"), scenes, classes="red", layers="features")
    red = result.classes["red"]
    relied_on = [concept for concept in red.concepts if concept.significant]
    assert sum(concept.share for concept in relied_on) > 0.9
    assert sum(concept.area for concept in relied_on) < 0.3
    assert relied_on[0].name in [finding.name for finding in result.summary.findings]
    assert relied_on[0].neurons.responsible[0].index in (RED, WARM)
