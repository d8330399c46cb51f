"""Infer every tensor's shape, fold constants, and make the batch axis dynamic.

The graph is traversed once, at two batch sizes simultaneously. A value that is equal in both runs is a
constant; an axis that differs is the batch axis. This resolves exporters' shape arithmetic without
symbolic algebra, and reveals where a fixed batch size was hard-coded.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir

from ..errors import ModelError
from ..graphs import (
    BATCH_DIM,
    QDQ_OPS,
    GraphBuilder,
    get_attribute,
    get_constant,
    get_dims,
    get_operand,
    replace_value,
    set_attributes,
)
from .batch import ADAPTERS, BatchTrace
from .evaluation import Shape, evaluate_node, get_function_body, infer_outputs, needs_decomposition

MAX_FOLDED_ELEMENTS = 2**28  # a few bytes of graph must not be able to exhaust memory
_UNFOLDABLE_OP_PREFIXES = ("DequantizeLinear", "Random", "Bernoulli", "Multinomial", "Loop", "Scan")


def trace_shapes(graph: ir.Graph, image_shape: Shape, declared_batch_size: int) -> None:
    """Annotate and simplify `graph` in place, for inputs of shape (N, *image_shape).

    `graph` must be sorted, at opset 20, with one input. `declared_batch_size` is 0 unless that input fixes it.
    """
    tracer = _ShapeTracer(graph, declared_batch_size)
    tracer.record_shapes(
        graph.inputs[0], ir.DataType.FLOAT, [(batch_size, *image_shape) for batch_size in tracer.trace.batch_sizes]
    )
    for node in list(graph):
        tracer.visit_node(node)


class _ShapeTracer:
    """Visits nodes in topological order and records their output shapes at both batch sizes."""

    def __init__(self, graph: ir.Graph, declared_batch_size: int) -> None:
        self.graph = graph
        self.b = GraphBuilder(graph)
        self.trace = BatchTrace(declared_batch_size)
        self.sequences: dict[ir.Value, Sequence[ir.Value]] = {}

    def visit_node(self, node: ir.Node) -> None:
        self.b.anchor = node
        try:
            replacements = self._simplify_node(node)
            if replacements is None:
                replacements = self._propagate_shapes(node)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            image_shape = "x".join(map(str, self.trace.get_shape(self.graph.inputs[0], 0)[1:]))
            raise ModelError(
                f"The model can't take a batch of inputs of shape {image_shape} (is `size` right?): "
                f"at {node.op_type} {node.name or node.outputs[0].name!r}: {error}"
            ) from error
        if replacements is not None:
            for old, new in zip(node.outputs, replacements, strict=False):
                self._ensure_visited(new)
                replace_value(old, new)

    def record_shapes(self, value: ir.Value, dtype: ir.DataType, shapes: Sequence[Shape]) -> None:
        self.trace.shapes[value] = shapes
        batch_size = self.trace.batch_sizes[0]
        value.dtype = dtype
        value.shape = ir.Shape(
            [
                a if a == b else BATCH_DIM if a == batch_size else f"{a // batch_size}*{BATCH_DIM}"
                for a, b in zip(*shapes, strict=True)
            ]
        )

    def _ensure_visited(self, value: ir.Value | None) -> None:
        """Visit the producers of `value` that were inserted before the current node."""
        if value is not None and value not in self.trace.shapes and (node := value.producer()) is not None:
            for source in node.inputs:
                self._ensure_visited(source)
            self.visit_node(node)

    def _get_input_shapes(self, node: ir.Node, run: int) -> list[Shape | None]:
        return [None if value is None else self.trace.get_shape(value, run) for value in node.inputs]

    def _simplify_node(self, node: ir.Node) -> Sequence[ir.Value] | None:
        """Return simpler tensors that replace the outputs of `node`, or None."""
        if node.domain != "":
            return None
        if node.op_type == "CastLike":
            node.op_type = "Cast"
            set_attributes(node, to=int(get_operand(node, 1).dtype or 0))
            node.resize_inputs(1)
        if node.op_type in ("Identity", "Dropout") or (
            node.op_type == "Cast" and get_attribute(node, "to") == get_operand(node).dtype
        ):
            return [get_operand(node)]
        if node.op_type == "If" and (condition := get_constant(node, 0)) is not None:
            branch: ir.Graph = get_attribute(node, "then_branch" if condition.item() else "else_branch")
            weights = {
                x: self.b.add_constant(x.const_value.numpy()) for x in branch.initializers.values() if x.const_value
            }
            return self._inline_body(node, branch, weights, {})
        if node.op_type == "SplitToSequence" and (chunks := self._lower_split_to_sequence(node)) is not None:
            self.sequences[node.outputs[0]] = chunks
            return []
        if node.op_type == "SequenceAt" and get_operand(node) in self.sequences and get_constant(node, 1) is not None:
            return [self.sequences[get_operand(node)][get_constant(node, 1).item()]]
        if (
            needs_decomposition(node)
            and (decomposition := get_function_body(node, self._get_input_shapes(node, 0))) is not None
        ):
            function, attributes = decomposition
            inputs = dict.fromkeys(function.inputs) | dict(zip(function.inputs, node.inputs, strict=False))
            return self._inline_body(node, function, inputs, attributes)
        return None

    def _lower_split_to_sequence(self, node: ir.Node) -> Sequence[ir.Value] | None:
        """Return the elements of a SplitToSequence (torch's `chunk` and `unbind`) as plain tensors, or None."""
        axis, sizes = get_attribute(node, "axis", 0), get_constant(node, 1, np.array(1))
        if sizes is None or any(consumer.op_type != "SequenceAt" for consumer in node.outputs[0].consumers()):
            return None
        if sizes.ndim == 0:
            length = self.trace.get_shape(get_operand(node), 0)[axis]
            sizes = np.diff([*range(0, length, sizes.item()), length])
        if (weights := get_constant(node, 0)) is not None:  # as in torch's attention, which packs three matrices
            chunks = list(map(self.b.add_constant, np.split(weights, np.cumsum(sizes)[:-1], axis)))
        else:
            chunks = self.b.add_node("Split", [get_operand(node), sizes], {"axis": axis}, len(sizes))
        should_squeeze = get_constant(node, 1) is None and not get_attribute(node, "keepdims", 1)
        return [self.b.Squeeze(chunk, [axis]) for chunk in chunks] if should_squeeze else chunks

    def _inline_body(
        self, node: ir.Node, body: ir.Graph | ir.Function, value_map: dict, attributes: dict
    ) -> list[ir.Value]:
        """Copy the nodes of `body` into the graph before `node`, and return the copied outputs."""
        copies = []
        for body_node in body:
            attrs = [
                ir.convenience.convert_attribute(attr.name, attributes[attr.ref_attr_name]) if attr.is_ref() else attr
                for attr in body_node.attributes.values()
            ]
            inputs = [value_map.get(value, value) for value in body_node.inputs]
            copy = ir.Node(body_node.domain, body_node.op_type, inputs, attrs, num_outputs=len(body_node.outputs))
            for old, new in zip(body_node.outputs, copy.outputs, strict=True):
                new.name, value_map[old] = self.b.make_unique_name(body_node.op_type.lower()), new
            copies.append(copy)
        # A placeholder consumer tracks the outputs, which may be replaced while the copies are simplified.
        placeholder = ir.node("Identity", [value_map.get(value, value) for value in body.outputs])
        self.graph.insert_before(node, [*copies, placeholder])
        for copy in copies:
            self.visit_node(copy)
        return [get_operand(placeholder, index) for index in range(len(placeholder.inputs))]

    def _propagate_shapes(self, node: ir.Node) -> Sequence[ir.Value] | None:
        """Record the output shapes of `node`, and the values where known. Return the outputs if constant."""
        trace = self.trace
        inputs = [value for value in node.inputs if value is not None]
        is_foldable = (
            node.domain == "" and not node.op_type.startswith(_UNFOLDABLE_OP_PREFIXES) and node.op_type != "If"
        )
        can_fold = is_foldable and all(trace.is_known(value) for value in inputs)
        if node.domain == "" and not can_fold and node.op_type in ADAPTERS:
            if (replacement := ADAPTERS[node.op_type](self.b, node, trace)) is not None:
                return [replacement]
            for value in node.inputs:
                self._ensure_visited(value)
        runs = (0,) if all(value.const_value is not None for value in inputs) else (0, 1)
        if node.op_type in ("Shape", "Size"):
            results = [[_evaluate_shape_op(node, trace.get_shape(get_operand(node), run))] for run in runs]
        else:
            inferred = [
                infer_outputs(node, self._get_input_shapes(node, run), trace.get_small_inputs(node, run))
                for run in runs
            ]
            if any(math.prod(shape) > MAX_FOLDED_ELEMENTS for _, shape in inferred[-1] or ()):
                can_fold = False
            if not can_fold:
                first, second = (
                    inferred[0] or self._get_declared_outputs(node, 0),
                    inferred[-1] or self._get_declared_outputs(node, 1),
                )
                for value, (dtype, small), (_, large) in zip(node.outputs, first, second, strict=True):
                    self.record_shapes(value, dtype, [small, large])
                self._check_batch_independence(node)
                return None
            results = [evaluate_node(node, [trace.get_array(value, run) for value in node.inputs]) for run in runs]
        pairs = list(zip(results[0], results[-1], strict=True))
        if all(small is large or np.array_equal(small, large) for small, large in pairs):
            return [self.b.add_constant(small) for small, _ in pairs]
        for value, (small, large) in zip(node.outputs, pairs, strict=True):
            self.record_shapes(value, ir.DataType.from_numpy(small.dtype), [small.shape, large.shape])
            trace.arrays[value] = (small, large)
        return None

    def _check_batch_independence(self, node: ir.Node) -> None:
        """Raise ModelError if `node` drops or mixes the images of a batch: results would be silently wrong."""
        batched = [x for x in node.inputs if x is not None and self.trace.get_batch_axis(x) is not None]
        if not batched:
            return
        axis = self.trace.get_batch_axis(node.outputs[0])
        is_softmax_over_batch = (
            "Softmax" in node.op_type and get_dims(node.outputs[0])[get_attribute(node, "axis", -1)] < 0
        )
        if axis is None or is_softmax_over_batch or get_attribute(node, "training_mode", 0):
            raise ModelError(
                f"The model can't run on batches: its {node.op_type} {node.name!r} mixes or drops the images "
                "of a batch. Export it in evaluation mode, with a dynamic batch axis."
            )

    def _get_declared_outputs(self, node: ir.Node, run: int) -> list[tuple[ir.DataType, Shape]]:
        """Return the dtypes and shapes declared in the file, with batch axis 0, where ONNX can't infer them."""
        outputs = []
        for value in node.outputs:
            sample_shape = [] if value.shape is None else list(value.shape)[1:]
            if (
                node.domain == ""
                or value.dtype is None
                or not sample_shape
                or not all(isinstance(n, int) for n in sample_shape)
            ):
                unsupported = {
                    f"{n.domain}.{n.op_type}" for n in self.graph if n.domain and n.op_type not in QDQ_OPS
                } | {f"{node.domain}.{node.op_type}".lstrip(".")}
                raise ModelError(
                    f"The model uses operators whose output shapes can't be inferred: "
                    f"{', '.join(sorted(unsupported))}. Export it with standard ONNX operators, and use the "
                    "file from before any runtime's optimization."
                )
            outputs.append((value.dtype, (self.trace.batch_sizes[run], *sample_shape)))
        return outputs


def _evaluate_shape_op(node: ir.Node, shape: Shape) -> np.ndarray:
    if node.op_type == "Size":
        return np.array(math.prod(shape), np.int64)
    return np.array(shape[get_attribute(node, "start", 0) : get_attribute(node, "end")], np.int64)
