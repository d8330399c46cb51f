"""Index arrays for the graphs that gather a batch from arrays that were uploaded once."""

from collections.abc import Sequence

import numpy as np


def deduplicate_arrays(arrays: Sequence[np.ndarray]) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the distinct objects among `arrays` in order of first occurrence, and each input's index in them."""
    unique = {id(array): array for array in arrays}
    indices = {key: index for index, key in enumerate(unique)}
    return list(unique.values()), np.array([indices[id(array)] for array in arrays], np.int64)


def pad_indices(indices: list[int], batch_size: int) -> np.ndarray:
    """Return `indices`, padded to `batch_size` entries with the first."""
    return np.array(indices + indices[:1] * (batch_size - len(indices)))
