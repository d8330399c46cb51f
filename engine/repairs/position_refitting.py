"""Refitting the class rows of a detector, a segmenter or a regressor on sampled positions, on plain arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit, log_softmax

from ...export.class_rows import RowBlock
from ...export.last_layer import LayerParameters, LinearParameters
from .refitter import Candidate, Penalties, Refitter

Loss = Literal["sigmoid", "softmax", "squared"]

_SOLVER_OPTIONS = {"maxiter": 150, "ftol": 1e-6}
_BIAS_PENALTY = 0.01  # relative to a weight's; a row that sees no object would otherwise sink without limit
_CANDIDATES = tuple(
    Candidate(*weights, Penalties(l2)) for weights in ((0, 1), (1, 1), (1, 0)) for l2 in (1e-5, 1e-4, 1e-3, 3e-2, 1)
)


class PositionSample(NamedTuple):
    """Some positions of one example. `outputs` and `targets` have shape (position_count, class_count)."""

    outputs: np.ndarray
    """The old model's log-odds or values, for the refitted classes."""
    targets: np.ndarray
    """What they should be, as probabilities or values. NaN where either outcome is acceptable."""
    weights: np.ndarray
    """How much of the example's loss each position stands for."""
    block_features: list[tuple[np.ndarray, np.ndarray]]
    """For each `RowBlock`, the indices of the sampled positions that it produces, and its layer's input there."""


@dataclass(frozen=True)
class Objective:
    """The loss on the outputs of `class_indices`, and the score that stands in for the task's own metric."""

    loss: Loss
    class_indices: np.ndarray
    is_scored: np.ndarray
    """False for a background class."""
    scales: np.ndarray
    """For each class, the range of a regressor's values, or else the weight of the smallest object that counts."""


class PositionRefitter(Refitter):
    """Changes the rows of `blocks` by a linear function of their inputs, with an L2 penalty on the change.

    The model's outputs are taken to change linearly with those rows. That is exact for most models, and only
    approximate behind an objectness, so a repair is checked by running the model itself.
    """

    def __init__(
        self,
        old_layers: LayerParameters,
        blocks: Sequence[RowBlock],
        objective: Objective,
        samples: Sequence[PositionSample],
        image_indices: np.ndarray,
        class_indices: np.ndarray,
    ) -> None:
        """`samples` has an item for each example, and `class_indices` one for each real image."""
        self.image_count, self.image_indices = len(class_indices), image_indices
        self.strata = np.unique(class_indices, return_inverse=True)[1][image_indices]
        self._old_layers, self._objective = old_layers, objective
        counts = [len(sample.weights) for sample in samples]
        self._examples, starts = np.repeat(np.arange(len(samples)), counts), np.cumsum([0, *counts[:-1]])
        self._outputs, targets, self._weights = (np.concatenate([sample[i] for sample in samples]) for i in range(3))
        self._is_known, self._targets = ~np.isnan(targets), np.nan_to_num(targets)
        self._blocks: list[_BlockInputs] = []
        for index, block in enumerate(blocks):
            positions, features = zip(*(sample.block_features[index] for sample in samples), strict=True)
            positions = np.concatenate([item + start for item, start in zip(positions, starts, strict=True)])
            if len(positions):
                columns = np.searchsorted(objective.class_indices, block.class_indices)
                has_bias = old_layers[block.layer_index].bias is not None
                self._blocks.append(_BlockInputs(block, columns, positions, np.concatenate(features), has_bias))

    def list_candidates(self, min_penalty: float) -> list[Candidate]:
        return list(_CANDIDATES)

    def fit_layers(self, sample_weights: np.ndarray, penalties: Penalties) -> LayerParameters:
        weights = (self._weights * sample_weights[self._examples] / sample_weights.sum()).astype(np.float32)[:, None]
        offsets = np.cumsum([np.prod(item.shape) for item in self._blocks])
        l2 = np.concatenate([item.penalty_weights.ravel() for item in self._blocks]) * penalties.l2

        def split_parameters(parameters: np.ndarray) -> list[np.ndarray]:
            parts = np.split(parameters.astype(np.float32), offsets[:-1])
            return [part.reshape(item.shape) for part, item in zip(parts, self._blocks, strict=True)]

        def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            losses, gradient = self._compute_losses(self._compute_changes(split_parameters(parameters)))
            gradient *= weights
            gradients = [(item.x.T @ gradient[item.positions][:, item.columns]).ravel() for item in self._blocks]
            loss = np.sum(weights * losses, dtype=np.float64) + l2 @ parameters**2
            return float(loss), np.concatenate(gradients) + 2 * l2 * parameters

        x0 = np.zeros(offsets[-1])
        solution = minimize(compute_loss_and_gradient, x0, jac=True, method="L-BFGS-B", options=_SOLVER_OPTIONS)
        layers = [
            LinearParameters(item.weights.copy(), None if item.bias is None else item.bias.copy())
            for item in self._old_layers
        ]
        for item, delta in zip(self._blocks, split_parameters(solution.x), strict=True):
            item.add_to_layer(layers[item.block.layer_index], delta)
        return tuple(layers)

    def compute_outcomes(self, layers: LayerParameters) -> np.ndarray:
        """Return a regressor's closeness, and otherwise the soft Dice coefficient of the sampled positions."""
        objective = self._objective
        deltas = [item.subtract_layers(layers, self._old_layers) for item in self._blocks]
        changes = self._compute_changes(deltas)

        def sum_by_example(values: np.ndarray) -> np.ndarray:
            totals = (values * self._is_known)[:, objective.is_scored].sum(axis=1)
            return np.bincount(self._examples, self._weights * totals, len(self.image_indices))

        if objective.loss == "squared":
            closeness = compute_closeness((self._outputs - self._targets) / objective.scales + changes, 1)
            return sum_by_example(closeness) / np.maximum(sum_by_example(np.ones_like(closeness)), 1)
        probabilities = self._compute_losses(changes)[1] + self._targets
        overlaps, totals = map(sum_by_example, (probabilities * self._targets, probabilities**2 + self._targets))
        return (2 * overlaps + objective.scales.mean()) / (totals + objective.scales.mean())

    def _compute_changes(self, deltas: Sequence[np.ndarray]) -> np.ndarray:
        changes = np.zeros_like(self._outputs)
        for item, delta in zip(self._blocks, deltas, strict=True):
            block_changes = np.zeros((len(item.positions), changes.shape[1]), changes.dtype)
            block_changes[:, item.columns] = item.x @ delta
            changes[item.positions] += block_changes
        return changes

    def _compute_losses(self, changes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the loss of each output after `changes`, and its derivative."""
        targets = self._targets
        if self._objective.loss == "squared":
            residuals = (self._outputs - targets) / self._objective.scales + changes
            losses, gradient = residuals**2 * 8, residuals * 16  # a range is about four standard deviations
        elif self._objective.loss == "sigmoid":
            logits = self._outputs + changes
            losses, gradient = np.logaddexp(0, logits) - targets * logits, expit(logits) - targets
        else:  # the last column is all other classes, which keep their logits
            others = np.log(np.maximum(1 - expit(self._outputs).sum(axis=1), 1e-6))
            log_probabilities = log_softmax(np.column_stack([log_expit(self._outputs) + changes, others]), axis=1)
            losses = -np.sum(np.column_stack([targets, 1 - targets.sum(axis=1)]) * log_probabilities, axis=1)[:, None]
            return losses, np.exp(log_probabilities[:, :-1]) - targets
        return losses * self._is_known, gradient * self._is_known


class _BlockInputs:
    """The standardized inputs `x` of one block at the samples `positions`. A delta has `shape`, with the bias last."""

    def __init__(
        self, block: RowBlock, columns: np.ndarray, positions: np.ndarray, features: np.ndarray, has_bias: bool
    ) -> None:
        self.block, self.columns, self.positions = block, columns, positions
        self._scale, self._center = np.sqrt(features.var(axis=0).mean()) or 1.0, features.mean(axis=0) * has_bias
        self.x = np.column_stack([(features - self._center) / self._scale, np.full(len(features), has_bias)])
        self.shape = self.x.shape[1], len(columns)
        self.penalty_weights = np.ones(self.shape)
        self.penalty_weights[-1] = _BIAS_PENALTY

    def add_to_layer(self, layer: LinearParameters, delta: np.ndarray) -> None:
        weights = delta[:-1] / self._scale
        layer.weights[self.block.rows] += (weights / self.block.gains).T
        if layer.bias is not None:
            layer.bias[self.block.rows] += (delta[-1] - self._center @ weights) / self.block.gains

    def subtract_layers(self, new_layers: LayerParameters, old_layers: LayerParameters) -> np.ndarray:
        """Return the delta that `add_to_layer` would turn `old_layers` into `new_layers` with."""
        new, old = (layers[self.block.layer_index] for layers in (new_layers, old_layers))
        weights = (new.weights - old.weights)[self.block.rows].T * self.block.gains
        bias = 0 if new.bias is None or old.bias is None else (new.bias - old.bias)[self.block.rows] * self.block.gains
        return np.vstack([weights * self._scale, bias + self._center @ weights])


def compute_closeness(errors: np.ndarray, value_ranges: np.ndarray | float) -> np.ndarray:
    """Return 1 minus the absolute `errors` as a fraction of `value_ranges`, and at least 0."""
    return np.maximum(1 - np.abs(errors) / value_ranges, 0)
