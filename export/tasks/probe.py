"""Run a graph on a test image, to see the shapes and values of tensors that the file doesn't declare."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ..errors import ModelError
from ..graphs import get_dims, prune_graph
from ..storage import serialize_model

type Samples = dict[ir.Value, np.ndarray]


def sample_tensors(model: ir.Model, tensors: Sequence[ir.Value], image: np.ndarray) -> Samples:
    """Return the value of each of `tensors` for a batch of `image`, which is in the model's input format.

    The batch has one image, unless the model fixes its size. Sequences and maps are omitted.
    """
    from ..onnx_runtime import GraphSession

    tensors, model = list(dict.fromkeys(tensors)), model.clone()
    graph, clones = model.graph, ir.convenience.create_value_mapping(model.graph)
    graph.outputs.clear()
    graph.outputs.extend(clones[tensor.name or ""] for tensor in tensors)
    prune_graph(graph)
    for unused in [value for value in graph.inputs if not value.uses()]:
        graph.inputs.remove(unused)
    model.ir_version = min(max(model.ir_version, 4), 10)
    try:
        (images,) = graph.inputs
        batch_size = 1 if images.shape is None else max(get_dims(images)[0], 1)
        session = GraphSession(serialize_model(model), ["CPUExecutionProvider"], optimize=False)
        arrays = session.run(None, {images.name: np.repeat(image[None], batch_size, axis=0)})
    except Exception as error:  # ONNX Runtime's exceptions share no narrower base
        raise ModelError(f"ONNX Runtime can't run the model on an input of shape {image.shape}: {error}") from error
    return {tensor: array for tensor, array in zip(tensors, arrays, strict=True) if isinstance(array, np.ndarray)}
