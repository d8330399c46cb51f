"""Bounded sampling of activations from HINT's responsible regions, where an image's class is salient."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from ...export import Layer
from ...export.errors import InputError, ModelError
from ...kernels.aggregation import aggregate_saliency
from ..context.pipeline_context import PipelineContext
from ..data.decoding import DecodedImage
from ..data.image_record import ImageRecord
from ..features.whole_images import ImageFeatures, WholeImagePass
from .association import ActivationDataset

MAX_NEURONS = 4096

_TARGET_ROW_COUNT = 32_768
_MIN_ROWS_PER_IMAGE, _MAX_ROWS_PER_IMAGE = 2, 96
_SALIENCY_THRESHOLD = 0.5


def check_layer(layer: Layer) -> None:
    """Raise `InputError` if `layer` has a 1×1 feature map or more than `MAX_NEURONS` channels."""
    if layer.grid == (1, 1):
        raise InputError(f"Layer {layer.name!r} has no grid, so it has no regions. Choose an earlier layer.")
    if layer.channel_count > MAX_NEURONS:
        raise InputError(f"Layer {layer.name!r} has {layer.channel_count} neurons; the limit is {MAX_NEURONS}.")


def compute_saliency_map(layer: Layer, saliency: NDArray[np.floating], aggregation: str) -> NDArray[np.float64]:
    """Aggregate one image's `saliency` to shape (h, w), from 0 at its minimum to 1 at its 99th percentile."""
    magnitude = aggregate_saliency(layer.to_feature_map(saliency[None])[0], aggregation)
    if not np.isfinite(magnitude).all():
        raise ModelError(f"The gradients at {layer.name!r} aren't finite. Check the weights, `scale` and `std`.")
    low, high = magnitude.min(), np.percentile(magnitude, 99)
    if high - low <= 1e-5 * abs(high):  # under 1% of the positions exceed the minimum, possibly none
        high = magnitude.max()
    if high - low <= 1e-5 * abs(high):
        return np.zeros_like(magnitude)
    return np.minimum((magnitude - low) / (high - low), 1)


class SalientActivationSampler:
    """Collects an equal quota of rows per image: up to half from its salient region, half from the rest."""

    def __init__(self, layer: Layer, max_images: int) -> None:
        self.layer = layer
        self.images: list[ImageRecord] = []
        self._rows_per_region = min(max(_TARGET_ROW_COUNT // max_images, _MIN_ROWS_PER_IMAGE), _MAX_ROWS_PER_IMAGE) // 2
        max_rows = max_images * min(2 * self._rows_per_region, layer.grid[0] * layer.grid[1])
        self._vectors = np.empty((max_rows, layer.channel_count), np.float32)
        self._image_indices, self._is_salient = np.empty(max_rows, np.intp), np.empty(max_rows, bool)
        self._row_count = 0
        self._salient_fraction_sum = 0.0

    @property
    def image_indices(self) -> NDArray[np.intp]:
        """Each row's index into `images`, shape (row_count,)."""
        return self._image_indices[: self._row_count]

    @property
    def salient_fraction(self) -> float:
        """The mean fraction of an image's positions that are in its salient region."""
        return self._salient_fraction_sum / max(len(self.images), 1)

    def add_image(self, image: ImageRecord, feature_map: NDArray[np.floating], saliency: NDArray[np.floating]) -> None:
        """Sample rows of `feature_map` (channel_count, h, w). The region is where `saliency` (h, w) > 0.5."""
        # Rows are evenly spaced by saliency rank, not random, so that the probes don't depend on the seed.
        order = np.argsort(saliency, axis=None, kind="stable")
        background, salient = np.split(order, [np.count_nonzero(saliency <= _SALIENCY_THRESHOLD)])
        self._salient_fraction_sum += len(salient) / len(order)
        # An image without a salient region has no reliable background either.
        for positions, is_salient in ((salient, True), (background, False)) if len(salient) else ():
            count = min(self._rows_per_region, len(positions))
            sample = positions[(2 * np.arange(count) + 1) * len(positions) // max(2 * count, 1)]
            rows = slice(self._row_count, self._row_count + count)
            self._vectors[rows] = feature_map[:, *np.unravel_index(sample, saliency.shape)].T
            self._image_indices[rows], self._is_salient[rows] = len(self.images), is_salient
            self._row_count += count
        self.images.append(image)

    def build_dataset(self, concept_classes: Iterable[Iterable[int]]) -> ActivationDataset:
        """Return a dataset with a concept for each set of class indices in `concept_classes`.

        A row is positive if it is salient and its image's class is in the set.
        """
        row_classes = np.array([image.class_index for image in self.images])[self.image_indices]
        positives = np.column_stack([np.isin(row_classes, list(classes)) for classes in concept_classes])
        groups = np.unique([image.group_id for image in self.images], return_inverse=True)[1][self.image_indices]
        is_salient = self._is_salient[: self._row_count]
        return ActivationDataset(self._vectors[: self._row_count], positives & is_salient[:, None], groups, is_salient)


def stream_salient_activations(
    context: PipelineContext,
    image_pass: WholeImagePass,
    images: Sequence[ImageRecord],
    samplers: Sequence[SalientActivationSampler],
    methods: Mapping[Layer, str],
    aggregation: str,
) -> Iterator[tuple[DecodedImage, ImageFeatures]]:
    """Fill each layer's sampler from the labeled `images`, and yield each of those with its features."""
    for image, features, outputs in image_pass.stream_saliency(context.images.decode_images(images)):
        for sampler in samplers:
            saliency = compute_saliency_map(sampler.layer, outputs[f"saliency:{sampler.layer.name}"], aggregation)
            sampler.add_image(image.record, features.feature_maps[sampler.layer.name], saliency)
        yield image, features
    for sampler in samplers:
        if not sampler.images:
            raise context.images.make_unreadable_error()
        if not len(sampler.image_indices):
            raise InputError(
                f"The {methods[sampler.layer]} saliency at {sampler.layer.name!r} is the same at every "
                "position, as a gradient is before a linear head. Use gradient-x-activation, or an earlier "
                "layer."
            )
