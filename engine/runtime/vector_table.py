"""Tables of high-dimensional vectors, with blocked inner products on the device."""

import contextlib
import io
import itertools
import tempfile
import threading
import weakref
from pathlib import Path
from typing import Literal

import numpy as np

from .device import CPU, Device, DeviceMemoryError
from .device_array import DeviceArray
from .ops.row_inner_products import ColumnBlock, RowInnerProductOp
from .ops.table_copy import copy_columns
from .ops.transfers import allocate_array, upload_array
from .threads import map_on_device

_CPU_BLOCK_COLUMNS = 4096  # a sum of this many 8-bit products fits in 32 bits
_GPU_BLOCK_COLUMNS = 32_768
_MAX_DEVICE_BYTES = 400 * 2**20
_BUFFER_BYTES = 32 * 2**20
_PANEL_ROWS = 192


class VectorTable:
    """Up to `capacity` flattened activations, as float32 or uint8, in device memory.

    A large table spills, in column blocks, to an anonymous file in `spill_directory`, which is deleted with
    the table or the process. If `spill_directory` is None, it spills to host memory.
    """

    def __init__(
        self,
        capacity: int,
        column_count: int,
        device: Device,
        spill_directory: Path | None = None,
        dtype: Literal["float32", "uint8"] = "float32",
    ) -> None:
        self._device, self._capacity, self._dtype = device.full_precision, capacity, np.dtype(dtype)
        block_count = -(-column_count // (_GPU_BLOCK_COLUMNS if device.is_cuda else _CPU_BLOCK_COLUMNS))
        self._block_edges = [column_count * index // block_count for index in range(block_count + 1)]
        self._row_count = self._flushed_count = 0
        self._file_lock = threading.Lock()
        self._rows, row_bytes = None, column_count * self._dtype.itemsize
        if capacity * row_bytes <= _MAX_DEVICE_BYTES:
            with contextlib.suppress(DeviceMemoryError):
                self._rows = allocate_array((max(capacity, 1), column_count), dtype, self._device)
                return
        if spill_directory is not None:
            spill_directory.mkdir(parents=True, exist_ok=True)
        self._file = io.BytesIO() if spill_directory is None else tempfile.TemporaryFile(dir=spill_directory)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._buffer = np.empty((min(max(_BUFFER_BYTES // row_bytes, 1), capacity), column_count), dtype)

    def __len__(self) -> int:
        return self._row_count

    def extend(self, batch: DeviceArray, first_column: int = 0, *, normalize: bool = False) -> None:
        """Append `batch`'s flattened rows, from `first_column` on. `normalize` scales them to unit norm."""
        if self._row_count + len(batch) > self._capacity:
            raise ValueError("The table is full.")
        batch = batch.flatten_rows()
        while len(batch):
            if self._rows is not None:
                destination = self._rows[self._row_count :][: len(batch)]
            else:
                if self._row_count - self._flushed_count == len(self._buffer):
                    self._flush_buffer()
                destination = upload_array(self._buffer[self._row_count - self._flushed_count :][: len(batch)], CPU)
            copy_columns(batch[: len(destination)], first_column, destination, self._device, normalize=normalize)
            self._row_count, batch = self._row_count + len(destination), batch[len(destination) :]

    def compute_products(self, other: VectorTable) -> np.ndarray:
        """Return the float64 inner products with the rows of `other`, shape (len(self), len(other))."""
        if other is not self:
            return self._accumulate_products(other, [(range(len(self)), range(len(other)))])[0]
        # The matrix is symmetric, so panels that end at the diagonal save nearly half of the work.
        edges = [*range(0, len(self), _PANEL_ROWS), len(self)]
        pairs = [(range(stop), range(start, stop)) for start, stop in itertools.pairwise(edges)]
        upper = np.zeros((len(self), len(self)))
        for (_, columns), panel in zip(pairs, self._accumulate_products(self, pairs), strict=True):
            upper[: columns.stop, columns.start : columns.stop] = panel
        return np.triu(upper) + np.triu(upper, 1).T

    def compute_grams(self, groups: list[range]) -> list[np.ndarray]:
        """Return the Gram matrix of each row range in `groups`."""
        return self._accumulate_products(self, [(rows, rows) for rows in groups])

    def _accumulate_products(self, other: VectorTable, pairs: list[tuple[range, range]]) -> list[np.ndarray]:
        """Return the inner products for each (rows of `self`, rows of `other`) in `pairs`."""
        totals = [np.zeros((len(a), len(b))) for a, b in pairs]
        if not (len(self) and len(other)):
            return totals
        needs_slice = self._rows is not None, other._rows is not None  # a spilled block is loaded on its own
        op = RowInnerProductOp((self._dtype, other._dtype), needs_slice, self._device)
        self._flush_buffer()
        other._flush_buffer()

        def multiply_block(block_index: int) -> list[np.ndarray]:
            block = self._load_block(block_index)
            return op.multiply_rows(block, block if other is self else other._load_block(block_index), pairs)

        for block_products in map_on_device(multiply_block, range(len(self._block_edges) - 1), self._device.gpu_index):
            for total, product in zip(totals, block_products, strict=True):
                total += product
        return totals

    def _flush_buffer(self) -> None:
        if self._rows is None and self._row_count > self._flushed_count:
            for start, stop in itertools.pairwise(self._block_edges):
                self._file.seek(self._dtype.itemsize * (start * self._capacity + self._flushed_count * (stop - start)))
                self._file.write(self._buffer[: self._row_count - self._flushed_count, start:stop].copy().data)
            self._flushed_count = self._row_count

    def _load_block(self, block_index: int) -> ColumnBlock:
        """Return the columns of block `block_index`, uploading them if the table has spilled."""
        start, stop = self._block_edges[block_index : block_index + 2]
        if self._rows is not None:
            return ColumnBlock(self._rows, start, stop)
        columns = np.empty((self._row_count, stop - start), self._dtype)
        with self._file_lock:
            self._file.seek(self._dtype.itemsize * start * self._capacity)
            self._file.readinto(columns.data)
        return ColumnBlock(upload_array(columns, self._device), 0, stop - start)
