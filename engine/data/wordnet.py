"""The WordNet 3.0 hypernym graph of the ImageNet classes. scripts/wordnet_table.py generates the table."""

from collections import defaultdict
from collections.abc import Sequence
from math import log1p
from pathlib import Path

from .hierarchy_graph import ConceptEntry

# These have high corpus frequencies, and so would score as familiar, but don't describe an image's content.
_GENERIC_WORDS = {
    "abstraction", "artifact", "commodity", "consumer goods", "container", "conveyance", "covering",
    "device", "entity", "equipment", "implement", "instrument", "instrumentality", "living thing", "matter",
    "mechanism", "natural object", "object", "organism", "physical entity", "protective covering", "solid",
    "structure", "substance", "whole",
}  # fmt: skip
# Familiarity saturates at this tag count, so that the more specific word is preferred: "flower" over "plant".
_MAX_FREQUENCY = 9


def load_wordnet_entries(synsets: Sequence[str]) -> dict[str, ConceptEntry]:
    """Return the table's concepts by WordNet ID, for a model whose class i is `synsets[i]`."""
    class_indices = defaultdict(list)
    for index, synset in enumerate(synsets):
        class_indices[synset].append(index)
    entries = {}
    for line in Path(__file__).with_suffix(".tsv").read_text(encoding="ascii").splitlines()[1:]:
        synset, parents, word_counts, gloss = line.split("\t")
        words = {word: int(count) for word, count in (item.split(":") for item in word_counts.split("|"))}
        primary_word, frequency = next(iter(words.items()))
        entries[synset] = ConceptEntry(
            word_frequencies={**words, synset: 0},
            parents=tuple(parents.split()),
            class_indices=tuple(class_indices[synset]),
            gloss=f"{gloss} [{synset}]",
            familiarity=0 if primary_word in _GENERIC_WORDS else 1 + log1p(min(frequency, _MAX_FREQUENCY)),
        )
    return entries
