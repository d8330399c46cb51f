"""Gradient rules for convolution and pooling. Earlier passes made their pads and kernel shapes explicit."""

import functools
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ..graphs import GraphBuilder, get_attribute, get_dims, get_operand
from .data_movement import scatter_add
from .rule import Rule


class _Window(NamedTuple):
    """The geometry of a sliding window. Each field has one entry per spatial axis."""

    input_size: np.ndarray
    output_size: np.ndarray
    kernel: np.ndarray
    strides: np.ndarray
    dilations: np.ndarray
    pads_begin: np.ndarray
    pads_end: np.ndarray

    @classmethod
    def from_node(cls, node: ir.Node) -> _Window:
        input_size, output_size = (np.array(get_dims(get_operand(node))[2:]), np.array(get_dims(node.outputs[0])[2:]))
        ones = [1] * len(input_size)
        attributes = [np.array(get_attribute(node, name, ones)) for name in ("kernel_shape", "strides", "dilations")]
        return cls(
            input_size, output_size, *attributes, *np.reshape(get_attribute(node, "pads", [0, 0] * len(ones)), (2, -1))
        )


def _apply_transposed_conv(
    b: GraphBuilder, g: ir.Value, weights: ir.Value, shape: tuple[int, ...], group: int, w: _Window
) -> ir.Value:
    """Apply to `g` the transpose of a convolution with `weights`, whose shape is `shape`."""
    extent, spatial_axes = w.dilations * (w.kernel - 1), list(range(2, len(shape)))
    attributes = {"dilations": w.dilations.tolist(), "group": group, "kernel_shape": w.kernel.tolist()}
    if (w.strides == 1).all() and (np.maximum(w.pads_begin, w.pads_end) <= extent).all():
        # A plain convolution with flipped weights, which the runtime folds into a constant, has far
        # faster kernels than ConvTranspose.
        if (w.kernel > 1).any():
            axis_count = len(spatial_axes)
            weights = b.Slice(weights, [-1] * axis_count, [-(2**31)] * axis_count, spatial_axes, [-1] * axis_count)
        grouped = b.Reshape(weights, [group, shape[0] // group, shape[1], -1])
        weights = b.Reshape(b.Transpose(grouped, perm=[0, 2, 1, 3]), [group * shape[1], -1, *shape[2:]])
        return b.Conv(
            g, weights, pads=[*(extent - w.pads_begin).tolist(), *(extent - w.pads_end).tolist()], **attributes
        )
    # ConvTranspose silently falls back to the CPU for asymmetric pads, so any difference is sliced off.
    excess = (w.output_size - 1) * w.strides + extent + 1 - w.pads_begin - w.input_size
    is_exact = (excess <= w.pads_begin) & (w.pads_begin - excess < w.strides)
    pads = np.where(is_exact, w.pads_begin, np.minimum(w.pads_begin, np.maximum(excess, 0)))
    output_padding = np.maximum(pads - excess, 0)
    g = b.ConvTranspose(
        g,
        weights,
        strides=w.strides.tolist(),
        pads=pads.tolist() * 2,
        output_padding=output_padding.tolist(),
        **attributes,
    )
    return g if is_exact.all() else b.Slice(g, w.pads_begin - pads, w.pads_begin - pads + w.input_size, spatial_axes)


def _differentiate_conv(b: GraphBuilder, node: ir.Node, g: ir.Value, i: int) -> ir.Value:
    weights = get_operand(node, 1)
    return _apply_transposed_conv(
        b, g, weights, get_dims(weights), get_attribute(node, "group", 1), _Window.from_node(node)
    )


def _differentiate_conv_transpose(b: GraphBuilder, node: ir.Node, g: ir.Value, i: int) -> ir.Value:
    names = ("dilations", "group", "pads", "strides")
    attributes = {
        name: list(value) if name != "group" else value for name in names if (value := get_attribute(node, name))
    }
    input_size = get_dims(get_operand(node))[2:]
    g = b.Conv(g, get_operand(node, 1), **attributes)
    return b.Slice(g, [0] * len(input_size), input_size, list(range(2, 2 + len(input_size))))


def _has_explicit_pads(node: ir.Node) -> bool:
    return get_attribute(node, "auto_pad", "NOTSET") in ("NOTSET", "VALID") and "output_shape" not in node.attributes


def _differentiate_average_pool(b: GraphBuilder, node: ir.Node, g: ir.Value, i: int) -> ir.Value:
    w, channel_count = _Window.from_node(node), get_dims(get_operand(node))[1]
    counts = []
    for input_size, output_size, kernel, stride, dilation, before, after in zip(*w, strict=True):
        positions = np.arange(output_size)[:, None] * stride + np.arange(kernel) * dilation - before
        low, high = (-before, input_size + after) if get_attribute(node, "count_include_pad", 0) else (0, input_size)
        counts.append(((positions >= low) & (positions < high)).sum(axis=1))
    scale = 1 / np.maximum(functools.reduce(np.multiply.outer, counts), 1)
    weights = np.ones((channel_count, 1, *w.kernel))
    if np.ptp(scale) == 0:
        weights *= scale.flat[0]
    else:
        g = b.Mul(g, scale)
    return _apply_transposed_conv(b, g, b.add_constant(weights), weights.shape, channel_count, w)


def _differentiate_max_pool(b: GraphBuilder, node: ir.Node, g: ir.Value | list[ir.Value], i: int) -> ir.Value:
    """Add each gradient at its window's argmax. MaxUnpool would overwrite values where windows overlap."""
    x = get_operand(node)
    attributes = {name: attr for name, attr in node.attributes.items() if name != "storage_order"}
    # A second node finds the indices, so that the forward pass keeps its faster kernel.
    _, indices = b.add_node("MaxPool", [x], attributes, output_count=2)
    return scatter_add(b, x, indices, g if isinstance(g, ir.Value) else g[0])


RULES = {
    "Conv": Rule(_differentiate_conv),
    "ConvTranspose": Rule(_differentiate_conv_transpose, applies=_has_explicit_pads),
    "AveragePool": Rule(_differentiate_average_pool),
    "MaxPool": Rule(_differentiate_max_pool),
}
