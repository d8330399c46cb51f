"""Presence thresholds for the peaks of concept probes' heatmaps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...export.errors import InputError
from ..concepts.examples import load_stored_image
from ..concepts.presence import MAX_CALIBRATION_IMAGES, MIN_CALIBRATION_IMAGES, calibrate_threshold
from ..concepts.run_images import load_source_images, load_stored_images
from ..context.run_context import RunContext
from ..data.decoding import DecodedImage
from ..data.image_sources import ImageSource
from ..neurons.discriminant import LinearProbes
from ..results.neurons import ConceptProbe
from ..results.result import StoredResult

_MAX_EXAMPLE_IMAGES, _MAX_EXAMPLES_PER_CONCEPT = 120, 8
_STAGE_NAME = "calibrating"


class ProbeThreshold(NamedTuple):
    """An image shows the concept if its heatmap's peak log-odds exceed `threshold`, which is at least 0.

    `false_alarm_rate` is None if there were no baseline images to calibrate on.
    """

    threshold: float
    false_alarm_rate: float | None


def calibrate_probes(
    context: RunContext,
    result: StoredResult,
    concepts: Sequence[ConceptProbe],
    probes: Sequence[LinearProbes],
    source: ImageSource | None = None,
) -> list[ProbeThreshold]:
    """Return a threshold for each of `concepts` of `result`, whose classifiers are `probes`.

    A concept's baseline images are those of classes outside it, from `source` or else from the run.
    """
    pool = _load_pool(context, result, concepts, source)
    key_lists = [_list_example_keys(result, concept) for concept in concepts]
    keys = list(dict.fromkeys(key for example_keys in key_lists for key in example_keys))[:_MAX_EXAMPLE_IMAGES]
    images = [*pool, *(load_stored_image(result, key) for key in keys)] if pool else []
    outputs = sorted({f"grid:{concept.layer}" for concept in concepts})
    stream = context.model.stream_outputs(images, outputs, lambda image: image.pixels, quick_start=True)
    peaks = np.empty((len(images), len(concepts)))
    for row, (_, grids) in enumerate(context.track_items(_STAGE_NAME, stream, total=len(images))):
        for column, (concept, probe) in enumerate(zip(concepts, probes, strict=True)):
            peaks[row, column] = probe.compute_logits(grids[f"grid:{concept.layer}"].transpose(1, 2, 0)).max()
    thresholds = []
    for concept, example_keys, scores in zip(concepts, key_lists, peaks.T, strict=True):
        if not (baseline_rows := _list_baseline_rows(pool, concept)):
            thresholds.append(ProbeThreshold(0.0, None))
            continue
        example_rows = [row for row, key in enumerate(keys, start=len(pool)) if key in example_keys]
        threshold, false_alarm_rate = calibrate_threshold(scores[baseline_rows], scores[example_rows])
        thresholds.append(ProbeThreshold(max(threshold, 0.0), false_alarm_rate))
    return thresholds


def _load_pool(
    context: RunContext, result: StoredResult, concepts: Sequence[ConceptProbe], source: ImageSource | None
) -> list[DecodedImage]:
    """Return labeled images, among which each of `concepts` has enough baseline images if the run does."""
    class_sets = {frozenset(concept.classes) for concept in concepts}
    excluded, max_count = frozenset.intersection(*class_sets), MAX_CALIBRATION_IMAGES * min(len(class_sets), 3)
    pool = load_stored_images(result, excluded, max_count) if source is None else []
    has_all_classes = not result.performance or len(result.classes) >= len(result.performance.classes)
    if has_all_classes and all(len(_list_baseline_rows(pool, item)) >= MIN_CALIBRATION_IMAGES for item in concepts):
        return pool
    if not (pool := load_source_images(context, result, excluded, max_count, source) or pool) and source is not None:
        raise InputError("`photos` has no readable images of other classes to calibrate on.")
    return pool


def _list_baseline_rows(pool: Sequence[DecodedImage], concept: ConceptProbe) -> list[int]:
    class_indices = set(concept.classes)
    return [row for row, image in enumerate(pool) if class_indices.isdisjoint(image.record.class_indices)]


def _list_example_keys(result: StoredResult, probe: ConceptProbe) -> list[str]:
    """Return the keys of stored images that show the concept of `probe`. Only a discovered concept has any."""
    for class_result in result.ace.classes if result.ace else ():
        for concept in class_result.concepts:
            if concept.examples and (concept.neurons or concept.classifier) is probe:
                return list(dict.fromkeys(concept.examples.photos))[:_MAX_EXAMPLES_PER_CONCEPT]
    return []
