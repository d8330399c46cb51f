"""Discovery over all classes and layers of `ace` or `audit`: image splits, checkpoints and aggregation."""

import functools
import itertools
import logging
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ...export import Layer
from ...export.errors import InputError
from ..attribution.counterfactuals import remove_region
from ..attribution.local import draw_explanation, explain_images
from ..attribution.logits import compute_logits
from ..attribution.occlusion import pool_evidence
from ..concepts.bank import ConceptBank
from ..concepts.calibration import calibrate_on_baselines
from ..concepts.examples import get_image_key
from ..concepts.loading import load_bank
from ..concepts.presence import MIN_CALIBRATION_IMAGES
from ..context.pipeline_context import PipelineContext
from ..data.decoding import DecodedImage
from ..data.image_record import ImageRecord, compute_content_digest, get_absolute_path
from ..data.image_sources import ImageSource
from ..data.splits import interleave
from ..evaluation.dictionary import ConceptDictionary
from ..evaluation.patterns import locate_mark
from ..evaluation.rare_concepts import FoundMark
from ..features.whole_images import WholeImagePass
from ..plurals import format_count, join_names
from ..results.archive import Attachments
from ..results.concepts import ClassResult, DiscoveryResult, ImageExplanation, OcclusionMetrics
from ..results.evaluation import RareConcept
from ..results.settings import DiscoverySettings
from ..runtime.device import Device
from ..runtime.model import Model
from ..runtime.runner import list_layer_outputs
from ..runtime.threads import get_thread_count, make_lazy
from ..scoring.random_examples import RandomExamplePlan, RandomExamplePool
from .checkpoints import compute_with_checkpoint
from .class_analysis import MAX_DENSE_PAIRS, ClassAnalysis, ClassImages, ClassOutcome, LayerResources
from .class_selection import select_classes
from .class_splits import MIN_GROUP_COUNT, count_groups, get_exclusion_reason, get_max_split_sizes, split_class_images
from .dataset import Dataset
from .dense_objects import compute_position_weights, predict_object_masks
from .object_masks import is_annotated

logger = logging.getLogger(__name__)

_MAX_ANNOTATED_IMAGES = 40
_MAX_EXPLAINED_IMAGES = 8  # of the misclassified ones
_MAX_CONCURRENT_CLASSES = 6  # each uses up to 0.5 GB of memory
_MAX_CLASSES_ON_GPU = 4  # each keeps up to 400 MB of arrays on the device


def warm_up_discovery(model: Model, layers: str | Iterable[str] | None, settings: DiscoverySettings) -> None:
    """Start creating the inference sessions on which the first classes would otherwise block."""
    layer = model.resolve_layers(layers)[0]
    activation_output, mean_output = list_layer_outputs(layer)
    model.warm_up(["logits"])
    model.warm_up([activation_output, mean_output], quick_start=True)
    if settings.full:
        model.warm_up([f"gradient:{layer.name}"], use_target_seed=True, quick_start=True)
    if settings.uses_segments and model.device.is_cuda:
        model.warm_up([mean_output])


class DiscoveryJob:
    """Concept discovery for several classes.

    The constructor validates the input and partitions each class's images into `splits`.
    `build_sections` runs the analysis.
    """

    def __init__(
        self,
        context: PipelineContext,
        dataset: Dataset,
        settings: DiscoverySettings,
        random: ImageSource | None,
        image_pass: WholeImagePass,
        normal_index: int | None = None,
    ) -> None:
        """The class `normal_index` gives the others' baseline images, and is analyzed only if it was requested."""
        self._dataset, by_class, class_indices = dataset, dataset.by_class, dataset.class_indices
        self._context, self._settings, self._image_pass = context, settings, image_pass
        samples, self._exclusion_reasons = select_classes(
            context,
            {index: images for index, images in by_class.items() if index != normal_index or index in class_indices},
            class_indices,
            sum(get_max_split_sizes(settings)),
            lambda images: get_exclusion_reason(images, settings),
        )
        self._warn_of_small_classes(samples)
        self.splits = {class_index: split_class_images(images, settings) for class_index, images in samples.items()}
        self._marks: dict[tuple[int, str], list[tuple[RareConcept, ConceptDictionary]]] = defaultdict(list)
        self._input_counts = {class_index: len(by_class[class_index]) for class_index in samples}
        self._class_name_counts = Counter(map(context.model.classes.get_name, samples))
        digests = {index: {image.digest for image in images} for index, images in samples.items()}
        self._plan = RandomExamplePlan(context, by_class, random, digests, settings, settings.method, normal_index)
        self._baseline_cache: dict[ImageRecord, DecodedImage] = {}  # the classes share nearly all baseline images
        self._annotated_images = {}
        if (annotations := dataset.annotations) is not None:
            for class_index in samples:
                images = [image for image in by_class[class_index] if is_annotated(image, annotations)]
                self._annotated_images[class_index] = context.images.sample_unique_images(images, _MAX_ANNOTATED_IMAGES)
        context.result.settings |= {"ace": settings.model_dump(mode="json"), "random_path": get_absolute_path(random)}

    def list_whole_images(self) -> list[ImageRecord]:
        """Return the images whose feature maps the classes read, starting with the shared baselines."""
        baselines = (self._plan.baseline_images[index][: self._settings.scoring_photos] for index in self.splits)
        own = (split.discovery + split.select_share_images(self._settings) for split in self.splits.values())
        return list(itertools.chain(*baselines, *own))

    def isolate_marks(self, marks: Iterable[FoundMark], dictionary: ConceptDictionary, layer: Layer) -> None:
        """Keep the significant ones of `marks`, found with `dictionary` at `layer`, out of their classes' regions."""
        for mark in marks:
            if mark.record.significant:
                self._marks[mark.class_index, layer.name].append((mark.record, dictionary))

    def build_sections(
        self, layers: Sequence[Layer], *, fit_probes: bool
    ) -> tuple[DiscoveryResult, OcclusionMetrics | None]:
        """Return the `ace` section for `layers`, and the `evidence` section for the deepest one."""
        class_results, evidence, explanations, misclassified_count = [], [], [], 0
        for layer in layers:
            resources, outcomes = self.create_resources(layer, fit_probes), []
            run_class = functools.partial(self.run_class, resources=resources, include_layer_name=len(layers) > 1)
            concurrency = min(_get_concurrency_limits(self._context.model.device)[0], len(self.splits))
            results = self._context.reporter.map_concurrently(run_class, self.splits, concurrency)
            for outcome, attachments in self._context.track_items("classes", results, total=len(self.splits)):
                self._context.result.add_attachments(attachments)
                self._update_image_metadata(outcome.class_result)
                outcomes.append(outcome)
            class_results += [outcome.class_result for outcome in outcomes]
            if layer is layers[-1]:
                evidence = [outcome.class_result.evidence for outcome in outcomes if outcome.class_result.evidence]
                explanations = self._explain_misclassifications(outcomes, resources) if self._settings.full else []
                misclassified_count = sum(len(outcome.misclassified_digests) for outcome in outcomes)
        class_name, confidence = self._predict_blank_image()
        section = DiscoveryResult(
            classes=class_results,
            left_out=self._exclusion_reasons,
            blank_label=class_name,
            blank_confidence=confidence,
            mistakes=explanations,
            mistakes_found=misclassified_count,
        )
        return section, pool_evidence(evidence) if evidence else None

    def create_resources(self, layer: Layer, fit_probes: bool) -> LayerResources:
        """Return the resources that all classes share at `layer`."""
        embedder = self._plan.create_embedder(layer)
        # A resumed run may not need the pool.
        get_pool = make_lazy(functools.partial(RandomExamplePool, self._plan, embedder))
        semaphore = threading.Semaphore(_get_concurrency_limits(self._context.model.device)[1])
        return LayerResources(embedder, self._image_pass, get_pool, self._settings, fit_probes, semaphore)

    def run_class(
        self, class_index: int, resources: LayerResources, include_layer_name: bool = False
    ) -> tuple[ClassOutcome, Attachments]:
        """Analyze one class, or load its checkpoint. Threads may call this concurrently."""
        context, layer = self._context, resources.embedder.layer
        images, class_name = self._decode_class_images(class_index), context.model.classes.get_name(class_index)
        prefix = class_name if self._class_name_counts[class_name] == 1 else f"{class_name}-{class_index}"
        name_template = f"{prefix}-#@{layer.name}" if include_layer_name else f"{prefix}-#"
        subsets = *self.splits[class_index], self._plan.baseline_images[class_index]
        image_keys = [[(image.digest, image.group) for image in subset] for subset in subsets]
        mask_keys = images.object_masks and [
            (image.record.digest, compute_content_digest(mask)) for image, mask in images.object_masks.items()
        ]
        configuration = [resources.embedder.precision_id, self._settings.model_dump(mode="json"), resources.fit_probes]
        checkpoint_key = [class_index, name_template, layer.name, configuration, image_keys, mask_keys]
        marks = self._marks.get((class_index, layer.name), [])
        checkpoint_key += [[concept.entries, concept.rule.threshold] for concept, _ in marks]
        locators = [functools.partial(locate_mark, *mark) for mark in marks]
        analysis = ClassAnalysis(resources, class_index, images, locators)
        return compute_with_checkpoint(context, ClassOutcome, checkpoint_key, lambda: analysis.run(name_template))

    def decode_baselines(self, class_index: int, count: int) -> list[DecodedImage]:
        """Return the first `count` baseline images of a class."""
        context, records, decoded = (
            self._context,
            self._plan.baseline_images[class_index],
            self._image_pass.decoded_images,
        )
        self._baseline_cache |= {record: decoded[record] for record in records if record in decoded}
        class_name = context.model.classes.get_name(class_index)
        images = context.images.decode_first_images(records, count, class_name, self._baseline_cache)
        if class_index not in self._plan.classes_without_baselines:
            return images
        if self._dataset.ground_truth is None:
            masks = dict(zip(images, predict_object_masks(context, class_index, images), strict=True))
        else:
            masks = self._dataset.compute_object_masks(context.model, class_index, images)
        return [
            replace(
                image,
                pixels=remove_region(image.pixels, masks[image]),
                record=replace(image.record, digest=f"{image.record.digest} without {class_index}"),
            )
            if image in masks
            else image
            for image in images
        ]

    def _update_image_metadata(self, class_result: ClassResult) -> None:
        """Set the image count and paths of `class_result`, which may have changed since its checkpoint."""
        names = {get_image_key(image): image.name for image in self.splits[class_result.index][0]}
        group_ids = {get_image_key(image): image.group_id for image in self.splits[class_result.index][0]}
        group_indices: dict[str, int] = {}
        class_result.photos_given = self._input_counts[class_result.index]
        for stored_image in class_result.kept_photos:
            stored_image.path = names[stored_image.picture]
            stored_image.group_index = group_indices.setdefault(group_ids[stored_image.picture], len(group_indices))
        paths = {image.digest: image.name for subset in self.splits[class_result.index] for image in subset}
        for concept in class_result.concepts:
            for source_image in concept.neurons.images if concept.neurons else ():
                source_image.path = paths[source_image.digest]

    def _warn_of_small_classes(self, samples: Mapping[int, Sequence[ImageRecord]]) -> None:
        get_name = self._context.model.classes.get_name
        counts = {get_name(index): count_groups(images) for index, images in samples.items()}
        if small := [f"{name} ({count})" for name, count in counts.items() if count < MIN_GROUP_COUNT]:
            message = "A verdict usually needs %d independent groups of images, and there are fewer of %s."
            logger.warning(message, MIN_GROUP_COUNT, join_names(small))
        if reasons := self._exclusion_reasons:
            subject = format_count(len(reasons), "class has", "classes have")
            logger.warning(
                "%s too few images or groups for concepts: %s.",
                subject,
                join_names(name.rpartition(" (")[0] for name in reasons),
            )

    def _decode_class_images(self, class_index: int) -> ClassImages:
        context, class_name = self._context, self._context.model.classes.get_name(class_index)
        splits = self.splits[class_index]
        decode, cache = context.images.decode_first_images, dict(self._image_pass.decoded_images)
        discovery, scoring = (decode(subset, len(subset), class_name, cache) for subset in splits[:2])
        share_records = splits.select_share_images(self._settings)
        share_images, evaluation = decode(share_records, len(share_records), class_name, cache), []
        if self._settings.full:
            # Feature maps leave few images for the occlusion tests, so scoring images, also held out, are added.
            candidates = splits.evaluation + ([] if self._settings.uses_segments else splits.scoring)
            evaluation = decode(candidates, self._settings.evidence_photos, class_name, cache)
        baselines = self.decode_baselines(class_index, max(len(share_images), _MAX_ANNOTATED_IMAGES))
        if not (discovery and scoring and baselines and (evaluation or not self._settings.full)):
            raise InputError(f"Too few images could be decoded for {class_name}.{context.images.format_skipped_note()}")
        masks = None
        if self._dataset.annotations is not None:
            count = MAX_DENSE_PAIRS if context.model.network.dense_outputs else _MAX_ANNOTATED_IMAGES
            annotated = decode(self._annotated_images[class_index], count, class_name, cache)
            masks = self._dataset.compute_object_masks(context.model, class_index, annotated)
        scored = list({image.record: image for image in (*share_images, *(masks or ()))}.values())
        weights = compute_position_weights(context, class_index, scored, self._dataset.ground_truth)
        return ClassImages(discovery, scoring, evaluation, share_images, baselines, masks, weights)

    def _explain_misclassifications(
        self, outcomes: Sequence[ClassOutcome], resources: LayerResources
    ) -> list[ImageExplanation]:
        """Explain and draw up to `_MAX_EXPLAINED_IMAGES` misclassified images, round-robin by class."""
        context, settings, by_class = self._context, self._settings, []
        for outcome in outcomes:
            records = itertools.chain(*self.splits[outcome.class_result.index])
            by_class.append([record for record in records if record.digest in outcome.misclassified_digests])
        images = list(context.images.decode_images(itertools.islice(interleave(by_class), _MAX_EXPLAINED_IMAGES)))
        class_results = [outcome.class_result for outcome in outcomes if outcome.class_result.concepts]

        def get_bank(class_result: ClassResult) -> ConceptBank:
            embedder = resources.embedder.copy_for_class(self._image_pass)
            baselines = self.decode_baselines(class_result.index, MIN_CALIBRATION_IMAGES)
            calibrate = functools.partial(calibrate_on_baselines, baselines=baselines)
            return load_bank(embedder, settings, class_result, context.result.arrays, calibrate)

        results = explain_images(context, images, class_results, get_bank)
        explanations = [explanation for _, explanation in results]
        for index, (image, explanation) in enumerate(zip(images, explanations, strict=True)):
            draw_explanation(context, image, explanation, index)
        return explanations

    def _predict_blank_image(self) -> tuple[str, float]:
        """Return the predicted class name and its probability for a uniform image of the `fill` value."""
        model = self._context.model
        blank_image = np.full((*model.preprocessing.size, 3), round(self._settings.fill), np.uint8)
        (logits,) = compute_logits(self._context, [blank_image], np.asarray, ("removing concepts", ""))
        target = model.get_target(int(logits.argmax()))
        return model.classes.get_name(target.class_index), target.compute_probability(logits)


def _get_concurrency_limits(device: Device) -> tuple[int, int]:
    """Return the maximum number of classes in progress, and of those that run inference on `device`.

    One class saturates a few CPU cores. A GPU needs other classes' inference while one computes on the host.
    Its second limit is lower to stagger the classes, which would otherwise all finish inference together.
    """
    cpu_limit = min(-(-get_thread_count() // 4), _MAX_CONCURRENT_CLASSES)
    return (_MAX_CONCURRENT_CLASSES, _MAX_CLASSES_ON_GPU) if device.is_cuda else (cpu_limit, cpu_limit)
