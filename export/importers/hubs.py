"""Create timm, torchvision and Hugging Face modules by name, with pretrained or user-supplied weights."""

import contextlib
import copy
import difflib
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from ..errors import ModelError
from ..labels import load_imagenet_labels
from ..options import RESIZE_OPTIONS
from ..tasks.torch_modules import read_detector_processor_options
from .pipelines import Pipeline, fit_options
from .processors import load_processor_options
from .pytorch import read_module_options, summarize_error
from .revisions import select_downloaded_file
from .weights import StateDict, load_weights, read_training_options

ModuleWithOptions = tuple[torch.nn.Module, dict[str, Any]]


def create_module(hub: str, name: str, options: Mapping[str, Any]) -> ModuleWithOptions:
    """Return the module `name` from `hub`, and the model options that the hub specifies for it."""
    has_user_weights = "weights" in options
    try:
        with torch.random.fork_rng(devices=[]):  # layer initialization must not advance the caller's RNG
            module, hub_options = _MODULE_FACTORIES[hub](name, options, not has_user_weights)
            weight_loader = _load_transformer_weights if hub == "hf" else load_weights
            if has_user_weights and weight_loader(module, Path(options["weights"])):
                hub_options["labels"] = None
    except ModelError:
        raise
    except Exception as error:  # hubs use custom types for network, access and lookup errors
        raise ModelError(f"Can't load {hub}:{name}: {summarize_error(error)}") from error
    if has_user_weights:  # the hub's crop is specific to its training, and would cut off the image borders
        hub_options = {name: value for name, value in hub_options.items() if name not in RESIZE_OPTIONS}
    return module, hub_options


def get_source_repository(
    hub: str, name: str, module: torch.nn.Module, options: Mapping[str, Any]
) -> tuple[str, str] | None:
    """Return the Hugging Face repository that `module` was loaded from and a filename in it, or None."""
    if hub == "hf":
        return None if Path(name).is_dir() else (name, "config.json")
    config = getattr(module, "pretrained_cfg", {})
    if not config.get("hf_hub_id") or ("weights" in options and ":" not in name):
        return None  # torchvision's URLs contain the weights' hash, and change only with its version
    # timm loads the safetensors counterpart of its weight file, if the repository has one.
    filename = config.get("hf_hub_filename") or "pytorch_model.bin"
    counterpart = filename.replace("pytorch_model.bin", "model.bin").replace(".bin", ".safetensors")
    return config["hf_hub_id"], select_downloaded_file(config["hf_hub_id"], [counterpart, filename])


def _replace_preprocessing(hub_options: Mapping[str, Any], pipeline: Pipeline) -> dict[str, Any]:
    """Return `hub_options` with the preprocessing options that reproduce `pipeline`, the hub's own transform."""
    other_options = {key: value for key, value in hub_options.items() if key not in ("scale", *RESIZE_OPTIONS)}
    return other_options | fit_options(pipeline, hub_options)


def _make_unknown_model_error(hub: str, name: str, model_names: Iterable[str]) -> ModelError:
    suggestions = ", ".join(f"{hub}:{match}" for match in difflib.get_close_matches(name.lower(), list(model_names)))
    return ModelError(f"{hub} has no model {name!r}." + (f" Did you mean {suggestions}?" if suggestions else ""))


def _create_timm_module(name: str, options: Mapping[str, Any], pretrained: bool) -> ModuleWithOptions:
    import timm
    from timm.data.config import resolve_model_data_config
    from timm.data.transforms_factory import create_transform

    if ":" not in name and not timm.is_model(name):
        raise _make_unknown_model_error("timm", name, timm.list_models())
    training_options = {} if pretrained else read_training_options(Path(options["weights"]))
    options = training_options | dict(options)
    config = None if ":" in name else timm.get_pretrained_cfg(name)
    needs_size = "size" in options and config is not None and config.fixed_input_size
    kwargs: dict[str, Any] = {"img_size": tuple(options["size"])} if needs_size else {}
    module = timm.create_model(name, pretrained=pretrained, **kwargs)
    hub_options = read_module_options(module)
    if "scale" not in hub_options or len(hub_options["mean"]) != 3:
        return module, hub_options | training_options
    data_config = resolve_model_data_config(module) | {"input_size": (3, *hub_options["size"])}
    transform: Any = create_transform(**data_config)
    return module, _replace_preprocessing(hub_options, transform) | training_options


def _create_torchvision_module(name: str, options: Mapping[str, Any], pretrained: bool) -> ModuleWithOptions:
    from torchvision import models

    architecture, _, tag = name.lower().partition(".")
    detector_names = models.list_models(models.detection)
    if architecture not in (model_names := models.list_models(models) + detector_names):
        raise _make_unknown_model_error("torchvision", name, model_names)
    weights_enum: Any = models.get_model_weights(architecture)
    if tag and tag.upper() not in weights_enum.__members__:
        raise ModelError(f"torchvision's {architecture} has the weights {', '.join(weights_enum.__members__)}.")
    weights = weights_enum[tag.upper() or "DEFAULT"]
    kwargs = {}
    if not pretrained and architecture in ("inception_v3", "googlenet"):
        # Fine-tuning starts from the pretrained model, which rescales its input. Auxiliary heads are unused.
        kwargs = {"transform_input": True, "aux_logits": False, "init_weights": False}
    kwargs = {"weights_backbone": None} if architecture in detector_names else kwargs
    module = models.get_model(architecture, weights=weights if pretrained else None, progress=False, **kwargs)
    if architecture in detector_names:  # the module holds its own preprocessing
        return module, {"labels": weights.meta["categories"]}
    preset = weights.transforms()
    hub_options = {"size": preset.crop_size, "scale": 1 / 255, "mean": preset.mean, "std": preset.std}
    hub_options |= {
        "resize": "crop",
        "rounding": "torchvision",
        "crop_pct": preset.crop_size[0] / preset.resize_size[0],
        "interpolation": preset.interpolation.value,
    }
    return module, _replace_preprocessing(hub_options, preset) | {"labels": load_imagenet_labels().names}


def _create_hugging_face_module(name: str, options: Mapping[str, Any], pretrained: bool) -> ModuleWithOptions:
    with silence_transformers():
        is_detector = _is_transformers_detector(name)
        processor_options = (read_detector_processor_options if is_detector else load_processor_options)(name)
        module = _load_transformer(name, pretrained, is_detector)
        return module, read_module_options(module) | processor_options


@contextlib.contextmanager
def silence_transformers() -> Iterator[None]:
    """Disable the progress bars of transformers, and its log messages below ERROR, within the context."""
    from transformers.utils import logging

    progress_enabled, verbosity = logging.is_progress_bar_enabled(), logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if progress_enabled:
            logging.enable_progress_bar()


def _load_transformer_weights(module: Any, path: Path) -> bool:
    """Load `path` into `module` through transformers, which alone maps checkpoint keys to parameter names."""

    def rename_keys(state: StateDict) -> StateDict:
        config = copy.deepcopy(module.config)
        head_sizes = [len(value) for key, value in state.items() if re.search(r"classifier(\.\w+)*\.bias$", key)]
        config.num_labels = min(head_sizes, default=config.num_labels)
        with silence_transformers():
            loaded, loading_info = type(module).from_pretrained(
                None, config=config, state_dict=state, dtype=torch.float32, output_loading_info=True
            )
        unexpected = {key: torch.empty(0) for key in loading_info["unexpected_keys"]}
        return {k: v for k, v in loaded.state_dict().items() if k not in loading_info["missing_keys"]} | unexpected

    return load_weights(module, path, rename_keys)


def _is_transformers_detector(name: str) -> bool:
    from transformers import PretrainedConfig

    architectures = PretrainedConfig.get_config_dict(name)[0].get("architectures") or ()
    return any(architecture.endswith("ForObjectDetection") for architecture in architectures)


def _load_transformer(name: str, pretrained: bool, is_detector: bool) -> torch.nn.Module:
    import transformers

    auto_class: Any = (
        transformers.AutoModelForObjectDetection if is_detector else transformers.AutoModelForImageClassification
    )
    if pretrained:
        return load_pretrained(auto_class, name)
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    return auto_class.from_config(config, dtype=torch.float32)  # regardless of the hub weights' dtype


def load_pretrained(auto_class: Any, name: str, **kwargs: Any) -> torch.nn.Module:
    """Load the Hugging Face model `name` in float32. Raises ModelError if any weight would be left random."""
    module, loading_info = auto_class.from_pretrained(
        name, trust_remote_code=False, weights_only=True, output_loading_info=True, dtype=torch.float32, **kwargs
    )
    if missing := sorted(key for key in loading_info["missing_keys"] if "num_batches_tracked" not in key):
        raise ModelError(f"hf:{name} is not a trained {type(module).__name__}: it has no weights for {missing[0]}.")
    return module


_MODULE_FACTORIES = {
    "timm": _create_timm_module,
    "torchvision": _create_torchvision_module,
    "hf": _create_hugging_face_module,
}
