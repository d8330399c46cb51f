"""Kernels for the `[neurons, neurons]` correlation matrix."""

import numpy as np
from numpy.typing import NDArray

from .compilation import kernel


@kernel
def compute_correlations(
    product_sums: np.ndarray, row_count: int, mean: np.ndarray, inverse_std: np.ndarray
) -> NDArray[np.float32]:
    """Return the correlation matrix from `product_sums` (XᵀX over `row_count` rows), `mean` and `inverse_std`."""
    out = np.empty(product_sums.shape, np.float32)
    for i in range(len(mean)):
        for j in range(len(mean)):
            out[i, j] = (product_sums[i, j] / row_count - mean[i] * mean[j]) * (inverse_std[i] * inverse_std[j])
    return out


@kernel
def gather_covariance(correlation: np.ndarray, ridge: float, members: NDArray[np.int64], out: np.ndarray) -> None:
    """Fill the lower triangle of `out` with the correlations among `members`, plus `ridge` on the diagonal."""
    for row in range(len(members)):
        source_row, out_row = correlation[members[row]], out[row]
        for column in range(row + 1):
            out_row[column] = source_row[np.uint64(members[column])]
        out_row[row] += ridge


def compute_quantized_cholesky(correlation: np.ndarray, ridge: float, resolution: int) -> NDArray[np.float32]:
    """Return the lower Cholesky factor of `correlation` + `ridge` I, with quantized off-diagonal entries.

    They are multiples of 1 / `resolution`. Each compensates for the rounding of the preceding ones, so the
    error of every reconstructed correlation is at most about 0.5 / `resolution`.
    """
    factor = np.zeros(correlation.shape, np.float32)
    _factorize_quantized(correlation, ridge, resolution, factor)
    return factor


@kernel
def _factorize_quantized(correlation: np.ndarray, ridge: float, resolution: int, factor: np.ndarray) -> None:
    for row in range(len(factor)):
        current_row = factor[row]
        for column in range(row + 1):
            pivot_row, dot_product = factor[column], np.float32(0)
            for k in range(column):
                dot_product += current_row[k] * pivot_row[k]
            residual = correlation[row, column] - dot_product
            if column < row:
                current_row[column] = np.rint(residual / pivot_row[column] * resolution) / resolution
            else:
                current_row[row] = np.sqrt(max(residual + ridge, ridge / 2))
