"""Readers for bounding-box annotations: CUB text files and CSV tables."""

import re
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath

from ...export.errors import InputError
from .annotation import (
    AnnotationIndex,
    Box,
    SourceAnnotation,
    SourceObject,
    parse_flag,
    parse_image_path,
    parse_label,
    parse_number,
)
from .annotation_masks import open_image, read_soft_mask
from .tables import MAX_TABLE_BYTES, Row, Table, open_table, read_text

_COLUMN_ALIASES = {
    "path": [
        *("file path", "image path", "file name", "image file name", "image file", "file", "image", "image name"),
        *("img path", "img name", "img", "photo", "image id", "image index", "patient id"),
    ],
    "label": ["class", "class name", "label name", "category", "category name", "finding label", "finding labels"],
    "xmin": ["left", "min x", "xtl", "bbox xmin", "bbox left"],
    "ymin": ["top", "min y", "ytl", "bbox ymin", "bbox top"],
    "xmax": ["right", "max x", "xbr", "bbox xmax", "bbox right"],
    "ymax": ["bottom", "max y", "ybr", "bbox ymax", "bbox bottom"],
    "x": ["bbox x", "box x"],
    "y": ["bbox y", "box y"],
    "x center": ["center x", "x centre", "centre x", "cx", "xc"],
    "y center": ["center y", "y centre", "centre y", "cy", "yc"],
    "width": ["bbox width", "bbox w", "box width", "box w", "w"],
    "height": ["bbox height", "bbox h", "box height", "box h", "h"],
    "crowd": ["is crowd", "is group of"],
    "difficult": ["is difficult"],
    **{name: [] for name in ("image width", "image height", "x0", "y0", "x1", "y1", "x2", "y2")},
}
_BOX_LAYOUTS = [
    ("xmin", "ymin", "xmax", "ymax"),
    ("x0", "y0", "x1", "y1"),
    ("x1", "y1", "x2", "y2"),
    ("x", "y", "width", "height"),
    ("xmin", "ymin", "width", "height"),
    ("x center", "y center", "width", "height"),
]


def index_cub_root(root: Path) -> AnnotationIndex:
    """Index CUB's boxes, and its segmentations if that separate download is in or beside `root`."""
    names = {image_id: parse_image_path(fields) for image_id, fields in _read_cub_list(root / "images.txt")}
    objects: dict[PurePosixPath, list[SourceObject]] = defaultdict(list)
    for image_id, fields in _read_cub_list(boxes_path := root / "bounding_boxes.txt"):
        if image_id not in names or len(fields.split()) != 4:
            raise InputError(f"{boxes_path}: image {image_id} must be in images.txt and have x, y, width and height.")
        description = f"a value of image {image_id} in {boxes_path}"
        x, y, width, height = (parse_number(text, description) for text in fields.split())
        objects[names[image_id]].append(SourceObject(names[image_id].parent.name, (x, y, x + width, y + height)))
    candidates = [directory / "segmentations" for directory in (root, root.absolute().parent)]
    mask_directory = next(filter(Path.is_dir, candidates), None)

    def read_annotation(name: PurePosixPath) -> SourceAnnotation:
        source_size, rasterize = None, None
        if (image_path := root / "images" / name).is_file():
            with open_image(image_path) as image:
                source_size = (image.height, image.width)
        if mask_directory and (mask_path := (mask_directory / name).with_suffix(".png")).is_file():
            rasterize = partial(read_soft_mask, mask_path)
        return SourceAnnotation([replace(item, rasterize=rasterize) for item in objects[name]], source_size)

    return AnnotationIndex({name: partial(read_annotation, name) for name in objects})


def _read_cub_list(path: Path) -> list[tuple[str, str]]:
    """Return (image ID, remaining text) for each non-blank line of `path`."""
    lines = (line.split(maxsplit=1) for line in read_text(path, MAX_TABLE_BYTES).splitlines())
    return [(fields[0], "".join(fields[1:])) for fields in lines if fields]


def index_box_table(path: Path) -> AnnotationIndex:
    """Index a table with one box per row. A row without coordinates is an image with no object."""
    columns = {name: [name, *aliases] for name, aliases in _COLUMN_ALIASES.items()}
    table = open_table(path, columns, ["path"])
    indices = {name: table.find_column(aliases) for name, aliases in columns.items()}
    # Beside bbox_width and bbox_height, the columns width and height describe the image.
    for side in ("width", "height"):
        if (box_index := table.find_column(_COLUMN_ALIASES[side])) not in (None, indices[side]):
            if indices[f"image {side}"] is None:
                indices[f"image {side}"] = indices[side]
            indices[side] = box_index
    rows = list(table.iter_rows(indices, ["path"]))
    layout = next((names for names in _BOX_LAYOUTS if rows[0].cells.keys() >= set(names)), None)
    if layout is None:
        raise InputError(f"{path} needs the columns xmin, ymin, xmax and ymax, or x, y, width and height.")
    _check_decimal_points(rows, layout, path)
    if indices["label"] is None:
        _check_unused_columns(table, set(indices.values()))
    objects: dict[PurePosixPath, list[SourceObject]] = {parse_image_path(row.cells["path"]): [] for row in rows}
    source_sizes, has_labels = {}, any(row.cells.get("label") for row in rows)
    for row in rows:
        if any(row.cells[column] for column in layout):
            name, location = parse_image_path(row.cells["path"]), f"line {row.line_number} of {path}"
            if has_labels and not row.cells["label"]:
                raise InputError(f"The box on {location} has no label, but others do. Fill it in or remove the row.")
            box, source_sizes[name] = _parse_box_row(row, layout, location)
            flags = (parse_flag(row.cells.get(flag, ""), f"{flag} on {location}") for flag in ("crowd", "difficult"))
            objects[name].append(SourceObject(parse_label(row.cells.get("label", "")), box, None, *flags))
    # If every coordinate is below 1.5, the table is in normalized coordinates rather than pixels.
    is_normalized = all(max(item.box) < 1.5 for items in objects.values() for item in items)
    return AnnotationIndex(
        {
            name: partial(SourceAnnotation, items, source_sizes.get(name), is_normalized)
            for name, items in objects.items()
        }
    )


def _check_unused_columns(table: Table, used_indices: set[int | None]) -> None:
    """Reject a `table` whose unused columns may contain labels: without labels, every box counts as the concept."""
    first_cells: dict[int, str] = {}
    for _, cells in table.iter_records():
        for i, cell in enumerate(cells):
            if i not in used_indices and re.search(r"[^\W\d]", cell) and first_cells.setdefault(i, cell) != cell:
                raise InputError(
                    f"{table.path} has no column 'label', but {table.column_names[i]!r} could be one. If it contains "
                    "the class of each box, rename it to 'label'. If not, add an empty column of that name."
                )


def _check_decimal_points(rows: list[Row], layout: tuple[str, ...], path: Path) -> None:
    """Reject values such as 1.200, which may mean 1200, unless another value shows that the point is decimal."""
    decimals = [(row.line_number, row.cells[name]) for row in rows for name in layout if "." in row.cells[name]]
    if decimals and all(re.fullmatch(r"[1-9]\.\d{3}", text) for _, text in decimals):
        line_number, text = decimals[0]
        raise InputError(
            f"The point in {text} on line {line_number} of {path} could be a decimal or a thousands separator. "
            "Write whole pixels."
        )


def _parse_box_row(row: Row, layout: tuple[str, ...], location: str) -> tuple[Box, tuple[float, float] | None]:
    """Return the box in `row`, and the (height, width) of the annotated image if `row` specifies it."""

    def parse_cells(*columns: str) -> list[float]:
        return [parse_number(row.cells[column], f"{column} on {location}") for column in columns]

    x0, y0, x1, y1 = parse_cells(*layout)
    if "x center" in layout:
        x0, y0 = x0 - x1 / 2, y0 - y1 / 2
    if "width" in layout:
        x1, y1 = x0 + x1, y0 + y1
    if x1 <= x0 or y1 <= y0:
        raise InputError(f"The box on {location} has no area. Check the order of its {', '.join(layout)}.")
    for columns in [("image height", "image width"), ("height", "width")]:
        if all(map(row.cells.get, columns)):
            height, width = parse_cells(*columns)
            # Unqualified width and height columns refer to the image, unless they equal the box's dimensions.
            if columns[0] != "height" or abs(x1 - x0 - width) > 1 or abs(y1 - y0 - height) > 1:
                return (x0, y0, x1, y1), (height, width)
    return (x0, y0, x1, y1), None
