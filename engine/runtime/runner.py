"""Streaming inference on a network's graphs, with an LRU cache of sessions."""

import copy
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Literal, Self

import numpy as np
import onnx_ir as ir

from ...export import Layer, Network, Task
from ...export.grid_geometry import GridGeometry
from ...export.passes.dequantization import fold_dequantized_weights
from ...export.passes.winograd import apply_winograd
from ...export.storage import serialize_model
from ..data.classes import ClassNames
from ..targets import RegressionTarget, SigmoidTarget, SoftmaxTarget, Target
from .batching import Batcher, Outputs, WeightGetter
from .device import Device
from .gradient_check import GradientCheck, check_gradient
from .grid_calibration import measure_grid_geometry
from .session import Session
from .threads import make_lazy, submit_task
from .verification import open_verified_batcher

_MAX_CACHED_SESSIONS = 6  # each holds its own copy of the weights


def list_layer_outputs(layer: Layer) -> tuple[str, str]:
    """Return the output names of `layer`'s activation and mean. Callers request both to share one session."""
    return f"activation:{layer.name}", f"mean:{layer.name}"


class Runner:
    """A network on a device, with its most recently used sessions. Thread-safe."""

    def __init__(self, network: Network, device: Device, target_type: type[Target] | None = None) -> None:
        network.require_verified()
        self.network, self.device = network, device
        is_softmax_classifier = (network.task, network.head) == ("classification", "softmax")
        other_type = RegressionTarget if network.task == "regression" else SigmoidTarget
        self.target_type = target_type or (SoftmaxTarget if is_softmax_classifier else other_type)
        self.preprocessing = network.preprocessing
        self.classes = ClassNames(network.labels, network.synsets, network.head)
        self._batchers: dict[tuple[object, ...], Callable[[], Batcher]] = {}
        self._gradient_checks: dict[str, GradientCheck] = {}
        self._geometries: dict[str, GridGeometry] = {}
        self._lock = threading.Lock()
        self._is_variant = False
        self.session_precisions: set[str] = set()  # of all sessions opened so far: fp16, tf32 or fp32

    @property
    def task(self) -> Task:
        """What the model predicts: classification, detection, segmentation or regression."""
        return self.network.task

    def with_network(self, network: Network) -> Self:
        """Return a copy for short jobs on `network`, a variant of this network such as a randomized one."""
        variant = copy.copy(self)
        variant.network, variant._lock = network, threading.Lock()
        variant._batchers, variant._gradient_checks, variant._is_variant = {}, {}, True
        return variant

    def get_target(self, class_index: int) -> Target:
        """Return what an analysis of the class at `class_index` explains."""
        return self.target_type(class_index, len(self.classes))

    @functools.cached_property
    def _seed_matrix(self) -> np.ndarray | None:
        """Each class's gradient seed as a row, or None if all of them are one-hot."""
        seeds = [self.get_target(index).gradient_seed for index in range(len(self.classes))]
        if all(seed == {index: 1} for index, seed in enumerate(seeds)):
            return None
        return np.array([[seed.get(index, 0) for index in range(len(seeds))] for seed in seeds], np.float32)

    def check_gradient(self, layer: Layer) -> GradientCheck:
        """Check the gradient at `layer` against finite differences on the CPU. The result is cached."""
        with self._lock:
            if layer.name not in self._gradient_checks:
                self._gradient_checks[layer.name] = check_gradient(self.network, layer)
            return self._gradient_checks[layer.name]

    def calibrate_grid(self, layer: Layer) -> Layer:
        """Return `layer` with measured receptive field centers, which heatmaps and masks require."""
        if layer.name not in self._geometries:
            activation_name, _ = list_layer_outputs(layer)

            def compute_activations(images: list[np.ndarray]) -> Iterator[np.ndarray]:
                stream = self.stream_outputs(images, list_layer_outputs(layer), quick_start=True)
                return (outputs[activation_name] for _, outputs in stream)

            self._geometries[layer.name] = measure_grid_geometry(layer, self.preprocessing.size, compute_activations)
        return replace(layer, geometry=self._geometries[layer.name])

    def stream_outputs[Item](
        self,
        items: Iterable[Item],
        outputs: Sequence[str],
        render: Callable[[Item], np.ndarray] = np.asarray,
        get_target: Callable[[Item], int] = lambda _: -1,
        *,
        dtype: Literal["uint8", "float32"] = "uint8",
        use_target_seed: bool = False,
        quick_start: bool = False,
        get_weights: WeightGetter[Item] | None = None,
    ) -> Iterator[tuple[Item, Outputs]]:
        """Yield each item with its outputs (without a batch axis), in order and in bounded memory.

        `render` returns an item's RGB pixels at the input size, and runs in the worker threads.
        `get_target` returns the class index to differentiate; a negative one means the predicted class.
        `outputs` are as in `Network.build_graph`, and the arrays are views into their batch. With
        `use_target_seed`, gradients follow the class's `Target`, and not its logit alone.
        `quick_start`, for short jobs, selects a graph with a shorter setup time and a lower throughput.
        `get_weights` returns an item's position weights, which make `logits` and gradients those of one object.
        """
        batcher = self.get_batcher(
            outputs,
            dtype=dtype,
            use_target_seed=use_target_seed,
            quick_start=quick_start,
            weighted=get_weights is not None,
        )
        return batcher.stream_outputs(items, render, get_target, dtype, get_weights)

    def get_batcher(
        self,
        outputs: Sequence[str],
        *,
        dtype: Literal["uint8", "float32"] = "uint8",
        use_target_seed: bool = False,
        quick_start: bool = False,
        small_batch: bool = False,
        weighted: bool = False,
    ) -> Batcher:
        """Return the batcher of `stream_outputs`, for whole batches.

        `small_batch` is as in `Batcher`, and `weighted` as in `Network.build_graph`.
        """
        return self._get_lazy_batcher(outputs, dtype, use_target_seed, quick_start, small_batch, weighted)()

    def warm_up(self, outputs: Sequence[str], *, use_target_seed: bool = False, quick_start: bool = False) -> None:
        """Open a session in the background. A failure is raised again by the first call that needs it."""
        submit_task(self._get_lazy_batcher(outputs, "uint8", use_target_seed, quick_start, False))

    def _get_lazy_batcher(
        self,
        outputs: Sequence[str],
        dtype: Literal["uint8", "float32"],
        use_target_seed: bool,
        quick_start: bool,
        small_batch: bool,
        weighted: bool = False,
    ) -> Callable[[], Batcher]:
        """Return a cached function that opens the batcher on its first call.

        Only the graph is built under the lock, so that other sessions can open and run concurrently.
        """
        outputs, device = tuple(sorted(outputs)), self.device
        # cuDNN selects its own convolution algorithms.
        skip_winograd, small_batch = quick_start or self._is_variant or device.is_cuda, small_batch and device.is_cuda
        seed_matrix = self._seed_matrix if use_target_seed else None
        key = (outputs, dtype, seed_matrix is None, skip_winograd, small_batch, weighted)
        with self._lock:
            lazy_batcher = self._batchers.pop(key, None)
            if lazy_batcher is None:
                if len(self._batchers) == _MAX_CACHED_SESSIONS:
                    del self._batchers[next(iter(self._batchers))]
                model = self.network.build_model(outputs, pixel_dtype=dtype, seed_matrix=seed_matrix, weighted=weighted)
                lazy_batcher = make_lazy(functools.partial(self._open_batcher, model, skip_winograd, small_batch))
            self._batchers[key] = lazy_batcher  # the most recently used entry is evicted last
            return lazy_batcher

    def _open_batcher(self, model: ir.Model, skip_winograd: bool, small_batch: bool) -> Batcher:
        size = self.preprocessing.size
        # A variant has the verified network's graph, and random weights can amplify rounding without limit.
        if self.device.is_cuda and not self._is_variant:
            batcher = open_verified_batcher(model, self.device, size, small_batch=small_batch)
        else:
            device = replace(self.device, float16=False)
            if device.is_cuda:
                fold_dequantized_weights(model)
            has_large_weights = not skip_winograd and apply_winograd(model)
            session = Session(serialize_model(model), device)
            batcher = Batcher(session, device, size, double_batch=has_large_weights, small_batch=small_batch)
        self.session_precisions.add(batcher.device.precision)
        return batcher
