import doctest
import importlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Import through `conceptrt`: pytest's doctest collection would import `kernels`, which corrupts Numba's cache.
MODULES = [
    ".".join(["conceptrt", *file.relative_to(ROOT).with_suffix("").parts])
    for package in ("engine", "export", "kernels")
    for file in sorted((ROOT / package).rglob("*.py"))
    if ">>> " in file.read_text()
]


@pytest.mark.parametrize("module_name", MODULES)
def test_doctests_pass(module_name):
    failed, attempted = doctest.testmod(importlib.import_module(module_name))
    assert attempted > failed == 0
