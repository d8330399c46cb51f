"""`hint` on a model with fixed weights, whose neurons have known functions."""

import json
import threading

import numpy as np
import pytest
from PIL import Image
from support.color_model import (
    BLUE,
    CONSTANT,
    HIERARCHY,
    RED,
    WARM,
    YELLOW,
    build_color_model,
    draw_labeled_color_scenes,
)
from typer.testing import CliRunner

from conceptrt.engine import CancelledError, InputError, hint, load
from conceptrt.engine.cli.application import app
from conceptrt.engine.runtime.saliency import SALIENCY_METHODS
from conceptrt.kernels.aggregation import AGGREGATIONS

SCENES = draw_labeled_color_scenes()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return build_color_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def result(model):
    return hint(model, SCENES, hierarchy=HIERARCHY, layers="features")


@pytest.fixture(scope="module")
def markup_result(model):
    """A result of two layers, with HTML markup in a concept's name."""
    return hint(model, SCENES, hierarchy={"<b>warm</b>": ["red", "yellow"]}, layers=["features", "scores"])


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    for index, (pixels, color) in enumerate(SCENES):
        (directory / color).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(directory / color / f"{index}.png")
    return directory


@pytest.fixture(scope="module")
def cli_run(model, image_directory, tmp_path_factory):
    """The output directory and the terminal output of `conceptrt hint`."""
    directory = tmp_path_factory.mktemp("cli")
    (directory / "labels.txt").write_text("red\nyellow\nblue\n")
    (directory / "hierarchy.json").write_text(json.dumps(HIERARCHY))
    options = ["--scale", "1/255", "--labels", directory / "labels.txt", "--hierarchy", directory / "hierarchy.json"]
    options += ["--layer", "features", "--concept", "warm", "-o", directory / "run"]
    invocation = invoke_cli("hint", model.network.source, image_directory, *options)
    assert invocation.exit_code == 0, invocation.output
    return directory / "run", invocation.output


def invoke_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def get_probes_by_name(result):
    return {probe.name: probe for probe in result.hint.concepts}


def test_top_neurons_are_the_known_detectors(result):
    top_neurons = {probe.name: {neuron.index for neuron in probe.responsible[:2]} for probe in result.hint.concepts}
    assert top_neurons == {"warm": {WARM}, "red": {RED, WARM}, "yellow": {YELLOW, WARM}, "blue": {BLUE}}
    assert all(probe.responsible[0].sign == 1 for probe in result.hint.concepts)


def test_parents_follow_the_hierarchy(result):
    assert [get_probes_by_name(result)[name].parent for name in ("warm", "red", "blue")] == [None, "warm", None]


def test_probes_are_accurate(result):
    assert all(probe.f1 > 0.9 for probe in result.hint.concepts)


def test_every_neuron_has_a_shapley_value_within_tolerance(result):
    for probe in result.hint.concepts:
        assert probe.shapley[CONSTANT] == 0
        assert len(probe.shapley) == len(probe.shapley_se) == 12
        assert probe.shapley_error <= result.hint.tolerance


@pytest.mark.parametrize(("saliency", "aggregation"), list(zip(SALIENCY_METHODS, AGGREGATIONS, strict=True)))
def test_saliency_method_and_aggregation_find_the_neuron(model, saliency, aggregation):
    result = hint(model, SCENES, concepts="blue", layers="features", saliency=saliency, aggregate=aggregation)
    assert np.argmax(result.hint.concepts[0].shapley) == BLUE
    assert (result.hint.layers[0].saliency, result.hint.aggregate) == (saliency, aggregation)


def test_result_is_independent_of_input_order(model):
    forward = hint(model, SCENES, concepts=["red", "blue"], layers=["features", "scores"])
    backward = hint(model, SCENES[::-1], concepts=["blue", "red"], layers=["scores", "features"])
    assert forward.without_photos().hint == backward.without_photos().hint  # arrays are named by their index
    assert forward.pictures == backward.pictures


def test_seed_affects_only_the_sampling_error(model, result):
    reseeded = hint(model, SCENES, hierarchy=HIERARCHY, layers="features", seed=1)
    np.testing.assert_allclose(reseeded.arrays["hint/0/contrast"], result.arrays["hint/0/contrast"], atol=1e-4)
    for first, second in zip(result.hint.concepts, reseeded.hint.concepts, strict=True):
        assert 0 < np.linalg.norm(np.subtract(first.shapley, second.shapley)) < 0.1 * np.linalg.norm(first.shapley)


def test_neuron_of_two_concepts_is_multimodal(model):
    neurons = hint(model, SCENES, hierarchy={"primary": ["red", "blue"]}, layers="features").hint.multimodal
    roles = {neuron.index: {role.concept for role in neuron.roles} for neuron in neurons}
    assert roles[BLUE] == {"blue", "primary"}


def test_layer_before_a_linear_head_defaults_to_gradient_x_activation(model):
    result = hint(model, SCENES, layers=["features", "scores"], concepts="red")
    assert [layer.saliency for layer in result.hint.layers] == ["guided", "gradient-x-activation"]
    assert all(probe.f1 > 0.8 for probe in result.hint.concepts)
    assert "gradient-x-activation saliency" in result.to_html()


def test_spatially_constant_saliency_is_rejected(model):
    with pytest.raises(InputError, match="same at every position"):
        hint(model, SCENES, layers="scores", saliency="vanilla")


def test_single_group_concept_is_reported_as_unvalidated(model):
    images = [(pixels, color, "one patient" if color == "red" else None) for pixels, color in SCENES]
    result = hint(model, images, layers="features")
    probe = get_probes_by_name(result)["red"]
    assert (probe.f1, probe.shapley, probe.responsible) == (None, [], [])
    assert any("No neurons are named for red" in sentence for sentence in result.findings())
    assert "fewer than two images" in result.to_html()


def test_subsampling_retains_all_images_of_a_rare_concept(model):
    images = [(pixels, color) for pixels, color in draw_labeled_color_scenes(40) if color != "blue"] + SCENES[-5:]
    result = hint(model, images, layers="features", max_photos=25)
    assert {probe.name: probe.photos for probe in result.hint.concepts} == {"red": 10, "yellow": 10, "blue": 5}
    assert "The neurons were found from 25 of the 85 images." in result.findings()


def test_cancellation_stops_shapley_sampling(model):
    cancel_event = threading.Event()

    def cancel_during_sampling(event):
        if event.stage == "Shapley values" and event.done == 2:
            cancel_event.set()

    with pytest.raises(CancelledError, match="Shapley"):
        hint(model, SCENES, layers="features", progress=cancel_during_sampling, cancel=cancel_event)


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        (SCENES, {"concepts": "green"}, "No concept called 'green'"),
        (SCENES[:25], {"concepts": "blue"}, "1 of the images show 'blue'"),
        (SCENES[::4], {}, "No concept has 5 images"),
        (SCENES, {"aggregate": "mean"}, "abs-sum"),
        (SCENES, {"tolerance": 3}, "tolerance"),
        (SCENES, {"max_photos": 0}, "max_photos = 0 is refused.*10"),
    ],
)
def test_invalid_input_is_rejected(model, images, options, message):
    with pytest.raises(InputError, match=message):
        hint(model, images, layers="features", **options)


def test_report_escapes_concept_names(markup_result):
    html = markup_result.to_html()
    assert "<b>warm</b>" not in html
    assert "&lt;b&gt;warm&lt;/b&gt;" in html


def test_report_has_a_sankey_diagram(markup_result):
    assert "sankey" in markup_result.to_html().partition("<script>")[0]


def test_without_photos_removes_report_thumbnails(markup_result):
    assert "data:image/jpeg" in markup_result.to_html().partition("<script>")[0]
    assert "data:image/jpeg" not in markup_result.without_photos().to_html().partition("<script>")[0]


def test_cli_prints_the_top_neuron(cli_run):
    _, output = cli_run
    assert f"recognise warm, led by {WARM}" in output


def test_cli_locate_reads_the_hint_run(cli_run, image_directory, tmp_path):
    run_directory, _ = cli_run
    options = ["-o", tmp_path / "output", "--concept", "Warm", "--neurons", "25%"]
    invocation = invoke_cli("locate", run_directory, image_directory / "red", *options)
    assert invocation.exit_code == 0, invocation.output
    assert load(tmp_path / "output").localization.neurons[0] == WARM


def test_cli_locate_does_not_overwrite_its_source_run(cli_run, image_directory):
    run_directory, _ = cli_run
    assert invoke_cli("locate", run_directory, image_directory, "-o", run_directory, "--concept", "warm").exit_code == 2
    assert load(run_directory).hint is not None
