"""Localization of a concept in new images with the classifier of a source run."""

import os
from collections.abc import Iterable
from typing import Any, Unpack

import numpy as np

from ...export.errors import InputError
from ..context.pipeline_context import PipelineContext
from ..context.run_context import Controls
from ..data.choices import parse_choice
from ..data.image_record import get_absolute_path
from ..data.image_sources import ImageSource
from ..localization.evaluation import LocalizationEvaluator
from ..localization.overlays import draw_overlays
from ..localization.thresholds import calibrate_probes
from ..neurons.selection import SELECTION_METHODS, find_concept, fit_probe
from ..pipeline.labeling import list_and_record_images
from ..pipeline.run_loading import RunSource, load_model, load_run, resolve_image_source
from ..report.result import Result


def locate(
    run: RunSource,
    photos: ImageSource,
    *,
    concept: str,
    layer: str | None = None,
    neurons: int | str | None = None,
    select: str = "shapley",
    truth: str | os.PathLike[str] | None = None,
    objects: str | Iterable[str] | None = None,
    model: Any = None,
    device: str = "auto",
    **controls: Unpack[Controls],
) -> Result:
    """Compute and score a heatmap and bounding boxes of `concept` for each image. See also `heat_map`.

    Parameters
    ----------
    run
        The result of `hint` or `audit`, or its directory.
    photos
        The images to search: a directory, a CSV file, or in-memory images. Labels are ignored.
    concept
        The name of one of the run's hierarchy concepts or discovered concepts.
    layer
        One of the run's layers. By default the deepest at which the concept's classifier beats chance.
    neurons
        Refit on this many neurons, or on a percentage such as ``"40%"``. By default all are used.
    select
        Select those neurons by ``shapley`` value, by ``coef`` (coefficient), or at ``random``.
    truth
        A CUB or VOC root, a directory of XML files or of masks, a COCO JSON file, or a CSV file of boxes.
        Without it, the heatmaps are compared with the saliency of each image's predicted class.
    objects
        The labels in `truth` that show the concept. By default they are inferred from the model's classes.
    model
        The run's model, if it has moved or is already loaded.
    device
        ``auto``, ``cpu``, ``cuda`` or ``cuda:N``. Ignored if `model` is a `Model`.
    **controls
        `seed`, `progress`, `cancel` and `cache_dir`. See `Controls`.
    """
    source_result = load_run(run)
    target_concept = find_concept(source_result, concept, layer)
    select = parse_choice("selection", select, SELECTION_METHODS)
    evaluator = LocalizationEvaluator(source_result, target_concept, truth, objects)
    with PipelineContext("locate", load_model(source_result, model, controls, device), controls) as context:
        rng = context.create_rng("neurons")
        probe, selected_neurons = fit_probe(source_result, target_concept, neurons, select, rng)
        images = list_and_record_images(context, resolve_image_source(source_result, photos), labeled=False)
        if not any(map(evaluator.can_score, images)):
            raise InputError(f"None of the images is in the ground truth {truth}. Do their file names match?")
        context.result.settings |= {"run_path": get_absolute_path(run), "truth_path": get_absolute_path(truth)}
        (probe_layer,) = context.resolve_and_verify_layers(target_concept.layer)
        localizations, section = evaluator.evaluate_probe(context, images, probe_layer, probe)
        ((threshold, section.false_alarm_rate),) = calibrate_probes(context, source_result, [target_concept], [probe])
        for localization, record in zip(localizations, section.located, strict=True):
            record.is_found = localization.peak_log_odds > threshold
        if selected_neurons is not None:
            section.neurons, section.select = selected_neurons.tolist(), select
        draw_overlays(context, localizations, evaluator.ground_truth, section.objects)
        context.result.arrays[section.heat] = np.stack([localization.heatmap for localization in localizations])
        return Result(**context.build_result_fields(), localization=section)
