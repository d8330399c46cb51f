"""Directory traversal for image files."""

from collections.abc import Callable, Iterator
from pathlib import Path

from ...export.errors import InputError
from .image_record import ImageRecord

SkipCallback = Callable[[str, str], None]
"""Called with the name of each skipped file and the reason."""

_IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".j2k", ".dcm", ".dicom", ".ima"),
)


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(_IMAGE_SUFFIXES)


def list_visible_entries(directory: Path) -> list[Path]:
    """Return the non-hidden files and subdirectories of `directory`, sorted by name."""
    try:
        return sorted(entry for entry in directory.iterdir() if not entry.name.startswith((".", "__MACOSX")))
    except OSError as error:
        raise InputError(f"Can't list {directory}: {error.strerror}.") from error


def iter_image_files(
    entries: list[Path], on_skip: SkipCallback, ancestors: frozenset[Path] = frozenset()
) -> Iterator[Path]:
    """Yield the image files in `entries`, recursively. `ancestors` are the resolved enclosing directories."""
    for entry in entries:
        if entry.is_dir():
            if (resolved := entry.resolve()) not in ancestors:  # a symlink may form a cycle
                yield from iter_image_files(list_visible_entries(entry), on_skip, ancestors | {resolved})
        # Scanners name DICOM files without an extension, or with dot-separated numbers.
        elif has_image_suffix(entry.name) or not entry.suffix or entry.suffix[1:].isdigit():
            yield entry
        else:
            on_skip(ImageRecord.from_source(entry, 0).name, "its extension is not an image's")
