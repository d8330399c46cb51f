"""Which rows of a model's last layers produce which classes, for detectors, segmenters and regressors.

The operators after those layers reshape, upsample and multiply their outputs in many ways. Their gradient reveals
the outcome, so no layout needs its own rule.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from .gradients.backprop import backpropagate
from .gradients.table import RULES
from .graphs import GraphBuilder, get_dims, prune_graph, replace_value
from .last_layer import find_last_layers, make_refit_error
from .options import Task
from .storage import serialize_model

# The layers' outputs in the probes. At the first, a product of probabilities is linear in each factor's logit.
_PROBE_VALUES = -5.0, 2.0
_MIN_GAIN, _GAIN_TOLERANCE = 1e-6, 0.01


@dataclass(frozen=True)
class RowBlock:
    """Rows of the last layer at `layer_index`. Raising `rows[i]` by 1 raises `class_indices[i]` by `gains[i]`."""

    layer_index: int
    class_indices: np.ndarray
    rows: np.ndarray
    gains: np.ndarray
    anchors: np.ndarray | None
    """For a detector, the anchor that each of the layer's positions produces. Other layers cover the whole output."""


def trace_class_rows(model: ir.Model, task: Task, class_indices: Sequence[int]) -> list[RowBlock]:
    """Return the rows that raise one of `class_indices` and no other class, which leaves out an objectness.

    Raises ModelError if a class has none, or if a segmenter's or regressor's outputs aren't linear in them.
    """
    probe = _OutputProbe(model, task)
    entries: dict[tuple[int, int], list[tuple[int, int, float, np.ndarray | None]]] = defaultdict(list)
    for class_index in class_indices:
        is_class = (np.arange(probe.class_count) == class_index)[:, None]
        ramp = np.arange(1, probe.position_count + 1)
        own, other = (probe.compute_gradients(seed, _PROBE_VALUES[0]) for seed in (is_class, ~is_class))
        if task == "detection":
            second = probe.compute_gradients(is_class * ramp, _PROBE_VALUES[0])
        else:
            second = probe.compute_gradients(is_class, _PROBE_VALUES[1])
            for first_sums, second_sums in ((a.sum(axis=1), b.sum(axis=1)) for a, b in zip(own, second, strict=True)):
                if np.abs(first_sums - second_sums).max() > _GAIN_TOLERANCE * np.abs(second_sums).max():
                    raise make_refit_error("the operators after it aren't linear")
        row_count = 0
        for layer_index, gradients in enumerate(own):
            totals, other_totals = gradients.sum(axis=1), other[layer_index].sum(axis=1)
            if task == "regression":  # an output may fall as its row rises
                is_own = (np.abs(totals) > _MIN_GAIN) & (other_totals == 0)
            else:
                is_own = (totals > _MIN_GAIN) & (other_totals <= _GAIN_TOLERANCE * totals)
            for row in np.flatnonzero(is_own).tolist():
                anchors, position_count = None, probe.position_count
                if task == "detection":
                    ratios = second[layer_index][row] / np.maximum(gradients[row], _MIN_GAIN)
                    anchors, position_count = np.rint(ratios).astype(int) - 1, gradients.shape[1]
                key = layer_index, 0 if anchors is None else int(anchors.max())
                entries[key].append((class_index, row, totals[row] / position_count, anchors))
                row_count += 1
        if not row_count:
            raise make_refit_error(f"no row of a linear layer or 1 × 1 convolution produces only output {class_index}")
    return [
        RowBlock(layer_index, *map(np.array, list(zip(*items, strict=True))[:3]), anchors=items[0][3])
        for (layer_index, _), items in entries.items()
    ]


class _OutputProbe:
    """The gradient of the operators between the last layers of `model` and its dense logits or regression outputs."""

    def __init__(self, model: ir.Model, task: Task) -> None:
        from .onnx_runtime import GraphSession

        graph = (model := model.clone()).graph
        self._layers, b = find_last_layers(graph, task), GraphBuilder(graph)
        scores = graph.outputs[0 if task == "regression" else 1]
        self.class_count, self.position_count = get_dims(scores)[1], math.prod(get_dims(scores)[2:])

        def add_input(like: ir.Value, prefix: str) -> ir.Value:
            graph.inputs.append(value := ir.Value(name=b.make_unique_name(prefix), type=like.type, shape=like.shape))
            return value

        self._seed, sources = add_input(scores, "seed"), []
        for layer in self._layers:
            sources.append(add_input(layer.node.outputs[0], "layer"))
            replace_value(layer.node.outputs[0], sources[-1])
        outputs = backpropagate(b, graph.outputs[0 if task == "regression" else 1], self._seed, sources, RULES)
        graph.outputs.clear()
        graph.outputs.extend(map(b.Identity, outputs))
        prune_graph(graph)
        self._input_shapes = {value.name: (1, *get_dims(value)[1:]) for value in graph.inputs}
        self._session = GraphSession(serialize_model(model), ["CPUExecutionProvider"], optimize=False)

    def compute_gradients(self, seed: np.ndarray, value: float) -> list[np.ndarray]:
        """Return each layer's gradient, (row_count, position_count), where all of its outputs equal `value`.

        `seed` broadcasts to (class_count, position_count).
        """
        inputs = {name: np.full(shape, value, np.float32) for name, shape in self._input_shapes.items()}
        inputs[self._seed.name].reshape(self.class_count, -1)[:] = seed
        outputs = (np.asarray(x)[0] for x in self._session.run(None, inputs))
        return [
            x.reshape(len(x), -1) if layer.is_convolution else x.reshape(-1, x.shape[-1]).T
            for layer, x in zip(self._layers, outputs, strict=True)
        ]
