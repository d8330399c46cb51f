"""Selection of the classes to analyze and of their images."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from ...export.errors import InputError
from ..context.pipeline_context import PipelineContext
from ..context.run_context import RunContext
from ..data.image_record import ImageRecord

ClassSelection = str | int | Iterable[str | int] | None


def resolve_class_indices(context: RunContext, classes: ClassSelection) -> list[int]:
    """Return the sorted indices of `classes`, or [] for None. An unknown class raises `InputError`."""
    if classes is None:
        return []
    names = classes if isinstance(classes, Iterable) and not isinstance(classes, str) else [classes]
    return sorted({context.model.classes.resolve_index(name) for name in names})


def select_classes(
    context: PipelineContext,
    images_by_class: Mapping[int, Sequence[ImageRecord]],
    requested_classes: Sequence[int],
    required_count: int,
    get_exclusion_reason: Callable[[Sequence[ImageRecord]], str | None],
) -> tuple[dict[int, list[ImageRecord]], dict[str, str]]:
    """Return the shuffled images of each class to analyze, and the reason for each excluded class.

    `get_exclusion_reason` returns why a class's images are insufficient, or None. Excluding one of
    `requested_classes`, or every class, raises `InputError`. `required_count` is the images used per class.
    """
    selected, reasons = {}, {}
    for class_index in requested_classes or images_by_class:
        images = images_by_class.get(class_index, [])
        if get_exclusion_reason(images) is None:
            images = context.images.sample_unique_images(images, required_count)
        if (reason := get_exclusion_reason(images)) is None:
            selected[class_index] = list(images)
        else:
            reasons[class_index] = reason
    if reasons and (requested_classes or not selected):
        class_index = max(reasons, key=lambda index: len(images_by_class.get(index, ())))
        prefix = "" if requested_classes or len(reasons) == 1 else "No class has enough images. "
        note = " Images were labeled by the model." if context.result.settings.get("labels_from") == "model" else ""
        raise InputError(
            f"{prefix}{context.model.classes.get_name(class_index)}: {reasons[class_index]}."
            f"{note}{context.images.format_skipped_note()}"
        )
    return selected, {f"{context.model.classes.get_name(index)} ({index})": reason for index, reason in reasons.items()}


def resolve_normal_class(
    context: PipelineContext, images_by_class: Mapping[int, Sequence[ImageRecord]], name: str | int | None
) -> int | None:
    """Return the index of the normal class `name`, which must have images, and record it in the settings."""
    if name is None:
        return None
    if context.model.task != "classification" or context.model.classes.is_multilabel:
        raise InputError("`normal_class` is for a classifier that gives each image one class.")
    index = context.model.classes.resolve_index(name)
    context.result.settings["normal_class"] = label = context.model.classes.get_name(index)
    if index not in images_by_class:
        raise InputError(f"No image is labeled {label!r}, which is the `normal_class`.")
    return index
