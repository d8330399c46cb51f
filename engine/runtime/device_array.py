"""Arrays that remain in device memory between graph runs."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import onnxruntime as ort
from numpy.typing import DTypeLike

from .device import Device


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """A contiguous array at `address`, which `owner` keeps alive. Only a session can read or write it."""

    owner: object
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype
    device: Device

    @classmethod
    def from_ort_value(cls, value: ort.OrtValue, device: Device) -> Self:
        """Wrap the tensor `value`, which is on `device`, without a copy."""
        type_name = value.data_type().removeprefix("tensor(").removesuffix(")")
        dtype = np.dtype("float32" if type_name == "float" else type_name)
        return cls(value, value.data_ptr(), tuple(value.shape()), dtype, device)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Self:
        """Return a view of consecutive `rows`."""
        indices, row_shape = range(len(self))[rows], self.shape[1:]
        offset = indices.start * math.prod(row_shape) * self.dtype.itemsize
        return replace(self, address=self.address + offset, shape=(len(indices), *row_shape))

    def flatten_rows(self) -> Self:
        """Return a 2-D view in which each row is one vector."""
        return replace(self, shape=(len(self), math.prod(self.shape[1:])))

    def view_as(self, shape: tuple[int, ...], dtype: DTypeLike) -> Self:
        """Return a view of the same bytes with `shape` and `dtype`."""
        return replace(self, shape=shape, dtype=np.dtype(dtype))
