"""Enlargeable thumbnails. Each image is embedded once, and its outlines are drawn over it as SVG."""

import base64
import io
from collections.abc import Callable, Sequence

import cv2
import numpy as np
from markupsafe import Markup
from PIL import Image

from ..results.concepts import ClassResult, Concept, StoredImage, is_concept_present
from ..results.neurons import SourceImage
from ..results.result import StoredResult
from ..visualization.selection import select_distinct_images
from ..visualization.thumbnails import (
    HATCH_OPACITY,
    HATCH_PERIOD,
    HATCH_WIDTH,
    RANK_COLORS,
    SHADE_COLOR,
    SHADE_OPACITY,
    decode_jpeg,
    encode_jpeg,
)

_ZOOM_AREA_THRESHOLD = 0.15  # area fraction below which examples are zoomed in
_MIN_CROP_FRACTION = 0.4  # of the image's side
_MAX_IMAGE_SIDE = 320
_MIN_CONTOUR_AREA = 6  # pixels

_THUMBNAIL_TEMPLATE = Markup(
    '<button class="tile" data-caption="{caption}" data-file="{file}" aria-label="Enlarge: {caption}">'
    '<svg viewBox="{view}" data-full-view="0 0 {width} {height}">'
    '<use href="#image-{image_id}"/>{overlay}</svg></button>'
)
_FRAME_MARGIN = 0.1  # of the image's side, by which the hatched area extends beyond it
_HATCH_PATTERN = Markup(
    '<pattern id="hatch" width="{period:.3f}" height="{period:.3f}" viewBox="0 0 1 1" preserveAspectRatio="none">'
    '<g opacity="{opacity}"><path d="M-1-1H2V2H-1Z" fill="rgb{color}"/>'
    '<path d="M-1 1 1-1M-1 2 2-1M0 2 2 0" stroke="#fff" stroke-opacity="{line_opacity}" stroke-width="{width}"/>'
    "</g></pattern>"
).format(
    period=HATCH_PERIOD / (1 + 2 * _FRAME_MARGIN),
    opacity=SHADE_OPACITY,
    color=SHADE_COLOR,
    line_opacity=HATCH_OPACITY,
    width=HATCH_WIDTH,
)


def get_rank_color(rank: int) -> str:
    """Return the CSS color of a concept's 0-based `rank`."""
    return "rgb({},{},{})".format(*RANK_COLORS[min(rank, len(RANK_COLORS) - 1)])


class ThumbnailRenderer:
    """Renders the stored images of one result as HTML, or as empty markup if the result lacks them.

    The page must end with the output of `render_image_definitions`.
    """

    def __init__(self, result: StoredResult, format_path: Callable[[str | None], str]) -> None:
        self._thumbnails, self._arrays, self._format_path = result.pictures, result.arrays, format_path
        self._result = result
        self._image_ids: dict[str, int] = {}

    def render_thumbnail(self, key: str | None, description: str = "", path: str | None = None) -> Markup:
        """Render the stored thumbnail `key` without overlays."""
        return self._render_button(key, description, self._format_path(path))

    def render_thumbnail_row(self, key: str | None, description: str, images: Sequence[SourceImage]) -> Markup:
        """Render the stored row `key`, whose enlargement names the files of `images`."""
        paths = [self._format_path(image.path) for image in images if image.path]
        return self._render_button(key, description, f"From the left: {', '.join(paths)}" if paths else "")

    def render_outlined_image(self, key: str | None, mask_key: str | None, path: str | None, caption: str) -> Markup:
        """Render the whole image `key` with the outline of the stored mask `mask_key`."""
        if key is None or key not in self._thumbnails:
            return Markup()
        packed_mask = self._arrays.get(mask_key or "")
        mask = None if packed_mask is None else np.unpackbits(packed_mask, axis=1, count=self._read_image_size(key)[0])
        return self._render_tile(key, path, caption, Markup() if mask is None else _render_outline(mask))

    def render_images(self, images: Sequence[StoredImage], caption: str, masks_key: str | None = None) -> Markup:
        """Render `images`, each with the outline of its row of the stored masks `masks_key`, if that is given."""
        tiles = []
        for row, image in enumerate(images):
            if image.picture in self._thumbnails:
                width, overlay = self._read_image_size(image.picture)[0], Markup()
                if masks_key is not None:
                    overlay = _render_outline(np.unpackbits(self._arrays[masks_key][row], axis=1, count=width))
                tiles.append(self._render_tile(image.picture, image.path, caption, overlay))
        return Markup().join(tiles)

    def render_examples(self, class_result: ClassResult, concept: Concept, count: int) -> Markup:
        """Render up to `count` examples of `concept` from distinct groups of images.

        For a small concept, all examples after the first are zoomed in.
        """
        if concept.examples is None or concept.examples.masks not in self._arrays:
            return Markup()
        tiles = []
        for row in select_distinct_images(class_result, concept.examples.photos)[:count]:
            key = concept.examples.photos[row]
            example_mask = np.unpackbits(
                self._arrays[concept.examples.masks][row], axis=1, count=self._read_image_size(key)[0]
            )
            overlay = _render_outline(self._result.get_concept_mask(class_result, concept, key, example_mask))
            is_zoomed = bool(tiles) and (concept.area or 0) < _ZOOM_AREA_THRESHOLD
            tiles.append(
                self._render_tile(
                    key, class_result.get_image_path(key), concept.name, overlay, example_mask if is_zoomed else None
                )
            )
        return Markup().join(tiles)

    def render_region_maps(self, class_result: ClassResult, count: int) -> Markup:
        """Render up to `count` images with each region in the color of its concept's bar."""
        if class_result.regions not in self._arrays:
            return Markup()
        tiles = []
        for image, ranks in self._select_region_maps(class_result, count):
            overlay = Markup().join(
                Markup('<path class="region" color="{}" d="{}"/>').format(
                    get_rank_color(rank), _trace_svg_path(ranks == rank)
                )
                for rank in range(len(class_result.concepts))
            )
            tiles.append(self._render_tile(image.picture, image.path, f"The regions of {class_result.label}", overlay))
        return Markup().join(tiles)

    def render_backgrounds(self, class_result: ClassResult, count: int) -> Markup:
        """Render up to `count` images with the union of the off-object concepts outlined, if there are any."""
        off_object_ranks = [rank for rank, concept in enumerate(class_result.concepts) if concept.on_object is False]
        if class_result.regions not in self._arrays or not off_object_ranks:
            return Markup()
        return Markup().join(
            self._render_tile(
                image.picture,
                image.path,
                "The concepts off the object",
                _render_outline(np.isin(ranks, off_object_ranks)),
            )
            for image, ranks in self._select_region_maps(class_result, count)
        )

    def list_concept_files(self, class_result: ClassResult, concept: Concept) -> list[str]:
        """Return the display paths of the stored images that contain `concept`."""
        if class_result.regions not in self._arrays or not class_result.is_partition:
            return []
        areas = (self._arrays[class_result.regions] == class_result.get_concept_rank(concept)).mean(axis=(1, 2))
        return [
            self._format_path(image.path)
            for image, area in zip(class_result.kept_photos, areas, strict=True)
            if is_concept_present(area, concept.area)
        ]

    def render_image_definitions(self) -> Markup:
        """Render the SVG definitions of all images that the tiles rendered so far refer to."""
        template = Markup('<image id="image-{}" width="{}" height="{}" preserveAspectRatio="none" href="{}"/>')
        images = (
            template.format(image_id, *self._read_image_size(key), _make_data_uri(self._compress_image(key)))
            for key, image_id in self._image_ids.items()
        )
        return Markup('<svg class="image-definitions" aria-hidden="true"><defs>{}{}</defs></svg>').format(
            _HATCH_PATTERN, Markup().join(images)
        )

    def _select_region_maps(self, class_result: ClassResult, count: int) -> list[tuple[StoredImage, np.ndarray]]:
        """Return up to `count` stored images from distinct groups, each with its pixels' concept ranks."""
        rows = select_distinct_images(class_result, (image.picture for image in class_result.kept_photos))[:count]
        return [(class_result.kept_photos[row], self._arrays[class_result.regions or ""][row]) for row in rows]

    def _render_button(self, key: str | None, description: str, file_text: str) -> Markup:
        if key is None or key not in self._thumbnails:
            return Markup()
        return Markup(
            '<button class="thumbnail" data-caption="{1}" data-file="{2}"><img src="{0}" alt="{1}"></button>'
        ).format(_make_data_uri(self._thumbnails[key]), description, file_text)

    def _render_tile(
        self, key: str, path: str | None, caption: str, overlay: Markup, zoom_mask: np.ndarray | None = None
    ) -> Markup:
        """Render the image `key` under `overlay`, cropped around `zoom_mask` if it is given."""
        size = np.array(self._read_image_size(key))
        corner, window = np.zeros(2), size
        if zoom_mask is not None:
            box = np.reshape(cv2.boundingRect(zoom_mask), (2, 2))
            window = size * np.clip(1.3 * np.max(box[1] / size), _MIN_CROP_FRACTION, 1)
            corner = np.clip(box[0] + (box[1] - window) / 2, 0, size - window)
        return _THUMBNAIL_TEMPLATE.format(
            caption=caption,
            file=self._format_path(path),
            view=" ".join(f"{value:.0f}" for value in (*corner, *window)),
            width=size[0],
            height=size[1],
            image_id=self._image_ids.setdefault(key, len(self._image_ids)),
            overlay=overlay,
        )

    def _read_image_size(self, key: str) -> tuple[int, int]:
        """Return the (width, height) of the image `key`."""
        return Image.open(io.BytesIO(self._thumbnails[key]), formats=["JPEG"]).size

    def _compress_image(self, key: str) -> bytes:
        """Return the image `key` as a smaller JPEG for embedding."""
        pixels = decode_jpeg(self._thumbnails[key])
        scale = min(_MAX_IMAGE_SIDE / max(pixels.shape), 1)
        return encode_jpeg(cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA), quality=70)


def _make_data_uri(content: bytes) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(content).decode()}"


def _render_outline(mask: np.ndarray) -> Markup:
    """Render the outline of `mask`, plus a frame beyond the image so that the fill hatches the outside."""
    size = np.array(mask.shape[::-1])
    (left, top), (right, bottom) = -_FRAME_MARGIN * size, (1 + _FRAME_MARGIN) * size
    frame = f"M{left:.0f} {top:.0f}H{right:.0f}V{bottom:.0f}H{left:.0f}Z"
    return Markup('<path class="outline" fill="url(#hatch)" d="{}{}"/>').format(frame, _trace_svg_path(mask))


def _trace_svg_path(mask: np.ndarray) -> str:
    """Return the SVG path data of the simplified contours of `mask`."""
    # The padding moves the contours along the image border out of view.
    padded = np.pad(mask.astype(np.uint8), 3, mode="edge")
    contours, _ = cv2.findContours(padded, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE, offset=(-3, -3))
    polygons = (
        cv2.approxPolyDP(contour, 0.8, True) for contour in contours if cv2.contourArea(contour) >= _MIN_CONTOUR_AREA
    )
    return "".join(f"M{' '.join(map(str, polygon.ravel().tolist()))}Z" for polygon in polygons)
