"""A graph builder for normalized graphs, in which every tensor needs a known shape."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from ..graphs import BATCH_DIM, GraphBuilder, get_constant
from ..passes.evaluation import Shape, infer_outputs


class ShapedBuilder(GraphBuilder):
    """Infers the dtype and shape of each node that it adds. The node's inputs must have theirs."""

    @classmethod
    def from_builder(cls, builder: GraphBuilder) -> ShapedBuilder:
        """Return a builder that shares the graph and the reserved names of `builder`."""
        shaped = cls(builder.graph, builder.anchor)
        shaped._used_names = builder._used_names
        return shaped

    def add_node(
        self, op_type: str, inputs: Sequence[Any], attributes: dict[str, Any], output_count: int = 1
    ) -> Sequence[ir.Value]:
        outputs = super().add_node(op_type, inputs, attributes, output_count)
        node = outputs[0].producer()
        assert node is not None
        arrays = [get_constant(node, index) for index in range(len(node.inputs))]
        single, double = (
            infer_outputs(node, [x and _get_concrete_shape(x, batch_size) for x in node.inputs], arrays)
            for batch_size in (1, 2)
        )
        if single is None or double is None:
            raise ValueError(f"the output shape of a decoder's {op_type} is unknown")
        for value, (dtype, small), (_, large) in zip(outputs, single, double, strict=True):
            dims = [
                a if a == b else BATCH_DIM if a == 1 else f"{a}*{BATCH_DIM}" for a, b in zip(small, large, strict=True)
            ]
            value.dtype, value.shape = dtype, ir.Shape(dims)
        return outputs


def _get_concrete_shape(value: ir.Value, batch_size: int) -> Shape:
    assert value.shape is not None, value.name
    return tuple(
        dim if isinstance(dim, int) else batch_size * int(str(dim).removesuffix(BATCH_DIM).rstrip("*") or 1)
        for dim in value.shape
    )
