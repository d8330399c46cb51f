"""Which classes a multi-label classifier, a detector or a segmenter reports in an image."""

import numpy as np
from scipy.special import logit

from .batching import Outputs
from .dense_outputs import DEFAULT_MIN_SCORE
from .runner import Runner

MIN_MASK_AREA = 0.005  # of the image


def find_present_classes(model: Runner, outputs: Outputs) -> np.ndarray:
    """Return whether `model` reports each class, given one image's logits and, for a segmenter, its dense logits."""
    if model.task == "segmentation":
        return (outputs["dense_logits"] > 0).mean(axis=1) >= MIN_MASK_AREA
    return outputs["logits"] > (logit(DEFAULT_MIN_SCORE) if model.task == "detection" else 0)
