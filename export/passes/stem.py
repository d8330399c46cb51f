"""Pack four adjacent pixels of a row into the channels of a quantized network's first convolution.

ONNX Runtime's fast integer convolution needs a multiple of four channels, and an image has three. In its
channels-last layout, packing pixels copies no memory. The integer sums are the same, so results are identical.

Precondition: the QDQ format that `int8.quantize_convolutions` produces from a float model.
"""

import numpy as np
import onnx_ir as ir

from ..graphs import GraphBuilder, get_attribute, get_constant, get_dims, get_operand, prune_graph, set_attributes

_PACK_SIZE = 4  # pixels


def pack_stem_pixels(model: ir.Model) -> bool:
    """Rewrite each eligible three-channel convolution in place, and return whether there was any."""
    b = GraphBuilder(model.graph)
    rewritten = [_pack_convolution(b, node) for node in list(model.graph) if node.op_type == "Conv"]
    prune_graph(model.graph)
    return any(rewritten)


def _pack_convolution(b: GraphBuilder, node: ir.Node) -> bool:
    producers = [value.producer() for value in node.inputs if value is not None]
    dequantizers = [n for n in producers if n is not None and n.op_type == "DequantizeLinear"]
    chain = _find_chain_to_quantizer(node)
    if len(dequantizers) < len(producers) or not chain or (weights := get_constant(dequantizers[1], 0)) is None:
        return False
    if weights.ndim != 4 or weights.shape[1] != 3 or get_attribute(node, "group", 1) != 1:
        return False
    quantized_input, (stride_y, stride_x), pads = (
        get_operand(dequantizers[0]),
        get_attribute(node, "strides", (1, 1)),
        get_attribute(node, "pads", (0,) * 4),
    )
    if (quantizer := quantized_input.producer()) is None or quantizer.op_type != "QuantizeLinear":
        return False
    (height, width), (output_height, output_width) = (
        get_dims(get_operand(quantizer))[2:],
        get_dims(node.outputs[0])[2:],
    )
    is_supported = get_attribute(node, "auto_pad", "NOTSET") == "NOTSET" and set(
        get_attribute(node, "dilations", [1])
    ) == {1}
    if not is_supported or width % _PACK_SIZE or _PACK_SIZE % stride_x or output_width * stride_x != width:
        return False

    outputs_per_pack, left_pad = _PACK_SIZE // stride_x, -(-pads[1] // _PACK_SIZE)
    packed_weights = _pack_weights(weights, stride_x, _PACK_SIZE * left_pad - pads[1])
    b.anchor = node
    packed = _reshape_channels_last(b, quantized_input, [height, width // _PACK_SIZE, 3 * _PACK_SIZE])
    node.replace_input_with(0, b.DequantizeLinear(packed, *dequantizers[0].inputs[1:]))
    for index, dequantizer in enumerate(dequantizers[1:], start=1):
        values, *qparams = (
            np.tile(get_constant(dequantizer, i), outputs_per_pack) for i in range(len(dequantizer.inputs))
        )
        node.replace_input_with(index, b.DequantizeLinear(packed_weights if index == 1 else values, *qparams, axis=0))
    packed_pads = [pads[0], left_pad, pads[2], packed_weights.shape[3] - 1 - left_pad]
    set_attributes(node, kernel_shape=list(packed_weights.shape[2:]), strides=[stride_y, 1], pads=packed_pads)
    for chain_node in chain:
        chain_node.outputs[0].shape = None
    output = chain[-1].outputs[0]
    uses, b.anchor = list(output.uses()), output.consumers()[0]
    unpacked = _reshape_channels_last(b, output, [output_height, output_width, len(weights)])
    for consumer, input_index in uses:
        consumer.replace_input_with(input_index, unpacked)
    return True


def _find_chain_to_quantizer(node: ir.Node) -> list[ir.Node]:
    """Return `node`, any Relu or Clip, and their QuantizeLinear; [] if an intermediate has other consumers."""
    chain = [node]
    while chain[-1].op_type != "QuantizeLinear":
        output = chain[-1].outputs[0]
        if output.is_graph_output() or [consumer.op_type for consumer in output.consumers()] not in (
            ["Relu"],
            ["Clip"],
            ["QuantizeLinear"],
        ):
            return []
        chain += output.consumers()
    return chain


def _pack_weights(weights: np.ndarray, stride: int, offset: int) -> np.ndarray:
    """Return one copy of the filters per output pixel of a group, shifted to that pixel's receptive field."""
    filter_count, _, kernel_height, kernel_width = weights.shape
    shifts = range(offset, offset + _PACK_SIZE, stride)
    packed_kernel_width = -(-(shifts[-1] + kernel_width) // _PACK_SIZE)
    padded = np.zeros((len(shifts), filter_count, 3, kernel_height, packed_kernel_width * _PACK_SIZE), weights.dtype)
    for shifted, shift in zip(padded, shifts, strict=True):
        shifted[..., shift : shift + kernel_width] = weights
    grouped = padded.reshape(-1, 3, kernel_height, packed_kernel_width, _PACK_SIZE)
    return grouped.transpose(0, 4, 1, 2, 3).reshape(-1, 3 * _PACK_SIZE, kernel_height, packed_kernel_width)


def _reshape_channels_last(b: GraphBuilder, x: ir.Value, shape: list[int]) -> ir.Value:
    """Reshape NCHW `x` to `shape` (height, width, channels) in NHWC. ONNX Runtime cancels the transposes."""
    return b.Transpose(b.Reshape(b.Transpose(x, perm=[0, 2, 3, 1]), [-1, *shape]), perm=[0, 3, 1, 2])
