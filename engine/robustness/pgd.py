"""Targeted projected gradient descent (Madry et al., 2018), with momentum (Dong et al., 2018).

Every iterate is a uint8 image, so rounding can't undo a success or violate the L-infinity bound.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ..runtime.model import Model

_MIN_CONFIDENCE = 0.9  # just past the decision boundary, an image has few features of its target class
_MOMENTUM = 0.5
_WARMUP_STEP_COUNT = 8


@dataclass(eq=False)
class AdversarialExample:
    """The attack's result for one image. `pixels` is the iterate with the highest target probability."""

    original: np.ndarray
    target: int
    pixels: np.ndarray
    confidence: float = -1
    is_successful: bool = False
    step_count: int = 0


@dataclass(eq=False)
class _PgdState:
    """The optimizer's state for one image. `pixels` is the current iterate."""

    best: AdversarialExample
    pixels: np.ndarray
    velocity: np.ndarray
    gradient: np.ndarray | None = None


def run_pgd(
    model: Model,
    images: Sequence[np.ndarray],
    targets: Sequence[int],
    epsilon: int,
    max_steps: int,
    on_step: Callable[[], None] = lambda: None,
) -> list[AdversarialExample]:
    """Maximize each target's logit margin, changing no value of the uint8 `images` by more than `epsilon`.

    An image stops early once its target is predicted with 90% confidence. `on_step` is called after each step.
    """
    examples = [AdversarialExample(pixels, target, pixels) for pixels, target in zip(images, targets, strict=True)]
    active = [_PgdState(best, best.original, np.zeros(best.original.shape, np.float32)) for best in examples]
    # Only a softmax head has competing classes, and so a margin over the strongest other class.
    output_names = ["logits", "lead:photos" if model.network.head == "softmax" else "gradient:photos"]
    for step in range(max_steps + 1):
        stream = model.stream_outputs(active, output_names, lambda state: state.pixels, lambda state: state.best.target)
        for state, outputs in stream:
            _update_best(model, state, outputs["logits"], step)
            state.gradient = outputs[output_names[1]]
        active = [state for state in active if not state.best.is_successful or state.best.confidence < _MIN_CONFIDENCE]
        if not active or step == max_steps:
            break
        for state in active:
            _apply_step(state, epsilon, _compute_step_size(epsilon, step, max_steps))
        on_step()
    return examples


def _update_best(model: Model, state: _PgdState, logits: np.ndarray, step: int) -> None:
    best, target = state.best, model.get_target(state.best.target)
    is_successful, confidence = target.is_correct(logits), target.compute_probability(logits)
    if (is_successful, confidence) > (best.is_successful, best.confidence):
        best.is_successful, best.confidence = is_successful, confidence
        best.pixels, best.step_count = state.pixels, step


def _compute_step_size(epsilon: int, step: int, max_steps: int) -> int:
    """Return the step size in pixel values.

    Warm-up steps are small, so that an easy image changes little. The size then decays from near `epsilon` to 1.
    """
    is_warmup = step < min(_WARMUP_STEP_COUNT, max_steps // 4)
    return max(1, round(epsilon * (1 / _WARMUP_STEP_COUNT if is_warmup else 1 - step / max_steps)))


def _apply_step(state: _PgdState, epsilon: int, step_size: int) -> None:
    """Take a signed momentum step, then project onto the `epsilon` ball and the uint8 range."""
    assert state.gradient is not None
    gradient = np.nan_to_num(state.gradient, posinf=0, neginf=0)
    state.velocity = _MOMENTUM * state.velocity + gradient / (np.abs(gradient).mean() or 1)
    original = state.best.original.astype(np.int16)
    updated = state.pixels + step_size * np.sign(state.velocity).astype(np.int16)
    state.pixels = updated.clip(original - epsilon, original + epsilon).clip(0, 255).astype(np.uint8)
