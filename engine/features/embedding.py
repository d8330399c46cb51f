"""Activations and gradients of images and segment patches at a layer."""

import copy
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, cast

import numpy as np

from ...export import Layer
from ...export.errors import ModelError
from ..context.pipeline_context import PipelineContext
from ..data.decoding import DecodedImage
from ..results.settings import TcavSettings
from ..runtime.batching import Batch
from ..runtime.quantization import open_quantized_batchers
from ..runtime.runner import list_layer_outputs
from ..runtime.threads import map_parallel
from ..runtime.vector_table import VectorTable
from .feature_maps import FeatureMapReader
from .patches import PatchRenderer
from .segmentation import Segment, segment_image
from .whole_images import WholeImagePass, check_finite

Example = DecodedImage | Segment

_MAX_LABEL_MAPS_PER_UPLOAD = 128
_SEGMENT_COUNT_MULTIPLE = 64  # uploads hold a multiple of this, so that GPU batches need no padding
_CONSTANT_GRADIENT_THRESHOLD = 1 - 2e-5  # mean cosine between gradients


@dataclass(frozen=True)
class EmbeddedExamples:
    """Examples at a layer, one row per example.

    `table` holds the flattened activations, `spatial_means` has shape (example_count, channels), and
    `group_ids` identifies each example's source image or its group.
    """

    table: VectorTable
    spatial_means: np.ndarray
    group_ids: np.ndarray


@dataclass(frozen=True)
class ClassGradients:
    """The unit-norm gradient of a class's logit, one row per image. `is_constant` if all rows are equal."""

    class_index: int
    table: VectorTable
    is_constant: bool


class Embedder:
    """Computes all examples' activations at one layer in the same precision, so that they are comparable.

    The `calibration` examples determine the precision, which must also be accurate on each group of `probes`.
    Neither is consumed if only fp32 is possible. `precision_id` identifies the resulting arithmetic.
    Whole images, for regions and neurons, go through `reader`, which always uses fp32.
    """

    def __init__(
        self,
        context: PipelineContext,
        layer: Layer,
        settings: TcavSettings,
        calibration: Iterable[Example],
        probes: Iterable[Iterable[Example]] = (),
    ) -> None:
        self.context, self.layer, self._settings = context, layer, settings
        self.reader = FeatureMapReader(context, layer)
        self._full_output, self._mean_output = list_layer_outputs(layer)
        # Dot products don't depend on the layout, so tables store tensors as they are, minus extra tokens.
        self._first_column = layer.layout.first_token * layer.channel_count
        with context.track_stage("choosing the precision"):
            probe_pixels = (map(self._render_example, group) for group in probes)
            model, calibration_pixels = context.model, map(self._render_example, calibration)
            self._quantized = open_quantized_batchers(model, model.precision, layer, calibration_pixels, probe_pixels)
        self.precision_id = self._quantized.calibration_digest if self._quantized else "fp32"
        precision = "int8" if self._quantized else "fp32"
        context.result.settings.setdefault("precisions", {})[layer.name] = precision

    def copy_for_class(self, image_pass: WholeImagePass) -> Embedder:
        """Return a copy with a new `reader`, whose batches and rounding don't depend on other classes."""
        embedder = copy.copy(self)
        embedder.reader = FeatureMapReader(self.context, self.layer, image_pass)
        return embedder

    def embed_examples(self, examples: Iterable[Example], capacity: int, stage: tuple[str, str]) -> EmbeddedExamples:
        """Return the full activations of up to `capacity` `examples`. `stage` is (name, subject)."""
        table = self._allocate_table(capacity, self._quantized.dtype if self._quantized else "float32")
        means, group_ids = [], []
        with self.context.track_stage(*stage, total=capacity) as advance:
            for batch in self._run_batches(examples, pooled=False):
                table.extend(batch.device_outputs[self._full_output], self._first_column)
                means.append(batch.outputs[self._mean_output])
                images = (example.image if isinstance(example, Segment) else example for example in batch.items)
                group_ids += [image.record.group_id for image in images]
                advance(len(batch.items))
        return EmbeddedExamples(table, check_finite(np.concatenate(means or [[]]), self.layer), np.array(group_ids))

    def embed_segments(
        self, images: Sequence[DecodedImage], stage: tuple[str, str]
    ) -> tuple[list[list[Segment]], list[np.ndarray]]:
        """Return each image's segments, and their spatial mean activations, shape (channels, segment_count)."""
        means = []
        with self.context.track_stage(*stage, total=len(images)) as advance:
            by_image = list(map_parallel(lambda image: segment_image(image, self._settings.levels), images))
            segments = list(itertools.chain(*by_image))
            first_segments = {image_segments[0] for image_segments in by_image if image_segments}
            for batch in self._run_batches(segments, pooled=True):
                means.append(batch.outputs[self._mean_output])
                advance(len(first_segments.intersection(batch.items)))
        embeddings = np.split(check_finite(np.concatenate(means), self.layer), np.cumsum(list(map(len, by_image)))[:-1])
        return by_image, [rows.T for rows in embeddings]

    def compute_gradients(self, images: Sequence[DecodedImage], class_index: int) -> ClassGradients:
        """Return the unit-norm gradients of `class_index` for `images`; raise `ModelError` if all are 0."""
        context, layer = self.context, self.layer
        output, class_name = f"gradient:{layer.name}", context.model.classes.get_name(class_index)
        table = self._allocate_table(len(images), "float32")
        batcher = context.model.get_batcher([output], use_target_seed=True, quick_start=True)
        make_batch = batcher.create_collator(lambda image: image.pixels)
        with context.track_stage("gradients", class_name, len(images)) as advance:
            for batch in batcher.run_batches(images, make_batch, lambda _: class_index, device_outputs=[output]):
                table.extend(batch.device_outputs[output], self._first_column, normalize=True)
                advance(len(batch.items))
            gram = check_finite(table.compute_products(table), layer)
        if not gram.any():
            raise ModelError(
                f"No gradient of {class_name} reaches {layer.name} on these images. Choose another layer with `layers`."
            )
        mean_squared_norm = gram.diagonal()[gram.diagonal() > 0].mean()
        is_constant = len(table) > 1 and gram.mean() > _CONSTANT_GRADIENT_THRESHOLD * mean_squared_norm
        return ClassGradients(class_index, table, bool(is_constant))

    def _run_batches(self, examples: Iterable[Example], *, pooled: bool) -> Iterator[Batch[Any]]:
        """Yield batches of spatial means and, unless `pooled`, full activations, which stay on the device."""
        model, device_outputs = self.context.model, [] if pooled else [self._full_output]
        if self._quantized is None:
            batcher = model.get_batcher([self._mean_output, *device_outputs])
        else:
            batcher = self._quantized.pooled if pooled else self._quantized.full
        for example_type, group in itertools.groupby(examples, type):
            if example_type is not Segment:
                make_batch = batcher.create_collator(self._render_example)
                yield from batcher.run_batches(group, make_batch, device_outputs=device_outputs)
                continue
            for segments in _split_into_uploads(cast(Iterator[Segment], group)):
                renderer = PatchRenderer(segments, self._settings.fill, model.preprocessing.size, model.device)
                yield from batcher.run_batches(segments, renderer, device_outputs=device_outputs)

    def _allocate_table(self, capacity: int, dtype: Literal["float32", "uint8"]) -> VectorTable:
        context, row_length = self.context, self.layer.channel_count * math.prod(self.layer.grid)
        return VectorTable(capacity, row_length, context.model.device, context.scratch_dir, dtype)

    def _render_example(self, example: Example) -> np.ndarray:
        if isinstance(example, Segment):
            return example.render_patch(self._settings.fill, self.context.model.preprocessing.size)
        return example.pixels


def _split_into_uploads(segments: Iterator[Segment]) -> Iterator[list[Segment]]:
    """Yield consecutive chunks of `segments` whose label maps, and so images, fit in memory together."""
    chunk, label_map_ids = [], set()
    for batch in itertools.batched(segments, _SEGMENT_COUNT_MULTIPLE, strict=False):
        chunk += batch
        label_map_ids.update(id(segment.label_map) for segment in batch)
        if len(label_map_ids) >= _MAX_LABEL_MAPS_PER_UPLOAD:
            yield chunk
            chunk, label_map_ids = [], set()
    if chunk:
        yield chunk
