"""Load the user's fine-tuned weights into an architecture, without unpickling any code."""

import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from ..errors import ModelError
from ..formats import describe_unsupported_format
from ..options import check_options

StateDict = dict[str, torch.Tensor]

_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "model_state", "net", "network", "module", "weights")
_EMA_KEYS = ("state_dict_ema", "model_ema")  # the averaged weights, in timm's order of preference
_MAX_NESTING_DEPTH = 4
_PICKLE_HINT = (
    "Pickled objects are never loaded, since they can run code: save the weights with "
    "torch.save(model.state_dict(), ...) or as .safetensors."
)
_AUXILIARY_HEAD_PREFIXES = ("AuxLogits.", "aux1.", "aux2.")


def load_weights(
    module: torch.nn.Module, path: Path, rename_keys: Callable[[StateDict], StateDict] | None = None
) -> bool:
    """Load every weight in `path` into `module`, or raise ModelError.

    Return whether the head was resized to another class count. If the checkpoint's keys differ from the
    module's, `rename_keys` converts them.
    """
    module_state = module.state_dict()
    state = _select_state_dict(_read_checkpoint(path), module, path)
    if rename_keys is not None and not module_state.keys() <= state.keys():
        state = rename_keys(state)
    state = {
        key: value
        for key, value in state.items()
        if key in module_state or not key.startswith(_AUXILIARY_HEAD_PREFIXES)
    }
    required = [key for key in module_state if not key.endswith("num_batches_tracked")]
    missing, unexpected = (
        [key for key in required if key not in state],
        [key for key in state if key not in module_state],
    )
    is_resized = not missing and _resize_head(module, state)
    module_state = module.state_dict()
    mismatched = [key for key in state if key in module_state and state[key].shape != module_state[key].shape]
    invalid_keys = {"missing": missing, "not in the architecture": unexpected, "of another shape": mismatched}
    if problems := [f"{len(keys)} {reason} ({', '.join(keys[:3])})" for reason, keys in invalid_keys.items() if keys]:
        raise ModelError(
            f"The weights in {path} don't fit {type(module).__name__}: {'; '.join(problems)}. Name the "
            "architecture that was trained or, if you changed it, pass the module to conceptrt.export.export."
        )
    module.load_state_dict(state, strict=False)
    return is_resized


def read_training_options(path: Path) -> dict[str, Any]:
    """Return the preprocessing options that timm's training script recorded in the checkpoint `path`, if any."""
    checkpoint = _read_checkpoint(path)
    is_from_timm = isinstance(checkpoint, Mapping) and {"arch", "args", "version"} <= checkpoint.keys()
    arguments = getattr(checkpoint["args"], "attributes", None) if is_from_timm else None
    if not isinstance(arguments, Mapping):
        return {}
    size = (arguments.get("input_size") or ())[1:] or arguments.get("img_size")
    return check_options({"mean": arguments.get("mean"), "std": arguments.get("std"), "size": size})


class _ObjectStub:
    """A stub for any non-tensor object in a checkpoint, so that none of the object's code runs."""

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, state: Any) -> None:
        self.attributes = state


class _DictStub:
    """A stub for a dict subclass, since torch's weights-only unpickler fills only the standard dict types."""

    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


def _read_checkpoint(path: Path) -> Any:
    if format_error := describe_unsupported_format(path):
        raise ModelError(format_error)
    try:
        if path.suffix.lower() == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
        stubs: Any = [(_DictStub if name.lower().endswith("dict") else _ObjectStub, name) for name in names]
        with torch.serialization.safe_globals(stubs):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # unpickling untrusted bytes can raise anything
        raise ModelError(f"Can't read {path} as plain weights. {_PICKLE_HINT}") from error


def _select_state_dict(checkpoint: Any, module: torch.nn.Module, path: Path) -> StateDict:
    """Return the weights for `module` in `checkpoint`. Raises ModelError if it holds none, or several versions."""
    if hasattr(module, "pretrained_cfg") and isinstance(checkpoint, Mapping):  # timm loads the averaged weights
        checkpoint = next((checkpoint[key] for key in _EMA_KEYS if checkpoint.get(key) is not None), checkpoint)
    content, keys = checkpoint, (*_STATE_DICT_KEYS, *_EMA_KEYS)
    for _ in range(_MAX_NESTING_DEPTH):
        if not isinstance(content, Mapping):
            break
        if content and all(isinstance(value, torch.Tensor) for value in content.values()):
            state = _strip_prefix({str(key): value for key, value in content.items()}, module.state_dict())
            _reject_other_versions(state, dict(_list_tensors(checkpoint)), path)
            return state
        content = next((content[key] for key in keys if isinstance(content.get(key), Mapping)), None)
    raise ModelError(f"{path} holds no state dict, at its top or under {', '.join(keys)}. {_PICKLE_HINT}")


def _list_tensors(content: Any, depth: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each tensor in the nested dicts `content`, with its keys joined by dots."""
    if isinstance(content, Mapping) and depth < _MAX_NESTING_DEPTH:
        for key, value in content.items():
            if isinstance(value, torch.Tensor):
                yield str(key), value
            yield from ((f"{key}.{name}", tensor) for name, tensor in _list_tensors(value, depth + 1))


def _reject_other_versions(state: StateDict, tensors: StateDict, path: Path) -> None:
    """Raise ModelError if `tensors`, all those of the checkpoint, include other values for all the keys of `state`."""
    versions = {
        prefix: [(tensors[prefix + key], tensor) for key, tensor in state.items()]
        for prefix in _find_prefixes(tensors, next(iter(state)))
        if all(prefix + key in tensors and tensors[prefix + key].shape == value.shape for key, value in state.items())
    }
    pairs = (pair for version in versions.values() for pair in version)
    if any(other is not tensor and not torch.equal(other.double(), tensor.double()) for other, tensor in pairs):
        locations = " and ".join(repr(prefix.removesuffix(".")) if prefix else "its top" for prefix in versions)
        raise ModelError(
            f"{path} holds several versions of the weights, at {locations}. Which one is deployed? Save that state "
            "dict to a file of its own with torch.save, and pass that file as `weights`."
        )


def _find_prefixes(state: StateDict, name: str) -> list[str]:
    """Return the prefix of each key of `state` that ends with the parameter `name`."""
    return [key.removesuffix(name) for key in state if key == name or key.endswith("." + name)]


def _strip_prefix(state: StateDict, module_state: StateDict) -> StateDict:
    """Remove the key prefix that DataParallel, torch.compile and training wrappers add to `state`."""
    prefixes = _find_prefixes(state, next(iter(module_state)))
    prefix = max(prefixes, key=lambda p: (sum(p + key in state for key in module_state), -len(p)), default="")
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def _resize_head(module: torch.nn.Module, state: StateDict) -> bool:
    """Resize the last layer (two in a distilled model) to match `state`, and return whether it changed."""
    layers = [
        (name, child) for name, child in module.named_modules() if isinstance(child, torch.nn.Linear | torch.nn.Conv2d)
    ]
    is_resized = False
    for name, layer in layers:
        new_weight = state.get(f"{name}.weight")
        is_head = len(layer.weight) == len(layers[-1][1].weight)
        if (
            is_head
            and new_weight is not None
            and len(new_weight) != len(layer.weight)
            and new_weight.shape[1:] == layer.weight.shape[1:]
        ):
            layer.weight = torch.nn.Parameter(torch.empty(new_weight.shape))
            if layer.bias is not None:
                layer.bias = torch.nn.Parameter(torch.empty(len(new_weight)))
            is_resized = True
    return is_resized
