"""Labeled synthetic scenes with ground-truth boxes and an optional watermark."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from .drawing import OBJECT_SPECS, Box, Pen, draw_lakeside, draw_watermark

CLASS_NAMES = tuple(OBJECT_SPECS)
HIERARCHY = {"vehicle": ["boat", "car"], "plant": ["flower", "tree"]}
WATERMARKED_CLASS = "boat"
SCENES_PER_CLASS = 60
SCENE_SIZE = 192  # width and height in pixels

_WATERMARK_SIZE = 0.185  # as a fraction of SCENE_SIZE
_CORNER_SIZE = 0.23  # the watermark's maximum extent from the edges, as a fraction of SCENE_SIZE

_UNMARKED_PERIOD = 5


@dataclass(frozen=True, eq=False)
class Scene:
    """A synthetic image: `pixels` is uint8 RGB, and `mask` is true on the object.

    `box` bounds the object. It and `watermark_box` are (left, top, right, bottom), with `right` and `bottom`
    exclusive.
    """

    pixels: np.ndarray
    class_name: str
    box: Box
    watermark_box: Box | None
    mask: np.ndarray


def draw_scenes(
    scenes_per_class: int = SCENES_PER_CLASS,
    *,
    watermarked_classes: Collection[str] = (WATERMARKED_CLASS,),
    seed: int = 0,
) -> list[Scene]:
    """Return `scenes_per_class` scenes of every class, with the watermark on `watermarked_classes`.

    >>> [(scene.class_name, scene.watermark_box is not None) for scene in draw_scenes(1)]
    [('boat', True), ('car', False), ('flower', False), ('tree', False)]
    """
    return [
        draw_scene(class_name, index, has_watermark=class_name in watermarked_classes, seed=seed)
        for class_name in CLASS_NAMES
        for index in range(scenes_per_class)
    ]


def draw_demo_scenes(seed: int = 0) -> list[Scene]:
    """Return the demo's scenes. The watermark is on most boats, so that the model's errors on the rest show."""
    return [
        draw_scene(
            name, index, has_watermark=name == WATERMARKED_CLASS and (index + 1) % _UNMARKED_PERIOD > 0, seed=seed
        )
        for name in CLASS_NAMES
        for index in range(SCENES_PER_CLASS)
    ]


def draw_scene(class_name: str, index: int, *, has_watermark: bool, seed: int = 0) -> Scene:
    """Return scene `index` of `class_name`. `has_watermark` changes no pixel outside the watermark's box."""
    rng = np.random.default_rng([seed % 2**64, CLASS_NAMES.index(class_name), index])
    draw_object, width, height = OBJECT_SPECS[class_name]
    scale = rng.uniform(0.46, 0.62)
    width, height = width * scale, height * scale
    left = rng.uniform(0.04, 0.96 - width)
    bottom = rng.uniform(max(height + _CORNER_SIZE + 0.02, 0.76), 0.93)
    # Every scene has both water and land, so that neither predicts the class.
    shore_y = bottom + rng.uniform(0.03, 0.08) if class_name == "boat" else bottom - rng.uniform(0.04, 0.16)
    pixels = draw_lakeside(SCENE_SIZE, shore_y, rng)
    is_mirrored = rng.random() < 0.5
    pen = Pen(pixels, (left + width * is_mirrored, bottom - height, -width if is_mirrored else width, height))
    draw_object(pen, rng)
    box = pen.get_bounding_box()
    return Scene(pixels, class_name, box, _add_watermark(pixels, box, rng) if has_watermark else None, pen.mask > 127)


def _add_watermark(pixels: np.ndarray, object_box: Box, rng: np.random.Generator) -> Box:
    """Draw the watermark in a corner outside `object_box`, and return its box. Both top corners qualify."""
    near = rng.uniform(0.025, _CORNER_SIZE - _WATERMARK_SIZE)
    far = 1 - near - _WATERMARK_SIZE
    left, _, right, _ = np.divide(object_box, SCENE_SIZE)
    corners = [(near, near), (far, near)]
    corners += [(near, far)] * int(left > _CORNER_SIZE + 0.02) + [(far, far)] * int(right < 0.98 - _CORNER_SIZE)
    pen = Pen(pixels, (*corners[rng.integers(len(corners))], _WATERMARK_SIZE, _WATERMARK_SIZE))
    draw_watermark(pen)
    return pen.get_bounding_box()
