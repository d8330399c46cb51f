"""The ground-truth annotation of one image, and geometry helpers common to all annotation formats."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from math import isfinite
from pathlib import Path, PurePosixPath
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from ...export.errors import InputError

Size = tuple[int, int]
"""Height and width in pixels."""
Box = tuple[float, float, float, float]
Boxes = NDArray[np.float64]
"""Shape (box_count, 4): x0, y0, x1, y1, half-open."""
Mask = NDArray[np.bool_]
LabelFilter = Callable[[str], bool]
Rasterizer = Callable[[Size], Mask]
"""Draws one object's mask for an image of the given size."""

MAX_MASK_PIXELS = 80_000_000


@dataclass(frozen=True, eq=False)
class Annotation:
    """The boxes of selected objects and the union of their masks, in the image's pixel coordinates."""

    boxes: Boxes
    labels: tuple[str, ...] = ()
    """One label per box; the empty string if the format has no labels."""
    mask: Mask | None = None
    void: Mask | None = None
    """Pixels that count neither as object nor as background."""


@dataclass(frozen=True, eq=False, slots=True)
class SourceObject:
    """One object as its file describes it. `label` is the empty string if the format has no labels."""

    label: str
    box: Box
    rasterize: Rasterizer | None = None
    is_crowd: bool = False
    is_difficult: bool = False


@dataclass(frozen=True, eq=False)
class LabelMap:
    """A mask file's pixel `values`, with the label of each value that is neither background nor void."""

    values: NDArray[np.integer]
    labels: Mapping[int, str]
    void_value: int | None = None


@dataclass(frozen=True, eq=False)
class SourceAnnotation:
    """One image's ground truth in its file's coordinates, which every format's reader returns."""

    objects: list[SourceObject]
    size: tuple[float, float] | None = None
    """The (height, width) of the annotated image, if known."""
    is_normalized: bool = False
    """Whether the boxes are fractions of the image's sides."""
    label_map: LabelMap | None = None

    def scale_boxes(self, size: Size) -> Boxes:
        """Return the objects' boxes, scaled and clipped to an image of `size`."""
        boxes = source_boxes = np.array([item.box for item in self.objects], np.float64).reshape(-1, 4)
        if self.is_normalized:
            boxes = source_boxes * (size[::-1] * 2)
        elif self.size and min(self.size) > 0:
            boxes = source_boxes * np.tile(compute_scale_factors(self.size, size), 2)
        boxes = boxes.clip(0, size[::-1] * 2)
        is_valid = np.isfinite(source_boxes).all(axis=1) & (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
        if not is_valid.all():
            box = source_boxes[~is_valid][0].tolist()
            raise InputError(f"the box with corners {box} is empty or outside the {size[1]} x {size[0]} image.")
        return boxes

    def select_objects(self, size: Size, label_filter: LabelFilter) -> Annotation:
        """Return the objects whose labels pass `label_filter`, in an image of `size`."""
        indices = [index for index, item in enumerate(self.objects) if label_filter(item.label)]
        boxes, labels = self.scale_boxes(size)[indices], tuple(self.objects[index].label for index in indices)
        if label_map := self.label_map:
            selected_values = [value for value, label in label_map.labels.items() if label_filter(label)]
            # A data set in VOC's layout may have other classes, whose names then select nothing in the mask.
            if selected_values:
                values = resize_mask(label_map.values, size)
                void = None if label_map.void_value is None else values == label_map.void_value
                return Annotation(boxes, labels, np.isin(values, selected_values), void)
        mask = np.zeros(size, bool)
        for index in indices:
            if (rasterize := self.objects[index].rasterize) is None:
                return Annotation(boxes, labels)
            mask |= rasterize(size)
        return Annotation(boxes, labels, mask)


AnnotationReader = Callable[[], SourceAnnotation]
ReaderMap = dict[PurePosixPath, AnnotationReader]
"""Readers keyed by the image's name in the ground truth."""


@dataclass(frozen=True)
class AnnotationIndex:
    """The images and classes of a ground-truth source."""

    readers: ReaderMap
    class_ids: Mapping[str, int] = field(default_factory=dict)
    """The classes that the source declares: each label's ID."""
    has_assumed_names: bool = False
    """Whether `class_ids` holds VOC's classes only because the source has VOC's layout."""
    has_index_labels: bool = False
    """Whether a label that is a number is certainly a class index, as in masks and YOLO's text files."""
    omits_empty_images: bool = False
    """Whether an image without objects may have no entry, as in YOLO's format."""


def find_files(directory: Path, suffixes: Collection[str]) -> dict[PurePosixPath, Path]:
    """Return the non-hidden files below `directory` with one of the lowercase `suffixes`, by relative path."""
    files = {}
    for parent, subdirectories, names in os.walk(directory):
        subdirectories[:] = [name for name in subdirectories if not name.startswith(".")]
        for path in (Path(parent, name) for name in names if not name.startswith(".")):
            if path.suffix.lower() in suffixes:
                files[PurePosixPath(path.relative_to(directory).as_posix())] = path
    return files


def parse_image_path(text: str) -> PurePosixPath:
    """Parse an image path from an annotation file, which may use Windows separators."""
    return PurePosixPath(text.strip().replace("\\", "/"))


def parse_label(text: str) -> str:
    """Parse a class name from an annotation file: any run of whitespace, such as a no-break space, is one space."""
    return " ".join(text.split())


def parse_number(text: str, description: str) -> float:
    """Parse a finite number with a decimal point or comma. `description` locates it in the error message."""
    if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):
        raise InputError(
            f"{description} is {text!r}, where the comma could be a decimal or a thousands separator. "
            "Write it without one."
        )
    with suppress(ValueError):
        if isfinite(value := float(text.replace(",", "."))):
            return value
    raise InputError(f"{description} is {text!r}, which is not a number.")


def parse_flag(text: str, description: str) -> bool:
    """Parse a yes-or-no field, which is false if empty. `description` locates it in the error message."""
    if (word := text.strip().casefold()) in ("", "false", "no", "unspecified", "true", "yes"):
        return word in ("true", "yes")
    return parse_number(word, description) > 0


def find_component_boxes(mask: Mask) -> Boxes:
    """Return the bounding boxes of the 8-connected components of `mask`, by descending pixel count."""
    return find_components(mask)[2]


def find_components(mask: Mask) -> tuple[NDArray[np.integer], NDArray[np.intp], Boxes]:
    """Return the map of component IDs of `mask`, and the IDs and boxes of its components by descending pixel count."""
    _, component_map, stats, _ = cv2.connectedComponentsWithStats(np.ascontiguousarray(mask, bool).view(np.uint8))
    component_ids = np.argsort(-stats[1:, cv2.CC_STAT_AREA], kind="stable") + 1
    boxes = stats[component_ids, :4].astype(np.float64)
    boxes[:, 2:] += boxes[:, :2]
    return np.asarray(component_map, np.int32), component_ids, boxes


def resize_nearest(array: NDArray[Any], size: Size) -> NDArray[Any]:
    """Resize the 2-D `array` to `size` by nearest-neighbor sampling at pixel centers, adding no new values."""
    if array.shape == size:
        return array
    rows, columns = ((2 * np.arange(n) + 1) * old // (2 * n) for n, old in zip(size, array.shape, strict=True))
    return array.take(rows, axis=0).take(columns, axis=1)


def compute_scale_factors(source_size: tuple[float, float], size: Size) -> NDArray[np.float64]:
    """Return the (x, y) scale factors from the annotated `source_size` to the `size` of a resized copy.

    Both are (height, width). Raise `InputError` if their aspect ratios differ.
    """
    y_scale, x_scale = size[0] / source_size[0], size[1] / source_size[1]
    rounding_error = 1 / min(size) + 1 / min(source_size)
    if abs(y_scale / x_scale - 1) > 0.02 + rounding_error:
        raise InputError(
            f"it was made for a {source_size[1]:g} x {source_size[0]:g} image, and this one is "
            f"{size[1]} x {size[0]} when upright. Use the image as it was annotated: not cropped, stretched "
            "or rotated."
        )
    return np.array([x_scale, y_scale])


def resize_mask(values: np.ndarray, size: Size) -> np.ndarray:
    """Resize the 2-D mask `values` to `size`. Raise `InputError` if their aspect ratios differ."""
    compute_scale_factors((values.shape[0], values.shape[1]), size)
    return resize_nearest(values, size)
