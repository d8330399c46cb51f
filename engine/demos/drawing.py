"""Rasterization of flat-color shapes: a lakeside background, four object classes and a watermark."""

from collections.abc import Callable, Sequence

import cv2
import numpy as np

Box = tuple[int, int, int, int]
Color = tuple[int, ...]

_SUBPIXEL_BITS = 4


def _parse_palette(hex_codes: str) -> list[Color]:
    return [tuple(bytes.fromhex(code)) for code in hex_codes.split()]


_SKY_TOP_COLORS = _parse_palette("6db3ea 8cc8f0 7f9fdc 9ccfd8 a9bfd6")
_SKY_BOTTOM_COLORS = _parse_palette("d8eefb fde7c4 fbd5b5 e3f4ea")
_HILL_COLORS = _parse_palette("8fb3b0 93a8c9 a5bf9a b5b3c9 c2bba0")
_WATER_COLORS = _parse_palette("4f9fd1 58b4c9 5b8fc7 6db8d9")
_SHORE_COLORS = _parse_palette("a3cc72 b9d27f e6d29b d9bd8c 8fc487")
_VEHICLE_COLORS = _parse_palette("d9402f f08a24 f5c12e 2456a6 167d7f 34405a")
_LEAF_COLORS = _parse_palette("2e7d43 3f9142 1f6b4d 5c8f2b d98324")
_PETAL_COLORS = _parse_palette("ffffff ffd23c ff8c32 e5432e 5560d6")
_WHITE, _BLACK, _GLASS, _WOOD, _STEM, _POLLEN, _SUN, _MAGENTA = _parse_palette(
    "fffdf6 262a33 d5effa 6e4529 2a7a3b 8a4b16 fff3c2 e0189c"
)


class Pen:
    """Draws antialiased shapes in unit coordinates mapped to `frame`, and accumulates their `mask`.

    `frame` is (left, top, width, height), as fractions of the square canvas. A negative width mirrors.
    """

    def __init__(self, canvas: np.ndarray, frame: tuple[float, float, float, float]) -> None:
        self.canvas, self.frame = canvas, frame
        self.mask = np.zeros(canvas.shape[:2], np.uint8)

    def get_bounding_box(self) -> Box:
        """Return the bounding box (left, top, right, bottom) of all pixels drawn so far."""
        left, top, width, height = cv2.boundingRect(self.mask)
        return left, top, left + width, top + height

    def fill_polygon(self, color: Color, points: Sequence[tuple[float, float]] | np.ndarray) -> None:
        pixel_points = (np.asarray(points) * self.frame[2:] + self.frame[:2]) * len(self.canvas)
        fixed_points = np.rint((pixel_points - 0.5) * 2**_SUBPIXEL_BITS).astype(np.int32)
        for canvas, fill_color in ((self.canvas, color), (self.mask, (255,))):
            cv2.fillPoly(canvas, [fixed_points], fill_color, cv2.LINE_AA, _SUBPIXEL_BITS)

    def fill_rectangle(self, color: Color, left: float, top: float, right: float, bottom: float) -> None:
        self.fill_polygon(color, [(left, top), (right, top), (right, bottom), (left, bottom)])

    def fill_ellipse(
        self, color: Color, x: float, y: float, radius: float, aspect: float = 1, angle: float = 0
    ) -> None:
        """Fill an ellipse centered at (`x`, `y`), with axis ratio `aspect`, rotated by `angle` radians.

        `radius` is a fraction of the frame's width, so that a circle is round in any frame.
        """
        outline = radius * (np.real(_UNIT_CIRCLE) + 1j * aspect * np.imag(_UNIT_CIRCLE)) * np.exp(1j * angle)
        self.fill_polygon(
            color, np.column_stack([x + np.real(outline), y + np.imag(outline) * abs(self.frame[2] / self.frame[3])])
        )


_UNIT_CIRCLE = np.exp(2j * np.pi * np.arange(28) / 28)


def draw_lakeside(image_size: int, shore_y: float, rng: np.random.Generator) -> np.ndarray:
    """Return a uint8 RGB image of sky, hills, water and land, shape (image_size, image_size, 3).

    The land starts at `shore_y`, a fraction of the height.
    """
    horizon_y = shore_y - rng.uniform(0.2, 0.32)
    sky = np.linspace(_sample_color(_SKY_TOP_COLORS, rng), _sample_color(_SKY_BOTTOM_COLORS, rng), image_size // 2)
    column = sky[np.minimum(np.arange(image_size) / (2 * horizon_y), len(sky) - 1).astype(int), None]
    canvas = cv2.resize(column.astype(np.uint8), (image_size, image_size), interpolation=cv2.INTER_NEAREST)
    pen = Pen(canvas, (0, 0, 1, 1))
    if rng.random() < 0.5:
        pen.fill_ellipse(_SUN, rng.uniform(0.1, 0.9), rng.uniform(0.1, 0.3), rng.uniform(0.05, 0.08))
    for x, y, size in rng.uniform((0, 0.06, 0.06), (1, 0.3, 0.12), (rng.integers(3), 3)):
        pen.fill_ellipse((240, 246, 252), x, y, size, aspect=0.3)
        pen.fill_ellipse((240, 246, 252), x - size / 5, y - size / 4, size / 2, aspect=0.7)

    def draw_band(color: Color, top_y: float, amplitude: float) -> None:
        edge_x = np.linspace(-0.02, 1.02, 24)
        edge_y = top_y + amplitude * np.sin(edge_x * rng.uniform(3, 9) + rng.uniform(0, 7))
        pen.fill_polygon(color, np.vstack([np.column_stack([edge_x, edge_y]), [(1.02, 1.02), (-0.02, 1.02)]]))

    hill_color, water_color = _sample_color(_HILL_COLORS, rng), _sample_color(_WATER_COLORS, rng)
    draw_band(_lighten_color(hill_color, 0.35), horizon_y - 0.1, 0.05)
    draw_band(hill_color, horizon_y - 0.04, 0.035)
    draw_band(water_color, horizon_y, 0)
    for x, y in rng.uniform((0, horizon_y + 0.03), (1, shore_y), (4, 2)):
        pen.fill_ellipse(_lighten_color(water_color, 0.3), x, y, 0.07, aspect=0.04)
    draw_band(_sample_color(_SHORE_COLORS, rng), shore_y, 0.015)
    return canvas


def draw_watermark(pen: Pen) -> None:
    """Draw a stock-image logo: a four-pointed star on a rounded magenta square."""
    outline = _UNIT_CIRCLE * np.exp(1j * np.pi / len(_UNIT_CIRCLE))
    arcs = np.column_stack([np.real(outline), np.imag(outline)])
    pen.fill_polygon(_MAGENTA, 0.5 + (np.sign(arcs) + arcs) / 4)
    star = np.exp(2j * np.pi * np.arange(8) / 8) * np.tile([0.32, 0.08], 4)
    pen.fill_polygon(_lighten_color(_MAGENTA, 0.8), np.column_stack([np.real(star), np.imag(star)]) + 0.5)


def _draw_car(pen: Pen, rng: np.random.Generator) -> None:
    color, rear_x = _sample_color(_VEHICLE_COLORS, rng), rng.uniform(0.06, 0.26)
    pen.fill_polygon(color, [(rear_x - 0.04, 0.42), (rear_x + 0.06, 0.03), (rear_x + 0.1, 0), (0.62, 0), (0.8, 0.42)])
    pen.fill_polygon(color, [(0, 0.46), (0.03, 0.38), (0.8, 0.38), (0.97, 0.48), (1, 0.6), (1, 0.8), (0, 0.8)])
    pen.fill_polygon(_GLASS, [(rear_x + 0.04, 0.37), (rear_x + 0.11, 0.1), (0.44, 0.1), (0.44, 0.37)])
    pen.fill_polygon(_GLASS, [(0.49, 0.37), (0.49, 0.1), (0.6, 0.1), (0.71, 0.37)])
    pen.fill_ellipse(_SUN, 0.95, 0.57, 0.03)
    for x in (0.22, 0.77):
        pen.fill_ellipse(_BLACK, x, 0.79, 0.12)
        pen.fill_ellipse(_GLASS, x, 0.79, 0.045)


def _draw_boat(pen: Pen, rng: np.random.Generator) -> None:
    hull_color, mast_x = _sample_color(_VEHICLE_COLORS, rng), rng.uniform(0.45, 0.58)
    pen.fill_rectangle(_WOOD, mast_x - 0.012, 0, mast_x + 0.012, 0.8)
    pen.fill_polygon(_WHITE, [(mast_x - 0.03, 0.03), (mast_x - 0.03, 0.71), (0.06, 0.71)])
    pen.fill_polygon(
        _sample_color(_VEHICLE_COLORS[:3], rng), [(mast_x + 0.03, 0.12), (0.92, 0.71), (mast_x + 0.03, 0.71)]
    )
    pen.fill_polygon(hull_color, [(0, 0.78), (1, 0.76), (0.82, 1), (0.13, 1)])
    pen.fill_polygon(_WHITE, [(0.05, 0.84), (0.94, 0.82), (0.92, 0.845), (0.06, 0.865)])


def _draw_tree(pen: Pen, rng: np.random.Generator) -> None:
    leaf_color = _sample_color(_LEAF_COLORS, rng)
    pen.fill_polygon(_WOOD, [(0.45, 0.5), (0.55, 0.5), (0.59, 1), (0.41, 1)])
    for x, y, radius in ((0.25, 0.47, 0.25), (0.75, 0.47, 0.25), (0.5, 0.28, 0.33), (0.5, 0.5, 0.22)):
        pen.fill_ellipse(leaf_color, x, y, radius * rng.uniform(0.9, 1))
    for x, y in rng.uniform((0.25, 0.2), (0.75, 0.55), (5, 2)):
        pen.fill_ellipse(_lighten_color(leaf_color, 0.22), x, y, 0.08, aspect=0.7)


def _draw_flower(pen: Pen, rng: np.random.Generator) -> None:
    pen.fill_rectangle(_STEM, 0.475, 0.4, 0.525, 1)
    pen.fill_ellipse(_STEM, 0.32, 0.85, 0.19, aspect=0.35, angle=0.6)
    pen.fill_ellipse(_STEM, 0.68, 0.81, 0.19, aspect=0.35, angle=-0.6)
    petal_color, petal_count = _sample_color(_PETAL_COLORS, rng), rng.integers(6, 10)
    for angle in (np.arange(petal_count) + rng.random()) * 2 * np.pi / petal_count:
        pen.fill_ellipse(
            petal_color, 0.5 + 0.3 * np.cos(angle), 0.35 + 0.21 * np.sin(angle), 0.2, 3.4 / petal_count, angle
        )
    pen.fill_ellipse(_POLLEN, 0.5, 0.35, 0.15)


def _sample_color(palette: Sequence[Color], rng: np.random.Generator) -> Color:
    """Return a random color of `palette`, with up to 8 levels of jitter per channel."""
    color = palette[int(rng.integers(len(palette)))] + rng.integers(-8, 9, 3)
    return tuple(color.clip(0, 255).tolist())


def _lighten_color(color: Color, fraction: float) -> Color:
    return tuple(round(value + fraction * (255 - value)) for value in color)


# By class name: the drawing function, and the object's width and height at scale 1.
OBJECT_SPECS: dict[str, tuple[Callable[[Pen, np.random.Generator], None], float, float]] = {
    "boat": (_draw_boat, 0.95, 1),
    "car": (_draw_car, 1.15, 0.66),
    "flower": (_draw_flower, 0.7, 1),
    "tree": (_draw_tree, 0.82, 1),
}
