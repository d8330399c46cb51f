"""Detection of saturation in the CPU's 8-bit matrix multiplication."""

import functools

import numpy as np

from ..device import CPU
from ..verification import open_operator

_GRAPH = "int8_probe (uint8[2, 4] x, int8[4, 2] w) => (int32[2, 2] y) { y = MatMulInteger(x, w) }"


@functools.cache
def is_u8s8_exact() -> bool:
    """Return whether the uint8 × int8 matrix product, which is the fastest, is free of saturation.

    On x86 without VNNI, pairs of products are summed in 16 bits.
    """
    feeds = {"x": np.full((2, 4), 255, np.uint8), "w": np.full((4, 2), 127, np.int8)}
    return bool((open_operator(_GRAPH, CPU).run(feeds)["y"] == 4 * 255 * 127).all())


def get_max_int8_weight() -> int:
    """Return the largest magnitude of an int8 weight at which no sum saturates on this CPU."""
    return 127 if is_u8s8_exact() else 63
