"""Resolution of user-supplied class names to class indices."""

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ...export.errors import InputError


class ClassNames:
    """Lookup of a model's classes by label, synonym, WordNet ID or index. `head` says what the outputs are."""

    def __init__(self, labels: Sequence[str], synsets: Sequence[str] | None = None, head: str = "softmax") -> None:
        self.is_multilabel, self.is_regression = head == "multilabel", head == "linear"
        self._labels, self._synsets = labels, synsets
        # Ordered from strictest to loosest; the first table that contains a name takes precedence.
        self._lookup_tables: list[dict[str, list[int]]] = [defaultdict(list) for _ in range(3)]
        exact, normalized, synonyms = self._lookup_tables
        unnumbered = _strip_line_numbers(labels)
        for index, label in enumerate(labels):
            exact[label].append(index)
            names = {_normalize_label(label), _normalize_label(self.get_name(index))}
            for name in names | {synsets[index]} if synsets else names:
                normalized[name].append(index)
            for synonym in set(map(_normalize_label, [*label.split(","), unnumbered[index]])):
                synonyms[synonym].append(index)

    def __len__(self) -> int:
        return len(self._labels)

    def get_name(self, index: int) -> str:
        """Return the display name of class `index`: its label, or the first synonym of a WordNet class."""
        return self._labels[index].split(",")[0] if self._synsets else self._labels[index]

    def find_index(self, name: str) -> int | None:
        """Return the index of the class `name`, or None. Raise `InputError` if `name` is ambiguous."""
        normalized = _normalize_label(name)
        if self._synsets and (synset := re.match(r"n\d{8}\b", normalized)):  # also "n02391049_zebra"
            normalized = synset[0]
        for table, key in zip(self._lookup_tables, (name, normalized, normalized), strict=True):
            if matches := table.get(key):
                if len(matches) > 1:
                    options = "; ".join(f"{index} ({self._labels[index]})" for index in matches)
                    raise InputError(f"{name!r} names several classes: {options}. Use the index.")
                return matches[0]
        number = re.fullmatch(r"(\d{1,9})(?:\.0+)?", name.strip(), re.ASCII)
        return int(number[1]) if number and int(number[1]) < len(self) else None

    def resolve_index(self, name: object) -> int:
        """Return the index of the class `name`, or raise `InputError`. An integer is always an index."""
        if isinstance(name, int | np.integer):
            class_index = int(name) if 0 <= name < len(self) else None
        else:
            class_index = self.find_index(str(name))
        if class_index is None:
            raise InputError(f"The model has no class {name!r}. {self.format_hint(str(name))}")
        return class_index

    def format_hint(self, name: str) -> str:
        """Return a sentence that suggests alternatives to the unknown class `name`."""
        if all(label == str(index) for index, label in enumerate(self._labels)):
            hint = ' If it predicts a number, pass `task="regression"`.' * bool(re.fullmatch(r"[-+.,\deE]+", name))
            return f"It has no labels, only the indices 0 to {len(self) - 1}: name them with `labels`.{hint}"
        if matches := difflib.get_close_matches(_normalize_label(name), list(self._lookup_tables[2]), n=3):
            return f"Did you mean {' or '.join(map(repr, matches))}?"
        examples = ", ".join(repr(self.get_name(index)) for index in range(min(len(self), 5)))
        return f"Use a label (such as {examples}) or an index from 0 to {len(self) - 1}."


def _strip_line_numbers(labels: Sequence[str]) -> Sequence[str]:
    """Strip consecutive numbers from `labels` such as "0 cat" and "1 dog", for lookup only."""
    matches = [match for label in labels if (match := re.fullmatch(r"(\d{1,9})[\s.:)]+(.+)", label))]
    numbers = [int(match[1]) for match in matches]
    count = len(labels)
    return [match[2] for match in matches] if numbers in ([*range(count)], [*range(1, count + 1)]) else labels


def _normalize_label(label: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", label).casefold()).strip()
