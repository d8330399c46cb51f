import json

import pytest
import typer
from support.demo import TAINTED_MODEL_PATH, write_class_directories
from typer.testing import CliRunner

from conceptrt.engine import load
from conceptrt.engine.cli.application import app

SMALL_FLAGS = ("--class", "boat", "--clusters", "6", "--examples", "10")


def invoke_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    return write_class_directories(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="module")
def ace_run(image_directory, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("run")
    return output_directory, invoke_cli(
        "ace",
        TAINTED_MODEL_PATH,
        image_directory,
        "-o",
        output_directory,
        "--device",
        "cpu",
        "--seed",
        "3",
        *SMALL_FLAGS,
    )


def test_ace_prints_table_device_layer_and_report_path(ace_run):
    output_directory, invocation = ace_run
    assert invocation.exit_code == 0
    assert all(
        text in invocation.stdout
        for text in ("boat-1", "Share", "Ran on cpu at block2", str(output_directory / "report.html"))
    )
    assert load(output_directory).provenance.seed == 3


def get_concept_names(section):
    return {concept.name for concept in section.classes[0].concepts}


def test_tcav_accepts_source_run(ace_run, image_directory, tmp_path):
    source_run, _ = ace_run
    invocation = invoke_cli(
        "tcav", TAINTED_MODEL_PATH, image_directory, "--concepts", source_run, "-o", tmp_path, "--quiet"
    )
    assert (invocation.exit_code, invocation.output) == (0, "")
    assert get_concept_names(load(tmp_path).tcav) == get_concept_names(load(source_run).ace)
    assert load(tmp_path).provenance.settings["tcav"]["examples"] == 10  # inherited from the source run


def test_explain_accepts_source_run(ace_run, image_directory, tmp_path):
    source_run, _ = ace_run
    invocation = invoke_cli("explain", source_run, image_directory / "boat/boat-000.png", "-o", tmp_path, "--quiet")
    assert (invocation.exit_code, invocation.output) == (0, "")
    assert load(tmp_path).explanations[0].concepts[0].name in get_concept_names(load(source_run).ace)


def test_options_are_lowercase():
    commands = typer.main.get_command(app).commands.values()
    flags = {name for command in commands for parameter in command.params for name in parameter.opts if name[0] == "-"}
    assert "--precision" in flags
    assert flags == set(map(str.lower, flags))


def test_private_output_has_no_images_or_paths(image_directory, tmp_path):
    assert (
        invoke_cli(
            "ace", TAINTED_MODEL_PATH, image_directory, "-o", tmp_path, "--private", "--no-evidence", *SMALL_FLAGS
        ).exit_code
        == 0
    )
    assert not load(tmp_path).pictures
    assert not any(str(image_directory).encode() in file.read_bytes() for file in tmp_path.iterdir())


@pytest.mark.parametrize("command", ["ace", "audit"])
def test_settings_reach_analysis(command, image_directory, tmp_path):
    flags = "--no-evidence --vector pattern --clustering dbscan --fill 0 --window 0,99 --resize pad --layer block1"
    assert (
        invoke_cli(command, TAINTED_MODEL_PATH, image_directory, "-o", tmp_path, *flags.split(), *SMALL_FLAGS).exit_code
        == 0
    )
    provenance = (result := load(tmp_path)).provenance
    expected = {
        "evidence": False,
        "vector": "pattern",
        "clustering": "dbscan",
        "fill": 0,
        "clusters": 6,
        "examples": 10,
    }
    assert expected.items() <= provenance.settings["ace"].items()
    assert (provenance.model_options["window"], provenance.preprocessing["resize"]) == ([0, 99], "pad")
    assert (result.evidence, result.ace.classes[0].layer) == (None, "block1")


def test_export_stores_options_that_layers_lists(tmp_path):
    (tmp_path / "labels.txt").write_text("a\nb\nc\nd\n")
    file, options = tmp_path / "again.onnx", ("--layer", "block1", "--labels", tmp_path / "labels.txt")
    assert "block1" in invoke_cli("export", TAINTED_MODEL_PATH, "-o", file, *options).stdout
    listing = invoke_cli("layers", file).stdout
    assert all(text in listing for text in ("stem", "32 × 12 × 12", "block2 is used"))
    assert json.dumps(list("abcd")).replace(" ", "").encode() in file.read_bytes().replace(b" ", b"")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("ace missing.onnx PHOTOS -o OUT", "missing.onnx"),
        ("ace PHOTO PHOTOS -o OUT", "not an ONNX model"),
        ("ace MODEL missing -o OUT", "no directory or file"),
        ("ace MODEL MODEL -o OUT", "could be read"),
        ("ace MODEL PHOTOS -o PHOTO", "Can't write"),
        ("ace MODEL PHOTOS -o OUT --random missing", "no directory or file"),
        ("ace MODEL PHOTOS -o OUT --class ship", "no class 'ship'"),
        ("ace MODEL PHOTOS -o OUT --device tpu", "Unknown device"),
        ("ace MODEL PHOTOS -o OUT --device cuda:99", "Can't use cuda:99"),
        ("ace MODEL PHOTOS -o OUT --device cpu --precision fp16", "fp32 or int8"),
        ("ace MODEL PHOTOS -o OUT --clustering magic", "clustering"),
        ("ace MODEL PHOTOS -o OUT --fill nan", "fill"),
        ("ace MODEL PHOTOS -o OUT --scale x", "scale"),
        ("audit MODEL PHOTOS -o OUT --concept ship", "ship"),
        ("audit MODEL PHOTOS -o OUT --hierarchy PHOTO", "boat-000.png"),
        ("tcav MODEL PHOTOS -o OUT --concepts missing", "Can't list"),
        ("tcav MODEL PHOTOS -o RUN --concepts RUN", "would replace"),
        ("explain PHOTOS PHOTOS -o OUT", "isn't the output of a run"),
        ("locate RUN PHOTOS -o OUT --concept boat", "Use hint or audit"),
    ],
)
def test_invalid_input_exits_with_one_error_and_no_output(arguments, message, image_directory, ace_run, tmp_path):
    placeholders = {"MODEL": TAINTED_MODEL_PATH, "PHOTOS": image_directory, "OUT": tmp_path / "out", "RUN": ace_run[0]}
    placeholders["PHOTO"] = image_directory / "boat/boat-000.png"
    invocation = invoke_cli(*(placeholders.get(word, word) for word in arguments.split()))
    assert (invocation.exit_code, invocation.stdout, invocation.stderr.count("Error:")) == (2, "", 1)
    assert message in invocation.stderr
    assert not list(tmp_path.iterdir())
