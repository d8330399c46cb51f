"""Export of a run's concept classifiers as one ONNX file for a serving system."""

import os
from collections.abc import Iterable
from typing import Any, Unpack

from ..context.pipeline_context import PipelineContext
from ..context.run_context import Controls
from ..data.image_sources import ImageSource
from ..localization.detector import Detector, fit_detector, select_concepts, validate_detector_path, write_detector
from ..pipeline.run_loading import RunSource, load_model, load_run, resolve_image_source


def detector(
    run: RunSource,
    path: str | os.PathLike[str],
    *,
    concepts: str | Iterable[str] | None = None,
    layer: str | None = None,
    neurons: int | str | None = None,
    select: str = "shapley",
    photos: ImageSource | None = None,
    model: Any = None,
    **controls: Unpack[Controls],
) -> Detector:
    """Write an ONNX file that outputs the logits, and each concept's heatmap and presence score.

    Its input is `photos`, uint8 RGB ``[N, height, width, 3]`` of any size, and it needs only ONNX Runtime.
    `presence` is ``[N, concepts]``: each heatmap's maximum log-odds less a calibrated threshold, so that it is
    above 0 where the concept is present. `maps:L` is ``[N, concepts, h, w]``,
    the probabilities that `locate` computes on the feature map of layer L.

    Parameters
    ----------
    run
        The result of `hint` or `audit`, or its directory.
    path
        The ``.onnx`` file to write. An existing file is replaced only if it is a detector.
    concepts
        Names of hierarchy concepts or discovered concepts. By default all whose classifiers beat chance.
    layer
        One of the run's layers. By default, for each concept, the deepest at which its classifier beats chance.
    neurons
        Refit on this many neurons, or on a percentage such as ``"40%"``. By default all are used.
    select
        Select those neurons by ``shapley`` value, by ``coef`` (coefficient), or at ``random``.
    photos
        The images to calibrate the thresholds on. By default those of the run.
    model
        The run's model, if it has moved or is already loaded.
    **controls
        `seed`, `progress`, `cancel` and `cache_dir`. See `Controls`.
    """
    output_path, source_result = validate_detector_path(path), load_run(run)
    selected, excluded = select_concepts(source_result, concepts, layer)
    with PipelineContext("detector", load_model(source_result, model, controls, "cpu"), controls) as context:
        images = None if photos is None else resolve_image_source(source_result, photos)
        records, probes = fit_detector(context, source_result, selected, neurons, select, images)
        return write_detector(output_path, context.model, records, probes, excluded)
