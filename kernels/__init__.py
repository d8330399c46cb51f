"""Serial Numba kernels over plain arrays. They release the GIL, so callers run them from threads."""
