"""An extractor bound to a model's layer, so that it finds concepts and their masks in images."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import wait
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np

from ...kernels.upsample_argmax import upsample_argmax
from ..data.decoding import DecodedImage
from ..features.embedding import Embedder
from ..features.feature_maps import BASELINE_IMAGE_COUNT
from ..features.segmentation import Segment
from ..metrics.similarity import cluster_average_linkage, compute_cosine_matrix
from ..results.settings import DiscoverySettings
from ..runtime.threads import map_parallel, submit_task
from .ace import AceExtractor
from .extractor import ConceptExtractor, TrainingData, get_extractor_type
from .presence import MAX_CALIBRATION_IMAGES, PresenceTest
from .prototypes import crop_prototype, select_prototypes

_NEAR_DUPLICATE_THRESHOLD = 0.8  # cosine similarity

_EmbeddedSegments = tuple[list[Segment], np.ndarray]  # one image's segments, and (channels, segment_count)


@dataclass(frozen=True)
class Discovery:
    """A bank, with its masks and statistics on the discovery images. Each list has one item per concept."""

    bank: ConceptBank
    get_masks: Callable[[int], np.ndarray]
    """Return the concept masks of the discovery image at an index."""
    examples: list[list[Segment]]
    cluster_sizes: list[int]
    """The number of segments or feature-map positions in each concept's cluster, out of `point_count`."""
    image_counts: list[int]
    point_count: int
    concept_group_ids: np.ndarray
    """Each concept's ID, counted from 0, which only its near-duplicates have too."""
    presence: PresenceTest | None = None
    """None for segments, whose baseline images cost too much to embed until the test is needed."""

    def reorder_concepts(self, order: list[int]) -> Discovery:
        """Return a discovery whose concept i is this one's concept `order[i]`."""
        return replace(
            self,
            bank=replace(self.bank, extractor=self.bank.extractor.reorder_concepts(order)),
            get_masks=lambda image_index: self.get_masks(image_index)[order],
            examples=[self.examples[index] for index in order],
            cluster_sizes=[self.cluster_sizes[index] for index in order],
            image_counts=[self.image_counts[index] for index in order],
            concept_group_ids=self.concept_group_ids[order],
            presence=self.presence and PresenceTest.from_array(self.presence.to_array()[order]),
        )


@dataclass(frozen=True)
class ConceptBank(ABC):
    """One class's concepts, which the model of `embedder` can segment in any image.

    `get_presence_test` is set by `load_bank`.
    """

    embedder: Embedder
    extractor: ConceptExtractor
    get_presence_test: Callable[[], PresenceTest] | None = None

    @property
    def presence_test(self) -> PresenceTest:
        """The test of whether an image shows each concept. The first use may calibrate it."""
        assert self.get_presence_test, "the bank must come from load_bank"
        return self.get_presence_test()

    @abstractmethod
    def discover_concepts(
        self,
        images: Sequence[DecodedImage],
        baselines: Sequence[DecodedImage],
        get_segment_mean: Callable[[], np.ndarray],
        class_index: int,
    ) -> Discovery:
        """Fit the extractor on `images`. `get_segment_mean` returns the mean activation of segments of `baselines`."""

    def compute_masks(
        self, images: Sequence[DecodedImage], subject: str = "", other_banks: Sequence[ConceptBank] = ()
    ) -> list[np.ndarray]:
        """Return boolean masks of shape (concept_count, height, width) for each of `images`.

        The concepts of `other_banks`, which must have the same method, compete for the pixels. Their masks follow.
        A mask is rarely empty, even if the image doesn't show the concept: see `compute_present_masks`.
        """
        banks = [self, *other_banks]
        return list(map_parallel(lambda item: self._segment_image(banks, item), self._encode_images(images, subject)))

    def compute_present_masks(
        self, images: Sequence[DecodedImage], subject: str = "", other_banks: Sequence[ConceptBank] = ()
    ) -> list[np.ndarray]:
        """Return the masks of `compute_masks`, with only the connected parts that show their concept.

        The mask of a concept that an image doesn't show is empty.
        """
        return [present_masks for _, present_masks in self.detect_concepts(images, subject, other_banks)]

    def detect_concepts(
        self, images: Sequence[DecodedImage], subject: str = "", other_banks: Sequence[ConceptBank] = ()
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return each image's masks of `compute_masks` and of `compute_present_masks`, from one pass."""
        banks = [self, *other_banks]
        tests = [(bank, bank.presence_test) for bank in banks]

        def detect_in_image(encoding: Any) -> tuple[np.ndarray, np.ndarray]:
            masks, offset = self._segment_image(banks, encoding), 0
            present_masks = np.zeros_like(masks)
            for bank, test in tests:
                for index in np.flatnonzero(test.detect_concepts(bank._score_image(encoding))).tolist():
                    part_count, part_map = cv2.connectedComponents(masks[offset + index].view(np.uint8))
                    if part_count > 1:
                        scores = bank._score_parts(encoding, index, part_map, part_count)
                        scores[0] = -np.inf  # the background
                        is_kept = (scores > test.thresholds[index]) | (scores == scores.max())
                        present_masks[offset + index] = is_kept[part_map] & masks[offset + index]
                offset += len(test.thresholds)
            return masks, present_masks

        return list(map_parallel(detect_in_image, self._encode_images(images, subject)))

    def compute_presence_scores(self, images: Sequence[DecodedImage], subject: str = "") -> np.ndarray:
        """Return the scores that a `PresenceTest` takes, shape (image_count, concept_count)."""
        scores = list(map_parallel(self._score_image, self._encode_images(images, subject))) if images else []
        return np.reshape(scores, (len(images), len(self.extractor.directions)))

    @abstractmethod
    def render_example(self, example: Segment, get_mask: Callable[[], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return a crop of `example`, and the mask to outline. `get_mask` returns its concept's mask in its image."""

    @abstractmethod
    def _encode_images(self, images: Sequence[DecodedImage], subject: str) -> Iterable[Any]:
        """Return the encoding of each of `images` that `_segment_image` and `_score_image` take."""

    @abstractmethod
    def _segment_image(self, banks: Sequence[ConceptBank], encoding: Any) -> np.ndarray:
        """Return one image's masks of the concepts of `banks`."""

    @abstractmethod
    def _score_image(self, encoding: Any) -> np.ndarray:
        """Return how strongly one image shows each concept, shape (concept_count,)."""

    @abstractmethod
    def _score_parts(self, encoding: Any, concept_index: int, part_map: np.ndarray, part_count: int) -> np.ndarray:
        """Return one concept's score in each part of the image-sized `part_map`, shape (part_count,)."""


def create_bank(embedder: Embedder, settings: DiscoverySettings) -> ConceptBank:
    """Return a bank with an unfitted extractor of `settings.method`."""
    extractor = get_extractor_type(settings.method)(settings, embedder.context.model.device)
    return (_SegmentBank if extractor.uses_segments else _FeatureMapBank)(embedder, extractor)


class _FeatureMapBank(ConceptBank):
    """Interpolates the extractor's scores between the positions of a feature map, which partitions the image."""

    def discover_concepts(
        self,
        images: Sequence[DecodedImage],
        baselines: Sequence[DecodedImage],
        get_segment_mean: Callable[[], np.ndarray],
        class_index: int,
    ) -> Discovery:
        context, reader, extractor = self.embedder.context, self.embedder.reader, self.extractor
        class_name, geometry = context.model.classes.get_name(class_index), self.embedder.layer.geometry
        stage = "finding regions", class_name
        feature_maps = list(reader.stream_feature_maps(images, stage))
        baseline_maps = reader.stream_feature_maps(baselines[:BASELINE_IMAGE_COUNT], stage)
        data = TrainingData(
            feature_maps,
            [image.pixels for image in images],
            lambda pixels: context.track_items(stage[0], reader.compute_feature_maps(pixels), class_name, len(images)),
            np.mean([feature_map.mean(axis=(1, 2)) for feature_map in baseline_maps], axis=0),
            geometry,
        )
        with context.track_stage("clustering", class_name):
            extractor.fit(data, context.create_rng("regions", class_index))
            scores = np.array(list(map_parallel(extractor.transform, feature_maps)))
            prominence = list(map_parallel(extractor.compute_prominence, feature_maps))
            row_maps = list(map_parallel(self._assign_pixels, scores))
            concepts, concept_indices = range(len(extractor.directions)), extractor.concept_indices
            assignments = concept_indices[scores.argmax(axis=1)]
            scores = np.array(list(map(np.multiply, scores, prominence, strict=True)))
            examples = [
                select_prototypes(
                    images,
                    scores[:, concept_indices == concept].max(axis=1),
                    assignments == concept,
                    lambda index, concept=concept: (concept_indices == concept).take(row_maps[index]),
                    geometry,
                    extractor.settings.examples,
                )
                for concept in concepts
            ]
        example_images = [{example.image for example in concept_examples} for concept_examples in examples]
        presence = PresenceTest.from_scores(
            self.compute_presence_scores(baselines[:MAX_CALIBRATION_IMAGES], class_name),
            np.array(list(map_parallel(self._score_image, feature_maps))),
            np.array([[image in members for members in example_images] for image in images]),
        )
        return Discovery(
            self,
            lambda index: _build_masks(concept_indices, row_maps[index]),
            examples,
            cluster_sizes=[int(np.sum(assignments == concept)) for concept in concepts],
            image_counts=[int((assignments == concept).any(axis=(1, 2)).sum()) for concept in concepts],
            point_count=assignments.size,
            concept_group_ids=np.array(concepts),
            presence=presence,
        )

    def render_example(self, example: Segment, get_mask: Callable[[], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        return crop_prototype(example, mask := get_mask()), mask

    def _encode_images(self, images: Sequence[DecodedImage], subject: str) -> Iterable[np.ndarray]:
        return self.embedder.reader.stream_feature_maps(images, ("finding concepts", subject))

    def _segment_image(self, banks: Sequence[ConceptBank], encoding: np.ndarray) -> np.ndarray:
        extractors, concept_indices = _join_banks(banks)
        scores = np.concatenate([extractor.transform(encoding) for extractor in extractors])
        return _build_masks(concept_indices, self._assign_pixels(scores))

    def _score_image(self, encoding: np.ndarray) -> np.ndarray:
        """Return the mean of the peaks of each concept's rows. A look-alike matches only some of those rows."""
        scores, concept_indices = self.extractor.transform(encoding), self.extractor.concept_indices
        return np.bincount(concept_indices, scores.max(axis=(1, 2))) / np.bincount(concept_indices)

    def _score_parts(
        self, encoding: np.ndarray, concept_index: int, part_map: np.ndarray, part_count: int
    ) -> np.ndarray:
        scores = self.extractor.transform(encoding)[self.extractor.concept_indices == concept_index]
        part_ids = part_map[np.ix_(*self.embedder.layer.geometry.compute_centers(part_map.shape))]
        return np.array([scores[:, part_ids == i].max(axis=1, initial=-np.inf).mean() for i in range(part_count)])

    def _assign_pixels(self, scores: np.ndarray) -> np.ndarray:
        """Return each pixel's highest row of `scores`, shape (height, width)."""
        weights = self.embedder.layer.geometry.compute_weights(self.embedder.context.model.preprocessing.size)
        return upsample_argmax(np.asarray(scores, np.float32), *weights)


class _SegmentBank(ConceptBank):
    """Cuts an image into overlapping segments, and gives each one to a concept."""

    def discover_concepts(
        self,
        images: Sequence[DecodedImage],
        baselines: Sequence[DecodedImage],
        get_segment_mean: Callable[[], np.ndarray],
        class_index: int,
    ) -> Discovery:
        context, extractor = self.embedder.context, self.extractor
        assert isinstance(extractor, AceExtractor), "a method that uses segments must subclass AceExtractor"
        class_name = context.model.classes.get_name(class_index)
        segments, features = self.embedder.embed_segments(images, ("segments", class_name))
        future = submit_task(extractor.fit, TrainingData(features), context.create_rng("clusters", class_index))
        try:
            origin = get_segment_mean()
            with context.track_stage("clustering", class_name):
                clusters = future.result().clusters
        finally:  # the task limits the process's thread pools, so it must not outlive a canceled run
            wait([future])
        all_segments = [segment for image_segments in segments for segment in image_segments]
        similarities = compute_cosine_matrix((extractor.directions - origin) * extractor.parameters["weights"])
        return Discovery(
            self,
            lambda index: _merge_segments([self], segments[index], features[index]),
            examples=[[all_segments[index] for index in cluster.member_indices] for cluster in clusters],
            cluster_sizes=[cluster.size for cluster in clusters],
            image_counts=[cluster.image_count for cluster in clusters],
            point_count=len(all_segments),
            concept_group_ids=cluster_average_linkage(similarities, _NEAR_DUPLICATE_THRESHOLD),
        )

    def render_example(self, example: Segment, get_mask: Callable[[], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        return example.render_patch(self.extractor.settings.fill), example.to_mask()

    def _encode_images(self, images: Sequence[DecodedImage], subject: str) -> Iterable[_EmbeddedSegments]:
        return zip(*self.embedder.embed_segments(images, ("finding concepts", subject)), strict=True)

    def _segment_image(self, banks: Sequence[ConceptBank], encoding: _EmbeddedSegments) -> np.ndarray:
        return _merge_segments(banks, *encoding)

    def _score_image(self, encoding: _EmbeddedSegments) -> np.ndarray:
        """Return the negated distance from each concept's centroid to the image's nearest segment."""
        return self._score_segments(encoding[1], self.extractor.directions).max(axis=1)

    def _score_parts(
        self, encoding: _EmbeddedSegments, concept_index: int, part_map: np.ndarray, part_count: int
    ) -> np.ndarray:
        peaks, (segments, features) = np.full(part_count, -np.inf), encoding
        (scores,) = self._score_segments(features, self.extractor.directions[[concept_index]])
        np.maximum.at(peaks, [np.bincount(part_map[segment.to_mask()]).argmax() for segment in segments], scores)
        return peaks

    def _score_segments(self, features: np.ndarray, centroids: np.ndarray) -> np.ndarray:
        """Return the negated distances, shape (centroid_count, segment_count)."""
        return -np.linalg.norm((features.T - centroids[:, None]) * self.extractor.parameters["weights"], axis=2)


def _join_banks(banks: Sequence[ConceptBank]) -> tuple[list[ConceptExtractor], np.ndarray]:
    """Return the extractors of `banks`, and the concept of each of their rows, numbered across all of them."""
    extractors = [bank.extractor for bank in banks]
    offsets = np.cumsum([0, *(len(extractor.directions) for extractor in extractors[:-1])])
    return extractors, np.concatenate([item.concept_indices + n for item, n in zip(extractors, offsets, strict=True)])


def _build_masks(concept_indices: np.ndarray, row_map: np.ndarray) -> np.ndarray:
    """Return boolean masks of shape (concept_count, height, width) from each pixel's row in `row_map`."""
    concepts = np.arange(concept_indices.max() + 1, dtype=np.int16)
    return concept_indices.astype(np.int16).take(row_map) == concepts[:, None, None]


def _merge_segments(banks: Sequence[ConceptBank], segments: Sequence[Segment], features: np.ndarray) -> np.ndarray:
    """Return the mask of each concept of `banks`: the union of those of one image's `segments` that it wins."""
    joint = copy.copy(banks[0].extractor)  # scores are comparable only under one set of channel weights
    joint.directions = np.vstack([bank.extractor.directions for bank in banks])
    masks = np.zeros((len(joint.directions), *segments[0].label_map.shape), bool)
    for segment, concept_index in zip(segments, joint.transform(features).argmax(axis=0), strict=True):
        masks[concept_index] |= segment.to_mask()
    return masks
