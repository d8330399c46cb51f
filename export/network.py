"""A normalized model with its metadata, from which graphs are built."""

import copy
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from .assembly import DENSE_OUTPUTS, GraphAssembler, OutputRequest
from .class_rows import RowBlock, trace_class_rows
from .ensembles import find_member_tensors
from .errors import ModelError
from .gradients.backprop import find_backward_path
from .gradients.table import is_rectifier
from .graphs import get_dims
from .labels import Labels
from .last_layer import LastLayer, LayerParameters, find_last_layers
from .layers import Layer, LayerIndex
from .metadata import Metadata
from .options import RESIZE_OPTIONS, Head, Task
from .passes.dequantization import is_quantized, make_float_copy
from .passes.normalize import Classifier
from .passes.randomization import plan_randomization_cascade, shuffle_weights
from .preprocessing import Preprocessing, describe_missing_preprocessing
from .storage import SerializedModel, serialize_model
from .tasks.postprocessing import Postprocessing
from .verification import require_permission

PixelDtype = Literal["uint8", "float32"]


class Network:
    """A normalized model, created by `load_network`. It is immutable and therefore thread-safe."""

    def __init__(
        self,
        classifier: Classifier,
        *,
        source: str,
        sha256: str,
        options: Mapping[str, Any],
        settings: Mapping[str, Any],
        labels: Labels,
    ) -> None:
        """`options` are the user's model options; `settings` add the defaults that the source declares."""
        self._classifier = classifier
        self._source = source
        self._sha256 = sha256
        self._options = dict(options)
        self._settings = dict(settings)
        self._labels = labels
        self._preprocessing = Preprocessing.from_options(classifier.input_format, settings)
        self._layer_index = LayerIndex(classifier)
        self._member_tensors = find_member_tensors(classifier.model.graph)

    def __repr__(self) -> str:
        return f"Network({self._source!r}, classes={len(self.labels)}, layers={len(self.layers)})"

    @property
    def source(self) -> str:
        """The absolute path or hub name that reloads the model; for a torch module, its class name."""
        return self._source

    @property
    def options(self) -> dict[str, Any]:
        """The JSON-serializable options with which `load_network(source)` reproduces this network."""
        return copy.deepcopy(self._options)

    @property
    def sha256(self) -> str:
        """The hash of the file and its external data, or else of the normalized graph. Omits `options`."""
        return self._sha256

    @property
    def unverified_reason(self) -> str | None:
        """Why the import is not known to compute what its source does, or None if it was verified."""
        return self._classifier.unverified_reason

    def require_verified(self) -> None:
        """Raise ModelError if the import is unverified, unless the option `allow_unverified` is set."""
        if reason := self.unverified_reason:
            remedy = "Export it again from its source, with standard ONNX operators."
            require_permission(f"The model can't be verified: {reason}.", remedy, self._options)

    @property
    def has_preprocessing(self) -> bool:
        return self._preprocessing is not None

    @property
    def preprocessing(self) -> Preprocessing:
        """The preprocessing. If it is unknown, raises ModelError with a command that specifies it."""
        if self._preprocessing is None:
            options = self._options | {"channels": self._settings.get("channels")}
            raise ModelError(
                describe_missing_preprocessing(self._source, options, self._classifier.input_format, len(self.labels))
            )
        return self._preprocessing

    @property
    def labels(self) -> tuple[str, ...]:
        """The name of each class, or its index as a string if the names are unknown."""
        return self._labels.names

    @property
    def synsets(self) -> tuple[str, ...] | None:
        """The WordNet ID of each class, if known."""
        return self._labels.synsets

    @property
    def task(self) -> Task:
        """What the model predicts: classification, detection, segmentation or regression."""
        return self._classifier.task

    @property
    def may_be_regressor(self) -> bool:
        """Whether this classifier has so few outputs, and so little else, that it could be a regressor."""
        is_unlabeled_binary = self.head == "binary" and self.labels == ("0", "1")
        return self._classifier.may_be_regressor or (is_unlabeled_binary and not {"task", "head"} & set(self._options))

    @property
    def dense_outputs(self) -> tuple[str, ...]:
        """The outputs with a value for each position: `dense_logits` of a segmenter, and `boxes` too of a detector."""
        return DENSE_OUTPUTS[: len(self._classifier.model.graph.outputs) - 1]

    @property
    def position_count(self) -> int:
        """The number of a detector's anchors or of a segmenter's output pixels, and 0 for any other model."""
        return get_dims(self._classifier.model.graph.outputs[1])[2] if self.dense_outputs else 0

    @property
    def postprocessing(self) -> Postprocessing:
        """A detector's rules of suppression, or a segmenter's grid. Raises ModelError for any other model."""
        if self._classifier.postprocessing is None:
            raise ModelError(f"The model's task is {self.task}, so it has no boxes, masks or positions.")
        return self._classifier.postprocessing

    @property
    def head(self) -> Head:
        """The head type. Graphs output a binary head's logit z as [-z, z]: the second label is positive."""
        return self._classifier.head

    @property
    def layers(self) -> tuple[Layer, ...]:
        """The layers in graph order. The output of several nested modules is listed under each name."""
        return self._layer_index.layers

    def resolve_layer(self, name: str | None = None) -> Layer:
        """Return the layer `name`, by default a deep spatial one. Raises ModelError if it has no gradient."""
        return self._layer_index.resolve_layer(name)

    def get_caveat(self, layer: Layer | str) -> str | None:
        """Return a sentence on what findings at `layer` omit, or None if they omit nothing."""
        layer = self._find_layer(layer)
        if layer.tensor_name not in self._member_tensors:
            return None
        return f"{layer.name} covers only one member of an ensemble, so it misses what the others rely on."

    def has_rectifiers(self, layer: Layer | str) -> bool:
        """Return whether guided backpropagation to `layer` differs from the plain gradient."""
        graph = self.to_float()._classifier.model.graph
        tensor = ir.convenience.create_value_mapping(graph)[self._find_layer(layer).tensor_name]
        return any(is_rectifier(node) for node, _ in find_backward_path(graph, [tensor], graph.outputs[0]))

    def build_graph(
        self,
        outputs: Sequence[str],
        *,
        pixel_dtype: PixelDtype = "uint8",
        seed_matrix: np.ndarray | None = None,
        weighted: bool = False,
    ) -> SerializedModel:
        """Build a graph with exactly the float32 `outputs`, which share the forward and backward passes.

        Its inputs are `photos`, RGB [N, H, W, 3] of `pixel_dtype` in 0..255, and for gradients `target`,
        int64 [N], in which a negative entry means the predicted class. For a layer L, the available outputs
        are:

        - `logits`: [N, classes]; `features`: the input of a classifier's last layer, [N, features]
        - `features:I`: the input of another model's last layer at index I, [N, features, positions]
        - `dense_logits`: a detector's or segmenter's log-odds, [N, classes, positions]
        - `boxes`: a detector's left, top, right and bottom in input pixels, [N, positions, 4]
        - `activation:L`, `gradient:L`, `guided:L`: in the layer's native layout
        - `grid:L`: the activation as [N, C, h, w]; `mean:L`: its spatial mean, [N, C]
        - `gradient:photos`, `guided:photos`: [N, H, W, 3], per unit of the 0..255 range
        - `lead:photos`: the same gradient, of the target's logit margin over the highest other class

        Row c of `seed_matrix`, shape [classes, classes], weights the logits in the gradients for target c.
        With `weighted`, `logits` and the gradients are those of the mean of `dense_logits` under a further input,
        `position_weights`, float32 [N, positions]. A row of zeros leaves that image's logits unweighted.
        """
        return serialize_model(
            self.build_model(outputs, pixel_dtype=pixel_dtype, seed_matrix=seed_matrix, weighted=weighted)
        )

    def build_model(
        self,
        outputs: Sequence[str],
        *,
        pixel_dtype: PixelDtype = "uint8",
        seed_matrix: np.ndarray | None = None,
        weighted: bool = False,
    ) -> ir.Model:
        """Return the graph of `build_graph` as a new model, to which the caller can add nodes."""
        if pixel_dtype not in ("uint8", "float32"):
            raise ModelError(f"`pixel_dtype` must be 'uint8' or 'float32', not {pixel_dtype!r}.")
        requests = self._parse_outputs(outputs)
        assembler = GraphAssembler(self._classifier)
        assembler.add_image_input(
            self.preprocessing, ir.DataType.UINT8 if pixel_dtype == "uint8" else ir.DataType.FLOAT
        )
        if weighted and self.postprocessing:
            assembler.add_position_weights()
        assembler.fuse_batchnorm(requests)
        return assembler.build_model(requests, seed_matrix)

    def build_tail(self, layer: Layer | str) -> SerializedModel:
        """Build the graph from an input `activation`, which replaces the output of `layer`, to `logits`.

        It also has the uint8 input `photos` if any path bypasses the layer.
        """
        assembler = GraphAssembler(self._classifier)
        assembler.add_image_input(self.preprocessing, ir.DataType.UINT8)
        assembler.add_activation_input(self._find_layer(layer))
        return serialize_model(assembler.build_model(self._parse_outputs(["logits"])))

    def to_float(self) -> Network:
        """Return the float copy that provides a quantized network's gradients, or self if not quantized."""
        model = self._classifier.model
        return self._copy_with_model(make_float_copy(model), "dequantized") if is_quantized(model) else self

    def find_last_layers(self) -> tuple[LastLayer, ...]:
        """Return the last linear layers, read-only. Raises ModelError with the reason if there are none."""
        return find_last_layers(self._classifier.model.graph, self.task)

    def trace_class_rows(self, class_indices: Sequence[int]) -> list[RowBlock]:
        """Return the rows of the last layers that produce `class_indices`. Not for classifiers."""
        return trace_class_rows(self._classifier.model, self.task, class_indices)

    def copy_with_last_layers(self, parameters: LayerParameters) -> Network:
        """Return a copy of the network whose last layers have `parameters`."""
        model, digest = self._classifier.model.clone(), hashlib.sha256()
        for layer, item in zip(find_last_layers(model.graph, self.task), parameters, strict=True):
            layer.set_parameters(item)
            digest.update(item.weights.tobytes())
        return self._copy_with_model(model, digest.hexdigest())

    def randomize_weights(self, step_count: int, seed: int = 0) -> Iterator[tuple[Network, tuple[str, ...]]]:
        """Apply cascading randomization (Adebayo et al., 2018): shuffle weights, starting at the logits.

        Yields at most `step_count` networks, each with the names of the layers newly randomized in it. In the
        last network, all layers are randomized. A layer's permutation depends only on `seed`, not on
        `step_count`.
        """
        if step_count < 1 or seed < 0:
            raise ModelError("Randomization requires at least one step and a non-negative `seed`.")
        model, shuffled_count = self._classifier.model, 0
        for indices in plan_randomization_cascade(model.graph, step_count):
            model, shuffled_count = model.clone(), shuffled_count + len(indices)
            names = map(self._layer_index.find_nearest_name, shuffle_weights(model.graph, indices, seed))
            yield (self._copy_with_model(model, f"randomized {shuffled_count} {seed}"), tuple(dict.fromkeys(names)))

    def build_export_model(self, layers: Sequence[str]) -> ir.Model:
        """Build the model that `export` writes: the original input, outputs for `layers`, and metadata."""
        self.require_verified()
        kinds = ("activation", "gradient")
        assembler = GraphAssembler(self._classifier)
        assembler.restore_input_dtype()
        requests = self._parse_outputs(
            ["logits", *self.dense_outputs, *(f"{kind}:{layer}" for layer in layers for kind in kinds)]
        )
        model = assembler.build_model(requests, optional_target=True)
        self.build_metadata({layer.name: assembler.get_tensor_name(layer) for layer in self.layers}).write_to_model(
            model
        )
        return model

    def build_metadata(self, tensor_names: Mapping[str, str]) -> Metadata:
        """Return the metadata that a file of this network needs to load without options.

        `tensor_names` maps layer names to tensor names.
        """
        preprocessing = {name: self._settings.get(name) for name in ("mean", "std", "channels", *RESIZE_OPTIONS)}
        preprocessing |= asdict(self._preprocessing) if self._preprocessing else {}
        options = preprocessing | {"size": self._classifier.input_format.size, "head": self.head, "labels": self.labels}
        return Metadata(
            options | {"task": self.task},
            list(self.synsets) if self.synsets else None,
            dict(tensor_names),
            self.unverified_reason,
            postprocessing=self._classifier.postprocessing,
        )

    def _copy_with_model(self, model: ir.Model, change: str) -> Network:
        """Return a variant with `model`, which must have the same tensor names and shapes."""
        variant = copy.copy(self)
        variant._classifier = replace(self._classifier, model=model)
        variant._sha256 = hashlib.sha256(f"{self._sha256} {change}".encode()).hexdigest()
        return variant

    def _find_layer(self, layer: Layer | str) -> Layer:
        return self._layer_index.find_layer(layer if isinstance(layer, str) else layer.name)

    def _parse_outputs(self, outputs: Sequence[str]) -> list[OutputRequest]:
        if isinstance(outputs, str) or not outputs:
            raise ModelError("Ask for a list of outputs, such as ['logits'].")
        requests = []
        for name in dict.fromkeys(outputs):
            kind, _, layer_name = name.partition(":")
            if name in ("logits", *self.dense_outputs) or kind == "features":
                layer = None
            elif kind in ("gradient", "guided", "lead") and layer_name == "photos":
                layer = self._layer_index.check_input_gradient()
            elif kind in ("gradient", "guided"):
                layer = self._layer_index.resolve_layer(layer_name)
            elif kind in ("activation", "mean", "grid"):
                layer = self._layer_index.find_layer(layer_name)
            else:
                raise ModelError(
                    f"{name!r} is not an output: use {', '.join(('logits', *self.dense_outputs))}, "
                    "or activation, grid, mean, gradient or guided "
                    "followed by a colon and a layer."
                )
            requests.append(OutputRequest(name, kind, layer))
        return requests
