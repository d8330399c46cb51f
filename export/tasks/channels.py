"""Slice a packed output where its parts are computed, so that scores don't depend on the box branch."""

import math

import onnx_ir as ir

from ..gradients.data_movement import get_slice_indices
from ..gradients.rule import has_constant_parameters
from ..graphs import QDQ_OPS, get_attribute, get_dims, get_operand
from .builder import ShapedBuilder

PASSTHROUGH_OPS = {"Identity", "Cast", *QDQ_OPS}


def slice_channels(b: ShapedBuilder, value: ir.Value, axis: int, start: int, stop: int) -> ir.Value:
    """Return `value[start:stop]` along `axis`, sliced upstream of any concatenation, view, product or sigmoid."""
    shape, node = get_dims(value), value.producer()
    match node and node.op_type:
        case op_type if node and op_type in PASSTHROUGH_OPS and get_operand(node).producer():
            return slice_channels(b, get_operand(node), axis, start, stop)
        case "Sigmoid" if node:
            return b.Sigmoid(slice_channels(b, get_operand(node), axis, start, stop))
        case "Transpose" if node and (perm := get_attribute(node, "perm")):
            return b.Transpose(slice_channels(b, get_operand(node), perm[axis], start, stop), perm=list(perm))
        case "Reshape" if node and (source_axis := _find_source_axis(node, axis)) is not None:
            part = slice_channels(b, get_operand(node), source_axis, start, stop)
            return b.Reshape(part, [*shape[:axis], stop - start, *shape[axis + 1 :]])
        case "Split" if node and get_attribute(node, "axis", 0) % len(shape) == axis:
            offset = sum(get_dims(output)[axis] for output in node.outputs[: value.index()])
            return slice_channels(b, get_operand(node), axis, start + offset, stop + offset)
        case "Slice" if node and (offset := _find_slice_offset(node, axis)) is not None:
            return slice_channels(b, get_operand(node), axis, start + offset, stop + offset)
        case "Mul" if node and all(x and x.producer() and len(get_dims(x)) == len(shape) for x in node.inputs):
            factors = [(x, (0, 1) if get_dims(x)[axis] == 1 else (start, stop)) for x in filter(None, node.inputs)]
            return b.Mul(*(slice_channels(b, factor, axis, *span) for factor, span in factors))
        case "Concat" if node:
            return _slice_concatenation(b, node, axis, start, stop)
    return value if (start, stop) == (0, shape[axis]) else b.Slice(value, [start], [stop], [axis])


def _slice_concatenation(b: ShapedBuilder, node: ir.Node, axis: int, start: int, stop: int) -> ir.Value:
    concat_axis = get_attribute(node, "axis") % len(get_dims(node.outputs[0]))
    parts, offset = [], 0
    for operand in filter(None, node.inputs):
        length = get_dims(operand)[axis]
        if max(start - offset, 0) < min(stop - offset, length):
            parts.append(slice_channels(b, operand, axis, max(start - offset, 0), min(stop - offset, length)))
        offset += length if concat_axis == axis else 0
    return parts[0] if len(parts) == 1 else b.Concat(*parts, axis=concat_axis)


def _find_slice_offset(node: ir.Node, axis: int) -> int | None:
    """Return where the Slice `node` starts along `axis`, or None unless it takes one range of only that axis."""
    indices = get_slice_indices(node) if has_constant_parameters(node) else {}
    is_range = list(indices) == [axis] and len(indices[axis]) == indices[axis][-1] - indices[axis][0] + 1
    return indices[axis][0] if is_range else None


def _find_source_axis(reshape: ir.Node, axis: int) -> int | None:
    """Return the input axis that `reshape` maps unchanged to its output's `axis`, or None."""
    source, target = get_dims(get_operand(reshape)), get_dims(reshape.outputs[0])
    for index in range(1, len(source)):
        if source[index] == target[axis] and math.prod(source[index:]) == math.prod(target[axis:]):
            return index
    return None
