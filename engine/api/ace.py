"""ACE: automatic concept-based explanations (Ghorbani et al., 2019)."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from ..context.pipeline_context import PipelineContext
from ..context.run_context import Controls
from ..data.image_sources import ImageSource
from ..features.whole_images import WholeImagePass
from ..pipeline.class_selection import ClassSelection
from ..pipeline.dataset import load_dataset
from ..pipeline.discovery_job import DiscoveryJob, warm_up_discovery
from ..report.result import Result
from ..results.settings import AceSettings, DiscoverySettings, validate_settings


def ace(
    model: Any,
    photos: ImageSource,
    *,
    classes: ClassSelection = None,
    random: ImageSource | None = None,
    layers: str | Iterable[str] | None = None,
    evidence: bool | None = None,
    truth: str | os.PathLike[str] | None = None,
    settings: AceSettings | Mapping[str, Any] | None = None,
    check_accuracy: bool = True,
    **controls: Unpack[Controls],
) -> Result:
    """Discover the concepts that each class depends on, rank them, and test them on held-out images.

    Parameters
    ----------
    model
        A `Model`, or any source that `Model` accepts.
    photos
        A directory of class subdirectories, a CSV file, a flat directory, or in-memory images.
        A class needs at least 20 images.
    classes
        Class names, WordNet ids or indices. By default, all classes that have enough images.
    random
        Unrelated images, used as baselines and as the source of random segments.
        By default, the images of the other classes.
    layers
        The names of the layers to analyze. By default, the model's default layer.
    evidence
        False skips the tests on held-out images, which dominate the run time. The result then has no
        attribution shares, and `significant` is None.
    truth
        Ground-truth boxes or masks of the objects, in any format that `locate` reads. They are used to
        measure the attribution share outside the object.
    settings
        An `AceSettings`, or a mapping of the fields that differ from its defaults.
    check_accuracy
        False skips the check that the model's predictions agree with the images' labels.
    **controls
        `seed`, `progress`, `cancel` and `cache_dir`. See `Controls`.

    References
    ----------
    Ghorbani, Wexler, Zou and Kim, "Towards Automatic Concept-based Explanations", NeurIPS 2019.
    """
    ace_settings = validate_settings(AceSettings, settings)
    discovery_settings = validate_settings(DiscoverySettings, ace_settings, method="ace", evidence=evidence)
    with PipelineContext("ace", model, controls) as context:
        warm_up_discovery(context.model, layers, discovery_settings)
        selected_layers = context.resolve_and_verify_layers(layers)
        dataset = load_dataset(context, photos, classes, truth, check_accuracy=check_accuracy)
        image_pass = WholeImagePass(context, selected_layers)
        job = DiscoveryJob(context, dataset, discovery_settings, random, image_pass)
        ace_section, evidence_section = job.build_sections(selected_layers, fit_probes=False)
        return Result(**context.build_result_fields(), ace=ace_section, evidence=evidence_section)
