"""Give an image input to a model that takes each image as a flat vector and reshapes it."""

import math

import numpy as np
import onnx_ir as ir

from ..errors import ModelError
from ..graphs import BATCH_DIM, GraphBuilder, get_dims, get_operand, replace_value, trace_upstream

_ELEMENTWISE_OPS = {"Identity", "Cast", "Add", "Sub", "Mul", "Div", "Clip"}


def unflatten_input(graph: ir.Graph) -> None:
    """Replace an input of shape [N, values] by one of the image shape to which the sorted `graph` reshapes it.

    The new input is flattened again, so the computation is unchanged. Any other input is left as it is.
    """
    inputs = [value for value in graph.inputs if value.uses() and not value.is_initializer()]
    if len(inputs) != 1 or (flat := inputs[0]).shape is None or len(flat.shape) != 2:
        return
    batch_size, value_count = get_dims(flat)
    reshapes = [n for n in graph if n.op_type == "Reshape" and trace_upstream(get_operand(n), _ELEMENTWISE_OPS) is flat]
    image_shapes = {_read_image_shape(get_operand(node, 1), value_count) for node in reshapes}
    if len(image_shapes) != 1 or (image_shape := image_shapes.pop()) is None:
        raise ModelError(
            f"The model's input {flat.name!r} has shape {flat.shape}, and no Reshape in its graph gives the image's "
            "height, width and channel order. Export it with an input of shape [batch, channels, height, width], "
            "and flatten that inside the model."
        )
    image = ir.Value(type=flat.type, shape=ir.Shape([batch_size if batch_size > 0 else BATCH_DIM, *image_shape]))
    graph.inputs[list(graph.inputs).index(flat)], image.name = image, flat.name
    replace_value(flat, GraphBuilder(graph, graph[0]).Reshape(image, [-1, math.prod(image_shape)]))


def _read_image_shape(target_shape: ir.Value, value_count: int) -> tuple[int, ...] | None:
    """Return the axes of `target_shape` after the batch axis, or None unless they are two or three constants."""
    node = target_shape.producer()
    is_concatenated = node is not None and node.op_type == "Concat"  # the first operand is the batch size
    parts = node.inputs[1:] if node is not None and is_concatenated else [target_shape]
    tensors = [ir.convenience.get_const_tensor(trace_upstream(x, {"Unsqueeze", "Cast"})) for x in filter(None, parts)]
    if any(tensor is None for tensor in tensors):
        return None
    dims = [int(dim) for tensor in tensors if tensor is not None for dim in np.ravel(tensor.numpy())]
    dims = dims if is_concatenated else dims[1:]
    if dims.count(-1) == 1 and 0 not in dims:
        dims[dims.index(-1)] = value_count // -math.prod(dims)
    is_complete = len(dims) in (2, 3) and min(dims) > 0 and value_count in (math.prod(dims), -1)
    return tuple(dims) if is_complete else None
