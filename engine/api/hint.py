"""HINT: the hierarchical neuron concept explainer (Wang, Lee and Qi, 2022)."""

from collections.abc import Iterable
from typing import Any, Unpack

from ..context.pipeline_context import PipelineContext
from ..data.image_sources import ImageSource
from ..pipeline.hint_job import HintJob, HintKeywords, split_keywords
from ..pipeline.labeling import list_images_by_class
from ..report.result import Result
from ..runtime.batching import SHORT_JOB_THRESHOLD


def hint(
    model: Any,
    photos: ImageSource,
    *,
    layers: str | Iterable[str] | None = None,
    check_accuracy: bool = True,
    **keywords: Unpack[HintKeywords],
) -> Result:
    """Find the neurons responsible for each concept of a hierarchy, and fit the classifiers for `locate`.

    Parameters
    ----------
    model
        A `Model`, or any source that `Model` accepts.
    photos
        A directory of class subdirectories, a CSV file, a flat directory, or in-memory images.
    layers
        The names of the layers to analyze. By default, the model's default layer.
    check_accuracy
        False skips the check that the model's predictions agree with the images' labels.
    **keywords
        `concepts`, `hierarchy`, `saliency`, `aggregate`, `tolerance` and `max_photos`, which are described
        below, and the keywords of `Controls`.

    Other Parameters
    ----------------
    concepts
        Nodes of the hierarchy, or classes. By default, the informative ones that the images cover.
    hierarchy
        A JSON or YAML file, or a mapping. By default WordNet for an ImageNet model, otherwise the classes.
    saliency
        ``guided``, ``vanilla``, ``gradient-x-activation``, ``integrated-gradients`` or ``smoothgrad``.
        By default guided, or gradient × activation at a layer that no rectifier follows.
    aggregate
        ``norm`` (the default), ``filter-norm``, ``max``, ``abs-max`` or ``abs-sum``.
    tolerance
        Sampling stops when the Shapley values' standard errors are this fraction of the values (0.03).
    max_photos
        With more images than this (4,096), a sample that covers every concept is used.

    References
    ----------
    Wang, Lee and Qi, "HINT: Hierarchical Neuron Concept Explainer", CVPR 2022.
    """
    settings, hierarchy, controls = split_keywords(keywords)
    with PipelineContext("hint", model, controls) as context:
        job = HintJob(context, context.resolve_and_verify_layers(layers), settings, hierarchy)
        by_class = list_images_by_class(context, photos, check_accuracy=check_accuracy)
        nodes, images = job.select_inputs(by_class)
        image_pass = job.create_image_pass(quick_start=len(images) < SHORT_JOB_THRESHOLD)
        samplers = job.sample_activations(image_pass, images)
        section, attachments = job.build_section(image_pass, nodes, samplers, sum(map(len, by_class.values())))
        context.result.add_attachments(attachments)
        return Result(**context.build_result_fields(), hint=section)
