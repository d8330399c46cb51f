"""Run an image–text model on a device, to embed images and texts as unit vectors."""

import contextlib
import functools
import hashlib
import io
import os
from collections.abc import Callable, Sequence
from itertools import batched
from pathlib import Path

import numpy as np
import onnx_ir as ir
from PIL import Image
from tokenizers import Tokenizer

from ...export import Network, load_network
from ...export.encoders import DEFAULT_ENCODER, EncoderFiles, open_encoder
from ...export.errors import ModelError
from ...export.files import atomic_write
from ...export.passes.row_int8 import quantize_matmuls
from ...export.storage import read_model, serialize_model
from ..context.run_context import RunContext
from ..metrics.similarity import normalize_rows
from ..results.result import StoredResult
from ..runtime.batching import Batcher
from ..runtime.ops.int8_probe import get_max_int8_weight
from ..runtime.session import Session
from ..runtime.threads import map_parallel

EncoderSource = str | os.PathLike[str]

_CACHE_VERSION = 2  # increment when a change here makes cached embeddings stale
_TEXT_BATCH_SIZE = 8
_BULK_TEXT_THRESHOLD = 32  # fewer texts don't justify quantizing the weights or writing a cache file


def resolve_encoder(result: StoredResult | None, source: EncoderSource | None, context: RunContext) -> EncoderFiles:
    """Open the encoder `source`, by default the one that named `result`, or else `DEFAULT_ENCODER`."""
    if source is None and result is not None and result.naming:
        source = result.naming.encoder_path or result.naming.encoder
    return open_encoder(source or DEFAULT_ENCODER, context.shared_dir)


class Encoder:
    """An image–text encoder whose towers load lazily. On a CPU, matrix products are quantized to int8."""

    def __init__(self, context: RunContext, files: EncoderFiles) -> None:
        self.files, self._context, self._device = files, context, context.model.device

    def embed_images(self, images: Sequence[np.ndarray]) -> np.ndarray:
        """Return unit embeddings, shape (image_count, embedding_size), of RGB uint8 `images` of any size."""
        preprocessing = self._image_network.preprocessing
        height, width = preprocessing.size
        resample = Image.Resampling[preprocessing.interpolation.upper()]

        def resize_image(pixels: np.ndarray) -> np.ndarray:
            return np.asarray(Image.fromarray(pixels).resize((width, height), resample))

        results = self._image_batcher.stream_outputs(images, resize_image, lambda _: -1, "uint8")
        tracked = self._context.track_items("looking at examples", results, total=len(images))
        return normalize_rows(np.array([outputs["logits"] for _, outputs in tracked]))

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Return unit embeddings, shape (text_count, embedding_size), of `texts`. Long lists are cached."""
        if len(texts) < _BULK_TEXT_THRESHOLD:
            return self._run_text_tower(texts)
        return self.get_or_compute_embeddings(texts, lambda: self._run_text_tower(texts))

    def get_or_compute_embeddings(
        self, inputs: Sequence[str] | Sequence[np.ndarray], compute: Callable[[], np.ndarray]
    ) -> np.ndarray:
        """Return the cached embeddings of `inputs`, or else call `compute` and cache its result."""
        if (cache_directory := self._context.shared_dir) is None:
            return compute()
        key = hashlib.sha256(f"{_CACHE_VERSION} {self.files.sha256} {self._device.is_cuda}".encode())
        for item in inputs:
            key.update(ascii(item).encode() if isinstance(item, str) else item.tobytes())
        cache_path = Path(cache_directory, "words", f"{key.hexdigest()[:32]}.npy")
        with contextlib.suppress(OSError, ValueError, EOFError):
            return np.load(cache_path)
        embeddings = compute()
        np.save(buffer := io.BytesIO(), embeddings)
        with contextlib.suppress(OSError):  # a cache that can't be written only costs time
            atomic_write(cache_path, buffer.getvalue())
        return embeddings

    def _run_text_tower(self, texts: Sequence[str]) -> np.ndarray:
        _, tower_path, tokenizer_path = self.files.paths
        try:
            tokenizer = Tokenizer.from_file(str(tokenizer_path))
        except Exception as error:  # tokenizers raises no more specific exception type
            raise ModelError(f"{tokenizer_path} is damaged: {error}") from error
        session = self._create_session(read_model(tower_path)[0], quantize=len(texts) >= _BULK_TEXT_THRESHOLD)

        def embed_batch(batch: Sequence[str]) -> np.ndarray:
            # SigLIP 2 was trained on lowercase text, but its tokenizer preserves case.
            token_ids = np.array([tokenizer.encode(text.lower()).ids for text in batch], np.int64)
            return session.run({session.input_names[0]: token_ids})["text_vector"]

        batches = list(batched(texts, _TEXT_BATCH_SIZE, strict=False))
        results = self._context.track_items("reading words", map_parallel(embed_batch, batches), total=len(batches))
        return normalize_rows(np.concatenate(list(results)))

    @functools.cached_property
    def _image_network(self) -> Network:
        return load_network(self.files.paths[0], cache_dir=None)

    @functools.cached_property
    def _image_batcher(self) -> Batcher:
        session = self._create_session(self._image_network.build_model(["logits"]), quantize=True)
        return Batcher(session, self._device, self._image_network.preprocessing.size)

    def _create_session(self, model: ir.Model, quantize: bool) -> Session:
        if quantize and not self._device.is_cuda:
            quantize_matmuls(model, get_max_int8_weight())
        return Session(serialize_model(model), self._device)
