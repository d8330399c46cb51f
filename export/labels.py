"""Load class labels, either ImageNet's or user-supplied ones."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .errors import ModelError
from .label_files import read_label_file

_SYNSET = re.compile(r'(n\d{8})(?:[\s,;:]+("?)(.*)\2)?', re.IGNORECASE)


class Labels(NamedTuple):
    """Class names and, where known, their WordNet IDs, in class order."""

    names: tuple[str, ...]
    synsets: tuple[str, ...] | None = None


def load_imagenet_labels() -> Labels:
    """Return the 1,000 ILSVRC 2012 classes, in the order that nearly all models use."""
    text = Path(__file__).with_name("imagenet.tsv").read_text(encoding="utf-8")
    synsets, names = zip(*(line.split("\t") for line in text.splitlines() if line[0] != "#"), strict=True)
    return Labels(names, synsets)


def read_labels(source: str | Sequence[str] | None, class_count: int) -> Labels:
    """Return `class_count` labels from `source`, a validated `labels` option."""
    if source is None:
        return Labels(tuple(str(index) for index in range(class_count)))
    if source == "imagenet":
        labels = load_imagenet_labels()
        if class_count == 1001:  # TensorFlow's models put a background class first
            labels = Labels(("background", *labels.names), ("", *(labels.synsets or ())))
    else:
        labels = _parse_synsets(read_label_file(Path(source), class_count) if isinstance(source, str) else source)
    if len(labels.names) != class_count:
        source_name = source if isinstance(source, str) else "the list"
        raise ModelError(
            f"The model has {class_count} classes, but {source_name} has {len(labels.names)} labels. "
            "Give one label a line, in class order; for a single logit, the negative label and then the "
            "positive one."
        )
    return labels


def _parse_synsets(names: Sequence[str]) -> Labels:
    """Detect WordNet IDs in `names`, alone or as prefixes, and detect the ImageNet class names."""
    imagenet_labels = load_imagenet_labels()
    if tuple(names) == imagenet_labels.names:
        return imagenet_labels
    matches = [match for name in names if (match := _SYNSET.fullmatch(name))]
    if not matches or len(matches) < len(names):
        return Labels(tuple(names))
    lemmas = dict(zip(imagenet_labels.synsets or (), imagenet_labels.names, strict=True))
    synsets = tuple(match[1].lower() for match in matches)
    pairs = zip(matches, synsets, strict=True)
    return Labels(tuple(match[3] or lemmas.get(synset, synset) for match, synset in pairs), synsets)
