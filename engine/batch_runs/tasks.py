"""Expansion of a plan into tasks, validated against the models that they run on."""

import hashlib
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ...export.errors import InputError
from ..data.classes import ClassNames
from ..data.hierarchy import load_hierarchy
from ..data.image_table import PhotoTable
from ..neurons.salient_regions import check_layer
from ..runtime.model import Model
from ..runtime.saliency import resolve_saliency_method
from .plan import AnalysisEntry, ModelEntry, Plan, prefix_errors

_SAFE_NAME_PATTERN = re.compile(r"\w([\w.-]{0,46}\w)?")


@dataclass(frozen=True)
class Task:
    """One analysis of one model at one layer, on one image set. It is pickled for cluster workers."""

    model: ModelEntry
    model_fingerprint: str
    """The model's fingerprint at the time the plan was read."""
    image_set_name: str
    image_source: Path | PhotoTable
    layer: str
    analysis: AnalysisEntry
    seed: int
    device: str

    @property
    def names(self) -> tuple[str, str, str, str]:
        """The model, image set, layer and analysis names, which identify the task in its plan."""
        return self.model.name, self.image_set_name, self.layer, self.analysis.name

    @property
    def title(self) -> str:
        return " / ".join(self.names)

    @property
    def directory(self) -> PurePosixPath:
        """The result's directory, relative to the batch's output directory."""
        return PurePosixPath("runs", *map(_sanitize_name, self.names))


def expand_plan(plan: Plan, model_loader: Callable[[ModelEntry], Model]) -> tuple[list[Task], dict[str, ClassNames]]:
    """Return the tasks of `plan`, ordered by model, and each model's classes by its name in the plan."""
    tasks, classes_by_model = [], {}
    for entry in plan.models:
        with prefix_errors(plan.file, f"models.{entry.name}"):
            model = model_loader(entry)
            layer_names = [layer.name for layer in model.resolve_layers(entry.layers)]
        for analysis in plan.analyses:
            with prefix_errors(plan.file, f"analyses.{analysis.name} on models.{entry.name}"):
                _validate_analysis(analysis, model, layer_names)
        fingerprint, classes_by_model[entry.name] = model.fingerprint, model.classes
        tasks += [
            Task(entry, fingerprint, name, image_source, layer, analysis, plan.seed, plan.device)
            for (name, image_source), layer, analysis in itertools.product(
                plan.image_sets.items(), layer_names, plan.analyses
            )
        ]
    tasks_by_directory: dict[str, Task] = {}
    for task in tasks:
        if (other_task := tasks_by_directory.setdefault(str(task.directory).casefold(), task)) is not task:
            raise InputError(
                f"{plan.file}: the tasks {other_task.title} and {task.title} differ only in letter case, so "
                "they would share a directory on a case-insensitive file system. Rename one."
            )
    return tasks, classes_by_model


def _validate_analysis(analysis: AnalysisEntry, model: Model, layer_names: list[str]) -> None:
    """Raise early for the class, concept, layer and saliency names that `analysis` would reject when run."""
    options, network = analysis.options, model.network
    for name in options.get("classes", ()):
        model.classes.resolve_index(name)
    if "normal_class" in options:
        model.classes.resolve_index(options["normal_class"])
    if analysis.kind in ("audit", "hint"):
        hierarchy = load_hierarchy(options.get("hierarchy"), network.labels, network.synsets, model.classes.find_index)
        for name in options.get("concepts", ()):
            hierarchy.find_concept(str(name))
        for layer in model.resolve_layers(layer_names):
            check_layer(layer)
            resolve_saliency_method(model, layer, options.get("saliency"))


def _sanitize_name(name: str) -> str:
    """Return `name` if it is a safe directory name, and otherwise its slug with a hash suffix."""
    if _SAFE_NAME_PATTERN.fullmatch(name):
        return name
    slug = re.sub(r"\W+", "-", name)[:40].strip("-")
    return f"{slug}-{hashlib.sha256(name.encode()).hexdigest()[:8]}".lstrip("-")
