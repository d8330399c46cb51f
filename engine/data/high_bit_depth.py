"""Decoding of images with more than 8 bits per sample, which Pillow would clip, rescale or corrupt."""

import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any

import cv2
import numpy as np
from PIL import ExifTags, Image

from ..plurals import format_count
from .windows import PixelSamples, ValueRange, Window, get_integer_range

_MAX_INSPECTED_PAGES = 16
_BASELINE_TIFF_COMPRESSIONS = (1, 5, 6, 7, 8, 32773, 32946)  # none, LZW, JPEG, Deflate and PackBits

_PNM_HEADER = re.compile(rb"P[2356](?:(?:\s|#[^\r\n]*+)++(\d++)){3}")  # width, height, maximum value
_JPEG_2000_SIZ = re.compile(rb"\xff\x4f\xff\x51.{38}(.)", re.DOTALL)  # up to the first channel's bit depth


@dataclass(frozen=True, eq=False)
class HighBitDepthImage:
    """The header fields of a high-bit-depth image, and a callback that decodes its samples."""

    width: int
    height: int
    decode_samples: Callable[[Window], PixelSamples]
    orientation: int = 1
    group: str | None = None


def open_array(values: np.ndarray) -> HighBitDepthImage:
    """Wrap in-memory `values`, assuming the range [0, 1] for floats and [0, 65535] for integers."""
    declared_range = (0, 1) if values.dtype.kind == "f" else get_integer_range(16)
    height, width = values.shape[:2]
    return HighBitDepthImage(width, height, lambda _: PixelSamples(np.atleast_3d(values), declared_range))


def open_by_header(image: Image.Image, content: bytes) -> HighBitDepthImage | None:
    """Open `content`, whose header Pillow has parsed as `image`. Return None if it has at most 8 bits."""
    declared_range: ValueRange = (0, 255)
    if image.format == "PNG":
        declared_range = get_integer_range(content[24])
    elif image.format == "PPM" and (header := _PNM_HEADER.match(content)):
        declared_range = (0, int(header[1]))
    elif image.format == "JPEG2000" and (siz_segment := _JPEG_2000_SIZ.search(content)):
        signed, bits = divmod(siz_segment[1][0], 128)
        declared_range = get_integer_range(bits + 1, bool(signed))
    if declared_range[1] <= 255:
        return None
    # Call the base class's method, since the PNG override would decode the whole file.
    orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)

    def decode_samples(_: Window) -> PixelSamples:
        return PixelSamples(np.atleast_3d(_decode_array(image.format, content)), declared_range)

    return HighBitDepthImage(*image.size, decode_samples, orientation)


def open_tiff(content: bytes) -> HighBitDepthImage | None:
    """Open a TIFF that Pillow would misread or refuse, such as one of 16 bits. Return None for other `content`.

    Raise `ValueError` for a multi-page stack.
    """
    if not content.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
        return None
    import tifffile

    pages = tifffile.TiffFile(io.BytesIO(content)).pages
    page = pages.first
    # A page of another shape is a thumbnail or a pyramid level, so the main image is still unambiguous.
    if any(other.shape == page.shape for other in islice(pages, 1, _MAX_INSPECTED_PAGES)):
        raise ValueError("it holds several pages; save the one to use as a file of its own")
    if not isinstance(page.bitspersample, int) or page.bitspersample < 8 or page.dtype is None:
        return None
    modes, kind, band_count = tifffile.PHOTOMETRIC, page.dtype.kind, page.samplesperpixel
    is_uint8 = page.dtype == np.uint8
    is_multiband = page.photometric == modes.MINISBLACK and band_count > 2
    if is_uint8 and not is_multiband and page.compression in _BASELINE_TIFF_COMPRESSIONS:
        return None
    is_rgb = page.photometric == modes.RGB or (is_multiband and band_count == 3)
    color_count = 3 if is_rgb else int(page.photometric in (modes.MINISWHITE, modes.MINISBLACK))
    has_alpha = page.extrasamples in ((tifffile.EXTRASAMPLE.UNASSALPHA,), (tifffile.EXTRASAMPLE.ASSOCALPHA,))
    if not color_count or band_count not in (color_count + has_alpha, 4 * is_rgb) or page.imagedepth > 1:
        if is_uint8 and page.photometric in (modes.PALETTE, modes.SEPARATED):
            return None
        layout = f"{format_count(band_count, 'band')} of {page.dtype}, {modes(page.photometric).name}"
        raise ValueError(f"its layout ({layout}) is not one gray or RGB image; save it as one")
    declared_range = (0, 1) if kind == "f" else get_integer_range(page.bitspersample, signed=kind == "i")

    def decode_samples(_: Window) -> PixelSamples:
        # Channels are either planar or interleaved; the axis of the other layout has length 1.
        planes: Any = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        values = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)
        is_inverted = page.photometric == modes.MINISWHITE
        return PixelSamples(values[..., : color_count + has_alpha], declared_range, is_inverted, is_windowed=is_uint8)

    return HighBitDepthImage(page.imagewidth, page.imagelength, decode_samples, page.tags.valueof("Orientation", 1))


def _decode_array(image_format: str | None, content: bytes) -> np.ndarray:
    if image_format == "PPM":  # the only format that imagecodecs lacks
        values = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
        if values is None:
            raise ValueError("it is damaged")
        return np.atleast_3d(values)[..., ::-1]
    import imagecodecs

    return (
        imagecodecs.png_decode(content) if image_format == "PNG" else imagecodecs.jpeg2k_decode(content, planar=False)
    )
