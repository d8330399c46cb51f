"""One concept dictionary for all classes, which describes any image by a few numbers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from ..concepts.kmeans import fit_spherical_kmeans
from ..metrics.similarity import normalize_rows
from ..runtime.device import CPU, Device

_ENTRY_COUNT = 48
_MAX_POINT_COUNT = 8192
_NORM_EXPONENT = 4  # positions are sampled by their norm to this power, so that a rare, striking mark gets an entry


@dataclass(frozen=True)
class ConceptDictionary:
    """`entries` are unit directions, shape (entry_count, channels), among standardized activations.

    `mean` has shape (channels, h * w), and `inverse_std` (channels, 1).
    """

    entries: np.ndarray
    mean: np.ndarray
    inverse_std: np.ndarray

    @classmethod
    def fit(cls, feature_maps: Sequence[np.ndarray], rng: np.random.Generator, device: Device = CPU) -> Self:
        """Cluster the positions of `feature_maps`, each of shape (channels, h, w)."""
        maps = [feature_map.reshape(len(feature_map), -1) for feature_map in feature_maps]
        mean = sum(maps, np.zeros_like(maps[0])) / len(maps)
        variance = sum(np.square(columns - mean).mean(axis=1, keepdims=True) for columns in maps) / len(maps)
        inverse_std = 1 / np.sqrt(variance + 1e-6 * np.mean(variance) + 1e-30)
        squared_norms = np.array([np.square((columns - mean) * inverse_std).sum(axis=0) for columns in maps], float)
        # Gumbel keys sample without replacement.
        keys = _NORM_EXPONENT / 2 * np.log(squared_norms + 1e-30) + rng.gumbel(size=squared_norms.shape)
        is_sampled = keys >= np.sort(keys, axis=None)[-min(_MAX_POINT_COUNT, max(keys.size // 2, 1))]
        points = [((columns - mean) * inverse_std)[:, mask].T for columns, mask in zip(maps, is_sampled, strict=True)]
        entries = fit_spherical_kmeans(normalize_rows(np.concatenate(points)), _ENTRY_COUNT, rng, device)
        return cls(entries, mean, inverse_std)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self | None:
        """Return the dictionary that `to_arrays` added to a result's `arrays`, or None if there is none."""
        keys = [f"dictionary/{field.name}" for field in fields(cls)]
        return cls(*(arrays[key] for key in keys)) if keys[0] in arrays else None

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {f"dictionary/{field.name}": getattr(self, field.name) for field in fields(self)}

    def project(self, feature_map: np.ndarray) -> np.ndarray:
        """Return each position's projection on each entry, shape (entry_count, h, w)."""
        return (self.entries @ self._standardize(feature_map)).reshape(-1, *feature_map.shape[1:])

    def transform(self, feature_map: np.ndarray) -> np.ndarray:
        """Return each entry's mean cosine over the image, which suits scenes, then its peak, which suits marks."""
        points = self._standardize(feature_map)
        projections, norms = self.entries @ points, np.sqrt(np.einsum("ij,ij->j", points, points)) + 1e-30
        return np.concatenate([(projections / norms).mean(axis=1), projections.max(axis=1)])

    def _standardize(self, feature_map: np.ndarray) -> np.ndarray:
        return (feature_map.reshape(len(feature_map), -1) - self.mean) * self.inverse_std
