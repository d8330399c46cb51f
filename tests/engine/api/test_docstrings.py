"""The docstring of each analysis describes all of its parameters."""

import inspect
import re

import pytest

from conceptrt import engine

FUNCTION_NAMES = [name for name in engine.__all__ if ".api." in getattr(engine, name).__module__]


@pytest.mark.parametrize("function_name", FUNCTION_NAMES)
def test_docstring_describes_every_parameter(function_name):
    function = getattr(engine, function_name)
    section = inspect.getdoc(function).partition("\nParameters\n----------\n")[2].partition("\n\n")[0]
    documented = [name for line in section.splitlines() if line[0] != " " for name in re.findall(r"\w+", line)]
    assert sorted(documented) == sorted(inspect.signature(function).parameters)
