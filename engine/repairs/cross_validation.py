"""Choice of a repair's method and penalty by grouped cross-validation, on plain arrays."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...export.last_layer import LayerParameters
from ..context.run_context import RunContext
from ..runtime.threads import map_parallel
from .refitter import Candidate, Refitter

FOLD_COUNT = 4

_MIN_BALANCED_COUNT = 5  # conflicting images of a class; fewer get proportionally less weight
_PRIOR_COUNT = 5  # the number of real images that all the counterfactuals of a group are worth in a score
_ANCHORED_TOLERANCE = 0.05  # in accuracy


@dataclass(frozen=True)
class TrainingSet:
    """The rows of `refitter`, with their groups. All other arrays describe its real images or its counterfactuals."""

    refitter: Refitter
    has_shortcut: np.ndarray
    """Shape (shortcut_count, image_count)."""
    is_conflicting: np.ndarray
    """Whether each real image contradicts a shortcut."""
    shortcut_indices: np.ndarray
    """The shortcut that was added to or removed from each counterfactual."""
    folds: np.ndarray
    """Each real image's fold. Its counterfactuals share it."""

    def compute_sample_weights(self, candidate: Candidate, is_training: np.ndarray) -> np.ndarray:
        """Return a weight for each row, 0 unless its real image `is_training`. All classes have equal totals."""
        strata, image_indices = self.refitter.strata, self.refitter.image_indices
        is_real, is_used = np.arange(len(strata)) < self.refitter.image_count, is_training[image_indices]
        is_balanced = is_real & self.is_conflicting[image_indices] & (candidate.conflict_weight > 0)

        def distribute_weight(mask: np.ndarray, min_count: int = 1) -> np.ndarray:
            return (mask & is_used) / np.maximum(np.bincount(strata, mask & is_used), min_count)[strata]

        weights = distribute_weight(is_real & ~is_balanced)
        weights += candidate.conflict_weight * distribute_weight(is_balanced, _MIN_BALANCED_COUNT)
        weights += candidate.counterfactual_weight * distribute_weight(~is_real)
        return weights / np.maximum(np.bincount(strata, weights), 1e-12)[strata]

    def score_outcomes(self, outcomes: np.ndarray, is_scored: np.ndarray) -> float:
        """Return the mean of the worst and the average group accuracy, for the real images that are `is_scored`.

        Accuracies are smoothed, so that a few images can rank candidates. A group's real images decide as far as
        there are any: its counterfactuals, or else its class, act as a prior.
        """
        refitter, (shortcut_count, image_count) = self.refitter, self.has_shortcut.shape
        strata, sources = refitter.strata, refitter.image_indices[image_count:]
        shape = shortcut_count, strata.max() + 1, 2
        rows, edited_rows = np.flatnonzero(is_scored), np.flatnonzero(is_scored[sources])
        real_groups = np.ravel_multi_index(
            (np.arange(shortcut_count)[:, None], strata[rows], self.has_shortcut[:, rows]), shape
        ).ravel()
        edited_groups = np.ravel_multi_index(
            (self.shortcut_indices, strata[image_count:], ~self.has_shortcut[self.shortcut_indices, sources]), shape
        )[edited_rows]

        def sum_by_group(groups: np.ndarray, values: np.ndarray | None = None) -> np.ndarray:
            return np.bincount(groups, values, np.prod(shape))

        real_outcomes = np.tile(outcomes[rows], shortcut_count)
        real_counts, edited_counts = sum_by_group(real_groups), sum_by_group(edited_groups)
        means = sum_by_group(real_groups, real_outcomes) / np.maximum(real_counts, 1)
        scores = refitter.smooth_outcomes(outcomes, float(np.std(real_outcomes - means[real_groups])))
        real_sums = sum_by_group(real_groups, np.tile(scores[rows], shortcut_count))
        edited_sums = sum_by_group(edited_groups, scores[image_count + edited_rows])
        class_means = real_sums.reshape(-1, 2).sum(axis=1) / np.maximum(real_counts.reshape(-1, 2).sum(axis=1), 1)
        priors = np.where(edited_counts > 0, edited_sums / np.maximum(edited_counts, 1), np.repeat(class_means, 2))
        accuracies = ((real_sums + _PRIOR_COUNT * priors) / (real_counts + _PRIOR_COUNT))[
            real_counts + edited_counts > 0
        ]
        return float(accuracies.min() + accuracies.mean()) / 2


class Selection(NamedTuple):
    """The best `candidate`, and its `layers` fitted on the whole training set."""

    candidate: Candidate
    layers: LayerParameters
    fold_layers: dict[int, LayerParameters]
    """For each fold, layers that weren't fitted on it and were chosen by the other folds' scores."""


def select_layers(context: RunContext, data: TrainingSet, min_penalty: float = 0) -> Selection:
    """Cross-validate every candidate that `data` has images for, and refit with the best."""
    refitter, is_any = data.refitter, np.ones(len(data.folds), bool)
    candidates = [
        candidate
        for candidate in refitter.list_candidates(min_penalty)
        if (not candidate.counterfactual_weight or len(data.shortcut_indices))
        and (not candidate.conflict_weight or data.is_conflicting.any())
    ]
    folds, row_folds = np.unique(data.folds).tolist(), data.folds[refitter.image_indices]

    def fit_candidate(index: int, is_training: np.ndarray) -> LayerParameters:
        sample_weights = data.compute_sample_weights(candidates[index], is_training)
        return refitter.fit_layers(sample_weights, candidates[index].penalties)

    def compute_fold_outcomes(task: tuple[int, int]) -> np.ndarray:
        index, fold = task
        return (row_folds == fold) * refitter.compute_outcomes(fit_candidate(index, data.folds != fold))

    tasks = [(index, fold) for index in range(len(candidates)) for fold in folds]
    stream = context.track_items("cross-validating", map_parallel(compute_fold_outcomes, tasks), total=len(tasks))
    outcomes = np.reshape(list(stream), (len(candidates), len(folds), -1)).sum(axis=1)

    def fit_best_candidate(is_training: np.ndarray) -> tuple[int, LayerParameters]:
        scores = np.array([data.score_outcomes(candidate_outcomes, is_training) for candidate_outcomes in outcomes])
        index = int(scores.argmax())
        if refitter.is_anchored:  # no score covers the other classes, so the smallest adequate change is the safest
            acceptable = np.flatnonzero(scores >= scores.max() - _ANCHORED_TOLERANCE).tolist()
            index = max(acceptable, key=lambda index: (candidates[index].penalties.l2, scores[index]))
        return index, fit_candidate(index, is_training)

    (index, layers), *fold_fits = map_parallel(fit_best_candidate, [is_any, *(data.folds != fold for fold in folds)])
    sample_weights = data.compute_sample_weights(candidates[index], is_any)
    layers = refitter.calibrate_layers(layers, candidates[index].penalties, outcomes[index], sample_weights)
    return Selection(candidates[index], layers, {fold: fit[1] for fold, fit in zip(folds, fold_fits, strict=True)})
