"""Adapters for PyTorch datasets, data loaders and tensors, duck-typed so that torch is not a dependency."""

import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ...export.errors import InputError

ImageEntry = tuple[object, object | None, str | None]
"""An image, its class name or class index, and its group."""

_DATASET_LOCK = threading.RLock()  # datasets are designed for multiprocessing and may share a file handle
_RANGE_TOLERANCE = 1e-3


class Dataset(Protocol):
    """A map-style dataset."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


@dataclass(frozen=True)
class DatasetItem:
    """A lazy reference to the image at `index` in `dataset`, which is loaded on every access."""

    dataset: Any
    index: int

    def fetch_image(self) -> Any:
        with _DATASET_LOCK:
            return parse_entry(self.dataset[self.index])[0]


def is_tensor(value: object) -> bool:
    return hasattr(value, "detach") and hasattr(value, "ndim")


def is_dataset(value: object) -> bool:
    """Return whether `value` is a map-style dataset or a data loader."""
    is_map_style = hasattr(value, "__getitem__") and hasattr(value, "__len__") and not hasattr(value, "__iter__")
    return is_map_style or hasattr(value, "batch_sampler")


def unwrap_tensor(value: Any) -> Any:
    """Convert a tensor or one-element array to a Python number or list; return other values unchanged."""
    is_unwrappable = is_tensor(value) or (isinstance(value, np.ndarray) and value.size == 1)
    return value.squeeze().tolist() if is_unwrappable else value


def parse_entry(item: object) -> ImageEntry:
    """Convert `item`, an image or (image, label[, group]), to an `ImageEntry`."""
    if isinstance(item, tuple | list) and 1 <= len(item) <= 3:
        image, label, group = (*item, None, None)[:3]
        return image, unwrap_tensor(label), None if group is None else str(unwrap_tensor(group))
    return item, None, None


def convert_tensor_to_pixels(tensor: Any, name: str) -> np.ndarray:
    """Convert a (channels, height, width) `tensor` to a channels-last array; floats in [0, 1] become uint8."""
    values = tensor.detach().cpu()
    values = (values.float() if values.is_floating_point() else values).numpy()
    if values.dtype.kind == "f":
        if not np.isfinite(values).all():
            raise InputError(f"The tensor of {name} holds NaN or infinite values. Check the transform that made it.")
        if not -_RANGE_TOLERANCE <= values.min() <= values.max() <= 1 + _RANGE_TOLERANCE:
            raise InputError(
                f"The values of {name} range from {values.min():.3g} to {values.max():.3g}, outside 0 to 1, so "
                "it seems to be normalized. Its original colors are needed to segment and display concepts, and "
                "the model applies `mean` and `std` itself. Take Normalize out of the transform."
            )
        values = np.rint(values * 255).astype(np.uint8)
    return np.moveaxis(values, 0, -1) if values.ndim == 3 and len(values) in (1, 3, 4) else values


def iter_dataset_entries(source: Any) -> Iterator[ImageEntry]:
    """Yield the entries of a dataset or data loader. Images of a map-style dataset are not kept in memory."""
    indices: Sequence[int] | None = None
    if hasattr(source, "batch_sampler"):
        sampler, source = getattr(source.batch_sampler, "sampler", source.sampler), source.dataset
        indices = sampler if hasattr(sampler, "__getitem__") else getattr(sampler, "indices", None)
        if hasattr(source, "__iter__"):
            yield from map(parse_entry, source)
            return
    for index in range(len(source)) if indices is None else indices:
        yield _get_entry(source, int(index))


def _get_entry(dataset: Any, index: int) -> ImageEntry:
    if type(dataset).__name__ == "Subset":  # exact class name, since a subclass may override item access
        return _get_entry(dataset.dataset, int(dataset.indices[index]))
    remaps_labels = getattr(dataset, "target_transform", None) is not None
    if type(dataset).__name__ == "ImageFolder" and not remaps_labels:  # its labels need no image decoding
        (image, label), group = dataset.samples[index], None
        is_file = dataset.transform is None
    else:
        image, label, group = parse_entry(dataset[index])
        is_file = isinstance(image, str | os.PathLike)
    # A dataset's class indices (by sorted directory name, for example) may differ from the model's.
    if hasattr(dataset, "class_to_idx") and not remaps_labels and isinstance(label, int):
        label = dataset.classes[label]
    return image if is_file else DatasetItem(dataset, index), label, group
