"""Infer each tensor's layout: its channel axis, and the spatial grid that its other axes represent."""

import math
from dataclasses import dataclass, replace

import onnx_ir as ir

from .gradients.data_movement import get_slice_indices
from .gradients.pointwise import RULES as POINTWISE
from .gradients.rule import has_constant_parameters
from .graphs import BATCH_DIM, find_downstream, get_attribute, get_dims, get_operand
from .preprocessing import InputFormat

_CHANNELS_FIRST_OPS = {"Conv", "ConvTranspose", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"}
_TOKEN_WISE_OPS = {*POINTWISE, "Clip", "PRelu", "Add", "Sub", "Mul", "Div", "Pow", "QuantizeLinear", "DequantizeLinear"}


@dataclass(frozen=True)
class Layout:
    """`kind` is "NCHW", "NHWC", "tokens" or "flat". In a token sequence, the grid starts at `first_token`."""

    kind: str
    grid: tuple[int, int]
    first_token: int = 0


@dataclass(frozen=True)
class _LayoutState:
    """State propagated from upstream: the channel axis, the latest grid, and its offset among the tokens."""

    channel_axis: int | None
    grid: tuple[int, int]
    first_token: int = 0
    token_count: int = 0


def find_layouts(graph: ir.Graph, input_format: InputFormat) -> dict[ir.Value, Layout]:
    """Return the layout of each tensor that holds one vector, feature map or token sequence per image."""
    activations = find_downstream(graph, graph.inputs)
    states = {
        graph.inputs[0]: _LayoutState(
            input_format.layout.find("C") if "C" in input_format.layout else None, input_format.size
        )
    }
    layouts = {}
    for node in graph:
        sources = [value for value in node.inputs if value is not None and value in states]
        for value in node.outputs:
            if value in activations:
                state = (
                    _propagate_state(node, value, sources, states) if sources else _LayoutState(None, input_format.size)
                )
                if (layout := _infer_layout(value, state)) is not None:
                    layouts[value] = layout
                    if math.prod(layout.grid) > 1:
                        token_count = get_dims(value)[1] if layout.kind == "tokens" else 0
                        state = _LayoutState(_get_channel_axis(layout), layout.grid, layout.first_token, token_count)
                states[value] = state
    return layouts


def _get_channel_axis(layout: Layout) -> int:
    return {"NCHW": 1, "NHWC": 3, "tokens": 2}[layout.kind]


def _propagate_state(
    node: ir.Node, value: ir.Value, sources: list[ir.Value], states: dict[ir.Value, _LayoutState]
) -> _LayoutState:
    """Return the state of `value`, an output of `node`, from the states of its inputs `sources`."""
    shape = get_dims(value)
    # Use the largest input with a known channel axis: the main path rather than a gate.
    source = max(sources, key=lambda x: (states[x].channel_axis is not None, abs(math.prod(get_dims(x)))))
    state, input_shape = states[source], get_dims(source)
    axis = state.channel_axis
    if node.op_type in _CHANNELS_FIRST_OPS:
        axis = 1
    elif node.op_type in ("MatMul", "Gemm", "LayerNormalization") and len(sources) == 1:
        normalizes_grid = node.op_type == "LayerNormalization" and get_attribute(node, "axis", -1) % len(shape) == 1
        axis = axis if normalizes_grid else len(shape) - 1
    elif node.op_type in ("MatMul", "Einsum"):
        axis = None
    elif node.op_type == "Transpose" and axis is not None:
        axis = list(get_attribute(node, "perm", range(len(shape))[::-1])).index(axis)
    elif axis is not None and (node.op_type == "Reshape" or len(shape) != len(input_shape)):
        new_axis = len(shape) - 1 if axis == len(input_shape) - 1 else axis
        axis = new_axis if 0 <= new_axis < len(shape) and shape[new_axis] == input_shape[axis] else None
    elif len(shape) == 3 and node.op_type == "Concat" and get_attribute(node, "axis") % 3 == 1:
        leading_count = sum(get_dims(get_operand(node, index))[1] for index in range(node.inputs.index(source)))
        state = replace(state, first_token=state.first_token + leading_count, token_count=shape[1])
    return replace(state, channel_axis=axis)


def _infer_layout(value: ir.Value, state: _LayoutState) -> Layout | None:
    shape = get_dims(value)
    if value.dtype != ir.DataType.FLOAT or not shape or value.shape is None or str(value.shape[0]) != BATCH_DIM:
        return None
    if min(shape[1:], default=0) <= 0:
        return None
    if len(shape) == 2:
        return Layout("flat", (1, 1))
    if len(shape) == 4:
        nchw_grid, nhwc_grid = (shape[2], shape[3]), (shape[1], shape[2])
        axis = state.channel_axis
        if axis is None and (nchw_grid == state.grid) != (nhwc_grid == state.grid):
            axis = 1 if nchw_grid == state.grid else 3
        # Attention heads are channels-last too, but [heads, tokens] is not a downsampled grid.
        if axis == 3 and (not state.token_count or nhwc_grid == _find_strided_grid(state.grid, math.prod(nhwc_grid))):
            return Layout("NHWC", nhwc_grid)
        return Layout("NCHW", nchw_grid) if axis == 1 else None
    if len(shape) == 3 and state.channel_axis in (2, None):
        if shape[1] == state.token_count:
            return Layout("tokens", state.grid, state.first_token)
        if state.channel_axis == 2 and (grid := _find_strided_grid(state.grid, shape[1])) is not None:
            return Layout("tokens", grid)
    return None


def _find_strided_grid(grid: tuple[int, int], position_count: int) -> tuple[int, int] | None:
    """Return the grid of `position_count` positions that an integer stride produces from `grid`, if any."""
    for stride in range(1, max(grid) + 1):
        for rounding in (math.floor, math.ceil):
            height, width = (rounding(side / stride) for side in grid)
            if height * width == position_count:
                return height, width
    return None


def find_unused_grids(graph: ir.Graph, layouts: dict[ir.Value, Layout]) -> set[ir.Value]:
    """Return the token sequences whose grid does not affect the logits, as after the last ViT attention."""
    unused: set[ir.Value] = set()
    for node in reversed(graph):
        for value in node.outputs:
            layout = layouts.get(value)
            if layout is not None and layout.kind == "tokens" and get_dims(value)[1] > math.prod(layout.grid):
                consumers = [consumer for consumer in value.consumers() if consumer.op_type != "Shape"]
                if all(_is_grid_ignored(consumer, value, layout, unused) for consumer in consumers):
                    unused.add(value)
    return unused


def _is_grid_ignored(node: ir.Node, value: ir.Value, layout: Layout, unused: set[ir.Value]) -> bool:
    if node.op_type in ("Gather", "Slice") and has_constant_parameters(node) and 1 in get_slice_indices(node):
        grid = range(layout.first_token, layout.first_token + math.prod(layout.grid))
        return not any(token in grid for token in get_slice_indices(node)[1])
    if node.op_type == "LayerNormalization":
        is_token_wise = get_attribute(node, "axis", -1) % 3 == 2
    elif node.op_type.startswith("Reduce"):
        is_token_wise = get_dims(node.outputs[0])[:2] == get_dims(value)[:2]
    else:
        is_token_wise = node.op_type in _TOKEN_WISE_OPS or (node.op_type == "MatMul" and node.inputs[1] is not value)
    return is_token_wise and node.outputs[0] in unused
