"""Compositing of masked parts of one image onto another on the device. Images and masks are uploaded once."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from ...kernels.mask_partition import partition_by_masks
from ..runtime.device import Device
from ..runtime.device_array import DeviceArray
from ..runtime.ops.composites import CompositeOp


@dataclass(frozen=True, eq=False)
class MaskPartition:
    """A partition of an image along its masks' boundaries, so that any union of masks is a small set of parts."""

    part_ids: np.ndarray
    """Each pixel's part, `[height * width]`."""
    membership: np.ndarray
    """Whether each mask contains each part, `[masks, parts]`."""
    areas: np.ndarray
    """Each part's area in pixels."""

    @classmethod
    def from_masks(cls, masks: np.ndarray) -> Self:
        """Partition an image by boolean `[masks, height, width]` `masks`, which may overlap."""
        part_ids, membership, areas = partition_by_masks(np.ascontiguousarray(masks).reshape(len(masks), -1))
        return cls(part_ids.astype(np.uint8) if len(areas) <= 256 else part_ids, membership, areas)

    def find_nonempty_masks(self) -> np.ndarray:
        """Return the indices of the masks that contain at least one pixel."""
        return np.flatnonzero(self.membership.any(axis=1))

    def compute_union(self, mask_indices: Collection[int]) -> np.ndarray:
        """Return whether each part lies in any of the masks at `mask_indices`."""
        return np.logical_or.reduce(self.membership[list(mask_indices)])


class Composite(NamedTuple):
    """The parts of `foreground` that the boolean `visible_parts` selects from `partition`, over `background`.

    With `position_weights`, the model's logits for it are those of one object.
    """

    foreground: np.ndarray
    background: np.ndarray
    partition: MaskPartition
    visible_parts: np.ndarray
    position_weights: np.ndarray | None = None

    def to_pixels(self) -> np.ndarray:
        """Render the composite on the host, as `Compositor` does on a device."""
        is_visible = self.visible_parts[self.partition.part_ids].reshape(*self.foreground.shape[:2], 1)
        return np.where(is_visible, self.foreground, self.background)


class Compositor:
    """Renders batches of `composites` on `device`. Their images must have equal sizes, and are resized to `size`."""

    def __init__(self, composites: Sequence[Composite], size: tuple[int, int], device: Device) -> None:
        foregrounds, backgrounds, partitions, visible_parts, _ = zip(*composites, strict=True)
        part_maps = [partition.part_ids for partition in partitions]
        self._op = CompositeOp(foregrounds, backgrounds, part_maps, visible_parts, size, device)

    def __call__(self, indices: list[int], batch_size: int) -> DeviceArray:
        """Return the composites at `indices` as a uint8 batch, padded to `batch_size` with the first."""
        return self._op.render_batch(indices, batch_size)
