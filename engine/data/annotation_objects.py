"""The ground truth of detectors and segmenters: each image's objects and class map, in a model's classes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...export.errors import InputError
from .annotation import Boxes, Mask, SourceAnnotation, SourceObject, resize_mask
from .annotation_classes import normalize_class_name
from .annotation_matching import ClassMapping, match_classes
from .classes import ClassNames
from .decoding import DecodedImage
from .directories import SkipCallback
from .ground_truth import AnnotationSet
from .image_record import ImageRecord

IGNORE_INDEX = -1
"""Marks the pixels of a class map that count for no class."""


def transform_boxes_to_input(boxes: Boxes, image: DecodedImage) -> Boxes:
    """Convert `boxes` from the original's coordinates to those of `image.pixels`, without clipping them."""
    left, top, right, bottom = image.placement
    return boxes * (((right - left) / image.size[1], (bottom - top) / image.size[0]) * 2) + (left, top) * 2


def transform_boxes_to_original(boxes: Boxes, image: DecodedImage) -> Boxes:
    """Convert `boxes` from the coordinates of `image.pixels` to the original's, clipped to its bounds."""
    left, top, right, bottom = image.placement
    scale = (image.size[1] / (right - left), image.size[0] / (bottom - top))
    return ((boxes - (left, top) * 2) * (scale * 2)).clip(0, image.size[::-1] * 2)


def rasterize_boxes(boxes: NDArray[Any], shape: Sequence[int]) -> Mask:
    """Return the union of the integer `boxes` as a mask of `shape` (height, width). They may reach beyond it."""
    mask = np.zeros(shape, bool)
    for left, top, right, bottom in boxes.clip(0).astype(int):
        mask[top:bottom, left:right] = True
    return mask


def warp_to_input(values: NDArray[Any], image: DecodedImage, fill_value: int = 0) -> NDArray[Any]:
    """Resample the 2-D `values`, which cover the original, at the centers of `image.pixels`. Pad with `fill_value`."""
    left, top, right, bottom = image.placement
    (height, width), warped = image.pixels.shape[:2], np.full(image.pixels.shape[:2], fill_value, values.dtype)
    ys, xs = np.arange(max(top, 0), min(bottom, height)), np.arange(max(left, 0), min(right, width))
    rows = (2 * (ys - top) + 1) * values.shape[0] // (2 * (bottom - top))
    columns = (2 * (xs - left) + 1) * values.shape[1] // (2 * (right - left))
    warped[np.ix_(ys, xs)] = values[np.ix_(rows, columns)]
    return warped


@dataclass(frozen=True, eq=False)
class ImageObjects:
    """One image's objects of the model's classes. Each array has a row for each object."""

    classes: NDArray[np.intp]
    boxes: Boxes
    """In the coordinates of the upright original."""
    input_boxes: Boxes
    """In the coordinates of the model's input, clipped to it."""
    visible_fractions: NDArray[np.float64]
    """The fraction of each box that the model's input contains; below 1 only if the image is cropped."""
    is_crowd: NDArray[np.bool_]
    is_difficult: NDArray[np.bool_]
    rasterize_mask: Callable[[int], Mask | None]
    """Draws the mask of the object with the given index at the original's size; None if it has only a box."""

    def __len__(self) -> int:
        return len(self.classes)


@dataclass(frozen=True, eq=False)
class GroundTruth:
    """Annotations matched to images and to a model's classes. Geometry is read on demand. Thread-safe."""

    annotations: AnnotationSet
    mapping: ClassMapping
    images: list[ImageRecord]
    """The images that the ground truth covers, including those with no object, in their given order."""
    _image_classes: Mapping[Path, frozenset[int]]

    def get_classes(self, image: ImageRecord) -> frozenset[int]:
        """Return the classes that occur in `image`, one of `images`, including as a crowd or a difficult object."""
        return self._image_classes[_get_path(image)]

    def read_objects(self, image: DecodedImage) -> ImageObjects:
        """Return the objects in `image`, which is decoded from one of `images`."""
        path, source = _get_path(image.record), self._read_source(image)
        with self.annotations.locate_errors(path):
            all_boxes = source.scale_boxes(image.size)
        classes = [_find_class(item.label, image.record, self.mapping) for item in source.objects]
        indices = [index for index, class_index in enumerate(classes) if class_index is not None]
        objects = [source.objects[index] for index in indices]
        unclipped_boxes = transform_boxes_to_input(all_boxes[indices], image)
        input_boxes = unclipped_boxes.clip(0, image.pixels.shape[1::-1] * 2)
        return ImageObjects(
            classes=np.array([classes[index] for index in indices], np.intp),
            boxes=all_boxes[indices],
            input_boxes=input_boxes,
            visible_fractions=_compute_areas(input_boxes) / _compute_areas(unclipped_boxes),
            is_crowd=np.array([item.is_crowd for item in objects], bool),
            is_difficult=np.array([item.is_difficult for item in objects], bool),
            rasterize_mask=lambda index: self._rasterize_object(objects[index], image),
        )

    def read_class_map(self, image: DecodedImage) -> NDArray[np.int16]:
        """Return the class of each pixel of the original of `image`, which is decoded from one of `images`.

        Void pixels, and the boxes of objects that have no mask, are `IGNORE_INDEX`. Where objects overlap, the one
        with the smaller box wins.
        """
        path, source = _get_path(image.record), self._read_source(image)
        class_map = np.full(image.size, self.mapping.background_index, np.int16)
        if label_map := source.label_map:
            with self.annotations.locate_errors(path):
                values = resize_mask(label_map.values, image.size)
            for value, label in label_map.labels.items():
                if (class_index := _find_class(label, image.record, self.mapping)) is not None:
                    class_map[values == value] = class_index
            if label_map.void_value is not None:
                class_map[values == label_map.void_value] = IGNORE_INDEX
            return class_map
        objects = self.read_objects(image)
        for index in np.argsort(-_compute_areas(objects.boxes), kind="stable").tolist():
            if (mask := objects.rasterize_mask(index)) is None:
                x0, y0, x1, y1 = objects.boxes[index].round().astype(int)
                class_map[y0:y1, x0:x1] = IGNORE_INDEX
            else:
                class_map[mask] = objects.classes[index]
        return class_map

    def read_input_class_map(self, image: DecodedImage) -> NDArray[np.int16]:
        """Return `read_class_map` in the coordinates of `image.pixels`, with `IGNORE_INDEX` in the padding."""
        return warp_to_input(self.read_class_map(image), image, IGNORE_INDEX)

    def _read_source(self, image: DecodedImage) -> SourceAnnotation:
        return self.annotations.read_source(_get_path(image.record)) or SourceAnnotation([])

    def _rasterize_object(self, item: SourceObject, image: DecodedImage) -> Mask | None:
        with self.annotations.locate_errors(_get_path(image.record)):
            return None if item.rasterize is None else item.rasterize(image.size)


@dataclass(frozen=True, slots=True)
class _EntrySummary:
    """What matching needs of one image's annotation. The defaults describe an image with no object."""

    labels: frozenset[str] = frozenset()
    is_mask_file: bool = False
    has_pixel_labels: bool = True
    has_zero_pixels: bool = False


def match_ground_truth(
    images: Sequence[ImageRecord],
    annotations: AnnotationSet,
    classes: ClassNames,
    on_skip: SkipCallback,
    *,
    for_segmentation: bool = False,
    map_function: Callable[..., Iterable[Any]] = map,
) -> GroundTruth:
    """Match `annotations` to `images` and to the model's `classes`, without decoding an image.

    An image that the ground truth doesn't cover is passed to `on_skip`, as is one with only boxes if
    `for_segmentation`. An object without a label gets its image's `class_index`, if there is one. `map_function`
    applies a function to each image, in order, and may use threads.
    """

    def read_entry(image: ImageRecord) -> _EntrySummary | None:
        source = annotations.read_source(_get_path(image))
        return None if source is None else _summarize_entry(source, for_segmentation)

    entries: list[_EntrySummary | None] = list(map_function(read_entry, images))
    if annotations.index.omits_empty_images:
        # In a directory with no annotated image, the labels are missing rather than empty.
        directories = {_get_path(image).parent for image, entry in zip(images, entries, strict=True) if entry}
        entries = [
            entry or (_EntrySummary() if _get_path(image).parent in directories else None)
            for image, entry in zip(images, entries, strict=True)
        ]
    if not any(entries):
        raise InputError(f"None of the images is in the ground truth {annotations.source}. Do their file names match?")
    if for_segmentation and not any(entry and entry.labels and entry.has_pixel_labels for entry in entries):
        raise InputError(f"{annotations.source} has no mask or polygon for these images. A segmenter needs those.")
    covered: list[tuple[ImageRecord, _EntrySummary]] = []
    for image, entry in zip(images, entries, strict=True):
        if entry is None:
            on_skip(image.name, "it is not in the ground truth")
        elif for_segmentation and not entry.has_pixel_labels:
            on_skip(image.name, "its ground truth has boxes but no mask")
        else:
            covered.append((image, entry))

    labels = {label for image, entry in covered for label in entry.labels if label or image.class_index is None}
    mask_labels = labels.intersection(label for _, entry in covered if entry.is_mask_file for label in entry.labels)
    try:
        mapping = match_classes(annotations.index, labels, mask_labels, classes, for_segmentation)
    except InputError as error:
        raise InputError(f"The ground truth {annotations.source} doesn't fit the model's classes: {error}") from None
    image_classes = {}
    zero_classes = _find_zero_classes(mapping) if for_segmentation else frozenset()
    for image, entry in covered:
        class_indices = (_find_class(label, image, mapping) for label in entry.labels)
        image_classes[_get_path(image)] = frozenset(index for index in class_indices if index is not None)
        if entry.has_zero_pixels:
            image_classes[_get_path(image)] |= zero_classes
    if not any(image_classes.values()):
        raise InputError(f"{annotations.source} has no object of any of the model's classes in these images.")
    mapping = replace(mapping, annotated_classes=mapping.annotated_classes.union(*image_classes.values()))
    return GroundTruth(annotations, mapping, [image for image, _ in covered], image_classes)


def _get_path(image: ImageRecord) -> Path:
    if not isinstance(image.source, Path):
        raise InputError(f"Ground truth is matched by file name, but {image.name} is not a file.")
    return image.source


def _summarize_entry(source: SourceAnnotation, for_segmentation: bool) -> _EntrySummary:
    has_masks = not source.objects or any(item.rasterize for item in source.objects)
    # VOC has both a mask file and boxes, which serve one task each.
    if (label_map := source.label_map) and (for_segmentation or (has_masks and source.objects)):
        return _EntrySummary(frozenset(label_map.labels.values()), True, True, not label_map.values.all())
    return _EntrySummary(frozenset(item.label for item in source.objects), has_pixel_labels=has_masks)


def _find_class(label: str, image: ImageRecord, mapping: ClassMapping) -> int | None:
    return image.class_index if not label and image.class_index is not None else mapping.class_indices.get(label)


def _find_zero_classes(mapping: ClassMapping) -> frozenset[int]:
    """Return the class of a mask's value 0 if it is a class like any other, such as the road in Cityscapes."""
    index, names = mapping.background_index, mapping.class_names
    is_ordinary = len(names) > 2 and index < len(names) and normalize_class_name(names[index]) != "background"
    return frozenset([index] if is_ordinary else [])


def _compute_areas(boxes: Boxes) -> NDArray[np.float64]:
    return (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
