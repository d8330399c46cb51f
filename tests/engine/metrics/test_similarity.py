"""Cosine similarity and average linkage, against SciPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import pdist
from sklearn.metrics import adjusted_rand_score

from conceptrt.engine.metrics.similarity import cluster_average_linkage, compute_cosine_matrix, compute_mean_cosine

PROPERTY_SETTINGS = settings(derandomize=True, deadline=None, max_examples=40)
LINKAGE_INPUTS = st.integers(2, 20), st.floats(0, 0.9), st.integers(0, 10**6)


def test_mean_cosine_matches_scipy():
    vectors = np.random.default_rng(0).normal(1, size=(30, 50))
    assert compute_mean_cosine(vectors) == pytest.approx(1 - pdist(vectors, "cosine").mean())


@PROPERTY_SETTINGS
@given(*LINKAGE_INPUTS)
def test_average_linkage_matches_scipy(vector_count, threshold, seed):
    vectors = np.random.default_rng(seed).normal(0.5, size=(vector_count, 4))
    expected = fcluster(linkage(vectors, "average", "cosine"), 1 - threshold, "distance")
    assert adjusted_rand_score(expected, cluster_average_linkage(compute_cosine_matrix(vectors), threshold)) == 1


@PROPERTY_SETTINGS
@given(*LINKAGE_INPUTS)
def test_average_linkage_limits_cluster_size(vector_count, threshold, seed):
    similarities = compute_cosine_matrix(np.random.default_rng(seed).normal(0.5, size=(vector_count, 4)))
    assert np.bincount(cluster_average_linkage(similarities, threshold, np.ones(vector_count), 3)).max() <= 3
