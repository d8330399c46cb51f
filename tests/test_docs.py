"""The documentation's examples, links, API reference and JSON Schema match the code."""

import inspect
import json
import operator
import re
import shlex
import shutil
from pathlib import Path

import jsonschema
import pytest
import typer
from typer.testing import CliRunner

from conceptrt import engine
from conceptrt.engine.cli.application import app
from conceptrt.engine.pipeline.hint_job import HintKeywords
from conceptrt.engine.results.storage import build_results_schema
from conceptrt.export import ModelOptions, export, export_encoder

REPOSITORY_ROOT = Path(__file__).parents[1]
PAGE_PATHS = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
REFERENCE_PATH = REPOSITORY_ROOT / "docs/reference.md"
PUBLISHED_SCHEMA = json.loads((REPOSITORY_ROOT / "docs/results.schema.json").read_text())
CODE_BLOCK_PATTERN = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

PUBLIC_OBJECTS = {name: getattr(engine, name) for name in engine.__all__}
EXCEPTION_NAMES = {
    name for name, value in PUBLIC_OBJECTS.items() if inspect.isclass(value) and issubclass(value, Exception)
}
METHOD_NAMES = [
    "Model.activations",
    "Model.detect",
    "Model.gradients",
    "Model.predict",
    "Model.saliency",
    "Model.segment",
    "Result.save",
    "Result.to_csv",
]
PUBLIC_CALLABLES = {
    **{name: value for name, value in PUBLIC_OBJECTS.items() if name not in {*EXCEPTION_NAMES, "Controls"}},
    **{name: operator.attrgetter(name)(engine) for name in METHOD_NAMES},
    "export": export,
    "export_encoder": export_encoder,
}
SHARED_KEYWORDS = {
    "Controls": engine.Controls.__optional_keys__,
    "HINT keywords": HintKeywords.__optional_keys__ - engine.Controls.__optional_keys__,
    "Model options": ModelOptions.__optional_keys__,
}


def read_code_blocks(page_path):
    """Return (language, source) for each fenced code block of `page_path`."""
    return CODE_BLOCK_PATTERN.findall(page_path.read_text())


def has_runnable_blocks(page_path):
    return any(language in ("sh", "python") for language, _ in read_code_blocks(page_path))


def parse_commands(source):
    """Return the argument list of each `conceptrt` command in `source`."""
    return [shlex.split(line, comments=True)[1:] for line in source.splitlines() if line.startswith("conceptrt ")]


def run_command(arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output


def read_anchors(page_path):
    """Return the URL fragment of each heading of `page_path`."""
    headings = re.findall(r"^#+ (.*)", CODE_BLOCK_PATTERN.sub("", page_path.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def read_documented_names(heading):
    """Return the names in the first column of the first table in the reference's section `heading`."""
    sections = dict(
        section.split("\n", 1) for section in re.split(r"^#+ ", REFERENCE_PATH.read_text(), flags=re.MULTILINE)[1:]
    )
    table = next(paragraph for paragraph in sections[heading].strip().split("\n\n") if paragraph.startswith("|"))
    return set(re.findall(r"^\| `([*\w]+)` \|", table, re.MULTILINE))


def get_parameter_names(function):
    """Return the parameter names of `function` except `self`, with the prefix ** on a variadic keyword parameter."""
    parameters = inspect.signature(function).parameters
    return {
        f"**{name}" if parameter.kind is parameter.VAR_KEYWORD else name for name, parameter in parameters.items()
    } - {"self"}


@pytest.fixture(scope="module")
def demo_directory(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("demo")
    run_command(["demo", "-o", str(output_directory)])
    return output_directory


@pytest.mark.parametrize("page_path", list(filter(has_runnable_blocks, PAGE_PATHS)), ids=lambda path: path.name)
def test_examples_run_and_write_schema_valid_results(page_path, demo_directory, tmp_path, monkeypatch):
    shutil.copytree(demo_directory, tmp_path / "demo")
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for language, source in read_code_blocks(page_path):
        if language == "toml" and (file_name_match := re.match(r"# (\S+\.toml)\n", source)):
            Path(file_name_match[1]).write_text(source)
        elif language == "python":
            exec(source, namespace)
        elif language == "sh":
            commands = parse_commands(source)
            assert len(commands) == len(source.splitlines())
            for arguments in commands:
                run_command(arguments)
    for results_path in tmp_path.rglob("results.json"):
        jsonschema.validate(json.loads(results_path.read_text()), PUBLISHED_SCHEMA)


def test_console_examples_use_valid_options():
    """`console` blocks need the reader's own files, so they are parsed and not run."""
    command_group = typer.main.get_command(app)
    commands = [
        command
        for page_path in PAGE_PATHS
        for language, source in read_code_blocks(page_path)
        if language == "console"
        for command in parse_commands(source)
    ]
    assert len(commands) > 10
    for command_name, *arguments in commands:
        assert command_group.commands[command_name].make_context(command_name, arguments).params


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=lambda path: path.name)
def test_relative_links_resolve(page_path):
    broken_links = []
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page_path.read_text()):
        target_path = page_path.parent / target if target else page_path
        if not target_path.exists() or (anchor and anchor not in read_anchors(target_path)):
            broken_links.append(f"{target}#{anchor}")
    assert broken_links == []


@pytest.mark.parametrize("name", PUBLIC_CALLABLES)
def test_reference_lists_every_parameter(name):
    expected_names = get_parameter_names(PUBLIC_CALLABLES[name])
    if name == "AceSettings":  # its section omits the inherited fields
        expected_names -= get_parameter_names(engine.TcavSettings)
    assert read_documented_names(name) == expected_names


@pytest.mark.parametrize("heading", SHARED_KEYWORDS)
def test_reference_lists_every_shared_keyword(heading):
    assert read_documented_names(heading) == SHARED_KEYWORDS[heading]


def test_reference_lists_every_exception():
    assert read_documented_names("Exceptions") == EXCEPTION_NAMES


def test_published_schema_is_current():
    assert build_results_schema() == PUBLISHED_SCHEMA, "run scripts/results_schema.py"
