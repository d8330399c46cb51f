"""Readers for COCO JSON annotations: boxes, polygons, and plain or compressed run-length encoding (RLE)."""

import json
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...export.errors import InputError
from .annotation import (
    AnnotationIndex,
    Mask,
    ReaderMap,
    Size,
    SourceAnnotation,
    SourceObject,
    parse_flag,
    parse_image_path,
    parse_label,
    resize_mask,
)
from .annotation_shapes import expand_runs, rasterize_polygons
from .tables import read_text

MAX_COCO_BYTES = 2**30
_PARSE_ERRORS = (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError)


def index_coco_file(path: Path) -> AnnotationIndex:
    """Index the COCO file at `path` by image. Masks are rasterized on demand."""
    text = read_text(path, MAX_COCO_BYTES)
    try:
        content = json.loads(text)
        names = {_parse_id(c["id"]): parse_label(str(c["name"] or c["id"])) for c in content.get("categories", [])}
        has_categories, objects = bool(names), defaultdict(list)
        for item in content["annotations"]:
            category_id = _parse_id(item.get("category_id", ""))
            label = (
                names.get(category_id, category_id) if has_categories else names.setdefault(category_id, category_id)
            )
            objects[_parse_id(item["image_id"])].append((label, item))
        images = content["images"]
        image_paths = (parse_image_path(image["file_name"]) for image in images)
        image_readers = (partial(_read_annotation, image, objects[_parse_id(image["id"])]) for image in images)
        readers: ReaderMap = dict(zip(image_paths, image_readers, strict=True))
        are_unique = len(readers) == len(images) == len({_parse_id(image["id"]) for image in images})
    except _PARSE_ERRORS as error:
        raise InputError(f"{path} is not a COCO file with images and annotations: {_format_error(error)}") from None
    if not are_unique:
        raise InputError(f"{path} lists two images with the same id or file_name. Make them distinct.")
    return AnnotationIndex(readers, {name: int(key) for key, name in names.items() if key.isdecimal()})


def _parse_id(value: object) -> str:
    """Return one spelling for 7, 7.0 and "7"."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _format_error(error: Exception) -> str:
    return f"{error} is missing." if isinstance(error, KeyError) else f"{str(error).rstrip('.')}."


def _read_annotation(image: dict[str, Any], items: list[tuple[str, Any]]) -> SourceAnnotation:
    try:
        height, width = (float(image.get(key) or 0) for key in ("height", "width"))
        source_size = (height, width) if min(height, width) > 0 else None
        objects = []
        for label, item in items:
            x, y, box_width, box_height = map(float, item["bbox"])
            if box_width and box_height:  # COCO itself has a few zero-area boxes
                segmentation = item.get("segmentation")
                rasterize = partial(_rasterize_segmentation, segmentation, source_size) if segmentation else None
                is_crowd = parse_flag(str(item.get("iscrowd") or ""), "iscrowd")
                objects.append(SourceObject(label, (x, y, x + box_width, y + box_height), rasterize, is_crowd))
    except _PARSE_ERRORS as error:
        raise InputError(_format_error(error)) from None
    return SourceAnnotation(objects, source_size)


def _rasterize_segmentation(segmentation: Any, source_size: tuple[float, float] | None, size: Size) -> Mask:
    try:
        if isinstance(segmentation, dict):
            height, width = map(int, segmentation["size"])
            counts = segmentation["counts"]
            runs = _decompress_runs(counts) if isinstance(counts, str) else counts
            return resize_mask(expand_runs(runs, (width, height)).T, size)
        # Some tools write a single polygon without the enclosing list.
        polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
        return rasterize_polygons([np.array(p, np.float64).reshape(-1, 2) for p in polygons], source_size or size, size)
    except _PARSE_ERRORS as error:
        raise InputError(_format_error(error)) from None


def _decompress_runs(text: str) -> list[int]:
    """Decode the run lengths in `text`: signed integers in 5-bit groups, least significant first.

    From the fourth on, each value is a delta from the run length two indices earlier.
    """
    runs: list[int] = []
    value = shift = 0
    for character in text:
        code = ord(character) - 48
        value |= (code & 0x1F) << shift
        shift += 5
        if not 0 <= code < 64 or shift > 35:
            raise ValueError("a mask's compressed run lengths are damaged")
        if not code & 0x20:
            value -= (1 << shift) if code & 0x10 else 0
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs
