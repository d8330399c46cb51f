"""Error slices: searching each class and each source of features, and keeping what held-out images confirm."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..context.run_context import RunContext
from ..metrics.hypotheses import ALPHA
from ..metrics.intervals import compute_grouped_interval
from ..results.evaluation import MIN_SLICE_ERRORS, ErrorSlice, SliceSource, ThresholdRule
from .attributes import ATTRIBUTE_NAMES
from .slice_search import search_slice
from .survey import Survey

_MAX_SHARED_ERRORS = 0.7  # a slice with more of its errors in one that is already listed says nothing new
_MIN_RATE_RATIO = 1.5  # unless its own error rate is that many times higher
_MAX_EQUAL_SEARCHES = 20
_CONCEPT_HANDICAP = 0.8  # an attribute or a column that explains as much is easier to act on


class FeatureSet(NamedTuple):
    """`values` has shape (image_count, feature_count). `describe_rule` takes a column, a direction and a threshold."""

    source: SliceSource
    values: np.ndarray
    describe_rule: Callable[[int, bool, float], str]
    is_from_pixels: bool = False


@dataclass(frozen=True)
class ConfirmedSlice:
    """`rows` and `other_rows` index the survey, the most typical image first. `harm` counts the excess errors."""

    record: ErrorSlice
    class_index: int | None
    rows: np.ndarray
    other_rows: np.ndarray
    harm: float


def list_feature_sets(survey: Survey) -> list[FeatureSet]:
    """Return the attributes and the concept scores of `survey`."""

    def describe_attribute(column: int, is_above: bool, threshold: float) -> str:
        return f"whose {ATTRIBUTE_NAMES[column]} is {'above' if is_above else 'below'} {threshold:.3g}"

    return [
        FeatureSet("attribute", survey.attributes, describe_attribute, is_from_pixels=True),
        FeatureSet("concept", survey.concept_scores, lambda *_: "that look like the examples", is_from_pixels=True),
    ]


def find_slices(
    context: RunContext,
    survey: Survey,
    feature_sets: Sequence[FeatureSet],
    names: Mapping[int, str],
    class_indices: Collection[int],
    error_kinds: np.ndarray | None = None,
) -> list[ConfirmedSlice]:
    """Return the confirmed slices of `class_indices`, and across them, the most harmful first.

    Rows with different `error_kinds`, such as objects and detections, are searched apart.
    """
    is_error, kinds = survey.is_error, np.full(len(survey.records), "errors") if error_kinds is None else error_kinds
    subsets: dict[int | None, np.ndarray] = {index: survey.class_indices == index for index in class_indices}
    if len(subsets) > 1:
        subsets[None] = np.isin(survey.class_indices, list(class_indices))
    kind_masks = {kind: kinds == kind for kind in np.unique(kinds).tolist()}
    populations = [
        (kind, index, np.flatnonzero(has_kind & mask))
        for kind, has_kind in kind_masks.items()
        for index, mask in subsets.items()
    ]
    # Across classes, a concept would only rediscover which class is weak.
    searches = [
        (kind, class_index, rows, features)
        for kind, class_index, rows in populations
        for features in feature_sets
        if is_error[rows].sum() >= MIN_SLICE_ERRORS
        and (class_index is not None or features.source != "concept")
        and not np.isnan(features.values[rows]).all()
    ]
    # The few searches across classes have most of the data, so among many they get half of the significance level.
    search_counts = Counter(class_index is None for _, class_index, _, _ in searches)
    slices = []
    for kind, class_index, rows, features in context.track_items("finding slices", searches):
        source, values, describe_rule, is_from_pixels = features
        values, rng = values[rows], context.create_rng("slices", class_index, source)
        rule = search_slice(values, is_error[rows], -survey.scores[rows], survey.group_ids[rows], rng)
        correction = len(searches) if len(searches) <= _MAX_EQUAL_SEARCHES else 2 * search_counts[class_index is None]
        if rule is None or rule.p_value * correction > ALPHA:
            continue
        margins = rule.compute_margins(values)
        inside, outside = np.split(rows[np.lexsort([survey.scores[rows], -margins])], [np.count_nonzero(margins >= 0)])
        predictions = {survey.records[row].name: names[int(survey.predictions[row])] for row in inside}
        record = ErrorSlice(
            name="",
            source=source,
            label=None if class_index is None else names[class_index],
            description=describe_rule(rule.column, rule.sign > 0, rule.sign * rule.threshold),
            error_kind=kind,
            image_count=len(predictions),
            unit_count=len(inside),
            error_rate=float(is_error[inside].mean()),
            error_interval=compute_grouped_interval(is_error[inside], survey.group_ids[inside]),
            other_error_rate=float(is_error[outside].mean()),
            p=rule.p_value * correction,
            paths=list(predictions),
            predictions=list(predictions.values()),
        )
        if is_from_pixels:
            record.rule = ThresholdRule(column=rule.column, sign=rule.sign, threshold=rule.threshold)
        harm = len(inside) * (record.error_rate - record.other_error_rate)
        slices.append(ConfirmedSlice(record, class_index, inside, outside[::-1], harm))
    return rank_slices(slices, is_error)


def rank_slices(slices: Sequence[ConfirmedSlice], is_error: np.ndarray) -> list[ConfirmedSlice]:
    """Return the distinct `slices`, the most harmful first, and name them by that rank."""
    distinct = sorted(_drop_repeats(slices, is_error), key=lambda item: -item.harm)
    for number, item in enumerate(distinct, start=1):
        item.record.name = f"slice-{number}"
    return distinct


def _drop_repeats(slices: Sequence[ConfirmedSlice], is_error: np.ndarray) -> list[ConfirmedSlice]:
    """Keep one slice for each set of errors: the one that holds most of them with the fewest correct images."""

    def compute_merit(item: ConfirmedSlice) -> float:
        handicap = _CONCEPT_HANDICAP if item.record.source == "concept" else 1
        return handicap * item.harm * np.sqrt(item.record.error_rate)

    distinct: list[ConfirmedSlice] = []
    for item in sorted(slices, key=compute_merit, reverse=True):
        errors = item.rows[is_error[item.rows]]
        covering = [
            other.rows for other in distinct if other.record.error_rate * _MIN_RATE_RATIO > item.record.error_rate
        ]
        if not covering or np.isin(errors, np.concatenate(covering)).mean() <= _MAX_SHARED_ERRORS:
            distinct.append(item)
    return distinct
