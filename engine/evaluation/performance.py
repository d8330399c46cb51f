"""Accuracy, recall, precision and confusions."""

from collections import Counter
from collections.abc import Collection, Mapping

import numpy as np

from ..metrics.intervals import compute_grouped_interval
from ..results.evaluation import ClassPerformance, ErrorCount, NormalClassErrors, Performance
from .survey import Survey


def compute_performance(
    survey: Survey, names: Mapping[int, str], sampled: Collection[int], normal_index: int | None = None
) -> Performance:
    """Return the performance on `survey`. `names` must be distinct, and the `sampled` classes were read in part."""
    is_correct, predicted_counts = ~survey.is_error, Counter(survey.predictions.tolist())
    classes, confusion = [], {}
    for index in np.unique(survey.class_indices).tolist():
        rows = np.flatnonzero(survey.class_indices == index)
        counts = Counter(survey.predictions[rows].tolist())
        confusion[names[index]] = {names[predicted]: count for predicted, count in counts.most_common()}
        classes.append(
            ClassPerformance(
                label=names[index],
                index=index,
                image_count=len(rows),
                recall=counts[index] / len(rows),
                recall_interval=compute_grouped_interval(is_correct[rows], survey.group_ids[rows]),
                precision=counts[index] / predicted_counts[index] if predicted_counts[index] else None,
            )
        )
    return Performance(
        image_count=len(is_correct),
        accuracy=float(is_correct.mean()),
        accuracy_interval=compute_grouped_interval(is_correct, survey.group_ids),
        confusion=confusion,
        classes=classes,
        sampled_classes=[record.label for record in classes if record.index in sampled],
        normal_class=None if normal_index is None else _count_normal_class_errors(survey, names, sampled, normal_index),
    )


def _count_normal_class_errors(
    survey: Survey, names: Mapping[int, str], sampled: Collection[int], normal_index: int
) -> NormalClassErrors | None:
    def count_errors(is_error: np.ndarray, is_counted: np.ndarray) -> ErrorCount:
        errors = is_error[is_counted]
        interval = compute_grouped_interval(errors, survey.group_ids[is_counted])
        return ErrorCount(error_count=int(errors.sum()), image_count=len(errors), rate=errors.mean(), interval=interval)

    is_normal = survey.class_indices == normal_index
    is_abnormal = ~is_normal & ~np.isin(survey.class_indices, list(sampled))
    if not is_normal.any():
        return None
    misses = count_errors(survey.predictions == normal_index, is_abnormal) if is_abnormal.any() else None
    false_rejects = count_errors(survey.is_error, is_normal)
    return NormalClassErrors(label=names[normal_index], misses=misses, false_rejects=false_rejects)
