"""Partition an image's pixels by the set of masks that contain them."""

import numpy as np

from .compilation import kernel


def partition_by_masks(masks: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the part IDs `[pixels]`, the membership matrix `[masks, parts]` and the areas `[parts]`.

    `masks` is boolean `[masks, pixels]`. Two pixels are in the same part if the same masks contain them.
    """
    # Run-length encode: runs of pixels with equal membership are far fewer than pixels.
    is_boundary = np.zeros(masks.shape[1] + 1, bool)
    _mark_run_boundaries(masks, is_boundary)
    boundaries = np.flatnonzero(is_boundary)
    part_ids, lengths = np.zeros(len(boundaries) - 1, np.int32), np.diff(boundaries)
    part_pixels = np.empty(_label_runs(masks, boundaries, part_ids, np.empty(2 * len(part_ids), np.int32)), np.intp)
    part_pixels[part_ids] = boundaries[:-1]
    return part_ids.repeat(lengths), masks[:, part_pixels], np.bincount(part_ids, lengths).astype(np.int64)


@kernel
def _mark_run_boundaries(masks: np.ndarray, is_boundary: np.ndarray) -> None:
    is_boundary[0] = is_boundary[-1] = True
    for mask in range(len(masks)):
        for pixel in range(1, masks.shape[1]):
            is_boundary[pixel] |= masks[mask, pixel] != masks[mask, pixel - 1]


@kernel
def _label_runs(masks: np.ndarray, starts: np.ndarray, part_ids: np.ndarray, new_ids: np.ndarray) -> int:
    """Fill `part_ids` for the runs at `starts` by partition refinement, mask by mask. Return the part count."""
    part_count = 1
    for mask in range(len(masks)):
        for key in range(2 * part_count):
            new_ids[key] = -1
        part_count = 0
        for run in range(len(part_ids)):
            key = 2 * part_ids[run] + masks[mask, starts[run]]
            if new_ids[key] < 0:
                new_ids[key], part_count = part_count, part_count + 1
            part_ids[run] = new_ids[key]
    return part_count
