"""Construction of a model's concept hierarchy: user-defined, WordNet, or a flat list of classes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from ...export.errors import InputError
from .hierarchy_files import HierarchySpec, read_hierarchy_spec
from .hierarchy_graph import ClassFinder, ConceptEntry, Hierarchy, format_suggestion, normalize_name
from .wordnet import load_wordnet_entries

HierarchySource = str | PathLike[str] | Mapping[Any, Any] | None

# User-defined concepts take precedence over a class of the same name, and over classes in the default selection.
_USER_CONCEPT_FREQUENCY = 1000
_USER_CONCEPT_FAMILIARITY = 4.0


def load_hierarchy(
    source: HierarchySource, labels: Sequence[str], synsets: Sequence[str] | None, find_class: ClassFinder
) -> Hierarchy:
    """Build the hierarchy over a model's classes. Every class is a concept in it, regardless of `source`.

    `source` is a JSON or YAML file, or a mapping of the same structure; None selects WordNet for a model with
    `synsets`, and no grouping otherwise. `find_class` maps a leaf name to its class index.

    >>> labels = ["cat", "dog", "bus"]
    >>> index_by_label = {label: index for index, label in enumerate(labels)}
    >>> load_hierarchy({"pet": ["cat", "dog"]}, labels, None, index_by_label.get).find_concept("Pet")
    ConceptNode(name='pet', class_indices=frozenset({0, 1}))
    """
    if source is not None:
        outline = HierarchySpec(source) if isinstance(source, Mapping) else read_hierarchy_spec(Path(source))
        return _build_user_hierarchy(outline, labels, find_class)
    entries = load_wordnet_entries(synsets) if synsets else {}
    covered = {index for entry in entries.values() for index in entry.class_indices}
    ungrouped = {_make_class_key(i): _make_class_entry(i, label) for i, label in enumerate(labels) if i not in covered}
    return Hierarchy(entries | ungrouped, find_class)


def _make_class_key(index: int) -> str:
    return f"class {index}"


def _make_concept_key(name: str) -> str:
    return f"concept {normalize_name(name)}"


def _make_class_entry(index: int, label: str, parents: Sequence[str] = ()) -> ConceptEntry:
    return ConceptEntry({label: 0}, tuple(sorted(set(parents))), (index,), gloss=_make_class_key(index))


def _build_user_hierarchy(outline: HierarchySpec, labels: Sequence[str], find_class: ClassFinder) -> Hierarchy:
    if not outline.children:
        raise InputError('The hierarchy defines no concept. List classes under a name, as in "pet: [cat, dog]".')
    concepts = {_make_concept_key(name): name for name in sorted(outline.children)}
    parents: dict[str, list[str]] = defaultdict(list)
    for parent, children in [(None, outline.top_level_names), *outline.children.items()]:
        parent_keys = [] if parent is None else [_make_concept_key(parent)]
        for name in children:
            # A name listed as its own child refers to the class: `dog: [dog, puppy]`.
            if (key := _make_concept_key(name)) in concepts and key not in parent_keys:
                parents[key] += parent_keys
            elif (index := find_class(name)) is not None:
                parents[_make_class_key(index)] += parent_keys
            else:
                raise InputError(
                    f"{name!r} in the hierarchy is not a class of the model, and has no children."
                    + format_suggestion(name, [*labels, *outline.children.keys() - {name}])
                )
    class_keys = map(_make_class_key, range(len(labels)))
    entries = {key: _make_class_entry(i, labels[i], parents[key]) for i, key in enumerate(class_keys)}
    for key, name in concepts.items():
        parent_set = tuple(sorted(set(parents[key])))
        entries[key] = ConceptEntry({name: _USER_CONCEPT_FREQUENCY}, parent_set, familiarity=_USER_CONCEPT_FAMILIARITY)
    hierarchy = Hierarchy(entries, find_class)
    for index, label in enumerate(labels):
        if _make_concept_key(label) in concepts and index not in hierarchy.find_concept(label).class_indices:
            raise InputError(
                f"{label!r} is a concept in the hierarchy, and also the model's class {index}. "
                "List that class under the concept, or rename the concept."
            )
    return hierarchy
