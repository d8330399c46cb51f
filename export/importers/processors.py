"""Convert the preprocessing of a Hugging Face image processor to model options."""

from typing import Any

import numpy as np
from PIL import Image

from ..errors import ModelError
from .pipelines import fit_options
from .pytorch import get_timm_resize_options, summarize_error


def load_processor_options(name: str) -> dict[str, Any]:
    """Return the model options that reproduce the image processor of model `name`, or {} if it has none."""
    from transformers import AutoImageProcessor

    try:
        processor: Any = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except OSError, ValueError:
        return {}

    def process_image(image: Image.Image) -> np.ndarray:
        try:
            pixels = np.asarray(processor(images=image)["pixel_values"][0])
        except Exception as error:  # processors raise many types
            raise ModelError(f"The image processor of {name} fails on an image: {summarize_error(error)}") from error
        if pixels.ndim != 3:
            raise ModelError(
                f"{name} takes each image as a sequence of patches or tiles. Such variable-resolution models are not "
                "supported. Use a variant with a fixed resolution."
            )
        return pixels

    return fit_options(process_image, _read_declared_options(processor))


def _read_declared_options(processor: Any) -> dict[str, Any]:
    """Return what `processor` declares. Each family interprets its sizes differently, so those are measured."""
    if config := getattr(processor, "data_config", None):  # a timm model in Hugging Face's wrapper
        return {"scale": 1 / 255, "mean": config["mean"], "std": config["std"]} | get_timm_resize_options(config)
    resample = getattr(processor, "resample", None)
    return {
        "scale": processor.rescale_factor if getattr(processor, "do_rescale", False) else 1,
        "mean": getattr(processor, "image_mean", None),
        "std": getattr(processor, "image_std", None),
        "interpolation": getattr(Image.Resampling(resample) if isinstance(resample, int) else resample, "name", None),
        "rounding": "transformers",
    }
