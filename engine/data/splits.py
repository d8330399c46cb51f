"""Grouped splitting of images, and round-robin interleaving to balance classes."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from .image_record import ImageRecord


def split_by_group(
    records: Sequence[ImageRecord], fractions: Sequence[float], limits: Sequence[int]
) -> list[list[int]]:
    """Return the indices of each split of the shuffled `records`, in proportion to `fractions`, up to `limits`.

    Each group is assigned to the one split that is furthest below its fraction; images in excess of that
    split's limit are dropped.
    """
    groups: dict[str, list[int]] = {}
    for index, record in enumerate(records):
        groups.setdefault(record.group_id, []).append(index)
    splits: list[list[int]] = [[] for _ in fractions]
    for members in groups.values():
        candidates = [i for i, limit in enumerate(limits) if len(splits[i]) < limit]
        if not candidates:
            break
        target = min(candidates, key=lambda i: (len(splits[i]) + 0.5) / fractions[i])
        splits[target] += members[: limits[target] - len(splits[target])]
    return splits


def interleave[Item](sources: Iterable[Iterable[Item]]) -> Iterator[Item]:
    """Yield the items of `sources` in round-robin order until all are exhausted."""
    active = [iter(source) for source in sources]
    while active:
        heads = [(source, item) for source in active for item in itertools.islice(source, 1)]
        active = [source for source, _ in heads]
        yield from (item for _, item in heads)
