"""Write a model with new last layers, preserving its original inputs, outputs and operators."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper

from .errors import ModelError
from .files import atomic_write
from .last_layer import LayerParameters
from .network import Network
from .storage import MAX_PROTO_BYTES, write_model

REPAIRED_KEY = "conceptrt.repaired"  # metadata key for the SHA-256 of the model before the repair

_ACTIVATION_PREFIX = "activation:"


class WeightPatcher:
    """Writes a drop-in replacement for a model. The constructor fails early if the source can't be patched.

    A third-party file is copied with only the last layer's constants changed. A conceptrt export is exported
    again, since its gradient nodes contain the weights too.
    """

    def __init__(self, network: Network, layers: Sequence[str]) -> None:
        """Validate the source of `network`. `layers` are the layers to export if it is not a file."""
        self._network, self._last_layers = network, network.find_last_layers()
        self._source_proto: onnx.ModelProto | None = None
        self._layers = layers
        if (file := Path(network.source)).is_absolute() and file.is_file():
            proto = onnx.load(file, load_external_data=False)
            if output_names := [x.name for x in proto.graph.output if x.name.startswith(_ACTIVATION_PREFIX)]:
                self._layers = [name.removeprefix(_ACTIVATION_PREFIX) for name in output_names]
            else:
                self._source_proto = _load_external_data(proto, file)
                stored = self._to_initializers(tuple(layer.parameters for layer in self._last_layers)).items()
                self._patch_targets = [_find_constant(self._source_proto, value.name, array) for value, array in stored]

    def write_patched_model(self, parameters: LayerParameters, path: Path) -> None:
        """Write the model to `path` atomically, with `parameters` in its last layers."""
        marker = {REPAIRED_KEY: self._network.sha256}
        if self._source_proto is None:
            model = self._network.copy_with_last_layers(parameters).build_export_model(self._layers)
            model.metadata_props.update(marker)
            write_model(model, path)
            return
        stored = self._to_initializers(parameters).values()
        for (tensor, is_transposed), values in zip(self._patch_targets, stored, strict=True):
            original = numpy_helper.to_array(tensor)
            array = _flatten_array(values, is_transposed).reshape(original.shape).astype(original.dtype)
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
        metadata = self._network.build_metadata({})
        metadata = replace(metadata, options=metadata.options | {"output": self._network.options.get("output")})
        properties = {entry.key: entry.value for entry in self._source_proto.metadata_props}
        onnx.helper.set_model_props(self._source_proto, properties | metadata.to_properties() | marker)
        atomic_write(path, self._source_proto.SerializeToString())

    def _to_initializers(self, parameters: LayerParameters) -> dict[ir.Value, np.ndarray]:
        pairs = zip(self._last_layers, parameters, strict=True)
        return {value: array for layer, item in pairs for value, array in layer.to_initializers(item).items()}


def _load_external_data(proto: onnx.ModelProto, file: Path) -> onnx.ModelProto:
    onnx.load_external_data_for_model(proto, str(file.parent))
    if sum(len(tensor.raw_data) for tensor in proto.graph.initializer) > MAX_PROTO_BYTES:
        raise ModelError(f"{file} is too large to be copied as one file. Export it, and audit the export.")
    return proto


def _find_constant(proto: onnx.ModelProto, name: str | None, values: np.ndarray) -> tuple[onnx.TensorProto, bool]:
    """Return the constant in `proto` that equals `values`, and whether it is stored transposed."""
    constants = {tensor.name: tensor for tensor in proto.graph.initializer}
    for node in proto.graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            constants[node.output[0]] = node.attribute[0].t
    matches = {}
    for key, tensor in constants.items():
        if np.prod(tensor.dims) == values.size:
            flat = numpy_helper.to_array(tensor).ravel()
            for is_transposed in (True, False):
                if np.array_equal(flat, _flatten_array(values, is_transposed)):
                    matches[key] = tensor, is_transposed
    if name not in matches and len(matches) != 1:
        raise ModelError(
            "The model's last layer can't be refitted in place: its file computes the weights at run time. "
            "Export it with `conceptrt export`, and audit the export."
        )
    return matches[name] if name in matches else matches.popitem()[1]


def _flatten_array(array: np.ndarray, is_transposed: bool) -> np.ndarray:
    return (array.T if is_transposed else array).ravel()
