"""In-place LAPACK routines for symmetric positive definite matrices.

They are called through ctypes, which releases the GIL; SciPy's wrappers hold it.
"""

import ctypes
import functools
from collections.abc import Callable

import numpy as np
from numba.extending import get_cython_function_address


def factorize_cholesky(matrix: np.ndarray) -> None:
    """Overwrite the lower triangle of `matrix` with its Cholesky factor. The upper triangle is unchanged."""
    _call_routine("potrf", b"U", len(matrix), matrix, len(matrix))


def invert_from_factor(factor: np.ndarray) -> None:
    """Overwrite the Cholesky `factor` with the lower triangle of the inverse of `factor @ factor.T`."""
    _call_routine("potri", b"U", len(factor), factor, len(factor))


def invert_factor(factor: np.ndarray) -> None:
    """Overwrite the lower triangular `factor` with its inverse."""
    _call_routine("trtri", b"U", b"N", len(factor), factor, len(factor))


def solve_cholesky(factor: np.ndarray, rows: np.ndarray) -> None:
    """Overwrite each of `rows` with its product with the inverse of `factor @ factor.T`."""
    _call_routine("potrs", b"U", len(factor), len(rows), factor, len(factor), rows, len(factor))


def _call_routine(name: str, *arguments: bytes | int | np.ndarray) -> None:
    """Call the LAPACK routine `name` in the precision of the array `arguments`.

    Fortran reads a C-contiguous array as its transpose, so LAPACK's upper triangle is NumPy's lower one.
    """
    arrays = [argument for argument in arguments if isinstance(argument, np.ndarray)]
    assert all(array.flags.c_contiguous and array.dtype == arrays[0].dtype for array in arrays)
    if not all(array.size for array in arrays):
        return
    info = ctypes.c_int()
    routine = _load_routine({"f": "s", "d": "d"}[arrays[0].dtype.char] + name, len(arguments) + 1)
    routine(*map(_to_pointer, arguments), ctypes.byref(info))
    if info.value:
        raise np.linalg.LinAlgError("The matrix is not positive definite.")


def _to_pointer(argument: bytes | int | np.ndarray) -> object:
    if isinstance(argument, np.ndarray):
        return argument.ctypes.data
    return argument if isinstance(argument, bytes) else ctypes.byref(ctypes.c_int(argument))


@functools.cache
def _load_routine(name: str, argument_count: int) -> Callable[..., None]:
    prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * argument_count)
    return prototype(get_cython_function_address("scipy.linalg.cython_lapack", name))
