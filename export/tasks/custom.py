"""Apply a user's decoder to a detector whose layout is unknown."""

from collections.abc import Callable, Mapping

import onnx_ir as ir

from ..errors import ModelError
from ..graphs import OPSET, GraphBuilder, prune_graph
from ..passes.names import assign_module_names
from ..passes.opset import convert_opset

# Maps a builder and the graph's tensors, by name, to the boxes [N, anchors, 4] as corners in input pixels,
# and the class probabilities [N, anchors, classes].
type CustomDecoder = Callable[[GraphBuilder, Mapping[str, ir.Value]], tuple[ir.Value, ir.Value]]


def apply_custom_decoder(model: ir.Model, decoder: CustomDecoder) -> ir.Model:
    """Return `model`, which is consumed, with the outputs `boxes` and `scores` that `decoder` adds."""
    if model.opset_imports.get("", OPSET) < OPSET:
        assign_module_names(model.graph, {})  # the conversion keeps layer names, but not the scopes behind them
        model = convert_opset(model)
    graph, b = model.graph, GraphBuilder(model.graph)
    try:
        boxes, scores = decoder(b, ir.convenience.create_value_mapping(graph))
    except Exception as error:
        names = ", ".join(repr(value.name) for value in graph.outputs)
        raise ModelError(f"`decoder` raised {error!r}. The model's outputs are {names}.") from error
    graph.outputs.clear()
    for name, value in (("boxes", boxes), ("scores", scores)):
        graph.outputs.append(b.Cast(value, to=ir.DataType.FLOAT))
        graph.outputs[-1].dtype = ir.DataType.FLOAT
        b.claim_name(graph.outputs[-1], name)
    prune_graph(graph)
    return model
