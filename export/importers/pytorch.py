"""Export a torch module to ONNX."""

import contextlib
import inspect
import logging
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common
from torch.utils._pytree import tree_leaves

from ..errors import ModelError
from ..graphs import OPSET, find_trailing_nodes, get_layer_names, prune_graph
from ..labels import load_imagenet_labels
from ..metadata import Metadata
from ..options import check_options
from ..passes.float32 import convert_to_float32
from ..passes.nonstandard import reject_random_operators, rewrite_unsupported_operators
from ..passes.normalize import normalize_classifier
from ..preprocessing import InputFormat
from ..tasks.torch_modules import adapt_module, list_stored_options
from ..verification import build_runner, make_test_inputs, measure_relative_error
from .wrappers import get_captured_inputs, use_eval_mode

DEFAULT_SIZE = (224, 224)

# Relative to the largest absolute output. On a GPU, torch computes float32 convolutions in TF32.
_TOLERANCES = {torch.float16: 0.05, torch.bfloat16: 0.1}
_DEFAULT_TOLERANCE = 0.01
_SELECTION_OPS = {"ArgMax", "NonMaxSuppression", "NonZero", "TopK"}  # rounding changes what they select
_TORCH_ONLY_DTYPES = (torch.bfloat16, torch.float64)  # ONNX Runtime has no CPU convolution for them


def read_module_options(module: torch.nn.Module) -> dict[str, Any]:
    """Return the model options stored on `module`: timm's preprocessing or transformers' labels."""
    if config := getattr(module, "pretrained_cfg", None):
        return _read_timm_options(module, config)
    config: Any = getattr(module, "config", None)
    if not hasattr(config, "id2label"):
        return {}
    names = config.id2label or {}
    labels = [names[index] for index in sorted(names)]
    return {
        "size": getattr(config, "image_size", None),
        "labels": labels if len(labels) > 1 and labels[0] != "LABEL_0" else None,
        "head": "multilabel" if getattr(config, "problem_type", "") == "multi_label_classification" else None,
    }


def _read_timm_options(module: torch.nn.Module, config: Mapping[str, Any]) -> dict[str, Any]:
    size = getattr(getattr(module, "patch_embed", None), "img_size", None) or config["input_size"][1:]
    class_count = getattr(module, "num_classes", None)
    labels = config.get("label_names")
    if not labels and class_count == config.get("num_classes") == 1000:
        labels = load_imagenet_labels().names
    options = {"size": size, "labels": labels if labels and len(labels) == class_count else None}
    # A model with a replaced head was retrained, possibly on uncropped images.
    if class_count == config.get("num_classes"):
        options |= get_timm_resize_options(config)
    # With another channel count, `mean` and `std` describe a different input.
    if _get_input_channel_count(module) == len(config["mean"]):
        options |= {"scale": 1 / 255, "mean": config["mean"], "std": config["std"]}
    return options


def get_timm_resize_options(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the resize options of timm's evaluation transform for `config`, with timm's defaults."""
    resize = {"squash": "stretch", "border": "border"}.get(config.get("crop_mode", ""), "crop")
    return {
        "resize": resize,
        "crop_pct": config.get("crop_pct") or 0.875,
        "interpolation": config.get("interpolation") or "bicubic",
        "rounding": "nearest" if resize == "border" else "torchvision",
    }


def _get_input_channel_count(module: torch.nn.Module) -> int | None:
    first_conv = next((child for child in module.modules() if isinstance(child, torch.nn.Conv2d)), None)
    return None if first_conv is None else first_conv.in_channels


def export_module(module: torch.nn.Module, source_options: Mapping[str, Any], options: Mapping[str, Any]) -> ir.Model:
    """Return the normalized graph of `module`, which is left unmodified.

    `source_options` are the model options that its source specifies, and `options` are the user's.
    """
    module, source_options, hints = adapt_module(module, source_options, options)
    source_options = check_options(source_options)
    example = _make_example_input(module, source_options | dict(options))
    size = list(example.shape[2:])
    with use_eval_mode(module), silence_exporter():
        output_names = _check_forward_pass(module, example)
        try:
            exported = to_onnx(module, example, output_names)
        except Exception as error:
            cause = summarize_error(error.__cause__ or error)
            raise ModelError(f"torch can't export {type(module).__name__} to ONNX: {cause}") from error
    for value in exported.graph.initializers.values():  # copy, so further training can't alter the export
        if value.const_value is not None:
            value.const_value = ir.Tensor(value.const_value.numpy().copy(), name=value.name)
    if example.dtype in _TORCH_ONLY_DTYPES:
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(exported)
        convert_to_float32(exported.graph)
    with use_eval_mode(module):
        reason = verify_export(module, exported, make_probe_input(example, source_options))
    model = normalize_classifier(exported, source_options | dict(options) | {"size": size}, {}, hints)
    reason = reason or model.unverified_reason
    graph = model.model.graph
    layers = {name: value.name or "" for node in graph for value in node.outputs for name in get_layer_names(value)}
    if len(source_options.get("labels", ())) != model.class_count:  # the head was replaced
        source_options.pop("labels", None)
    stored_options = list_stored_options(model, source_options) | {"size": size}
    Metadata(stored_options, None, layers, reason, postprocessing=model.postprocessing).write_to_model(model.model)
    for value in ir.convenience.create_value_mapping(graph).values():
        value.meta.pop("layers", None)
    return model.model


def _make_example_input(module: torch.nn.Module, options: Mapping[str, Any]) -> torch.Tensor:
    parameter = next((p for p in module.parameters() if p.is_floating_point()), torch.zeros(()))
    if (captured := get_captured_inputs(module)) and captured[0].ndim == 4:
        shape = [int(size) for size in captured[0].shape]
        shape[2:] = options.get("size", shape[2:])
    else:
        channel_count = _get_input_channel_count(module)
        if channel_count not in (1, 3):  # it may rearrange the image before its first convolution
            channel_count = 1 if options.get("channels") == "gray" else 3
        shape = [2, channel_count, *options.get("size", DEFAULT_SIZE)]
    return torch.zeros(shape, dtype=parameter.dtype, device=parameter.device)


def make_probe_input(example: torch.Tensor, options: Mapping[str, Any]) -> torch.Tensor:
    """Return the test images with the shape, dtype and device of `example`, normalized as in `options`."""
    _, channel_count, height, width = example.shape
    inputs = make_test_inputs(InputFormat("NCHW", channel_count, (height, width), ir.DataType.FLOAT), options)
    return torch.from_numpy(np.resize(inputs, example.shape)).to(example)


def verify_export(module: torch.nn.Module, exported: ir.Model, inputs: torch.Tensor) -> str | None:
    """Raise ModelError if `exported` and `module` give different outputs for `inputs`.

    Return None if they agree, or the reason why they can't be compared.
    """
    with torch.no_grad():
        expected = [leaf for leaf in tree_leaves(module(inputs.clone())) if isinstance(leaf, torch.Tensor)]
    exported = exported.clone()
    prune_graph(exported.graph)
    reject_random_operators(exported.graph)
    rewrite_unsupported_operators(exported)
    outputs = exported.graph.outputs
    try:
        feed = (inputs.float() if inputs.dtype in _TORCH_ONLY_DTYPES else inputs).cpu().numpy()
        actual = build_runner(exported, [value.name or "" for value in outputs])(feed)
        triples = list(zip(outputs, actual, expected, strict=True))
    except Exception as error:  # ONNX Runtime's exceptions share no narrower base
        return f"ONNX Runtime can't reproduce the outputs of the module ({summarize_error(error)})"
    for value, array, tensor in triples:
        if tensor.is_floating_point() and _SELECTION_OPS.isdisjoint(n.op_type for n in find_trailing_nodes(value)):
            error = measure_relative_error(np.asarray(array, np.float64), tensor.cpu().double().numpy())
            if error > _TOLERANCES.get(inputs.dtype, _DEFAULT_TOLERANCE):
                raise ModelError(
                    f"After export to ONNX, the output {value.name!r} of {type(module).__name__} is {error:.1%} off "
                    "torch's, so findings would be wrong. Its forward pass may keep state between calls, "
                    "or use an operator that torch exports incorrectly."
                )
    return None


def to_onnx(
    module: torch.nn.Module, example: torch.Tensor, output_names: list[str] | None, optimize: bool = False
) -> ir.Model:
    """Export `module` with torch.onnx. The batch axis is dynamic unless torch.export captured the module."""
    program = torch.onnx.export(
        module,
        (example,),
        opset_version=OPSET,
        output_names=output_names,
        verbose=False,
        dynamic_shapes=None if get_captured_inputs(module) else ({0: torch.export.Dim.AUTO},),
        optimize=optimize,  # off by default, since it folds convolutions into their batch normalizations
    )
    assert program is not None
    return program.model


def _check_forward_pass(module: torch.nn.Module, example: torch.Tensor) -> list[str] | None:
    """Run `module` on `example` to fail early, and return the names of its outputs, or None if unnamed."""
    try:
        with torch.no_grad():
            result = module(example)
    except Exception as error:
        raise ModelError(f"{type(module).__name__} {_describe_forward_error(module, example, error)}") from error
    if isinstance(result, Mapping) and all(isinstance(value, torch.Tensor) for value in result.values()):
        return [str(key) for key in result]
    return None


def _describe_forward_error(module: torch.nn.Module, example: torch.Tensor, error: Exception) -> str:
    if len(input_names := _list_required_inputs(module)) > 1:
        return (
            f"needs {len(input_names)} inputs ({', '.join(input_names)}), but only images can be given. Wrap it in a "
            "module whose forward takes the images and supplies the rest."
        )
    channel_count = _get_input_channel_count(module)
    if channel_count not in (None, 1, 3) and "channels" in str(error):
        return (
            f"takes {channel_count} channels, but an image has 1 or 3. Wrap it in a module that makes its "
            f"{channel_count} from those."
        )
    return (
        f"fails on an input of shape {list(example.shape)}: {summarize_error(error)} Set `size` to the size "
        "that it takes, such as 224 or 48x192 (height x width)."
    )


def _list_required_inputs(module: torch.nn.Module) -> list[str]:
    parameters = inspect.signature(module.forward).parameters.values()
    return [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def summarize_error(error: BaseException) -> str:
    """Return the first line of the message of `error` (at most 300 characters), or else its type name."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]


@contextlib.contextmanager
def silence_exporter() -> Iterator[None]:
    """Suppress the exporter's warnings, which concern its internals and which the user cannot act on."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
