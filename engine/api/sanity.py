"""The sanity check of saliency methods at a hidden layer (HINT's supplement, section 4.1)."""

from collections.abc import Iterable
from typing import Any, Unpack

from ...export.errors import InputError
from ..context.pipeline_context import PipelineContext
from ..context.run_context import Controls
from ..data.image_record import get_absolute_path
from ..data.image_sources import ImageSource
from ..neurons.selection import find_concept
from ..pipeline.labeling import list_images_by_class
from ..pipeline.run_loading import RunSource, load_model, load_run, resolve_image_source
from ..report.result import Result
from ..robustness.inputs import check_count, sample_class_images
from ..robustness.sanity import SanityJob, select_methods

_MIN_IMAGES, _MAX_IMAGES = 4, 200


def sanity(
    run: RunSource,
    photos: ImageSource,
    *,
    concept: str,
    layer: str | None = None,
    saliency: str | Iterable[str] | None = None,
    steps: int = 4,
    max_photos: int = 16,
    passes: int = 8,
    model: Any = None,
    device: str = "auto",
    **controls: Unpack[Controls],
) -> Result:
    """Randomize the model's weights in a cascade from the logits down, and measure how a concept's maps change.

    At each step, each saliency method recomputes the concept's regions, and a classifier is fitted to
    separate them from the background. Maps that stay the same don't depend on the learned weights.

    Parameters
    ----------
    run
        The result of `hint` or `audit`, or its directory.
    photos
        The images of the concept are used. Unlabeled images are labeled by the model's predictions.
    concept
        The name of one of the run's hierarchy concepts or discovered concepts.
    layer
        One of the run's layers. By default the deepest at which the concept's classifier beats chance.
    saliency
        The methods to test. By default all five.
    steps
        The layers with weights are shuffled in this many groups. After the last step, all are random.
    max_photos
        The maximum number of images to use, from 4 to 200.
    passes
        The number of integration steps for integrated gradients, and of noise samples for SmoothGrad.
    model
        The run's model, if it has moved or is already loaded.
    device
        ``auto``, ``cpu``, ``cuda`` or ``cuda:N``. Ignored if `model` is a `Model`.
    **controls
        `seed`, `progress`, `cancel` and `cache_dir`. See `Controls`.

    References
    ----------
    Adebayo et al., "Sanity Checks for Saliency Maps", NeurIPS 2018.
    """
    check_count("steps", steps, 1, 200)
    check_count("max_photos", max_photos, _MIN_IMAGES, _MAX_IMAGES)
    check_count("passes", passes, 1, 1000)
    source_result = load_run(run)
    target_concept = find_concept(source_result, concept, layer)
    with PipelineContext("sanity", load_model(source_result, model, controls, device), controls) as context:
        assert source_result.hint is not None
        (probe_layer,) = context.resolve_and_verify_layers(target_concept.layer)
        requested_methods = [saliency] if isinstance(saliency, str) else saliency
        methods, excluded = select_methods(context.model, probe_layer, requested_methods)
        context.result.settings["run_path"] = get_absolute_path(run)
        context.result.settings["sanity"] = {"steps": steps, "max_photos": max_photos, "passes": passes}
        by_class = list_images_by_class(context, resolve_image_source(source_result, photos), check_accuracy=False)
        records = sample_class_images(context, by_class, target_concept.classes, max_photos)
        images = list(context.images.decode_images(records))
        if len({image.record.group_id for image in images}) < _MIN_IMAGES:
            raise InputError(
                f"{len(images)} of the images show {target_concept.name!r}, and the check needs {_MIN_IMAGES} "
                f"from different groups.{context.images.format_skipped_note()}"
            )
        job = SanityJob(context, images, probe_layer, source_result.hint.aggregate, passes)
        section = job.build_section(target_concept.name, methods, excluded, steps)
        return Result(**context.build_result_fields(), sanity=section)
