"""Calibration of the presence test of a bank that was stored without one."""

from collections.abc import Sequence

import numpy as np

from ..data.decoding import DecodedImage
from ..data.splits import interleave
from ..results.concepts import ClassResult
from ..results.result import StoredResult
from .bank import ConceptBank
from .examples import load_stored_image
from .presence import MAX_CALIBRATION_IMAGES, MIN_CALIBRATION_IMAGES, PresenceTest
from .run_images import list_example_keys, load_source_images, load_stored_images

_MAX_SEGMENTED_CLASS_IMAGES = 16  # each takes about a hundred forward passes


def calibrate_on_run(bank: ConceptBank, result: StoredResult, class_result: ClassResult) -> PresenceTest:
    """Return a presence test for `bank`, which was loaded from `class_result`, from the images of `result`."""
    uses_segments, key_lists = bank.extractor.uses_segments, list_example_keys(class_result)
    baseline_count = MIN_CALIBRATION_IMAGES if uses_segments else MAX_CALIBRATION_IMAGES
    baselines = load_stored_images(result, [class_result.index], baseline_count)
    if len(baselines) < MIN_CALIBRATION_IMAGES:
        baselines = load_source_images(bank.embedder.context, result, [class_result.index], baseline_count) or baselines
    keys = list(dict.fromkeys(interleave(key_lists)))[: _MAX_SEGMENTED_CLASS_IMAGES if uses_segments else None]
    return PresenceTest.from_scores(
        bank.compute_presence_scores(baselines, class_result.label),
        bank.compute_presence_scores([load_stored_image(result, key) for key in keys], class_result.label),
        np.array([[key in example_keys for example_keys in key_lists] for key in keys]),
    )


def calibrate_on_baselines(bank: ConceptBank, baselines: Sequence[DecodedImage]) -> PresenceTest:
    """Return a presence test for `bank` from `baselines` alone."""
    scores = bank.compute_presence_scores(baselines)
    return PresenceTest.from_scores(scores, scores[:0], np.zeros_like(scores[:0], bool))
