"""Drawing of the thumbnails that results store for the report. All images are uint8 RGB."""

import functools
import io
from collections.abc import Iterable, Sequence

import cv2
import numpy as np
from PIL import Image

from ...export.grid_geometry import GridGeometry

Color = tuple[int, int, int]

YELLOW = (255, 221, 0)
ORANGE = (249, 115, 22)
GREEN = (0, 230, 118)
# The colorblind-safe Okabe-Ito palette and three more colors. All later ranks use the last color.
RANK_COLORS = (
    *((213, 94, 0), (0, 114, 178), (240, 228, 66), (0, 158, 115), (204, 121, 167), (86, 180, 233)),
    *((230, 159, 0), (51, 34, 136), (136, 34, 85), (150, 150, 150)),
)

THUMBNAILS_PER_ROW = 8
THUMBNAIL_SIZE = 112

# What lies outside a concept is tinted and hatched, since a plain shade can't be told from dark or pale content.
SHADE_COLOR, SHADE_OPACITY = (30, 41, 89), 0.6
HATCH_OPACITY, HATCH_PERIOD, HATCH_WIDTH = 0.4, 0.06, 0.15  # period over the image's side, and width over the period


def get_thumbnail_size(rank: int) -> int:
    """Return the size in pixels for a concept's 0-based `rank`.

    The size is halved after the top three concepts, which keeps a report of many classes small.
    """
    return THUMBNAIL_SIZE if rank < 3 else THUMBNAIL_SIZE // 2


def encode_jpeg(pixels: np.ndarray, quality: int = 75) -> bytes:
    """Encode `pixels` as JPEG with OpenCV, which releases the GIL, unlike Pillow."""
    sampling = cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444 if quality > 90 else cv2.IMWRITE_JPEG_SAMPLING_FACTOR_420
    options = [
        cv2.IMWRITE_JPEG_QUALITY,
        quality,
        cv2.IMWRITE_JPEG_OPTIMIZE,
        1,
        cv2.IMWRITE_JPEG_SAMPLING_FACTOR,
        sampling,
    ]
    return cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), options)[1].tobytes()


def decode_jpeg(content: bytes) -> np.ndarray:
    """Decode the JPEG `content` to shape (height, width, 3)."""
    return np.asarray(Image.open(io.BytesIO(content), formats=["JPEG"]).convert("RGB"))


def resize_to_height(pixels: np.ndarray, height: int) -> np.ndarray:
    """Resize `pixels` to `height`, preserving the aspect ratio."""
    width = max(1, round(pixels.shape[1] * height / pixels.shape[0]))
    interpolation = cv2.INTER_AREA if height < pixels.shape[0] else cv2.INTER_LINEAR
    return cv2.resize(pixels, (width, height), interpolation=interpolation)


def make_thumbnail_row(thumbnails: Sequence[np.ndarray], gap: int = 4) -> np.ndarray:
    """Concatenate `thumbnails` of equal height horizontally, `gap` white pixels apart."""
    spacer = np.full((thumbnails[0].shape[0], gap, 3), 255, np.uint8)
    return np.hstack([part for thumbnail in thumbnails for part in (spacer, thumbnail)][1:])


def add_thumbnail_row(thumbnails: dict[str, bytes], key: str, images: Iterable[np.ndarray]) -> str:
    """Store `images` in `thumbnails` as one row, and return its `key`."""
    thumbnails[key] = encode_jpeg(make_thumbnail_row([resize_to_height(image, THUMBNAIL_SIZE) for image in images]))
    return key


def outline_mask(pixels: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Draw the contour of `mask`, which may have any size, on a copy of `pixels`, and hatch the background."""
    resized_mask = cv2.resize(mask.astype(np.float32), pixels.shape[1::-1]) >= 0.5
    contours, _ = cv2.findContours(resized_mask.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    return cv2.drawContours(fade_background(pixels, resized_mask), contours, -1, ORANGE, 1 + len(pixels) // 160)


def fade_background(pixels: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return `pixels` with the area outside the boolean `mask` tinted and hatched."""
    shade = _draw_hatch(*pixels.shape[:2])
    return cv2.copyTo(pixels, mask.view(np.uint8), cv2.addWeighted(pixels, 1 - SHADE_OPACITY, shade, SHADE_OPACITY, 0))


@functools.lru_cache(maxsize=8)
def _draw_hatch(height: int, width: int) -> np.ndarray:
    period = max(round(HATCH_PERIOD * height), 5)
    is_line = np.add.outer(np.arange(height), np.arange(width)) % period < HATCH_WIDTH * period
    line_color = np.add(np.multiply(SHADE_COLOR, 1 - HATCH_OPACITY), 255 * HATCH_OPACITY)
    return np.where(is_line[..., None], line_color, SHADE_COLOR).astype(np.uint8)


def overlay_rank_colors(pixels: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """Tint each of the disjoint `masks`, which may have any size, with the color of its rank."""
    ranks = cv2.resize(masks.argmax(axis=0).astype(np.uint8), pixels.shape[1::-1], interpolation=cv2.INTER_NEAREST)
    tints = np.array(RANK_COLORS, np.uint8).take(np.asarray(ranks, np.intp), 0, mode="clip")
    return cv2.addWeighted(pixels, 0.35, tints, 0.65, 0)


def overlay_heatmap(pixels: np.ndarray, heatmap: np.ndarray, geometry: GridGeometry | None = None) -> np.ndarray:
    """Blend `heatmap`, with values in [0, 1], over `pixels`.

    `heatmap` has the image's size or, if `geometry` is given, that of its feature map.
    """
    upsampled = heatmap if geometry is None else geometry.upsample_maps(heatmap, pixels.shape)
    levels = (255 * np.clip(upsampled, 0, 1)).astype(np.uint8)
    colors = cv2.cvtColor(cv2.applyColorMap(levels, cv2.COLORMAP_INFERNO), cv2.COLOR_BGR2RGB)
    return cv2.addWeighted(pixels, 0.5, colors, 0.55, 0)


def draw_boxes(pixels: np.ndarray, boxes: Iterable[Sequence[float]], color: Color = YELLOW) -> np.ndarray:
    """Draw the half-open `boxes` (left, top, right, bottom) on a copy of `pixels`."""
    canvas = pixels.copy()
    for left, top, right, bottom in boxes:
        cv2.rectangle(canvas, (round(left), round(top)), (round(right) - 1, round(bottom) - 1), color, 2)
    return canvas
