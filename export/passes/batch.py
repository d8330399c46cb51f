"""Rewrites that make single nodes independent of the batch size, and their attributes explicit.

The shape pass calls a node's adapter just before it infers the node's shapes. An adapter returns either
a simpler tensor that replaces the node's output, or None.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from ..errors import ModelError
from ..graphs import GraphBuilder, get_attribute, get_constant, get_int_list, get_operand, set_attributes
from .evaluation import Shape, infer_outputs


class BatchTrace:
    """Tensor shapes, and the values derived from shapes, in runs 0 and 1, which differ in batch size."""

    def __init__(self, declared_batch_size: int) -> None:
        self.is_fixed = declared_batch_size > 0
        self.batch_sizes = (declared_batch_size or 1, 7 * (declared_batch_size or 1))
        self.shapes: dict[ir.Value, Sequence[Shape]] = {}
        self.arrays: dict[ir.Value, Sequence[np.ndarray]] = {}

    def get_shape(self, value: ir.Value, run: int) -> Shape:
        return self.shapes[value][run] if value.const_value is None else tuple(value.const_value.shape.numpy())

    def is_known(self, value: ir.Value) -> bool:
        return value.const_value is not None or value in self.arrays

    def get_array(self, value: ir.Value | None, run: int) -> np.ndarray | None:
        if value is None or not self.is_known(value):
            return None
        return self.arrays[value][run] if value.const_value is None else value.const_value.numpy()

    def get_small_inputs(self, node: ir.Node, run: int) -> list[np.ndarray | None]:
        """Return the known inputs of `node` that are small enough to be shapes or axes; None for the rest."""
        shapes = [() if value is None else self.get_shape(value, run) for value in node.inputs]
        mask = [len(shape) < 2 and sum(shape) <= 256 for shape in shapes]
        return [self.get_array(x, run) if small else None for x, small in zip(node.inputs, mask, strict=True)]

    def get_batch_axis(self, value: ir.Value) -> int | None:
        """Return the axis of `value` that grows with the batch size, or None."""
        pairs = enumerate(zip(self.get_shape(value, 0), self.get_shape(value, 1), strict=True))
        return next((axis for axis, (small, large) in pairs if small != large), None)


def _resolve_reshape(target: np.ndarray, input_shape: Shape, copy_zeros: bool) -> list[int] | None:
    """Return the output shape of a Reshape from `input_shape` to `target`, or None if it would fail."""
    shape = [input_shape[i] if n == 0 and copy_zeros else n for i, n in enumerate(target.tolist())]
    if -1 in shape:
        shape[shape.index(-1)] = math.prod(input_shape) // max(-math.prod(shape), 1)
    return shape if math.prod(shape) == math.prod(input_shape) else None


def _adapt_reshape(b: GraphBuilder, node: ir.Node, trace: BatchTrace) -> ir.Value | None:
    """Make the target shape a constant with -1 on the batch axis."""
    x, targets = get_operand(node), [trace.get_array(get_operand(node, 1), run) for run in (0, 1)]
    axis = trace.get_batch_axis(x)
    if targets[0] is None or targets[1] is None or axis is None:
        return None
    copy_zeros = not get_attribute(node, "allowzero", 0)
    input_shape = trace.get_shape(x, 0)
    small_shape, large_shape = (
        _resolve_reshape(targets[0], input_shape, copy_zeros),
        _resolve_reshape(targets[1], trace.get_shape(x, 1), copy_zeros),
    )
    if small_shape is None:
        raise ModelError(
            f"The model reshapes a tensor of shape {list(input_shape)} to {targets[0].tolist()}, which "
            "doesn't fit. Is `size` the size that it was trained on?"
        )
    candidate = _infer_batch_axis(input_shape, axis, small_shape, trace.batch_sizes[0])
    # A target such as [1, -1] is valid for any batch size, but would flatten all images into one row.
    # In [1, -1, features], though, the -1 axis may be exactly the batch: attention puts the sequence first.
    is_batch_dynamic = any(
        n == -1 and dim == input_shape[axis] for n, dim in zip(targets[0][:-1], small_shape, strict=False)
    )
    is_hardcoded = targets[0][candidate] == targets[1][candidate] == trace.batch_sizes[0] and (
        trace.is_fixed or (candidate == axis == 0 and np.array_equal(targets[0], targets[1]) and not is_batch_dynamic)
    )
    dynamic_axes = [] if large_shape is None else [i for i, n in enumerate(small_shape) if n != large_shape[i]]
    output_axis = candidate if is_hardcoded or len(dynamic_axes) != 1 else dynamic_axes[0]
    if output_axis == axis and tuple(small_shape) == input_shape:
        return x
    small_shape[output_axis] = -1
    node.replace_input_with(1, b.add_constant(small_shape))
    set_attributes(node, allowzero=None)
    return None


def _infer_batch_axis(input_shape: Shape, axis: int, target: list[int], batch_size: int) -> int:
    """Return the batch axis of the fixed shape `target`, by matching the products of the leading axes."""
    prefixes = [math.prod(target[:index]) for index in range(len(target))]
    outermost, innermost = math.prod(input_shape[:axis]), math.prod(input_shape[: axis + 1]) // batch_size
    for prefix in (outermost, innermost):
        for index, dim in enumerate(target):
            if prefixes[index] == prefix and dim == batch_size:
                return index
    # The batch is merged with an adjacent axis: the next one, unless that is the feature axis.
    last = max((index for index in range(len(target)) if prefixes[index] <= outermost), default=0)
    first = prefixes.index(prefixes[last])
    return first - 1 if 0 < first == len(target) - 1 and prefixes[first] >= outermost else first


def _adapt_squeeze(b: GraphBuilder, node: ir.Node, trace: BatchTrace) -> ir.Value | None:
    """Make the axes explicit. Without them, Squeeze would also drop a batch axis of size 1."""
    if len(node.inputs) > 1 and node.inputs[1] is not None:
        return None
    axes = [axis for axis, dim in enumerate(trace.get_shape(get_operand(node), 1)) if dim == 1]
    if not axes:
        return get_operand(node)
    node.resize_inputs(2)
    node.replace_input_with(1, b.add_constant(axes))
    return None


def _adapt_concat(b: GraphBuilder, node: ir.Node, trace: BatchTrace) -> ir.Value | None:
    """Broadcast constant inputs, such as a class token, along the batch axis."""
    values = [get_operand(node, index) for index in range(len(node.inputs))]
    if len(values) == 1:
        return values[0]
    batched = next((value for value in values if trace.get_batch_axis(value) == 0), None)
    if batched is None or get_attribute(node, "axis") % len(trace.get_shape(batched, 0)) == 0:
        return None
    for index in range(len(values)):
        rows = get_constant(node, index)
        if rows is not None and (rows == rows[:1]).all():
            shape = b.Concat(b.Shape(batched, end=1), [1] * (rows.ndim - 1), axis=0)
            node.replace_input_with(index, b.Expand(rows[:1], shape))
    return None


def _adapt_resize(b: GraphBuilder, node: ir.Node, trace: BatchTrace) -> None:
    """Restrict the `sizes` input to the spatial axes."""
    x = get_operand(node)
    sizes = trace.get_array(node.inputs[3], 0) if len(node.inputs) > 3 else None
    if sizes is not None and sizes.size == 4 and "axes" not in node.attributes and trace.get_batch_axis(x) == 0:
        axes = (
            [2, 3] if sizes[1] == trace.get_shape(x, 0)[1] else [1, 2] if sizes[3] == trace.get_shape(x, 0)[3] else []
        )
        if axes and get_attribute(node, "coordinate_transformation_mode") != "tf_crop_and_resize":
            for index, value in enumerate((None, None, b.add_constant(sizes[axes])), start=1):
                node.replace_input_with(index, value)
            set_attributes(node, axes=axes)


def _adapt_window(b: GraphBuilder, node: ir.Node, trace: BatchTrace) -> None:
    """Set explicit `pads` (in place of `auto_pad`) and `kernel_shape` on a convolution or pooling node."""
    sizes = trace.get_shape(get_operand(node), 0)[2:]
    kernel = get_attribute(node, "kernel_shape") or trace.get_shape(get_operand(node, 1), 0)[2:]
    strides, dilations = (get_attribute(node, name, [1] * len(sizes)) for name in ("strides", "dilations"))
    mode = get_attribute(node, "auto_pad", "NOTSET")
    pads = list(get_attribute(node, "pads", [0] * 2 * len(sizes)))
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
    if mode.startswith("SAME"):
        totals = [max((-(-n // s) - 1) * s + k - n, 0) for n, s, k in zip(sizes, strides, spans, strict=True)]
        floors, ceilings = [total // 2 for total in totals], [total - total // 2 for total in totals]
        pads = floors + ceilings if mode == "SAME_UPPER" else ceilings + floors
    set_attributes(node, auto_pad=None, kernel_shape=list(kernel), pads=pads)
    if get_attribute(node, "ceil_mode", 0):
        _drop_empty_windows(b, node, *map(np.array, (sizes, strides, spans)))


def _drop_empty_windows(
    b: GraphBuilder, node: ir.Node, sizes: np.ndarray, strides: np.ndarray, spans: np.ndarray
) -> None:
    """Remove a last window that starts in the padding: runtimes skip it, but opset 20's inference counts it."""
    begin_pads, end_pads = np.reshape(get_attribute(node, "pads"), (2, -1))
    max_start = sizes + begin_pads + end_pads - spans
    last_start = -(-max_start // strides) * strides
    is_empty = last_start >= sizes + begin_pads
    last_start = last_start - is_empty * strides
    if (last_start <= max_start).all():
        set_attributes(node, ceil_mode=None)
    elif is_empty.any():
        end_pads = np.where(is_empty, last_start + spans - sizes - begin_pads, end_pads)
        set_attributes(node, pads=[*begin_pads.tolist(), *np.maximum(end_pads, 0).tolist()])
        ends = sizes + np.minimum(end_pads, 0)
        node.replace_input_with(0, b.Slice(get_operand(node), 0 * ends, ends, np.arange(len(ends)) + 2))


def _adapt_conv(b: GraphBuilder, node: ir.Node, trace: BatchTrace) -> ir.Value | None:
    """Drop an all-zero bias, and replace a Conv whose kernel covers its whole input by a much faster Gemm."""
    _adapt_window(b, node, trace)
    if (bias := get_constant(node, 2)) is not None and not bias.any():
        node.resize_inputs(2)
    shape, weights = trace.get_shape(get_operand(node), 0)[1:], get_operand(node, 1)
    if weights.const_value is None or trace.get_shape(weights, 0)[1:] != shape or math.prod(shape[1:]) == 1:
        return None
    if any(get_attribute(node, "pads")):
        return None
    matrix = get_constant(node, 1).reshape(-1, math.prod(shape))
    dense = b.Gemm(b.Flatten(get_operand(node)), matrix, *node.inputs[2:], transB=1)
    return b.Unsqueeze(dense, list(range(2, len(shape) + 1)))


def _adapt_conv_transpose(b: GraphBuilder, node: ir.Node, trace: BatchTrace) -> None:
    """Set explicit `pads` in place of `auto_pad` and `output_shape`, unless the output would need extending."""
    sizes, kernel = (np.array(trace.get_shape(get_operand(node, index), 0)[2:]) for index in (0, 1))
    strides, dilations = (np.array(get_attribute(node, name, [1] * len(sizes))) for name in ("strides", "dilations"))
    mode = get_attribute(node, "auto_pad", "NOTSET")
    output_shape = get_attribute(node, "output_shape", sizes * strides if mode.startswith("SAME") else None)
    if output_shape is None:
        return
    extents = strides * (sizes - 1) + (kernel - 1) * dilations + 1 + get_attribute(node, "output_padding", 0)
    totals = extents - np.array(output_shape)[-len(sizes) :]
    if totals.min() >= 0:
        begin_pads = totals // 2 if mode == "SAME_UPPER" else totals - totals // 2
        set_attributes(node, auto_pad=None, output_shape=None, pads=np.append(begin_pads, totals - begin_pads).tolist())


def _eliminate_noop(b: GraphBuilder, node: ir.Node, trace: BatchTrace) -> ir.Value | None:
    """Return the input of a full-range Slice or a same-shape Expand, both of which exporters emit."""
    steps = get_constant(node, 4, 1)
    for run in (0, 1):
        shapes = [None if value is None else trace.get_shape(value, run) for value in node.inputs]
        inferred = infer_outputs(node, shapes, trace.get_small_inputs(node, run))
        if inferred is None or inferred[0][1] != shapes[0] or steps is None or np.any(steps < 0):
            return None
    return get_operand(node)


def _adapt_slice(b: GraphBuilder, node: ir.Node, trace: BatchTrace) -> ir.Value | None:
    """Make a Slice that covers a whole fixed-size batch cover a batch of any size."""
    x, starts, ends = get_operand(node), get_constant(node, 1), get_constant(node, 2)
    if trace.is_fixed and starts is not None and ends is not None:
        shape = trace.get_shape(x, 0)
        axes = np.array(get_int_list(node, 3, range(len(starts)))) % len(shape)
        is_full_batch = (axes == trace.get_batch_axis(x)) & (starts == 0) & (ends >= np.take(shape, axes))
        node.replace_input_with(2, b.add_constant(np.where(is_full_batch, np.iinfo(ends.dtype).max, ends)))
    return _eliminate_noop(b, node, trace)


def _adapt_gather(b: GraphBuilder, node: ir.Node, trace: BatchTrace) -> ir.Value | None:
    """Replace an in-order Gather of the whole flattened batch (torch's change of strides) by a Reshape."""
    x = get_operand(node)
    if len(trace.get_shape(x, 0)) != 1 or trace.get_batch_axis(x) is None:
        return None
    for run in (0,) if trace.is_fixed else (0, 1):
        indices = trace.get_array(node.inputs[1], run)
        if indices is None or not np.array_equal(indices.ravel(), np.arange(trace.get_shape(x, run)[0])):
            return None
    return b.Reshape(x, [-1, *trace.get_shape(get_operand(node, 1), 0)[1:]])


def _adapt_compress(b: GraphBuilder, node: ir.Node, trace: BatchTrace) -> ir.Value | None:
    """Replace a Compress with a constant condition by a Gather, whose output shape is static."""
    mask, axis = get_constant(node, 1), get_attribute(node, "axis")
    return None if mask is None or axis is None else b.Gather(get_operand(node), np.flatnonzero(mask), axis=axis)


ADAPTERS: dict[str, Callable[[GraphBuilder, ir.Node, BatchTrace], ir.Value | None]] = {
    "AveragePool": _adapt_window,
    "Compress": _adapt_compress,
    "Concat": _adapt_concat,
    "Conv": _adapt_conv,
    "ConvTranspose": _adapt_conv_transpose,
    "Expand": _eliminate_noop,
    "Gather": _adapt_gather,
    "MaxPool": _adapt_window,
    "Reshape": _adapt_reshape,
    "Resize": _adapt_resize,
    "Slice": _adapt_slice,
    "Squeeze": _adapt_squeeze,
}
