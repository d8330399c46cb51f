"""Find a model's last linear layers, expose their input features and replace their weights."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from .errors import ModelError
from .graphs import (
    BATCH_DIM,
    WEIGHTED_OPS,
    GraphBuilder,
    find_trailing_nodes,
    get_attribute,
    get_constant,
    get_dims,
    get_layer_names,
    get_operand,
    trace_upstream,
)
from .options import Task
from .passes.head import is_mirrored

_RESHAPE_OPS = ("Identity", "Flatten", "Reshape", "Squeeze", "Unsqueeze")


@dataclass(frozen=True)
class LinearParameters:
    """`weights` is [outputs, features] and `bias` is [outputs]. A single-logit head has one output."""

    weights: np.ndarray
    bias: np.ndarray | None


type LayerParameters = tuple[LinearParameters, ...]  # an item for each last layer


@dataclass(frozen=True)
class LastLayer:
    """The last layer's Conv, MatMul or Gemm node, and its initializers."""

    node: ir.Node
    weights: ir.Value
    bias: ir.Value | None
    module_name: str | None

    @classmethod
    def from_node(cls, node: ir.Node) -> LastLayer:
        """Return the layer that ends in `node`: its weighted operator, or the Add of its bias.

        Raises ModelError unless each of its outputs is a linear function of one feature vector.
        """
        output, biases = node.outputs[0], []
        if node.op_type == "Add" and (bias_indices := [i for i in (0, 1) if get_constant(node, i) is not None]):
            biases, node = (
                [get_operand(node, bias_indices[0])],
                _find_producer(get_operand(node, 1 - bias_indices[0])),
            )
        if node.op_type == "DequantizeLinear":
            raise make_refit_error("it is quantized. Repair the float model, and quantize that again")
        if node.op_type not in WEIGHTED_OPS:
            raise make_refit_error(
                f"its logits come from the operator {node.op_type}, not straight from a linear layer"
            )
        biases += [value for value in node.inputs[2:] if value is not None]
        constants = [get_operand(node, 1), *biases]
        if any(value.const_value is None for value in constants):
            raise make_refit_error("its weights are quantized or computed. Repair the float model, with plain weights")
        if node.op_type == "Conv" and math.prod(kernel_shape := get_dims(constants[0])[2:]) > 1:
            raise make_refit_error(f"its convolution is {' × '.join(map(str, kernel_shape))}, not 1 × 1")
        if any(len(value.uses()) > 1 for value in constants):
            raise make_refit_error("it shares its weights with another layer")
        layer = cls(node, constants[0], next(iter(biases), None), next(iter(get_layer_names(output)), None))
        if len(biases) > 1 or not layer._is_plain_linear():
            raise _make_shape_error(node)
        return layer

    @property
    def grid(self) -> tuple[int, ...]:
        """The shape of the positions at which the layer is applied, which is empty for one feature vector."""
        dims = get_dims(self.node.outputs[0])
        return dims[2:] if self.is_convolution else dims[1:-1]

    @property
    def is_convolution(self) -> bool:
        return self.node.op_type == "Conv"

    @property
    def parameters(self) -> LinearParameters:
        matrix = _get_array(self.weights)
        matrix = matrix.T if self._is_transposed else matrix.reshape(len(matrix), -1)
        return LinearParameters(matrix, None if self.bias is None else _get_array(self.bias).ravel())

    def add_position_features(self, b: GraphBuilder) -> ir.Value:
        """Add the nodes that compute the layer's input, [N, features, positions], and return it."""
        x, shape = get_operand(self.node), [self.parameters.weights.shape[1], math.prod(self.grid)]
        features = b.Reshape(x, [-1, *(shape if self.is_convolution else shape[::-1])])
        features = features if self.is_convolution else b.Transpose(features, perm=[0, 2, 1])
        features.dtype, features.shape = ir.DataType.FLOAT, ir.Shape([BATCH_DIM, *shape])
        return features

    def add_features(self, b: GraphBuilder) -> ir.Value:
        """Add the nodes that compute a classifier's pooled features, [N, features], and return them."""
        x, feature_count = get_operand(self.node), self.parameters.weights.shape[1]
        features = b.Reshape(b.GlobalAveragePool(x) if self.is_convolution else x, [-1, feature_count])
        features.dtype, features.shape = ir.DataType.FLOAT, ir.Shape([BATCH_DIM, feature_count])
        return features

    def to_initializers(self, parameters: LinearParameters) -> dict[ir.Value, np.ndarray]:
        """Map each initializer to its new float32 value from `parameters`, in the initializer's shape."""
        values = {self.weights: parameters.weights.T if self._is_transposed else parameters.weights}
        if self.bias is not None and parameters.bias is not None:
            values[self.bias] = parameters.bias
        return {key: np.array(x, np.float32, order="C").reshape(get_dims(key)) for key, x in values.items()}

    def set_parameters(self, parameters: LinearParameters) -> None:
        """Overwrite the layer's initializers with `parameters`."""
        for value, array in self.to_initializers(parameters).items():
            value.const_value = ir.Tensor(array, name=value.name)

    def to_state_dict(self) -> dict[str, np.ndarray]:
        """Return the parameters as a torch state dict, prefixed with the module name if the graph has it."""
        weight_name, parameters = self.weights.name or "", self.parameters
        prefix = (
            weight_name.removesuffix("weight")
            if weight_name.endswith(".weight")
            else f"{self.module_name}." * bool(self.module_name)
        )
        shape = get_dims(self.weights) if self.is_convolution else parameters.weights.shape
        tensors = {"weight": parameters.weights.reshape(shape), "bias": parameters.bias}
        return {prefix + name: np.ascontiguousarray(x) for name, x in tensors.items() if x is not None}

    @property
    def _is_transposed(self) -> bool:
        return not self.is_convolution and not get_attribute(self.node, "transB", 0)

    def _is_plain_linear(self) -> bool:
        node, shape = self.node, get_dims(self.weights)
        if self.is_convolution:
            is_plain = get_attribute(node, "group", 1) == 1 and get_dims(get_operand(node))[2:] == self.grid
        else:
            scaling = get_attribute(node, "alpha", 1), get_attribute(node, "beta", 1), get_attribute(node, "transA", 0)
            is_plain = len(shape) == 2 and scaling == (1, 1, 0)
        return is_plain and (self.bias is None or math.prod(get_dims(self.bias)) == len(self.parameters.weights))


def find_last_layers(graph: ir.Graph, task: Task) -> tuple[LastLayer, ...]:
    """Return the last layers of the normalized `graph`, or raise ModelError with the reason if it has none.

    A classifier has one. Any other model may have several, as a detector has one for each stride.
    """
    if task == "classification":
        return (_find_classifier_layer(graph.outputs[0]),)
    scores = graph.outputs[0 if task == "regression" else 1]
    trailing_nodes = find_trailing_nodes(scores)
    if any(node.op_type == "ConvTranspose" for node in trailing_nodes):
        raise make_refit_error("it is a transposed convolution, not a 1 × 1 convolution")
    sources = {scores.producer(), *(source for node in trailing_nodes for source in node.predecessors())}
    layers, errors = [], []
    for node in (node for node in graph if node in sources and node.op_type in WEIGHTED_OPS):
        try:
            if (shape := node.outputs[0].shape) is None or str(shape[0]) != BATCH_DIM:
                raise make_refit_error("its output doesn't have one row for each image")
            layers.append(LastLayer.from_node(_find_bias_node(node) or node))
        except ModelError as error:  # harmless in a layer that only predicts boxes
            errors.append(error)
    if not layers:
        raise next(iter(errors), make_refit_error("it has no weights"))
    return tuple(layers)


def make_refit_error(reason: str) -> ModelError:
    return ModelError(f"The model's last layer can't be refitted: {reason}.")


def _find_classifier_layer(logits: ir.Value) -> LastLayer:
    if is_mirrored(logits):
        logits = get_operand(_find_producer(logits), 1)
    node = _find_producer(logits)
    is_pooled = node.op_type == "GlobalAveragePool"  # the mean commutes with a 1 x 1 convolution
    layer = LastLayer.from_node(_find_producer(get_operand(node)) if is_pooled else node)
    if len(layer.parameters.weights) != get_dims(logits)[1] or (is_pooled and not layer.is_convolution):
        raise _make_shape_error(layer.node)
    return layer


def _find_bias_node(node: ir.Node) -> ir.Node | None:
    """Return the Add of a constant that directly follows `node`, unless `node` has its own bias."""
    consumers = [] if any(value is not None for value in node.inputs[2:]) else node.successors()
    if len(consumers) != 1 or consumers[0].op_type != "Add":
        return None
    return consumers[0] if any(get_constant(consumers[0], index) is not None for index in (0, 1)) else None


def _find_producer(value: ir.Value) -> ir.Node:
    if (node := trace_upstream(value, _RESHAPE_OPS).producer()) is None:
        raise make_refit_error("it has no weights")
    return node


def _get_array(value: ir.Value) -> np.ndarray:
    assert value.const_value is not None
    return value.const_value.numpy()


def _make_shape_error(node: ir.Node) -> ModelError:
    return make_refit_error(f"its {node.op_type} isn't one weight for each feature and class, with one bias")
