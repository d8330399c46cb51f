"""Finite-difference check of a layer's gradient, on the CPU and without torch."""

import functools
import logging
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ...export import Layer, Network
from ...export.errors import ModelError
from ...export.verification import make_test_images, require_permission
from .device import CPU
from .session import Session
from .threads import map_parallel, submit_task

logger = logging.getLogger(__name__)

TOLERANCE = 0.1
_RANDOM_DIRECTION_COUNT = 6
# Relative to each activation. A large step crosses ReLU kinks and a small one is dominated by rounding error,
# whereas the error of an incorrect gradient is the same at every step size.
_STEP_SIZES = (1e-3, 1e-4, 1e-2, 1e-1, 1e-5)


@dataclass(frozen=True)
class GradientCheck:
    """A check's outcome and relative `error`. Inconclusive if the step sizes disagree with each other."""

    layer: str
    outcome: Literal["passed", "inconclusive"]
    error: float | None


def check_gradient(network: Network, layer: Layer) -> GradientCheck:
    """Compare the gradient at `layer` with central differences of the predicted class's logit.

    A quantized `network` is checked on its float copy. Raises `ModelError` if the gradient is incorrect,
    or if an image's logits depend on the other images in its batch. An inconclusive check raises it too,
    unless the option `allow_unverified` is set.
    """
    if caveat := network.get_caveat(layer):
        logger.warning("%s", caveat)
    network = network.to_float()
    images = make_test_images(*network.preprocessing.size)
    saturated = np.where(images > 127, 192, 0).astype(np.uint8) + images % 64
    # An image may leave the layer inactive, or lie near a kink, so an inconclusive check is repeated with others.
    image_pairs = (images, saturated, images[[1, 0]], saturated[[1, 0]])
    results = (_check_on_images(network, layer, image_pair) for image_pair in image_pairs)
    if passed := next((result for result in results if result.outcome == "passed"), None):
        return passed
    require_permission(
        f"The gradient at {layer.name!r} can't be verified: finite differences are inconclusive on all test images.",
        "Select another layer with `layers`, and check `scale` and `std`.",
        network.options,
    )
    logger.warning("The gradient at %r is unverified.", layer.name)
    return GradientCheck(layer.name, "inconclusive", None)


def _check_on_images(network: Network, layer: Layer, images: np.ndarray) -> GradientCheck:
    """Check the gradient for the second of the two `images`, which are run as one batch."""
    output_names = ["logits", f"activation:{layer.name}", f"gradient:{layer.name}"]
    tail_future = submit_task(Session, network.build_tail(layer), CPU)
    full_session = Session(network.build_graph(output_names), CPU)
    batch_outputs = full_session.run({"photos": images, "target": np.array([-1, -1])})
    logits, activation, gradient = (batch_outputs[name][1] for name in output_names)
    target = int(logits.argmax())
    unbatched_logits = full_session.run({"photos": images[1:], "target": np.array([target])})["logits"][0]
    del full_session
    if not np.isfinite(logits).all():
        raise ModelError("The model's logits are not finite. Check its weights, and `scale` and `std`.")
    if np.abs(unbatched_logits - logits).max() > 0.02 * np.abs(logits).max():
        raise _create_model_error("an image's logits depend on the other images in its batch")
    if not np.isfinite(gradient).all():
        raise _create_model_error(f"the gradient at {layer.name!r} is not finite")

    tail_session = tail_future.result()
    directions = _sample_directions(activation, gradient)
    expected = (directions.reshape(len(directions), -1).astype(np.float64) * gradient.ravel()).sum(axis=1)

    def estimate_slope(step_size: float, direction: np.ndarray) -> float:
        perturbed = np.stack([activation + step_size * direction, activation - step_size * direction])
        plus, minus = tail_session.run({"activation": perturbed, "photos": images[[1, 1]]})["logits"][:, target]
        return (float(plus) - float(minus)) / (2 * step_size)

    estimates, errors = [], []
    for step_size in _STEP_SIZES:
        slopes = np.array(list(map_parallel(functools.partial(estimate_slope, step_size), directions)))
        if np.abs(slopes[1:]).mean() * step_size > 8 * np.spacing(np.abs(logits[target])):
            estimates.append(slopes)
            errors.append(_compute_relative_error(slopes, expected))
            if errors[-1] <= TOLERANCE:
                return GradientCheck(layer.name, "passed", errors[-1])
    pairwise_errors = [_compute_relative_error(a, b) for index, a in enumerate(estimates) for b in estimates[:index]]
    if pairwise_errors and min(pairwise_errors) < min(errors) / 3:
        raise _create_model_error(f"the gradient at {layer.name!r} is {min(errors):.0%} off finite differences")
    return GradientCheck(layer.name, "inconclusive", min(errors, default=None))


def _sample_directions(activation: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """Return perturbation directions, scaled by `abs(activation)` and zero at tied values.

    The first is the sign of `gradient`, which tests its magnitude. The others are random, and detect
    missing components.
    """
    _, value_ids, counts = np.unique(activation, return_inverse=True, return_counts=True)
    is_tied = counts[value_ids].reshape(activation.shape) > 3  # such as ReLU zeros; fewer occur by chance
    signs = np.random.default_rng(0).integers(0, 2, (_RANDOM_DIRECTION_COUNT, *activation.shape), np.int8) * 2 - 1
    return np.concatenate([np.sign(gradient)[None], signs]) * np.where(is_tied, 0, np.abs(activation))


def _compute_relative_error(a: np.ndarray, b: np.ndarray) -> float:
    """Return the larger relative error of slopes `a` and `b`: in the first direction, or in the others."""
    return max(
        float(np.linalg.norm(x - y) / max(np.linalg.norm(x), np.linalg.norm(y), 1e-300))
        for x, y in ((a[:1], b[:1]), (a[1:], b[1:]))
    )


def _create_model_error(reason: str) -> Exception:
    return ModelError(
        f"With this model, {reason}, so findings would be wrong. Try a later layer, or export the model "
        "again with a dynamic batch axis."
    )
