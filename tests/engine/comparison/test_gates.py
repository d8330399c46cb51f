"""Parsing of gates, and their evaluation on synthetic comparisons."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conceptrt.engine import InputError
from conceptrt.engine.comparison.gates import evaluate_gates
from conceptrt.engine.comparison.gates_file import load_gates
from conceptrt.engine.results.comparison import ComparedRun, Comparison, EffectRow, NeuronRow, RunEffect, RunNeurons
from conceptrt.engine.results.evaluation import ClassPerformance, Performance

VALID_TOML = '[[gate]]\nmetric = "effect"\nconcept = "mark"\nclass = "boat"\nmax = 0.05\n'
EFFECT_GATE = {"metric": "effect", "concept": "mark"}


def make_row(*effects, label="boat", index=0):
    """Return a row of `effects`, each a (run index, layer name, value)."""
    defaults = {"null": [], "sigmas": None, "q": None, "significant": None, "rescored": False}
    records = [RunEffect(run=run, layer=layer, effect=value, **defaults) for run, layer, value in effects]
    identity = {"found_in": records[0].run, "label": label, "index": index}
    return EffectRow(concept="mark", discovered=True, effects=records, difference=None, **identity)


def make_comparison(*rows, neurons=()):
    defaults = {"path": None, "command": "ace", "model_path": None, "model_sha256": "", "layers": []}
    runs = [ComparedRun(name=name, **defaults) for name in ("old", "new")]
    return Comparison(runs=runs, effects=rows, neurons=neurons, localization=[], notes=[])


def get_verdict(comparison, *gates):
    return evaluate_gates(load_gates(gates), comparison)[1]


COMPARISON = make_comparison(make_row((0, "a", 0.8), (1, "a", 0.75)))


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"max": 0.75}, "passed"),
        ({"max": 0.7}, "failed"),
        ({"min": 0.76}, "failed"),
        ({"max": 0.77, "run": "OLD"}, "failed"),
        ({"max": 0.77, "run": 2, "class": 0}, "passed"),
        ({"max": 1, "metric": "Effect", "concept": " Mark", "class": "Boat"}, "passed"),
        ({"max_drop": 0.05}, "passed"),
        ({"max_drop": 0.04}, "failed"),
        ({"max_rise": 0.04, "run": 1, "baseline": "new"}, "failed"),
        ({"max_drop": 1, "run": 1}, "undecided"),
        ({"max_drop": 1, "max": 0.1, "run": 1}, "failed"),
        ({"max": 1, "concept": "marc"}, "undecided"),
        ({"max": 1, "class": "car"}, "undecided"),
        ({"max": 1, "layer": "b"}, "undecided"),
        ({"max": 1, "run": 3}, "undecided"),
        ({"max": 1, "run": 0}, "undecided"),
        ({"max": 99, "metric": "sigmas"}, "undecided"),
        ({"min": 0, "metric": "pointing"}, "undecided"),
        ({"min": 0, "metric": "f1"}, "undecided"),
    ],
)
def test_verdict_follows_limits_and_selectors(keys, expected):
    assert get_verdict(COMPARISON, EFFECT_GATE | keys) == expected


def test_worst_verdict_is_returned():
    passing, failing, undecided = (
        EFFECT_GATE | {"max": 1},
        EFFECT_GATE | {"max": 0},
        EFFECT_GATE | {"max": 1, "class": "car"},
    )
    assert get_verdict(COMPARISON, passing, undecided, failing) == "failed"
    assert get_verdict(COMPARISON, undecided, passing) == "undecided"


def test_concept_name_refers_to_first_run():
    assert (
        get_verdict(make_comparison(make_row((0, "a", 0.8)), make_row((1, "a", 0.0))), EFFECT_GATE | {"max": 0.5})
        == "undecided"
    )


def test_missing_class_is_undecided():
    comparison = make_comparison(make_row((0, "a", 0.1), (1, "a", 0.1)), make_row((0, "a", 0.1), label="car", index=1))
    assert (
        get_verdict(comparison, EFFECT_GATE | {"max": 0.5})
        == get_verdict(comparison, EFFECT_GATE | {"max": 0.5, "layer": "a"})
        == "undecided"
    )


def test_f1_is_compared_across_differently_named_layers():
    defaults = {"chance_f1": 0.1, "neurons": 1, "top": [], "withheld": None}
    runs = [RunNeurons(run=0, layer="a", f1=0.9, **defaults), RunNeurons(run=1, layer="z", f1=0.7, **defaults)]
    comparison = make_comparison(neurons=[NeuronRow(concept="dog", runs=runs)])
    assert get_verdict(comparison, {"metric": "f1", "concept": "dog", "max_drop": 0.1}) == "failed"
    assert get_verdict(comparison, {"metric": "f1", "concept": "dog", "max_drop": 0.2}) == "passed"


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.integers(-9, 9), min_size=1, max_size=4), st.integers(-9, 9))
def test_limit_applies_to_every_layer(values, limit):
    comparison = make_comparison(make_row(*((1, f"layer{index}", value / 10) for index, value in enumerate(values))))
    assert get_verdict(comparison, EFFECT_GATE | {"max": limit / 10}) == (
        "passed" if max(values) <= limit else "failed"
    )


@pytest.mark.parametrize(
    ("gate", "expected"),
    [
        ({"metric": "average_precision", "min": 0.5}, "failed"),
        ({"metric": "average precision", "class": "cat", "min": 0.5}, "passed"),
        ({"metric": "mean_average_precision", "min": 0.5}, "passed"),
        ({"metric": "iou", "class": "dog", "min": 0.5}, "failed"),
        ({"metric": "mean_absolute_error", "max": 4}, "failed"),
        ({"metric": "mean_absolute_error", "max": 8}, "passed"),
        ({"metric": "mean_iou", "min": 0}, "undecided"),
        ({"metric": "accuracy", "min": 0}, "undecided"),
        ({"metric": "recall", "min": 0}, "undecided"),
    ],
)
def test_each_task_has_its_own_metrics(gate, expected):
    classes = [
        ClassPerformance(
            label=label, index=0, image_count=9, average_precision=score, iou=score, mean_absolute_error=error
        )
        for label, score, error in (("cat", 0.8, 3), ("dog", 0.4, 7))
    ]
    comparison = make_comparison()
    comparison.runs[1].performance = Performance(
        task="detection", image_count=9, mean_average_precision=0.6, classes=classes
    )
    assert get_verdict(comparison, gate) == expected


def test_bom_and_crlf_are_accepted(tmp_path):
    (tmp_path / "gates.toml").write_bytes(("\ufeff# CI\n\n" + VALID_TOML).replace("\n", "\r\n").encode())
    assert load_gates(tmp_path / "gates.toml") == load_gates([EFFECT_GATE | {"class": "boat", "max": 0.05}])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no gates"),
        ("[[gate]\n", "not valid TOML"),
        (VALID_TOML.replace("gate", "gates"), "unknown key 'gates'"),
        ("gate = [1]", "Gate 1 .* isn't a table"),
        (VALID_TOML + VALID_TOML.replace("max", "mx"), "Gate 2 .* 'mx' is unknown"),
        (VALID_TOML + VALID_TOML.replace("0.05", '"0.05"'), "Gate 2 .* max = '0.05'"),
        (VALID_TOML.replace("0.05", "true"), "max = True"),
        (VALID_TOML.replace("0.05", "nan"), "finite"),
        (VALID_TOML.replace('"boat"', "1.5"), "class = 1.5"),
        (VALID_TOML.replace("effect", "efect"), "'effect', 'sigmas'"),
        (VALID_TOML.replace("max = 0.05", ""), "sets no limit"),
        (VALID_TOML.replace('concept = "mark"', ""), "needs a concept"),
        (VALID_TOML.replace('metric = "effect"', ""), "has no metric"),
        (VALID_TOML + "baseline = 1", "baseline needs"),
        (VALID_TOML.replace("effect", "iou"), "iou has no class"),
        ('[[gate]]\nmetric = "pointing"\nmax_drop = 5', "write 5% as 0.05"),
    ],
)
def test_invalid_file_is_rejected(tmp_path, text, message):
    (tmp_path / "gates.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_gates(tmp_path / "gates.toml")
