"""Heatmap thumbnails of concept probes and of individual neurons."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..context.pipeline_context import PipelineContext
from ..data.image_record import ImageRecord
from ..data.splits import interleave
from ..features.whole_images import WholeImagePass
from ..results.archive import Attachments
from ..results.neurons import ConceptProbe, MultimodalNeuron, SourceImage
from ..visualization import thumbnails
from .association import ActivationDataset, AssociationResult
from .salient_regions import SalientActivationSampler

_MAX_EXAMPLES = 4
_MAX_NEURONS_PER_CONCEPT = 3
_MAX_MULTIMODAL_NEURONS, _MAX_ROLES = 6, 4
_THUMBNAIL_HEIGHT = 128


def draw_neurons(
    context: PipelineContext,
    image_pass: WholeImagePass,
    sampler: SalientActivationSampler,
    dataset: ActivationDataset,
    associations: AssociationResult,
    concepts: Sequence[ConceptProbe],
    multimodal: Sequence[MultimodalNeuron],
    attachments: Attachments,
) -> None:
    """Add each concept's thumbnails to `attachments`, and set their keys in `concepts` and `multimodal`."""
    layer, probes = sampler.layer, associations.moments.fit(balanced=True)
    draw_overlay = functools.partial(thumbnails.overlay_heatmap, geometry=layer.geometry)
    displayed_neurons = multimodal[:_MAX_MULTIMODAL_NEURONS]
    roles = [(neuron.index, role) for neuron in displayed_neurons for role in neuron.roles[:_MAX_ROLES]]
    validated_concepts = [concept for concept in concepts if not concept.withheld]
    for concept in context.track_items("drawing neurons", validated_concepts, layer.name):
        column = concept.column
        examples = _select_examples(sampler, dataset.positives[:, column], associations.held_out_logits[:, column])
        cache = dict(image_pass.decoded_images)
        images = context.images.decode_first_images(examples, len(examples), layer.name, cache)
        if not images:
            continue
        resized_images = [thumbnails.resize_to_height(image.pixels, _THUMBNAIL_HEIGHT) for image in images]
        feature_maps = [features.feature_maps[layer.name] for features in image_pass.stream_features(images)]
        key = f"{concept.moments}/{column}"
        concept.images = [SourceImage(digest=image.record.digest, path=image.record.name) for image in images]
        concept.picture = _save_thumbnails(attachments, f"{key}/photos", resized_images)
        heatmaps = (probes.compute_heatmaps(feature_map)[column] for feature_map in feature_maps)
        overlays = list(map(draw_overlay, resized_images, heatmaps, strict=True))
        concept.map_picture = _save_thumbnails(attachments, f"{key}/map", overlays)

        top_neurons = [(neuron.index, neuron) for neuron in concept.responsible[:_MAX_NEURONS_PER_CONCEPT]]
        for index, record in top_neurons + [(index, role) for index, role in roles if role.concept == concept.name]:
            # A neuron has the same scale in every image, so that low activations render dark.
            low, high = np.percentile(dataset.vectors[:, index], [50, 99.8])
            heatmaps = ((feature_map[index] - low) / (high - low or 1) for feature_map in feature_maps)
            overlays = list(map(draw_overlay, resized_images, heatmaps, strict=True))
            record.picture = _save_thumbnails(attachments, f"{key}/{index}", overlays)


def _save_thumbnails(attachments: Attachments, key: str, images: Sequence[np.ndarray]) -> str:
    """Store `images` as one JPEG row under `key`, and return `key`."""
    attachments.pictures[key] = thumbnails.encode_jpeg(thumbnails.make_thumbnail_row(images))
    return key


def _select_examples(
    sampler: SalientActivationSampler, is_positive: NDArray[np.bool_], logits: NDArray[np.floating]
) -> list[ImageRecord]:
    """Return images by their mean held-out `logits` on positive rows: one per group, round-robin by class."""
    image_indices = sampler.image_indices[is_positive]
    unique_indices, row_counts = np.unique(image_indices, return_counts=True)
    scores = np.bincount(image_indices, logits[is_positive])[unique_indices] / row_counts
    by_class: dict[int | None, dict[str, ImageRecord]] = defaultdict(dict)
    for index in unique_indices[np.argsort(-scores, kind="stable")]:
        image = sampler.images[index]
        by_class[image.class_index].setdefault(image.group_id, image)
    return list(itertools.islice(interleave([by_group.values() for by_group in by_class.values()]), _MAX_EXAMPLES))
