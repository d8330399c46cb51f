"""Export the image and text towers of a SigLIP- or CLIP-style model, and compare each with that model."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from tokenizers import Tokenizer
from torch.nn.functional import normalize

from ..errors import ModelError
from .hubs import load_pretrained, silence_transformers
from .processors import load_processor_options
from .pytorch import export_module, make_probe_input, silence_exporter, summarize_error, to_onnx, verify_export

_PROBE_TEXTS = ("a", "a photo of a dog", "b cat")
_MAX_TOKEN_COUNT = 77  # CLIP's limit; texts are a few words, and each is padded to this length
_MAX_DISTANCE = 1e-4  # between unit embeddings


class Towers(NamedTuple):
    """The exported parts of an image–text model.

    `image` is a classifier whose logits are the embedding. `tokenizer` pads to the input length of `text`.
    """

    image: ir.Model
    text: ir.Model
    tokenizer: Tokenizer


class _Tower(torch.nn.Module):
    """A module whose forward pass calls the method of `model` that is named `method`.

    Trailing input tokens that equal `masked_token_id` are excluded from attention.
    """

    def __init__(self, model: torch.nn.Module, method: str, masked_token_id: int | None = None) -> None:
        super().__init__()
        self.model, self.method, self.masked_token_id = model, method, masked_token_id
        self.eval()

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        kwargs = {}
        if self.masked_token_id is not None:
            remaining_token_counts = (inputs != self.masked_token_id).long().flip(1).cumsum(1).flip(1)
            kwargs["attention_mask"] = (remaining_token_counts > 0).long()
        features = getattr(self.model, self.method)(inputs, **kwargs)
        return getattr(features, "pooler_output", features)


def export_towers(name: str) -> Towers:
    """Load the Hugging Face model `name` and export its towers to ONNX. Raises ModelError if they differ from it."""
    with silence_transformers():
        try:
            return _export_towers(name)
        except ModelError:
            raise
        except Exception as error:  # hubs and model families use custom exception types
            raise ModelError(f"Can't export the encoder {name}: {summarize_error(error)}") from error


def _export_towers(name: str) -> Towers:
    import transformers

    options = load_processor_options(name)
    config: Any = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if not (hasattr(config, "text_config") and hasattr(config, "vision_config")):
        raise ModelError(f"{name} isn't an image–text model of SigLIP's or CLIP's family.")
    if not {"scale", "size"} <= options.keys():
        raise ModelError(f"The encoder {name} has no preprocessor_config.json with a fixed size and normalization.")
    model = load_pretrained(transformers.AutoModel, name, attn_implementation="eager").eval()
    tokenizer, pad_id = _load_tokenizer(name, config)
    encodings = tokenizer.encode_batch(list(_PROBE_TEXTS))
    token_ids = torch.tensor([encoding.ids for encoding in encodings])
    # SigLIP was trained on padded texts without a mask, and pools the last position.
    mask = None if _is_siglip(config) else torch.tensor([encoding.attention_mask for encoding in encodings])
    pixels = make_probe_input(torch.zeros(2, 3, *options["size"]), options)
    with torch.no_grad():
        expected = model(input_ids=token_ids, attention_mask=mask, pixel_values=pixels)
    image_module = _select_tower([_Tower(model, "get_image_features")], pixels, expected.get("image_embeds"), name)
    # A causal tower needs no mask, and its padding may equal the end token, which a mask by ID would hide.
    candidates = [_Tower(model, "get_text_features", token_id) for token_id in (None, pad_id)]
    text_module = _select_tower(candidates, token_ids, expected.get("text_embeds"), name)
    # The inputs are already crops, so they must not be cropped again.
    image_tower = export_module(image_module, options | {"resize": "stretch", "crop_pct": 1}, {})
    with silence_exporter():
        text_tower = to_onnx(text_module, token_ids[:2], ["text_vector"], optimize=True)
    if reason := verify_export(text_module, text_tower, token_ids):
        raise ModelError(f"The text tower of {name} can't be verified: {reason}.")
    ClearMetadataAndDocStringPass()(text_tower)  # node metadata contains stack traces
    return Towers(image_tower, text_tower, tokenizer)


def _select_tower(candidates: list[_Tower], inputs: torch.Tensor, expected: torch.Tensor | None, name: str) -> _Tower:
    """Return the first of `candidates` that maps `inputs` to the model's own embeddings `expected`."""
    for tower in candidates:
        with torch.no_grad():
            actual = tower(inputs)
        if expected is not None and actual.shape == expected.shape and actual.ndim == 2:
            distances = (normalize(actual) - normalize(expected)).norm(dim=1)
            if distances.max() <= _MAX_DISTANCE:
                return tower
    raise ModelError(
        f"The encoder {name} is not supported: its {candidates[0].method} doesn't give the embeddings with which it "
        "compares images and texts. Use a model of SigLIP's or CLIP's family."
    )


def _is_siglip(config: Any) -> bool:
    return config.model_type.startswith("siglip")


def _load_tokenizer(name: str, config: Any) -> tuple[Tokenizer, int]:
    """Return the tokenizer of model `name`, which pads to a fixed length, and the ID of its padding token."""
    from transformers.utils.hub import cached_file

    tokenizer = Tokenizer.from_file(cached_file(name, "tokenizer.json") or "")
    pad_token = json.loads(Path(cached_file(name, "tokenizer_config.json") or "").read_bytes())["pad_token"]
    pad_token = pad_token["content"] if isinstance(pad_token, dict) else pad_token
    token_count = config.text_config.max_position_embeddings
    token_count = token_count if _is_siglip(config) else min(token_count, _MAX_TOKEN_COUNT)
    if (pad_id := tokenizer.token_to_id(pad_token)) is None:
        raise ModelError(f"The tokenizer of {name} lacks its padding token {pad_token!r}.")
    tokenizer.enable_truncation(token_count)
    tokenizer.enable_padding(pad_id=pad_id, pad_token=pad_token, length=token_count)
    return tokenizer, pad_id
