"""ACE's stitching test. A model that accepts collages of concept examples ignores their spatial arrangement."""

from collections.abc import Sequence

import cv2
import numpy as np

from ..context.run_context import RunContext
from ..features.segmentation import Segment
from ..visualization.thumbnails import (
    THUMBNAIL_SIZE,
    THUMBNAILS_PER_ROW,
    encode_jpeg,
    make_thumbnail_row,
    resize_to_height,
)
from .logits import compute_logits

_MAX_CONCEPTS = 4
_SEGMENTS_PER_CONCEPT = 8


def evaluate_stitching(
    context: RunContext, class_index: int, examples: Sequence[Sequence[Segment]], fill: float, collage_count: int
) -> tuple[list[bool], bytes]:
    """Classify collages of the top concepts' `examples`, pasted at random positions on the gray level `fill`.

    Return whether each collage is classified as `class_index`, and a JPEG row of thumbnails.
    """
    model = context.model
    height, width = model.preprocessing.size

    def render_collage(collage_index: int) -> np.ndarray:
        rng = context.create_rng("stitching", class_index, collage_index)
        segments = [
            concept_examples[index]
            for concept_examples in examples[:_MAX_CONCEPTS]
            for index in rng.integers(len(concept_examples), size=_SEGMENTS_PER_CONCEPT)
        ]
        canvas = np.full((height, width, 3), round(fill), np.uint8)
        for index in rng.permutation(len(segments)):
            pixels, mask = segments[index].crop_to_box()
            crop_height, crop_width = mask.shape
            y, x = rng.integers(height - crop_height + 1), rng.integers(width - crop_width + 1)
            cv2.copyTo(pixels, mask.view(np.uint8), canvas[y : y + crop_height, x : x + crop_width])
        return canvas

    stage = "stitching", model.classes.get_name(class_index)
    logits = compute_logits(context, range(collage_count), render_collage, stage)
    thumbnails = [resize_to_height(render_collage(index), THUMBNAIL_SIZE) for index in range(THUMBNAILS_PER_ROW)]
    return list(map(model.get_target(class_index).is_correct, logits)), encode_jpeg(make_thumbnail_row(thumbnails))
