"""Approximate nearest neighbors by a forest of random projection trees, in O(n log n) time."""

from collections.abc import Iterator

import numpy as np

_TREE_COUNT = 8
_LEAF_SIZE = 1024
_MAX_BLOCK_ENTRIES = 2**21


def find_neighbors(
    vectors: np.ndarray, queries: np.ndarray, components: np.ndarray, neighbor_count: int, min_similarity: float
) -> np.ndarray:
    """Return pairs (query, neighbor) of row indices of the unit `vectors`, shape (pair_count, 2).

    Each of the rows `queries` gets up to `neighbor_count` neighbors whose entry in `components` differs from its
    own. The search is exhaustive for up to `_LEAF_SIZE` queries.
    """
    rng, rows = np.random.default_rng(0), np.arange(len(vectors))
    query_indices = np.full(len(vectors), -1)
    query_indices[queries] = np.arange(len(queries))
    neighbors = np.zeros((len(queries), neighbor_count), np.intp)
    similarities = np.full(neighbors.shape, -np.inf, np.float32)

    def iter_leaves(members: np.ndarray) -> Iterator[np.ndarray]:
        if np.count_nonzero(query_indices[members] >= 0) <= _LEAF_SIZE:
            yield members
            return
        projections = vectors[members] @ rng.standard_normal(vectors.shape[1], np.float32)
        for half in np.array_split(members[np.argsort(projections, kind="stable")], 2):
            yield from iter_leaves(half)

    for _ in range(_TREE_COUNT if len(queries) > _LEAF_SIZE else 1):
        for leaf in iter_leaves(rows):
            leaf_queries, leaf_vectors = leaf[query_indices[leaf] >= 0], vectors[leaf]
            block_size = max(_MAX_BLOCK_ENTRIES // len(leaf), 1)
            for start in range(0, len(leaf_queries), block_size):
                block = leaf_queries[start : start + block_size]
                indices, scores = query_indices[block], vectors[block] @ leaf_vectors.T
                scores[components[block, None] == components[leaf]] = -np.inf
                for _ in range(neighbor_count):  # each pass offers the best remaining row, in place of the worst kept
                    columns, worst = scores.argmax(axis=1), similarities[indices].argmin(axis=1)
                    best = scores[np.arange(len(block)), columns]
                    scores[np.arange(len(block)), columns] = -np.inf
                    is_new = ~((neighbors[indices] == leaf[columns, None]) & (similarities[indices] > -np.inf)).any(
                        axis=1
                    )
                    is_kept = is_new & (best > similarities[indices, worst])
                    neighbors[indices[is_kept], worst[is_kept]] = leaf[columns[is_kept]]
                    similarities[indices[is_kept], worst[is_kept]] = best[is_kept]
    indices, ranks = np.nonzero(similarities >= min_similarity)
    return np.column_stack([queries[indices], neighbors[indices, ranks]])
