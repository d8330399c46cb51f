"""Regressors: their outputs are used unchanged. Only their last operators can tell them from classifiers."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from ..errors import ModelError
from ..graphs import find_trailing_nodes, get_constant, get_dims, get_operand, trace_upstream
from .channels import PASSTHROUGH_OPS
from .decoding import DecodedOutputs, RawOutputs
from .log_odds import MOVEMENT_OPS

_NON_NEGATIVE_OPS = {"Abs", "Exp", "Relu", "Sigmoid", "Softplus"}
_MAX_WIDTH = 2048  # of one output tensor; more is a map, such as of depth
MAX_REGRESSION_OUTPUTS = 16  # with more, a bounded output is a capped logit, as after a tanh
_MAX_LOGIT_OFFSET = 10.0  # as prior log-odds, 1 in 22,000
_MAX_TYPICAL_LOGIT = 20.0


def decode_regression(raw: RawOutputs) -> DecodedOutputs:
    columns, labels = [], []
    for tensor, name, sample in zip(raw.tensors, raw.selection.names, raw.selection.samples, strict=True):
        if tensor.dtype != ir.DataType.FLOAT or get_dims(tensor)[:1] != (-1,) or (width := sample.size) > _MAX_WIDTH:
            raise ModelError(
                f"The output {name!r} is {tensor.dtype} {tensor.shape}, but a regressor's is float [N, outputs], "
                f"with at most {_MAX_WIDTH} outputs."
            )
        columns.append(tensor if sample.ndim == 2 else raw.b.Reshape(tensor, [-1, width]))
        labels += [name] if width == 1 else [f"{name}_{index}" for index in range(width)]
    values = columns[0] if len(columns) == 1 else raw.b.Concat(*columns, axis=1)
    return DecodedOutputs("regression", "linear", values, defaults={"labels": labels})


def reject_apparent_regressor(
    scores: ir.Value, samples: np.ndarray | None, options: Mapping[str, Any], has_class_labels: bool
) -> None:
    """Raise ModelError if `scores` [N, outputs], which no softmax or sigmoid follows, don't look like logits.

    `samples` are their values for the test images, if known. The `task` or `head` option settles the question.
    With `has_class_labels`, evidence that a classifier may also show is ignored.
    """
    if {"task", "head"} & options.keys() or samples is None:
        return
    output_count, reason = get_dims(scores)[1], None
    if samples.min() > _MAX_TYPICAL_LOGIT and not has_class_labels:
        reason = f"are over {_MAX_TYPICAL_LOGIT:g} on every test image"
    elif output_count <= MAX_REGRESSION_OUTPUTS and not (output_count == 1 and has_class_labels):
        is_bounded = any(node.op_type == "Tanh" and _is_vector_node(node) for node in find_trailing_nodes(scores))
        reason = "are computed from a Tanh" if is_bounded else None
    if output_count == 1 and samples.min() >= 0:
        reason = _explain_positive_output(scores, samples.min()) or reason
    if reason is not None:
        raise ModelError(
            f"The model may be a regressor, since its outputs {reason}, unlike a classifier's logits. State which "
            'it is, with `task="regression"` or `task="classification"`.'
        )


def _is_vector_node(node: ir.Node) -> bool:
    shape = get_dims(node.outputs[0])
    return len(shape) < 4 and math.prod(shape[1:]) <= 4 * MAX_REGRESSION_OUTPUTS


def _explain_positive_output(value: ir.Value, min_sample: float) -> str | None:
    """Return what keeps the single output `value` from being negative, as a logit must be for the first class."""
    while (node := trace_upstream(value, MOVEMENT_OPS | PASSTHROUGH_OPS).producer()) is not None:
        if node.op_type in _NON_NEGATIVE_OPS or (node.op_type == "Clip" and np.all(get_constant(node, 1, -1) == 0)):
            return f"are computed from a {node.op_type}"
        constants = [get_constant(node, index) for index in range(len(node.inputs))]
        offsets = {"Add": constants, "Gemm": constants[2:], "Conv": constants[2:]}.get(node.op_type, [])
        if any(offset is not None and min(offset.min(), min_sample) > _MAX_LOGIT_OFFSET for offset in offsets):
            return f"have a constant offset of over {_MAX_LOGIT_OFFSET:g}"
        variables = [index for index, constant in enumerate(constants) if constant is None]
        if node.op_type not in ("Add", "Mul", "Div") or len(variables) != 1:
            break
        value = get_operand(node, variables[0])
    return None
