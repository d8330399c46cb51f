"""ACE's occlusion tests of a concept ranking on held-out images: insertion on gray (SSC) and deletion (SDC)."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ..context.run_context import RunContext
from ..data.decoding import DecodedImage
from ..metrics.hypotheses import ALPHA, adjust_p_values, compute_signed_rank_p_value
from ..metrics.intervals import compute_wilson_interval
from ..results.concepts import MIN_PAIR_COUNT, OcclusionCurves, OcclusionMetrics, RemovalTest
from .ablation import Ablation, AblationRunner

_STEP_COUNT = 10
_ORDER_NAMES = tuple(OcclusionCurves.model_fields)


@dataclass(frozen=True)
class OcclusionResult:
    """The occlusion tests of one class.

    `curves` holds the `[orders, steps]` curves by field name. `is_correct` marks the images that the model
    classifies correctly without occlusion.
    """

    removals: list[RemovalTest]
    curves: dict[str, np.ndarray]
    is_correct: np.ndarray

    def to_evidence(self, layer_name: str, is_collage_correct: Sequence[bool]) -> OcclusionMetrics:
        """Return the stored summary of these curves and of the stitching test's outcomes."""
        accuracy = float(np.mean(is_collage_correct))
        return _build_evidence(layer_name, len(self.is_correct), accuracy, len(is_collage_correct), **self.curves)


def evaluate_occlusion(
    context: RunContext, class_index: int, images: Sequence[DecodedImage], masks: Sequence[np.ndarray], fill: float
) -> OcclusionResult:
    """Measure the insertion and deletion curves, and test each concept's removal against a shifted control.

    `masks` holds each image's `[concepts, height, width]`, by descending importance. `fill` is the gray level.
    """
    indices, runner = range(len(images)), AblationRunner(context, images, masks, fill)
    present_ranks = [set(runner.list_present_concepts(i)) for i in indices]
    rng = context.create_rng("evidence", class_index)
    ranks = list(range(len(masks[0])))
    orders = [(ranks, rng.permutation(ranks).tolist(), ranks[::-1]) for _ in indices]
    shifts = [[_sample_shift(image_masks.shape[1:], rng) for _ in ranks] for image_masks in masks]

    def build_curve_ablations(order_index: int, keep_only: bool) -> list[list[Ablation]]:
        # Deletion reverses the random order, so that for disjoint concepts it reuses insertion's forward passes.
        direction = -1 if _ORDER_NAMES[order_index] == "random" and not keep_only else 1
        steps = (
            [frozenset(orders[i][order_index][::direction][:k]) & present_ranks[i] for i in indices]
            for k in range(_STEP_COUNT + 1)
        )
        return [[Ablation(i, concepts, keep_only) for i, concepts in enumerate(step)] for step in steps]

    def build_single_ablations(rank: int, is_control: bool) -> list[Ablation]:
        return [
            Ablation(i, frozenset([rank]), shift=shifts[i][rank] if is_control else (0, 0))
            if rank in present_ranks[i]
            else Ablation(i)
            for i in indices
        ]

    insertions = [build_curve_ablations(index, keep_only=True) for index in range(len(_ORDER_NAMES))]
    deletions = [build_curve_ablations(index, keep_only=False) for index in range(len(_ORDER_NAMES))]
    single_deletions = [[build_single_ablations(rank, is_control) for is_control in (False, True)] for rank in ranks]
    ablations = itertools.chain(*itertools.chain(*insertions, *deletions, *single_deletions))
    stage = "removing concepts", context.model.classes.get_name(class_index)
    logits, target = runner.compute_logits(ablations, stage), context.model.get_target(class_index)

    def tabulate_metric(metric: Callable[[Ablation], float], table: list[list[list[Ablation]]]) -> np.ndarray:
        return np.array([[[metric(ablation) for ablation in step] for step in curve] for curve in table], float)

    @functools.cache
    def is_prediction_correct(ablation: Ablation) -> bool:
        return target.is_correct(logits[ablation])

    def compute_logit_drop(ablation: Ablation) -> float:
        return target.compute_logit(logits[Ablation(ablation.image_index)]) - target.compute_logit(logits[ablation])

    compute_area = functools.cache(runner.compute_area)
    drops = tabulate_metric(compute_logit_drop, single_deletions)
    correctness = tabulate_metric(is_prediction_correct, single_deletions)
    areas = tabulate_metric(compute_area, single_deletions)[:, 0]
    removals = list(map(_summarize_removal, drops, correctness, areas, strict=True))
    testable = [removal for removal in removals if removal.photos >= MIN_PAIR_COUNT]
    for removal, q in zip(testable, adjust_p_values([removal.p for removal in testable]), strict=True):
        removal.q = q
        if q <= ALPHA or 0.5**removal.photos * len(testable) <= ALPHA:  # the second term is the least q on its own
            removal.confirmed = q <= ALPHA and removal.logit_drop > 0
    deletion_correctness = tabulate_metric(is_prediction_correct, deletions)
    is_correct = deletion_correctness[0, 0] > 0
    curves = {
        "ssc": tabulate_metric(is_prediction_correct, insertions).mean(axis=2),
        "sdc": deletion_correctness.mean(axis=2),
        "broken": (1 - deletion_correctness[..., is_correct]).sum(axis=2) / max(is_correct.sum(), 1),
        "area": tabulate_metric(compute_area, deletions).mean(axis=2),
    }
    return OcclusionResult(removals, curves, is_correct)


def pool_evidence(results: Sequence[OcclusionMetrics]) -> OcclusionMetrics:
    """Pool the `results` of several classes at one layer, as if their images were one set."""
    image_counts = [result.photos for result in results]
    correct_counts = [result.photos * result.accuracy for result in results]

    def average_curves(name: str, weights: Sequence[float]) -> np.ndarray:
        curves = [[getattr(getattr(result, name), order) for order in _ORDER_NAMES] for result in results]
        return np.average(curves, axis=0, weights=weights if any(weights) else None)

    return _build_evidence(
        results[0].layer,
        sum(image_counts),
        ssc=average_curves("ssc", image_counts),
        sdc=average_curves("sdc", image_counts),
        broken=average_curves("broken", correct_counts),
        area=average_curves("area", image_counts),
        stitching_accuracy=float(np.mean([result.stitching for result in results])),
        collage_count=sum(result.stitched for result in results),
    )


def _sample_shift(size: Sequence[int], rng: np.random.Generator) -> tuple[int, int]:
    """Return a random circular (y, x) shift of at least a quarter of `size` along one axis."""
    fractions = rng.permutation([rng.uniform(0.25, 0.75), rng.uniform()])
    return round(fractions[0] * size[0]), round(fractions[1] * size[1])


def _summarize_removal(drops: np.ndarray, correctness: np.ndarray, areas: np.ndarray) -> RemovalTest:
    """Summarize `drops` and `correctness`, each `[2, images]`: the concept's row, then the shifted control's."""
    is_present = areas > 0
    image_count = int(is_present.sum())
    drop, random_drop = drops[:, is_present].sum(axis=1) / max(image_count, 1)
    return RemovalTest(
        photos=image_count,
        area=areas.sum() / max(image_count, 1),
        logit_drop=drop,
        random_logit_drop=random_drop,
        accuracy=correctness[0].mean(),
        random_accuracy=correctness[1].mean(),
        p=compute_signed_rank_p_value(drops[0, is_present] - drops[1, is_present]),
    )


def _build_evidence(
    layer_name: str, image_count: int, stitching_accuracy: float, collage_count: int, **curves: np.ndarray
) -> OcclusionMetrics:
    """Return the stored summary, with Wilson intervals, of `curves`, each `[orders, steps]`."""

    def compute_interval(rate: float, trial_count: int = image_count) -> tuple[float, float]:
        return compute_wilson_interval(round(rate * trial_count), trial_count)

    def to_record(rows: np.ndarray) -> OcclusionCurves:
        return OcclusionCurves(**dict(zip(_ORDER_NAMES, rows.tolist(), strict=True)))

    accuracy = float(curves["sdc"][0, 0])
    return OcclusionMetrics(
        layer=layer_name,
        photos=image_count,
        accuracy=accuracy,
        stitching=stitching_accuracy,
        stitched=collage_count,
        accuracy_interval=compute_interval(accuracy),
        stitching_interval=compute_interval(stitching_accuracy, collage_count),
        ssc_interval=[compute_interval(rate) for rate in curves["ssc"][0]],
        sdc_interval=[compute_interval(rate) for rate in curves["sdc"][0]],
        **{name: to_record(rows) for name, rows in curves.items()},
    )
