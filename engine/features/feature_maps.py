"""A layer's feature maps for whole images."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ...export import Layer
from ..context.run_context import RunContext
from ..data.decoding import DecodedImage
from ..runtime.runner import list_layer_outputs
from .whole_images import ImageFeatures, WholeImagePass, check_finite

BASELINE_IMAGE_COUNT = 32  # images that represent everything outside the class

_MAX_CACHE_BYTES = 200 * 2**20


class FeatureMapReader:
    """One class's view of `image_pass`.

    It caches the first images, which concept discovery, attribution and neuron analysis all read.
    """

    def __init__(self, context: RunContext, layer: Layer, image_pass: WholeImagePass | None = None) -> None:
        self.context, self.layer = context, layer
        self.image_pass = image_pass or WholeImagePass(context, [layer])
        self._cache: dict[str, ImageFeatures] = {}
        self._capacity = _MAX_CACHE_BYTES // (4 * layer.channel_count * math.prod(layer.grid))

    def compute_feature_maps(self, pixels: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield a (channels, h, w) feature map for each image in `pixels`, bypassing the cache."""
        layer, output_names = self.layer, list_layer_outputs(self.layer)
        stream = self.context.model.stream_outputs(pixels, output_names, quick_start=True)
        return (check_finite(layer.to_feature_map(outputs[output_names[0]][None])[0], layer) for _, outputs in stream)

    def stream_feature_maps(self, images: Sequence[DecodedImage], stage: tuple[str, str]) -> Iterator[np.ndarray]:
        """Yield a (channels, h, w) feature map for each of `images`, from the cache where possible."""
        return (features.feature_maps[self.layer.name] for features in self._stream_features(images, stage))

    def get_logits(self, images: Sequence[DecodedImage], stage: tuple[str, str]) -> np.ndarray:
        """Return the logits of `images`, shape (image_count, class_count)."""
        return np.array([features.logits for features in self._stream_features(images, stage)])

    def _stream_features(self, images: Sequence[DecodedImage], stage: tuple[str, str]) -> Iterator[ImageFeatures]:
        cached = [self._cache.get(image.record.digest) for image in images]
        pairs = list(zip(images, cached, strict=True))
        computed = self.image_pass.stream_features([image for image, features in pairs if not features])
        for image, features in self.context.track_items(stage[0], pairs, stage[1]):
            features = features or next(computed)
            if image.record.digest and len(self._cache) < self._capacity:
                self._cache[image.record.digest] = features
            yield features
