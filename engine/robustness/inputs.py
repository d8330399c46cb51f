"""Input validation and image sampling shared by `sanity` and `attack`."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ...export.errors import InputError
from ..context.pipeline_context import PipelineContext
from ..data.image_record import ImageRecord
from ..neurons.sampling import sample_stratified_images


def check_count(name: str, value: object, min_value: int, max_value: int) -> None:
    """Raise `InputError` unless `value`, of the keyword `name`, is an integer in [min_value, max_value]."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not min_value <= value <= max_value:
        raise InputError(f"`{name}` must be a whole number from {min_value} to {max_value}, not {value!r}.")


def sample_class_images(
    context: PipelineContext,
    images_by_class: Mapping[int, Sequence[ImageRecord]],
    class_indices: Iterable[int],
    max_count: int,
) -> list[ImageRecord]:
    """Sample up to `max_count` images, evenly from those of `class_indices` that have any."""
    nonempty = {index: images_by_class[index] for index in class_indices if images_by_class.get(index)}
    return sample_stratified_images(context, nonempty, [], max_count) if nonempty else []
