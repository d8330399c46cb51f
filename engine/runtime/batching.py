"""Batched inference with an automatically selected batch size."""

import itertools
import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...export.assembly import POSITION_WEIGHTS_INPUT
from ...export.errors import DeviceError
from .device import Device, DeviceMemoryError
from .device_array import DeviceArray
from .ops.transfers import download_array
from .session import Outputs, Session
from .threads import get_thread_count, map_parallel

logger = logging.getLogger(__name__)

# Maps (items, length) to the items' pixels, as a batch padded to `length` >= len(items) rows.
type Collator[Item] = Callable[[list[Item], int], np.ndarray | DeviceArray]
# Returns an item's weights over the model's positions, or None for the logits of the whole image.
type WeightGetter[Item] = Callable[[Item], np.ndarray | None]

# Image counts below which an optimized graph doesn't amortize its setup time: in a job that runs once, and
# in a call that may be repeated, whose batches are too small to benefit.
SHORT_JOB_THRESHOLD = 256
SHORT_CALL_THRESHOLD = 8

# A CPU core is fastest when the activations fit in its cache; a GPU needs much larger batches.
_CPU_BATCH_PIXELS = 2 * 224 * 224
_GPU_BATCH_PIXELS = 64 * 224 * 224  # each session has its own workspace, so more wouldn't fit in 8 GB
_MAX_BATCH_OUTPUT_BYTES = 128 * 2**20  # an early layer can output megabytes per image
_CPU_SHARD_COUNT = 4  # fixed, so that rounding doesn't depend on the core count
_GPU_PREFETCH_COUNT = 6
# Outputs of this many bytes per image are downloaded separately, which doesn't block the next run and
# skips the padding rows.
_LARGE_OUTPUT_BYTES = 2**16


@dataclass(frozen=True)
class Batch[Item]:
    """Items and their outputs, one row per item. `device_outputs` remain in device memory."""

    items: list[Item]
    outputs: Outputs
    device_outputs: dict[str, DeviceArray]


class Batcher:
    """Runs a stream of images through one session, in order, with several batches in flight."""

    def __init__(
        self,
        session: Session,
        device: Device,
        size: tuple[int, int],
        *,
        double_batch: bool = False,
        small_batch: bool = False,
    ) -> None:
        """Select a power-of-two batch size for images of `size` (height, width).

        `double_batch` doubles the CPU's pixel budget, which suits large weights or 8-bit activations.
        `small_batch` is for short calls on a GPU, whose default batch would be mostly padding.
        """
        self._session = session
        self.device = device
        self._image_shape = (*size, 3)
        self._position_count = session.input_shapes.get(POSITION_WEIGHTS_INPUT, [0])[-1]
        if device.is_cuda:
            max_pixels = _GPU_BATCH_PIXELS * (2 if device.float16 else 1)
            max_images = SHORT_CALL_THRESHOLD if small_batch else 512
        else:
            max_pixels, max_images = _CPU_BATCH_PIXELS * (2 if double_batch else 1), 16
        output_capacity = _MAX_BATCH_OUTPUT_BYTES // sum(session.output_bytes.values())
        capacity = max(min(max_pixels // (size[0] * size[1]), output_capacity, max_images), 1)
        output_bytes = session.output_bytes if device.is_cuda else {}
        self._large_outputs = [name for name, byte_count in output_bytes.items() if byte_count >= _LARGE_OUTPUT_BYTES]
        self.batch_size = 1 << (capacity.bit_length() - 1)

    def stream_outputs[Item](
        self,
        items: Iterable[Item],
        render: Callable[[Item], np.ndarray],
        get_target: Callable[[Item], int],
        dtype: str,
        get_weights: WeightGetter[Item] | None = None,
    ) -> Iterator[tuple[Item, Outputs]]:
        """Yield each item with its outputs, without a batch axis. `render` returns an item's pixels."""
        for batch in self.run_batches(items, self.create_collator(render, dtype), get_target, get_weights=get_weights):
            for row, item in enumerate(batch.items):
                yield item, {name: array[row] for name, array in batch.outputs.items()}

    def create_collator(self, render: Callable[[Any], np.ndarray], dtype: str = "uint8") -> Collator[Any]:
        """Return a collator that calls `render` on the host for each item and pads with the first image."""

        def collate_items(items: list[Any], length: int) -> np.ndarray:
            images = np.empty((length, *self._image_shape), dtype)
            for image, item in zip(images, items, strict=False):
                image[...] = render(item)
            images[len(items) :] = images[0]
            return images

        return collate_items

    def run_batches[Item](
        self,
        items: Iterable[Item],
        collate: Collator[Item],
        get_target: Callable[[Item], int] = lambda _: -1,
        *,
        get_weights: WeightGetter[Item] | None = None,
        device_outputs: Collection[str] = (),
        postprocess: Callable[[Batch[Item]], Batch[Item]] = lambda batch: batch,
    ) -> Iterator[Batch[Item]]:
        """Yield batches in order, halving the batch size whenever the device runs out of memory.

        The outputs named in `device_outputs` remain in device memory. `collate` and `postprocess`, which may
        store or reduce a batch's outputs, run in the worker threads. `get_weights` needs a weighted graph.
        """

        if get_weights is not None and not self._position_count:
            raise ValueError("get_weights needs a batcher that was opened with weighted=True.")

        def run_shard(shard: list[Item]) -> list[Batch[Item]]:
            completed: list[Batch[Item]] = []
            while shard:
                batch_size = self.batch_size
                try:
                    batch = self._run_batch(
                        shard[:batch_size], batch_size, collate, get_target, get_weights, device_outputs
                    )
                except DeviceMemoryError:
                    if batch_size == 1:
                        raise
                    self.batch_size = min(self.batch_size, batch_size // 2)
                    logger.info("Out of memory on %s: batch size reduced to %d", self.device, self.batch_size)
                else:
                    completed.append(postprocess(batch))
                    shard = shard[batch_size:]
            return completed

        prefetch_count = _GPU_PREFETCH_COUNT if self.device.is_cuda else 4 * get_thread_count()
        for batches in map_parallel(run_shard, self._shard_items(iter(items)), prefetch_count, self.device.gpu_index):
            yield from batches

    def _shard_items[Item](self, items: Iterator[Item]) -> Iterator[list[Item]]:
        """Yield lists of up to `batch_size` items. On a CPU, the remainder is split evenly across cores."""
        shard_count = 1 if self.device.is_cuda else _CPU_SHARD_COUNT
        while chunk := list(itertools.islice(items, shard_count * self.batch_size)):
            shard_size = -(-len(chunk) // shard_count)
            yield from (chunk[start : start + shard_size] for start in range(0, len(chunk), shard_size))

    def _run_batch[Item](
        self,
        items: list[Item],
        batch_size: int,
        collate: Collator[Item],
        get_target: Callable[[Item], int],
        get_weights: WeightGetter[Item] | None,
        device_outputs: Collection[str],
    ) -> Batch[Item]:
        # cuDNN replans every convolution whenever the shape changes, so GPU batches are padded to one shape.
        item_count, length = len(items), batch_size if self.device.is_cuda else len(items)
        targets = np.array([*map(get_target, items), *[-1] * (length - item_count)], np.int64)
        feeds = {"photos": collate(items, length), "target": targets}
        if self._position_count:
            feeds[POSITION_WEIGHTS_INPUT] = rows = np.zeros((length, self._position_count), np.float32)
            for row, weights in zip(rows, map(get_weights, items) if get_weights else (), strict=False):
                row[...] = 0 if weights is None else weights
        destinations = dict.fromkeys([*device_outputs, *self._large_outputs])
        host_arrays, device_arrays = self._session.execute(feeds, destinations)
        downloaded = {
            name: download_array(device_arrays[name][:item_count])
            for name in self._large_outputs
            if name not in device_outputs
        }
        outputs = {name: array[:item_count] for name, array in host_arrays.items()} | downloaded
        if self.device.float16 and not all(np.isfinite(array).all() for array in outputs.values()):
            raise DeviceError(f'The model overflows in float16 on {self.device}. Use `precision="fp32"`.')
        return Batch(items, outputs, {name: device_arrays[name][:item_count] for name in device_outputs})
