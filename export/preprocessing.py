"""Convert RGB images to the model's native input, as graph nodes."""

import math
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from .errors import ModelError
from .graphs import BATCH_DIM, GraphBuilder, get_dims
from .options import RESIZE_OPTIONS, Channels, Interpolation, Resize, Rounding

_LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # ITU-R 601, as in Pillow's and OpenCV's grayscale conversion
_LETTERBOX_COLOR = (114, 114, 114)

# The operators that round the resized sides and the crop offset to whole pixels. A one-pixel shift changes
# a logit far more than any filter's rounding error. The names are valid in ONNX and, in lowercase, in NumPy.
ROUNDING_OPS: dict[Rounding, tuple[str, str]] = {
    "nearest": ("Round", "Ceil"),
    "torchvision": ("Floor", "Round"),
    "transformers": ("Floor", "Floor"),
}


@dataclass(frozen=True)
class InputFormat:
    """The format of the model's native input tensor."""

    layout: Literal["NCHW", "NHWC", "NHW"]
    channel_count: int
    size: tuple[int, int]
    dtype: ir.DataType

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape without the batch axis."""
        size_by_axis = {"C": self.channel_count, "H": self.size[0], "W": self.size[1]}
        return tuple(size_by_axis[axis] for axis in self.layout[1:])

    @classmethod
    def from_value(cls, value: ir.Value, options: Mapping[str, Any]) -> InputFormat:
        """Return the format that the graph input `value` declares, with dynamic axes taken from `options`."""
        declared = (-1, -1, -1, -1) if value.shape is None else get_dims(value)
        if len(declared) == 3 and not {declared[0], declared[2]} & {3}:
            layout, channel_count, size = "NHW", 1, declared[1:]
        elif len(declared) == 4 and declared[1] not in (1, 3) and declared[3] in (1, 3):
            layout, channel_count, size = "NHWC", declared[3], declared[1:3]
        elif len(declared) == 4 and (declared[1] in (1, 3) or declared[1] <= 0):
            layout, channel_count, size = "NCHW", declared[1], declared[2:]
        else:
            raise ModelError(
                f"The model's input {value.name!r} has shape {value.shape}. An image model's is "
                "[batch, channels, height, width] or [batch, height, width, channels], with 1 or 3 channels."
            )
        if channel_count <= 0:
            channel_count = 1 if options.get("channels") == "gray" else 3
        height, width = options.get("size", size)
        if min(height, width) <= 0:
            raise ModelError(
                "The model takes images of any size. State the size that it was trained on, such as "
                '`size=224`, or `size="48x192"` (height x width).'
            )
        if any(0 < fixed != requested for fixed, requested in zip(size, (height, width), strict=True)):
            raise ModelError(f"`size` is {height}x{width}, but the model's input is fixed at {size[0]}x{size[1]}.")
        return cls(layout, channel_count, (height, width), value.dtype or ir.DataType.FLOAT)


@dataclass(frozen=True)
class Preprocessing:
    """An image is resized to `size` (height, width), and the model receives (pixel * scale - mean) / std.

    Resizing stretches, crops or pads the image to `size` / `crop_pct`, followed by a center crop to `size`.
    """

    size: tuple[int, int]
    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    resize: Resize = "stretch"
    channels: Channels = "rgb"
    crop_pct: float = 1.0
    interpolation: Interpolation = "bicubic"
    rounding: Rounding = "nearest"

    @classmethod
    def from_options(cls, input_format: InputFormat, options: Mapping[str, Any]) -> Preprocessing | None:
        """Return None if `options` has no `scale`, since a guessed value would distort every input."""
        channels = options.get("channels", "gray" if input_format.channel_count == 1 else "rgb")
        if input_format.channel_count == 1 and channels != "gray":
            raise ModelError(f"`channels` is {channels}, but the model takes one channel. Use gray.")
        mean, std = options.get("mean", [0.0]), options.get("std", [1.0])
        if max(len(mean), len(std)) > input_format.channel_count:
            raise ModelError("The model takes one channel, so `mean` and `std` take one number each.")
        if "scale" not in options:
            return None
        mean, std = (tuple(values * (input_format.channel_count // len(values))) for values in (mean, std))
        resize_options: dict[str, Any] = {name: options[name] for name in RESIZE_OPTIONS if name in options}
        if "crop_pct" in resize_options:  # as in the common Resize(256), CenterCrop(224)
            resize_options = {"resize": "crop", "rounding": "torchvision"} | resize_options
        return cls(input_format.size, options["scale"], mean, std, channels=channels, **resize_options)

    @property
    def resize_size(self) -> tuple[int, int]:
        """The (height, width) that an image is resized to before the center crop."""
        height, width = (max(math.floor(side / self.crop_pct + 1e-9), 1) for side in self.size)
        return height, width

    @property
    def fill_color(self) -> tuple[int, ...]:
        """The RGB padding color: black for "pad", the mean for "border", and YOLO's gray for its two modes."""
        if self.resize in ("letterbox", "topleft"):
            return _LETTERBOX_COLOR
        color = np.resize(self.mean, 3) / self.scale * (self.resize == "border")
        return tuple(np.rint(color[:: -1 if self.channels == "bgr" else 1]).clip(0, 255).astype(int).tolist())

    def compute_image_box(self, image_size: tuple[int, int]) -> tuple[int, int, int, int]:
        """Return (left, top, right, bottom), in input pixels, of an image of `image_size` (height, width)."""
        round_size, round_offset = (getattr(np, name.lower()) for name in ROUNDING_OPS[self.rounding])
        resized_size = np.array(self.resize_size)
        if self.resize != "stretch":
            scale = (np.max if self.resize == "crop" else np.min)(resized_size / image_size)
            resized_size = np.maximum(round_size(scale * np.array(image_size) + 1e-9), 1)
        crop_margin = (resized_size - self.size) / 2
        # The rounding conventions differ only when cropping, not when padding.
        offset = -np.where(crop_margin > 0, round_offset(crop_margin), np.ceil(crop_margin))
        if self.resize == "topleft":
            offset = np.zeros(2)
        top, left, bottom, right = (int(edge) for edge in (*offset, *(offset + resized_size)))
        return left, top, right, bottom

    def unseen_share_of(self, image_size: tuple[int, int]) -> float:
        """Return the fraction of an image's area that is cropped away. `image_size` is its (height, width)."""
        left, top, right, bottom = self.compute_image_box(image_size)
        visible_area = (min(bottom, self.size[0]) - max(top, 0)) * (min(right, self.size[1]) - max(left, 0))
        return 1 - visible_area / ((bottom - top) * (right - left))

    def __str__(self) -> str:
        (height, width), (rows, columns) = self.size, self.resize_size
        verb = {"stretch": "stretched to", "crop": "scaled to cover"}.get(self.resize, "padded to")
        summary = f"Images are {verb} {rows} × {columns} ({self.interpolation})"
        if self.resize == "crop" or self.resize_size != self.size:
            cropped = self.unseen_share_of((3000, 4000))
            summary += f" and the central {height} × {width} is kept, which hides {cropped:.0%} of a 4:3 image"
        mean, std = (", ".join(f"{number:g}" for number in numbers) for numbers in (self.mean, self.std))
        return f"{summary}. The model sees ({self.channels.upper()} × {self.scale:g} - [{mean}]) / [{std}]."


def add_preprocessing(
    b: GraphBuilder, pixels: ir.Value, preprocessing: Preprocessing, input_format: InputFormat
) -> ir.Value:
    """Add the nodes that compute the model's input from `pixels`, float RGB [N, H, W, 3] in 0..255."""
    x, layout, channel_count = pixels, "NHWC", 3

    def set_shape(value: ir.Value) -> ir.Value:
        size_by_axis = {"N": BATCH_DIM, "C": channel_count, "H": input_format.size[0], "W": input_format.size[1]}
        value.dtype, value.shape = ir.DataType.FLOAT, ir.Shape([size_by_axis[axis] for axis in layout])
        return value

    def tile_channels(values: Any) -> np.ndarray:
        # Tile to a full row, since broadcasting over a last axis of length 3 is 20 times slower.
        row = np.tile(np.asarray(values, np.float32), (input_format.size[1], 1))
        return row.T[:, None] if layout == "NCHW" else row

    if input_format.layout != "NHWC":
        layout = "NCHW"
        x = set_shape(b.Transpose(x, perm=[0, 3, 1, 2]))
    if preprocessing.channels == "bgr":
        x = set_shape(b.Gather(x, [2, 1, 0], axis=layout.index("C")))
    elif preprocessing.channels == "gray":
        weighted, channel_count = set_shape(b.Mul(x, tile_channels(_LUMA_WEIGHTS))), 1
        x = set_shape(b.ReduceSum(weighted, [layout.index("C")]))
    channel_count = input_format.channel_count
    x = set_shape(b.Mul(x, tile_channels(preprocessing.scale / np.array(preprocessing.std))))
    if any(preprocessing.mean):
        x = set_shape(b.Add(x, tile_channels(-np.array(preprocessing.mean) / preprocessing.std)))
    if input_format.layout == "NHW":
        layout = "NHW"
        x = set_shape(b.Squeeze(x, [1]))
    return x


def describe_missing_preprocessing(
    source: str, options: Mapping[str, Any], input_format: InputFormat, class_count: int
) -> str:
    """Return the error message for a model with unknown preprocessing, with a command that specifies it."""
    is_gray = input_format.channel_count == 1
    channels = options.get("channels") or ("gray" if is_gray else "rgb")
    mean, std = ("0.5", "0.5") if is_gray else ("0.485,0.456,0.406", "0.229,0.224,0.225")
    message = (
        f"{source} doesn't say how images are preprocessed for it, and a guess would give wrong findings. "
        "The model sees (pixel * scale - mean) / std, for pixels in 0..255."
    )
    if not Path(source).is_absolute() and ":" not in source:  # a torch module
        return f"{message} Pass the values used in training, such as scale='1/255', mean='{mean}', std='{std}'."
    arguments = {
        name: options[name] for name in ("weights", "output", "task", "head", *RESIZE_OPTIONS) if name in options
    }
    if "size" in options:
        arguments["size"] = "x".join(map(str, input_format.size))
    arguments |= {"scale": "1/255", "mean": mean, "std": std, "channels": channels}
    if isinstance(labels := options.get("labels", "imagenet" if class_count == 1000 else None), str):
        arguments["labels"] = labels
    command = ["conceptrt", "export", source, "-o", f"{Path(source.split(':')[-1]).stem}.conceptrt.onnx"]
    flags = {"output": "logits", "crop_pct": "crop-pct"}
    command += [word for name, value in arguments.items() for word in (f"--{flags.get(name, name)}", str(value))]
    return (
        f"{message} State that once, with the values used in training in place of these, and use the new "
        f"file:\n\n  {shlex.join(command)}\n\nKeras models often take --scale 1/127.5 --mean 1 --std 1; "
        "Caffe models --scale 1 --mean 104,117,123 --std 1 --channels bgr; and models that normalize for "
        "themselves --scale 1 --mean 0 --std 1."
    )
