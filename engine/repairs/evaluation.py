"""Accuracies before and after a repair, by group, with intervals of their changes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..evaluation.group_accuracy import find_worst_group, list_groups, summarize_groups
from ..metrics.intervals import compute_grouped_interval
from ..results.repair import Accuracies, AccuracyChange, Interval, RepairCheck
from .shortcuts import Shortcut

BEFORE, AFTER = 0, 1

_RESAMPLE_COUNT = 4000


class Observations(NamedTuple):
    """Predictions that one shortcut divides into groups. Each is of the image at `rows`, as it is or edited."""

    shortcut: Shortcut
    rows: np.ndarray
    has_shortcut: np.ndarray
    scores: np.ndarray
    """Shape (2, observation_count), indexed by BEFORE and AFTER."""


@dataclass(frozen=True)
class GroupPredictions:
    """The scores in 0..1, such as correctness, of the model before and after a repair, for each unedited image.

    An evaluation group is one class with or without one shortcut. `group_ids` are unrelated to these: they
    identify dependent images, which the bootstrap resamples together.
    """

    class_indices: np.ndarray
    group_ids: np.ndarray
    scores: np.ndarray
    """Shape (2, image_count), indexed by BEFORE and AFTER."""
    is_sampled: np.ndarray
    """False for an image that was added because it shows a shortcut. It would bias the overall accuracy."""
    observations: Sequence[Observations]

    def build_check(self, get_class_name: Callable[[int], str], rng: np.random.Generator) -> RepairCheck:
        """Return the accuracies, and the changes overall and on the images that do and don't contradict a shortcut."""
        rows, scores, is_conflicting = self._label_conflicts()
        sampled_rows = np.flatnonzero(self.is_sampled)
        overall = measure_change(self.scores[:, sampled_rows], self.group_ids[sampled_rows], rng)
        conflicting, aligned = (
            measure_change(scores[:, mask], self.group_ids[rows[mask]], rng) if mask.any() else None
            for mask in (is_conflicting, ~is_conflicting)
        )
        return RepairCheck(
            photos=len(self.class_indices),
            before=self._compute_accuracies(BEFORE, get_class_name),
            after=self._compute_accuracies(AFTER, get_class_name),
            gain_interval=overall.interval,
            conflicting=conflicting,
            aligned=aligned,
        )

    def compute_worst_group_interval(self, rng: np.random.Generator) -> Interval:
        """Return the 95% interval of the change in the worst group's accuracy."""
        groups = [
            (item.scores[:, group.rows], self.group_ids[item.rows[group.rows]])
            for item in self.observations
            for group in list_groups(self.class_indices[item.rows], item.has_shortcut)
        ]
        observed = np.min([scores.mean(axis=1) for scores, _ in groups], axis=0)
        return _compute_gain_interval(observed, np.min([_resample_accuracies(*group, rng) for group in groups], axis=0))

    def _label_conflicts(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the image, the scores and whether it contradicts a shortcut, for each distinct observation.

        Every item of `observations` starts with the unedited images, which count once.
        """
        count = len(self.class_indices)
        conflicts = [
            item.shortcut.find_conflicts(self.class_indices[item.rows], item.has_shortcut) for item in self.observations
        ]
        return (
            np.concatenate([np.arange(count), *(item.rows[count:] for item in self.observations)]),
            np.hstack([self.scores, *(item.scores[:, count:] for item in self.observations)]),
            np.concatenate(
                [np.any([mask[:count] for mask in conflicts], axis=0), *(mask[count:] for mask in conflicts)]
            ),
        )

    def _compute_accuracies(self, phase: int, get_class_name: Callable[[int], str]) -> Accuracies:
        groups = []
        for shortcut, rows, has_shortcut, scores in self.observations:
            labels = self.class_indices[rows]
            for group in sorted(list_groups(labels, has_shortcut), key=lambda group: labels[group.rows[0]]):
                class_index = int(labels[group.rows[0]])
                named_group, name = group._replace(label=get_class_name(class_index)), shortcut.get_name(class_index)
                groups += summarize_groups([named_group], name, scores[phase], self.group_ids[rows])
        class_indices, scores = self.class_indices[self.is_sampled], self.scores[phase, self.is_sampled]
        return Accuracies(
            accuracy=scores.mean(),
            by_class={get_class_name(i): scores[class_indices == i].mean() for i in np.unique(class_indices).tolist()},
            groups=groups,
            worst_group=find_worst_group(groups).accuracy,
        )


def measure_change(scores: np.ndarray, group_ids: np.ndarray, rng: np.random.Generator) -> AccuracyChange:
    """Return the change in accuracy for `scores` of shape (2, image_count), indexed by BEFORE and AFTER."""
    before, after = accuracies = scores.mean(axis=1)
    interval = _compute_gain_interval(accuracies, _resample_accuracies(scores, group_ids, rng))
    return AccuracyChange(
        image_count=len(group_ids),
        before=before,
        before_interval=compute_grouped_interval(scores[BEFORE], group_ids),
        after=after,
        interval=interval,
    )


def _resample_accuracies(scores: np.ndarray, group_ids: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return Bayesian bootstrap samples over `group_ids` of the accuracies, shape (2, resample_count).

    The prior is one group that the repair corrects and one that it spoils, each as large as a changed group's mean
    change. Without it, a single changed prediction would be significant.
    """
    groups = np.unique(group_ids, return_inverse=True)[1]
    counts = np.array([*(np.bincount(groups, row) for row in scores), np.bincount(groups)]).round(2)
    changes = np.abs(counts[AFTER] - counts[BEFORE])
    prior_size = max(changes.sum() / max(np.count_nonzero(changes), 1), 1)
    counts = np.hstack([counts, prior_size * np.array([[1, 0], [0, 1], [1, 1]])])
    # The exponential weights of k groups with equal counts sum to one gamma variable, which bounds the memory.
    counts, multiplicities = np.unique(counts, axis=1, return_counts=True)
    totals = counts @ rng.gamma(multiplicities[:, None], size=(len(multiplicities), _RESAMPLE_COUNT))
    return totals[:2] / totals[2]


def _compute_gain_interval(observed: np.ndarray, resampled: np.ndarray) -> Interval:
    """Return the 95% interval of the gain. The prior can shrink it past the `observed` gain, so it is extended."""
    low, high = np.percentile(resampled[AFTER] - resampled[BEFORE], [2.5, 97.5])
    gain = observed[AFTER] - observed[BEFORE]
    return float(min(low, gain)), float(max(high, gain))
