"""TCAV (Kim et al., 2018) for user-defined concepts, or for those that an earlier run discovered."""

from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from ..context.pipeline_context import PipelineContext
from ..context.run_context import Controls
from ..data.image_record import get_absolute_path
from ..data.image_sources import ImageSource
from ..pipeline.class_selection import ClassSelection, resolve_class_indices
from ..pipeline.labeling import list_images_by_class
from ..pipeline.run_loading import RunSource
from ..pipeline.tcav_concepts import load_concept_source
from ..pipeline.tcav_job import build_tcav_section
from ..report.result import Result
from ..results.settings import TcavSettings


def tcav(
    model: Any,
    photos: ImageSource,
    concepts: RunSource | Mapping[str, ImageSource],
    *,
    classes: ClassSelection = None,
    random: ImageSource | None = None,
    layers: str | Iterable[str] | None = None,
    settings: TcavSettings | Mapping[str, Any] | None = None,
    check_accuracy: bool = True,
    **controls: Unpack[Controls],
) -> Result:
    """Measure each class's sensitivity to `concepts`, and test it against that to random concepts.

    Parameters
    ----------
    model
        A `Model`, or any source that `Model` accepts.
    photos
        A directory of class subdirectories, a CSV file, a flat directory, or in-memory images.
    concepts
        A directory with one subdirectory of example images per concept, a mapping from names to images,
        or an `ace` or `audit` run, whose concepts are then scored on `model`.
    classes
        Class names, WordNet ids or indices. By default, all classes that have enough images or, for a run's
        concepts, those that the run analyzed.
    random
        Unrelated images, the source of the random examples. By default, the images of the other classes.
    layers
        The names of the layers to analyze. By default, the model's default layer.
    settings
        A `TcavSettings`, or a mapping of the fields that differ from its defaults or from the run's settings.
    check_accuracy
        False skips the check that the model's predictions agree with the images' labels.
    **controls
        `seed`, `progress`, `cancel` and `cache_dir`. See `Controls`.

    References
    ----------
    Kim et al., "Interpretability Beyond Feature Attribution: Quantitative Testing with Concept
    Activation Vectors (TCAV)", ICML 2018.
    """
    with PipelineContext("tcav", model, controls) as context:
        selected_layers = context.resolve_and_verify_layers(layers, calibrate_grids=False)
        class_indices = resolve_class_indices(context, classes)
        source = load_concept_source(context, concepts, settings)
        context.result.settings["concepts_path"] = get_absolute_path(concepts)
        context.result.settings["random_path"] = get_absolute_path(random)
        by_class = list_images_by_class(context, photos, check_accuracy=check_accuracy, classes=class_indices)
        section = build_tcav_section(context, source, selected_layers, by_class, class_indices, random)
        return Result(**context.build_result_fields(), tcav=section)
