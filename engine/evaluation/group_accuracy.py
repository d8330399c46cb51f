"""Accuracy by group. A group is the images of one class that show a concept, or those that don't.

Classes are never pooled and no group is dropped, however small: the worst group is the least accurate one.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..metrics.intervals import compute_grouped_interval
from ..results.groups import find_worst_group as find_worst_group
from ..results.repair import GroupAccuracy


class EvaluationGroup(NamedTuple):
    """The observations at the indices `rows`, of the class `label`, which all show a concept or all lack it."""

    label: str | None
    has_concept: bool
    rows: np.ndarray


def list_groups(
    labels: Sequence[str | None] | np.ndarray, has_concept: Sequence[bool] | np.ndarray
) -> list[EvaluationGroup]:
    """Return the nonempty groups of the observations, in the order of `labels`, each class's with the concept first."""
    labels, has_concept = np.asarray(labels), np.asarray(has_concept, bool)
    return [
        EvaluationGroup(label, is_present, rows)
        for label in dict.fromkeys(labels.tolist())
        for is_present in (True, False)
        if len(rows := np.flatnonzero((labels == label) & (has_concept == is_present)))
    ]


def summarize_groups(
    groups: Iterable[EvaluationGroup], concept_name: str, is_correct: np.ndarray, group_ids: Sequence[str] | np.ndarray
) -> list[GroupAccuracy]:
    """Return the accuracy of each of `groups`, with its 95% interval.

    `is_correct` and `group_ids` have an item for each observation, and the former may be a score in 0..1. Equal
    `group_ids` mark dependent observations, such as one patient's images, and are unrelated to `groups`.
    """
    is_correct, group_ids = np.asarray(is_correct, float), np.asarray(group_ids)
    return [
        GroupAccuracy(
            label=label,
            concept=concept_name,
            has_concept=has_concept,
            photos=len(rows),
            accuracy=float(is_correct[rows].mean()),
            interval=compute_grouped_interval(is_correct[rows], group_ids[rows]),
        )
        for label, has_concept, rows in groups
    ]
