"""Readers for YOLO's annotations: a text file of normalized boxes or polygons for each image, and `data.yaml`."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import yaml

from ...export.errors import InputError
from .annotation import (
    AnnotationIndex,
    ReaderMap,
    SourceAnnotation,
    SourceObject,
    find_files,
    parse_image_path,
    parse_label,
    parse_number,
)
from .annotation_classes import find_class_list
from .annotation_masks import MASK_SUFFIXES
from .annotation_shapes import build_polygon_object
from .tables import MAX_TABLE_BYTES, read_text

YOLO_SUFFIXES = (".yaml", ".yml")
_MAX_YAML_BYTES = 2**20
_SPLIT_KEYS = ("train", "val", "valid", "validation", "test")
_LABEL_LINE_PATTERN = re.compile(r"^\s*\d[\d.e+]*([ \t]+-?[\d.][\d.,e+-]*){4}", re.IGNORECASE | re.MULTILINE)


def index_yolo_dataset(path: Path) -> AnnotationIndex:
    """Index the text files of every split of the `data.yaml` at `path`."""
    config = _read_config(path)
    if "names" not in config:
        raise InputError(f"{path} is not a YOLO data file: it has no key 'names'.")
    directory = Path(os.path.normpath(path.absolute())).parent
    # A stated root is often a path on another machine, so the file's own directory is the fallback.
    for root in (directory / parse_image_path(str(config.get("path", ""))), directory):
        if label_directories := _find_label_directories(root, config):
            return _index_label_directories(label_directories, *_parse_config(config, path))
    raise InputError(
        f"Found no directory 'labels' beside {path} or beside the images that it names. "
        "Correct its 'path', or give the directory of text files."
    )


def index_yolo_directory(directory: Path) -> AnnotationIndex | None:
    """Index the YOLO text files below `directory`, or return None if it has none.

    Class names come from a `data.yaml` or a list of classes in `directory`, or beside an enclosing `labels`.
    """
    directory = Path(os.path.normpath(directory.absolute()))
    text_files, masks = (find_files(directory, suffixes).values() for suffixes in ([".txt"], MASK_SUFFIXES))
    # A directory of masks may have a few unrelated text files.
    has_masks = len(masks) > len(text_files) and {path.stem for path in masks}.isdisjoint(
        path.stem for path in text_files
    )
    if has_masks or not any(map(_is_label_file, text_files)):
        return None
    nearby_directories = [directory, *directory.parents[:2]]
    is_in_dataset = any(path.name.lower() == "labels" for path in nearby_directories[:2])
    nearby_directories = nearby_directories[: 3 if is_in_dataset else 1]
    for nearby_directory in nearby_directories:
        paths = sorted(path for suffix in YOLO_SUFFIXES for path in nearby_directory.glob(f"[!.]*{suffix}"))
        settings = {path: _parse_config(config, path) for path in paths if "names" in (config := _read_config(path))}
        if settings:
            first_settings, *other_settings = settings.values()
            if any(other != first_settings for other in other_settings):
                raise InputError(
                    f"{nearby_directory} has YOLO data files that differ. Give one, such as {min(settings)}."
                )
            return _index_label_directories([directory], *first_settings)
    return _index_label_directories([directory], find_class_list(nearby_directories).names, has_keypoints=False)


def _is_label_file(path: Path) -> bool:
    with suppress(InputError):
        return bool(_LABEL_LINE_PATTERN.search(read_text(path, MAX_TABLE_BYTES)))
    return False


def _read_config(path: Path) -> dict[str, Any]:
    try:
        # The base loader keeps every scalar a string, so the class names "no" and "007" stay as written.
        config = yaml.load(read_text(path, _MAX_YAML_BYTES), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    return {key.lower(): value for key, value in config.items()} if isinstance(config, dict) else {}


def _parse_config(config: Mapping[str, Any], path: Path) -> tuple[dict[int, str], bool]:
    """Return the class names by index, and whether the text files have keypoints after each box."""
    names = config["names"]
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    if not (
        isinstance(names, dict)
        and all(key.isdecimal() and isinstance(name, str) and name for key, name in names.items())
    ):
        raise InputError(f"'names' in {path} must be a list of class names, or map each class index to its name.")
    if (class_count := config.get("nc")) and class_count != str(len(names)):
        raise InputError(f"{path} has {len(names)} names, but 'nc' is {class_count}. Make them agree.")
    return {int(key): parse_label(name) for key, name in names.items()}, "kpt_shape" in config


def _find_label_directories(root: Path, config: Mapping[str, Any]) -> list[Path]:
    candidates = [root / "labels", *root.glob("*/labels")]
    for value in filter(None, map(config.get, _SPLIT_KEYS)):
        for entry in value if isinstance(value, list) else [value]:
            directory = root / parse_image_path(str(entry))
            candidates.append(Path(*_replace_last_part(directory.parts, "images", "labels")))
    return sorted({Path(os.path.normpath(path)) for path in candidates if path.is_dir()})


def _replace_last_part(parts: tuple[str, ...], old: str, new: str) -> tuple[str, ...]:
    indices = [index for index, part in enumerate(parts) if part.lower() == old]
    return (*parts[: indices[-1]], new, *parts[indices[-1] + 1 :]) if indices else parts


def _index_label_directories(
    directories: list[Path], class_names: Mapping[int, str], has_keypoints: bool
) -> AnnotationIndex:
    """Index each text file under the path of its image, which is in `images` where the file is in `labels`."""
    readers: ReaderMap = {}
    for directory in directories:
        for path in find_files(directory, [".txt"]).values():
            name = PurePosixPath(*_replace_last_part(path.parts[1:], "labels", "images"))
            readers[name] = partial(_read_label_file, path, class_names, has_keypoints)
    class_ids = {name: index for index, name in class_names.items()}
    if len(class_ids) < len(class_names):
        raise InputError(
            f"Two classes of the YOLO data set in {directories[0]} have the same name. Make them distinct."
        )
    return AnnotationIndex(readers, class_ids, has_index_labels=True, omits_empty_images=True)


def _read_label_file(path: Path, class_names: Mapping[int, str], has_keypoints: bool) -> SourceAnnotation:
    objects: dict[tuple[float, ...], SourceObject] = {}  # YOLO's own loader drops repeated lines too
    for line_number, line in enumerate(read_text(path, MAX_TABLE_BYTES).splitlines(), start=1):
        if not (fields := line.partition("#")[0].split()):
            continue
        location = f"line {line_number} of {path}"
        if has_keypoints:
            fields = fields[:5]
        if len(fields) < 5 or len(fields) % 2 == 0:
            raise InputError(
                f"{location} must have a class index and then either a box's center x, center y, width and height, or "
                "a polygon's x and y pairs, separated by spaces. A column of confidences marks predictions."
            )
        class_id, *values = numbers = tuple(parse_number(text, f"a value on {location}") for text in fields)
        if class_id < 0 or not class_id.is_integer() or (class_names and int(class_id) not in class_names):
            raise InputError(f"the class {fields[0]} on {location} is not the index of one of the data set's names.")
        # A rotated box's corners may lie somewhat outside the image.
        if min(values) < -0.5 or max(values) > 1.5:
            raise InputError(f"the coordinates on {location} must be fractions of the image's sides, from 0 to 1.")
        label = class_names.get(int(class_id), str(int(class_id)))
        if len(values) == 4:
            x, y, width, height = values
            item = SourceObject(label, (x - width / 2, y - height / 2, x + width / 2, y + height / 2))
        else:
            item = build_polygon_object(label, np.reshape(values, (-1, 2)), (1, 1))
        if item.box[0] != item.box[2] and item.box[1] != item.box[3]:
            objects[numbers] = item
    return SourceAnnotation(list(objects.values()), is_normalized=True)
