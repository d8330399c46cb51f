"""The interface of a task's evaluator, and the table of outcomes that it fills."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

import numpy as np

from ...context.run_context import RunContext
from ...data.decoding import DecodedImage
from ...data.image_record import ImageRecord
from ...metrics.bootstrap import ScoreFunction
from ...metrics.intervals import compute_grouped_interval
from ...results.evaluation import MIN_SLICE_ERRORS, ClassPerformance, ErrorKind, Performance
from ...runtime.batching import Outputs


@dataclass(frozen=True)
class Units:
    """What a task counts, such as objects or labels. Each array has a row for each unit.

    A unit is either true, and an error if it is missed, or predicted, and an error if it is false. A lower score is
    nearer to an error. `boxes` are in input pixels, and `sizes` in the original's. Both are NaN for a whole image.
    """

    class_indices: np.ndarray
    is_prediction: np.ndarray
    is_error: np.ndarray
    scores: np.ndarray
    boxes: np.ndarray
    sizes: np.ndarray

    @classmethod
    def from_columns(
        cls,
        class_indices: np.ndarray,
        is_error: np.ndarray,
        scores: np.ndarray,
        *,
        is_prediction: bool = False,
        boxes: np.ndarray | None = None,
        sizes: np.ndarray | None = None,
    ) -> Self:
        count = len(class_indices)
        boxes = np.full((count, 4), np.nan) if boxes is None else boxes
        sizes = np.full(count, np.nan) if sizes is None else sizes
        return cls(class_indices, np.full(count, is_prediction), is_error, scores, boxes, sizes)

    @classmethod
    def concatenate(cls, parts: Sequence[Units]) -> Self:
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def select_rows(self, rows: np.ndarray) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    def __len__(self) -> int:
        return len(self.class_indices)


class TaskEvaluator(ABC):
    """Judges one image's outputs at a time, and then sums up. Only `class_indices` have labels. Not thread-safe."""

    error_kind: ClassVar[ErrorKind] = "misses"
    """What an error of a true unit is."""

    def __init__(self, context: RunContext, class_indices: Collection[int]) -> None:
        self.context, self.class_indices = context, np.array(sorted(class_indices), int)

    @property
    def output_names(self) -> tuple[str, ...]:
        """The outputs that `evaluate_image` needs beside the logits."""
        return ()

    @abstractmethod
    def evaluate_image(self, image: DecodedImage, outputs: Outputs) -> Units:
        """Return the units of `image`."""

    @abstractmethod
    def compute_performance(
        self, units: Units, image_rows: np.ndarray, group_ids: np.ndarray, names: Mapping[int, str]
    ) -> Performance:
        """Sum up. `image_rows` gives each unit's image, as an index into the `group_ids` of all images."""

    def build_score_function(self, units: Units, unit_groups: np.ndarray) -> ScoreFunction:
        """Return each class's main metric under weights of the groups, numbered in the order of their first images."""
        raise NotImplementedError(f"{type(self).__name__} has no score of its own")

    def finish_units(self, units: Units) -> Units:
        """Return all images' `units` with their final errors."""
        return units

    def draw_unit(self, image: DecodedImage, class_index: int, box: np.ndarray) -> np.ndarray:
        """Return the pixels of `image` with the unit of `class_index` in `box` marked."""
        return image.pixels


def list_absent_classes(
    units: Units, image_rows: np.ndarray, images: Sequence[ImageRecord]
) -> tuple[Units, np.ndarray]:
    """Return a unit for each of `images` and each class that it lacks, and the index of its image.

    It is an error if `units` has a false prediction of that class in that image. Classes with too few are left out.
    """
    is_false = units.is_prediction & units.is_error & (image_rows < len(images))
    parts, part_rows = [units.select_rows(np.empty(0, int))], [np.empty(0, int)]
    for index in np.flatnonzero(np.bincount(units.class_indices[is_false]) >= MIN_SLICE_ERRORS).tolist():
        false_rows = np.flatnonzero(is_false & (units.class_indices == index))
        is_error, boxes = np.zeros(len(images), bool), np.full((len(images), 4), np.nan)
        is_error[image_rows[false_rows]], boxes[image_rows[false_rows]] = True, units.boxes[false_rows]
        part_rows.append(rows := np.flatnonzero([index not in image.class_indices for image in images]))
        columns = np.full(len(rows), index), is_error[rows], 1.0 - is_error[rows]
        parts.append(Units.from_columns(*columns, is_prediction=True, boxes=boxes[rows]))
    return Units.concatenate(parts), np.concatenate(part_rows)


def summarize_classes(
    units: Units,
    image_rows: np.ndarray,
    group_ids: np.ndarray,
    names: Mapping[int, str],
    columns: Mapping[str, Sequence[Any] | np.ndarray] | None = None,
) -> list[ClassPerformance]:
    """Return the recall and precision of each class with a true unit. `columns` add or replace fields by class."""
    classes = []
    for index in np.unique(units.class_indices[~units.is_prediction]).tolist():
        in_class = units.class_indices == index
        rows = image_rows[in_class & ~units.is_prediction]
        is_found, is_true = (~units.is_error[in_class & (units.is_prediction == flag)] for flag in (False, True))
        values = {
            "recall": is_found.mean(),
            "recall_interval": compute_grouped_interval(is_found, group_ids[rows]),
            "precision": is_true.mean() if len(is_true) else None,
        }
        values |= {name: column[index] for name, column in (columns or {}).items()}
        classes.append(ClassPerformance(label=names[index], index=index, image_count=len(set(rows)), **values))
    return classes
