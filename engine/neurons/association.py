"""Neuron-concept association from a dataset of activation vectors with binary concept labels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ..runtime.threads import map_parallel, single_threaded_libraries
from .discriminant import LinearProbes, Moments, MomentSums, iter_row_blocks
from .shapley import DEFAULT_TOLERANCE, estimate_neuron_shapley_values

_FOLD_COUNT = 5
_MIN_F1_SKILL = 0.1  # fraction of the interval from the chance F1 to 1
_MIN_AUROC = 0.6
_TARGET_F1_FRACTION = 0.9  # of the F1 with all neurons


@dataclass(frozen=True)
class ActivationDataset:
    """Activation vectors of one layer, each from one feature map position of one image."""

    vectors: NDArray[np.float32]  # (row_count, channel_count)
    positives: NDArray[np.bool_]  # (row_count, concept_count)
    groups: NDArray[np.integer]  # (row_count,) id of the image or its group; never split across folds
    # (row_count,) True for the non-background rows, among which a probe must discriminate its concept
    is_salient: NDArray[np.bool_] | None = None


@dataclass(frozen=True)
class NeuronAttribution:
    """The attribution of one concept to a layer's neurons."""

    shapley: NDArray[np.float64]  # (channel_count,)
    shapley_se: NDArray[np.float64]  # (channel_count,)
    relative_error: float
    coalition_count: int
    responsible: NDArray[np.intp]  # the shortest prefix of the neuron ranking that retains 90% of the F1
    signs: NDArray[np.int8]  # (channel_count,) +1 if a neuron is more active on the concept, -1 if less
    f1_by_count: dict[int, float]  # held-out F1 of the probe refitted on that many top neurons


@dataclass(frozen=True)
class ConceptAssociation:
    """One concept's cross-validation result and, unless it has a `rejection_reason`, its attribution."""

    f1: float | None  # on held-out groups; None if fewer than two groups contain the concept
    chance_f1: float  # the F1 of predicting positive for every row
    rejection_reason: str | None
    attribution: NeuronAttribution | None


@dataclass(frozen=True)
class AssociationResult:
    """The result of `associate_neurons` for all concepts of a dataset."""

    moments: Moments  # of the whole dataset: `moments.fit()` returns the probes
    held_out_logits: NDArray[np.float32]  # (row_count, concept_count) by probes fitted without the row's fold
    concepts: list[ConceptAssociation]


def associate_neurons(
    dataset: ActivationDataset,
    *,
    seed: int = 0,
    tolerance: float = DEFAULT_TOLERANCE,
    should_attribute: bool | Sequence[bool] = True,
    progress: Callable[[], None] | None = None,
) -> AssociationResult:
    """Fit and cross-validate each concept's probe, and rank its neurons where `should_attribute` is true."""
    with single_threaded_libraries:
        validation = _CrossValidation(dataset, np.random.default_rng(seed))
        moments = validation.moments
        logits = validation.predict_held_out(lambda fold: fold.fit())
        f1, chance_f1 = _compute_f1(logits, dataset.positives), 2 * moments.share / (1 + moments.share)
        is_validated = [len(np.unique(dataset.groups[column])) > 1 for column in dataset.positives.T]
        salient_rows = slice(0) if dataset.is_salient is None else dataset.is_salient
        aurocs = map(_compute_auroc, logits[salient_rows].T, dataset.positives[salient_rows].T, strict=True)
        reasons = list(map(_get_rejection_reason, is_validated, f1, chance_f1, aurocs, strict=True))

        is_requested = np.broadcast_to(should_attribute, len(reasons))
        selected = [index for index, reason in enumerate(reasons) if is_requested[index] and reason is None]
        attributions: dict[int, NeuronAttribution] = {}
        if selected:
            positives, selected_moments = dataset.positives[:, selected], moments.select_concepts(selected)
            estimate = estimate_neuron_shapley_values(
                dataset.vectors, positives, selected_moments, seed=seed, tolerance=tolerance, progress=progress
            )
            for row, concept_index in enumerate(selected):
                ranking = np.argsort(-estimate.values[row], kind="stable")
                curve = validation.compute_f1_curve(concept_index, ranking, _TARGET_F1_FRACTION * f1[concept_index])
                attributions[concept_index] = NeuronAttribution(
                    shapley=estimate.values[row],
                    shapley_se=estimate.standard_errors[row],
                    relative_error=float(estimate.relative_errors[row]),
                    coalition_count=int(estimate.coalition_counts[row]),
                    responsible=ranking[: max(curve)],
                    signs=np.sign(moments.contrast[concept_index]).astype(np.int8),
                    f1_by_count=curve,
                )
    concepts = [
        ConceptAssociation(
            float(f1[index]) if is_validated[index] else None, float(chance_f1[index]), reason, attributions.get(index)
        )
        for index, reason in enumerate(reasons)
    ]
    return AssociationResult(moments, logits, concepts)


def _get_rejection_reason(is_validated: bool, f1: float, chance_f1: float, auroc: float) -> str | None:
    """Return the text that results store as `withheld`, or None if the probe passes validation."""
    if not is_validated:
        return "fewer than two images (or groups) show it, so its classifier can't be checked on held-out ones"
    if f1 <= chance_f1 + _MIN_F1_SKILL * (1 - chance_f1):
        return f"its classifier is near chance on held-out images (F1 {f1:.2f}, chance {chance_f1:.2f})"
    if auroc < _MIN_AUROC:  # a probe that detects any salient region already has a moderate F1
        return f"its classifier can't tell its regions from other classes' (AUROC {auroc:.2f})"
    return None


def _compute_auroc(scores: NDArray[np.floating], is_positive: NDArray[np.bool_]) -> float:
    """Return the probability that a positive row outscores a negative one, or 1 if either set is empty."""
    positives, negatives = scores[is_positive], np.sort(scores[~is_positive])
    if not (len(positives) and len(negatives)):
        return 1.0
    doubled_ranks = np.searchsorted(negatives, positives) + np.searchsorted(negatives, positives, "right")
    return float(doubled_ranks.mean() / (2 * len(negatives)))


def _compute_f1(logits: NDArray[np.floating], positives: NDArray[np.bool_]) -> NDArray[np.float64]:
    predicted = logits > 0
    return 2 * (predicted & positives).sum(axis=0) / np.maximum(predicted.sum(axis=0) + positives.sum(axis=0), 1)


class _CrossValidation:
    """Grouped k-fold cross-validation, so that a rare concept is both fitted and tested on all its images."""

    def __init__(self, dataset: ActivationDataset, rng: np.random.Generator) -> None:
        self.dataset = dataset
        fold_ids = _assign_folds(dataset, rng)
        self.fold_rows = [np.flatnonzero(fold_ids == index) for index in np.unique(fold_ids)]
        compute_sums = partial(MomentSums.from_rows, dataset.vectors, dataset.positives)
        sums = list(map_parallel(compute_sums, self.fold_rows, is_low_priority=True))
        training_sums = (sums[:index] + sums[index + 1 :] or sums for index in range(len(sums)))
        all_moments = map_parallel(MomentSums.compute_moments, [sums, *training_sums], is_low_priority=True)
        self.moments, *self.training_moments = all_moments

    def predict_held_out(self, fit_probes: Callable[[Moments], LinearProbes]) -> NDArray[np.float32]:
        """Return each row's logits from the probes that `fit_probes` fits on the other folds."""

        def predict_fold(index: int) -> NDArray[np.floating]:
            probes, rows = fit_probes(self.training_moments[index]), self.fold_rows[index]
            blocks = (self.dataset.vectors[rows[block]] for block in iter_row_blocks(len(rows)))
            return np.concatenate([probes.compute_logits(vectors) for vectors in blocks])

        fold_logits = list(map_parallel(predict_fold, range(len(self.training_moments)), is_low_priority=True))
        return np.concatenate(fold_logits, dtype=np.float32)[np.argsort(np.concatenate(self.fold_rows))]

    def compute_f1_curve(self, concept_index: int, ranking: NDArray[np.intp], target_f1: float) -> dict[int, float]:
        """Return the held-out F1 by prefix length of `ranking`, in steps of 20%, up to `target_f1`."""
        counts = np.unique(np.minimum(np.round(1.2 ** np.arange(64)), len(ranking)).astype(int))
        curve: dict[int, float] = {}
        for batch in filter(len, np.split(counts, [26, 32])):  # the expensive fits are rarely needed

            def fit_probes(moments: Moments, batch: NDArray[np.intp] = batch) -> LinearProbes:
                return moments.select_concepts([concept_index]).fit_prefixes(ranking, batch)

            scores = _compute_f1(self.predict_held_out(fit_probes), self.dataset.positives[:, [concept_index]])
            for count, f1 in zip(batch, scores, strict=True):
                curve[int(count)] = float(f1)
                if f1 >= target_f1:
                    return curve
        return curve


def _assign_folds(dataset: ActivationDataset, rng: np.random.Generator) -> NDArray[np.intp]:
    """Return each row's fold id, stratified: groups with the same concepts are assigned round-robin."""
    group_ids, group_indices = np.unique(dataset.groups, return_inverse=True)
    has_concept = np.zeros((len(group_ids), dataset.positives.shape[1]), bool)
    rows, concept_indices = np.nonzero(dataset.positives)
    has_concept[group_indices[rows], concept_indices] = True
    # Sorting by rarity first keeps a rare concept's groups adjacent, regardless of the column order.
    columns = sorted(has_concept.T, key=lambda column: (column.sum(), column.tobytes()), reverse=True)
    order = np.lexsort([rng.permutation(len(group_ids)), *columns])
    return (np.argsort(order) % _FOLD_COUNT)[group_indices]
