"""Prototypes of a region concept: small segments around its score peaks, so that a small mark fills its crop."""

from collections.abc import Callable, Sequence
from itertools import islice

import cv2
import numpy as np

from ...export.grid_geometry import GridGeometry
from ..data.decoding import DecodedImage
from ..data.splits import interleave
from ..features.segmentation import Segment
from ..visualization.thumbnails import fade_background

_PROTOTYPE_FRACTION = 0.15  # of a concept's feature-map positions, which are candidate peaks
_MIN_RELATIVE_SCORE = 0.75  # fraction of the score at a prototype's peak
_MAX_PEAK_DISTANCE = 0.2  # fraction of the image's side; a long band of background would frame the object
_MIN_CROP_FRACTION = 0.25  # of the image's side


def select_prototypes(
    images: Sequence[DecodedImage],
    scores: np.ndarray,
    is_member: np.ndarray,
    get_mask: Callable[[int], np.ndarray],
    geometry: GridGeometry,
    max_count: int,
) -> list[Segment]:
    """Return up to `max_count` segments around the highest `scores`, from as many of `images` as have a peak.

    `scores` is `[images, h, w]`, and `is_member` marks the concept's positions in it. `get_mask` returns the
    concept's pixel mask in the image at an index.
    """
    candidate_count = max(int(_PROTOTYPE_FRACTION * is_member.sum()), max_count)
    top_indices = np.lexsort([-scores.ravel(), ~is_member.ravel()])[:candidate_count]
    image_indices, rows, columns = np.unravel_index(top_indices, scores.shape)
    size = images[0].pixels.shape[:2]
    y_centers, x_centers = geometry.compute_centers(size)
    prototypes = []
    ranks = interleave(np.flatnonzero(image_indices == index) for index in dict.fromkeys(image_indices))
    for rank in islice(ranks, max_count):
        image_index, peak = image_indices[rank], (y_centers[rows[rank]], x_centers[columns[rank]])
        heatmap = geometry.upsample_maps(scores[image_index], size)
        mask = (heatmap >= _MIN_RELATIVE_SCORE * heatmap[peak]) & get_mask(image_index)
        mask &= np.outer(
            *(np.abs(np.arange(n) - center) <= _MAX_PEAK_DISTANCE * n for center, n in zip(peak, size, strict=True))
        )
        mask[peak] = True
        components = cv2.connectedComponents(mask.view(np.uint8))[1]
        prototypes.append(Segment.from_mask(images[image_index], components == components[peak]))
    return prototypes


def crop_prototype(prototype: Segment, concept_mask: np.ndarray) -> np.ndarray:
    """Return a crop around `prototype` with its image's aspect ratio and size, faded outside `concept_mask`."""
    corners, size = np.reshape(prototype.box, (2, 2)), np.array(concept_mask.shape)
    window = np.ceil(size * np.clip(np.max((corners[1] - corners[0]) / size), _MIN_CROP_FRACTION, 1)).astype(int)
    top, left = np.clip((corners.sum(axis=0) - window) // 2, 0, size - window)
    crop = fade_background(prototype.image.pixels, concept_mask)[top : top + window[0], left : left + window[1]]
    return cv2.resize(crop, concept_mask.shape[::-1], interpolation=cv2.INTER_CUBIC)
