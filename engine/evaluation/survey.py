"""The streaming pass over all images, which keeps a few numbers for each."""

import array
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice

import numpy as np

from ...export import Layer
from ...export.errors import ModelError
from ..context.pipeline_context import PipelineContext
from ..data.decoding import DecodedImage
from ..data.image_record import ImageRecord
from ..features.sharding import exchange_shards
from ..features.whole_images import ImageFeatures, WholeImagePass
from ..runtime.threads import map_parallel
from .attributes import ATTRIBUTE_NAMES, compute_attributes
from .dictionary import ConceptDictionary

_MAX_FITTING_IMAGES = 1024
_MAX_FITTING_BYTES = 400 * 2**20


@dataclass(frozen=True)
class Survey:
    """Each array has a row for each of `records`. The first `fitting_count` of them fitted `dictionary`."""

    records: list[ImageRecord]
    class_indices: np.ndarray
    group_ids: np.ndarray
    predictions: np.ndarray
    scores: np.ndarray
    """Each image's target score for its labeled class."""
    attributes: np.ndarray
    concept_scores: np.ndarray
    """The output of `dictionary.transform`."""
    dictionary: ConceptDictionary
    fitting_count: int

    @property
    def is_error(self) -> np.ndarray:
        return self.predictions != self.class_indices

    def select_rows(self, rows: np.ndarray, *outcomes: np.ndarray) -> Survey:
        """Return the survey of the ascending `rows`. Any `outcomes` replace the classes, predictions and scores."""
        class_indices, predictions, scores = outcomes or (
            x[rows] for x in (self.class_indices, self.predictions, self.scores)
        )
        return Survey(
            [self.records[row] for row in rows.tolist()],
            class_indices,
            self.group_ids[rows],
            predictions,
            scores,
            self.attributes[rows],
            self.concept_scores[rows],
            self.dictionary,
            int(np.count_nonzero(rows < self.fitting_count)),
        )

    def select_one_per_group(self, rows: np.ndarray) -> np.ndarray:
        """Return the first of `rows` from each group, in their order."""
        return rows[np.sort(np.unique(self.group_ids[rows], return_index=True)[1])]

    def get_image_size(self, row: int) -> tuple[int, int]:
        """Return the original height and width of the image at `row`."""
        shorter_side, aspect_ratio = self.attributes[row, :2].tolist()
        return round(shorter_side / min(aspect_ratio, 1)), round(shorter_side * max(aspect_ratio, 1))


def survey_images(
    context: PipelineContext,
    layer: Layer,
    stream: Iterable[tuple[DecodedImage, ImageFeatures]],
    shardable_images: Sequence[ImageRecord] = (),
) -> Survey:
    """Summarize each labeled image of `stream`, which is in order of digest and class, at `layer`.

    A batch's workers may summarize `shardable_images` instead. See `features.sharding`.
    """
    stream, map_bytes = iter(stream), 4 * layer.channel_count * math.prod(layer.grid)
    head = list(islice(stream, min(max(_MAX_FITTING_BYTES // map_bytes, 16), _MAX_FITTING_IMAGES)))
    if not head:
        raise context.images.make_unreadable_error()

    def fit_dictionary() -> ConceptDictionary:
        with context.track_stage("fitting the dictionary"):
            maps = [features.feature_maps[layer.name] for _, features in head]
            return ConceptDictionary.fit(maps, context.create_rng("dictionary"), context.model.device)

    fitting_count, fitting_records = len(head), {image.record for image, _ in head}
    remaining_images = [image for image in shardable_images if image not in fitting_records]
    dictionary, shards = exchange_shards(context, fit_dictionary, partial(_summarize_shard, layer), remaining_images)
    stream = chain((head.pop(0) for _ in range(fitting_count)), stream)
    records, values = _summarize_images(context, layer, dictionary, stream)
    for shard_records, shard_values in shards:
        records += shard_records
        values += shard_values
    table = np.frombuffer(values, np.float32).reshape(len(records), -1)
    if shards:
        order = sorted(range(len(records)), key=lambda row: (records[row].digest, records[row].class_index))
        records, table = [records[row] for row in order], table[order]
    return Survey(
        records,
        np.array([record.class_index or 0 for record in records]),
        np.unique([record.group_id for record in records], return_inverse=True)[1],
        table[:, 0].astype(int),
        table[:, 1],
        *np.hsplit(table[:, 2:], [len(ATTRIBUTE_NAMES)]),
        dictionary=dictionary,
        fitting_count=fitting_count,
    )


def _summarize_shard(
    layer: Layer, context: PipelineContext, dictionary: ConceptDictionary, images: Sequence[ImageRecord]
) -> tuple[list[ImageRecord], array.array[float]]:
    stream = WholeImagePass(context, [layer]).stream_images(context.images.decode_images(images))
    return _summarize_images(context, layer, dictionary, context.track_items("evaluating", stream, total=len(images)))


def _summarize_images(
    context: PipelineContext,
    layer: Layer,
    dictionary: ConceptDictionary,
    stream: Iterable[tuple[DecodedImage, ImageFeatures]],
) -> tuple[list[ImageRecord], array.array[float]]:
    """Return the records of `stream`, and their concatenated rows. A row must depend on no other image."""

    def summarize_image(item: tuple[DecodedImage, ImageFeatures]) -> tuple[ImageRecord, np.ndarray]:
        image, (logits, feature_maps, _) = item
        if not np.isfinite(logits).all():
            raise ModelError("The model's logits aren't finite numbers. Check its weights, `scale` and `std`.")
        target = context.model.get_target(image.record.class_index or 0)
        outcome = [target.predict_class(logits), target.compute_score(logits), *compute_attributes(image)]
        return image.record, np.concatenate([outcome, dictionary.transform(feature_maps[layer.name])], dtype=np.float32)

    records, values = [], array.array("f")
    for record, row in map_parallel(summarize_image, stream):
        records.append(record)
        values.frombytes(row.data.cast("B"))
    return records, values
