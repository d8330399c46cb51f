"""The model's logits for images that are rendered on demand."""

from collections.abc import Callable, Sequence

import cv2
import numpy as np

from ...export.errors import ModelError
from ..context.run_context import RunContext
from ..runtime.batching import Collator, WeightGetter
from .composites import Composite, Compositor


def compute_logits[Item](
    context: RunContext,
    items: Sequence[Item],
    render_item: Callable[[Item], np.ndarray],
    stage: tuple[str, str],
    output_name: str = "logits",
    get_weights: WeightGetter[Item] | None = None,
) -> np.ndarray:
    """Return the model's output `output_name` for the image that `render_item` makes of each of `items`.

    Images that were rendered for another model are resized to this model's input size. `get_weights` returns the
    position weights of the object that an item is scored on.
    """
    size = context.model.preprocessing.size

    def render_input(item: Item) -> np.ndarray:
        pixels = render_item(item)
        return pixels if pixels.shape[:2] == size else cv2.resize(pixels, size[::-1], interpolation=cv2.INTER_CUBIC)

    make_batch = context.model.get_batcher([output_name], weighted=get_weights is not None).create_collator(
        render_input
    )
    return _collect_outputs(context, items, make_batch, stage, output_name, get_weights)


def compute_composite_logits(
    context: RunContext, composites: Sequence[Composite], stage: tuple[str, str]
) -> np.ndarray:
    """Return the `[composites, classes]` logits of `composites`, which are rendered on the model's device."""
    model = context.model
    compositor = Compositor(composites, model.preprocessing.size, model.device)
    weights = [composite.position_weights for composite in composites]
    get_weights = weights.__getitem__ if any(row is not None for row in weights) else None
    return _collect_outputs(context, range(len(composites)), compositor, stage, "logits", get_weights)


def _collect_outputs[Item](
    context: RunContext,
    items: Sequence[Item],
    make_batch: Collator[Item],
    stage: tuple[str, str],
    output_name: str,
    get_weights: WeightGetter[Item] | None = None,
) -> np.ndarray:
    outputs = []
    with context.track_stage(*stage, total=len(items)) as advance_progress:
        batcher = context.model.get_batcher([output_name], weighted=get_weights is not None)
        for batch in batcher.run_batches(items, make_batch, get_weights=get_weights):
            outputs.append(batch.outputs[output_name])
            advance_progress(len(batch.items))
    logits = np.concatenate(outputs)
    if not np.isfinite(logits).all():
        raise ModelError("The model's logits aren't finite numbers. Check its weights, `scale` and `std`.")
    return logits
