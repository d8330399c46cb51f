"""Choice of the dilation margin for a small concept's mask, which may omit an edge that the model uses."""

from collections.abc import Sequence

import numpy as np

from ..attribution.counterfactuals import blend_region, dilate_mask
from ..attribution.logits import compute_logits
from ..context.run_context import RunContext
from ..data.decoding import DecodedImage

_MARGINS = (0, 0.05, 0.1, 0.15)  # fractions of the image's side
_MAX_TRIALS = 16
_MIN_UNDILATED_EFFECT, _MIN_DILATED_EFFECT = 0.5, 0.75  # fractions of the largest effect


def select_dilation_margin(
    context: RunContext,
    class_index: int,
    donors: Sequence[tuple[DecodedImage, np.ndarray]],
    other_images: Sequence[DecodedImage],
) -> float:
    """Return the smallest margin with which the regions of `donors` keep their effect in `other_images`.

    `donors` are (image, mask) pairs. The effect is the mean change in the log-odds of `class_index` from
    blending a dilated region into another image.
    """
    trials = list(zip(donors[:_MAX_TRIALS], other_images[:: max(len(other_images) // _MAX_TRIALS, 1)], strict=False))

    def render_trial(item: tuple[float | None, int]) -> np.ndarray:
        margin, ((donor, mask), image) = item[0], trials[item[1]]
        return image.pixels if margin is None else blend_region(image.pixels, donor.pixels, dilate_mask(mask, margin))

    items = [(margin, trial_index) for margin in (None, *_MARGINS) for trial_index in range(len(trials))]
    stage = "trying margins", context.model.classes.get_name(class_index)
    scores = context.model.get_target(class_index).compute_score(compute_logits(context, items, render_trial, stage))
    unedited, *edited = scores.reshape(-1, len(trials)).mean(axis=1)
    effects = np.array(edited) - unedited
    if effects[0] >= _MIN_UNDILATED_EFFECT * effects.max():
        return 0
    return _MARGINS[int(np.argmax(effects >= _MIN_DILATED_EFFECT * effects.max()))]
