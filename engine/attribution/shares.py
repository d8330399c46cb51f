"""Each concept's attribution share of a class's log-odds difference, estimated by group-sequential sampling."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ..concepts.bank import ConceptBank
from ..context.run_context import RunContext
from ..data.decoding import DecodedImage
from ..metrics.hypotheses import ALPHA
from ..metrics.intervals import compute_fieller_intervals
from ..results.concepts import MIN_SIGNIFICANT_SHARE
from .pasting import ImagePair, LogitsGetter, ShapleySamples, sample_model_shapley_values

_STAGE_NAME = "sharing out the evidence"
_MIN_INDEPENDENT_PAIRS = 5
_FEW_GROUPS_THRESHOLD = 20
_FIRST_INTERIM_SIZE = 24
_MINOR_SHARE_THRESHOLD = 0.2  # a share whose interval is below this doesn't justify more images


@dataclass(frozen=True)
class ShareEstimate:
    """The players' attribution `shares`, with `[players, 2]` confidence `intervals`.

    `shares` is None if the total log-odds difference isn't positive. If `intervals` is None, `failure_reason`
    says why.
    """

    shares: np.ndarray | None
    intervals: np.ndarray | None
    failure_reason: str | None = None

    def get_share_and_interval(self, index: int) -> tuple[float | None, tuple[float, float] | None]:
        """Return the share and the interval of the player at `index`, each None if it is undefined."""
        share = None if self.shares is None else float(self.shares[index])
        return share, None if self.intervals is None else tuple(self.intervals[index].tolist())

    @property
    def is_conclusive(self) -> bool:
        """Whether the top share's interval is above all other shares, and each share is significant or minor."""
        if self.shares is None or self.intervals is None:
            return False
        (low, high), top_index = self.intervals.T, self.shares.argmax()
        is_separated = low[top_index] > np.delete(self.shares, top_index).max(initial=MIN_SIGNIFICANT_SHARE)
        return bool(is_separated and np.all((low > MIN_SIGNIFICANT_SHARE) | (high < _MINOR_SHARE_THRESHOLD)))


@dataclass(frozen=True)
class ShareMeasurement:
    """The players' shares on the pairs that were evaluated before sampling stopped.

    `shapley_values` and `areas` are means over those pairs. `logits` is `[pairs, 2, classes]`: those of each
    pair's image, then of its baseline.
    """

    estimate: ShareEstimate
    shapley_values: np.ndarray
    areas: np.ndarray
    logits: np.ndarray


def estimate_shares(
    shapley_values: np.ndarray, totals: np.ndarray, group_ids: Sequence[str], alpha: float = ALPHA
) -> ShareEstimate:
    """Estimate each player's share of the pairs' `totals` from `[pairs, players]` `shapley_values`.

    The intervals hold simultaneously with probability 1 - `alpha`. Pairs with equal `group_ids` are dependent.
    """
    shares = shapley_values.sum(axis=0) / totals.sum() if totals.sum() > 0 else None
    if (group_count := len(set(group_ids))) < _MIN_INDEPENDENT_PAIRS:
        reason = f"there are too few independent images: {group_count}, where {_MIN_INDEPENDENT_PAIRS} is the least"
        return ShareEstimate(shares, None, reason)
    intervals = compute_fieller_intervals(shapley_values, totals, np.array(group_ids), alpha / shapley_values.shape[1])
    if shares is None or intervals is None:
        reason = f"on {len(totals)} images the model doesn't clearly favour the class's own over others"
        if shares is not None and group_count < _FEW_GROUPS_THRESHOLD:
            reason = f"its {group_count} independent images are too few for how much they vary"
        return ShareEstimate(shares, None, reason)
    # Rounding error could leave a zero-variance share just outside its interval.
    low, high = intervals.T
    return ShareEstimate(shares, np.column_stack([np.minimum(low, shares), np.maximum(high, shares)]))


def get_interim_sample_sizes(pair_count: int) -> list[int]:
    """Return the numbers of pairs at which to test for a conclusive estimate, ending with `pair_count`.

    Each interim analysis widens all intervals, so there are few.

    >>> get_interim_sample_sizes(30), get_interim_sample_sizes(55), get_interim_sample_sizes(80)
    ([30], [24, 55], [24, 48, 80])
    """
    sizes = (_FIRST_INTERIM_SIZE * 2**step for step in range(pair_count.bit_length()))
    return [*(size for size in sizes if 1.5 * size <= pair_count), pair_count]


def merge_group_masks(masks: np.ndarray, concept_group_ids: np.ndarray) -> np.ndarray:
    """Return the union of the `[concepts, height, width]` `masks` in each group, `[groups, height, width]`."""
    group_ids = range(concept_group_ids.max() + 1)
    return np.array([np.logical_or.reduce(masks[concept_group_ids == group_id]) for group_id in group_ids])


def make_group_mask_getter(
    bank: ConceptBank, concept_group_ids: np.ndarray, subject: str
) -> Callable[[Sequence[DecodedImage]], list[np.ndarray]]:
    """Return a `get_masks` for `measure_shares`, with one player for each group of the concepts of `bank`."""
    return lambda images: [merge_group_masks(masks, concept_group_ids) for masks in bank.compute_masks(images, subject)]


def measure_shares(
    context: RunContext,
    class_index: int,
    pairs: Sequence[ImagePair],
    get_masks: Callable[[Sequence[DecodedImage]], list[np.ndarray]],
    get_logits: LogitsGetter | None = None,
) -> ShareMeasurement:
    """Evaluate `pairs` in order until the shares for `class_index` are conclusive or no pairs remain.

    `get_masks` returns each image's `[players, height, width]`, and may use another model than `context` does.
    """
    has_few_groups = len({pair.group_id for pair in pairs}) < _FEW_GROUPS_THRESHOLD
    sample_sizes = [len(pairs)] if has_few_groups else get_interim_sample_sizes(len(pairs))
    batch_results: list[ShapleySamples] = []
    areas: list[np.ndarray] = []
    for sample_size in sample_sizes:
        while batch := pairs[len(areas) : min(len(areas) + 2 * _FIRST_INTERIM_SIZE, sample_size)]:
            batch_masks = get_masks([pair.image for pair in batch])
            samples = sample_model_shapley_values(context, class_index, batch, batch_masks, _STAGE_NAME, get_logits)
            batch_results.append(samples)
            areas += [np.array([np.count_nonzero(mask) / mask.size for mask in masks]) for masks in batch_masks]
        values = np.concatenate([result.shapley_values for result in batch_results])
        group_ids = [pair.group_id for pair in pairs[:sample_size]]
        estimate = estimate_shares(values, values.sum(axis=1), group_ids, ALPHA / len(sample_sizes))
        if estimate.is_conclusive or sample_size == len(pairs):
            logits = np.concatenate([result.logits for result in batch_results])
            return ShareMeasurement(estimate, values.mean(axis=0), np.mean(areas, axis=0), logits)
    raise AssertionError("the last of sample_sizes must equal len(pairs)")
