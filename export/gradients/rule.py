"""The interface of a gradient rule."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ..graphs import GraphBuilder


@dataclass(frozen=True)
class Rule:
    """The gradient rule of one operator.

    `backward(b, node, g, i)` adds the nodes that compute the gradient of input `i` from the output
    gradient `g`. For a node with several outputs, `g` is a list, with None for outputs without a gradient.
    `inputs` holds the indices of the differentiable inputs (None: all). `applies(node)` returns whether the
    rule supports the node's attributes, so that unsupported nodes are known before any node is added.
    """

    backward: Callable[[GraphBuilder, ir.Node, Any, int], ir.Value]
    inputs: tuple[int, ...] | None = (0,)
    applies: Callable[[ir.Node], bool] = lambda node: True


def has_constant_parameters(node: ir.Node) -> bool:
    """Return whether all inputs of `node` after the first, such as axes or pads, are constants."""
    return all(value is None or value.const_value is not None for value in node.inputs[1:])
