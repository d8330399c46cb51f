"""Assemble a graph that has exactly the requested outputs."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from .gradients.backprop import backpropagate
from .gradients.table import GUIDED_RULES, RULES
from .graphs import BATCH_DIM, GraphBuilder, get_dims, prune_graph, replace_value
from .last_layer import LastLayer, find_last_layers
from .layers import Layer
from .passes.batchnorm import fold_batchnorm
from .passes.dequantization import is_quantized, make_float_copy
from .passes.normalize import Classifier
from .preprocessing import Preprocessing, add_preprocessing
from .tasks.builder import ShapedBuilder
from .tasks.pooling import add_weighted_logits

DENSE_OUTPUTS = ("dense_logits", "boxes")  # in the order of a canonical graph's outputs after the logits
POSITION_WEIGHTS_INPUT = "position_weights"
_RULES_BY_KIND = {"gradient": RULES, "guided": GUIDED_RULES, "lead": RULES}


class OutputRequest(NamedTuple):
    """A requested graph output.

    `layer` is None for the logits, the dense outputs, the features and gradients with respect to the input images.
    """

    name: str
    kind: str
    layer: Layer | None


class GraphAssembler:
    """Edits a private copy of a classifier's graph: configure the inputs, then call `build_model`."""

    def __init__(self, classifier: Classifier) -> None:
        self._classifier = classifier
        self._input_format = classifier.input_format
        self._model = classifier.model.clone()
        self._graph = self._model.graph
        self._b = GraphBuilder(self._graph)
        self._tensors = ir.convenience.create_value_mapping(self._graph)
        self._position_weights: ir.Value | None = None
        self._features: dict[str, ir.Value] = {}
        self._logits = self._graph.outputs[0]
        self._pixels = self._model_input = self._graph.inputs[0]

    def add_image_input(self, preprocessing: Preprocessing, dtype: ir.DataType) -> None:
        """Replace the model's input with the input `photos`: RGB [N, H, W, 3] of `dtype`, in 0..255."""
        original = self._replace_input("photos", dtype, ir.Shape([BATCH_DIM, *preprocessing.size, 3]))
        self._model_input = add_preprocessing(self._b, self._pixels, preprocessing, self._input_format)
        replace_value(original, self._model_input)
        self._b.anchor = None

    def restore_input_dtype(self) -> None:
        """Restore the dtype that the input had in the source model."""
        original = self._graph.inputs[0]
        if self._input_format.dtype != ir.DataType.FLOAT:
            replace_value(
                self._replace_input(original.name or "input", self._input_format.dtype, original.shape), self._pixels
            )
            self._model_input = self._pixels
            self._b.anchor = None

    def add_activation_input(self, layer: Layer) -> None:
        """Replace the output of `layer` with a new graph input, `activation`."""
        original = self._tensors[layer.tensor_name]
        activation = ir.Value(type=original.type, shape=original.shape)
        self._b.claim_name(activation, "activation")
        self._graph.inputs.append(activation)
        replace_value(original, activation)
        self._logits = self._graph.outputs[0]

    def add_position_weights(self) -> None:
        """Add the input `position_weights`, [N, positions], under which `logits` average the dense logits."""
        position_count = get_dims(self._graph.outputs[1])[2]
        self._position_weights = ir.val("weights", ir.DataType.FLOAT, [BATCH_DIM, position_count])
        self._b.claim_name(self._position_weights, POSITION_WEIGHTS_INPUT)
        self._graph.inputs.append(self._position_weights)
        self._logits = self._graph.outputs[0] = self._pool_logits(self._graph.outputs)

    def _pool_logits(self, outputs: Sequence[ir.Value]) -> ir.Value:
        """Return the logits for the canonical `outputs`, under the position weights if there are any."""
        if self._position_weights is None:
            return outputs[0]
        return add_weighted_logits(ShapedBuilder.from_builder(self._b), outputs[1], self._position_weights, outputs[0])

    def _replace_input(self, name: str, dtype: ir.DataType, shape: ir.Shape | None) -> ir.Value:
        """Replace the first graph input, cast the new one to float32, and return the original."""
        b, original = self._b, self._graph.inputs[0]
        self._pixels = new_input = ir.Value(type=ir.TensorType(dtype), shape=shape)
        b.claim_name(new_input, name)
        self._graph.inputs[0], b.anchor = new_input, self._graph[0]
        if dtype != ir.DataType.FLOAT:
            self._pixels = b.Cast(new_input, to=ir.DataType.FLOAT)
            self._pixels.dtype, self._pixels.shape = ir.DataType.FLOAT, shape
        return original

    def fuse_batchnorm(self, requests: Sequence[OutputRequest]) -> None:
        """Fold batch normalization for speed, which may remove layers that are not in `requests`."""
        fold_batchnorm(self._b, {self._get_tensor(request) for request in requests})

    def build_model(
        self, requests: Sequence[OutputRequest], seed_matrix: np.ndarray | None = None, optional_target: bool = False
    ) -> ir.Model:
        """Add an output for each of `requests`, prune the graph and return the model.

        `seed_matrix` is as in `Network.build_graph`. With `optional_target`, the `target`
        input may be omitted and defaults to the predicted class.
        """
        b, gradients = self._b, {}
        if any(request.kind in _RULES_BY_KIND for request in requests):
            target = self._add_target_input(optional_target)
            logits, tensors = self._build_differentiable_graph()
            for kind, rules in _RULES_BY_KIND.items():
                selected = [request for request in requests if request.kind == kind]
                seed = target if seed_matrix is None else b.MatMul(target, seed_matrix)
                seed = self._add_margin_seed(target) if kind == "lead" else seed
                sources = [
                    self._pixels if request.layer is None else tensors[request.layer.tensor_name]
                    for request in selected
                ]
                gradients.update(zip(selected, backpropagate(b, logits, seed, sources, rules), strict=True))
        outputs = []
        for request in requests:
            value = gradients.get(request, self._get_tensor(request))
            shape = self._get_tensor(request).shape
            if request.layer is not None and request.kind in ("mean", "grid"):
                value, shape = _add_layer_view(b, value, request.layer, request.kind)
            node = ir.node("Identity", [value], name=b.make_unique_name("output"))
            node.outputs[0].dtype, node.outputs[0].shape = ir.DataType.FLOAT, shape
            b.claim_name(node.outputs[0], request.name)
            self._graph.append(node)
            outputs.append(node.outputs[0])
        self._graph.outputs.clear()
        self._graph.outputs.extend(outputs)
        prune_graph(self._graph)
        for unused in [value for value in self._graph.inputs if not value.uses()]:
            self._graph.inputs.remove(unused)
        return self._model

    def get_tensor_name(self, layer: Layer) -> str:
        """Return the current tensor name of `layer`, which changes if an input or output claims it."""
        return self._tensors[layer.tensor_name].name or ""

    def _get_tensor(self, request: OutputRequest) -> ir.Value:
        if request.layer is not None:
            return self._tensors[request.layer.tensor_name]
        if request.kind == "features":
            return self._get_features(request.name)
        if request.kind in DENSE_OUTPUTS:
            return self._graph.outputs[1 + DENSE_OUTPUTS.index(request.kind)]
        return self._logits if request.kind == "logits" else self._pixels

    def _get_features(self, name: str) -> ir.Value:
        if name not in self._features:
            index = name.partition(":")[2]
            layer = self._last_layers[int(index or 0)]
            self._features[name] = (layer.add_position_features if index else layer.add_features)(self._b)
        return self._features[name]

    @functools.cached_property
    def _last_layers(self) -> tuple[LastLayer, ...]:
        return find_last_layers(self._graph, self._classifier.task)

    def _build_differentiable_graph(self) -> tuple[ir.Value, dict[str, ir.Value]]:
        """Return the logits and tensors to differentiate, adding a float copy if the graph is quantized."""
        if not is_quantized(self._classifier.model):
            return self._logits, self._tensors
        float_graph = make_float_copy(self._classifier.model).graph
        tensors, outputs = ir.convenience.create_value_mapping(float_graph), list(float_graph.outputs)
        float_graph.outputs.clear()
        replace_value(float_graph.inputs[0], self._model_input)
        nodes, weights = list(float_graph), list(float_graph.initializers.values())
        float_graph.initializers.clear()
        float_graph.remove(nodes)
        for item in (*nodes, *tensors.values()):
            item.name = self._b.make_unique_name("float")
        for value in weights:
            self._graph.register_initializer(value)
        self._graph.extend(nodes)
        return self._pool_logits(outputs), tensors

    def _add_target_input(self, is_optional: bool) -> ir.Value:
        """Add the `target` input and return it one-hot encoded. Negative entries mean the predicted class."""
        b = self._b
        target = ir.Value(
            type=ir.TensorType(ir.DataType.INT64), shape=ir.Shape(["targets" if is_optional else BATCH_DIM])
        )
        b.claim_name(target, "target")
        self._graph.inputs.append(target)
        if is_optional:  # an input that has an initializer may be omitted
            target.const_value = ir.Tensor(np.array([-1]), name="target")
            self._graph.register_initializer(target)
        class_indices = b.Unsqueeze(target, [1])
        return self._add_one_hot(b.Where(b.Less(class_indices, 0), b.ArgMax(self._logits, axis=1), class_indices))

    def _add_margin_seed(self, target: ir.Value) -> ir.Value:
        """Return the one-hot `target` minus the one-hot encoding of the highest-scoring other class."""
        b = self._b
        other_logits = b.Where(b.Greater(target, 0.0), -math.inf, self._logits)
        return b.Sub(target, self._add_one_hot(b.ArgMax(other_logits, axis=1)))

    def _add_one_hot(self, class_indices: ir.Value) -> ir.Value:
        b = self._b
        return b.Cast(b.Equal(class_indices, np.arange(get_dims(self._logits)[1])), to=ir.DataType.FLOAT)


def _add_layer_view(b: GraphBuilder, x: ir.Value, layer: Layer, kind: str) -> tuple[ir.Value, ir.Shape]:
    """Return `x` as [N, C, h, w] if `kind` is "grid", else its spatial mean [N, C], and that shape."""
    layout, position_count = layer.layout, math.prod(layer.grid)
    if layout.kind == "tokens" and layer.shape[0] != position_count:
        x = b.Slice(x, [layout.first_token], [layout.first_token + position_count], [1])
    if kind == "grid":
        if layout.kind != "NCHW":
            x = b.Transpose(b.Reshape(x, [-1, *layer.grid, layer.channel_count]), perm=[0, 3, 1, 2])
        return x, ir.Shape([BATCH_DIM, layer.channel_count, *layer.grid])
    if layout.kind == "NCHW":
        x = b.Flatten(b.GlobalAveragePool(x))
    elif layout.kind != "flat":
        x = b.ReduceMean(x, list(range(1, len(layer.shape))), keepdims=0)
    return x, ir.Shape([BATCH_DIM, layer.channel_count])
