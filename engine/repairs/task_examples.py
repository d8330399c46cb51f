"""The examples of a detector, a segmenter or a regressor, which are scored by running the model."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ...export.class_rows import RowBlock
from ...export.errors import ModelError
from ...export.last_layer import LayerParameters
from ..context.run_context import RunContext
from ..data.annotation_objects import GroundTruth
from ..data.decoding import DecodedImage
from ..data.image_record import ImageRecord
from ..evaluation.tasks.base import Units
from ..pipeline.task_evaluation_job import create_task_evaluator
from ..results.repair import RepairMeasure
from ..runtime.batching import Outputs
from ..runtime.model import Model
from ..runtime.presence import MIN_MASK_AREA
from ..runtime.threads import map_parallel
from .examples import ExampleSet
from .position_refitting import Loss, Objective, PositionRefitter, PositionSample, compute_closeness
from .position_sampling import (
    gather_anchor_features,
    interpolate_features,
    label_anchors,
    label_pixels,
    sample_positions,
)
from .refitter import MAX_FULL_REFIT_CLASSES, Refitter
from .sampling import MIN_IMAGES
from .shortcuts import Counterfactual

type _Example = tuple[DecodedImage, Counterfactual | None]

_MEASURES: dict[str, RepairMeasure] = {"detection": "f1", "segmentation": "iou", "regression": "closeness"}
_RANGE_PERCENTILES = 1, 99


@dataclass(frozen=True)
class TaskExamples(ExampleSet):
    """`blocks` are the rows of the last layers that produce the classes of `objective`."""

    blocks: list[RowBlock]
    objective: Objective
    truth: GroundTruth | None = None
    examples: Sequence[_Example] = ()

    @classmethod
    def from_records(
        cls, context: RunContext, class_indices: list[int], records: Sequence[ImageRecord], truth: GroundTruth | None
    ) -> Self:
        """Return an empty set for repairing `class_indices` with `records`, or raise `ModelError` if that can't be.

        A shortcut for one class usually lowers the others. So a model with few classes refits all that have images.
        """
        network, class_count = context.model.network, len(context.model.classes)
        refitted, background_index = set(class_indices), truth.mapping.background_index if truth else class_count
        if truth and class_count <= MAX_FULL_REFIT_CLASSES:
            counts = Counter(index for record in records for index in record.class_indices)
            refitted |= {index for index, count in counts.items() if count >= MIN_IMAGES}
        loss: Loss = "squared" if network.task == "regression" else "sigmoid"
        if network.task == "segmentation" and network.head == "binary":
            refitted = {1}
        elif network.task == "segmentation" and not network.postprocessing.is_multilabel:
            loss = "softmax"
            if background_index < class_count <= MAX_FULL_REFIT_CLASSES:
                refitted.add(background_index)
        indices = np.array(sorted(refitted))
        scales = np.full(len(indices), MIN_MASK_AREA if network.task == "segmentation" else 1.0)
        blocks = network.trace_class_rows(indices.tolist())
        if network.task == "regression":
            values = np.array([record.target_values for record in records], float)[:, indices]
            scales = np.maximum(np.ptp(np.nanpercentile(values, _RANGE_PERCENTILES, axis=0), axis=0), 1e-12)
            blocks = [
                replace(item, gains=item.gains / scales[np.searchsorted(indices, item.class_indices)])
                for item in blocks
            ]
        is_scored = (indices != background_index) | (network.task != "segmentation")
        old_layers = tuple(layer.parameters for layer in network.find_last_layers())
        return cls(context, old_layers, class_indices, blocks, Objective(loss, indices, is_scored, scales))

    @property
    def measure(self) -> RepairMeasure:
        return _MEASURES[self.context.model.task]

    def read_images(self, images: Sequence[DecodedImage], has_shortcut: np.ndarray, truth: GroundTruth | None) -> Self:
        return replace(self, examples=[(image, None) for image in images], truth=truth)

    def select_rows(self, rows: np.ndarray) -> Self:
        return replace(self, examples=[self.examples[row] for row in rows.tolist()])

    def apply_edits(self, edits: Sequence[Counterfactual]) -> Self:
        return replace(self, examples=[(edit.image, edit) for edit in edits])

    def score_layers(self, layers: LayerParameters) -> np.ndarray:
        model, evaluator = self.context.model, create_task_evaluator(self.context, self.truth, ())
        if layers is not self.old_layers:
            model = model.with_network(model.network.copy_with_last_layers(layers))
        stream = self._stream_outputs(model, ["logits", *evaluator.output_names], "evaluating")
        return np.array([self._score_units(evaluator.evaluate_image(*item)) for item in stream])

    def create_refitter(self, edits: Sequence[Counterfactual], image_indices: np.ndarray) -> Refitter:
        model, both = self.context.model, replace(self, examples=[*self.examples, *self.apply_edits(edits).examples])
        names = {"logits", *model.network.dense_outputs, *(f"features:{item.layer_index}" for item in self.blocks)}
        grids = [layer.grid for layer in model.network.find_last_layers()]
        stream = enumerate(both._stream_outputs(model, sorted(names), "reading images"))
        samples = list(map_parallel(lambda item: self._sample_example(item[0], *item[1], grids), stream))
        class_indices = np.array([image.record.class_index for image, _ in self.examples])
        return PositionRefitter(self.old_layers, self.blocks, self.objective, samples, image_indices, class_indices)

    def _stream_outputs(self, model: Model, names: Sequence[str], stage: str) -> Iterator[tuple[DecodedImage, Outputs]]:
        stream = model.stream_outputs(self.examples, names, _render_example)
        for (image, _), outputs in self.context.track_items(stage, stream, total=len(self.examples)):
            if np.isnan(outputs["logits"]).any():
                raise ModelError("The model's logits are not numbers. Check its weights, `scale` and `std`.")
            yield image, outputs

    def _score_units(self, units: Units) -> float:
        """Return one image's `measure` over the refitted classes, or 1 if it neither has nor is given any."""
        objective = self.objective
        units = units.select_rows(np.isin(units.class_indices, objective.class_indices))
        if self.measure == "closeness":
            ranges = objective.scales[np.searchsorted(objective.class_indices, units.class_indices)]
            scores = compute_closeness(units.scores, ranges)
        elif self.measure == "iou":  # a mask of a class that the image lacks has an IoU of 0
            scores = units.scores[~units.is_prediction | units.is_error]
        else:
            scores = ~units.is_error
        return float(scores.mean()) if len(scores) else 1.0

    def _sample_example(
        self, index: int, image: DecodedImage, outputs: Outputs, grids: Sequence[tuple[int, ...]]
    ) -> PositionSample:
        """Sample the positions of example `index`, made from `image`. `grids` are those of the last layers."""
        network, class_indices = self.context.model.network, self.objective.class_indices
        features = [outputs[f"features:{block.layer_index}"] for block in self.blocks]
        if self.truth is None:
            values = np.array([outputs["logits"], image.record.target_values], np.float32)[:, None, class_indices]
            block_features = [(np.zeros(1, int), x.mean(axis=1)[None]) for x in features]
            return PositionSample(values[0], values[1], np.ones(1), block_features)
        logits, grid = outputs["dense_logits"], network.postprocessing.grid
        if grid is None:
            objects, has_nms = self.truth.read_objects(image), network.postprocessing.iou_threshold is not None
            targets, strata = label_anchors(logits, outputs["boxes"], objects, class_indices, has_nms)
        else:
            targets, strata = label_pixels(self.truth.read_input_class_map(image), grid, class_indices)
        logits = logits[class_indices].T
        positions, weights = sample_positions(logits, targets, strata, self.context.create_rng("positions", index))
        block_features = [
            gather_anchor_features(x, block, positions)
            if grid is None
            else (
                np.arange(len(positions)),
                interpolate_features(x.reshape(-1, *grids[block.layer_index]), grid, positions),
            )
            for block, x in zip(self.blocks, features, strict=True)
        ]
        weights = weights if grid is None else weights / len(strata)
        return PositionSample(logits[positions], targets[positions], weights, block_features)


def _render_example(example: _Example) -> np.ndarray:
    image, edit = example
    return image.pixels if edit is None else edit.render_pixels()
