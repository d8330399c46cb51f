"""The clustering algorithms recover synthetic clusters."""

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from conceptrt.engine import AceSettings
from conceptrt.engine.concepts.clustering import compute_channel_weights, find_clusters, find_nearest_centroids
from conceptrt.engine.concepts.kmeans import fit_spherical_kmeans
from conceptrt.engine.metrics.similarity import normalize_rows
from conceptrt.engine.runtime.device import CPU

TRUE_LABELS, IMAGE_INDICES = np.arange(400) % 4, np.arange(400) // 40


def get_member_labels(clusters):
    return [tuple(set(TRUE_LABELS[cluster.member_indices])) for cluster in clusters]


@pytest.mark.parametrize("method", ["kmeans", "affinity", "dbscan"])
def test_method_recovers_synthetic_clusters(method):
    rng = np.random.default_rng(0)
    embeddings = (20 * np.eye(4)[TRUE_LABELS] + rng.normal(size=(400, 4))).astype(np.float32)
    clusters = find_clusters(embeddings, IMAGE_INDICES, AceSettings(clustering=method, clusters=4), rng)
    assert set(get_member_labels(clusters)) == {(0,), (1,), (2,), (3,)}
    distances = np.linalg.norm(embeddings - clusters[0].centroid, axis=1)
    assert clusters[0].member_indices.tolist() == np.argsort(distances)[:40].tolist()


def test_outlier_channel_does_not_determine_clusters():
    rng = np.random.default_rng(0)
    embeddings = (5 * rng.normal(size=(4, 40))[TRUE_LABELS] + rng.normal(size=(400, 40))).astype(np.float32)
    embeddings[:, 7] = 500 * rng.normal(size=400)
    clusters = find_clusters(embeddings, IMAGE_INDICES, AceSettings(clusters=4), rng)
    assert sorted(get_member_labels(clusters)) == [(0,), (1,), (2,), (3,)]
    weights, centroids = compute_channel_weights(embeddings), np.array([cluster.centroid for cluster in clusters])
    labels = find_nearest_centroids(embeddings * weights, centroids * weights)
    assert all((labels[cluster.member_indices] == index).all() for index, cluster in enumerate(clusters))


def test_spherical_kmeans_clusters_by_direction():
    rng, labels = np.random.default_rng(0), np.arange(600) % 5
    points = (rng.normal(size=(5, 16))[labels] + 0.2 * rng.normal(size=(600, 16))) * rng.uniform(0.1, 9, (600, 1))
    centroids = fit_spherical_kmeans(normalize_rows(points).astype(np.float32), 5, rng, CPU)
    assert adjusted_rand_score(labels, (points @ centroids.T).argmax(axis=1)) == 1
