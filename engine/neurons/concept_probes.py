"""HINT for discovered concepts: a linear probe for each, and neuron attribution for the significant ones."""

from collections.abc import Sequence

import numpy as np

from ..data.decoding import DecodedImage
from ..data.hierarchy_graph import ConceptNode
from ..features.feature_maps import BASELINE_IMAGE_COUNT, FeatureMapReader
from ..results.archive import Attachments
from ..results.concepts import ClassResult
from ..results.neurons import ConceptProbe, SourceImage
from ..visualization.selection import find_first_occurrences
from ..visualization.thumbnails import (
    THUMBNAILS_PER_ROW,
    encode_jpeg,
    get_thumbnail_size,
    make_thumbnail_row,
    overlay_heatmap,
    resize_to_height,
)
from .association import ActivationDataset
from .discriminant import LinearProbes
from .records import build_probe_records
from .storage import serialize_moments

_TARGET_ROW_COUNT, _MIN_ROWS_PER_IMAGE, _MAX_ROWS_PER_IMAGE = 4800, 16, 96
_ROWS_PER_BASELINE = 32
_MAX_HEATMAP_CANDIDATES = 24  # held-out images
_SHAPLEY_TOLERANCE = 0.1  # sufficient to identify the top neurons


def probe_discovered_concepts(
    reader: FeatureMapReader,
    class_result: ClassResult,
    masks: np.ndarray,
    image_sets: tuple[Sequence[DecodedImage], Sequence[DecodedImage], Sequence[DecodedImage]],
    attachments: Attachments,
) -> list[ConceptProbe]:
    """Return a probe record for each concept of `class_result`.

    `image_sets` holds the discovery, baseline and held-out images. `masks` marks the concepts' feature map
    positions in the discovery images, shape (image_count, concept_count, h, w). A probe's negatives are the
    other positions of the discovery images, and those of the baseline images.
    """
    (discovery_images, baseline_images, held_out_images), layer = image_sets, reader.layer
    originals = [concept.duplicate_of or concept.name for concept in class_result.concepts]
    # Near-duplicates have similar activations in the whole images too, so their masks are merged. With each
    # other's positions as negatives, none of them could be learned.
    masks = np.stack([masks[:, np.equal(originals, name)].any(axis=1) for name in originals], axis=1)
    training_images = [*discovery_images, *baseline_images[:BASELINE_IMAGE_COUNT]]
    dataset, image_indices = _build_dataset(reader, masks, training_images, class_result.label)
    class_indices = frozenset([class_result.index])
    nodes = [ConceptNode(name=concept.name, class_indices=class_indices) for concept in class_result.concepts]
    is_significant = [bool(concept.significant) for concept in class_result.concepts]
    key = f"neurons/{class_result.index}/{layer.name}"
    records, associations = build_probe_records(
        reader.context, layer, dataset, image_indices, nodes, key, _SHAPLEY_TOLERANCE, is_significant
    )
    attachments.arrays.update(serialize_moments(associations.moments, key))
    if attributed := [record for record in records if record.responsible]:
        probes, candidates = associations.moments.fit(balanced=True), held_out_images[:_MAX_HEATMAP_CANDIDATES]
        _draw_heatmaps(reader, attributed, probes, candidates, class_result.label, attachments)
    return records


def _build_dataset(
    reader: FeatureMapReader, masks: np.ndarray, images: Sequence[DecodedImage], class_name: str
) -> tuple[ActivationDataset, np.ndarray]:
    """Return a dataset sampled from `images`, and each row's image index.

    The first `len(masks)` images have masks of shape (concept_count, h, w). The rest give only negatives.
    """
    rows_per_image = min(max(_TARGET_ROW_COUNT // len(masks), _MIN_ROWS_PER_IMAGE), _MAX_ROWS_PER_IMAGE)
    vectors, positives = [], []
    for index, feature_map in enumerate(reader.stream_feature_maps(images, ("reading neurons", class_name))):
        has_masks = index < len(masks)
        membership = (masks[index] if has_masks else np.zeros_like(masks[0])).reshape(masks.shape[1], -1).T
        rng = reader.context.create_rng("cells", images[index].record.digest)
        positions = _sample_positions(membership, rows_per_image if has_masks else _ROWS_PER_BASELINE, rng)
        vectors.append(feature_map.reshape(len(feature_map), -1)[:, positions].T)
        positives.append(membership[positions])
    image_indices = np.repeat(np.arange(len(images)), list(map(len, vectors)))
    groups = np.unique([image.record.group_id for image in images], return_inverse=True)[1][image_indices]
    dataset = ActivationDataset(np.ascontiguousarray(np.concatenate(vectors)), np.concatenate(positives), groups)
    return dataset, image_indices


def _sample_positions(membership: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Sample up to `count` row indices of `membership`, shape (position_count, concept_count).

    The weights are inverse to the concepts' areas, so that small concepts are not underrepresented.
    """
    weights = (membership / np.maximum(membership.sum(axis=0), 1)).sum(axis=1) + 1 / len(membership)
    return rng.choice(len(membership), min(count, len(membership)), replace=False, p=weights / weights.sum())


def _draw_heatmaps(
    reader: FeatureMapReader,
    records: Sequence[ConceptProbe],
    probes: LinearProbes,
    images: Sequence[DecodedImage],
    class_name: str,
    attachments: Attachments,
) -> None:
    """Draw each record's heatmaps on the held-out `images` where its probe's peak probability is highest."""
    feature_maps = reader.stream_feature_maps(images, ("drawing neurons", class_name))
    all_heatmaps = np.array([probes.compute_heatmaps(feature_map) for feature_map in feature_maps])
    for record in records:
        heatmaps, size = all_heatmaps[:, record.column], get_thumbnail_size(record.column)
        order = np.argsort(-heatmaps.max(axis=(1, 2)), kind="stable")
        top_indices = order[find_first_occurrences(images[i].record.group_id for i in order)[:THUMBNAILS_PER_ROW]]
        sources = (images[index].record for index in top_indices)
        record.images = [SourceImage(digest=source.digest, path=source.name) for source in sources]
        thumbnails = [
            overlay_heatmap(resize_to_height(images[index].pixels, size), heatmaps[index], reader.layer.geometry)
            for index in top_indices
        ]
        record.map_picture = f"{record.moments}/{record.column}/map"
        attachments.pictures[record.map_picture] = encode_jpeg(make_thumbnail_row(thumbnails))
