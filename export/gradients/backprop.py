"""Backpropagation through an ONNX graph."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from ..graphs import QDQ_OPS, GraphBuilder, find_downstream, get_operand
from .rule import Rule
from .table import RULES, propagates_gradient

_DISCRETE_DTYPES = (ir.DataType.BOOL, ir.DataType.INT32, ir.DataType.INT64)


def find_backward_path(
    graph: ir.Graph, sources: Sequence[ir.Value], output: ir.Value
) -> list[tuple[ir.Node, list[int]]]:
    """Return the nodes between `sources` and `output` in reverse topological order.

    Each node is paired with the indices of its inputs that are on the path.
    """
    dependents = find_downstream(graph, sources)
    required, steps = {output}, []
    for node in reversed(graph):
        if propagates_gradient(node) and not required.isdisjoint(node.outputs):
            indices = [index for index, value in enumerate(node.inputs) if _needs_gradient(value, dependents)]
            required.update(get_operand(node, index) for index in indices)
            if indices:
                steps.append((node, indices))
    return steps


def _needs_gradient(value: ir.Value | None, dependents: set[ir.Value]) -> bool:
    """Return whether `value` is in `dependents` and is not discrete.

    Indices and conditions may depend on the input image, but are piecewise constant.
    """
    return value is not None and value in dependents and value.dtype not in _DISCRETE_DTYPES


def find_unsupported_operators(graph: ir.Graph) -> dict[ir.Value, frozenset[str]]:
    """Map each tensor that the logits' gradient reaches to the operators on its path that have no rule."""
    unsupported: dict[ir.Value, frozenset[str]] = {graph.outputs[0]: frozenset()}
    dependents = find_downstream(graph, graph.inputs)
    for node in reversed(graph):
        inherited = [unsupported[value] for value in node.outputs if value in unsupported]
        if not inherited or not propagates_gradient(node):
            continue
        rule = RULES.get(node.op_type) if node.domain == "" or node.op_type in QDQ_OPS else None
        name = f"{node.domain}.{node.op_type}".lstrip(".")
        for index, value in enumerate(node.inputs):
            if value is not None and _needs_gradient(value, dependents):
                node_operators = {name} if rule is None else set()
                if rule is not None and not (index in (rule.inputs or [index]) and rule.applies(node)):
                    node_operators = {f"{name} (in this form)"}
                unsupported[value] = unsupported.get(value, frozenset()).union(node_operators, *inherited)
        for attr in node.attributes.values():
            if attr.type == ir.AttributeType.GRAPH:  # If and Loop subgraphs capture outer-scope tensors
                for subgraph_node in attr.as_graph().all_nodes():
                    for value in dependents.intersection(subgraph_node.inputs):
                        unsupported[value] = unsupported.get(value, frozenset()).union({name}, *inherited)
    return unsupported


def backpropagate(
    b: GraphBuilder, output: ir.Value, seed: ir.Value, sources: Sequence[ir.Value], rules: Mapping[str, Rule]
) -> list[ir.Value]:
    """Add the nodes that propagate `seed`, the gradient at `output`, and return the gradients of `sources`."""
    gradients = {output: seed}
    for node, indices in find_backward_path(b.graph, sources, output):
        output_gradients = [gradients.get(value) for value in node.outputs]
        for index in indices:
            value = node.inputs[index]
            assert value is not None
            contribution = rules[node.op_type].backward(
                b, node, output_gradients if len(output_gradients) > 1 else output_gradients[0], index
            )
            total = b.Add(gradients[value], contribution) if value in gradients else contribution
            # ONNX Runtime keeps its blocked layout across an Add or Mul only where it knows the shapes.
            for gradient in (contribution, total):
                if gradient.shape is None:
                    gradient.dtype, gradient.shape = ir.DataType.FLOAT, value.shape
            gradients[value] = total
    return [gradients[source] for source in sources]
