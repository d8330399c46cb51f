"""Static int8 quantization of a network's convolutions, in the QDQ format that ONNX Runtime fuses.

Precondition: a float forward graph with its batch normalizations folded. `add_range_outputs` turns one
copy into a calibration graph; `quantize_convolutions` then applies the measured ranges to another copy.
"""

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from ..graphs import (
    GraphBuilder,
    find_downstream,
    get_attribute,
    get_constant,
    get_dims,
    get_operand,
    prune_graph,
    set_attributes,
)

_INTEGER_OPS = ("Add", "Concat", "MaxPool", "AveragePool")
_OUTPUT_OPS = ("GlobalAveragePool", "ReduceMean", "Flatten", "Reshape", "Transpose", "Identity")
_MIN_MAC_COUNT = 100_000_000  # multiply-accumulates per image; below it, inference isn't the bottleneck


def benefits_from_int8(model: ir.Model) -> bool:
    """Return whether `model` is compute-heavy, with only ungrouped convolutions and integer operators.

    Depthwise convolutions, gates and normalizations are no faster in int8, and lose far more accuracy.
    """
    convolutions = [node for node in model.graph if node.op_type == "Conv"]
    if not all(_is_quantizable_conv(node) and get_attribute(node, "group", 1) == 1 for node in convolutions):
        return False
    dependents = find_downstream(model.graph, [node.outputs[0] for node in convolutions])
    op_types = {node.op_type for node in model.graph if node.outputs[0] in dependents}
    mac_count = sum(get_constant(node, 1).size * math.prod(get_dims(node.outputs[0])[2:]) for node in convolutions)
    allowed = {"Conv", "Relu", *_INTEGER_OPS, *_OUTPUT_OPS}
    return mac_count >= _MIN_MAC_COUNT and op_types <= allowed


def add_range_outputs(model: ir.Model) -> None:
    """Add an output `range:NAME`, holding [minimum, maximum], for each tensor that would be quantized."""
    b = GraphBuilder(model.graph)
    for tensor in _list_quantizable_tensors(model.graph):
        flat = b.Reshape(tensor, [-1])
        bounds = b.Concat(b.ReduceMin(flat), b.ReduceMax(flat), axis=0)
        bounds.dtype = ir.DataType.FLOAT
        b.claim_name(bounds, f"range:{tensor.name}")
        model.graph.outputs.append(bounds)


def quantize_convolutions(model: ir.Model, ranges: Mapping[str, np.ndarray], max_weight: int) -> None:
    """Quantize `model` in place: activations to uint8, and weights per channel to int8 within ±`max_weight`.

    `ranges` holds the outputs that `add_range_outputs` added, for any number of images.
    """
    graph, b = model.graph, GraphBuilder(model.graph)
    qparams: dict[ir.Value, tuple[np.float32, np.uint8]] = {}  # scale and zero point
    for tensor in _list_quantizable_tensors(graph):
        producer = tensor.producer()
        observed = ranges[f"range:{tensor.name}"]
        low, high = observed.min(initial=0), observed.max(initial=0)
        scale = np.float32((high - low) / 255 or 1)
        qparams[tensor] = scale, np.uint8(round(-low / scale))
        if producer is not None and producer.op_type == "MaxPool":  # fuses only with its input's qparams
            qparams[tensor] = qparams.get(get_operand(producer), qparams[tensor])
    for node in graph:
        if node.op_type == "AveragePool" and get_operand(node) in qparams:
            _convert_pool_to_conv(b, node)
    for node in filter(_is_quantizable_conv, list(graph)):
        b.anchor, weights, bias = node, get_constant(node, 1), get_constant(node, 2)
        scales = np.abs(weights).reshape(len(weights), -1).max(axis=1) / max_weight
        input_scale = qparams[get_operand(node)][0]
        # The bias of a channel with near-zero weights must still fit in int32.
        scales = np.maximum(scales, 1e-12 if bias is None else np.abs(bias) / input_scale / 2**30 + 1e-12)
        codes = _round_weights(weights / scales.reshape(-1, *[1] * (weights.ndim - 1)), max_weight)
        node.replace_input_with(1, b.DequantizeLinear(codes, scales, np.zeros(len(scales), np.int8), axis=0))
        if bias is not None:
            codes = np.rint(bias / (scales * input_scale)).astype(np.int32)
            node.replace_input_with(2, b.DequantizeLinear(codes, scales * input_scale, axis=0))
    for tensor, params in qparams.items():
        uses = list(tensor.uses())
        b.anchor = next(node for node in graph if tensor in node.inputs)
        dequantized = b.DequantizeLinear(b.QuantizeLinear(tensor, *params), *params)
        for node, index in uses:
            node.replace_input_with(index, dequantized)
    prune_graph(graph)


def expose_quantized_output(model: ir.Model) -> bool:
    """Make the first output raw uint8, without scale or zero point. Return False if it isn't quantized so."""
    output = model.graph.outputs[0]
    identity = output.producer()
    dequantizer = None if identity is None else get_operand(identity).producer()
    if identity is None or dequantizer is None or dequantizer.op_type != "DequantizeLinear":
        return False
    if (zero_point := get_constant(dequantizer, 2)) is None or zero_point.dtype != np.uint8 or zero_point.size > 1:
        return False  # the source model was already quantized, with another scheme
    identity.replace_input_with(0, get_operand(dequantizer))
    output.dtype = ir.DataType.UINT8
    return True


def _convert_pool_to_conv(b: GraphBuilder, node: ir.Node) -> None:
    """Turn an AveragePool into a depthwise Conv, which ONNX Runtime runs many times faster on integers."""
    is_uniform = get_attribute(node, "count_include_pad", 0) or not any(get_attribute(node, "pads", ()))
    if is_uniform and not get_attribute(node, "ceil_mode", 0):
        channel_count, kernel = get_dims(get_operand(node))[1], get_attribute(node, "kernel_shape")
        node.op_type = "Conv"
        set_attributes(node, count_include_pad=None, ceil_mode=None, group=channel_count)
        node.resize_inputs(2)
        node.replace_input_with(1, b.add_constant(np.full((channel_count, 1, *kernel), 1 / math.prod(kernel))))


def _round_weights(weights: np.ndarray, limit: int) -> np.ndarray:
    """Round to int8 within ±`limit` with error diffusion over the taps, so errors cancel on smooth input."""
    sums = np.rint(np.cumsum(weights.reshape(*weights.shape[:2], -1), axis=2))
    return np.diff(sums, axis=2, prepend=0).clip(-limit, limit).astype(np.int8).reshape(weights.shape)


def _is_quantizable_conv(node: ir.Node) -> bool:
    return node.op_type == "Conv" and get_constant(node, 1) is not None and get_constant(node, 2, 0) is not None


def _list_quantizable_tensors(graph: ir.Graph) -> list[ir.Value]:
    """Return each convolution's input and output, and the outputs of the integer operators between them."""
    tensors: dict[ir.Value | None, None] = {}
    for node in graph:
        if _is_quantizable_conv(node):
            tensors[get_operand(node)] = None
        elif node.op_type not in _INTEGER_OPS or not all(value in tensors for value in node.inputs):
            continue
        output = node.outputs[0]
        # Saturation at the limits of the quantized range implements a following Relu or Clip.
        if [consumer.op_type for consumer in output.consumers()] in (["Relu"], ["Clip"]):
            output = output.consumers()[0].outputs[0]
        tensors[output] = None
    return [tensor for tensor in tensors if tensor is not None]
