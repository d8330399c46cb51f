"""The concept graph over a model's classes: lookup by name, and selection of concepts to report."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from graphlib import CycleError, TopologicalSorter
from math import sqrt

from ...export.errors import InputError

MAX_DEPTH = 32
# A word resolves to its most frequent sense if that is at least this many times as frequent as the next.
_MIN_DOMINANCE_RATIO = 5

ClassFinder = Callable[[str], int | None]
"""Maps a class name to its index, or to None if there is no such class."""


@dataclass(frozen=True)
class ConceptNode:
    """A concept: a `name` that is unique in its hierarchy, and the indices of all classes in its subgraph."""

    name: str
    class_indices: frozenset[int]


@dataclass(frozen=True)
class ConceptEntry:
    """A concept as defined by its source."""

    word_frequencies: Mapping[str, int]
    """The concept's names, primary name first, each with the word's frequency in this sense."""
    parents: tuple[str, ...] = ()
    """The keys of the direct parent entries."""
    class_indices: tuple[int, ...] = ()
    """The classes that map directly to this concept, excluding those of its descendants."""
    gloss: str = ""
    familiarity: float = 1.0
    """A relative weight for how recognizable the concept is. At 0 it is analyzed only on request."""


def normalize_name(name: str) -> str:
    """Return the comparison key of `name`: NFC and case-folded, with underscores treated as spaces."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFC", name)).strip().casefold()


def format_suggestion(name: str, candidates: Iterable[str]) -> str:
    """Return a sentence that suggests the `candidates` most similar to `name`, or "" if there are none."""
    spellings = {normalize_name(word): word for word in candidates}
    matches = get_close_matches(normalize_name(name)[:100], spellings, n=3)
    return f" Did you mean {' or '.join(repr(spellings[word]) for word in matches)}?" if matches else ""


class Hierarchy:
    """An acyclic is-a graph, in which a concept may have several parents. Create one with `load_hierarchy`."""

    def __init__(self, entries: Mapping[str, ConceptEntry], find_class: ClassFinder) -> None:
        self._find_class = find_class
        self._depths = _compute_depths(entries)
        classes = {key: set(entry.class_indices) for key, entry in entries.items()}
        for key in reversed(self._depths):
            for parent in entries[key].parents:
                classes[parent] |= classes[key]
        self._entries = {key: entries[key] for key in sorted(entries) if classes[key]}
        self._key_by_class = {i: key for key, entry in self._entries.items() for i in entry.class_indices}
        self._senses: dict[str, dict[str, int]] = defaultdict(dict)
        for key, entry in self._entries.items():
            for word, frequency in entry.word_frequencies.items():
                self._senses[normalize_name(word)].setdefault(key, frequency)
        names = self._build_unique_names()
        self._nodes = {key: ConceptNode(name, frozenset(classes[key])) for key, name in names.items()}
        self._key_by_name = {normalize_name(node.name): key for key, node in self._nodes.items()}

    def find_concept(self, name: str) -> ConceptNode:
        """Return the concept whose name, synonym or WordNet ID is `name`, or else that of the class `name`."""
        word = normalize_name(name)
        if key := self._key_by_name.get(word) or self._find_dominant_sense(word):
            return self._nodes[key]
        if word in self._senses:
            senses = [f"\n  {self._nodes[k].name}: {self._entries[k].gloss}" for k in self._senses[word]]
            raise InputError(f"{name!r} has several meanings. Name one of these:{''.join(senses)}")
        if (index := self._find_class(name)) is not None:
            return self._nodes[self._key_by_class[index]]
        candidates = [word for entry in self._entries.values() for word in entry.word_frequencies]
        suggestion = format_suggestion(name, candidates)
        raise InputError(f"No concept called {name!r} covers any of the model's classes.{suggestion}")

    def select_concepts(self, image_counts: Mapping[int, int], min_images: int, limit: int) -> list[ConceptNode]:
        """Return up to `limit` informative concepts, broadest first, for `image_counts` by class index.

        Concepts that cover the same images are deduplicated under the most familiar name. Selection is then
        greedy by familiarity, size and Jaccard distance from the concepts already selected. A concept that
        covers every image is not discriminative, so it is selected only if there is no other.
        """

        def count_images(classes: Iterable[int]) -> int:
            return sum(image_counts[index] for index in classes)

        present = frozenset(index for index, count in image_counts.items() if count > 0)
        chains: dict[frozenset[int], list[str]] = defaultdict(list)
        for key, node in self._nodes.items():
            covered = node.class_indices & present
            if covered and count_images(covered) >= min_images and self._entries[key].familiarity > 0:
                chains[covered].append(key)
        if len(chains) > 1:
            chains.pop(present, None)
        priorities = {key: (entry.familiarity, self._depths[key]) for key, entry in self._entries.items()}
        keys = {covered: max(chain, key=priorities.__getitem__) for covered, chain in chains.items()}
        scores = {c: self._entries[key].familiarity * sqrt(count_images(c)) for c, key in keys.items()}
        novelty = dict.fromkeys(keys, 1.0)
        selected: list[frozenset[int]] = []
        while novelty and len(selected) < limit:
            best = max(novelty, key=lambda covered: scores[covered] * novelty[covered])
            selected.append(best)
            del novelty[best]
            for covered in novelty:
                distance = 1 - count_images(covered & best) / count_images(covered | best)
                novelty[covered] = min(novelty[covered], distance)
        return [self._nodes[keys[covered]] for covered in sorted(selected, key=count_images, reverse=True)]

    def find_parents(self, nodes: Iterable[ConceptNode]) -> dict[str, str | None]:
        """Map each node's name to the name of its narrowest ancestor among `nodes`, or to None."""
        keys = {node.name: self._key_by_name[normalize_name(node.name)] for node in nodes}
        parents: dict[str, str | None] = {}
        for name, key in keys.items():
            ancestors = (ancestor for ancestor in self._sort_ancestors(key) if ancestor in keys.values())
            parents[name] = next((self._nodes[ancestor].name for ancestor in ancestors), None)
        return parents

    def list_ancestor_names(self, node: ConceptNode) -> list[str]:
        """Return the names of the ancestors of `node` whose familiarity is above 0, the narrowest first."""
        keys = self._sort_ancestors(self._key_by_name[normalize_name(node.name)])
        return [self._nodes[key].name for key in keys if self._entries[key].familiarity > 0]

    def _sort_ancestors(self, key: str) -> list[str]:
        """Return the keys of all ancestors of `key`, the narrowest first."""
        ancestors: set[str] = set()
        level = {key}
        while level := {parent for child in level for parent in self._entries[child].parents} - ancestors:
            ancestors |= level
        return sorted(ancestors, key=lambda k: (len(self._nodes[k].class_indices), -self._depths[k], k))

    def _find_dominant_sense(self, word: str) -> str | None:
        senses = Counter(self._senses.get(word, {})).most_common(2)
        if len(senses) == 1 or (senses and senses[0][1] >= _MIN_DOMINANCE_RATIO * max(senses[1][1], 1)):
            return senses[0][0]
        return None

    def _build_unique_names(self) -> dict[str, str]:
        """Map each key to the concept's primary name, qualified by its parent or its key if ambiguous."""
        words = {key: next(iter(entry.word_frequencies)) for key, entry in self._entries.items()}
        names = {}
        for key, word in words.items():
            parent = next((words[parent] for parent in self._entries[key].parents), key)
            names[key] = word if self._find_dominant_sense(normalize_name(word)) == key else f"{word} ({parent})"
        name_counts = Counter(map(normalize_name, names.values()))
        duplicates = {key for key, name in names.items() if name_counts[normalize_name(name)] > 1}
        return {key: f"{words[key]} ({key})" if key in duplicates else name for key, name in names.items()}


def _compute_depths(entries: Mapping[str, ConceptEntry]) -> dict[str, int]:
    """Return the length of each entry's longest path from a root, in topological order (parents first)."""
    depths: dict[str, int] = {}
    try:
        for key in TopologicalSorter({key: entry.parents for key, entry in entries.items()}).static_order():
            depths[key] = 1 + max((depths[parent] for parent in entries[key].parents), default=0)
            if depths[key] > MAX_DEPTH:
                raise InputError(f"The hierarchy is deeper than the limit of {MAX_DEPTH} levels.")
    except CycleError as error:
        cycle = " > ".join(next(iter(entries[key].word_frequencies)) for key in error.args[1])
        raise InputError(f"A concept can't be under itself: {cycle}.") from None
    return depths
