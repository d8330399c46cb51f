"""An image–text encoder with fixed weights: magenta matches "watermark", and other words embed randomly."""

import json

import numpy as np
import onnx
from support.graphs import parse_model
from tokenizers import Tokenizer, models, pre_tokenizers

from conceptrt.engine.naming.vocabulary import load_general_words
from conceptrt.export.metadata import Metadata

WIDTH, LENGTH = 32, 12


def write_encoder(directory):
    """Write the encoder to `directory`. Magenta embeds on axis 0; other images on axis 1, far from every word."""
    directory.mkdir()
    image_tower = parse_model(
        """image (float[N,3,16,16] x) => (float[N,32] y) {
            excess = Conv(x, magenta, threshold)
            detected = Relu(excess)
            pooled = GlobalAveragePool(detected)
            flat = Flatten(pooled)
            y = Gemm(flat, axes, bias)
        }""",
        magenta=np.float32([1, -2, 1]).reshape(1, 3, 1, 1),
        threshold=np.float32([-0.9]),
        axes=10 * np.eye(1, WIDTH, dtype=np.float32),
        bias=np.eye(WIDTH, dtype=np.float32)[1],
    )
    onnx.helper.set_model_props(image_tower, Metadata({"scale": 1 / 255}).to_properties())
    onnx.save(image_tower, directory / "image.onnx")
    pre_tokenizer = pre_tokenizers.Whitespace()
    words = {
        token_text for word in load_general_words() for token_text, _ in pre_tokenizer.pre_tokenize_str(word.lower())
    }
    tokens = ["[pad]", "watermark", "stempel", *sorted(words - {"watermark", "a", "photo", "of", "."})]
    tokenizer = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, "[pad]"))
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.enable_padding(length=LENGTH)
    tokenizer.save(str(directory / "tokenizer.json"))
    embeddings = np.random.default_rng(0).uniform(-1, 1, (len(tokens), WIDTH)).astype(np.float32)
    embeddings[:, 1] = np.sign(embeddings[:, 1])
    embeddings[0], embeddings[1:3] = 0, np.eye(WIDTH)[0]
    text_tower = parse_model(
        """text (int64[N,12] ids) => (float[N,32] text_vector) {
            rows = Gather(embeddings, ids)
            text_vector = ReduceSum<keepdims=0>(rows, axis)
        }""",
        embeddings=embeddings,
        axis=np.array([1]),
    )
    onnx.save(text_tower, directory / "text.onnx")
    fields = {"conceptrt encoder": 1, "name": "wired", "revision": None, "sha256": "wired"}
    (directory / "encoder.json").write_text(json.dumps(fields))
    return directory
