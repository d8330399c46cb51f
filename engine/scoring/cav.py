"""Concept activation vectors and their permutation test, from Gram matrices (TCAV: Kim et al., 2018)."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...kernels.concept_vectors import fit_dual_weights
from ..results.settings import TcavSettings
from ..runtime.threads import map_parallel

MIN_POOL_IMAGE_COUNT = 20

_RIDGE_PENALTY = 0.01
_DRAWS_PER_TASK = 50
_NULL_PERCENTILES = (0.5, 2.5, 25, 50, 75, 97.5, 99.5)


@dataclass(frozen=True)
class Sensitivity:
    """A concept's TCAV score, mean cosine (`effect`), p-value and percentiles of the null effects.

    The field names are stored keys.
    """

    score: float
    effect: float
    p: float | None
    null: list[float]


@dataclass(frozen=True)
class ConceptVectors:
    """One concept's unit-norm CAVs, as dual weights on its examples followed by the pool's.

    `weights` has one row per random set. `null_weights` has the mean of such rows for each random concept;
    if those were drawn from the pool alone, it covers only the last (pool) columns.
    """

    weights: np.ndarray
    null_weights: np.ndarray | None
    accuracy: float

    def compute_sensitivity(self, projections: np.ndarray) -> Sensitivity:
        """Score the concept from the dot products of activations with the images' unit-norm gradients.

        `projections` has shape (example_count + pool_size, image_count), with the concept's examples first.
        """
        cosines = self.weights @ projections
        score, effect = float(np.mean(cosines > 0)), float(cosines.mean())
        if self.null_weights is None:
            return Sensitivity(score, effect, None, [])
        null_effects = self.null_weights @ projections[-self.null_weights.shape[1] :].mean(axis=1)
        # Ties count against the concept, regardless of rounding error.
        extreme_count = np.count_nonzero(np.abs(null_effects) >= abs(effect) - 1e-9)
        p = (1 + extreme_count) / (len(null_effects) + 1)
        return Sensitivity(score, effect, float(p), np.percentile(null_effects, _NULL_PERCENTILES).tolist())


class CavNullModel:
    """Fits CAVs against a pool of random examples, and draws their permutation null distribution.

    `gram` is the Gram matrix of the pool's activations. `group_ids` identifies each example's image or group.
    """

    def __init__(
        self,
        gram: np.ndarray,
        group_ids: np.ndarray,
        settings: TcavSettings,
        create_rng: Callable[..., np.random.Generator],
    ) -> None:
        self._gram, self._group_ids, self._settings, self._create_rng = gram, group_ids, settings, create_rng
        self._ridge = _RIDGE_PENALTY if settings.vector == "ridge" else np.inf
        self._is_testable = len(set(group_ids)) >= MIN_POOL_IMAGE_COUNT
        self._pool_order = create_rng("pool order").permutation(len(gram))
        self._random_sets = _sample_random_sets(len(gram), settings, create_rng("random sets"))
        self._shared_nulls: dict[tuple[int, int], np.ndarray] = {}

    def fit(self, gram: np.ndarray, cross_gram: np.ndarray, group_ids: np.ndarray, draw_count: int) -> ConceptVectors:
        """Fit a concept and `draw_count` random concepts.

        `gram`, shape (concept_size, concept_size), holds its examples' dot products with each other, and
        `cross_gram`, shape (concept_size, pool_size), those with the pool.
        """
        concept_size = len(gram)
        joint_gram = np.block([[gram, cross_gram], [cross_gram.T, self._gram]])
        order = np.concatenate([np.arange(concept_size), concept_size + self._pool_order])
        indices = self._build_training_indices(order[None], concept_size)[0]
        weights = np.zeros((len(indices), len(joint_gram)))
        np.put_along_axis(weights, indices, self._solve_weights(joint_gram, indices, concept_size), axis=1)
        joint_group_ids = np.unique(np.concatenate([group_ids, self._group_ids]), return_inverse=True)[1]
        grams = joint_gram[indices[:, :, None], indices[:, None, :]]
        accuracy = _compute_held_out_accuracy(grams, joint_group_ids[indices], concept_size, self._ridge)
        return ConceptVectors(weights, self._get_null_weights(joint_gram, concept_size, draw_count), accuracy)

    def get_shared_null(self, concept_size: int, draw_count: int) -> np.ndarray | None:
        """Return the null weights for all concepts of `concept_size`; None if the pool is too small."""
        # Random concepts drawn from a small pool alone would overlap the random sets too much.
        min_pool_size = concept_size + self._settings.random_sets * self._settings.examples
        if not self._is_testable or len(self._gram) < min_pool_size:
            return None
        key = concept_size, draw_count
        if key not in self._shared_nulls:
            self._shared_nulls[key] = self._fit_random_concepts(self._gram, *key)
        return self._shared_nulls[key]

    def _get_null_weights(self, joint_gram: np.ndarray, concept_size: int, draw_count: int) -> np.ndarray | None:
        shared_null = self.get_shared_null(concept_size, draw_count)
        if shared_null is None and self._is_testable:
            return self._fit_random_concepts(joint_gram, concept_size, draw_count)
        return shared_null

    def _fit_random_concepts(self, gram: np.ndarray, concept_size: int, draw_count: int) -> np.ndarray:
        """Return the mean dual weights of random concepts, shape (draw_count, len(gram)).

        Each draw repartitions the examples into a concept and random sets, and is fitted like the real one.
        """

        def fit_batch(first_draw: int) -> np.ndarray:
            batch_size, example_count = min(_DRAWS_PER_TASK, draw_count - first_draw), len(gram)
            rng = self._create_rng("null", first_draw)
            permutations = rng.permuted(np.tile(np.arange(example_count), (batch_size, 1)), axis=1)
            indices = self._build_training_indices(permutations, concept_size)
            weights = self._solve_weights(gram, indices.reshape(-1, indices.shape[2]), concept_size)
            flat_indices = indices + example_count * np.arange(batch_size)[:, None, None]
            sums = np.bincount(flat_indices.ravel(), weights.ravel(), batch_size * example_count)
            return sums.reshape(batch_size, example_count) / len(self._random_sets)

        return np.concatenate(list(map_parallel(fit_batch, range(0, draw_count, _DRAWS_PER_TASK))))

    def _build_training_indices(self, permutations: np.ndarray, concept_size: int) -> np.ndarray:
        """Return example indices of shape (permutation_count, random_set_count, concept_size + set_size).

        Each row is a permutation's first `concept_size` entries, followed by one random set of the rest.
        """
        concept_indices = np.broadcast_to(np.arange(concept_size), (len(self._random_sets), concept_size))
        return permutations.take(np.hstack([concept_indices, concept_size + self._random_sets]), axis=1)

    def _solve_weights(self, gram: np.ndarray, indices: np.ndarray, concept_size: int) -> np.ndarray:
        weights = np.empty(indices.shape)
        fit_dual_weights(gram, indices, concept_size, self._ridge, weights)
        return weights


def _sample_random_sets(pool_size: int, settings: TcavSettings, rng: np.random.Generator) -> np.ndarray:
    """Return pool indices, one row per random set. The sets overlap only if the pool is too small."""
    set_count, set_size = settings.random_sets, settings.examples
    if pool_size >= set_count * set_size:
        return np.arange(set_count * set_size).reshape(set_count, set_size)
    if pool_size <= set_size:
        return np.arange(pool_size)[None]
    return np.array([rng.choice(pool_size, set_size, replace=False) for _ in range(set_count)])


def _compute_held_out_accuracy(grams: np.ndarray, group_ids: np.ndarray, positive_count: int, ridge: float) -> float:
    """Return the leave-one-group-out balanced accuracy over a stack of problems, in closed form.

    `grams` has shape (problem_count, n, n) and `group_ids` (problem_count, n). The first `positive_count`
    examples belong to the concept. An infinite `ridge` selects the difference-of-means classifier.
    """
    example_count = grams.shape[1]
    is_concept = np.arange(example_count) < positive_count
    same_group = group_ids[:, :, None] == group_ids[:, None, :]
    centering = np.eye(example_count) - 1 / example_count
    centered = centering @ grams @ centering
    train_positives, train_negatives = ~same_group & is_concept, ~same_group & ~is_concept
    counts = train_positives.sum(axis=2, keepdims=True), train_negatives.sum(axis=2, keepdims=True)
    has_both_classes = ((counts[0] > 0) & (counts[1] > 0))[..., 0]
    if ridge == np.inf:
        concept_mean = train_positives / np.maximum(counts[0], 1)
        random_mean = train_negatives / np.maximum(counts[1], 1)
        from_midpoint = np.eye(example_count) - (concept_mean + random_mean) / 2
        margins = np.sum(from_midpoint @ centered * (concept_mean - random_mean), axis=2)
    else:
        penalty = ridge * np.trace(centered, axis1=1, axis2=2)[:, None, None] / example_count
        if not has_both_classes.all() or (penalty <= 1e-6 * ridge * np.abs(grams).mean()).any():
            return 0.5
        # The identity minus the hat matrix, whose constant term comes from the intercept.
        residual = penalty * np.linalg.inv(centered + penalty * np.eye(example_count)) - 1 / example_count
        errors = np.linalg.solve(residual * same_group, (residual @ is_concept)[..., None])[..., 0]
        # The decision boundary passes through the mean of the fold's training examples.
        margins = is_concept - errors - (counts[0] / (counts[0] + counts[1]))[..., 0]
    correct = np.where(has_both_classes & (margins != 0), (margins > 0) == is_concept, 0.5)
    return float(correct[:, :positive_count].mean() + correct[:, positive_count:].mean()) / 2
