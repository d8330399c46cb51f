"""On-device rendering of segment patches from images and label maps that are uploaded once."""

from collections.abc import Sequence

from ..runtime.device import Device
from ..runtime.device_array import DeviceArray
from ..runtime.ops.patches import PatchOp
from .segmentation import Segment


class PatchRenderer:
    """Renders batches of `Segment.render_patch` for any of `segments`, to within one gray level."""

    def __init__(self, segments: Sequence[Segment], fill: float, size: tuple[int, int], device: Device) -> None:
        self._segment_indices = {segment: index for index, segment in enumerate(segments)}
        fields = ((segment.image.pixels, segment.label_map, segment.label, segment.box) for segment in segments)
        images, label_maps, labels, boxes = zip(*fields, strict=True)
        self._op = PatchOp(images, label_maps, labels, boxes, fill, size, device)

    def __call__(self, segments: list[Segment], batch_size: int) -> DeviceArray:
        """Return uint8 patches of shape (batch_size, height, width, 3), padded with the first segment."""
        return self._op.render_batch([self._segment_indices[segment] for segment in segments], batch_size)
