"""Listing of the images in a directory, a CSV file or an in-memory collection."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...export.errors import InputError
from .classes import ClassNames
from .datasets import Dataset, ImageEntry, is_dataset, iter_dataset_entries, parse_entry, unwrap_tensor
from .directories import SkipCallback, iter_image_files, list_visible_entries
from .image_record import ImageLike, ImageRecord, is_single_image
from .image_table import PhotoTable, to_image_table
from .labels import get_skip_reason, parse_label

ImageSource = ImageLike | Mapping[Any, Any] | Iterable[Any] | Dataset


def list_images(source: ImageSource, classes: ClassNames | None, on_skip: SkipCallback) -> list[ImageRecord]:
    """Return the image records of `source`, all labeled or all unlabeled. `classes=None` ignores labels.

    `source` is a directory (flat, or of class directories), a CSV file or `PhotoTable`, one image, a mapping
    from class to images, or a sequence, dataset or data loader of images or of (image, label[, group]).
    `on_skip` is called with the name of each skipped file and the reason.

    An image has a record for each of its labels, or for each output of a regressor whose value is known. For a
    multi-label model, one with no label has one record, with an empty `label_set` and no `class_index`.
    """
    records: list[ImageRecord] = []
    unlabeled_name, has_labels, table = None, False, to_image_table(source)
    for index, (image, label, group) in enumerate(_iter_entries(source, classes, on_skip)):
        record = ImageRecord.from_source(image, index, None, group)
        record = replace(record, uses_patient_id=False) if table and table.is_ungrouped else record
        if classes is None or label is None:
            records.append(record)
            unlabeled_name = unlabeled_name or record.name
            continue
        label, has_labels = parse_label(label, classes), True
        if reason := get_skip_reason(label, classes):
            on_skip(record.name, reason)
            continue
        label_set = label.class_indices if classes.is_multilabel else None
        records += [
            replace(record, class_index=class_index, label_set=label_set, target_values=label.values)
            for class_index in sorted(label.class_indices) or [None]
        ]
    if unlabeled_name and has_labels:
        raise InputError(f"{unlabeled_name} has no label, but other images do. Label all of them or none.")
    return _merge_label_sets(records) if has_labels and classes and classes.is_multilabel else records


def _merge_label_sets(records: list[ImageRecord]) -> list[ImageRecord]:
    """Give each record the labels of all the rows that name its file, and keep one record for each label."""
    label_sets: dict[str, frozenset[int]] = defaultdict(frozenset)
    for record in records:
        label_sets[record.name] |= record.class_indices
    return [
        replace(record, label_set=label_sets[record.name])
        for record in {(record.name, record.class_index): record for record in records}.values()
        if record.class_index is not None or not label_sets[record.name]
    ]


def _iter_entries(source: object, classes: ClassNames | None, on_skip: SkipCallback) -> Iterator[ImageEntry]:
    if table := to_image_table(source):
        yield from _iter_table_entries(table, classes, on_skip)
    elif isinstance(source, str | os.PathLike):
        if not (path := Path(source)).exists():
            raise InputError(f"There is no directory or file {path}.")
        yield path, None, None
    elif isinstance(source, Mapping):
        for label, images in source.items():
            for image, _, group in _iter_entries(images, None, on_skip):
                yield image, unwrap_tensor(label), group
    elif is_dataset(source):
        yield from iter_dataset_entries(source)
    elif is_single_image(source) or not isinstance(source, Iterable):
        yield source, None, None
    else:
        yield from map(parse_entry, source)


def _iter_table_entries(table: PhotoTable, classes: ClassNames | None, on_skip: SkipCallback) -> Iterator[ImageEntry]:
    root = Path(table)
    if (table_path := table.find_table_file()) is None:
        files = list(_iter_directory_files(root, None if classes and classes.is_regression else classes, on_skip))
        groups = table.list_path_groups([str(file).removeprefix(os.path.join(root, "")) for file, _ in files])  # noqa: PTH118
        yield from ((file, label, group) for (file, label), group in zip(files, groups, strict=True))
        return
    entries = list(table.iter_entries(table_path, classes))
    yield from entries
    if root.is_dir():
        listed = {path for path, *_ in entries}
        for file in iter_image_files(list_visible_entries(root), lambda *_: None, frozenset([root.resolve()])):
            if file not in listed:
                on_skip(ImageRecord.from_source(file, 0).name, f"{table_path.name} doesn't list it")


def _iter_directory_files(
    root: Path, classes: ClassNames | None, on_skip: SkipCallback
) -> Iterator[tuple[Path, str | None]]:
    """Yield each image file under `root` with the name of its class directory, or None if there are none."""
    entries = list_visible_entries(root)
    root_files = list(iter_image_files([entry for entry in entries if not entry.is_dir()], on_skip))
    ancestors = frozenset([root.resolve()])
    listings = {path.name: list(iter_image_files([path], on_skip, ancestors)) for path in entries if path.is_dir()}
    directories = {name: files for name, files in listings.items() if files}
    unknown = [name for name in directories if classes is None or classes.find_index(name) is None]
    if classes is None or (root_files and len(unknown) == len(directories)):
        yield from ((file, None) for files in (root_files, *directories.values()) for file in files)
        return
    if unknown:
        count_note = f" (nor {len(unknown) - 1} other directories)" if len(unknown) > 1 else ""
        raise InputError(
            f"The directory {root / unknown[0]} doesn't name a class of the model{count_note}. "
            f"{classes.format_hint(unknown[0])} To use other labels, give a table of the images instead. To use "
            "the model's predictions, list only the paths in it."
        )
    for file in root_files:
        on_skip(ImageRecord.from_source(file, 0).name, "it is outside the class directories")
    yield from ((file, name) for name, files in directories.items() for file in files)
