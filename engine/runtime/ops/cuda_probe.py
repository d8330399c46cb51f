"""A minimal graph run, which shows whether CUDA and cuDNN load."""

import contextlib
import io
from typing import Any

import numpy as np
import onnxruntime as ort

from ....export.onnx_runtime import GraphSession
from .parsing import parse_graph

CUDA_PROVIDER = "CUDAExecutionProvider"
# A convolution, because cuDNN is loaded only when one runs.
_GRAPH = "cuda_probe (float[1, 1, 3, 3] x) => (float[1, 1, 1, 1] y) { y = Conv (x, x) }"


def run_cuda_probe(providers: list[Any]) -> None:
    """Run a convolution with the execution `providers`. Raises if it fails or falls back to the CPU."""
    with contextlib.redirect_stdout(io.StringIO()) as loader_output:
        ort.preload_dlls()
    ort.set_default_logger_severity(3)  # otherwise each CUDA session warns of a missing plugin on stderr
    session = GraphSession(parse_graph(_GRAPH), providers)
    if CUDA_PROVIDER not in session.get_providers():
        raise RuntimeError(loader_output.getvalue().strip() or "the CUDA provider did not load")
    session.run(None, {"x": np.ones((1, 1, 3, 3), np.float32)})
