"""Readers for XML annotations: VOC and ImageNet, with a file for each image, and CVAT, with one for all."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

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
    parse_number,
    resize_mask,
)
from .annotation_shapes import build_polygon_object, expand_runs
from .tables import MAX_TABLE_BYTES, read_text

MAX_XML_BYTES = 4 * 2**20
_CVAT_SHAPES = ("box", "polygon", "ellipse", "mask")
_ELLIPSE_ANGLES = np.linspace(0, 2 * np.pi, 128, endpoint=False)
_UNIT_CIRCLE = np.column_stack([np.cos(_ELLIPSE_ANGLES), np.sin(_ELLIPSE_ANGLES)])
_UNIT_SQUARE = np.array([[-1.0, -1], [1, -1], [1, 1], [-1, 1]])


def _parse_xml(path: Path, max_bytes: int) -> ElementTree.Element:
    """Return the root element of `path`, with tags in lowercase and without namespaces."""
    text = read_text(path, max_bytes)
    if "<!ENTITY" in text:
        raise InputError(f"{path} declares XML entities, which box files don't need. Remove them.")
    try:
        root = ElementTree.fromstring(text.lstrip())
    except ElementTree.ParseError as error:
        raise InputError(f"{path} is not valid XML: {error}.") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root


def read_voc_file(path: Path) -> SourceAnnotation:
    """Read a VOC (1-based) or ImageNet (0-based) XML file. In both, the maximum coordinates are inclusive."""
    root = _parse_xml(path, MAX_XML_BYTES)
    if root.tag != "annotation":
        raise InputError(f"{path} is not a VOC or ImageNet file: it doesn't start with <annotation>.")

    def read_field(parent: ElementTree.Element, tag: str, default: str = "") -> float:
        return parse_number(parent.findtext(tag, "").strip() or default, f"<{tag}> in {path}")

    objects = []
    for item in root.iterfind("object"):
        label = parse_label(item.findtext("name", ""))
        origin = 0 if re.fullmatch(r"n\d{8}", label) else 1
        x0, y0, x1, y1 = (read_field(item, f"bndbox/{tag}") - origin for tag in ("xmin", "ymin", "xmax", "ymax"))
        is_difficult = parse_flag(item.findtext("difficult", ""), f"<difficult> in {path}")
        objects.append(SourceObject(label, (x0, y0, x1 + 1, y1 + 1), is_difficult=is_difficult))
    return SourceAnnotation(objects, (read_field(root, "size/height", "0"), read_field(root, "size/width", "0")))


def is_cvat_file(path: Path) -> bool:
    """Return whether the root element of the XML file at `path` is CVAT's."""
    root = re.search(r"<(?:[\w.-]+:)?(annotations?)[\s>]", read_text(path, MAX_TABLE_BYTES), re.IGNORECASE)
    return root is not None and root[1].lower() == "annotations"


def index_cvat_files(paths: Sequence[Path]) -> AnnotationIndex:
    """Index files in the format "CVAT for images"."""
    readers: ReaderMap = {}
    class_ids: dict[str, int] = {}
    for path in paths:
        root = _parse_xml(path, MAX_TABLE_BYTES)
        if root.find("track") is not None or all(root.find(f"image/{tag}") is None for tag in _CVAT_SHAPES):
            raise InputError(
                f'{path} has no boxes, polygons, ellipses or masks in the format "CVAT for images". '
                "Export the task in that format, or as COCO."
            )
        for element in root.iterfind("meta//labels/label/name"):
            class_ids.setdefault(parse_label(element.text or ""), len(class_ids))
        for image in root.iterfind("image"):
            if (name := parse_image_path(image.get("name", ""))) in readers:
                raise InputError(f"{path} lists the image {name} a second time. Keep one entry.")
            readers[name] = partial(_read_cvat_image, image)
    return AnnotationIndex(readers, class_ids)


def _read_attributes(element: ElementTree.Element, *names: str) -> list[float]:
    return [parse_number(element.get(name, "").strip(), f"{name} of <{element.tag}>") for name in names]


def _read_cvat_image(image: ElementTree.Element) -> SourceAnnotation:
    height, width = map(int, _read_attributes(image, "height", "width"))
    if min(height, width) <= 0:
        raise InputError(f"<image> has the size {width} x {height}.")
    objects = []
    for shape in image:
        if shape.tag in _CVAT_SHAPES:
            attributes = {item.get("name", "").lower(): item.text or "" for item in shape.iterfind("attribute")}
            is_crowd = parse_flag(attributes.get("iscrowd", attributes.get("is_crowd", "")), "is_crowd")
            is_difficult = parse_flag(attributes.get("difficult", ""), "difficult")
            item = _read_cvat_shape(shape, (height, width))
            objects.append(replace(item, is_crowd=is_crowd, is_difficult=is_difficult))
    return SourceAnnotation(objects, (height, width))


def _read_cvat_shape(shape: ElementTree.Element, source_size: Size) -> SourceObject:
    label = parse_label(shape.get("label", ""))
    if shape.tag == "mask":
        left, top, width, height = map(int, _read_attributes(shape, "left", "top", "width", "height"))
        runs = [int(parse_number(text.strip(), "a run length of <mask>")) for text in shape.get("rle", "").split(",")]
        rasterize = partial(_rasterize_cvat_mask, runs, (top, left), (height, width), source_size)
        return SourceObject(label, (left, top, left + width, top + height), rasterize)
    if shape.tag == "polygon":
        points = [point.split(",") for point in shape.get("points", "").strip("; ").split(";")]
        if any(len(point) != 2 for point in points):
            raise InputError('the points of <polygon> must have the form "x,y;x,y;x,y".')
        vertices = [[parse_number(text.strip(), "a coordinate of <polygon>") for text in point] for point in points]
        return build_polygon_object(label, np.array(vertices), source_size)
    angle = np.radians(_read_attributes(shape, "rotation")[0]) if shape.get("rotation") else 0
    if shape.tag == "box":
        x0, y0, x1, y1 = _read_attributes(shape, "xtl", "ytl", "xbr", "ybr")
        if not angle:
            return SourceObject(label, (x0, y0, x1, y1))
        center, offsets = ((x0 + x1) / 2, (y0 + y1) / 2), _UNIT_SQUARE * ((x1 - x0) / 2, (y1 - y0) / 2)
    else:
        center, offsets = _read_attributes(shape, "cx", "cy"), _UNIT_CIRCLE * _read_attributes(shape, "rx", "ry")
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])  # clockwise
    return build_polygon_object(label, offsets @ rotation + center, source_size)


def _rasterize_cvat_mask(runs: list[int], origin: tuple[int, int], extent: Size, source_size: Size, size: Size) -> Mask:
    """Draw the run-length encoded crop of `extent` whose first pixel is at `origin` (top, left)."""
    mask = expand_runs([source_size[0] * source_size[1]], source_size)
    rows, columns = np.nonzero(expand_runs(runs, extent)) + np.array(origin)[:, None]
    is_inside = (rows >= 0) & (rows < source_size[0]) & (columns >= 0) & (columns < source_size[1])
    mask[rows[is_inside], columns[is_inside]] = True
    return resize_mask(mask, size)
