"""The typed results of a class's steps, and the one function that makes its stored record of them."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ..attribution.background import ObjectOverlap
from ..attribution.global_cues import CUE_TRANSFORMS
from ..attribution.shares import ShareEstimate, ShareMeasurement
from ..concepts.bank import Discovery
from ..concepts.serialization import StoredDiscovery
from ..results.concepts import MIN_SIGNIFICANT_SHARE, ClassResult, Concept, OcclusionMetrics, RemovalTest
from ..scoring.concept_set import TcavScore


@dataclass(frozen=True)
class TcavStep:
    """`scores` and `coherences` have an item for each concept."""

    scores: list[TcavScore]
    coherences: list[float]
    random_example_count: int
    has_constant_gradient: bool

    def reorder_concepts(self, order: list[int]) -> Self:
        return replace(self, scores=[self.scores[i] for i in order], coherences=[self.coherences[i] for i in order])


@dataclass(frozen=True)
class RankingStep:
    """`shapley_values` has an item for each group of near-duplicates. The rest needs held-out images."""

    shapley_values: np.ndarray
    shares: ShareMeasurement | None = None
    cues: ShareEstimate | None = None


@dataclass(frozen=True)
class ObjectStep:
    """The comparison with ground truth on `image_count` images. `overlaps` has an item for each concept."""

    image_count: int
    background: ShareEstimate | None = None
    overlaps: list[ObjectOverlap | None] | None = None


@dataclass(frozen=True)
class OcclusionStep:
    """`removals` has an item for each concept."""

    removals: list[RemovalTest]
    metrics: OcclusionMetrics
    stitching_key: str


def build_class_result(
    class_index: int,
    discovery: Discovery,
    name_template: str,
    *,
    image_counts: tuple[int, int],
    tcav: TcavStep | None,
    ranking: RankingStep | None,
    stored: StoredDiscovery | None,
    objects: ObjectStep | None,
    occlusion: OcclusionStep | None,
) -> ClassResult:
    """Return the record of the steps that ran. `image_counts` are those of the discovery and the scoring images."""
    embedder, extractor, group_ids = discovery.bank.embedder, discovery.bank.extractor, discovery.concept_group_ids
    result = ClassResult(
        label=embedder.context.model.classes.get_name(class_index),
        index=class_index,
        layer=embedder.layer.name,
        method=extractor.name,
        concepts=[],
        segments=discovery.point_count,
        discovery_photos=image_counts[0],
        scoring_photos=image_counts[1],
    )
    if tcav:
        result.random_examples, result.flat_score = tcav.random_example_count, tcav.has_constant_gradient
    if not (ranking and stored):
        return result
    result.bank, result.cells, result.regions = stored.bank_key, stored.grid_masks_key, stored.regions_key
    result.kept_photos, result.map_picture = stored.images, stored.map_key
    if ranking.shares and ranking.cues:
        result.share_photos, result.inconclusive = len(ranking.shares.logits), ranking.shares.estimate.failure_reason
        cues = {cue: ranking.cues.get_share_and_interval(index) for index, cue in enumerate(CUE_TRANSFORMS)}
        result.swaps = {cue: share for cue, (share, _) in cues.items() if share is not None}
        result.swap_intervals = {cue: interval for cue, (_, interval) in cues.items() if interval}
    result.truth_photos = objects.image_count if objects else None
    if objects and objects.background:
        result.outside_share, result.outside_interval = objects.background.get_share_and_interval(0)
    if occlusion:
        result.evidence, result.stitching_picture = occlusion.metrics, occlusion.stitching_key

    for rank, (group_id, examples) in enumerate(zip(group_ids.tolist(), stored.concepts, strict=True)):
        first_rank = group_ids.tolist().index(group_id)
        concept = Concept(
            name=str(rank + 1).join(name_template.rsplit("#", 1)),
            duplicate_of=result.concepts[first_rank].name if first_rank < rank else None,
            importance=float(ranking.shapley_values[group_id]),
            significant=None,
            size=len(discovery.examples[rank]),
            segments=discovery.cluster_sizes[rank],
            photos=discovery.image_counts[rank],
            examples=examples.record,
            fingerprint=examples.fingerprint,
            picture=examples.crops_key,
            context_picture=examples.outlines_key,
            border_ratio=stored.border_ratios[rank],
            removal=occlusion.removals[rank] if occlusion else None,
        )
        if objects and objects.overlaps and (overlap := objects.overlaps[rank]):
            concept.inside, concept.enrichment, concept.object_coverage = overlap
        if tcav:
            score, concept.coherence = tcav.scores[rank], tcav.coherences[rank]
            concept.score, concept.effect, concept.accuracy = score.score, score.effect, score.accuracy
            concept.p, concept.q, concept.null = score.p, score.q, score.null
        if ranking.shares:
            concept.area = float(ranking.shares.areas[group_id])
            concept.share, interval = ranking.shares.estimate.get_share_and_interval(group_id)
            if interval:
                concept.share_low, concept.share_high = interval
                concept.significant = interval[0] > MIN_SIGNIFICANT_SHARE
        result.concepts.append(concept)
    return result
