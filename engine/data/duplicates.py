"""Groups of dependent images: copies and near-duplicates, united with the groups that users declare."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from .image_matching import SIGNATURE_SIDE, compute_descriptors, compute_signature_distances
from .image_record import ImageRecord
from .neighbor_search import find_neighbors

PairVerifier = Callable[[list[tuple[ImageRecord, ImageRecord]]], Iterable[bool]]
"""Returns whether each pair of images is a pair of near-duplicates."""

_NEIGHBOR_COUNT = 12
_MIN_DESCRIPTOR_SIMILARITY = 0.75
_MAX_SIGNATURE_DISTANCE = 0.012
_CANDIDATES_PER_ROUND = 2  # for each set of copies; it bounds the cost where all images look alike
_BATCH_SIZE = 512


class DuplicateIndex:
    """Assigns a group ID to each added image, regardless of the order within one `add_images` call.

    A group is named after the earliest of its members, so adding images changes an ID only if they connect two groups.
    """

    def __init__(self, verify_pairs: PairVerifier) -> None:
        self._verify_pairs = verify_pairs
        # One row for each distinct digest.
        self._rows: dict[str, int] = {}
        self._records: list[ImageRecord] = []
        self._signatures = np.zeros((0, SIGNATURE_SIDE, SIGNATURE_SIDE), np.uint8)
        self._descriptors = np.zeros((0, 0), np.float32)
        self._copy_links = np.zeros((0, 2), np.intp)
        self._copy_sets = np.zeros(0, np.intp)
        # One node for each row and each declared group, in order of addition.
        self._nodes: dict[str, int] = {}
        self._node_keys: list[str] = []
        self._group_links = np.zeros((0, 2), np.intp)
        self._group_roots = np.zeros(0, np.intp)

    def __contains__(self, digest: str) -> bool:
        return digest in self._rows

    def add_images(self, images: Sequence[tuple[ImageRecord, bytes]]) -> None:
        """Add records that have digests, each with the bytes of its signature."""
        unseen = {record.digest: (record, signature) for record, signature in images if record.digest not in self._rows}
        digests, first_row, link_count = sorted(unseen), len(self._records), len(self._copy_links)
        declared = {(record.declared_group_id, record.digest) for record, _ in images if record.group is not None}
        for key in (*sorted({group_id for group_id, _ in declared}), *digests):
            if self._nodes.setdefault(key, len(self._nodes)) == len(self._node_keys):
                self._node_keys.append(key)
        if digests:
            self._rows.update(zip(digests, itertools.count(first_row), strict=False))
            self._records += [unseen[digest][0] for digest in digests]
            self._append_signatures(b"".join(unseen[digest][1] for digest in digests))
            self._link_near_duplicates(np.arange(first_row, len(self._records)))
        copies = ([self._records[row].digest for row in pair] for pair in self._copy_links[link_count:].tolist())
        links = np.array([[self._nodes[key] for key in pair] for pair in itertools.chain(declared, copies)], np.intp)
        self._group_links = np.concatenate([self._group_links, links.reshape(-1, 2)])
        self._group_roots = _find_roots(len(self._nodes), self._group_links)

    def get_group_id(self, digest: str) -> str:
        return self._node_keys[self._group_roots[self._nodes[digest]]]

    def get_copy_set(self, digest: str) -> int:
        """Return a number that the image `digest` shares with exactly its near-duplicates."""
        return int(self._copy_sets[self._rows[digest]])

    def _append_signatures(self, content: bytes) -> None:
        signatures = np.frombuffer(content, np.uint8).reshape(-1, SIGNATURE_SIDE, SIGNATURE_SIDE)
        batches = np.split(signatures, range(_BATCH_SIZE, len(signatures), _BATCH_SIZE))
        previous = [self._descriptors] if len(self._descriptors) else []
        self._descriptors = np.concatenate([*previous, *map(compute_descriptors, batches)])
        self._signatures = np.concatenate([self._signatures, signatures]) if previous else signatures

    def _link_near_duplicates(self, queries: np.ndarray) -> None:
        """Merge sets of copies in rounds, as Borůvka's algorithm does: a set that grew looks for neighbors again."""
        tested: set[tuple[int, int]] = set()
        self._copy_sets = _find_roots(len(self._records), self._copy_links)
        while len(queries):
            pairs = self._select_candidates(queries, tested)
            tested.update(pairs)
            outcomes = self._verify_pairs([(self._records[first], self._records[second]) for first, second in pairs])
            links = np.array(list(itertools.compress(pairs, list(outcomes))), np.intp).reshape(-1, 2)
            self._copy_links = np.concatenate([self._copy_links, links])
            self._copy_sets = _find_roots(len(self._records), self._copy_links)
            queries = queries[np.isin(self._copy_sets[queries], self._copy_sets[links])]

    def _select_candidates(self, queries: np.ndarray, tested: set[tuple[int, int]]) -> list[tuple[int, int]]:
        """Return the closest untested pairs of rows that join the set of one of `queries` to another set."""
        pairs = find_neighbors(self._descriptors, queries, self._copy_sets, _NEIGHBOR_COUNT, _MIN_DESCRIPTOR_SIMILARITY)
        distances = np.zeros(len(pairs), np.float32)
        for start in range(0, len(pairs), _BATCH_SIZE):
            batch = np.s_[start : start + _BATCH_SIZE]
            distances[batch] = compute_signature_distances(*self._signatures[pairs[batch].T])
        close = np.flatnonzero(distances <= _MAX_SIGNATURE_DISTANCE)
        selected: dict[frozenset[int], tuple[int, int]] = {}
        counts = Counter[int]()
        for rows in pairs[close[np.argsort(distances[close], kind="stable")]]:
            pair, copy_sets = (int(rows.min()), int(rows.max())), self._copy_sets[rows].tolist()
            if pair not in tested and counts[copy_sets[0]] < _CANDIDATES_PER_ROUND:
                counts[copy_sets[0]] += 1
                selected.setdefault(frozenset(copy_sets), pair)
        return sorted(selected.values())


def _find_roots(node_count: int, links: np.ndarray) -> np.ndarray:
    """Return the lowest node of each node's connected component, for `links` of shape (link_count, 2)."""
    graph = coo_array((np.ones(len(links), bool), tuple(links.T)), shape=(node_count, node_count))
    components = connected_components(graph, directed=False)[1]
    return np.unique(components, return_index=True)[1][components]
