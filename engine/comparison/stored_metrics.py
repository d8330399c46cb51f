"""Comparison of the metrics that the runs already hold. No model or image is needed."""

import math
from collections import defaultdict
from collections.abc import Sequence

from ..data.hierarchy_graph import normalize_name
from ..report.result import Result
from ..results.comparison import NeuronRow, RunBackgroundShare, RunLocalization, RunNeurons
from ..results.neurons import Localization
from .runs import RunSet

_TOP_NEURON_COUNT = 5
_MAX_THUMBNAIL_ROWS = 12
_MAX_HIGHLIGHTED_FRACTION = 0.9


def list_outside_shares(results: Sequence[Result]) -> list[RunBackgroundShare]:
    """Return the attribution share outside the object, for each run and class that had a ground truth."""
    return [
        RunBackgroundShare(
            run=run_index,
            **class_result.model_dump(include={"label", "index", "layer"}),
            share=class_result.outside_share,
            interval=class_result.outside_interval,
        )
        for run_index, result in enumerate(results)
        for class_result in (result.ace.classes if result.ace else ())
        if class_result.truth_photos is not None
    ]


def compare_neurons(runs: RunSet) -> list[NeuronRow]:
    """Return one row per HINT concept, matched by name. Concepts that more runs share come first."""
    by_name = defaultdict(list)
    for run_index, result in enumerate(runs.results):
        for concept in result.hint.concepts if result.hint else ():
            by_name[normalize_name(concept.name)].append((run_index, concept))
    rows = []
    for members in sorted(by_name.values(), key=lambda members: -len({run_index for run_index, _ in members})):
        rows.append(row := NeuronRow(concept=members[0][1].name, runs=[]))
        for run_index, concept in members:
            top = [neuron.model_copy(update={"picture": None}) for neuron in concept.responsible[:_TOP_NEURON_COUNT]]
            metrics = concept.model_dump(include={"layer", "f1", "chance_f1", "withheld"})
            entry = RunNeurons(run=run_index, neurons=len(concept.responsible), top=top, **metrics)
            if entry.top and len(rows) <= _MAX_THUMBNAIL_ROWS:
                entry.map_picture = runs.copy_thumbnail(run_index, concept.map_picture)
                entry.top[0].picture = runs.copy_thumbnail(run_index, concept.responsible[0].picture)
            row.runs.append(entry)
    return rows


def compare_localization(results: Sequence[Result]) -> list[RunLocalization]:
    """Return the runs' localization metrics, and mark the best of those with the same ground truth."""
    entries: list[RunLocalization] = []
    tasks: list[Localization] = []
    for run_index, result in enumerate(results):
        if (localization := result.localization) is None:
            continue
        task = None
        if localization.against == "truth":
            task = next((i for i, other in enumerate(tasks) if _is_same_task(other, localization)), len(tasks))
            tasks += [localization] * (task == len(tasks))
        metrics = localization.model_dump(include=set(RunLocalization.model_fields))
        is_flooded = localization.highlighted > _MAX_HIGHLIGHTED_FRACTION
        entries.append(RunLocalization(run=run_index, task=task, floods=is_flooded, **metrics))
    for task in range(len(tasks)):
        eligible = [entry for entry in entries if entry.task == task and not entry.floods and _beats_center_box(entry)]
        for entry in eligible:
            entry.best = entry.iou == max(other.iou or 0 for other in eligible)
    return entries


def _beats_center_box(entry: RunLocalization) -> bool:
    """Return whether `entry` beats the center-box baseline in IoU or in accuracy.

    Either suffices: a bird's outline fills little of its box, and a lesion's box is rarely matched.
    """
    return (entry.iou or 0) > (entry.centre_iou or 0) or (entry.accuracy or 0) > (entry.centre_accuracy or 0)


def _is_same_task(first: Localization, second: Localization) -> bool:
    """Return whether `first` and `second` were evaluated on the same images and ground truth.

    The center box's mean IoU depends on every image's ground truth and nothing else, so it identifies them.
    """
    sizes = [sorted(image.size for image in run.located if image.pointed is not None) for run in (first, second)]
    return sizes[0] == sizes[1] and math.isclose(first.centre_iou or 0, second.centre_iou or 0, abs_tol=1e-9)
