"""The Numba decorator that compiles every kernel."""

from collections.abc import Callable
from typing import cast

from numba import njit

# The flags that loops need to vectorize, without changing the semantics of NaN and infinity.
_FAST_MATH = {"reassoc", "contract", "arcp", "nsz"}


def kernel[Function: Callable[..., object]](function: Function) -> Function:
    """Compile `function` on its first call: serial, without the GIL, cached on disk where possible.

    Each NumPy function in a kernel is compiled too, which slows the first run, so allocate arrays in the caller.
    """
    # Without inlining, a kernel that calls another rounds differently when newly compiled and when cached.
    options = {"nogil": True, "fastmath": _FAST_MATH, "error_model": "numpy", "inline": "always"}
    options["no_cfunc_wrapper"] = True
    try:
        return cast(Function, njit(cache=True, **options)(function))
    except RuntimeError:  # Numba found no writable cache directory
        return cast(Function, njit(**options)(function))
