"""The worst of stored group accuracies."""

from collections.abc import Iterable

from .repair import GroupAccuracy


def find_worst_group(groups: Iterable[GroupAccuracy]) -> GroupAccuracy:
    """Return the least accurate of `groups`, and of several the largest. Show its `photos` beside its accuracy."""
    return min(groups, key=lambda group: (group.accuracy, -group.photos))
