"""Copies count towards the figures, but not towards their certainty, and conflicting labels are reported."""

import pytest
from sklearn import metrics
from support.color_model import build_color_model, draw_labeled_color_scenes

from conceptrt.engine import evaluate


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return build_color_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def entries():
    """The first image is red, and has 20 copies that are labeled blue."""
    scenes = draw_labeled_color_scenes()
    return scenes + [(scenes[0][0], "blue")] * 20


@pytest.fixture(scope="module")
def result(model, entries):
    return evaluate(model, entries)


def test_figures_count_every_copy(model, entries, result):
    labels = [model.classes.resolve_index(label) for _, label in entries]
    predictions = model.predict([pixels for pixels, _ in entries]).argmax(axis=1)
    assert result.performance.accuracy == pytest.approx(metrics.accuracy_score(labels, predictions))
    recalls = [item.recall for item in result.performance.classes]
    assert recalls == pytest.approx(metrics.recall_score(labels, predictions, average=None))
    assert result.performance.classes[2].recall_interval[1] > 0.6  # 12 of 32 independent images would give 0.55


def test_conflicting_labels_are_a_finding(result):
    (conflict,) = result.performance.label_conflicts
    assert dict(zip(conflict.paths, conflict.labels, strict=True))["image 0"] == "red"
    assert conflict.labels.count("blue") == 20
    assert "label_conflict" in [finding.kind for finding in result.summary.findings]
    assert "conflicting labels, such as blue and red" in result.to_html()
