"""Ground-truth annotations: format detection, and matching of images to annotations."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import takewhile
from operator import eq
from pathlib import Path, PurePath, PurePosixPath

from ...export.errors import InputError
from .annotation import Annotation, AnnotationIndex, AnnotationReader, LabelFilter, Size, SourceAnnotation, find_files
from .annotation_boxes import index_box_table, index_cub_root
from .annotation_classes import VOC_CLASS_IDS, ClassList, find_class_list
from .annotation_coco import index_coco_file
from .annotation_masks import MASK_SUFFIXES, index_mask_files
from .annotation_xml import index_cvat_files, is_cvat_file, read_voc_file
from .annotation_yolo import YOLO_SUFFIXES, index_yolo_dataset, index_yolo_directory
from .directories import has_image_suffix

_MASK_TAG_PATTERN = re.compile(r"(?<=.)[_-](mask|seg|segmentation)(?=\.\w+$)", re.IGNORECASE)

_LabelSelector = Collection[str] | LabelFilter | None
_Parts = tuple[str, ...]


class AnnotationSet:
    """The annotations of a set of images, read on demand. Thread-safe."""

    def __init__(self, source: Path, index: AnnotationIndex) -> None:
        self.source, self.index = source, index
        self._names_by_stem: dict[str, list[tuple[PurePosixPath, _Parts]]] = defaultdict(list)
        self._directories: set[_Parts] = set()
        self._matched_paths: dict[PurePosixPath, Path] = {}
        for name in sorted(index.readers):
            parts = _split_path(name)
            self._names_by_stem[_get_stem(parts)].append((name, parts))
            self._directories.update(parts[1:end] for end in range(2, len(parts) + 1))

    def __contains__(self, image_path: str | os.PathLike[str]) -> bool:
        """Return whether `image_path` is listed, with or without objects."""
        return self._match_image(Path(image_path)) is not None

    def read_annotation(
        self, image_path: str | os.PathLike[str], size: Size, label_filter: _LabelSelector = None
    ) -> Annotation | None:
        """Return the objects in `image_path`, of `size` (height, width), or None if it is unlisted or has none.

        `label_filter` is a collection of labels (case-insensitive) or a predicate on a label. Unlabeled
        objects are always included.
        """
        if (source := self.read_source(image_path)) is None:
            return None
        with self.locate_errors(image_path):
            annotation = source.select_objects((size[0], size[1]), _make_label_filter(label_filter))
        return annotation if len(annotation.boxes) else None

    def read_source(self, image_path: str | os.PathLike[str]) -> SourceAnnotation | None:
        """Return the entry of `image_path` in its file's coordinates, or None if it is unlisted."""
        if (name := self._match_image(Path(image_path))) is None:
            return None
        with self.locate_errors(image_path):
            return self.index.readers[name]()

    @contextmanager
    def locate_errors(self, image_path: str | os.PathLike[str]) -> Iterator[None]:
        """Add `image_path` and the source to the message of an `InputError` in the `with` body."""
        try:
            yield
        except InputError as error:
            raise InputError(f"The ground truth of {image_path} in {self.source} is unusable: {error}") from None

    def _match_image(self, path: Path) -> PurePosixPath | None:
        """Return the listed name with the stem of `path`, ranked by common parent directories, then extension."""
        parts = _split_path(Path(os.path.normpath(path.absolute())))
        scores = {}
        for name, name_parts in self._names_by_stem.get(_get_stem(parts), []):
            common_count = sum(takewhile(bool, map(eq, parts[1:], name_parts[1:], strict=False)))
            # cats/1.jpg must not match dogs/1.jpg if the ground truth contains both directories, and neither must
            # train/images/1.jpg match val/images/1.jpg.
            is_other_directory = parts[1 : common_count + 2] in self._directories or _is_other_split(parts, name)
            if common_count == len(name_parts) - 1 or not is_other_directory:
                scores[name] = (common_count, common_count == len(name_parts) - 1, parts[0] == name_parts[0])
        if not scores:
            return None
        best_score = max(scores.values())
        name, *ties = (name for name, score in scores.items() if score == best_score)
        if ties:
            raise InputError(
                f"{path} could be {name} or {ties[0]} in {self.source}. "
                "Keep the images in directories named as in the ground truth."
            )
        if (previous_path := self._matched_paths.setdefault(name, path.resolve())) != path.resolve():
            raise InputError(
                f"{name} in {self.source} could describe {previous_path} or {path}. "
                "Give the images distinct names, or include their directories in the ground truth."
            )
        return name


def load_annotations(path: str | os.PathLike[str]) -> AnnotationSet:
    """Open the ground truth at `path`, a file or a directory, in the format that its name and content show."""
    path = Path(path)
    suffix = path.suffix.lower()
    if path.is_dir():
        index = _index_directory(path)
    elif suffix == ".xml" and is_cvat_file(path):
        index = index_cvat_files([path])
    elif suffix in (".xml", *MASK_SUFFIXES):
        raise InputError(f"{path} describes one image. Give the directory that contains such files.")
    elif suffix in YOLO_SUFFIXES:
        index = index_yolo_dataset(path)
    else:
        index = index_coco_file(path) if suffix == ".json" else index_box_table(path)
    if not index.readers:
        raise InputError(
            f"Found no ground truth in {path}. Give a CUB or VOC root, a directory of XML files, of YOLO text files "
            f"or of masks ({', '.join(MASK_SUFFIXES)}), a COCO json, a YOLO data.yaml, a CVAT XML or a CSV of boxes."
        )
    return AnnotationSet(path, index)


def _split_path(path: PurePath) -> _Parts:
    """Return the components of `path`, file name first, normalized to compare equal across file systems."""
    return tuple(unicodedata.normalize("NFC", part).casefold() for part in reversed(path.parts)) or ("",)


def _is_other_split(parts: _Parts, name: PurePosixPath) -> bool:
    """Return whether `name`, an absolute path without its root, is in an image directory beside that of `parts`."""
    name_parts = _split_path(name)
    is_sibling = len(name_parts) > 3 and parts[3:-1] == name_parts[3:] and parts[1:3] != name_parts[1:3]
    return is_sibling and "images" in parts[1:3] and "images" in name_parts[1:3] and Path("/", name).parent.is_dir()


def _get_stem(parts: _Parts) -> str:
    has_extension = has_image_suffix(parts[0]) or parts[0].endswith((".xml", ".txt"))
    return parts[0].rpartition(".")[0] if has_extension else parts[0]


def _make_label_filter(selector: _LabelSelector) -> LabelFilter:
    if callable(selector):
        return lambda label: not label or selector(label)
    labels = {label.casefold() for label in ([selector] if isinstance(selector, str) else selector or [])}
    return lambda label: selector is None or not label or label.casefold() in labels


def _index_directory(directory: Path) -> AnnotationIndex:
    # The archives unpack to CUB_200_2011/ and VOCdevkit/VOC2012/, so the root may be a subdirectory.
    candidates = [directory, *directory.glob("CUB*"), *directory.glob("VOC*"), *directory.glob("VOCdevkit/VOC*")]
    roots = [path for path in candidates if _is_cub_root(path) or _is_voc_root(path)]
    if len(roots) > 1:
        raise InputError(f"{directory} holds several data sets. Give one, such as {min(roots)}.")
    if roots:
        return index_cub_root(roots[0]) if _is_cub_root(roots[0]) else _index_voc_root(roots[0])
    if (index := _index_xml_directory(directory)).readers:
        return index
    if coco_files := sorted(directory.glob("instances*.json")) + sorted(directory.glob("annotations/*.json")):
        raise InputError(f"{directory} looks like COCO. Give one of its files, such as {coco_files[0]}.")
    return index_yolo_directory(directory) or _index_mask_directory(directory)


def _is_cub_root(directory: Path) -> bool:
    return (directory / "bounding_boxes.txt").is_file()


def _is_voc_root(directory: Path) -> bool:
    return (directory / "SegmentationClass").is_dir() or any(directory.glob("Annotations/*.xml"))


def _index_xml_directory(directory: Path) -> AnnotationIndex:
    files = find_files(directory, [".xml"])
    if files and is_cvat_file(files[min(files)]):
        return index_cvat_files(sorted(files.values()))
    return AnnotationIndex({name: partial(read_voc_file, path) for name, path in files.items()})


def _index_mask_directory(directory: Path) -> AnnotationIndex:
    files = find_files(directory, MASK_SUFFIXES)
    # If some files are named like a_mask.png, the remaining files are the images themselves.
    tagged = {name: path for name, path in files.items() if _MASK_TAG_PATTERN.search(name.name)}
    files = {name.with_name(_MASK_TAG_PATTERN.sub("", name.name)): path for name, path in tagged.items()} or files
    if len(files) < len(tagged):
        raise InputError(f"{directory} has two kinds of mask for one image. Keep one kind in the directory.")
    if not directory.resolve().name.startswith("SegmentationClass"):
        return index_mask_files(files, find_class_list([directory]))
    if (class_list := find_class_list([directory, directory.resolve().parent])).names:
        return index_mask_files(files, class_list)
    index = index_mask_files(files, ClassList({class_id: name for name, class_id in VOC_CLASS_IDS.items()}))
    return replace(index, has_assumed_names=True)


def _index_voc_root(root: Path) -> AnnotationIndex:
    readers = _index_xml_directory(root / "Annotations").readers
    masks = _index_mask_directory(root / "SegmentationClass")
    for name, mask_reader in masks.readers.items():
        name = name.with_suffix(".xml")
        readers[name] = partial(_read_boxes_and_mask, readers[name], mask_reader) if name in readers else mask_reader
    return replace(masks, readers=readers) if masks.readers else AnnotationIndex(readers)


def _read_boxes_and_mask(box_reader: AnnotationReader, mask_reader: AnnotationReader) -> SourceAnnotation:
    return replace(box_reader(), label_map=mask_reader().label_map)
