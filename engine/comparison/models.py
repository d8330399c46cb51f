"""The reopened models of the compared runs, and the images that all of them can be judged on."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ...export.errors import InputError
from ..context.pipeline_context import PipelineContext
from ..data.image_record import ImageRecord, get_absolute_path, select_one_per_image
from ..pipeline.dataset import Dataset, load_dataset
from ..pipeline.run_loading import load_model, load_run, resolve_run_images, resolve_run_truth
from ..plurals import format_count
from ..report.result import Result
from ..runtime.model import Model
from .runs import RunSet

logger = logging.getLogger(__name__)


class ImageSample(NamedTuple):
    """Images of `dataset` in random order. `negative_images` have none of the model's classes."""

    by_class: dict[int, list[ImageRecord]]
    negative_images: list[ImageRecord]
    dataset: Dataset


class ModelSet:
    """The models of `runs`, opened on first use. Steps add what they couldn't measure to `notes`."""

    def __init__(self, runs: RunSet) -> None:
        self.runs = runs
        self.notes: list[str] = []
        self._samples: dict[int, ImageSample] = {}

    @functools.cached_property
    def by_run(self) -> dict[int, Model]:
        """The models that could be reopened, by run index."""
        runs, models = self.runs, {}
        for run_index, (name, result) in enumerate(zip(runs.names, runs.results, strict=True)):
            try:
                models[run_index] = load_model(result, None, runs.controls, runs.device)
            except InputError as error:
                logger.warning("Can't reopen the model of %s: %s", name, error)
                self.notes.append(f"Nothing was measured on {name}, because its model can't be reopened.")
        return models

    def load_dataset(self, context: PipelineContext, run_index: int) -> Dataset:
        """List and label the images of run `run_index`, or those given, for `context.model`."""
        runs, result = self.runs, self.runs.results[run_index]
        truth = resolve_run_truth(result, runs.images, runs.truth) if context.model.network.dense_outputs else None
        return load_dataset(context, resolve_run_images(result, runs.images), None, truth)

    def sample_images(self, context: PipelineContext, run_index: int, max_count: int) -> ImageSample:
        """Return the images of `load_dataset`, less those that a compared repair was fitted on, and their groups.

        A class may have over `max_count`: a run's first sample is reused, so the largest must be asked for first.
        """
        if run_index in self._samples:
            return self._samples[run_index]
        dataset, loader = self.load_dataset(context, run_index), context.images
        digests = {item for run in self._repairs.values() if run.repair for item in run.repair.fitted_digests}
        subsets = [loader.negative_images, *dataset.by_class.values()]
        subsets = [loader.sample_unique_images(x, max_count + len(digests), len(dataset.by_class)) for x in subsets]
        all_records = select_one_per_image(itertools.chain(*subsets))
        fitted_groups = {record.group_id for record in all_records if record.digest in digests}
        if excluded_count := sum(record.group_id in fitted_groups for record in all_records):
            self.notes.append(
                f"A repair was fitted on {format_count(excluded_count, 'image')} or on their groups, so every model "
                f"is measured on the other {len(all_records) - excluded_count}. For more, give new ones with --photos."
            )
        negative_images, *subsets = ([x for x in subset if x.group_id not in fitted_groups] for subset in subsets)
        by_class = {index: subset for index, subset in zip(dataset.by_class, subsets, strict=True) if subset}
        return self._samples.setdefault(run_index, ImageSample(by_class, negative_images, dataset))

    def describe_unknown_fit(self, run_index: int, source_index: int) -> str | None:
        """Return a caveat if run `run_index` is a repair that may have been fitted on the measured images."""
        if (result := self._repairs.get(run_index)) is None or (result.repair and result.repair.fitted_digests):
            return None
        source_path = self.runs.results[source_index].provenance.settings.get("photos_path")
        path = source_path if self.runs.images is None else get_absolute_path(self.runs.images)
        if path is None or path != result.provenance.settings.get("photos_path"):
            return None
        return "its repair doesn't record which of these images it was fitted on, so give new ones with --photos"

    @functools.cached_property
    def _repairs(self) -> dict[int, Result]:
        return {index: found for index, result in enumerate(self.runs.results) if (found := _find_repair(result))}


def map_class_indices(source: Model, target: Model, class_indices: Iterable[int]) -> dict[int, int]:
    """Map the `class_indices` of `source` to those of `target` by name, omitting classes that it lacks."""
    if source.network.labels == target.network.labels:
        return {index: index for index in class_indices}
    mapping = {}
    for index in class_indices:
        with contextlib.suppress(InputError):  # the name is ambiguous
            if (target_index := target.classes.find_index(source.classes.get_name(index))) is not None:
                mapping[index] = target_index
    return mapping


def _find_repair(result: Result) -> Result | None:
    """Return the run that wrote the model of `result` by repair: `result` itself, or the run beside the model."""
    if result.repair:
        return result
    directory = Path(result.provenance.model_path or "").parent
    if directory.is_absolute() and (directory / "head.safetensors").exists():
        with contextlib.suppress(InputError):
            neighbor = load_run(directory)
            if neighbor.repair and neighbor.provenance.model_sha256 == result.provenance.model_sha256:
                return neighbor
    return None
