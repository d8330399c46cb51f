"""The absolute errors of a regressor's outputs."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array

from ...data.decoding import DecodedImage
from ...metrics.bootstrap import ScoreFunction
from ...metrics.intervals import compute_ratio_interval
from ...results.evaluation import ClassPerformance, Performance
from ...runtime.batching import Outputs
from .base import TaskEvaluator, Units

_LARGE_ERROR_QUANTILE = 0.8


class RegressionEvaluator(TaskEvaluator):
    """The unit is one output of one image. It counts as an error if it is among that output's worst fifth."""

    error_kind = "large_errors"

    def evaluate_image(self, image: DecodedImage, outputs: Outputs) -> Units:
        errors = np.abs(outputs["logits"] - np.array(image.record.target_values, float))
        known = np.flatnonzero(~np.isnan(errors))
        return Units.from_columns(known, np.zeros(len(known), bool), -errors[known])

    def build_score_function(self, units: Units, unit_groups: np.ndarray) -> ScoreFunction:
        """The errors are continuous, so they need no pseudo-observation."""
        rows, shape = (units.class_indices, unit_groups), (len(self.context.model.classes), unit_groups.max() + 1)
        errors, counts = (csr_array((x, rows), shape) for x in (-units.scores, np.ones(len(units))))

        def compute_errors(weights: np.ndarray, success_weights: np.ndarray, _: np.ndarray) -> np.ndarray:
            totals = counts @ weights[: shape[1]]
            means = errors @ weights[: shape[1]] / np.where(totals > 0, totals, np.nan)
            return np.repeat(means[:, None], len(success_weights), axis=1)

        return compute_errors

    def finish_units(self, units: Units) -> Units:
        is_error = units.is_error.copy()
        for index in np.unique(units.class_indices):
            errors = -units.scores[in_class := units.class_indices == index]
            is_error[in_class] = errors > np.quantile(errors, _LARGE_ERROR_QUANTILE)
        return replace(units, is_error=is_error)

    def compute_performance(
        self, units: Units, image_rows: np.ndarray, group_ids: np.ndarray, names: Mapping[int, str]
    ) -> Performance:
        def summarize_errors(is_selected: np.ndarray) -> dict[str, object]:
            errors, groups = -units.scores[is_selected], group_ids[image_rows[is_selected]]
            interval = compute_ratio_interval(errors, np.ones(len(errors)), groups, max_ratio=np.inf)
            return {"mean_absolute_error": errors.mean(), "score_interval": interval}

        classes = [
            ClassPerformance.model_validate(
                {"label": names[index], "index": index, "image_count": count}
                | summarize_errors(units.class_indices == index)
            )
            for index, count in enumerate(np.bincount(units.class_indices).tolist())
            if count
        ]
        fields = {"task": "regression", "image_count": len(group_ids), "classes": classes}
        return Performance.model_validate(fields | summarize_errors(np.ones(len(units), bool)))
