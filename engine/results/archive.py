"""Storage of arrays and thumbnails in one .npz archive, without pickles."""

import hashlib
import io
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

_THUMBNAIL_PREFIX = "picture/"


@dataclass(frozen=True)
class Attachments:
    """The arrays and JPEG thumbnails that records refer to by key."""

    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    pictures: dict[str, bytes] = field(default_factory=dict)


def pack_attachments(arrays: Mapping[str, np.ndarray], thumbnails: Mapping[str, bytes]) -> bytes:
    """Return an .npz archive of `arrays` and `thumbnails`.

    Unlike `np.savez_compressed`, this doesn't deflate floats and byte strings such as JPEGs, which barely
    compress.
    """
    encoded = {_THUMBNAIL_PREFIX + key: np.frombuffer(content, np.uint8) for key, content in thumbnails.items()}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for key, array in sorted({**arrays, **encoded}.items()):
            entry = zipfile.ZipInfo(f"{key}.npy")  # has a fixed date, so the archive is reproducible
            is_compressible = array.dtype.kind != "f" and (array.dtype, array.ndim) != (np.uint8, 1)
            entry.compress_type = zipfile.ZIP_DEFLATED if is_compressible else zipfile.ZIP_STORED
            with archive.open(entry, "w", force_zip64=True) as stream:
                np.save(stream, array, allow_pickle=False)
    return buffer.getvalue()


def unpack_attachments(content: bytes) -> tuple[dict[str, np.ndarray], dict[str, bytes]]:
    """Return the arrays and the thumbnails in the .npz archive `content`."""
    with np.load(io.BytesIO(content), allow_pickle=False) as archive:
        entries = dict(archive)
    thumbnails = {
        key.removeprefix(_THUMBNAIL_PREFIX): array.tobytes()
        for key, array in entries.items()
        if key.startswith(_THUMBNAIL_PREFIX)
    }
    return {key: array for key, array in entries.items() if not key.startswith(_THUMBNAIL_PREFIX)}, thumbnails


def compute_digest(content: bytes) -> str:
    """Return the hexadecimal SHA-256 of `content`."""
    return hashlib.sha256(content).hexdigest()
