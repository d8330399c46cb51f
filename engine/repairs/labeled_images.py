"""The labeled images of a repair or of its test, with one record and one class for each image."""

import itertools
import os
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ...export.errors import InputError
from ..context.pipeline_context import PipelineContext
from ..context.run_context import RunContext
from ..data.decoding import DecodedImage
from ..data.image_record import ImageRecord, select_one_per_image
from ..data.image_sources import ImageSource
from ..pipeline.dataset import Dataset, load_dataset
from ..pipeline.labeling import list_and_record_images

NO_CLASS = -1  # the class of an image without any label


@dataclass(frozen=True)
class LabeledImages:
    """`dataset` holds the ground truth of any model but a classifier."""

    records: list[ImageRecord]
    dataset: Dataset

    @classmethod
    def from_source(
        cls, context: PipelineContext, source: ImageSource, truth: str | os.PathLike[str] | None, option: str
    ) -> Self:
        """List `source`, or raise `InputError` if it lacks labels. `option` is the parameter that gives `truth`."""
        model, noun = context.model, "images" if option == "truth" else "test images"
        if model.network.dense_outputs and truth is None:
            raise InputError(
                f"A model for {model.task} is repaired with the ground truth of the {noun}. Give `{option}`."
            )
        if model.task == "classification":
            records, dataset = list_and_record_images(context, source), Dataset({}, [])
            if records[0].class_index is None:
                raise InputError(f"The {noun} have no labels, and the model's predictions would keep its shortcut.")
        else:
            dataset = load_dataset(context, source, None, truth, requires_labels=True)
            records = list(itertools.chain(*dataset.by_class.values()))
        if records[0].label_set is not None:
            records = select_one_per_image([*context.images.negative_images, *records])
        return cls(records, dataset)

    def count_by_class(self) -> Counter[int]:
        return Counter(index for record in self.records for index in record.class_indices)

    def assign_classes(self, repaired_classes: Collection[int], training: LabeledImages) -> list[ImageRecord]:
        """Return the records, each under its rarest repaired class in `training`, or else its rarest class.

        A regressor's image has the repaired outputs that are above their medians in `training`. It is left out if
        any of their values is unknown.
        """
        records, counts = self.records, training.count_by_class()
        if records[0].target_values is not None:
            indices = np.array(sorted(repaired_classes))
            values, known = (
                np.array([x.target_values for x in y.records], float)[:, indices] for y in (self, training)
            )
            is_high = values > np.nanmedian(known, axis=0)
            records = [
                replace(record, label_set=frozenset(indices[is_high[row]].tolist()))
                for row, record in enumerate(records)
                if not np.isnan(values[row]).any()
            ]

        def select_class(record: ImageRecord) -> int:
            return min(record.class_indices, key=lambda i: (i not in repaired_classes, counts[i], i), default=NO_CLASS)

        return [x if x.label_set is None else replace(x, class_index=select_class(x)) for x in records]

    def compute_object_masks(
        self, context: RunContext, images: Sequence[DecodedImage]
    ) -> dict[DecodedImage, np.ndarray]:
        """Return the union of the annotated objects of all classes, for those of `images` that have a ground truth."""
        if (truth := self.dataset.ground_truth) is None:
            return self.dataset.compute_object_masks(context.model, 0, images)
        masks = {image: np.zeros(image.pixels.shape[:2], bool) for image in images}
        for image, union in masks.items():
            for class_index in truth.get_classes(image.record):
                union |= self.dataset.compute_object_masks(context.model, class_index, [image]).get(image, False)
        return masks


def get_class_name(context: RunContext, class_index: int) -> str:
    """Return the name of `class_index`, which may be `NO_CLASS`."""
    if class_index != NO_CLASS:
        return context.model.classes.get_name(class_index)
    return "low values" if context.model.task == "regression" else "no class"
