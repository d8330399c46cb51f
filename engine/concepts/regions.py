"""Regions: a partition of each image, from clustering the positions of a layer's feature maps."""

import copy
from collections.abc import Sequence
from typing import Self

import cv2
import numpy as np

from ...export.grid_geometry import GridGeometry
from ...kernels.upsample_argmax import upsample_argmax
from ..metrics.similarity import normalize_rows
from ..runtime.threads import map_parallel
from .augmentation import RotateAndRoll, estimate_positional_bias
from .clustering import compute_weights_from_std
from .extractor import ConceptExtractor, TrainingData
from .kmeans import fit_spherical_kmeans
from .merging import compute_relative_colors, merge_clusters

_MAX_KMEANS_POINTS = 12_000
_MIN_MARK_PURITY = 0.3  # the fraction of a concept's positions that lie on a mark, if that concept is the mark


class RegionExtractor(ConceptExtractor):
    """Spherical k-means on the positions of feature maps, after which clusters that show the same thing are merged.

    The `parameters` include the clusters' centroids (`centres`), and the mean (`origin`) and positional biases
    (`rows`, `columns`) that are subtracted from a feature map. Estimating the biases needs `encode_images`.
    """

    name = "regions"

    def fit(self, data: TrainingData, rng: np.random.Generator) -> Self:
        maps = augmented_maps = data.features
        size = maps[0].shape[1:] if data.images is None else data.images[0].shape[:2]
        transforms, mean_map = [RotateAndRoll(0, (0, 0))] * len(maps), np.zeros_like(maps[0])
        if data.images is not None and data.encode_images is not None:
            transforms = [RotateAndRoll.sample_transform(index, size, rng) for index in range(len(maps))]
            augmented_maps = list(data.encode_images(map(RotateAndRoll.__call__, transforms, data.images, strict=True)))
            mean_map = sum(augmented_maps, mean_map) / len(maps)
        self._fit_clusters(maps, mean_map, rng)

        geometry = data.geometry or GridGeometry.from_uniform(maps[0].shape[1:])
        weights, centers = geometry.compute_weights(size), np.ix_(*geometry.compute_centers(size))
        labels = list(map_parallel(lambda features: upsample_argmax(self.transform(features), *weights), maps))
        augmented_labels = map(RotateAndRoll.__call__, transforms, labels, strict=True)
        means, areas = self._compute_cluster_means(maps, [label_map[centers] for label_map in labels])
        augmented_means, _ = self._compute_cluster_means(augmented_maps, [item[centers] for item in augmented_labels])
        origin = self.parameters["origin"] if data.baseline_mean is None else data.baseline_mean
        means, augmented_means = ((rows - origin) * self.parameters["weights"] for rows in (means, augmented_means))
        colors = np.zeros((len(areas), 3))
        if data.images is not None:
            colors = compute_relative_colors(data.images, labels, len(areas))
        self.parameters["concepts"] = merge_clusters(means, augmented_means, colors, areas)
        for locate_mark in self.mark_locators:
            areas = self._isolate_mark(maps, np.array(list(map(locate_mark, maps))), areas)
        membership = self.concept_indices == np.arange(self.concept_indices.max() + 1)[:, None]
        self.directions = normalize_rows((membership * areas) @ self.parameters["centres"]).astype(np.float32)
        return self

    def transform(self, features: np.ndarray) -> np.ndarray:
        """Return each position's cosine with each cluster's centroid, shape (cluster_count, h, w)."""
        points, norms = self._center_features(features)
        return (self.parameters["centres"] @ points).reshape(-1, *norms.shape) / norms

    def refit(self, features: Sequence[np.ndarray]) -> Self:
        """Move each centroid to the mean of the positions of `features` that it wins. Others stay where they are."""
        centroids, points = self.parameters["centres"], self._get_unit_points(features)
        membership = (centroids @ points.T).argmax(axis=0) == np.arange(len(centroids))[:, None]
        means = normalize_rows(membership.astype(np.float32) @ points)
        refitted = copy.copy(self)
        refitted.parameters = self.parameters | {"centres": np.where(membership.any(axis=1)[:, None], means, centroids)}
        return refitted

    def compute_prominence(self, features: np.ndarray) -> np.ndarray:
        return np.sqrt(self._center_features(features)[1])

    def _fit_clusters(self, feature_maps: Sequence[np.ndarray], mean_map: np.ndarray, rng: np.random.Generator) -> None:
        """Run k-means on a sample of positions, without the positional bias that `mean_map` shows."""
        self.parameters["rows"], self.parameters["columns"] = estimate_positional_bias(mean_map)
        points_per_image, bias = max(_MAX_KMEANS_POINTS // len(feature_maps), 1), self._get_bias().T.copy()
        points = np.empty((len(feature_maps), min(points_per_image, len(bias)), len(mean_map)), np.float32)
        for feature_map, image_points in zip(feature_maps, points, strict=True):
            unbiased = np.subtract(cv2.transpose(feature_map.reshape(len(feature_map), -1)), bias)
            unbiased.take(rng.permutation(len(bias))[:points_per_image], 0, image_points, "clip")
        points = points.reshape(-1, len(mean_map))
        mean = points.mean(axis=0)
        points -= mean
        weights = compute_weights_from_std(np.sqrt(np.einsum("ij,ij->j", points, points) / len(points)))
        points *= weights
        points /= np.maximum(np.sqrt(np.vecdot(points, points)), 1e-30)[:, None]
        centroids = fit_spherical_kmeans(points, self.settings.clusters, rng, self.device)
        self.parameters |= {"origin": mean, "weights": weights, "centres": centroids}

    def _isolate_mark(self, feature_maps: Sequence[np.ndarray], is_mark: np.ndarray, areas: np.ndarray) -> np.ndarray:
        """Give the positions `is_mark`, shape (image_count, h, w), a concept of their own, and return the new `areas`.

        Nothing changes if the concept that holds most of them holds little else.
        """
        centroids, concept_indices, is_mark = self.parameters["centres"], self.concept_indices, is_mark.ravel()
        points = self._get_unit_points(feature_maps)
        clusters = (points @ centroids.T).argmax(axis=1)
        concepts = concept_indices[clusters]
        if not is_mark.any() or is_mark[concepts == np.bincount(concepts[is_mark]).argmax()].mean() >= _MIN_MARK_PURITY:
            return areas
        mark_counts, counts = (np.bincount(rows, minlength=len(centroids)) for rows in (clusters[is_mark], clusters))
        concept_indices = np.append(np.where(mark_counts > counts / 2, -1, concept_indices), -1)
        self.parameters["centres"] = np.vstack([centroids, normalize_rows(points[is_mark].sum(axis=0, keepdims=True))])
        self.parameters["concepts"] = np.unique(concept_indices, return_inverse=True)[1]
        return np.append(areas, is_mark.sum())

    def _get_unit_points(self, feature_maps: Sequence[np.ndarray]) -> np.ndarray:
        """Return the centered and weighted unit vectors of `feature_maps`, shape (position_count, channels)."""
        return np.concatenate(
            [(points / norms.ravel()).T for points, norms in map(self._center_features, feature_maps)]
        )

    def _get_bias(self) -> np.ndarray:
        """Return the additive bias of each position, shape (channels, h * w)."""
        return (self.parameters["rows"] + self.parameters["columns"]).reshape(len(self.parameters["rows"]), -1)

    def _center_features(self, feature_map: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the centered and weighted activations, shape (channels, h * w), and their norms, shape (h, w)."""
        points = feature_map.reshape(len(feature_map), -1) - self._get_bias()
        points -= self.parameters["origin"][:, None]
        points *= self.parameters["weights"][:, None]
        return points, np.maximum(np.sqrt(np.einsum("ij,ij->j", points, points)), 1e-30).reshape(feature_map.shape[1:])

    def _compute_cluster_means(
        self, feature_maps: Sequence[np.ndarray], labels: Sequence[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each cluster's mean activation without positional bias, and its size, given (h, w) `labels`."""
        cluster_indices = np.arange(len(self.parameters["centres"]))[:, None]
        memberships = [(label_map.ravel() == cluster_indices).astype(np.float32) for label_map in labels]
        counts = np.sum(memberships, axis=(0, 2))
        sums = sum(
            membership @ feature_map.reshape(len(feature_map), -1).T
            for membership, feature_map in zip(memberships, feature_maps, strict=True)
        )
        return (sums - np.sum(memberships, axis=0) @ self._get_bias().T) / np.maximum(counts, 1)[:, None], counts
