"""Index a model's layers, and record why gradients are unavailable at some of them."""

import difflib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from .default_layer import select_default_layer
from .errors import ModelError
from .flow_layer import select_layer_by_flow
from .gradients.backprop import find_unsupported_operators
from .graphs import get_dims, get_layer_names
from .grid_geometry import GridGeometry, infer_grid_geometries
from .layouts import Layout, find_layouts, find_unused_grids
from .passes.normalize import Classifier


@dataclass(frozen=True)
class Layer:
    """A named tensor inside the model.

    `shape` is in the tensor's native layout, without the batch axis. `grid` is the feature map's (height,
    width), (1, 1) for a flat layer, and `geometry` locates it in the image. `rejection_reason` explains why
    the layer has no gradient, or is None if it has one.
    """

    name: str
    shape: tuple[int, ...]
    channel_count: int
    grid: tuple[int, int]
    rejection_reason: str | None
    layout: Layout = field(repr=False)
    tensor_name: str = field(repr=False)
    geometry: GridGeometry = field(repr=False)

    def to_feature_map(self, array: np.ndarray) -> np.ndarray:
        """View `array`, a batch in the layer's native layout, as [N, C, h, w] without extra tokens."""
        if self.layout.kind == "tokens":
            first = self.layout.first_token
            array = array[:, first : first + math.prod(self.grid)]
        if self.layout.kind == "NCHW":
            return array
        return array.reshape(len(array), *self.grid, self.channel_count).transpose(0, 3, 1, 2)


class LayerIndex:
    """The layers of a classifier, with lookup by name."""

    def __init__(self, classifier: Classifier) -> None:
        self._graph = graph = classifier.model.graph
        self._tensors = ir.convenience.create_value_mapping(graph)
        self._size, self._task = classifier.input_format.size, classifier.task
        layouts = find_layouts(graph, classifier.input_format)
        blocking_ops, unused_grids = find_unsupported_operators(graph), find_unused_grids(graph, layouts)
        self._input_rejection_reason = _get_rejection_reason(blocking_ops.get(graph.inputs[0]), False)
        geometries = infer_grid_geometries(graph, self._size, {value: layout.grid for value, layout in layouts.items()})
        layers = []
        for value, layout in layouts.items():
            shape = get_dims(value)[1:]
            channel_count = shape[0] if layout.kind == "NCHW" else shape[-1]
            reason = _get_rejection_reason(blocking_ops.get(value), value in unused_grids)
            for name in sorted(get_layer_names(value), key=lambda name: (-name.count("."), name)):
                layers.append(
                    Layer(name, shape, channel_count, layout.grid, reason, layout, value.name or "", geometries[value])
                )
        self.layers = tuple(layers)
        # Tensor names are accepted too, since graph viewers display those.
        self._by_name = {layer.tensor_name: layer for layer in layers} | {layer.name: layer for layer in layers}

    def find_layer(self, name: str) -> Layer:
        """Return the layer `name`, whether or not it has a gradient."""
        if name in self._by_name:
            return self._by_name[name]
        names = {layer.name.lower(): layer.name for layer in self.layers}
        if (batchnorm_name := self._find_folded_batchnorm(name)) is not None:
            raise ModelError(
                f"The exporter folded {name!r} into the batch normalization after it, so its own output is "
                f"gone. Use {batchnorm_name!r}."
            )
        if tensor := next((value for value in self._tensors.values() if name in get_layer_names(value)), None):
            raise ModelError(
                f"The output of {name!r} has shape {tensor.shape}, which is not one grid, token sequence or "
                f"vector for each image. {self._suggest_layers()}"
            )
        suggestions = [names[match] for match in difflib.get_close_matches(str(name).lower(), names, n=4, cutoff=0.5)]
        hint = f"Did you mean {_format_names(suggestions)}?" if suggestions else self._suggest_layers()
        raise ModelError(f"The model has no layer {name!r}. {hint} `conceptrt layers` lists them all.")

    def resolve_layer(self, name: str | None) -> Layer:
        """Return the layer `name`, or a deep spatial layer if it is None. The layer must have a gradient."""
        if name is None:
            if (default_layer := self._select_default()) is not None:
                return default_layer
            spatial = [layer for layer in self.layers if math.prod(layer.grid) > 1]
            reason = f": {spatial[0].rejection_reason}" if spatial else ""
            raise ModelError(f"The model has no spatial layer that gradients reach{reason}. {self._suggest_layers()}")
        layer = self.find_layer(name)
        if layer.rejection_reason is not None:
            raise ModelError(f"Layer {name!r} can't be analyzed: {layer.rejection_reason}. {self._suggest_layers()}")
        return layer

    def check_input_gradient(self) -> None:
        """Raise ModelError if there is no gradient with respect to the input images."""
        if self._input_rejection_reason is not None:
            raise ModelError(
                f"There is no gradient for the images: {self._input_rejection_reason}. {self._suggest_layers()}"
            )

    def find_nearest_name(self, tensor_name: str) -> str:
        """Return the innermost layer name at `tensor_name`, or at the first named tensor downstream."""
        value = self._tensors[tensor_name]
        while not get_layer_names(value) and value.consumers():
            value = value.consumers()[0].outputs[0]
        return max(get_layer_names(value), key=len, default=tensor_name)

    def _select_default(self) -> Layer | None:
        select_layer = select_default_layer if self._task == "classification" else select_layer_by_flow
        return select_layer(self._graph, [layer for layer in self.layers if layer.rejection_reason is None], self._size)

    def _suggest_layers(self) -> str:
        usable = [layer for layer in self.layers if layer.rejection_reason is None]
        spatial = [layer for layer in usable if math.prod(layer.grid) > 1] or usable
        if not spatial:
            return "No layer of this model would work."
        default = self._select_default() or spatial[-1]
        peers = [layer.name for layer in spatial if layer.name.count(".") <= default.name.count(".")]
        return f"Layers that would work include {_format_names(list(dict.fromkeys([default.name, *peers[-4:]])))}."

    def _find_folded_batchnorm(self, name: str) -> str | None:
        weights = self._graph.initializers.get(f"{name}.weight")
        convolutions = [node for node in weights.consumers() if node.op_type == "Conv"] if weights else []
        candidates = [layer_name for conv in convolutions for layer_name in get_layer_names(conv.outputs[0])]
        return max(candidates, key=len, default=None)


def _get_rejection_reason(blocking_ops: frozenset[str] | None, is_grid_unused: bool) -> str | None:
    if blocking_ops is None:
        return "no gradient reaches it, as the logits depend on it only through step functions"
    if blocking_ops:
        return f"operators with no gradient rule lie between it and the logits: {', '.join(sorted(blocking_ops))}"
    if is_grid_unused:
        return "no gradient reaches its grid, as the head reads only the class token from here on"
    return None


def _format_names(names: Sequence[str]) -> str:
    return ", ".join(repr(name) for name in names)
