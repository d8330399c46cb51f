"""Saving, drawing and loading the examples of a discovered concept."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ..data.decoding import DecodedImage
from ..data.image_record import ImageRecord, compute_content_digest
from ..features.segmentation import Segment
from ..results.archive import Attachments
from ..results.concepts import Concept, Examples, StoredImage
from ..results.result import StoredResult
from ..visualization.selection import find_first_occurrences
from ..visualization.thumbnails import (
    THUMBNAILS_PER_ROW,
    decode_jpeg,
    encode_jpeg,
    make_thumbnail_row,
    outline_mask,
    resize_to_height,
)

_IMAGE_KEY_PREFIX = "photo/"


def get_image_key(record: ImageRecord) -> str:
    """Return the key of the image `record` in a result's `pictures`."""
    return _IMAGE_KEY_PREFIX + record.digest


def store_images(
    pictures: dict[str, bytes], images: Iterable[DecodedImage], max_height: int | None = None
) -> list[StoredImage]:
    """Add `images` to `pictures`, downscaled to `max_height` if it is given, and return their records."""
    records = []
    for image in images:
        height = min(len(image.pixels), max_height or len(image.pixels))
        key = f"example/{height}/{image.record.digest}"
        pictures[key] = encode_jpeg(resize_to_height(image.pixels, height), quality=85)
        records.append(StoredImage(picture=key, path=image.record.name))
    return records


def save_examples(
    attachments: Attachments, key: str, segments: Sequence[Segment], direction: np.ndarray
) -> tuple[Examples, str]:
    """Store a concept's `segments` and `direction` under `key`. Return their record and their fingerprint."""
    image_keys = [get_image_key(segment.image.record) for segment in segments]
    for image_key, segment in zip(image_keys, segments, strict=True):
        if image_key not in attachments.pictures:
            attachments.pictures[image_key] = encode_jpeg(segment.image.pixels, quality=88)
    examples = Examples(photos=image_keys, masks=f"{key}/masks", centre=f"{key}/centre")
    masks = np.array([np.packbits(segment.to_mask(), axis=1) for segment in segments])
    attachments.arrays.update({examples.masks: masks, examples.centre: direction})
    return examples, compute_content_digest("".join(image_keys).encode() + masks.tobytes())


def draw_examples(
    attachments: Attachments,
    key: str,
    segments: Sequence[Segment],
    render_example: Callable[[Segment], tuple[np.ndarray, np.ndarray]],
    thumbnail_height: int,
) -> tuple[str, str]:
    """Store two thumbnail rows under `key`, and return the keys of the crops and of the outlines.

    `render_example` returns a segment's crop, and the mask to outline in its image.
    """
    # Eight crops of one image or group say little about the concept.
    indices = find_first_occurrences(segment.image.record.group_id for segment in segments)
    displayed = [segments[index] for index in indices[:THUMBNAILS_PER_ROW]]
    crops, masks = zip(*map(render_example, displayed), strict=True)
    overlays = [
        outline_mask(resize_to_height(segment.image.pixels, thumbnail_height), mask)
        for segment, mask in zip(displayed, masks, strict=True)
    ]
    resized_crops = [resize_to_height(crop, thumbnail_height) for crop in crops]
    attachments.pictures[f"{key}/patches"] = encode_jpeg(make_thumbnail_row(resized_crops))
    attachments.pictures[f"{key}/context"] = encode_jpeg(make_thumbnail_row(overlays))
    return f"{key}/patches", f"{key}/context"


def load_stored_image(result: StoredResult, key: str) -> DecodedImage:
    """Decode the image that `result` stores under `key`, which also becomes its name."""
    pixels = decode_jpeg(result.pictures[key])
    height, width = pixels.shape[:2]
    record = ImageRecord(pixels, key, digest=key.removeprefix(_IMAGE_KEY_PREFIX))
    return DecodedImage(record, pixels, (height, width), (0, 0, width, height))


def load_examples(
    result: StoredResult, concept: Concept, cache: dict[str, DecodedImage], rows: Iterable[int] | None = None
) -> list[Segment]:
    """Return the examples of a discovered `concept` at `rows`, by default all of them.

    `cache` holds the decoded images by key, so that concepts can reuse them.
    """
    examples = concept.examples
    assert examples is not None
    segments = []
    for row in range(len(examples.photos)) if rows is None else rows:
        if (key := examples.photos[row]) not in cache:
            cache[key] = load_stored_image(result, key)
        mask = np.unpackbits(result.arrays[examples.masks][row], axis=1, count=cache[key].size[1])
        segments.append(Segment.from_mask(cache[key], mask))
    return segments
