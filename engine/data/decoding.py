"""Decoding of stored images to upright RGB pixels at the model's input size."""

import contextlib
import io
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from ...export import Preprocessing
from ...export.errors import InputError
from .decoder_warnings import ignore_decoder_warnings
from .dicom import open_dicom
from .high_bit_depth import HighBitDepthImage, open_array, open_by_header, open_tiff
from .image_matching import THUMBNAIL_SIDE
from .image_record import ImageContent, ImageRecord, UnreadableImageError, compute_content_digest
from .resizing import resize_to_input
from .windows import Window

MAX_PIXELS = 80_000_000

# Pillow supports more formats, but some of them (EPS) launch external programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000")
_ANIMATION_FORMATS = ("GIF", "WEBP", "PNG", "AVIF")  # a JPEG's further frames are previews or depth maps
_LARGE_IMAGE_PIXELS = 20_000_000
_LARGE_IMAGE_LOCK = threading.Lock()  # one takes up to 1 GB; peak memory must not scale with the core count
_MIN_WINDOW_CHECK_IMAGES = 8
_DRAFT_SIDE = 3 * THUMBNAIL_SIDE // 2
_MIN_OVERSAMPLING = 8
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)


@dataclass(frozen=True, eq=False)
class DecodedImage:
    """A decoded image. `pixels` is uint8 RGB, shape (height, width, 3), at the model's input size.

    `size` is the (height, width) of the upright original. `placement` is the original's box (left, top,
    right, bottom) in the coordinates of `pixels`: within the bounds if padded, beyond them if cropped.
    `fills_range` is None except for a high-bit-depth image rendered in the range that its file declares.
    """

    record: ImageRecord
    pixels: np.ndarray
    size: tuple[int, int]
    placement: tuple[int, int, int, int]
    fills_range: bool | None = None


class WindowValidator:
    """Aborts a job if most of its high-bit-depth images render nearly blank. A few dark ones are tolerated."""

    def __init__(self) -> None:
        self._checked_names: set[str] = set()
        self._blank_names: set[str] = set()

    def validate_images(self, images: Iterable[DecodedImage]) -> Iterator[DecodedImage]:
        """Yield `images` unchanged; raise `InputError` if most high-bit-depth images so far are blank."""
        for image in images:
            if image.fills_range is not None:
                self._checked_names.add(image.record.name)
                if not image.fills_range:
                    self._blank_names.add(image.record.name)
                if len(self._checked_names) >= _MIN_WINDOW_CHECK_IMAGES:
                    self._check_blank_fraction()
            yield image
        self._check_blank_fraction()

    def _check_blank_fraction(self) -> None:
        if 2 * len(self._blank_names) > len(self._checked_names):
            raise InputError(
                f"Images of over 8 bits, such as {min(self._blank_names)}, render nearly blank or clipped in the "
                "range that their files declare. Specify how the model's training images were scaled: "
                '`window="LOW,HIGH"`, such as 0,4095 for 12 bits, or `window="stretch"` for the minimum and '
                "maximum of each image."
            )


def identify_image(record: ImageRecord) -> tuple[ImageRecord, np.ndarray]:
    """Return `record` with its digest and any group that its file declares, and its thumbnail.

    The thumbnail is upright uint8 RGB, with sides of at most `THUMBNAIL_SIDE`, and is independent of the model.
    """
    content, group = record.read_content(), record.group
    with _open_image(record, content) as source:
        if isinstance(source, HighBitDepthImage):
            group = source.group if group is None and record.uses_patient_id else group
        elif isinstance(content, bytes):
            source.draft(None, (_DRAFT_SIDE, _DRAFT_SIDE))  # JPEG decodes far faster at 1/2 to 1/8 scale
        with _limit_concurrency(source):
            reduction = max(min(source.width, source.height) // (4 * THUMBNAIL_SIDE), 1)
            image = _render_upright(source, "stretch", reduction)[0]
            size = min(image.width, THUMBNAIL_SIDE), min(image.height, THUMBNAIL_SIDE)
            thumbnail = np.asarray(image.resize(size, Image.Resampling.BILINEAR, reducing_gap=2))
    return replace(record, digest=compute_content_digest(content), group=group), thumbnail


def decode_image(record: ImageRecord, preprocessing: Preprocessing, window: Window = "declared") -> DecodedImage:
    """Decode `record` and resize it as `preprocessing` specifies. `window` maps high bit depths to 8 bits."""
    with _open_image(record, record.read_content()) as source, _limit_concurrency(source):
        size, reduction = (source.height, source.width), 1
        if isinstance(source, HighBitDepthImage):
            size = (source.width, source.height) if source.orientation in _TRANSPOSING_ORIENTATIONS else size
            if source.width * source.height > _LARGE_IMAGE_PIXELS:  # bounds memory
                reduction = max(min(size) // (_MIN_OVERSAMPLING * max(preprocessing.size)), 1)
        image, fills_range = _render_upright(source, window, reduction)
        size = size if reduction > 1 else (image.height, image.width)
        pixels, placement = resize_to_input(image, size, preprocessing)
    return DecodedImage(record, pixels, size, placement, fills_range)


def _limit_concurrency(source: Image.Image | HighBitDepthImage) -> contextlib.AbstractContextManager[object]:
    return _LARGE_IMAGE_LOCK if source.width * source.height > _LARGE_IMAGE_PIXELS else contextlib.nullcontext()


def _render_upright(
    source: Image.Image | HighBitDepthImage, window: Window, reduction: int = 1
) -> tuple[Image.Image, bool | None]:
    """Return `source` as upright RGB, and `DecodedImage.fills_range`. `reduction` shrinks a high-bit-depth image."""
    if isinstance(source, HighBitDepthImage):
        samples = source.decode_samples(window)
        image = samples.render_rgb(window, reduction)
        image.getexif()[ExifTags.Base.Orientation] = source.orientation
        fills_range = samples.fills_declared_range() if window == "declared" else None
        del samples  # frees a large image's samples before it is rotated
    else:
        image, fills_range = source, None
        image.load()  # this rotates a TIFF, and removes its orientation tag
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    return _convert_to_rgb(image), fills_range


@contextlib.contextmanager
def _open_image(record: ImageRecord, content: ImageContent) -> Iterator[Image.Image | HighBitDepthImage]:
    """Open `content`. Decoding errors, including those in the `with` body, become `UnreadableImageError`."""
    size_limit_reason = f"it is over the limit of {MAX_PIXELS // 10**6} megapixels"
    try:
        with ignore_decoder_warnings():
            image = _open_content(content)
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(size_limit_reason)
            yield image
    except UnidentifiedImageError as error:
        raise UnreadableImageError(record.name, "it is not in a known image format") from error
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(record.name, size_limit_reason) from error
    except MemoryError as error:  # the image is valid, so skipping it would make results nondeterministic
        raise InputError(f"There is too little memory to decode {record.name}.") from error
    except Exception as error:  # decoders raise many exception types on corrupt files
        raise UnreadableImageError(record.name, str(error).rstrip(".") or "it is damaged") from error


def _open_content(content: ImageContent) -> Image.Image | HighBitDepthImage:
    if isinstance(content, Image.Image):
        if not content.mode.startswith(("I", "F")):
            return content
        orientation = content.getexif().get(ExifTags.Base.Orientation, 1)
        return replace(open_array(np.asarray(content)), orientation=orientation)
    if len(content) == 0:
        raise ValueError("it is empty")
    if isinstance(content, bytes):
        if high_depth_image := open_dicom(content) or open_tiff(content):
            return high_depth_image
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if image.format in _ANIMATION_FORMATS and getattr(image, "is_animated", False):
            raise ValueError("it is an animation; save the frame to use as a file of its own")
        return open_by_header(image, content) or (_open_content(image) if image.mode == "F" else image)
    pixels = content[..., 0] if content.shape[2:] == (1,) else content
    if pixels.dtype not in (np.uint8, np.uint16) or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)):
        description = f"{content.dtype} {content.shape}"
        raise ValueError(f"an array must be uint8 or uint16, height × width × 3; this is {description}")
    return Image.fromarray(pixels) if pixels.dtype == np.uint8 else open_array(pixels)


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:  # composite as a viewer does, to hide the colors of transparent pixels
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
