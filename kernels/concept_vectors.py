"""Concept activation vectors (CAVs) in dual form: weights on their examples, computed from a Gram matrix."""

import numpy as np

from .compilation import kernel


@kernel
def fit_dual_weights(
    gram: np.ndarray, members: np.ndarray, positive_count: int, ridge: float, weights: np.ndarray
) -> None:
    """Fill `weights` with the coefficients that combine each row of `members` into a unit-norm CAV.

    `members` indexes `gram` and, like `weights`, is `[problems, examples]`. The first `positive_count` examples
    of a row are the concept's. The CAV is that of a centered ridge regression with a penalty of `ridge` times
    the mean diagonal; with `ridge` infinite, the difference of the means. Identical examples get zero weights.
    """
    size = members.shape[1]
    # The upper triangle, padded to whole blocks and SIMD vectors, augmented with the labels and a column of ones.
    padded_size = -(-size // 4) * 4
    matrix = np.zeros((padded_size, (padded_size + 9) // 8 * 8), np.float64)
    labels = np.full(size, -1 / (size - positive_count), np.float64)
    labels[:positive_count] = 1 / positive_count
    for problem in range(len(members)):
        rows, solution = members[problem], weights[problem]
        total = trace = squared_norm = 0.0
        for i in range(size):
            gram_row, columns, row = gram[rows[i]], rows[i:], matrix[i, i:]
            for j in range(len(columns)):
                product = gram_row[np.uintp(columns[j])]  # unsigned, to skip the negative-index check
                row[j] = product
                total += product
            trace += row[0]
            solution[i] = labels[i]
        variance = trace / size - (2 * total - trace) / size**2
        if variance > 1e-6 * trace / size:
            if ridge == np.inf:
                for i in range(size):
                    for j in range(i, size):
                        squared_norm += (1 if i == j else 2) * labels[i] * matrix[i, j] * labels[j]
            else:
                _solve_with_intercept(matrix, ridge * variance, solution)
                for i in range(size):
                    squared_norm += solution[i] * (labels[i] - ridge * variance * solution[i])
        scale = 1 / np.sqrt(squared_norm) if squared_norm > 0 else 0.0
        for i in range(size):
            solution[i] *= scale


@kernel
def _solve_with_intercept(matrix: np.ndarray, penalty: float, vector: np.ndarray) -> None:
    """Overwrite y (`vector`) with the zero-sum w that solves (K + penalty I) w = y + a constant.

    This is equivalent to centering K, the Gram matrix in `matrix`.
    """
    size, padded_size = len(vector), len(matrix)
    for i in range(padded_size):
        matrix[i, i // 8 * 8 : i] = 0
        matrix[i, size:] = 0
        matrix[i, i] += penalty
        if i < size:
            matrix[i, padded_size], matrix[i, padded_size + 1] = vector[i], 1
    _factorize_cholesky(matrix)
    projection = squared_length = 0.0
    for i in range(size):
        projection += matrix[i, padded_size] * matrix[i, padded_size + 1]
        squared_length += matrix[i, padded_size + 1] ** 2
    for i in range(size - 1, -1, -1):
        residual = matrix[i, padded_size] - projection / squared_length * matrix[i, padded_size + 1]
        solved, factors = vector[i + 1 :], matrix[i, i + 1 :]
        for j in range(len(solved)):
            residual -= factors[j] * solved[j]
        vector[i] = residual / matrix[i, i]


@kernel
def _factorize_cholesky(matrix: np.ndarray) -> None:
    """Factorize `matrix` as UᵀU in place, in blocks of four rows. Extra columns are multiplied by inv(Uᵀ).

    At this size LAPACK's call overhead is most of its time.
    """
    for i in range(0, len(matrix), 4):
        # Starting at a multiple of 8 keeps whole SIMD vectors; entries below the diagonal are never used.
        start, offset = i // 8 * 8, i % 8
        w, x, y, z = matrix[i, start:], matrix[i + 1, start:], matrix[i + 2, start:], matrix[i + 3, start:]
        for k in range(0, i, 4):
            p, q, r, s = (matrix[k, start:], matrix[k + 1, start:], matrix[k + 2, start:], matrix[k + 3, start:])
            a = p[offset], p[offset + 1], p[offset + 2], p[offset + 3]
            b = q[offset], q[offset + 1], q[offset + 2], q[offset + 3]
            c = r[offset], r[offset + 1], r[offset + 2], r[offset + 3]
            d = s[offset], s[offset + 1], s[offset + 2], s[offset + 3]
            for j in range(len(w)):
                e, f, g, h = p[j], q[j], r[j], s[j]
                w[j] -= a[0] * e + b[0] * f + c[0] * g + d[0] * h
                x[j] -= a[1] * e + b[1] * f + c[1] * g + d[1] * h
                y[j] -= a[2] * e + b[2] * f + c[2] * g + d[2] * h
                z[j] -= a[3] * e + b[3] * f + c[3] * g + d[3] * h
        for pivot in range(i, i + 4):
            row = matrix[pivot, start:]
            for k in range(i, pivot):
                factor, previous_row = matrix[k, pivot], matrix[k, start:]
                for j in range(len(row)):
                    row[j] -= factor * previous_row[j]
            inverse_pivot = 1 / np.sqrt(matrix[pivot, pivot])
            for j in range(len(row)):
                row[j] *= inverse_pivot
