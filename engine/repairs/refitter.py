"""What cross-validation needs of a way to refit a model's last layers."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from ...export.last_layer import LayerParameters
from ..results.repair import RepairMethod

MAX_FULL_REFIT_CLASSES = 32  # with more, only the repaired classes change


class Penalties(NamedTuple):
    """The regularization of one refit."""

    l2: float
    """On the weights' distance from their origin, in units of the features' mean variance."""
    pairing: float = 0
    """On the mean squared logit difference between an image and its counterfactual."""
    keeps_old_weights: bool = True
    """Whether the origin is the old weights, which carry the shortcut, or zero, which forgets their training."""


class Candidate(NamedTuple):
    """One way to refit. Both weights are relative to that of a class's real images without balancing."""

    conflict_weight: float
    """Of a class's real images that contradict the shortcut, together. With 0, they count as any other image."""
    counterfactual_weight: float
    penalties: Penalties

    @property
    def method(self) -> RepairMethod:
        return "balancing" if not self.counterfactual_weight else "both" if self.conflict_weight else "counterfactuals"


class Refitter(ABC):
    """Fits last layers on examples, of which the first `image_count` are real images and the rest counterfactuals."""

    image_count: int
    image_indices: np.ndarray
    """Each example's real image."""
    strata: np.ndarray
    """Each example's class, numbered from 0. Classes that aren't refitted may share a number."""
    is_anchored = False
    """Whether a change can harm classes that no example covers."""

    @abstractmethod
    def list_candidates(self, min_penalty: float) -> list[Candidate]:
        """Return the settings to cross-validate. `min_penalty` is that of `EditableShortcut`."""

    @abstractmethod
    def fit_layers(self, sample_weights: np.ndarray, penalties: Penalties) -> LayerParameters:
        """Return the layers that minimize the penalized loss. Examples whose `sample_weights` are 0 are left out."""

    @abstractmethod
    def compute_outcomes(self, layers: LayerParameters) -> np.ndarray:
        """Return a value for each example, which is higher the better `layers` predict it."""

    def smooth_outcomes(self, outcomes: np.ndarray, spread: float) -> np.ndarray:
        """Map `outcomes`, whose standard deviation within a group is `spread`, to scores in 0..1."""
        return outcomes

    def calibrate_layers(
        self, layers: LayerParameters, penalties: Penalties, outcomes: np.ndarray, sample_weights: np.ndarray
    ) -> LayerParameters:
        """Return `layers`, fitted with `penalties`, after any correction from their held-out `outcomes`."""
        return layers
