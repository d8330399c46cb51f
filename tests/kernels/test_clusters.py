import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conceptrt.kernels.clusters import filter_clusters


@pytest.mark.parametrize(
    ("size", "image_count", "expected"),
    [(11, 11, True), (10, 10, False), (21, 6, True), (20, 6, False), (21, 5, False), (41, 1, True), (40, 1, False)],
)
def test_cluster_filter_applies_size_and_coverage_thresholds(size, image_count, expected):
    segments = np.arange(size)
    is_kept, sizes, image_counts, _ = filter_clusters(segments, segments * 0, segments % image_count, (1, 20), 5)
    assert (is_kept[0], sizes[0], image_counts[0]) == (expected, size, image_count)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(0, 2**31), st.integers(1, 200), st.integers(1, 12))
def test_clusters_keep_nearest_segments_and_ignore_noise(seed, segment_count, max_members):
    rng = np.random.default_rng(seed)
    clusters, image_indices, order = (
        rng.integers(-1, 5, segment_count),
        rng.integers(0, 8, segment_count),
        rng.permutation(segment_count),
    )
    _, sizes, image_counts, members = filter_clusters(order, clusters, image_indices, (5, 8), max_members)
    for cluster in range(5):
        expected_members = [segment for segment in order if clusters[segment] == cluster]
        assert (sizes[cluster], image_counts[cluster]) == (
            len(expected_members),
            len(set(image_indices[expected_members])),
        )
        assert members[cluster].tolist() == (expected_members + [-1] * max_members)[:max_members]
