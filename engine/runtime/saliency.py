"""Saliency at hidden layers: the five methods of Table S.1 in HINT's supplement."""

import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from ...export import Layer
from ...export.errors import InputError
from ..data.choices import parse_choice
from .batching import SHORT_CALL_THRESHOLD, Outputs
from .runner import Runner

SALIENCY_METHODS = ("guided", "vanilla", "gradient-x-activation", "integrated-gradients", "smoothgrad")

# The output kinds that each single-pass method multiplies.
_FACTORS = {"guided": ["guided"], "vanilla": ["gradient"], "gradient-x-activation": ["gradient", "activation"]}
_ALIASES = {
    "gradient": "vanilla",
    "guided-backprop": "guided",
    "guided-backpropagation": "guided",
    "gradient-x-input": "gradient-x-activation",
    "integrated": "integrated-gradients",
}
_DEFAULT_STEPS = {"integrated-gradients": 32, "smoothgrad": 16}
_NOISE_STD = 0.15 * 255


def resolve_saliency_method(model: Runner, layer: Layer, method: str | None) -> str:
    """Validate `method` and return its canonical name. None means "guided" if a rectifier follows `layer`."""
    if method is None:
        # The vanilla gradient is unsuitable as a fallback: before a linear head it is spatially constant.
        return "guided" if model.network.has_rectifiers(layer) else "gradient-x-activation"
    method = parse_choice("saliency method", method, SALIENCY_METHODS, _ALIASES)
    if method == "guided" and not model.network.has_rectifiers(layer):
        raise InputError(
            f"No rectifier lies between {layer.name!r} and the logits, so guided backpropagation would be "
            "the plain gradient. Omit the saliency method, or use gradient-x-activation."
        )
    return method


def list_factors(layer_name: str, method: str) -> list[str]:
    """Return the outputs whose product is the saliency, or none if `method` takes several passes."""
    return [f"{kind}:{layer_name}" for kind in _FACTORS.get(method, [])]


def compute_saliency(
    model: Runner,
    images: Iterable[np.ndarray],
    layers: Sequence[Layer],
    targets: Sequence[int],
    method: str | None = None,
    *,
    steps: int | None = None,
    seed: int = 0,
) -> Iterator[dict[str, np.ndarray]]:
    """Yield, for each image, the saliency of its target's logit by layer name, in each layer's own layout.

    A negative target means the predicted class. `steps` is the number of intervals of integrated gradients
    (32), or of SmoothGrad's noise samples (16).
    """
    methods = {layer.name: resolve_saliency_method(model, layer, method) for layer in layers}
    pairs = zip(images, targets, strict=True)
    stream = stream_saliency(
        model,
        pairs,
        methods,
        lambda pair: pair[0],
        lambda pair: pair[1],
        steps=steps,
        seed=seed,
        needs_prediction=min(targets, default=0) < 0,
        quick_start=len(targets) < SHORT_CALL_THRESHOLD or not _DEFAULT_STEPS.keys().isdisjoint(methods.values()),
    )
    return ({name: outputs[f"saliency:{name}"] for name in methods} for _, outputs in stream)


def stream_saliency[Item](
    model: Runner,
    items: Iterable[Item],
    methods: Mapping[str, str],
    render: Callable[[Item], np.ndarray],
    get_target: Callable[[Item], int],
    *,
    outputs: Sequence[str] = (),
    use_target_seed: bool = False,
    steps: int | None = None,
    seed: int = 0,
    needs_prediction: bool = True,
    quick_start: bool = False,
) -> Iterator[tuple[Item, Outputs]]:
    """Yield what `Runner.stream_outputs` does, plus the output `saliency:L` for each layer L in `methods`.

    `methods` maps layer names to results of `resolve_saliency_method`. All layers share their passes.
    If `needs_prediction` is False, `get_target` must not return a negative index.
    """
    if steps is not None and not (isinstance(steps, int) and 1 <= steps <= 10_000):
        raise InputError(f"`steps` must be an integer from 1 to 10,000, not {steps!r}.")
    factors = {layer: list_factors(layer, method) for layer, method in methods.items()}
    multipass_methods = [method for method in _DEFAULT_STEPS if method in methods.values()]
    output_names = {
        *outputs,
        *itertools.chain(*factors.values()),
        *(["logits"] if multipass_methods and needs_prediction else []),
    }

    def stream_products() -> Iterator[tuple[Item, Outputs]]:
        for item, item_outputs in model.stream_outputs(
            items, sorted(output_names), render, get_target, use_target_seed=use_target_seed, quick_start=quick_start
        ):
            for layer, names in factors.items():
                if names:
                    first = item_outputs[names[0]]
                    item_outputs[f"saliency:{layer}"] = first * item_outputs[names[1]] if len(names) > 1 else first
            yield item, item_outputs

    def resolve_target(entry: tuple[Item, Outputs]) -> int:
        """Return the target class index. A prediction is that of the original image, not a perturbed one."""
        return target if (target := get_target(entry[0])) >= 0 else int(entry[1]["logits"].argmax())

    stream = stream_products() if output_names else ((item, {}) for item in items)
    for method in multipass_methods:
        layers = [layer for layer in methods if methods[layer] == method]
        stream = _add_multipass_saliency(
            model,
            stream,
            layers,
            method,
            steps or _DEFAULT_STEPS[method],
            render,
            resolve_target,
            use_target_seed,
            seed,
        )
    return stream


def _add_multipass_saliency[Item](
    model: Runner,
    entries: Iterator[tuple[Item, Outputs]],
    layers: Sequence[str],
    method: str,
    steps: int,
    render: Callable[[Item], np.ndarray],
    get_target: Callable[[tuple[Item, Outputs]], int],
    use_target_seed: bool,
    seed: int,
) -> Iterator[tuple[Item, Outputs]]:
    """Yield `entries` with the saliency of `method`, which runs many perturbed samples of each image."""
    is_integrated = method == "integrated-gradients"

    def render_sample(sample: tuple[tuple[Item, Outputs], int]) -> np.ndarray:
        (item, _), step = sample
        pixels = np.ascontiguousarray(render(item))
        if is_integrated:  # quadratic spacing from a black baseline, near which a network changes fastest
            return pixels * np.float32((step / steps) ** 2)
        # Seeded by content, so that an image's noise doesn't depend on its index in the stream.
        rng = np.random.default_rng([seed % 2**64, zlib.crc32(pixels.data), step])
        return pixels + np.float32(_NOISE_STD) * rng.standard_normal(pixels.shape, np.float32)

    sample_count = steps + 1 if is_integrated else steps
    kinds = ("gradient", "activation") if is_integrated else ("gradient",)
    samples = ((entry, step) for entry in entries for step in range(sample_count))
    output_names = [f"{kind}:{layer}" for kind in kinds for layer in layers]
    complete_layers = [layer for layer in layers if is_integrated and not _is_bypassed(model, layer)]
    output_names += ["logits"] if complete_layers else []
    previous: Outputs = {}
    baseline: Outputs = {}
    for ((item, outputs), step), current in model.stream_outputs(
        samples,
        output_names,
        render_sample,
        lambda sample: get_target(sample[0]),
        dtype="float32",
        use_target_seed=use_target_seed,
    ):
        for layer in layers:
            gradient, activation = f"gradient:{layer}", f"activation:{layer}"
            if step == 0:
                outputs[f"saliency:{layer}"] = np.zeros_like(current[gradient])
            if not is_integrated:
                outputs[f"saliency:{layer}"] += current[gradient] / steps
            elif step > 0:
                delta = current[activation] - previous[activation]
                outputs[f"saliency:{layer}"] += (current[gradient] + previous[gradient]) / 2 * delta
        previous, baseline = current, baseline if step else current
        if step == sample_count - 1:
            for layer in complete_layers:
                logit_deltas, target = current["logits"] - baseline["logits"], get_target((item, outputs))
                _enforce_completeness(
                    outputs[f"saliency:{layer}"],
                    model.get_target(target).compute_logit(logit_deltas) if use_target_seed else logit_deltas[target],
                )
            yield item, outputs


def _enforce_completeness(attributions: np.ndarray, expected_sum: float) -> None:
    """Make `attributions` sum to `expected_sum`, in place, distributing the integration error by magnitude.

    Positive and negative terms cancel in the sum, so the correction is small relative to each term.
    """
    magnitudes = np.abs(attributions)
    if (total := magnitudes.sum(dtype=np.float64)) > 0:
        attributions += magnitudes * np.float32((expected_sum - attributions.sum(dtype=np.float64)) / total)


def _is_bypassed(model: Runner, layer: str) -> bool:
    """Return whether a path from the input to the logits skips `layer`, making attributions incomplete."""
    graph = model.network.build_model(["logits", f"activation:{layer}"]).graph
    logits, activation = graph.outputs
    copy_node = activation.producer()
    blocked = set(copy_node.inputs if copy_node else ())
    reachable = set(graph.inputs)
    for node in graph:
        if node.op_type not in ("Shape", "Size") and not reachable.isdisjoint(node.inputs):
            reachable.update(value for value in node.outputs if value not in blocked)
    return logits in reachable
