"""Refitting a classifier's linear layer on weighted images and their counterfactuals, on plain arrays."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.optimize import minimize, minimize_scalar
from scipy.special import expit, log_softmax, ndtr

from ...export.last_layer import LayerParameters, LinearParameters
from .refitter import MAX_FULL_REFIT_CLASSES, Candidate, Penalties, Refitter

_ANCHOR_PENALTY = 1.0  # on the mean squared change of a logit on other classes' images
_SOLVER_OPTIONS = {"maxiter": 300, "ftol": 1e-8}
_BANDWIDTH = 0.5  # of the smoothed accuracy, in standard deviations of the margins within a group
_MAX_LOG_TEMPERATURE = 8
# A few conflicting images are memorized, and counterfactuals keep traces of the shortcut. So both get over-weighted.
_CANDIDATES = (
    Candidate(0, 3, Penalties(0.1, 3, keeps_old_weights=True)),
    *(Candidate(0, 3, Penalties(l2, 1, keeps_old_weights=False)) for l2 in (0.1, 1, 3)),
    *(Candidate(1, 3, Penalties(l2, 1, keeps_old_weights=False)) for l2 in (0.1, 1, 3)),
    *(Candidate(weight, 0, Penalties(l2, 0, keeps_old_weights=False)) for weight in (1, 2, 5) for l2 in (1, 10)),
)


@dataclass(frozen=True)
class Labels:
    """The expected predictions for some images. Each array has a row for each image."""

    class_indices: np.ndarray
    signs: np.ndarray | None = None
    """For a multi-label head, shape (image_count, output_count): the sign that each logit should have, or 0 for a
    label that isn't repaired.
    """

    def select_rows(self, rows: np.ndarray) -> Self:
        """Return the labels of the images at `rows`."""
        return type(self)(self.class_indices[rows], None if self.signs is None else self.signs[rows])

    def compute_margins(self, layer: LinearParameters, features: np.ndarray) -> np.ndarray:
        """Return the logit margin of each row of `features`, which is positive if `layer` predicts it correctly."""
        logits = apply_last_layer(layer, features)
        if self.signs is not None:
            return np.where(self.signs != 0, self.signs * logits, np.inf).min(axis=1)
        is_label = self.class_indices[:, None] == np.arange(logits.shape[1])
        return logits[is_label] - np.where(is_label, -np.inf, logits).max(axis=1)


class ClassifierRefitter(Refitter):
    """Logistic regression with counterfactual logit pairing, on the fixed `features` of shape (row_count, channels).

    The first rows are the real images of `labels`, and the others are counterfactuals. `image_indices` gives each
    row's real image.

    If a softmax head has classes without images, a full refit would bias it against them. Then, and if it has very
    many classes, only the rows of `repaired_classes` change, and their logits on other classes' images are anchored
    to the old values. In a multi-label head, too, only those rows change.
    """

    def __init__(
        self,
        layer: LinearParameters,
        features: np.ndarray,
        image_indices: np.ndarray,
        labels: Labels,
        repaired_classes: Collection[int],
    ) -> None:
        self.layer, self.features, self.image_indices = layer, features, image_indices
        self.labels, self.image_count = labels.select_rows(image_indices), len(labels.class_indices)
        rows = np.column_stack([layer.weights, np.zeros(len(layer.weights)) if layer.bias is None else layer.bias])
        self._old_rows = np.vstack([-rows, rows]) / 2 if len(rows) == 1 else rows.astype(np.float64)
        output_count, class_count = len(self._old_rows), len(np.unique(labels.class_indices))
        self._is_full = labels.signs is None and class_count == output_count <= MAX_FULL_REFIT_CLASSES
        self.is_anchored = labels.signs is None and not self._is_full
        self._trainable = np.arange(output_count) if self._is_full else np.array(sorted(repaired_classes))
        is_target = self.labels.class_indices[:, None] == self._trainable
        self.strata = np.where(is_target.any(axis=1), is_target.argmax(axis=1), len(self._trainable))
        x = features.astype(np.float64)
        old_logits = x @ self._old_rows[:, :-1].T + self._old_rows[:, -1]
        self._old_logits = old_logits[:, self._trainable]
        self._frozen_logit = np.logaddexp.reduce(np.delete(old_logits, self._trainable, axis=1), axis=1)
        self._scale, self._center = np.sqrt(x.var(axis=0).mean()) or 1.0, x.mean(axis=0) * (layer.bias is not None)
        self._x = np.column_stack([(x - self._center) / self._scale, np.full(len(x), layer.bias is not None)])

    def list_candidates(self, min_penalty: float) -> list[Candidate]:
        """Return those with at least `min_penalty`, or all if the penalty keeps the old weights in place."""
        return [candidate for candidate in _CANDIDATES if candidate.penalties.l2 >= min_penalty or self.is_anchored]

    def fit_layers(self, sample_weights: np.ndarray, penalties: Penalties) -> LayerParameters:
        rows, trainable = np.flatnonzero(sample_weights), self._trainable
        x, strata, weights = self._x[rows], self.strata[rows], sample_weights[rows, None] / sample_weights.sum()
        keeps_old_weights = penalties.keeps_old_weights or self.is_anchored
        initial_logits, frozen_logit = self._old_logits[rows] * keeps_old_weights, self._frozen_logit[rows]
        signs = None if self.labels.signs is None else self.labels.signs[rows][:, trainable]
        real_count = np.count_nonzero(rows < self.image_count)
        sources = np.searchsorted(rows[:real_count], self.image_indices[rows[real_count:]])
        pairing_weight = penalties.pairing / max(len(sources), 1) / len(np.unique(strata))
        is_other_class = strata[:real_count, None] != np.arange(len(trainable))
        anchor_weights = is_other_class * self.is_anchored * _ANCHOR_PENALTY / real_count

        def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            delta = parameters.reshape(len(trainable), -1)
            logit_delta = x @ delta.T
            logits = initial_logits + logit_delta
            if signs is None:
                log_probabilities = log_softmax(np.column_stack([logits, frozen_logit]), axis=1)
                losses = -np.take_along_axis(log_probabilities, strata[:, None], axis=1)
                logit_gradient = np.exp(log_probabilities[:, :-1]) - (strata[:, None] == np.arange(len(trainable)))
            else:
                losses, logit_gradient = np.logaddexp(0, -signs * logits), -signs * expit(-signs * logits)
            logit_gradient *= weights
            differences = logits[real_count:] - logits[sources]
            if self._is_full:  # softmax is invariant to a shift of all logits
                differences -= differences.mean(axis=1, keepdims=True)
            logit_gradient[real_count:] += 2 * pairing_weight * differences
            np.subtract.at(logit_gradient, sources, 2 * pairing_weight * differences)
            logit_gradient[:real_count] += 2 * anchor_weights * logit_delta[:real_count]
            gradient = logit_gradient.T @ x
            gradient[:, :-1] += 2 * penalties.l2 * delta[:, :-1]
            penalty = penalties.l2 * np.sum(delta[:, :-1] ** 2) + pairing_weight * np.sum(differences**2)
            penalty += np.sum(anchor_weights * logit_delta[:real_count] ** 2)
            return np.sum(weights * losses) + penalty, gradient.ravel()

        x0 = np.zeros(len(trainable) * x.shape[1])
        solution = minimize(compute_loss_and_gradient, x0, jac=True, method="L-BFGS-B", options=_SOLVER_OPTIONS)
        delta = solution.x.reshape(len(trainable), -1)
        delta[:, :-1] /= self._scale
        delta[:, -1] -= delta[:, :-1] @ self._center
        new_rows = self._old_rows.copy()
        new_rows[trainable] = delta + new_rows[trainable] * keeps_old_weights
        new_rows = (new_rows[1:] - new_rows[:1] if len(self.layer.weights) == 1 else new_rows).astype(np.float32)
        return (LinearParameters(new_rows[:, :-1], None if self.layer.bias is None else new_rows[:, -1]),)

    def compute_outcomes(self, layers: LayerParameters) -> np.ndarray:
        """Return the logit margins."""
        return self.labels.compute_margins(layers[0], self.features)

    def smooth_outcomes(self, outcomes: np.ndarray, spread: float) -> np.ndarray:
        return ndtr(outcomes / (_BANDWIDTH * spread or 1.0))

    def calibrate_layers(
        self, layers: LayerParameters, penalties: Penalties, outcomes: np.ndarray, sample_weights: np.ndarray
    ) -> LayerParameters:
        """Rescale the refitted logits if the penalty shrank them toward zero."""
        if penalties.keeps_old_weights or self.is_anchored:
            return layers
        (layer,) = layers
        is_scaled = self._is_full | np.isin(np.arange(len(layer.weights)), self._trainable)
        factors = np.where(is_scaled, fit_logit_scale(outcomes, sample_weights), 1).astype(np.float32)
        bias = None if layer.bias is None else layer.bias * factors
        return (LinearParameters(layer.weights * factors[:, None], bias),)


def fit_logit_scale(margins: np.ndarray, sample_weights: np.ndarray) -> float:
    """Return the factor that calibrates held-out `margins` as log-odds, which a strong penalty shrinks.

    The targets are smoothed as in Platt's method, so that the factor is finite if all margins are positive.
    """
    smoothing = 1 / (np.count_nonzero(sample_weights) + 2)

    def compute_loss(log_factor: float) -> float:
        scaled = np.exp(log_factor) * margins
        return sample_weights @ (np.logaddexp(0, -scaled) + smoothing * scaled)

    return float(np.exp(minimize_scalar(compute_loss, bounds=(-1, _MAX_LOG_TEMPERATURE)).x))


def apply_last_layer(layer: LinearParameters, features: np.ndarray) -> np.ndarray:
    """Return the logits of `layer` for `features`. As in the model's graphs, a single logit z is [-z, z]."""
    logits = features @ layer.weights.T + (0 if layer.bias is None else layer.bias)
    return np.concatenate([-logits, logits], axis=-1) if len(layer.weights) == 1 else logits
