"""Serialization of a discovery: the bank, and each concept's examples, feature-map masks and thumbnails."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..data.decoding import DecodedImage
from ..features.segmentation import Segment
from ..results.archive import Attachments
from ..results.concepts import NO_CONCEPT, Examples, StoredImage
from ..runtime.threads import map_parallel
from ..visualization.thumbnails import (
    THUMBNAIL_SIZE,
    THUMBNAILS_PER_ROW,
    encode_jpeg,
    get_thumbnail_size,
    make_thumbnail_row,
    overlay_rank_colors,
    resize_to_height,
)
from .bank import Discovery
from .examples import draw_examples, get_image_key, save_examples


class StoredExamples(NamedTuple):
    """One concept's examples, and the keys of their thumbnail rows."""

    record: Examples
    fingerprint: str
    crops_key: str
    outlines_key: str


@dataclass(frozen=True)
class StoredDiscovery:
    """The keys of what was stored. `grid_masks` is boolean, shape (image_count, concept_count, h, w)."""

    concepts: list[StoredExamples]
    images: list[StoredImage]
    grid_masks: np.ndarray
    border_ratios: list[float | None]
    bank_key: str
    grid_masks_key: str
    regions_key: str
    map_key: str | None


def get_presence_key(bank_key: str | None) -> str:
    """Return the key in a result's `arrays` of the presence test of the bank `bank_key`."""
    return f"{bank_key}-thresholds"


def save_discovery(
    attachments: Attachments, key: str, discovery: Discovery, images: Sequence[DecodedImage]
) -> StoredDiscovery:
    """Store `discovery`, which was made on `images`, under `key` in `attachments`."""
    bank = discovery.bank

    def save_concept(rank: int) -> StoredExamples:
        def render_example(example: Segment) -> tuple[np.ndarray, np.ndarray]:
            return bank.render_example(example, lambda: discovery.get_masks(images.index(example.image))[rank])

        concept_key, examples = f"{key}/{rank + 1}", discovery.examples[rank]
        return StoredExamples(
            *save_examples(attachments, concept_key, examples, bank.extractor.directions[rank]),
            *draw_examples(attachments, concept_key, examples, render_example, get_thumbnail_size(rank)),
        )

    concepts = list(map_parallel(save_concept, range(len(discovery.examples))))
    geometry = bank.embedder.layer.geometry

    def encode_masks(image_index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the concepts' coverage of the feature map, each pixel's lowest rank, and their `_measure_extents`."""
        masks = discovery.get_masks(image_index)
        rank_map = np.full(masks.shape[1:], NO_CONCEPT, np.uint8)
        for rank in reversed(range(len(masks))):
            np.copyto(rank_map, np.uint8(rank), where=masks[rank])
        return geometry.downsample_masks(masks), rank_map, _measure_extents(masks, images[image_index].placement)

    coverage, rank_maps, extents = map(np.array, zip(*map_parallel(encode_masks, range(len(images))), strict=True))
    # The threshold is relative, so that a concept smaller than one feature-map position still gets some.
    grid_masks = coverage > coverage.max(axis=(0, 2, 3), keepdims=True) / 2
    bank_key, grid_masks_key, regions_key = (f"{key}/{name}" for name in ("bank", "cells", "regions"))
    image_keys = [get_image_key(image.record) for image in images]
    stored_indices = [index for index, image_key in enumerate(image_keys) if image_key in attachments.pictures]
    attachments.arrays[regions_key] = rank_maps[stored_indices]
    attachments.arrays.update({f"{bank_key}/{name}": array for name, array in bank.extractor.parameters.items()})
    if discovery.presence:
        attachments.arrays[get_presence_key(bank_key)] = discovery.presence.to_array()
    attachments.arrays[grid_masks_key] = np.packbits(grid_masks, axis=3)
    attachments.arrays[f"{grid_masks_key}/photos"] = np.array([image.record.digest for image in images])
    if map_key := None if bank.extractor.uses_segments else f"{key}/map":
        thumbnails = [resize_to_height(image.pixels, THUMBNAIL_SIZE) for image in images[:THUMBNAILS_PER_ROW]]
        overlays = [overlay_rank_colors(thumbnail, discovery.get_masks(i)) for i, thumbnail in enumerate(thumbnails)]
        attachments.pictures[map_key] = encode_jpeg(np.vstack(list(map(make_thumbnail_row, (thumbnails, overlays)))))
    stored_images = [StoredImage(picture=image_keys[index]) for index in stored_indices]
    ratios = [None if not area else float(border / area) for border, area in extents.sum(axis=0).T]
    return StoredDiscovery(concepts, stored_images, grid_masks, ratios, bank_key, grid_masks_key, regions_key, map_key)


def _measure_extents(masks: np.ndarray, placement: tuple[int, int, int, int]) -> np.ndarray:
    """Return each mask's fraction of the image's outermost pixels and of all its pixels, shape (2, mask_count)."""
    left, top, right, bottom = np.maximum(placement, 0)
    masks = masks[:, top:bottom, left:right]  # padding is not part of the image
    border = np.hstack([masks[:, 0], masks[:, -1], masks[:, :, 0], masks[:, :, -1]])
    return np.array([border.mean(axis=1), [np.count_nonzero(mask) / mask.size for mask in masks]])
