"""Performance and error slices, from one pass over labeled images."""

import os
from typing import Any, Unpack

from ...export.errors import InputError
from ..comparison.gates_file import GateSource
from ..comparison.single_run import check_gates, load_single_run_gates
from ..context.pipeline_context import PipelineContext
from ..context.run_context import Controls
from ..data.image_sources import ImageSource
from ..features.whole_images import WholeImagePass
from ..neurons.sampling import sample_stratified_images
from ..pipeline.class_selection import ClassSelection, resolve_normal_class
from ..pipeline.dataset import load_dataset
from ..pipeline.task_evaluation_job import create_evaluation_job
from ..report.result import Result
from ..report.summary import build_summary

_OTHER_IMAGE_COUNT = 100


def evaluate(
    model: Any,
    photos: ImageSource,
    *,
    classes: ClassSelection = None,
    layer: str | None = None,
    truth: str | os.PathLike[str] | None = None,
    normal_class: str | int | None = None,
    gates: GateSource | None = None,
    **controls: Unpack[Controls],
) -> Result:
    """Measure accuracy, recall, precision and confusions, and find the slices of images on which the model fails.

    Parameters
    ----------
    model
        A `Model`, or anything that makes one.
    photos
        Labeled images: a directory of class directories, a CSV file, or images in memory.
    classes
        The classes to evaluate, by label, WordNet id or index. Only a sample of the others is read. By default all.
    layer
        The layer whose activations describe the images. By default a late one that is still spatial.
    truth
        Ground-truth boxes or masks, in any format that `locate` reads. They add the removal test, and slices by the
        object's size and position.
    normal_class
        The class that shows nothing of interest, such as parts without a defect. Misses and false rejects are then
        counted apart, and its images fill in for a removed object.
    gates
        A TOML file of gates, or its tables as mappings. A failed gate raises nothing: see `result.verdict`.
    **controls
        `seed`, `progress`, `cancel` and `cache_dir`. See `Controls`.
    """
    rules = load_single_run_gates(gates)
    with PipelineContext("evaluate", model, controls) as context:
        resolved_layer = context.model.network.resolve_layer(layer)
        context.result.settings["layers"] = [resolved_layer.name]
        dataset = load_dataset(context, photos, classes, truth, requires_labels=True)
        by_class, class_indices = dataset.by_class, dataset.class_indices
        if missing := [context.model.classes.get_name(index) for index in class_indices if index not in by_class]:
            raise InputError(f"No image is labeled {missing[0]!r}.")
        others = {index: images for index, images in by_class.items() if class_indices and index not in class_indices}
        sample = sample_stratified_images(context, others, [], _OTHER_IMAGE_COUNT) if others else []
        if (normal_index := resolve_normal_class(context, by_class, normal_class)) in others:
            sample += context.images.sample_unique_images(others[normal_index], _OTHER_IMAGE_COUNT)[:_OTHER_IMAGE_COUNT]
        job = create_evaluation_job(context, resolved_layer, dataset, sample, normal_index)
        evaluation = job.run_pass(photos, WholeImagePass(context, [resolved_layer]))
        result = Result(
            **context.build_result_fields(), performance=evaluation.performance, slices=evaluation.slice_records
        )
        result.summary = build_summary(result)
        result.gates, result.verdict = check_gates(rules, result)
        return result
