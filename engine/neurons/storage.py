"""Serialization of the concept probes' moments to and from a result's arrays."""

import zlib

import numpy as np

from ...export.errors import InputError
from ...kernels.moments import compute_quantized_cholesky
from ..results.neurons import ConceptProbe
from ..results.result import StoredResult
from .discriminant import Moments

# Part of the stored format.
_QUANTIZATION_SCALE, _RIDGE = 256, 0.1


def serialize_moments(moments: Moments, prefix: str) -> dict[str, np.ndarray]:
    """Return the arrays of `moments`, with keys under `prefix`.

    The correlation matrix would dominate a result's size, so it is stored as a quantized, compressed
    Cholesky factor, which takes about five bits per entry.
    """
    arrays = dict(vars(moments))
    factor = compute_quantized_cholesky(arrays.pop("correlation"), _RIDGE, _QUANTIZATION_SCALE)
    quantized = np.rint(factor[np.tri(len(factor), k=-1, dtype=bool)] * _QUANTIZATION_SCALE).astype("<i2")
    # The offset makes nearly all high bytes zero, and the transpose makes them contiguous.
    byte_planes = (quantized + 128).view(np.uint8).reshape(-1, 2).T.tobytes()
    compressor = zlib.compressobj(strategy=zlib.Z_RLE)
    arrays["factor"] = np.frombuffer(compressor.compress(byte_planes) + compressor.flush(), np.uint8)
    arrays["diagonal"] = factor.diagonal().copy()
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def load_moments(result: StoredResult, concept: ConceptProbe) -> Moments:
    """Return the moments stored in `result`, restricted to `concept`."""
    prefix = f"{concept.moments}/"
    arrays = {key.removeprefix(prefix): array for key, array in result.arrays.items() if key.startswith(prefix)}
    if not arrays:
        raise InputError("This run was saved without its arrays, which hold its classifiers.")
    if "factor" in arrays:  # otherwise the exact matrix is stored
        factor = np.diag(arrays.pop("diagonal"))
        byte_planes = np.frombuffer(zlib.decompress(arrays.pop("factor").tobytes()), np.uint8).reshape(2, -1)
        quantized = np.frombuffer(byte_planes.T.tobytes(), "<i2") - 128
        factor[np.tri(len(factor), k=-1, dtype=bool)] = quantized / _QUANTIZATION_SCALE
        arrays["correlation"] = factor @ factor.T - _RIDGE * np.eye(len(factor), dtype=np.float32)
    return Moments(**arrays).select_concepts([concept.column])
