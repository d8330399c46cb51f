"""Parsing of user-defined hierarchies (JSON, YAML or a mapping) into adjacency lists."""

import json
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

import yaml

from ...export.errors import InputError
from .hierarchy_graph import MAX_DEPTH, normalize_name
from .tables import read_text

MAX_HIERARCHY_BYTES = 2**20
MAX_ITEMS = 100_000
_MAX_DEPTH_MESSAGE = f"The hierarchy is deeper than the limit of {MAX_DEPTH} levels, or contains itself."


@dataclass(frozen=True)
class _Pairs:
    """A mapping that preserves duplicate keys; a dict would silently drop all but the last."""

    pairs: list[tuple[Any, Any]]


class _TextLoader(yaml.BaseLoader):
    """A YAML loader that builds only strings, lists and pairs: `no` and `007` stay strings, tags are ignored."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        return _Pairs([(self.construct_object(key), self.construct_object(value)) for key, value in node.value])

    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and node.value in ("~", "null") else node.value


class HierarchySpec:
    """The names in a user-defined hierarchy, verbatim and not yet resolved to classes."""

    def __init__(self, tree: Any) -> None:
        self.children: dict[str, list[str]] = {}
        """The names of each concept's direct children."""
        self._definitions: dict[str, set[str]] = {}
        self._item_count = 0
        self.top_level_names = self._collect_names(tree, 0)

    def _collect_names(self, value: Any, depth: int) -> list[str]:
        # Counting a YAML alias on every use prevents exponential expansion.
        self._item_count += 1
        if self._item_count > MAX_ITEMS:
            raise InputError(f"The hierarchy has more than the limit of {MAX_ITEMS:,} items.")
        if depth > 2 * MAX_DEPTH:  # one level may consist of a list and a mapping
            raise InputError(_MAX_DEPTH_MESSAGE)
        if isinstance(value, _Pairs | Mapping):
            return self._define_concepts(value.pairs if isinstance(value, _Pairs) else value.items(), depth + 1)
        if isinstance(value, list | tuple | range | Set):
            return [name for item in value for name in self._collect_names(item, depth + 1)]
        return [] if value is None or value == "" else [_parse_name(value)]

    def _define_concepts(self, pairs: Iterable[tuple[Any, Any]], depth: int) -> list[str]:
        names = []
        for key, value in pairs:
            name, children = _parse_name(key), self._collect_names(value, depth)
            names += children if name == "<<" else [name]  # YAML's merge key
            if not children or name == "<<":
                continue
            definition = set(map(normalize_name, children))
            if self._definitions.setdefault(normalize_name(name), definition) != definition:
                raise InputError(f"{name!r} is defined twice with different children. Merge the two, or rename one.")
            self.children[name] = children
        return names


def read_hierarchy_spec(path: Path) -> HierarchySpec:
    """Parse `path` as JSON if its suffix is `.json`, and as YAML otherwise."""
    text = read_text(path, MAX_HIERARCHY_BYTES)
    try:
        if path.suffix.lower() == ".json":
            return HierarchySpec(json.loads(text, object_pairs_hook=_Pairs, parse_int=str, parse_float=str))
        return HierarchySpec(yaml.load(text, _TextLoader))
    except (json.JSONDecodeError, yaml.YAMLError) as error:
        raise InputError(f"{path} can't be read as a hierarchy: {error}") from None
    except RecursionError:
        raise InputError(f"{path}: {_MAX_DEPTH_MESSAGE}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _parse_name(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | Integral) or not str(value).strip():
        description = repr(value) if isinstance(value, str | bool | float | None) else "a nested value"
        raise InputError(f"A name in a hierarchy must be text or a class index, not {description}.")
    return str(value).strip()
