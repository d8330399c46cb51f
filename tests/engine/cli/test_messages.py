import ast
import logging
import re
from pathlib import Path

import pytest
from support.demo import TAINTED_MODEL_PATH
from typer.testing import CliRunner

from conceptrt.engine import ConceptrtError, Model
from conceptrt.engine.cli.application import app
from conceptrt.engine.cli.messages import KeywordTranslator

ROOT = Path(__file__).parents[3]
# Names of commands and extras, and keywords that only Python has.
UNTRANSLATED_NAMES = {
    "audit",
    "export",
    "locate",
    "pixel_dtype",
    "tcav",
    "hint",
    "ace",
    "decoder",
    "max_count",
    "min_score",
}


@pytest.mark.parametrize(
    ("command", "message", "expected"),
    [
        ("audit", "`check_accuracy=False`", "--no-accuracy-check"),
        ("audit", "`evidence=False`", "--no-evidence"),
        ("audit", "`full=True`", "--full"),
        ("audit", '`output="scores"`', "--logits scores"),
        ("audit", "`layers`", "--layer"),
        ("audit", "`classes`", "--class"),
        ("locate", "`objects`", "--object"),
        ("audit", "`out`", "--out"),
        ("audit", "`size=224`", "--size 224"),
        ("audit", '`window="LOW,HIGH"`', "--window LOW,HIGH"),
        ("audit", '`weights="best model.pt"`', "--weights 'best model.pt'"),
        ("audit", 'Set `label_column` or `label_column="none"`.', "Set --label-column or --label-column none."),
        ("hint", "`concepts`", "--concept"),
        ("tcav", "`concepts`", "--concepts"),
        ("explain", "`scale`", "--scale"),
        ("batch", '`workers` requires `cluster="local"`', "--workers requires --cluster local"),
    ],
)
def test_keyword_is_translated_to_flag(command, message, expected):
    assert KeywordTranslator(app, command).translate_message(message) == expected


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("audit", "Run `locate` or `conceptrt layers`."),
        ("audit", "`pixel_dtype`"),
        ("audit", "`full=False`"),
        ("audit", "Omit layers and seed."),
        ("batch", "`check_accuracy=False`, `labels`"),
    ],
)
def test_text_without_flag_is_unchanged(command, message):
    assert KeywordTranslator(app, command).translate_message(message) == message


def test_log_record_is_translated():
    record = logging.makeLogRecord({"msg": "Omit `%s`.", "args": ("precision",)})
    assert KeywordTranslator(app).format(record) == "Omit --precision."


def test_python_error_names_keyword():
    with pytest.raises(ConceptrtError, match=r"^`crop_pct` must be"):
        Model(TAINTED_MODEL_PATH, device="cpu", crop_pct="x")


def test_cli_error_names_flag():
    invocation = CliRunner().invoke(app, ["layers", str(TAINTED_MODEL_PATH), "--crop-pct", "x"])
    assert invocation.stderr.startswith("Error: --crop-pct must be")


def list_string_literals(path):
    """Return the string literals of the module at `path`, except docstrings."""
    nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = [node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
    return [value for value in constants if isinstance(value, str)]


def test_every_keyword_in_source_messages_has_flag():
    paths = [path for package in ("engine", "export") for path in (ROOT / package).rglob("*.py")]
    literals = [literal for path in paths if path.parent.name != "cli" for literal in list_string_literals(path)]
    keywords = {keyword for literal in literals for keyword in re.findall(r"`\w+(?:=[^`]*)?`", literal)}
    translated = KeywordTranslator(app).translate_message("\n".join(keywords))
    assert len(keywords) > 30
    assert set(re.findall(r"`(\w+)", translated)) <= UNTRANSLATED_NAMES
