"""Exported SigLIP and CLIP encoders match transformers."""

import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from support.demo import TAINTED_MODEL_PATH
from support.encoder import write_encoder
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from conceptrt.engine.context.pipeline_context import PipelineContext
from conceptrt.engine.metrics.similarity import normalize_rows
from conceptrt.engine.naming.encoder import Encoder
from conceptrt.export import InputError, ModelError, export_encoder
from conceptrt.export.encoders import open_encoder
from conceptrt.export.importers import towers

TOKENS = ["<pad>", "a", "b", "red", "boat", "<end>"]


def save_tiny_encoder(family, directory):
    torch.manual_seed(0)
    shape = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
    special_tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 5}
    config = getattr(transformers, f"{family}Config")(
        text_config=shape | special_tokens | {"vocab_size": len(TOKENS), "max_position_embeddings": 8},
        vision_config=shape | {"image_size": 32, "patch_size": 8},
    )
    model = getattr(transformers, f"{family}Model")(config).eval()
    model.save_pretrained(directory)
    tokenizer = Tokenizer(models.WordLevel({token: index for index, token in enumerate(TOKENS)}, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(single="$A <end>", special_tokens=[("<end>", 5)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(directory)
    transformers.SiglipImageProcessor(
        size={"height": 32, "width": 32}, resample=Image.Resampling.BILINEAR
    ).save_pretrained(directory)
    return model


@pytest.mark.parametrize("family", ["Siglip", "CLIP", "ChineseCLIP"])
def test_copied_export_matches_transformers(family, tmp_path):
    model = save_tiny_encoder(family, tmp_path / "source")
    export_encoder(tmp_path / "source", tmp_path / "exported").rename(tmp_path / "copied")
    images = np.random.default_rng(0).integers(0, 256, (3, 20, 24, 3), np.uint8)
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path / "source")
    token_ids = torch.tensor([[1, 3, 4, 5, 0, 0, 0, 0], [4, 5, 0, 0, 0, 0, 0, 0]])
    with torch.no_grad():
        expected = model(
            input_ids=token_ids,
            attention_mask=None if family == "Siglip" else (token_ids != 0).long(),
            pixel_values=processor(list(images), return_tensors="pt")["pixel_values"],
        )
    encoder = Encoder(
        PipelineContext("test", TAINTED_MODEL_PATH, {"cache_dir": None}), open_encoder(tmp_path / "copied", None)
    )
    np.testing.assert_allclose(
        encoder.embed_texts(["a Red boat", "boat"]), normalize_rows(expected.text_embeds.numpy()), atol=1e-5
    )
    quantized = encoder.embed_texts(["a red boat", "boat"] * 20)[:2], encoder.embed_images(list(images))
    for actual, reference in zip(quantized, (expected.text_embeds, expected.image_embeds), strict=True):
        assert np.vecdot(actual, reference.numpy()).min() > 0.999


def test_model_without_text_tower_is_rejected(tmp_path):
    transformers.ViTConfig().save_pretrained(tmp_path / "vit")
    with pytest.raises(ModelError, match="isn't an image–text model"):
        export_encoder(tmp_path / "vit", tmp_path / "out")


def test_variable_resolution_encoder_is_rejected(tmp_path):
    transformers.Siglip2Config().save_pretrained(tmp_path / "naflex")
    transformers.Siglip2ImageProcessor(max_num_patches=16).save_pretrained(tmp_path / "naflex")
    with pytest.raises(ModelError, match="variable-resolution models are not supported"):
        export_encoder(tmp_path / "naflex", tmp_path / "out")


def test_tower_that_differs_from_the_model_is_rejected(tmp_path, monkeypatch):
    save_tiny_encoder("CLIP", tmp_path / "source")
    monkeypatch.setattr(towers._Tower, "forward", lambda _, inputs: torch.ones(len(inputs), 512))
    with pytest.raises(ModelError, match="get_image_features doesn't give the embeddings"):
        export_encoder(tmp_path / "source", tmp_path / "out")


def test_bert_encoder_without_version_is_rejected(tmp_path):
    directory = write_encoder(tmp_path / "encoder")
    assert open_encoder(directory, None).name == "wired"
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.save(str(directory / "tokenizer.json"))
    with pytest.raises(ModelError, match="omitted the attention mask"):
        open_encoder(directory, None)
    manifest = directory / "encoder.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": "0.4.0"}))
    assert open_encoder(directory, None).name == "wired"


def test_unrelated_file_is_not_overwritten(tmp_path):
    transformers.ViTConfig().save_pretrained(tmp_path / "vit")
    (tmp_path / "text.onnx").write_text("user data")
    with pytest.raises(InputError, match="isn't replaced"):
        export_encoder(tmp_path / "vit", tmp_path)
