"""ACE's concepts: clusters of segments, each embedded in isolation (Ghorbani et al., 2019)."""

from typing import Self

import numpy as np

from ..results.settings import MIN_EXAMPLE_COUNT
from .clustering import Cluster, compute_channel_weights, find_clusters
from .extractor import ConceptExtractor, TrainingData


class AceExtractor(ConceptExtractor):
    """The directions are cluster centroids, and a segment belongs to the nearest one.

    After `fit`, `clusters` holds each concept's members, as indices into the segments of all images.
    """

    name, uses_segments = "ace", True
    clusters: list[Cluster]

    def fit(self, data: TrainingData, rng: np.random.Generator) -> Self:
        embeddings = np.ascontiguousarray(np.concatenate([features.T for features in data.features]))
        image_indices = np.repeat(np.arange(len(data.features)), [features.shape[1] for features in data.features])
        clusters = find_clusters(embeddings, image_indices, self.settings, rng)
        self.clusters = [cluster for cluster in clusters if cluster.size >= MIN_EXAMPLE_COUNT]
        self.directions = np.reshape([cluster.centroid for cluster in self.clusters], (-1, embeddings.shape[1]))
        self.parameters = {"weights": compute_channel_weights(embeddings)}
        return self

    def transform(self, features: np.ndarray) -> np.ndarray:
        """Return the negated squared distances to the centroids, up to a constant for each segment."""
        weights = self.parameters["weights"]
        centroids = self.directions * weights
        return (2 * (features.T * weights) @ centroids.T - np.square(centroids).sum(axis=1)).T
