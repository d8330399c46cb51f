"""What is explained: one class of a model, as a function of the model's outputs."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logsumexp


@dataclass(frozen=True)
class Target(ABC):
    """The class at `class_index` of a model with `output_count` outputs.

    To explain another quantity, subclass this and pass the subclass to `Model` as `target_type`.
    """

    class_index: int
    output_count: int

    @abstractmethod
    def compute_score(self, outputs: np.ndarray) -> np.ndarray:
        """Return the score that the shares divide, shape (...), for `outputs` of shape (..., output_count)."""

    @abstractmethod
    def is_correct(self, outputs: np.ndarray) -> bool:
        """Return whether one image's `outputs`, shape (output_count,), predict this class."""

    @property
    def gradient_seed(self) -> dict[int, float]:
        """The weight of each output index in the sum that gradients and occlusion tests follow."""
        return {self.class_index: 1}

    def is_baseline(self, class_index: int | None) -> bool:
        """Return whether an image labeled `class_index`, or an unlabeled one, may be a baseline image."""
        return class_index != self.class_index

    def predict_class(self, outputs: np.ndarray) -> int:
        """Return this class if one image's `outputs` are correct, and else the highest other one."""
        if self.is_correct(outputs):
            return self.class_index
        return int(np.where(np.arange(len(outputs)) == self.class_index, -np.inf, outputs).argmax())

    def compute_logit(self, outputs: np.ndarray) -> float:
        """Return the sum of one image's `outputs`, weighted by `gradient_seed`."""
        return float(sum(weight * outputs[index] for index, weight in self.gradient_seed.items()))

    def compute_probability(self, outputs: np.ndarray) -> float:
        """Return the probability of this class for one image's `outputs`, reading the score as log-odds."""
        return float(expit(self.compute_score(outputs)))


class SoftmaxTarget(Target):
    """One of several exclusive classes. Its score is its log-odds against all the others."""

    def compute_score(self, outputs: np.ndarray) -> np.ndarray:
        logits = outputs.astype(np.float64)
        return logits[..., self.class_index] - logsumexp(np.delete(logits, self.class_index, axis=-1), axis=-1)

    def is_correct(self, outputs: np.ndarray) -> bool:
        return bool(outputs.argmax() == self.class_index)

    @property
    def gradient_seed(self) -> dict[int, float]:
        """Between two classes, only the margin matters."""
        return {self.class_index: 1, 1 - self.class_index: -1} if self.output_count == 2 else {self.class_index: 1}


class SigmoidTarget(Target):
    """An independent label, or one side of a binary head, whose outputs are [-z, z]. Its score is its logit."""

    def compute_score(self, outputs: np.ndarray) -> np.ndarray:
        return outputs[..., self.class_index].astype(np.float64)

    def is_correct(self, outputs: np.ndarray) -> bool:
        return bool(outputs[self.class_index] > 0)


class RegressionTarget(SigmoidTarget):
    """One output of a regressor. Its score is its value, which is never right or wrong by itself."""

    def is_correct(self, outputs: np.ndarray) -> bool:
        return True
