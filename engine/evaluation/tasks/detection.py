"""Misses, false detections and average precision."""

from collections.abc import Mapping

import numpy as np

from ...context.run_context import RunContext
from ...data.annotation_objects import GroundTruth
from ...data.decoding import DecodedImage
from ...metrics.bootstrap import ScoreFunction
from ...metrics.detection import DetectionScorer, match_detections
from ...results.evaluation import Performance
from ...runtime.batching import Outputs
from ...runtime.dense_outputs import DEFAULT_MIN_SCORE, decode_detections
from ...visualization.objects import draw_box
from .base import TaskEvaluator, Units, summarize_classes

_MIN_RANKED_SCORE = 0.001  # of the detections that enter the average precision


class DetectionEvaluator(TaskEvaluator):
    """The units are the objects of `truth`, and the detections with at least `DEFAULT_MIN_SCORE`."""

    def __init__(self, context: RunContext, truth: GroundTruth) -> None:
        super().__init__(context, truth.mapping.annotated_classes)
        self._truth, self._scorer = truth, DetectionScorer(len(context.model.classes))

    @property
    def output_names(self) -> tuple[str, ...]:
        return "dense_logits", "boxes"

    def evaluate_image(self, image: DecodedImage, outputs: Outputs) -> Units:
        postprocessing, objects = self.context.model.network.postprocessing, self._truth.read_objects(image)
        detections = decode_detections(outputs["dense_logits"], outputs["boxes"], postprocessing, _MIN_RANKED_SCORE)
        is_judged = np.isin(detections.class_indices, self.class_indices)
        boxes = detections.to_original(image.placement, image.size).boxes[is_judged]
        scores, classes = detections.scores[is_judged], detections.class_indices[is_judged]
        matches = match_detections(
            boxes, scores, classes, objects.boxes, objects.classes, objects.is_crowd, objects.is_difficult
        )
        self._scorer.add_image(matches, image.record.group_id)
        true_units = Units.from_columns(
            objects.classes,
            matches.find_misses(DEFAULT_MIN_SCORE),
            np.append(scores, 0)[matches.matched_detections],
            boxes=objects.input_boxes,
            sizes=_compute_sizes(objects.boxes),
        )
        predicted_units = Units.from_columns(
            classes,
            matches.is_false,
            np.where(matches.is_false, -scores, scores),
            is_prediction=True,
            boxes=detections.boxes[is_judged],
            sizes=_compute_sizes(boxes),
        )
        is_reported = (scores >= DEFAULT_MIN_SCORE) & (matches.is_true | matches.is_false)
        return Units.concatenate([true_units.select_rows(matches.is_counted), predicted_units.select_rows(is_reported)])

    def compute_performance(
        self, units: Units, image_rows: np.ndarray, group_ids: np.ndarray, names: Mapping[int, str]
    ) -> Performance:
        scores = self._scorer.compute_average_precision(self.context.create_rng("average precision"))
        columns = {
            "average_precision": scores.values,
            "score_interval": scores.intervals.tolist(),
            "object_count": np.bincount(units.class_indices[~units.is_prediction]).tolist(),
        }
        return Performance(
            task="detection",
            image_count=len(group_ids),
            mean_average_precision=scores.mean,
            score_interval=scores.mean_interval,
            classes=summarize_classes(units, image_rows, group_ids, names, columns),
        )

    def build_score_function(self, units: Units, unit_groups: np.ndarray) -> ScoreFunction:
        return self._scorer.build_score_function()

    def draw_unit(self, image: DecodedImage, class_index: int, box: np.ndarray) -> np.ndarray:
        return image.pixels if np.isnan(box).any() else draw_box(image.pixels, box)


def _compute_sizes(boxes: np.ndarray) -> np.ndarray:
    """Return the square root of each box's area."""
    return np.sqrt(np.prod(boxes[:, 2:] - boxes[:, :2], axis=1).clip(0))
