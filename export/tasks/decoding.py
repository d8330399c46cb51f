"""The interface of a layout's decoder."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from ..options import Head, Task
from ..preprocessing import InputFormat
from .builder import ShapedBuilder
from .postprocessing import Postprocessing
from .selection import Selection


@dataclass(frozen=True)
class RawOutputs:
    """The `tensors` that `selection` describes, with traced shapes, and a builder `b` for their graph.

    `options` are the model options. `has_labels(count)` returns whether a label list of that length is known.
    """

    b: ShapedBuilder
    tensors: list[ir.Value]
    selection: Selection
    input_format: InputFormat
    options: Mapping[str, Any]
    has_labels: Callable[[int], bool]


@dataclass(frozen=True)
class DecodedOutputs:
    """A model's outputs in canonical form, and the `defaults` of the model options that its layout implies.

    `logits` are log-odds [N, classes, positions], or a regressor's outputs [N, outputs]. `boxes` are
    [N, positions, 4]: left, top, right and bottom in input pixels.
    """

    task: Task
    head: Head
    logits: ir.Value
    boxes: ir.Value | None = None
    postprocessing: Postprocessing | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)


# Returns None for outputs in another layout.
type Decoder = Callable[[RawOutputs], DecodedOutputs | None]
