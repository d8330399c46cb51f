"""Analysis of one class: its concepts, attribution shares and other tests. Classes share no mutable state."""

import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from pydantic import BaseModel

from ..attribution.background import compute_object_overlaps, measure_background_share
from ..attribution.global_cues import draw_cue_transfer, measure_cue_shares
from ..attribution.occlusion import evaluate_occlusion
from ..attribution.pasting import pair_with_baselines, sample_model_shapley_values
from ..attribution.shares import make_group_mask_getter, measure_shares, merge_group_masks
from ..attribution.stitching import evaluate_stitching
from ..concepts.bank import Discovery, create_bank
from ..concepts.extractor import MarkLocator
from ..concepts.serialization import save_discovery
from ..data.decoding import DecodedImage
from ..data.image_record import ImageRecord
from ..features.embedding import Embedder
from ..features.whole_images import WholeImagePass
from ..neurons.concept_probes import probe_discovered_concepts
from ..results.archive import Attachments
from ..results.concepts import ClassResult
from ..results.settings import DiscoverySettings
from ..scoring.concept_set import ConceptSet
from ..scoring.random_examples import RandomExamplePool
from .class_record import ObjectStep, OcclusionStep, RankingStep, TcavStep, build_class_result

MAX_DENSE_PAIRS = 24  # keeps a class of a detector or a segmenter under 1,000 passes

_MAX_DENSE_PLAYERS = 4  # with no more concepts than this, further pairs are cheap
_MAX_CUE_TRANSFER_PAIRS = 16
_MAX_RANKING_IMAGES = 12
_COLLAGE_COUNT = 100


@dataclass(frozen=True)
class ClassImages:
    """A class's three image splits, its baseline images, and its ground-truth object masks if available.

    `share_images` are the scoring images, or some of every split if the class has few groups.
    """

    discovery: Sequence[DecodedImage]
    scoring: Sequence[DecodedImage]
    evaluation: Sequence[DecodedImage]
    share_images: Sequence[DecodedImage]
    baselines: Sequence[DecodedImage]
    object_masks: Mapping[DecodedImage, np.ndarray] | None
    position_weights: Mapping[ImageRecord, np.ndarray]
    """For a detector or a segmenter, the object that each image's shares explain."""


@dataclass(frozen=True)
class LayerResources:
    """The resources that all classes share at one layer.

    With `fit_probes`, the concepts get linear probes and neuron attributions. A class holds
    `device_semaphore` while it has inference to run and arrays on the device.
    """

    embedder: Embedder
    image_pass: WholeImagePass
    get_pool: Callable[[], RandomExamplePool]
    settings: DiscoverySettings
    fit_probes: bool
    device_semaphore: threading.Semaphore


class ClassOutcome(BaseModel):
    """The record that a class's checkpoint stores."""

    class_result: ClassResult
    misclassified_digests: list[str]
    """Of the held-out images that were used."""


class ClassAnalysis:
    """The steps of one class's analysis. `run` takes them in order."""

    def __init__(
        self,
        resources: LayerResources,
        class_index: int,
        images: ClassImages,
        mark_locators: Sequence[MarkLocator] = (),
    ) -> None:
        self._mark_locators = mark_locators
        self._resources, self._class_index, self._images = resources, class_index, images
        self._embedder = resources.embedder.copy_for_class(resources.image_pass)
        self._context, self._settings = self._embedder.context, resources.settings
        self._class_name = self._context.model.classes.get_name(class_index)
        self._key, self._attachments = f"ace/{class_index}/{self._embedder.layer.name}", Attachments()
        self._misclassified: list[DecodedImage] = []

    def run(self, name_template: str) -> tuple[ClassOutcome, Attachments]:
        """Return the class's record. A concept's name is `name_template` with the last `#` replaced by its rank."""
        images, settings, attachments = self._images, self._settings, self._attachments
        ranking = stored = objects = occlusion = None
        with self._resources.device_semaphore:
            bank = create_bank(self._embedder, settings)
            bank.extractor.mark_locators = self._mark_locators
            discovery = bank.discover_concepts(
                images.discovery, images.baselines, self._compute_segment_mean, self._class_index
            )
            tcav = self._score_with_tcav(discovery) if settings.full else None
            order = list(range(len(discovery.examples)))
            if order:
                ranking = (self._rank_by_shares if settings.evidence else self._rank_on_discovery_images)(discovery)
                values, groups = ranking.shapley_values, discovery.concept_group_ids
                order.sort(key=lambda i: (-values[groups[i]], groups[i], -tcav.scores[i].effect if tcav else 0))
                discovery = discovery.reorder_concepts(order)
                with self._context.track_stage("drawing", self._class_name):
                    stored = save_discovery(attachments, self._key, discovery, images.discovery)
                objects = None if images.object_masks is None else self._compare_with_objects(discovery)
                occlusion = self._run_occlusion_tests(discovery) if settings.evidence and settings.full else None
        result = build_class_result(
            self._class_index,
            discovery,
            name_template,
            image_counts=(len(images.discovery), len(images.scoring)),
            tcav=tcav and tcav.reorder_concepts(order),
            ranking=ranking,
            stored=stored,
            objects=objects,
            occlusion=occlusion,
        )
        for cue in result.swaps:
            result.swap_pictures[cue] = key = f"{self._key}/swaps/{cue}"
            attachments.pictures[key] = draw_cue_transfer(pair_with_baselines(images.scoring, images.baselines)[0], cue)
        if self._resources.fit_probes and stored is not None:
            reader, image_sets = self._embedder.reader, (images.discovery, images.baselines, images.scoring)
            probes = probe_discovered_concepts(reader, result, stored.grid_masks, image_sets, attachments)
            for concept, probe in zip(result.concepts, probes, strict=True):
                concept.neurons, concept.classifier = (probe, None) if concept.significant else (None, probe)
        digests = list(dict.fromkeys(image.record.digest for image in self._misclassified))
        return ClassOutcome(class_result=result, misclassified_digests=digests), attachments

    def _compute_segment_mean(self) -> np.ndarray:
        return self._resources.get_pool().compute_mean_activation(self._class_index)

    def _score_with_tcav(self, discovery: Discovery) -> TcavStep:
        sizes = {str(index): len(examples) for index, examples in enumerate(discovery.examples)}
        examples = itertools.chain(*discovery.examples)
        concept_set = ConceptSet(sizes, examples, self._resources.get_pool(), self._class_name)
        gradients = self._embedder.compute_gradients(self._images.scoring, self._class_index)
        scores, random_example_count = concept_set.score_concepts(gradients)
        origin, weights = self._compute_segment_mean(), discovery.bank.extractor.parameters.get("weights", np.ones(1))
        coherences = [concept_set.compute_coherence(name, origin, weights) for name in sizes]
        return TcavStep([scores[name] for name in sizes], coherences, random_example_count, gradients.is_constant)

    def _rank_by_shares(self, discovery: Discovery) -> RankingStep:
        """Measure the attribution shares of the concept groups and of the global cues."""
        images, get_masks = self._cross_fit(discovery)
        pairs = pair_with_baselines(images, self._images.baselines, self._images.position_weights)
        if self._context.model.network.dense_outputs and discovery.concept_group_ids.max() >= _MAX_DENSE_PLAYERS:
            pairs = pairs[:MAX_DENSE_PAIRS]
        # A method that reads feature maps has the whole images' logits already.
        get_logits = None if self._settings.uses_segments else self._embedder.reader.get_logits
        shares = measure_shares(self._context, self._class_index, pairs, get_masks, get_logits)
        cue_pairs, cue_logits = pairs[:_MAX_CUE_TRANSFER_PAIRS], shares.logits[:_MAX_CUE_TRANSFER_PAIRS]
        cues = measure_cue_shares(self._context, self._class_index, cue_pairs, cue_logits)
        is_correct = map(self._context.model.get_target(self._class_index).is_correct, shares.logits[:, 0])
        self._misclassified += [pair.image for pair, correct in zip(pairs, is_correct, strict=False) if not correct]
        return RankingStep(shares.shapley_values, shares, cues)

    def _cross_fit(
        self, discovery: Discovery
    ) -> tuple[Sequence[DecodedImage], Callable[[Sequence[DecodedImage]], list[np.ndarray]]]:
        """Return the images for the shares, and a function that masks each by a bank fitted on other groups."""
        bank, group_ids, images = discovery.bank, discovery.concept_group_ids, self._images.share_images
        get_masks = make_group_mask_getter(bank, group_ids, self._class_name)
        fitted_records = {image.record for image in self._images.discovery}
        held_out = [image for image in images if image.record not in fitted_records]
        if len(held_out) == len(images):
            return images, get_masks
        feature_maps = self._embedder.reader.stream_feature_maps(held_out, ("finding regions", self._class_name))
        if (extractor := bank.extractor.refit(list(feature_maps))) is None:
            return self._images.scoring, get_masks
        getters = get_masks, make_group_mask_getter(replace(bank, extractor=extractor), group_ids, self._class_name)

        def get_cross_fitted_masks(batch: Sequence[DecodedImage]) -> list[np.ndarray]:
            masks = {}
            for is_fitted, getter in enumerate(getters):
                if subset := [image for image in batch if (image.record in fitted_records) == is_fitted]:
                    masks.update(zip(subset, getter(subset), strict=True))
            return [masks[image] for image in batch]

        return images, get_cross_fitted_masks

    def _rank_on_discovery_images(self, discovery: Discovery) -> RankingStep:
        """Return a fast ranking without significance tests, which would be biased on the discovery images."""
        pairs = pair_with_baselines(self._images.discovery[:_MAX_RANKING_IMAGES], self._images.baselines)
        masks = [merge_group_masks(discovery.get_masks(i), discovery.concept_group_ids) for i in range(len(pairs))]
        samples = sample_model_shapley_values(self._context, self._class_index, pairs, masks, "ranking")
        return RankingStep(samples.shapley_values.mean(axis=0))

    def _compare_with_objects(self, discovery: Discovery) -> ObjectStep:
        if not (by_image := self._images.object_masks):
            return ObjectStep(0)
        images, masks = list(by_image), list(by_image.values())
        pairs = pair_with_baselines(images, self._images.baselines, self._images.position_weights)
        background = measure_background_share(self._context, self._class_index, pairs, masks)
        overlaps = compute_object_overlaps(discovery.bank.compute_masks(images, self._class_name), masks)
        return ObjectStep(len(images), background, overlaps)

    def _run_occlusion_tests(self, discovery: Discovery) -> OcclusionStep:
        context, images, fill = self._context, self._images.evaluation, self._settings.fill
        masks, key = discovery.bank.compute_masks(images, self._class_name), f"{self._key}/stitching"
        occlusion = evaluate_occlusion(context, self._class_index, images, masks, fill)
        stitching, thumbnails = evaluate_stitching(context, self._class_index, discovery.examples, fill, _COLLAGE_COUNT)
        self._attachments.pictures[key] = thumbnails
        self._misclassified += itertools.compress(images, ~occlusion.is_correct)
        return OcclusionStep(occlusion.removals, occlusion.to_evidence(self._embedder.layer.name, stitching), key)
