"""`compare` on the demo's tainted and clean models, and on runs of a model with fixed weights."""

import numpy as np
import pytest
from PIL import Image
from support.color_model import BLUE, build_color_model, draw_color_scene, draw_labeled_color_scenes
from support.demo import (
    CLEAN_MODEL_PATH,
    TAINTED_MODEL_PATH,
    compute_watermark_overlap,
    draw_scenes,
    write_class_directories,
)
from typer.testing import CliRunner

from conceptrt.engine import InputError, ace, compare, hint, load, locate, tcav
from conceptrt.engine.cli.application import app

IMAGES_PER_CLASS = 60
SCENES = draw_labeled_color_scenes(12)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """The runs `tainted` and `clean`, and `rescored`: the first one's concepts on the clean model."""
    directory = tmp_path_factory.mktemp("runs")
    images = write_class_directories(directory / "photos", IMAGES_PER_CLASS)
    ace(TAINTED_MODEL_PATH, images, classes="boat").save(directory / "tainted")
    fast_settings = {"clusters": 8, "discovery_photos": 10, "random_sets": 2, "null_draws": 19}
    ace(CLEAN_MODEL_PATH, images, classes="boat", evidence=False, settings=fast_settings).save(directory / "clean")
    tcav(CLEAN_MODEL_PATH, images, directory / "tainted").save(directory / "rescored")
    return directory


@pytest.fixture(scope="module")
def compare_result(directory):
    return compare([directory / "tainted", directory / "clean"])


@pytest.fixture(scope="module")
def color_model(tmp_path_factory):
    return build_color_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def hint_result(color_model):
    return hint(color_model, SCENES, layers="features")


@pytest.fixture(scope="module")
def locate_results(hint_result, tmp_path_factory):
    """Runs of `locate` for red: with the true boxes, and with others."""
    directory, rng = tmp_path_factory.mktemp("boxes"), np.random.default_rng(0)
    for index in range(4):
        Image.fromarray(draw_color_scene(rng, "red", box=(4, 4, 16, 16))[0]).save(directory / f"{index}.bmp")
    runs = []
    for box in ("4,4,16,16", "4,4,20,20"):
        (directory / "boxes.csv").write_text(
            "path,xmin,ymin,xmax,ymax\n" + "".join(f"{n}.bmp,{box}\n" for n in range(4))
        )
        runs.append(locate(hint_result, directory, concept="red", truth=directory / "boxes.csv"))
    return runs


def list_shared_rows(result):
    return [row for row in result.comparison.effects if len({effect.run for effect in row.effects}) > 1]


def replace_metrics(result, **metrics):
    return result.model_copy(update={"localization": result.localization.model_copy(update=metrics)})


@pytest.fixture(scope="module")
def top_concept(directory, compare_result):
    """The concept of the tainted run that has the comparison's first effect row."""
    concepts = load(directory / "tainted").ace.classes[0].concepts
    return next(concept for concept in concepts if concept.name == compare_result.comparison.effects[0].concept)


def test_watermark_has_top_effect_difference(directory, compare_result, top_concept):
    scenes = draw_scenes(IMAGES_PER_CLASS)[:IMAGES_PER_CLASS]
    assert compute_watermark_overlap(load(directory / "tainted"), top_concept, scenes) > 0.2
    tainted, clean = compare_result.comparison.effects[0].effects
    assert tainted.sigmas > clean.sigmas + 3


def test_findings_report_accuracy_and_then_share(compare_result, top_concept):
    assert compare_result.findings()[0].startswith("On the same 240 images, clean has an accuracy of")
    assert f"The share of {top_concept.name} in the evidence for boat" in compare_result.findings()[1]


def test_first_finding_reports_effect_without_rescoring(directory, top_concept):
    finding = compare([directory / "tainted", directory / "rescored"], rescore=False).findings()[0]
    assert f"is that of {top_concept.name} on boat" in finding
    assert "The audit of tainted confirmed" in finding


def test_effect_row_copies_concept_thumbnail(directory, compare_result, top_concept):
    thumbnail = compare_result.pictures[compare_result.comparison.effects[0].picture]
    assert thumbnail == load(directory / "tainted").pictures[top_concept.picture]


def test_unconfirmed_concept_is_not_reported_as_finding(directory):
    tainted = load(directory / "tainted")
    for concept in tainted.ace.classes[0].concepts:
        concept.significant = None
    assert "a lead, not a finding" in compare([tainted, directory / "rescored"], rescore=False).findings()[0]


@pytest.mark.parametrize(
    ("run_name", "extra_line", "expected_code"),
    [
        ("clean", "", 0),
        ("rescored", "", 0),
        ("tainted", "", 3),
        ("rescored", 'run = "tainted"', 3),
        ("rescored", 'layer = "stem"', 4),
        ("rescored", "maximum = 1", 2),
    ],
)
def test_gate_verdict_sets_exit_code(directory, top_concept, tmp_path, run_name, extra_line, expected_code):
    gate = f'metric = "sigmas"\nconcept = "{top_concept.name}"\nclass = "boat"\nmax = 4'
    (tmp_path / "gates.toml").write_text(f"[[gate]]\n{gate}\n{extra_line}")
    arguments = ["compare", f"{directory}/tainted", f"{directory}/{run_name}", "--gates", f"{tmp_path}/gates.toml"]
    assert CliRunner().invoke(app, [*arguments, "-o", f"{tmp_path}/out"]).exit_code == expected_code
    assert (tmp_path / "out" / "report.html").exists() == (expected_code != 2)


@pytest.fixture(scope="module")
def result_without_model(directory):
    """The comparison with a `tcav` run whose model can't be loaded."""
    rescored = load(directory / "rescored")
    rescored.provenance.model_path = None
    return compare([directory / "tainted", rescored])


def test_missing_model_only_prevents_shares(result_without_model):
    expected = ["Nothing was measured on run, because its model can't be reopened."]
    assert result_without_model.comparison.notes == expected


def test_rescoring_matches_tcav(compare_result, result_without_model):
    actual, expected = (
        [(row.concept, row.effects[1].effect) for row in list_shared_rows(result)]
        for result in (compare_result, result_without_model)
    )
    assert actual == expected


def test_rescored_effects_are_flagged(compare_result):
    flags = {(row.effects[0].rescored, row.effects[1].rescored) for row in list_shared_rows(compare_result)}
    assert flags == {(False, True)}


@pytest.mark.parametrize(
    ("missing", "reason"),
    [("model", "model can't be reopened"), ("photos", "photos can't be found"), (None, "turned off")],
)
def test_concepts_are_not_matched_by_name(directory, missing, reason):
    clean = load(directory / "clean")
    if missing == "model":
        clean.provenance.model_path = str(TAINTED_MODEL_PATH)  # another model is now at its path
    if missing == "photos":
        clean.provenance.settings["photos_path"] = str(directory / "missing")
    gate = {"metric": "effect", "concept": "boat-1", "max": 1}
    result = compare([directory / "tainted", clean], rescore=missing is not None, gates=[gate])
    assert not list_shared_rows(result)
    assert result.comparison.verdict == "undecided"
    assert "conceptrt tcav MODEL PHOTOS --concepts tainted" in next(
        note for note in result.comparison.notes if "lacks" in note
    )
    assert reason in " ".join(result.comparison.notes)


def test_user_concepts_are_matched_by_example_images(color_model):
    def run_tcav(seed):
        examples = [draw_color_scene(np.random.default_rng([seed, n]), "red")[0] for n in range(6)]
        options = {"classes": "red", "layers": "features", "settings": {"examples": 6, "null_draws": 19}}
        return tcav(color_model, SCENES, {"crimson": examples}, **options)

    first, same_examples, other_examples = run_tcav(1), run_tcav(1), run_tcav(2)
    assert [(row.concept, row.difference) for row in list_shared_rows(compare([first, same_examples]))] == [
        ("crimson", 0)
    ]
    mismatched = compare([first, other_examples])
    assert not list_shared_rows(mismatched)
    assert "same --concepts" in mismatched.comparison.notes[0]


def test_result_round_trips(compare_result, tmp_path):
    compare_result.save(tmp_path)
    assert load(tmp_path) == compare_result


def test_private_result_has_no_paths_or_images(directory, compare_result):
    private = compare_result.without_photos()
    text = private.to_html() + private.model_dump_json()
    assert not any(secret in text for secret in (str(directory), str(CLEAN_MODEL_PATH.parent), "data:image"))


@pytest.fixture(scope="module")
def neuron_comparison(hint_result, color_model):
    return compare({"<b>early": hint_result, "late": hint(color_model, SCENES, layers="scores", concepts="blue")})


def test_shared_concept_lists_top_neurons(neuron_comparison):
    row = neuron_comparison.comparison.neurons[0]
    assert row.concept == "blue"
    assert [(entry.run, entry.top[0].index) for entry in row.runs] == [(0, BLUE), (1, BLUE)]


def test_report_escapes_run_names(neuron_comparison):
    assert "<b>early" not in neuron_comparison.to_html()


@pytest.fixture(scope="module")
def below_baseline(locate_results):
    """A `locate` result that is worse than the center box."""
    result = locate_results[0]
    return replace_metrics(result, iou=result.localization.centre_iou / 2, accuracy=0.0)


def test_run_that_highlights_whole_image_is_not_ranked(locate_results, below_baseline):
    saturated = replace_metrics(locate_results[0], highlighted=0.97, iou=1.0, pointing=1.0)
    runs = {"accurate": locate_results[0], "weak": below_baseline, "saturated": saturated}
    result = compare(runs, gates=[{"metric": "iou", "min": 0.1}])
    assert [entry.best for entry in result.comparison.localization] == [True, False, False]
    assert result.comparison.verdict == "undecided"
    assert "lights up everything" in result.to_html()


def test_run_below_center_baseline_is_not_best(below_baseline):
    assert not any(entry.best for entry in compare([below_baseline, below_baseline]).comparison.localization)


def test_relative_gate_requires_same_ground_truth(locate_results):
    baseline, other_truth = locate_results
    gates = [{"metric": "pointing", "max_drop": 0.25}]
    assert compare([baseline, replace_metrics(baseline, pointing=0.75)], gates=gates).comparison.verdict == "passed"
    assert compare([baseline, replace_metrics(baseline, pointing=0.5)], gates=gates).comparison.verdict == "failed"
    assert compare([baseline, other_truth], gates=gates).comparison.verdict == "undecided"
    assert (
        compare([baseline, replace_metrics(baseline, against="guided")], gates=gates).comparison.verdict == "undecided"
    )


def test_disjoint_runs_are_reported(hint_result, locate_results):
    assert "no concept, neurons or localization in common" in compare([hint_result, locate_results[0]]).findings()[0]


def test_single_run_is_rejected(directory):
    with pytest.raises(InputError, match="from 2 to 50 runs"):
        compare(directory / "tainted")


def test_directory_without_result_is_rejected(directory):
    with pytest.raises(InputError, match="isn't the output of a run"):
        compare([directory / "tainted", directory / "photos"])


def test_unknown_keyword_is_rejected(directory):
    with pytest.raises(InputError, match="no option 'gate'"):
        compare([directory / "tainted"] * 2, gate="gates.toml")


def test_command_does_not_overwrite_compared_run(directory):
    arguments = ["compare", f"{directory}/tainted", f"{directory}/clean", "-o", f"{directory}/clean"]
    assert CliRunner().invoke(app, arguments).exit_code == 2
