"""A single pass over unedited images, shared by all the stages of a run that need them."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice, starmap
from typing import NamedTuple

import numpy as np

from ...export import Layer
from ...export.errors import ModelError
from ..context.run_context import RunContext
from ..data.decoding import DecodedImage
from ..data.image_record import ImageRecord
from ..runtime.batching import Outputs
from ..runtime.saliency import list_factors, stream_saliency

_MAX_CACHE_BYTES = 2**30


class ImageFeatures(NamedTuple):
    """An image's logits, shape (class_count,), and its (channels, h, w) feature map by layer name."""

    logits: np.ndarray
    feature_maps: dict[str, np.ndarray]
    dense_outputs: Outputs | None = None
    """A detector's or segmenter's, from a pass with saliency. They are too large to cache."""


class WholeImagePass:
    """One graph for the logits, feature maps and saliency of whole images, with a cache for reserved images.

    Every image goes through the same graph, so its features don't depend on which stage reads it first.
    `saliency_methods` maps layer names to the methods of `stream_saliency`.
    `quick_start` is as in `Runner.stream`.
    """

    def __init__(
        self,
        context: RunContext,
        layers: Sequence[Layer],
        saliency_methods: Mapping[str, str] | None = None,
        quick_start: bool = False,
    ) -> None:
        self._context, self._layers, self._quick_start = context, layers, quick_start
        self._saliency_methods = saliency_methods or {}
        factors = chain.from_iterable(starmap(list_factors, self._saliency_methods.items()))
        self._dense_names = context.model.network.dense_outputs if saliency_methods else ()
        self._outputs = sorted({"logits", *self._dense_names, *(f"activation:{x.name}" for x in layers), *factors})
        self.decoded_images: dict[ImageRecord, DecodedImage] = {}
        self._features: dict[str, ImageFeatures] = {}
        self._reserved_digests: set[str] = set()
        feature_bytes = 4 * sum(layer.channel_count * math.prod(layer.grid) for layer in layers)
        self._capacity = _MAX_CACHE_BYTES // (feature_bytes + 3 * math.prod(context.model.preprocessing.size))

    def warm_up(self) -> None:
        """Open the session in the background."""
        self._context.model.warm_up(self._outputs, use_target_seed=True, quick_start=self._quick_start)

    def reserve_images(self, images: Iterable[ImageRecord]) -> None:
        """Cache `images` once they have been read, in the order given, for as long as the cache has room."""
        digests = dict.fromkeys(image.digest for image in images if image.digest not in self._reserved_digests)
        self._reserved_digests.update(islice(digests, self._capacity - len(self._reserved_digests)))

    def clear_cache(self) -> None:
        self.decoded_images, self._features, self._reserved_digests = {}, {}, set()

    def stream_saliency(self, images: Iterable[DecodedImage]) -> Iterator[tuple[DecodedImage, ImageFeatures, Outputs]]:
        """Yield each image, its features and its outputs, with `saliency:LAYER` for its labeled class."""
        return self._run_graph(images, self._saliency_methods)

    def stream_features(self, images: Sequence[DecodedImage]) -> Iterator[ImageFeatures]:
        """Yield the features of each image, from the cache where possible."""
        cached = [self._features.get(image.record.digest) for image in images]
        computed = self.stream_images(image for image, features in zip(images, cached, strict=True) if not features)
        return (features or next(computed)[1] for features in cached)

    def stream_images(self, images: Iterable[DecodedImage]) -> Iterator[tuple[DecodedImage, ImageFeatures]]:
        """Yield each image with its features, computed anew."""
        methods = {name: method for name, method in self._saliency_methods.items() if list_factors(name, method)}
        return ((image, features) for image, features, _ in self._run_graph(images, methods))

    def _run_graph(
        self, images: Iterable[DecodedImage], methods: Mapping[str, str]
    ) -> Iterator[tuple[DecodedImage, ImageFeatures, Outputs]]:
        for image, outputs in stream_saliency(
            self._context.model,
            images,
            methods,
            lambda image: image.pixels,
            lambda image: -1 if image.record.class_index is None else image.record.class_index,
            outputs=self._outputs,
            use_target_seed=True,
            seed=self._context.seed,
            quick_start=self._quick_start,
        ):
            feature_maps = {
                layer.name: check_finite(layer.to_feature_map(outputs[f"activation:{layer.name}"][None])[0], layer)
                for layer in self._layers
            }
            features = ImageFeatures(outputs["logits"], feature_maps)
            if image.record.digest in self._reserved_digests:
                self._features[image.record.digest], self.decoded_images[image.record] = features, image
            yield image, features._replace(dense_outputs={name: outputs[name] for name in self._dense_names}), outputs


def check_finite(values: np.ndarray, layer: Layer) -> np.ndarray:
    """Return `values`, computed at `layer`; raise `ModelError` if any is NaN or infinite."""
    if not np.isfinite(values).all():
        raise ModelError(f"{layer.name} holds values that aren't finite. Check the weights, `scale` and `std`.")
    return values
