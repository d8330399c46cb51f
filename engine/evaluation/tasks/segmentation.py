"""Intersection over union, and the masks that miss their class."""

from collections.abc import Mapping

import numpy as np

from ....export.errors import InputError
from ...context.run_context import RunContext
from ...data.annotation_objects import GroundTruth
from ...data.decoding import DecodedImage
from ...metrics.bootstrap import ScoreFunction
from ...metrics.intervals import compute_ratio_interval
from ...metrics.segmentation import PixelCounts, SegmentationScorer, count_pixels
from ...results.evaluation import Performance
from ...runtime.batching import Outputs
from ...runtime.dense_outputs import decode_class_mask, decode_mask
from ...runtime.presence import MIN_MASK_AREA
from ...visualization.objects import draw_mask_outlines
from .base import TaskEvaluator, Units, summarize_classes

_MIN_GOOD_IOU = 0.5
_NUMBERING_IMAGE_COUNT = 8


class SegmentationEvaluator(TaskEvaluator):
    """The unit is one class's mask in one image. Recall, precision and accuracy count pixels."""

    error_kind = "poor_masks"

    def __init__(self, context: RunContext, truth: GroundTruth) -> None:
        super().__init__(context, truth.mapping.annotated_classes)
        self._truth, self._class_count = truth, len(context.model.classes)
        self._scorer, self._counts = SegmentationScorer(self._class_count), list[PixelCounts]()
        self._match_rates = np.zeros(2)

    @property
    def output_names(self) -> tuple[str, ...]:
        return ("dense_logits",)

    def evaluate_image(self, image: DecodedImage, outputs: Outputs) -> Units:
        counts = self._count_pixels(image, outputs)
        self._scorer.add_image(counts, image.record.group_id)
        self._counts.append(counts)
        true_areas, predicted_areas = (
            counts.true_positives + x for x in (counts.false_negatives, counts.false_positives)
        )
        classes = self.class_indices[self.class_indices != self._truth.mapping.background_index]
        true_classes = classes[true_areas[classes] > 0]
        predicted = classes[predicted_areas[classes] >= MIN_MASK_AREA * np.prod(image.size)]
        iou, precision = counts.iou[true_classes], counts.true_positives[predicted] / predicted_areas[predicted]
        predicted_sizes = np.sqrt(predicted_areas[predicted])
        return Units.concatenate(
            [
                Units.from_columns(true_classes, iou < _MIN_GOOD_IOU, iou, sizes=np.sqrt(true_areas[true_classes])),
                Units.from_columns(
                    predicted, true_areas[predicted] == 0, precision, is_prediction=True, sizes=predicted_sizes
                ),
            ]
        )

    def compute_performance(
        self, units: Units, image_rows: np.ndarray, group_ids: np.ndarray, names: Mapping[int, str]
    ) -> Performance:
        scores = self._scorer.compute_iou(self.context.create_rng("intersection over union"))
        correct = np.array([counts.true_positives for counts in self._counts])
        true = correct + [counts.false_negatives for counts in self._counts]
        predicted_totals = correct.sum(axis=0) + np.sum([counts.false_positives for counts in self._counts], axis=0)
        columns = {
            "iou": scores.values,
            "score_interval": scores.intervals.tolist(),
            "recall": correct.sum(axis=0) / np.maximum(true.sum(axis=0), 1),
            "recall_interval": [
                compute_ratio_interval(*pair, group_ids) for pair in zip(correct.T, true.T, strict=True)
            ],
            "precision": [
                count / total if total else None
                for count, total in zip(correct.sum(axis=0), predicted_totals, strict=True)
            ],
        }
        return Performance(
            task="segmentation",
            image_count=len(group_ids),
            accuracy=correct.sum() / max(true.sum(), 1),
            accuracy_interval=compute_ratio_interval(correct.sum(axis=1), true.sum(axis=1), group_ids),
            mean_iou=scores.mean,
            score_interval=scores.mean_interval,
            classes=summarize_classes(units, image_rows, group_ids, names, columns),
        )

    def build_score_function(self, units: Units, unit_groups: np.ndarray) -> ScoreFunction:
        return self._scorer.build_score_function()

    def draw_unit(self, image: DecodedImage, class_index: int, box: np.ndarray) -> np.ndarray:
        model = self.context.model
        ((_, outputs),) = model.stream_outputs([image.pixels], self.output_names, quick_start=True)
        postprocessing, size = model.network.postprocessing, model.preprocessing.size
        predicted = decode_class_mask(outputs["dense_logits"], postprocessing, size, class_index)
        return draw_mask_outlines(image.pixels, self._truth.read_input_class_map(image) == class_index, predicted)

    def _count_pixels(self, image: DecodedImage, outputs: Outputs) -> PixelCounts:
        """Return the counts of the model's classes, which are 0 for a class that the ground truth doesn't cover."""
        model, true_map = self.context.model, self._truth.read_class_map(image)
        mask = decode_mask(
            outputs["dense_logits"], model.network.postprocessing, model.preprocessing.size, image.placement, image.size
        )
        table = np.zeros((3, self._class_count), np.int64)
        if mask.ndim == 3:
            for index in self.class_indices:
                is_true, is_predicted = true_map == index, mask[index] & (true_map >= 0)
                table[:, index] = [
                    np.count_nonzero(x)
                    for x in (is_true & is_predicted, is_predicted > is_true, is_true > is_predicted)
                ]
        else:
            self._check_numbering(true_map, mask)
            # A class that the ground truth doesn't cover is background there.
            mask[~np.isin(mask, self.class_indices)] = self._truth.mapping.background_index
            counts = count_pixels(true_map, mask, self._class_count + 1)
            rows = np.array([counts.true_positives, counts.false_positives, counts.false_negatives])
            table[:, self.class_indices] = rows[:, self.class_indices]
        return PixelCounts(*table)

    def _check_numbering(self, true_map: np.ndarray, mask: np.ndarray) -> None:
        """Raise `InputError` if the first masks have unnamed values that are one above the predicted classes."""
        if len(self._counts) >= _NUMBERING_IMAGE_COUNT or not all(
            map(str.isdecimal, self._truth.mapping.class_indices)
        ):
            return
        self._match_rates += [np.mean(true_map == mask + shift) / _NUMBERING_IMAGE_COUNT for shift in (0, 1)]
        if len(self._counts) + 1 == _NUMBERING_IMAGE_COUNT and self._match_rates[1] > max(
            4 * self._match_rates[0], 0.5
        ):
            raise InputError(
                f"The values in {self._truth.annotations.source} are mostly one above the model's class, as when 0 "
                "marks unlabeled pixels. Name the values in a classes.txt beside the masks, one line each from 0 on."
            )
