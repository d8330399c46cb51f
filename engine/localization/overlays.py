"""Thumbnails of images with their heatmaps and bounding boxes."""

from collections.abc import Sequence

import numpy as np

from ..context.pipeline_context import PipelineContext
from ..data.ground_truth import AnnotationSet
from ..visualization import thumbnails
from .evaluation import load_scaled_annotation
from .heatmaps import compute_box_scale, limit_size, warp_to_original
from .inference import ImageLocalization

_MAX_THUMBNAILS, _THUMBNAIL_SIDE = 36, 260


def draw_overlays(
    context: PipelineContext,
    localizations: Sequence[ImageLocalization],
    ground_truth: AnnotationSet | None,
    objects: Sequence[str],
) -> None:
    """Store thumbnails with heatmaps and boxes for a sample of `localizations`.

    Scored images come first. The sample is otherwise ordered by content hash, so it doesn't favor successes.
    """
    sample = sorted(localizations, key=lambda item: (item.record.pointed is None, item.digest))[:_MAX_THUMBNAILS]
    by_image = {localization.image: localization for localization in sample}
    for image in context.track_items("drawing", context.images.decode_images(by_image), total=len(by_image)):
        localization, size = by_image[image.record], limit_size(image.size, _THUMBNAIL_SIDE, enlarge=True)
        overlay = thumbnails.overlay_heatmap(warp_to_original(image, size), localization.upsample_heatmap(size))
        annotation = None if ground_truth is None else load_scaled_annotation(localization, ground_truth, objects, size)
        if annotation:
            overlay = thumbnails.draw_boxes(overlay, annotation.boxes.tolist(), thumbnails.GREEN)
        boxes = np.reshape(localization.record.boxes[:1], (-1, 4)) * compute_box_scale(image.size, size)
        localization.record.picture = key = f"localization/{list(by_image).index(image.record)}"
        context.result.thumbnails[key] = thumbnails.encode_jpeg(thumbnails.draw_boxes(overlay, boxes.tolist()))
