"""The masks of all of a class's concepts. `explain` gives only those that pass the presence test."""

from collections.abc import Iterable

import numpy as np

from conceptrt.engine import Model, Result
from conceptrt.engine.concepts.loading import make_bank_loader
from conceptrt.engine.context.pipeline_context import PipelineContext
from conceptrt.engine.data.image_record import ImageRecord


def compute_concept_masks(result: Result, model: Model, images: Iterable[object]) -> list[np.ndarray]:
    """Return the (concept_count, height, width) masks of the first class of `result` in each of `images`."""
    class_result = result.ace.classes[0]
    with PipelineContext("explain", model, {}) as context:
        bank = make_bank_loader(context, result, class_result.layer)(class_result)
        return bank.compute_masks([model.decode_image(ImageRecord.from_source(image, 0)) for image in images])
