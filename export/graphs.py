"""Utilities for inspecting and extending ONNX graphs.

In a normalized graph every tensor has a known shape. The one axis that scales with the batch size is symbolic
("N", or "64*N" for windowed attention); every other axis is static.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

OPSET = 20  # from 22 on, MaxPool has no CUDA kernel
BATCH_DIM = "N"
QDQ_OPS = ("QuantizeLinear", "DequantizeLinear")  # for 16 bits, they are in ONNX Runtime's own domain
WEIGHTED_OPS = ("Conv", "MatMul", "Gemm")


def get_dims(value: ir.Value) -> tuple[int, ...]:
    """Return the shape of `value` with -1 for the batch axis, as Reshape expects."""
    assert value.shape is not None, value.name
    return tuple(dim if isinstance(dim, int) else -1 for dim in value.shape)


def get_attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    """Return the value of the attribute `name` of `node`, or `default` if it is unset."""
    return node.attributes[name].value if name in node.attributes else default


def set_attributes(node: ir.Node, **attributes: Any) -> None:
    """Set `attributes` on `node`. A value of None removes the attribute."""
    for name, value in attributes.items():
        node.attributes.pop(name, None)
        if value is not None:
            node.attributes[name] = ir.convenience.convert_attribute(name, value)


def get_operand(node: ir.Node, index: int = 0) -> ir.Value:
    """Return the required input `index` of `node`."""
    value = node.inputs[index]
    assert value is not None, node.name
    return value


def get_constant(node: ir.Node, index: int, default: Any = None) -> Any:
    """Return input `index` of `node` as an array: `default` if it is omitted, None if it is computed."""
    value = node.inputs[index] if index < len(node.inputs) else None
    if value is None:
        return default
    return None if value.const_value is None else value.const_value.numpy()


def get_int_list(node: ir.Node, index: int, default: Iterable[int] = ()) -> list[int]:
    """Return the constant input `index` of `node`, such as axes or pads, as a list."""
    return np.ravel(get_constant(node, index, list(default))).tolist()


def trace_upstream(value: ir.Value, op_types: Collection[str]) -> ir.Value:
    """Follow first inputs upstream from `value` while the producer's type is in `op_types`."""
    while (node := value.producer()) is not None and node.op_type in op_types:
        value = get_operand(node)
    return value


def find_trailing_nodes(value: ir.Value) -> set[ir.Node]:
    """Return the nodes upstream of `value` that reach it without passing through a weighted operator."""
    nodes, stack = set(), [value.producer()]
    while stack:
        node = stack.pop()
        if node is not None and node not in nodes and node.op_type not in WEIGHTED_OPS:
            nodes.add(node)
            stack += node.predecessors()
    return nodes


def get_layer_names(value: ir.Value) -> tuple[str, ...]:
    """Return the names of the modules whose output is `value`."""
    return value.meta.get("layers", ())


def replace_value(old: ir.Value, new: ir.Value) -> None:
    """Replace all uses of `old` with `new`, and transfer its layer names."""
    new.meta["layers"] = get_layer_names(new) + get_layer_names(old)
    old.meta["layers"] = ()
    ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)


def find_downstream(graph: ir.Graph, sources: Iterable[ir.Value]) -> set[ir.Value]:
    """Return `sources` and all tensors whose values, not only whose shapes, depend on them."""
    reached = set(sources)
    for node in graph:
        if node.op_type not in ("Shape", "Size") and not reached.isdisjoint(_list_all_inputs(node)):
            reached.update(node.outputs)
    return reached


def prune_graph(graph: ir.Graph) -> None:
    """Remove the nodes and initializers that no output of `graph` depends on."""
    live_values: set[ir.Value | None] = set(graph.outputs)
    for node in reversed(graph):
        if live_values.isdisjoint(node.outputs):
            for index in range(len(node.inputs)):
                node.replace_input_with(index, None)
            graph.remove(node)
        else:
            live_values.update(_list_all_inputs(node))
    for name, value in list(graph.initializers.items()):
        if value not in live_values:
            del graph.initializers[name]


def _list_all_inputs(node: ir.Node) -> list[ir.Value | None]:
    """Return the inputs of `node`, including the outer-scope values that its subgraphs capture."""
    values = list(node.inputs)
    for attr in node.attributes.values():
        if attr.type == ir.AttributeType.GRAPH:
            values += [value for inner_node in attr.as_graph() for value in _list_all_inputs(inner_node)]
    return values


class GraphBuilder:
    """Adds nodes to a graph, as in `b.Mul(x, 0.5)`. Inputs that are not graph values become constants.

    Identical nodes are deduplicated, so that several gradients share their masks. Nodes are inserted before
    `anchor`, or appended if it is None.
    """

    def __init__(self, graph: ir.Graph, anchor: ir.Node | None = None) -> None:
        self.graph = graph
        self.anchor = anchor
        self._used_names = set(ir.convenience.create_value_mapping(graph))
        self._used_names.update(node.name or "" for node in graph)
        self._cache: dict[Any, Any] = {}

    def __getattr__(self, op_type: str) -> Any:
        return lambda *inputs, **attributes: self.add_node(op_type, inputs, attributes)[0]

    def add_node(
        self, op_type: str, inputs: Sequence[Any], attributes: dict[str, Any], output_count: int = 1
    ) -> Sequence[ir.Value]:
        """Add a node, or reuse an identical one, and return its outputs."""
        values = [x if x is None or isinstance(x, ir.Value) else self.add_constant(x) for x in inputs]
        key = (op_type, *values, repr(attributes), output_count)
        if key not in self._cache:
            node = ir.node(op_type, values, attributes, num_outputs=output_count, name=self.make_unique_name(op_type))
            for output in node.outputs:
                output.name = self.make_unique_name(op_type.lower())
            if self.anchor is None:
                self.graph.append(node)
            else:
                self.graph.insert_before(self.anchor, node)
            self._cache[key] = node.outputs
        return self._cache[key]

    def add_constant(self, data: Any) -> ir.Value:
        """Add `data` as an initializer, converting float64 to float32."""
        array = np.asarray(data, order="C")
        if array.dtype == np.float64:
            array = array.astype(np.float32 if array.size else np.int64)
        key = (array.dtype, array.shape, array.tobytes()) if array.size <= 64 else object()
        if key not in self._cache:
            tensor = ir.Tensor(array, name=self.make_unique_name("constant"))
            value = ir.val(tensor.name, tensor.dtype, array.shape, const_value=tensor)
            self.graph.register_initializer(value)
            self._cache[key] = value
        return self._cache[key]

    def make_unique_name(self, prefix: str) -> str:
        """Reserve and return an unused name that starts with `prefix`."""
        suffix = len(self._used_names)
        while (name := f"{prefix}.{suffix}") in self._used_names:
            suffix += 1
        self._used_names.add(name)
        return name

    def claim_name(self, value: ir.Value, name: str) -> None:
        """Assign `name` to `value`, renaming any other tensor that has it."""
        if name in self._used_names:
            existing = ir.convenience.create_value_mapping(self.graph).get(name)
            if existing is not None and existing is not value:
                existing.name = self.make_unique_name(name)
        self._used_names.add(name)
        value.name = name
