"""Read untrusted .onnx files, and write models of any size."""

import hashlib
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx.external_data_helper import uses_external_data

from .errors import ModelError
from .files import atomic_open, atomic_write

MAX_PROTO_BYTES = 1_900_000_000  # a protobuf holds 2 GiB at most
_MAX_INLINE_BYTES = 4096  # shapes and axes must stay inline in the graph
_ALIGNMENT_BYTES = 65536
_MAX_SPARSE_ELEMENTS = 2**28  # a tiny file must not be able to exhaust memory
_SHAREABLE_DTYPES = (ir.DataType.FLOAT, ir.DataType.INT8, ir.DataType.UINT8)


@dataclass(frozen=True)
class SerializedModel:
    """A serialized model for ONNX Runtime. `weights` are its external initializers, which avoids copies."""

    proto: bytes = field(repr=False)
    weights: dict[str, np.ndarray] = field(default_factory=dict, repr=False)


def read_model(path: Path) -> tuple[ir.Model, str]:
    """Return the model in `path`, and the SHA-256 of the file followed by its external data."""
    try:
        if path.stat().st_size >= 2**31:
            raise ModelError(f"{path} is not an ONNX model: those keep weights over 2 GB in a second file.")
        data = path.read_bytes()
        proto, sha256 = onnx.ModelProto.FromString(data), hashlib.sha256(data)
        del data
        if not proto.graph.node or not proto.graph.output:
            raise DecodeError
        _densify_graph(proto.graph)
        model = ir.serde.deserialize_model(proto)
    except OSError as error:
        raise ModelError(f"Can't read {path}: {error.strerror}.") from error
    except (DecodeError, ir.serde.SerdeError) as error:
        raise ModelError(
            f"{path} is not an ONNX model, or is cut short. For a file of torch weights, name the "
            f'architecture too: timm:NAME with `weights="{path.name}"`'
        ) from error
    for file in sorted(_read_external_data(model, path)):
        with file.open("rb") as stream:
            hashlib.file_digest(stream, lambda: sha256)
    return model, sha256.hexdigest()


def _densify_graph(graph: onnx.GraphProto) -> None:
    """Convert sparse weights to dense ones and clear non-tensor types, since onnx_ir supports neither.

    An example of a non-tensor type is an output that maps labels to scores.
    """
    for value in (*graph.output, *graph.value_info):
        if not value.type.HasField("tensor_type"):
            value.ClearField("type")
    constants = [attr for node in graph.node for attr in node.attribute if attr.name == "sparse_value"]
    sparse = [*graph.sparse_initializer, *(attr.sparse_tensor for attr in constants)]
    if sum(math.prod(map(abs, tensor.dims)) for tensor in sparse) > _MAX_SPARSE_ELEMENTS:
        raise ModelError(f"The model's sparse weights stand for more than {_MAX_SPARSE_ELEMENTS:,} numbers.")
    graph.initializer.extend(map(_to_dense, graph.sparse_initializer))
    graph.ClearField("sparse_initializer")
    for attr in constants:
        attr.CopyFrom(onnx.helper.make_attribute("value", _to_dense(attr.sparse_tensor)))


def _to_dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    name = sparse.values.name
    if any(map(uses_external_data, (sparse.values, sparse.indices))):
        raise ModelError(f"The model keeps the sparse weights {name!r} in another file. Save it as one.")
    try:
        values, indices = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
        dense = np.zeros(sparse.dims, values.dtype)
        dense[tuple(indices.T) if indices.ndim == 2 else np.unravel_index(indices, dense.shape)] = values
    except (ValueError, IndexError, TypeError, KeyError) as error:
        raise ModelError(f"The model's sparse weights {name!r} are damaged: {error}") from error
    return onnx.numpy_helper.from_array(dense, name)


def _read_external_data(model: ir.Model, path: Path) -> set[Path]:
    """Load every external tensor into memory, and return the paths of the data files.

    No later step then follows a path that the untrusted file specifies.
    """
    files = set()

    def load_tensor(tensor: Any) -> Any:
        if isinstance(tensor, ir.serde.TensorProtoTensor) and tensor.dtype != ir.DataType.STRING:
            # Each read of a protobuf's bytes copies them, whereas all graphs can share one array.
            try:
                return ir.Tensor(tensor.numpy(), tensor.dtype, name=tensor.name)
            except (ValueError, TypeError) as error:
                raise ModelError(
                    f"{path} is damaged: the data of its tensor {tensor.name!r} doesn't match the declared shape "
                    f"{tensor.shape} and type {tensor.dtype}. Copy or export the file again."
                ) from error
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        files.add(_resolve_external_file(tensor, path))
        try:
            return ir.Tensor(tensor.numpy().copy(), tensor.dtype, name=tensor.name)
        except (OSError, ValueError) as error:
            raise ModelError(f"Can't read the external weights of {path}: {error}") from error
        finally:
            tensor.release()

    for body in (model.graph, *(function.graph for function in model.functions.values())):
        for graph in (body, *body.subgraphs()):
            for value in graph.initializers.values():
                value.const_value = load_tensor(value.const_value)
        for node in body.all_nodes():
            for name, attr in list(node.attributes.items()):
                if attr.type == ir.AttributeType.TENSOR and not attr.is_ref():
                    node.attributes[name] = ir.AttrTensor(name, load_tensor(attr.value))
                elif attr.type == ir.AttributeType.TENSORS and not attr.is_ref():
                    node.attributes[name] = ir.AttrTensors(name, [load_tensor(tensor) for tensor in attr.value])
    return files


def _resolve_external_file(tensor: ir.ExternalTensor, path: Path) -> Path:
    """Bind `tensor` to its data file and return that path, which must be in the directory of `path`."""
    directory = path.parent.resolve()
    file = (directory / tensor.location).resolve()
    if not file.is_relative_to(directory):
        raise ModelError(
            f"{path} takes weights from {str(tensor.location)!r}, outside its own directory. "
            "External data has to be a regular file beside the model, not a link to another location."
        )
    if not file.is_file():
        raise ModelError(f"{path} keeps its weights in {file}, which is missing. Copy the two together.")
    if (tensor.offset or 0) + tensor.nbytes > file.stat().st_size:
        raise ModelError(f"{file}, which holds the weights of {path.name}, is cut short.")
    tensor.base_dir = directory
    return file


def _get_weights(model: ir.Model) -> dict[str, ir.TensorProtocol]:
    values = model.graph.initializers.items()
    return {name: value.const_value for name, value in values if value.const_value is not None}


def hash_model(model: ir.Model) -> str:
    """Return a SHA-256 of the computation of `model` that is invariant to saving and loading."""
    sha256 = hashlib.sha256(repr([str(value.shape) for value in model.graph.inputs]).encode())
    for node in model.graph:
        sha256.update(ir.serde.serialize_node(node).SerializeToString(deterministic=True))
    for name, tensor in sorted(_get_weights(model).items()):
        sha256.update(f"{name}{tensor.dtype}{tensor.shape}".encode())
        sha256.update(tensor.tobytes())
    return sha256.hexdigest()


def _get_large_weights(model: ir.Model) -> dict[str, ir.TensorProtocol]:
    return {name: tensor for name, tensor in _get_weights(model).items() if tensor.nbytes > _MAX_INLINE_BYTES}


def fits_in_protobuf(model: ir.Model) -> bool:
    """Return whether the weights of `model` total less than MAX_PROTO_BYTES."""
    return sum(tensor.nbytes for tensor in _get_weights(model).values()) < MAX_PROTO_BYTES


def _to_bytes(model: ir.Model, location: str, offsets: dict[str, int]) -> bytes:
    """Serialize `model`, with the weights in `offsets` as references into the file `location`.

    The weights are replaced temporarily because cloning is slow, so no other thread may use `model`
    meanwhile.
    """
    weights, values = _get_weights(model), model.graph.initializers
    try:
        for name, offset in offsets.items():
            tensor = weights[name]
            values[name].const_value = ir.ExternalTensor(
                location, offset, tensor.nbytes, tensor.dtype, shape=ir.Shape(tensor.shape.numpy()), name=name
            )
        return ir.serde.serialize_model(model).SerializeToString()
    finally:
        for name in offsets:
            values[name].const_value = weights[name]


def serialize_model(model: ir.Model) -> SerializedModel:
    """Serialize `model` for ONNX Runtime, sharing its large weights instead of copying them."""
    external = {name: tensor for name, tensor in _get_large_weights(model).items() if tensor.dtype in _SHAREABLE_DTYPES}
    proto = _to_bytes(model, "memory", dict.fromkeys(external, 0))
    return SerializedModel(proto, {name: np.ascontiguousarray(tensor.numpy()) for name, tensor in external.items()})


def write_model(model: ir.Model, path: Path) -> None:
    """Write `model` to `path` atomically. Near 2 GB, the weights go to an external data file.

    That file's name includes a content hash, so an existing model at `path` keeps its weights until it is
    replaced.
    """
    offsets: dict[str, int] = {}
    location = ""
    if not fits_in_protobuf(model):
        location = f"{path.name}.{hash_model(model)[:12]}.data"
        with atomic_open(path.with_name(location)) as file:
            for name, tensor in _get_large_weights(model).items():
                file.write(bytes(-file.tell() % _ALIGNMENT_BYTES))
                offsets[name] = file.tell()
                file.write(tensor.tobytes())
    atomic_write(path, _to_bytes(model, location, offsets))
