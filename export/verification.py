"""Verify on import that the graph passes have not changed what the model computes."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from .errors import ModelError
from .graphs import prune_graph
from .preprocessing import InputFormat
from .storage import serialize_model

Scorer = Callable[[np.ndarray], np.ndarray]

# Relative to the largest absolute score. Lower-precision models round differently when run in float32.
_TOLERANCES = {"float": 1e-3, "half": 0.05, "quantized": 0.25}
_MAX_FIXED_BATCH_SIZE = 1024


def require_permission(problem: str, remedy: str, options: Mapping[str, Any]) -> None:
    """Raise ModelError for `problem`, a check that could not be made, unless `options` has `allow_unverified`."""
    if not options.get("allow_unverified"):
        raise ModelError(f"{problem} {remedy} To continue at the risk of wrong findings, pass `allow_unverified=True`.")


def make_test_images(height: int, width: int) -> np.ndarray:
    """Return two uint8 images [2, height, width, 3] of colored blocks with added noise.

    Constant regions would produce ties, at which the derivative is undefined.
    """
    rng = np.random.default_rng(0)
    blocks = rng.uniform(0, 192, (2, 8, 8, 3))
    rows, columns = np.arange(height) * 8 // height, np.arange(width) * 8 // width
    return (blocks[:, rows][:, :, columns] + rng.uniform(0, 64, (2, height, width, 3))).astype(np.uint8)


def make_test_inputs(input_format: InputFormat, options: Mapping[str, Any]) -> np.ndarray:
    """Return the test images in the model's native layout and dtype, in roughly its training range."""
    images = make_test_images(*input_format.size)[..., : input_format.channel_count]
    images = images.transpose(0, 3, 1, 2) if input_format.layout == "NCHW" else images.reshape(-1, *input_format.shape)
    scale = options.get("scale", 1 / 255 if input_format.dtype.is_floating_point() else 1)
    values = (images * scale - np.mean(options.get("mean", 0))) / np.mean(options.get("std", 1))
    return np.ascontiguousarray(values, input_format.dtype.numpy())


def build_runner(model: ir.Model, output_names: Sequence[str]) -> Callable[[np.ndarray], Sequence[Any]]:
    """Return a function that runs `model` unoptimized on its only input, and returns the tensors `output_names`."""
    from .onnx_runtime import GraphSession

    model = model.clone()
    graph = model.graph
    graph.sort()
    tensors = ir.convenience.create_value_mapping(graph)
    graph.outputs.clear()
    graph.outputs.extend(tensors[name] for name in output_names)
    prune_graph(graph)
    (graph_input,) = (value for value in graph.inputs if value.uses() and value.const_value is None)
    graph.inputs.clear()
    graph.inputs.append(graph_input)
    model.ir_version = min(max(model.ir_version, 4), 10)  # before 4, weights had to be inputs too
    session = GraphSession(serialize_model(model), ["CPUExecutionProvider"], optimize=False)
    return lambda inputs: session.run(None, {graph_input.name: inputs})


def build_scorer(model: ir.Model, output_name: str) -> Scorer:
    """Return a function that runs `model` unoptimized up to `output_name`, giving one row per input."""
    run_model = build_runner(model, [output_name])
    return lambda inputs: np.asarray(run_model(inputs)[0], np.float64).reshape(len(inputs), -1)


def measure_relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the largest difference, relative to the largest finite value of `expected`. NaN equals only NaN."""
    if actual.shape != expected.shape:
        return math.inf
    differs = ~np.isclose(actual, expected, 0, 0, equal_nan=True)
    error = np.nan_to_num(np.abs(actual[differs] - expected[differs]), nan=math.inf, posinf=math.inf).max(initial=0)
    return float(error / np.abs(expected[np.isfinite(expected)]).max(initial=1e-6))


class ImportVerifier:
    """Compares an imported model with the scores that ONNX Runtime computes for the unmodified source.

    `unverified_reason` is None unless ONNX Runtime can't run that source.
    """

    def __init__(self, source: ir.Model, output_name: str, batch_size: int, inputs: np.ndarray) -> None:
        """`output_name` is the tensor of scores. `batch_size` is 0 unless `source` has a fixed one."""
        self.inputs = inputs.astype(np.float32)
        self._precision = _detect_precision(source)
        self._expected: np.ndarray | None = None
        self.unverified_reason: str | None = None
        try:
            self._expected = _score_individually(build_scorer(source, output_name), inputs, batch_size)
        except Exception as error:  # ONNX Runtime's exceptions share no narrower base
            self.unverified_reason = f"ONNX Runtime can't run the original model ({str(error).strip().rstrip('.')})"

    def verify_model(self, imported: ir.Model) -> Scorer | None:
        """Return a scorer for `imported`, or None if neither it nor the source runs.

        Raises ModelError if its scores differ from the source's.
        """
        try:
            scorer = build_scorer(imported, imported.graph.outputs[0].name or "")
            actual = scorer(self.inputs)
        except Exception as error:
            if self._expected is None:  # its layers can still be listed
                return None
            raise ModelError(
                f"The model can't be made to run on batches. Export it with a dynamic batch axis. Cause: {error}"
            ) from error
        if self._expected is not None:
            _compare_scores(actual, self._expected, self._precision)
        return scorer


def _score_individually(scorer: Scorer, inputs: np.ndarray, batch_size: int) -> np.ndarray:
    """Score each input in a separate batch, which exposes a model that mixes the images of a batch."""
    if batch_size > _MAX_FIXED_BATCH_SIZE:
        raise ValueError(f"its batch is fixed at {batch_size}")
    return np.stack([scorer(np.repeat(x[None], batch_size or 1, axis=0))[0] for x in inputs])


def _detect_precision(model: ir.Model) -> str:
    if any("quantize" in node.op_type.lower() for node in model.graph):
        return "quantized"
    tensors = (ir.convenience.get_const_tensor(x) for node in model.graph for x in node.inputs if x is not None)
    half_dtypes = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
    return "half" if any(tensor is not None and tensor.dtype in half_dtypes for tensor in tensors) else "float"


def _compare_scores(actual: np.ndarray, expected: np.ndarray, precision: str) -> None:
    if (error := measure_relative_error(actual, expected)) <= _TOLERANCES[precision]:
        return
    hint = (
        "Audit the float model that it was quantized from."
        if precision == "quantized"
        else "Either an image's logits depend on the other images in its batch, or an operator was converted "
        "wrongly. Export the model again in evaluation mode, at opset 20 and with a dynamic batch axis."
    )
    raise ModelError(
        f"After import, the model's logits are {error:.1%} off those "
        f"that ONNX Runtime gives for the untouched model, so findings would be wrong. {hint}"
    )
