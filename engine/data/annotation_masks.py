"""Readers for ground-truth mask images: binary, soft, palette and color masks."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from ...export.errors import InputError
from .annotation import (
    MAX_MASK_PIXELS,
    AnnotationIndex,
    LabelMap,
    Mask,
    Size,
    SourceAnnotation,
    SourceObject,
    find_component_boxes,
    find_components,
    resize_mask,
)
from .annotation_classes import ClassList

MASK_SUFFIXES = (".png", ".bmp", ".gif", ".tif", ".tiff")
_VOID_INDEX = 255
_VOID_COLOR = 0xE0E0C0  # as in VOC
_MAX_COLORS = 256
_MAX_GRAYSCALE_CLASSES = 32
_MAX_SAMPLED_MASKS = 128
_DECISIVE_VOTE_COUNT = 8


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Open the image at `path`. Read errors, including those in the `with` body, become `InputError`."""
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_MASK_PIXELS:
                raise InputError(f"{path} has more than the limit of {MAX_MASK_PIXELS:,} pixels.")
            yield image
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} can't be read as an image: {error}.") from None


def index_mask_files(files: Mapping[PurePosixPath, Path], class_list: ClassList) -> AnnotationIndex:
    """Index the mask `files` by image name. A value that is not in `class_list` is labeled by its number."""
    has_class_indices = cache(partial(_detect_class_indices, sorted(files.values())))
    readers = {name: partial(_read_mask, path, class_list, has_class_indices) for name, path in files.items()}
    return AnnotationIndex(
        {**readers}, {name: value for value, name in class_list.names.items()}, has_index_labels=True
    )


def _read_mask(path: Path, class_list: ClassList, has_class_indices: Callable[[], bool]) -> SourceAnnotation:
    """Read the mask at `path`, with one object per connected component of each value."""
    with open_image(path) as image:
        label_map = _decode_label_map(ImageOps.exif_transpose(image), class_list, has_class_indices)
    values = label_map.values
    objects = [
        SourceObject(label, (x0, y0, x1, y1), partial(_rasterize_component, values, value, rank))
        for value, label in label_map.labels.items()
        for rank, (x0, y0, x1, y1) in enumerate(find_component_boxes(values == value).tolist())
    ]
    return SourceAnnotation(objects, (values.shape[0], values.shape[1]), label_map=label_map)


def _rasterize_component(values: NDArray[np.integer], value: int, rank: int, size: Size) -> Mask:
    component_map, component_ids, _ = find_components(values == value)
    return resize_mask(component_map == component_ids[rank], size)


def _detect_class_indices(paths: Sequence[Path]) -> bool:
    """Return whether most of a sample of the masks at `paths` hold class indices rather than black and white.

    One file can't show it: in a class-index mask with no object, the value 255 is void and not white.
    """
    votes: Counter[bool] = Counter()
    for index in np.random.default_rng(0).permutation(len(paths))[:_MAX_SAMPLED_MASKS]:
        with suppress(InputError), open_image(paths[index]) as image:
            label_map = _decode_label_map(image, ClassList({1: "1"}), lambda: False)
            # A mask of only 0 and 1 fits both kinds.
            if label_map.labels and (label_map.labels != {1: "1"} or label_map.void_value):
                votes[label_map.labels != {1: ""}] += 1
        if votes.total() >= _DECISIVE_VOTE_COUNT:
            break
    return votes[True] > votes[False]


def read_soft_mask(path: Path, size: Size) -> NDArray[np.bool_]:
    """Read a grayscale mask, thresholded at half intensity: for CUB, the majority vote of its annotators."""
    with open_image(path) as image:
        return resize_mask(_binarize_image(image), size)


def _binarize_image(image: Image.Image) -> NDArray[np.bool_]:
    return np.asarray(image.convert("L")) > 127


def _make_binary_map(mask: NDArray[np.bool_]) -> LabelMap:
    return LabelMap(mask.astype(np.uint8), {1: ""})


def _decode_label_map(image: Image.Image, class_list: ClassList, has_class_indices: Callable[[], bool]) -> LabelMap:
    if image.mode in ("RGBA", "LA") and np.asarray(alpha := image.getchannel("A")).min() < 128:
        return _make_binary_map(_binarize_image(alpha))
    if image.mode == "F":
        return _make_binary_map(np.asarray(image) > 0.5)
    if image.mode.startswith("I"):
        return _make_indexed_map(np.asarray(image), class_list, has_class_indices)
    if (color_counts := image.convert("RGB").getcolors(_MAX_COLORS)) is None:
        raise InputError(f"it has more than {_MAX_COLORS} colors, so it is not a mask.")
    colors = {color for _, color in color_counts}
    if image.mode == "P" and colors != {(0, 0, 0), (255, 255, 255)}:
        return _make_indexed_map(np.asarray(image), class_list, lambda: True)
    if (np.ptp(np.array(list(colors)), axis=1) == 0).all():
        return _make_indexed_map(np.asarray(image.convert("L")), class_list, has_class_indices)
    values = np.asarray(image.convert("RGB"), np.int32) @ np.array([1 << 16, 1 << 8, 1], np.int32)
    unique_values = np.unique(values).tolist()
    labels = {
        value: class_list.color_names.get(value, f"#{value:06x}")
        for value in unique_values
        if value not in (0, _VOID_COLOR)
    }
    return LabelMap(values, labels, _VOID_COLOR if _VOID_COLOR in unique_values else None)


def _make_indexed_map(
    values: NDArray[np.integer], class_list: ClassList, has_class_indices: Callable[[], bool]
) -> LabelMap:
    levels: list[int] = [value for value in np.unique(values).tolist() if value]
    if levels and not has_class_indices():
        if levels in ([255], [65535]) or (levels == [1] and not class_list.names):
            return _make_binary_map(values > 0)
        if len(levels) > _MAX_GRAYSCALE_CLASSES and np.isin(values, [0, levels[-1]]).mean() < 0.5:
            raise InputError("most of it is in shades of gray, so it is not a mask.")
        # A binary mask with antialiased edges.
        if len(levels) > _MAX_GRAYSCALE_CLASSES or (levels[-1] == 255 and levels[-2] > 127):
            return _make_binary_map(values > levels[-1] / 2)
    labels = {value: class_list.names.get(value, str(value)) for value in levels if value != _VOID_INDEX}
    return LabelMap(values, labels, _VOID_INDEX if _VOID_INDEX in levels else None)
