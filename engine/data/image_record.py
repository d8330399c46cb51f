"""Records of images that have not been decoded yet."""

import hashlib
import os
import stat
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ...export.errors import InputError
from .datasets import DatasetItem, convert_tensor_to_pixels, is_tensor

ImageContent = bytes | Image.Image | np.ndarray
ImageLike = str | os.PathLike[str] | ImageContent

MAX_FILE_BYTES = 256 * 2**20


class UnreadableImageError(InputError):
    """An image can't be decoded. Analyses skip and list the image; `Model`'s methods propagate the error."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"Can't read {name}: {reason}.")
        self.name, self.reason = name, reason


@dataclass(frozen=True, eq=False, slots=True)
class ImageRecord:
    """An undecoded image and its metadata. Images of one `group` are never assigned to different splits.

    An image with several labels has one record for each `class_index`, and `class_indices` holds all of them. It is
    empty for an image with no label. `target_values` are the true outputs of a regressor, NaN where unknown.

    `digest` is the content hash, and `merged_group_id` is shared by dependent images: those of one `group`, copies
    and near-duplicates. Both are empty until `ImageLoader.identify_images` has read the image.
    """

    source: Path | ImageContent | DatasetItem
    name: str
    class_index: int | None = None
    group: str | None = None
    digest: str = ""
    merged_group_id: str = ""
    label_set: frozenset[int] | None = None
    """The labels for a multi-label model; None for any other."""
    target_values: tuple[float, ...] | None = None
    uses_patient_id: bool = True
    """Whether a DICOM file's PatientID stands in for a missing `group`."""

    @classmethod
    def from_source(
        cls, source: object, index: int, class_index: int | None = None, group: str | None = None
    ) -> ImageRecord:
        """Create a record for `source`. A file is named by its path, an in-memory image by `index`."""
        if isinstance(source, str | os.PathLike):
            # File names need not be valid Unicode, but stored and displayed names must be.
            name = os.fsencode(source).decode(errors="backslashreplace")
            return cls(source if isinstance(source, Path) else Path(source), name, class_index, group)
        if is_tensor(source):
            source = convert_tensor_to_pixels(source, f"image {index}")
        if isinstance(source, Image.Image):
            try:
                source.load()  # Pillow's lazy loading isn't thread-safe
            except (OSError, ValueError, AttributeError, AssertionError) as error:
                raise UnreadableImageError(f"image {index}", f"its file is closed or damaged ({error})") from error
        elif not isinstance(source, bytes | np.ndarray | DatasetItem):
            raise InputError(
                f"Image {index} is a {type(source).__name__}. "
                "Give a path, encoded bytes, a PIL image or a uint8 array of height × width × 3."
            )
        return cls(source, f"image {index}", class_index, group)

    @property
    def class_indices(self) -> frozenset[int]:
        if self.label_set is not None:
            return self.label_set
        return frozenset(() if self.class_index is None else [self.class_index])

    @property
    def declared_group_id(self) -> str:
        """The key of `group`, or `digest` if there is no group."""
        return self.digest if self.group is None else f"group {self.group.casefold()}"

    @property
    def group_id(self) -> str:
        """The key for grouped splits and intervals."""
        return self.merged_group_id or self.declared_group_id

    def read_content(self) -> ImageContent:
        """Return the file's bytes or the in-memory image. Raise `UnreadableImageError` if reading fails."""
        if isinstance(self.source, DatasetItem):
            return self._read_dataset_item(self.source)
        if not isinstance(self.source, Path):
            return self.source
        try:
            file_stat = self.source.stat()
            if not stat.S_ISREG(file_stat.st_mode):
                reason = "it is not a file"
            elif file_stat.st_size > MAX_FILE_BYTES:
                reason = f"it is over the limit of {MAX_FILE_BYTES >> 20} MiB"
            else:
                return self.source.read_bytes()
        except FileNotFoundError, NotADirectoryError, ValueError:  # ValueError: an invalid file name
            reason = "there is no such file"
        except OSError as error:
            reason = (error.strerror or "it can't be opened").lower()
        raise UnreadableImageError(self.name, reason)

    def _read_dataset_item(self, item: DatasetItem) -> ImageContent:
        try:
            source = item.fetch_image()
        except OSError as error:
            raise UnreadableImageError(self.name, "its dataset can't load it") from error
        content = ImageRecord.from_source(source, item.index).read_content()
        if self.digest and compute_content_digest(content) != self.digest:
            raise InputError(
                f"The dataset returns different content for {self.name} each time. "
                "Take the random steps out of its transform."
            )
        return content


def select_one_per_image(records: Iterable[ImageRecord]) -> list[ImageRecord]:
    """Return the last record of each image. An image with several labels has a record for each of them."""
    return list({record.name: record for record in records}.values())


def is_single_image(value: Any) -> bool:
    """Return whether `value` is one image rather than a collection of images."""
    if is_tensor(value):
        return value.ndim < 4
    if isinstance(value, np.ndarray):
        return value.ndim < 4 and value.dtype.kind not in "OUS"
    return isinstance(value, str | os.PathLike | bytes | Image.Image)


def compute_content_digest(content: ImageContent) -> str:
    """Return the SHA-256 hex digest of encoded bytes, or of a decoded image's shape and pixels."""
    if not isinstance(content, bytes):
        pixels = np.asarray(content)
        content = repr(pixels.shape).encode() + pixels.tobytes()
    return hashlib.sha256(content).hexdigest()


def subtract_images(images: Iterable[ImageRecord], removed: Iterable[ImageRecord]) -> list[ImageRecord]:
    """Return `images` less one record of the same name and class for each of `removed`, so that other copies stay."""
    counts, remaining = Counter((image.name, image.class_index) for image in removed), []
    for image in images:
        counts[key := (image.name, image.class_index)] -= 1
        if counts[key] < 0:
            remaining.append(image)
    return remaining


def get_absolute_path(source: object) -> str | None:
    """Return the absolute path of `source` for the provenance, or None for an in-memory input."""
    return ImageRecord.from_source(Path(source).absolute(), 0).name if isinstance(source, str | os.PathLike) else None
