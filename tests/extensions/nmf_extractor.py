"""A custom extractor: non-negative matrix factorization of the feature maps, as in CRAFT."""

import numpy as np
from sklearn.decomposition import NMF

from conceptrt.engine import ConceptExtractor


class NmfExtractor(ConceptExtractor):
    name = "nmf"

    def fit(self, data, rng):
        points = np.concatenate([features.reshape(len(features), -1).T for features in data.features])
        factorization = NMF(self.settings.clusters, tol=1e-2, random_state=int(rng.integers(2**31)))
        components = factorization.fit(points.clip(0)).components_
        self.directions = components / np.linalg.norm(components, axis=1, keepdims=True)
        return self

    def transform(self, features):
        return np.tensordot(np.linalg.pinv(self.directions).T, features, 1)
