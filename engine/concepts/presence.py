"""The test of whether an image shows a concept: a threshold on its score, calibrated on baseline images.

A concept's mask can't tell, since every pixel of any image is assigned to some concept.
"""

import math
from dataclasses import astuple, dataclass
from typing import Self

import numpy as np

FALSE_ALARM_RATE = 0.05
MIN_CALIBRATION_IMAGES, MAX_CALIBRATION_IMAGES = 19, 60  # fewer than 1 / FALSE_ALARM_RATE - 1 can't reach the rate

_WEAK_EXAMPLE_QUANTILE = 0.1
_EXAMPLE_LIKE_FRACTION = 0.8  # of the distance from the median baseline image to a weak example
_GAP_FRACTION = 0.5  # of that distance; if no score lies from here to the above, the higher ones are outliers
_OUTLIER_DEVIATIONS = 4.5  # median absolute deviations, or three standard deviations of a normal distribution


@dataclass(frozen=True)
class PresenceTest:
    """An image shows concept i if its score exceeds `thresholds[i]`.

    A new baseline image without the concept does so with probability at most `false_alarm_rates[i]`. That is
    `FALSE_ALARM_RATE`, unless there were too few baseline images to calibrate on.
    """

    thresholds: np.ndarray
    false_alarm_rates: np.ndarray
    prevalences: np.ndarray
    """The fraction of the class's calibration images that pass."""
    sensitivities: np.ndarray
    """The fraction of the concept's example images that pass. It is low for a concept that all classes show."""

    @classmethod
    def from_scores(cls, baseline_scores: np.ndarray, class_scores: np.ndarray, is_example: np.ndarray) -> Self:
        """Calibrate on the scores of baseline images and of the class's images, each (image_count, concept_count).

        `is_example` has the shape of `class_scores`, and marks the images that are known to show each concept.
        """
        rows = []
        for baselines, scores, is_known in zip(baseline_scores.T, class_scores.T, is_example.T, strict=True):
            threshold, false_alarm_rate = calibrate_threshold(baselines, scores[is_known])
            passes = scores > threshold
            rates = (np.count_nonzero(subset) / max(len(subset), 1) for subset in (passes, passes[is_known]))
            rows.append((threshold, false_alarm_rate, *rates))
        return cls.from_array(np.array(rows))

    @classmethod
    def from_array(cls, array: np.ndarray) -> Self:
        """Invert `to_array`."""
        return cls(*array.T)

    def to_array(self) -> np.ndarray:
        """Return the fields as columns, shape (concept_count, 4)."""
        return np.column_stack(astuple(self))

    def detect_concepts(self, scores: np.ndarray) -> np.ndarray:
        """Return whether each concept is present, for `scores` of shape (..., concept_count)."""
        return scores > self.thresholds


def calibrate_threshold(baseline_scores: np.ndarray, example_scores: np.ndarray) -> tuple[float, float]:
    """Return one concept's threshold and its false-alarm rate, from image scores of shape (image_count,).

    The threshold is the split-conformal quantile of `baseline_scores`, raised to the middle of any gap between it
    and `example_scores`. A baseline image that is an outlier and scores as the examples do shows the concept, as
    when a few dogs stand in the cats' forest, so it is left out.

    >>> calibrate_threshold(np.arange(39.0), np.array([30.0]))
    (37.0, 0.05)
    >>> calibrate_threshold(np.array([*range(38), 200.0]), np.array([200.0]))
    (118.5, 0.05)
    """
    if not len(baseline_scores):
        return float(np.nextafter(example_scores.min(), -np.inf)) if len(example_scores) else 0.0, 1.0
    weak_example = -np.inf
    if len(example_scores):
        weak_example, median = np.quantile(example_scores, _WEAK_EXAMPLE_QUANTILE), np.median(baseline_scores)
        deviation = np.median(np.abs(baseline_scores - median))
        is_outlier = baseline_scores > median + _OUTLIER_DEVIATIONS * deviation
        is_example_like = baseline_scores - median >= _EXAMPLE_LIKE_FRACTION * (weak_example - median)
        is_between = (baseline_scores - median >= _GAP_FRACTION * (weak_example - median)) & ~is_example_like
        is_outlier |= weak_example > median + 2 * deviation and not is_between.any()
        baseline_scores = baseline_scores[~(is_outlier & is_example_like)]
    count = len(baseline_scores)
    quantile = np.sort(baseline_scores)[-max(math.floor(FALSE_ALARM_RATE * (count + 1)), 1)]
    return float(max(quantile, (quantile + weak_example) / 2)), max(FALSE_ALARM_RATE, 1 / (count + 1))
