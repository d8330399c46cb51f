"""A stored run's images for calibration: those that the result holds, and those of its source."""

import contextlib
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from itertools import islice
from pathlib import Path

from ...export.errors import InputError
from ..context.image_loader import ImageLoader
from ..context.run_context import RunContext
from ..data.decoding import DecodedImage
from ..data.image_record import ImageRecord
from ..data.image_sources import ImageSource, list_images
from ..data.image_table import PhotoTable
from ..data.splits import interleave
from ..results.concepts import ClassResult
from ..results.result import StoredResult
from .examples import load_stored_image


def list_example_keys(class_result: ClassResult) -> list[list[str]]:
    """Return, for each concept, the keys in the result's `pictures` of the distinct images of its examples."""
    return [list(dict.fromkeys(concept.examples.photos)) for concept in class_result.concepts if concept.examples]


def load_stored_images(result: StoredResult, excluded: Collection[int], max_count: int) -> list[DecodedImage]:
    """Return up to `max_count` labeled images that `result` holds, evenly from the classes not in `excluded`."""
    key_lists = (
        [(key, item.index) for key in sorted({key for keys in list_example_keys(item) for key in keys})]
        for item in (result.ace.classes if result.ace else ())
        if item.index not in excluded
    )
    pairs = islice(dict(interleave(key_lists)).items(), max_count)
    return [_relabel_image(load_stored_image(result, key), class_index) for key, class_index in pairs]


def load_source_images(
    context: RunContext,
    result: StoredResult,
    excluded: Collection[int],
    max_count: int,
    source: ImageSource | None = None,
) -> list[DecodedImage]:
    """Return up to `max_count` images of `source`, evenly from the classes not in `excluded`.

    An unlabeled image gets its predicted class. By default the run's own files are read, and if those have moved,
    the list is empty.
    """
    loader, by_class = ImageLoader(context), defaultdict(list)
    # The loader's own listing would read every file, to group near-duplicates.
    records = (
        _list_run_images(context, result) if source is None else list_images(source, context.model.classes, _ignore)
    )
    for record in sorted(records, key=lambda record: context.hash_with_seed(Path(record.name).name)):
        if record.class_indices.isdisjoint(excluded):
            by_class[record.class_index].append(record)
    records = interleave(by_class.values())
    if None not in by_class:
        return loader.decode_first_images(records, max_count, "")
    candidates = loader.decode_first_images(records, 2 * max_count, "")
    stream = context.model.stream_outputs(candidates, ["logits"], lambda image: image.pixels)
    images = (_relabel_image(image, int(outputs["logits"].argmax())) for image, outputs in stream)
    return [image for image in images if image.record.class_index not in excluded][:max_count]


def _list_run_images(context: RunContext, result: StoredResult) -> list[ImageRecord]:
    settings = result.provenance.settings
    with contextlib.suppress(InputError):  # the files have moved
        if path := settings.get("random_path"):
            return list_images(path, None, _ignore)
        if path := settings.get("photos_path"):
            source = PhotoTable.from_settings(path, settings["photo_table"]) if "photo_table" in settings else path
            return list_images(source, context.model.classes, _ignore)
    return []


def _ignore(name: str, reason: str) -> None:
    """The run has already reported its skipped files."""


def _relabel_image(image: DecodedImage, class_index: int) -> DecodedImage:
    return replace(image, record=replace(image.record, class_index=class_index))
