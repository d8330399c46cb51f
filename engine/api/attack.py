"""Explanation of adversarial examples with concept classifiers (HINT's supplement, section 4.2)."""

import os
from collections.abc import Iterable
from typing import Any, Unpack

from ..context.pipeline_context import PipelineContext
from ..context.run_context import Controls
from ..data.image_record import get_absolute_path
from ..data.image_sources import ImageSource
from ..neurons.selection import find_concept
from ..pipeline.labeling import list_images_by_class
from ..pipeline.run_loading import RunSource, load_model, load_run, resolve_image_source
from ..report.result import Result
from ..robustness.attack import AttackJob
from ..robustness.inputs import check_count, sample_class_images
from ..robustness.transfer import TransferEvaluator

_MAX_IMAGES = 1000


def attack(
    run: RunSource,
    photos: ImageSource,
    *,
    concept: str,
    layer: str | None = None,
    target: str | int | None = None,
    epsilon: int = 16,
    steps: int = 100,
    max_photos: int = 64,
    real: ImageSource | None = None,
    truth: str | os.PathLike[str] | None = None,
    objects: str | Iterable[str] | None = None,
    model: Any = None,
    device: str = "auto",
    **controls: Unpack[Controls],
) -> Result:
    """Perturb images until the model predicts a class of `concept`, and localize the concept in them.

    A classifier is then trained on those regions alone, and tested on real images of the concept.

    Parameters
    ----------
    run
        The result of `hint` or `audit`, or its directory.
    photos
        The images outside the concept are attacked. Unlabeled images are labeled by the model's predictions.
    concept
        The name of one of the run's hierarchy concepts or discovered concepts.
    layer
        One of the run's layers. By default the deepest at which the concept's classifier beats chance.
    target
        A class of the concept. By default, for each image, the one with the highest logit.
    epsilon
        The maximum change of a pixel value, out of 255, at the model's input size.
    steps
        The maximum number of steps for an image. It stops early at 90% confidence in its target.
    max_photos
        The maximum number of images to attack, and of real images to use.
    real
        Real images of the concept. By default, those among `photos`.
    truth
        The ground truth of the real images, in any format that `locate` reads.
        Without it, saliency maps are the reference.
    objects
        The labels in `truth` that show the concept. By default they are inferred from the model's classes.
    model
        The run's model, if it has moved or is already loaded.
    device
        ``auto``, ``cpu``, ``cuda`` or ``cuda:N``. Ignored if `model` is a `Model`.
    **controls
        `seed`, `progress`, `cancel` and `cache_dir`. See `Controls`.
    """
    check_count("epsilon", epsilon, 1, 255)
    check_count("steps", steps, 1, 10_000)
    check_count("max_photos", max_photos, 1, _MAX_IMAGES)
    source_result = load_run(run)
    target_concept = find_concept(source_result, concept, layer)
    transfer = TransferEvaluator(source_result, target_concept, truth, objects, max_photos)
    with PipelineContext("attack", load_model(source_result, model, controls, device), controls) as context:
        job = AttackJob(context, source_result, target_concept, target)
        context.result.settings |= {"run_path": get_absolute_path(run), "real_path": get_absolute_path(real)}
        context.result.settings["truth_path"] = get_absolute_path(truth)
        context.result.settings["attack"] = {"epsilon": epsilon, "steps": steps, "max_photos": max_photos}
        by_class = list_images_by_class(context, resolve_image_source(source_result, photos), check_accuracy=False)
        transfer.select_images(context, by_class, real)
        candidates = sample_class_images(context, by_class, by_class.keys() - target_concept.classes, max_photos)
        section = job.build_section(candidates, epsilon, steps, transfer)
        return Result(**context.build_result_fields(), attack=section)
