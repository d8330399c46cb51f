"""Sets of labels: those of a multi-label classifier, or of a dense model whose images have only labels."""

from collections.abc import Mapping

import numpy as np

from ...data.decoding import DecodedImage
from ...metrics.intervals import compute_grouped_interval
from ...results.evaluation import Performance
from ...runtime.batching import Outputs
from ...runtime.presence import find_present_classes
from .base import TaskEvaluator, Units, summarize_classes


class LabelSetEvaluator(TaskEvaluator):
    """The unit is one label of one image. An image is right if all its labels, and no others, are predicted."""

    @property
    def output_names(self) -> tuple[str, ...]:
        return ("dense_logits",) if self.context.model.task == "segmentation" else ()

    def evaluate_image(self, image: DecodedImage, outputs: Outputs) -> Units:
        logits, is_predicted = outputs["logits"], find_present_classes(self.context.model, outputs)
        true_classes = np.array(sorted(image.record.class_indices), int)
        predicted = self.class_indices[is_predicted[self.class_indices]]
        is_false = ~np.isin(predicted, true_classes)
        scores = np.where(is_false, -1, 1) * logits[predicted]
        return Units.concatenate(
            [
                Units.from_columns(true_classes, ~is_predicted[true_classes], logits[true_classes]),
                Units.from_columns(predicted, is_false, scores, is_prediction=True),
            ]
        )

    def compute_performance(
        self, units: Units, image_rows: np.ndarray, group_ids: np.ndarray, names: Mapping[int, str]
    ) -> Performance:
        is_correct = np.bincount(image_rows[units.is_error], minlength=len(group_ids)) == 0
        return Performance(
            task="multilabel",
            image_count=len(group_ids),
            accuracy=is_correct.mean(),
            accuracy_interval=compute_grouped_interval(is_correct, group_ids),
            classes=summarize_classes(units, image_rows, group_ids, names),
        )
