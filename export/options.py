"""Validate user-supplied model options and convert them to a canonical, JSON-serializable form."""

import difflib
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, Literal, TypedDict, get_args

from .errors import ModelError

Channels = Literal["rgb", "bgr", "gray"]
Task = Literal["classification", "detection", "segmentation", "regression"]
Head = Literal["softmax", "binary", "multilabel", "linear"]
Resize = Literal["stretch", "crop", "pad", "border", "letterbox", "topleft"]
Interpolation = Literal["bicubic", "bilinear", "nearest", "lanczos", "box", "hamming"]
Rounding = Literal["nearest", "torchvision", "transformers"]

RESIZE_OPTIONS = ("resize", "crop_pct", "interpolation", "rounding")
NORMALIZATION_OPTIONS = {"scale", "mean", "std"}
MAX_SIDE = 4096


class ModelOptions(TypedDict, total=False):
    """Model properties that the source doesn't declare. None means unspecified.

    allow_unverified: whether to continue if the import or a gradient can't be verified.
    weights: a safetensors or torch file with the user's weights, for a hub architecture.
    scale: the factor applied to 0..255 pixels; a number, or a string such as "1/255".
    mean, std: in the model's channel order, and in the units that result from `scale`.
    size: 224, (48, 192) or "48x192", height first.
    resize: how an image is resized to `size`.
    crop_pct: the fraction of each side that the subsequent center crop keeps, such as 0.875.
    interpolation: the Pillow resampling filter.
    rounding: the library convention for rounding the resized sides and the crop offset to whole pixels.
    channels: the color format of the model's input.
    labels: a file with one label per class, "imagenet", "coco", or a sequence of labels.
    task: what the model predicts, if its graph doesn't show it.
    head: the function that maps logits to probabilities, if the graph doesn't include it.
    output: the name or index of the logits output, if there are several outputs.
    """

    allow_unverified: bool | None
    weights: str | os.PathLike[str] | None
    scale: float | str | None
    mean: Sequence[float] | float | str | None
    std: Sequence[float] | float | str | None
    size: int | Sequence[int] | str | None
    resize: Resize | str | None
    crop_pct: float | str | None
    interpolation: Interpolation | str | None
    rounding: Rounding | str | None
    channels: Channels | str | None
    labels: str | os.PathLike[str] | Sequence[str] | None
    task: Task | str | None
    head: Head | str | None
    output: str | int | None


def check_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Validate `options` and return those that are not None in canonical form. This is idempotent."""
    parsed = {}
    for name, value in options.items():
        if name not in _PARSERS:
            suggestions = difflib.get_close_matches(name, _PARSERS, n=1)
            hint = f"Did you mean {suggestions[0]!r}?" if suggestions else f"The options are {', '.join(_PARSERS)}."
            raise ModelError(f"{name!r} is not a model option. {hint}")
        if value is None:
            continue
        parse, expected = _PARSERS[name]
        try:
            parsed[name] = parse(value)
        except ValueError, TypeError, ArithmeticError, OSError:
            raise ModelError(f"`{name}` must be {expected}, not {str(value)[:200]!r}.") from None
    return parsed


def merge_options(defaults: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the source's `defaults` updated with the user's `overrides`.

    Overriding `resize` discards the defaults of all RESIZE_OPTIONS.
    """
    return {
        name: value for name, value in defaults.items() if name not in RESIZE_OPTIONS or "resize" not in overrides
    } | {**overrides}


def _parse_number(value: Any, positive: bool = True) -> float:
    if isinstance(value, str) and "/" in value:
        numerator, denominator = value.split("/")
        value = float(numerator) / float(denominator)
    number = float(value)
    if not math.isfinite(number) or (positive and number <= 0):
        raise ValueError
    return number


def _parse_crop_fraction(value: Any) -> float:
    fraction = _parse_number(value)
    if not 0.1 <= fraction <= 2:  # above 1, as in some timm models, the image is padded
        raise ValueError
    return fraction


def _split_items(value: Any, separators: str) -> list[Any]:
    if isinstance(value, str):
        return re.split(rf"\s*[{separators}]\s*|\s+", value.strip("()[] \t"))
    return [value] if isinstance(value, Real) else list(value)


def _parse_channel_values(value: Any, positive: bool) -> list[float]:
    numbers = [_parse_number(item, positive) for item in _split_items(value, ",;")]
    if len(numbers) not in (1, 3):
        raise ValueError
    return numbers


def _parse_size(value: Any) -> list[int]:
    sides = [_parse_number(item) for item in _split_items(value, "xX×,")]
    if len(sides) not in (1, 2) or not all(side.is_integer() and side <= MAX_SIDE for side in sides):
        raise ValueError
    return [int(sides[0]), int(sides[-1])]


def _make_choice_parser(literal_type: Any) -> tuple[Callable[[Any], str], str]:
    """Return a parser for the values of `literal_type`, and their description for error messages."""

    def parse_choice(value: Any) -> str:
        choice = str(value).strip().lower().replace("grey", "gray").replace("-", "")
        if choice not in get_args(literal_type):
            raise ValueError
        return choice

    return parse_choice, "one of " + ", ".join(get_args(literal_type))


def _parse_boolean(value: Any) -> bool:
    if not isinstance(value, bool):  # the string "false" would count as true
        raise TypeError
    return value


def _parse_file_path(value: Any) -> str:
    path = Path(value).expanduser().absolute()
    if not path.is_file():
        raise ValueError
    return str(path)


def load_coco_labels() -> list[str]:
    """Return the names of COCO's 80 classes, in the order that detectors use."""
    return Path(__file__).with_name("coco.txt").read_text(encoding="utf-8").splitlines()


def _parse_labels(value: Any) -> str | list[str]:
    if isinstance(value, str) and value.strip().lower() == "coco":
        return load_coco_labels()
    if isinstance(value, str) and value.strip().lower() == "imagenet":
        return "imagenet"
    if isinstance(value, str | os.PathLike):
        return _parse_file_path(value)
    if isinstance(value, Mapping | set | frozenset):
        raise TypeError
    return [str(label) for label in value]


_PARSERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "allow_unverified": (_parse_boolean, "True or False"),
    "weights": (_parse_file_path, "an existing file"),
    "scale": (_parse_number, "a positive number such as 1 or 1/255"),
    "mean": (partial(_parse_channel_values, positive=False), "one number or three, such as 0.485,0.456,0.406"),
    "std": (partial(_parse_channel_values, positive=True), "one positive number or three, such as 0.229,0.224,0.225"),
    "size": (_parse_size, f"a side such as 224, or height x width such as 48x192, of at most {MAX_SIDE}"),
    "resize": _make_choice_parser(Resize),
    "crop_pct": (_parse_crop_fraction, "a fraction such as 0.875 or 224/256"),
    "interpolation": _make_choice_parser(Interpolation),
    "rounding": _make_choice_parser(Rounding),
    "channels": _make_choice_parser(Channels),
    "labels": (_parse_labels, "'imagenet', 'coco', an existing file or a list of labels in class order"),
    "task": _make_choice_parser(Task),
    "head": _make_choice_parser(Head),
    "output": (str, "the name or index of an output"),
}
