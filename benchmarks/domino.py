"""Domino's error-aware mixture model (Eyuboglu et al., 2022), written from the paper, as a peer for error slices."""

import numpy as np
from scipy.special import logsumexp

_LABEL_WEIGHT = 10  # the paper's γ
_COMPONENT_COUNT, _ITERATION_COUNT = 25, 100
_MIN_SLICE_SIZE = 10


def rank_first_slice(features: np.ndarray, labels: np.ndarray, predictions: np.ndarray, seed: int) -> np.ndarray:
    """Return the rows in order of membership in the component with the most errors.

    Each component has a diagonal Gaussian over `features`, and categorical distributions of the label and the
    prediction. The components start on the cells of the confusion matrix, with a little noise.
    """
    rng, values = np.random.default_rng(seed), (features - features.mean(axis=0)) / features.std(axis=0)
    one_hots = [np.eye(labels.max() + 1)[column] for column in (labels, predictions)]
    cells = np.unique(np.column_stack([labels, predictions]), axis=0, return_inverse=True)[1]
    memberships = (cells[:, None] == np.arange(_COMPONENT_COUNT) % (cells.max() + 1)) + 1e-3 * rng.random(
        (len(values), _COMPONENT_COUNT)
    )
    for _ in range(_ITERATION_COUNT):
        memberships = memberships / memberships.sum(axis=1, keepdims=True)
        sizes = memberships.sum(axis=0) + 1e-9
        means = memberships.T @ values / sizes[:, None]
        variances = memberships.T @ values**2 / sizes[:, None] - means**2 + 1e-2
        log_densities = np.log(sizes) - ((values[:, None] - means) ** 2 / variances + np.log(variances)).sum(axis=2) / 2
        for one_hot in one_hots:
            log_densities += _LABEL_WEIGHT * one_hot @ np.log(memberships.T @ one_hot / sizes[:, None] + 1e-9).T
        memberships = np.exp(log_densities - logsumexp(log_densities, axis=1, keepdims=True))
    error_rates = (labels != predictions) @ memberships / np.maximum(memberships.sum(axis=0), _MIN_SLICE_SIZE)
    first = error_rates.argmax()
    return np.argsort(logsumexp(np.delete(log_densities, first, axis=1), axis=1) - log_densities[:, first])
