"""The outcomes of gates as JUnit XML, which CI systems display."""

import re
from collections.abc import Sequence
from xml.etree import ElementTree

from .comparison import GateOutcome

JUNIT_HEADER = b"<?xml version='1.0' encoding='utf-8'?>\n<testsuite name=\"conceptrt gates\""

_ELEMENTS = {"failed": "failure", "undecided": "error"}
_INVALID_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def encode_junit(outcomes: Sequence[GateOutcome]) -> bytes:
    """Return a test case for each gate. An undecided gate is an error, so that it never reads as passed."""
    verdicts: list[str] = [outcome.verdict for outcome in outcomes]
    counts = {f"{element}s": str(verdicts.count(verdict)) for verdict, element in _ELEMENTS.items()}
    suite = ElementTree.Element("testsuite", {"name": "conceptrt gates", "tests": str(len(outcomes))} | counts)
    for outcome in outcomes:
        name, detail = (
            _INVALID_CHARACTERS.sub("\ufffd", text) for text in (outcome.name or outcome.rule, outcome.detail)
        )
        case = ElementTree.SubElement(suite, "testcase", classname="gates", name=name)
        if outcome.verdict in _ELEMENTS:
            ElementTree.SubElement(case, _ELEMENTS[outcome.verdict], message=detail)
    return ElementTree.tostring(suite, "utf-8", xml_declaration=True)
