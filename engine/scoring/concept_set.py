"""TCAV scoring of a set of concepts for a class."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ..features.embedding import ClassGradients, Example
from ..metrics.hypotheses import adjust_p_values
from ..metrics.similarity import compute_mean_cosine
from ..runtime.threads import map_parallel
from .cav import CavNullModel, ConceptVectors, Sensitivity
from .random_examples import RandomExamplePool

_DEFAULT_DRAW_COUNT, _DRAWS_PER_CONCEPT, _MAX_DRAW_COUNT = 999, 40, 9999


@dataclass(frozen=True)
class TcavScore(Sensitivity):
    """The TCAV fields of `Concept`. The field names are stored keys."""

    q: float | None
    accuracy: float
    size: int


class ConceptSet:
    """Named concepts, embedded at a layer, that can be scored for any class of `pool`."""

    def __init__(
        self, example_counts: dict[str, int], examples: Iterable[Example], pool: RandomExamplePool, subject: str = ""
    ) -> None:
        """Embed `examples`, which are grouped by concept in the order and sizes of `example_counts`."""
        self._context, self._pool = pool.embedder.context, pool
        offsets = list(itertools.accumulate(example_counts.values(), initial=0))
        self._rows = dict(zip(example_counts, itertools.starmap(range, itertools.pairwise(offsets)), strict=True))
        self._embedded = pool.embedder.embed_examples(examples, offsets[-1], ("concept examples", subject))
        with self._context.track_stage("scoring", subject):
            grams = self._embedded.table.compute_grams(list(self._rows.values()))
            self._grams = dict(zip(example_counts, grams, strict=True))
            self._cross_gram = self._embedded.table.compute_products(pool.embedded.table)
        self._cached_fit: tuple[CavNullModel, dict[str, ConceptVectors]] | None = None

    def compute_coherence(self, name: str, origin: np.ndarray, weights: np.ndarray) -> float:
        """Return the mean cosine between the spatial mean activations of the examples of concept `name`.

        They are first centered on `origin` and scaled by `weights`, both of shape (channels,).
        """
        return compute_mean_cosine((self._embedded.spatial_means[self._rows[name]] - origin) * weights)

    def score_concepts(self, gradients: ClassGradients) -> tuple[dict[str, TcavScore], int]:
        """Return each concept's score for the class of `gradients`, and the number of random examples."""
        class_index = gradients.class_index
        class_name = self._context.model.classes.get_name(class_index)
        with self._context.track_stage("scoring", class_name):
            pool_rows, null_model = self._pool.get_null_model(class_index)
            example_projections = self._embedded.table.compute_products(gradients.table)
            pool_projections = self._pool.embedded.table.compute_products(gradients.table)[pool_rows]

            def score_concept(concept: str, cavs: ConceptVectors) -> Sensitivity:
                return cavs.compute_sensitivity(np.vstack([example_projections[self._rows[concept]], pool_projections]))

            if self._cached_fit is None or self._cached_fit[0] is not null_model:
                draw_count = self._pool.settings.null_draws or _DEFAULT_DRAW_COUNT
                self._cached_fit = null_model, self._fit_concepts(list(self._rows), class_index, draw_count)
            cavs_by_concept = self._cached_fit[1]
            results = {concept: score_concept(concept, cavs) for concept, cavs in cavs_by_concept.items()}
            # A few real concepts among many need finer p-values to pass the multiple-testing correction.
            # Only the concepts at the smallest attainable p-value get more draws.
            saturated = [concept for concept, result in results.items() if result.p == 1 / (_DEFAULT_DRAW_COUNT + 1)]
            draw_count = min(_DRAWS_PER_CONCEPT * len(results) // max(len(saturated), 1) - 1, _MAX_DRAW_COUNT)
            if self._pool.settings.null_draws is None and saturated and draw_count > _DEFAULT_DRAW_COUNT:
                refitted = self._fit_concepts(saturated, class_index, draw_count)
                results |= {concept: score_concept(concept, cavs) for concept, cavs in refitted.items()}
        p_values = [result.p for result in results.values() if result.p is not None]
        q_values = adjust_p_values(p_values) if p_values else [None] * len(results)
        scores = {
            name: TcavScore(**vars(result), q=q, accuracy=cavs_by_concept[name].accuracy, size=len(self._rows[name]))
            for (name, result), q in zip(results.items(), q_values, strict=True)
        }
        return scores, len(pool_rows)

    def _fit_concepts(self, concepts: list[str], class_index: int, draw_count: int) -> dict[str, ConceptVectors]:
        pool_rows, null_model = self._pool.get_null_model(class_index)

        def fit_concept(concept: str) -> ConceptVectors:
            rows = self._rows[concept]
            cross_gram = self._cross_gram[rows][:, pool_rows]
            return null_model.fit(self._grams[concept], cross_gram, self._embedded.group_ids[rows], draw_count)

        for size in {len(self._rows[concept]) for concept in concepts}:
            null_model.get_shared_null(size, draw_count)  # computed once, on all cores, before the fits need it
        class_name = self._context.model.classes.get_name(class_index)
        cavs = self._context.track_items("scoring", map_parallel(fit_concept, concepts), class_name, len(concepts))
        return dict(zip(concepts, cavs, strict=True))
