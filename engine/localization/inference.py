"""One inference pass with a concept's probe. Only a coarse heatmap and a record are retained per image."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from ...export import Layer
from ...export.errors import InputError
from ...export.grid_geometry import GridGeometry
from ..context.pipeline_context import PipelineContext
from ..data.annotation import Size
from ..data.decoding import DecodedImage
from ..data.image_record import ImageRecord, compute_content_digest
from ..metrics.localization import (
    HEATMAP_THRESHOLD,
    compute_enclosing_box,
    compute_saliency_agreement,
    find_component_boxes,
    find_peak,
)
from ..neurons.discriminant import LinearProbes
from ..neurons.salient_regions import compute_saliency_map
from ..results.neurons import LocalizedImage
from ..runtime.batching import SHORT_JOB_THRESHOLD, Outputs
from ..runtime.saliency import stream_saliency
from ..runtime.threads import map_parallel
from .heatmaps import compute_box_scale, compute_input_box, limit_size, upsample_map

MAX_MASK_SIDE = 1024  # a larger image's regions are extracted at this size; the feature map is far coarser

_MAX_COMPARISON_SIDE = 224
_MAX_BOXES = 100


@dataclass(frozen=True)
class ImageLocalization:
    """A probe's output for one image."""

    image: ImageRecord
    digest: str
    heatmap: NDArray[np.float32]  # probabilities, at the feature map's resolution
    peak_log_odds: float  # the probabilities saturate
    geometry: GridGeometry
    record: LocalizedImage
    saliency_agreement: tuple[bool, float, float] | None  # pointing game hit, Spearman correlation, SSIM

    def upsample_heatmap(self, size: Size) -> NDArray[np.float32]:
        """Return the heatmap over the whole image, with shape `size`."""
        return upsample_map(self.heatmap, self.geometry, self.record.seen, self.record.size, size)


def localize_images(
    context: PipelineContext,
    images: Sequence[ImageRecord],
    layer: Layer,
    probe: LinearProbes,
    saliency: tuple[str, str] | None = None,
) -> list[ImageLocalization]:
    """Apply one concept's `probe` to `images` at `layer`.

    `saliency` is the (method, aggregation) of the saliency maps to compare the heatmaps with.
    """

    def localize_image(item: tuple[DecodedImage, Outputs]) -> ImageLocalization:
        image, outputs = item
        logits = probe.compute_logits(outputs[f"grid:{layer.name}"].transpose(1, 2, 0))[..., 0].astype(np.float64)
        heatmap, scores = expit(logits).astype(np.float32), None
        if saliency is not None:
            maps = heatmap, compute_saliency_map(layer, outputs[f"saliency:{layer.name}"], saliency[1])
            size = limit_size((image.pixels.shape[0], image.pixels.shape[1]), _MAX_COMPARISON_SIDE)
            upsampled = (layer.geometry.upsample_maps(values, size).astype(np.float32) for values in maps)
            scores = compute_saliency_agreement(*upsampled)
        digest = compute_content_digest(image.record.read_content())
        record = _build_record(image, logits, heatmap, layer.geometry)
        return ImageLocalization(image.record, digest, heatmap, float(logits.max()), layer.geometry, record, scores)

    stream = stream_saliency(
        context.model,
        context.images.decode_images(images),
        {} if saliency is None else {layer.name: saliency[0]},
        lambda image: image.pixels,
        lambda _: -1,
        outputs=[f"grid:{layer.name}"],
        use_target_seed=True,
        seed=context.seed,
        quick_start=len(images) < SHORT_JOB_THRESHOLD,
    )
    localizations = list(context.track_items("locating", map_parallel(localize_image, stream), total=len(images)))
    if not localizations:
        raise context.images.make_unreadable_error()
    return localizations


def _build_record(
    image: DecodedImage, logits: NDArray[np.float64], heatmap: NDArray[np.float32], geometry: GridGeometry
) -> LocalizedImage:
    """Return the peak and the bounding boxes of `heatmap`, in the original image's pixels."""
    if not np.isfinite(logits).all():
        raise InputError(f"The model's activations for {image.record.name} aren't finite numbers.")
    size, input_box, mask_size = image.size, compute_input_box(image), limit_size(image.size, MAX_MASK_SIDE)
    upsampled, scale = upsample_map(heatmap, geometry, input_box, size, mask_size), compute_box_scale(mask_size, size)
    mask = upsampled > HEATMAP_THRESHOLD
    peak, enclosing = find_peak(upsampled), compute_enclosing_box(mask)
    return LocalizedImage(
        path=image.record.name,
        size=size,
        seen=input_box,
        peak=expit(logits.max()),
        point=None if peak is None else ((np.array(peak[::-1]) + 0.5) * scale[:2]).round(1).tolist(),
        highlighted=float(mask.mean()),
        boxes=(find_component_boxes(mask)[:_MAX_BOXES] * scale).round(1).tolist(),
        enclosing_box=None if enclosing is None else (enclosing * scale).round(1).tolist(),
    )
