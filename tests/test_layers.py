"""The dependency rules between the packages of the engine, as docs/architecture.md describes them."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ENGINE = Path(__file__).parents[1] / "engine"
LEVELS = [
    ["errors", "plurals", "targets"],
    ["runtime", "data", "results", "metrics"],
    ["context", "visualization"],
    ["features", "report"],
    ["evaluation", "attribution", "concepts", "scoring", "neurons"],
    ["pipeline"],
    ["comparison", "localization", "naming", "repairs", "robustness"],
    ["api"],
    ["cli", "batch_runs", "demos"],
]
PACKAGE_LEVELS = {package: level for level, packages in enumerate(LEVELS) for package in packages}
SYNTAX_TREES = {
    path.relative_to(ENGINE).with_suffix("").parts: ast.parse(path.read_text()) for path in ENGINE.rglob("*.py")
}


def find_imports(module):
    """Return the engine modules that `module` imports, including imports inside functions."""
    imported = set()
    for node in ast.walk(SYNTAX_TREES[module]):
        if isinstance(node, ast.ImportFrom) and 0 < node.level <= len(module):
            base = (*module[: -node.level], *filter(None, (node.module or "").split(".")))
            imported |= {base, *((*base, alias.name) for alias in node.names)}
    return imported & SYNTAX_TREES.keys()


MODULE_GRAPH = {module: find_imports(module) for module in SYNTAX_TREES}
PACKAGE_EDGES = {(module[0], imported[0]) for module in MODULE_GRAPH for imported in MODULE_GRAPH[module]}
API_MODULES = [module for module in MODULE_GRAPH if module[0] == "api" and module[1] != "__init__"]


def test_no_package_imports_higher_level():
    assert len(PACKAGE_EDGES) > 30
    assert [edge for edge in PACKAGE_EDGES if PACKAGE_LEVELS[edge[0]] < PACKAGE_LEVELS[edge[1]]] == []


def test_module_graph_is_acyclic():
    assert set(TopologicalSorter(MODULE_GRAPH).static_order()) == set(MODULE_GRAPH)


def test_package_graph_is_acyclic():
    graph = {
        package: {imported for importer, imported in PACKAGE_EDGES if importer == package != imported}
        for package in PACKAGE_LEVELS
    }
    assert set(TopologicalSorter(graph).static_order()) == set(graph)


def test_api_modules_do_not_import_each_other():
    assert ("api", "api") not in PACKAGE_EDGES


@pytest.mark.parametrize("module", API_MODULES, ids=".".join)
def test_api_module_defines_only_its_public_function(module):
    names = [node.name for node in SYNTAX_TREES[module].body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    assert names == [module[1]]
