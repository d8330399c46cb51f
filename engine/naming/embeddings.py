"""Encoder embeddings of a run's concepts, rare concepts, top neurons and slices."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from ...export.errors import InputError
from ..concepts.examples import load_examples, load_stored_image
from ..context.pipeline_context import PipelineContext
from ..context.run_context import RunContext
from ..data.decoding import DecodedImage
from ..data.image_sources import ImageSource
from ..data.splits import interleave
from ..features.feature_maps import FeatureMapReader
from ..features.segmentation import Segment
from ..pipeline.run_loading import resolve_run_images
from ..report.result import Result
from ..results.concepts import ClassResult, Concept
from ..results.evaluation import ErrorSlice, RareConcept
from ..results.neurons import ConceptProbe, Neuron
from ..results.result import StoredResult
from ..visualization.selection import select_distinct_images
from ..visualization.thumbnails import decode_jpeg
from .crops import CONTEXT_SCALE, crop_at_position, crop_inside_mask, select_top_images
from .encoder import Encoder

_CROPS_PER_CONCEPT = 6
_CONTEXTS_PER_CONCEPT, _CONTEXTS_PER_NEURON = 3, 2
_TOP_NEURON_COUNT = 3
_PROBE_IMAGE_COUNT = 256  # images on which the neurons of a hierarchy are probed

NeuronKey = tuple[str, int]
_WeightedCrops = list[tuple[np.ndarray, float]]


class Views(NamedTuple):
    """The weighted crops of one concept or neuron, and wider crops around the first few."""

    close_ups: _WeightedCrops
    contexts: _WeightedCrops


@dataclass(frozen=True)
class EncoderEmbeddings:
    """One row per entry of `list_concepts`, `get_top_neurons` and `list_rare_concepts`.

    A neuron that never activated has zeros. The field names are keys of stored arrays.
    """

    concepts: np.ndarray
    neurons: np.ndarray
    rare_concepts: np.ndarray
    contexts: np.ndarray
    """The embedding of the wider crops for each row of `close_ups`, or zeros if it is unknown."""
    slice_images: np.ndarray
    """One row per image of `_list_slice_image_keys`."""

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], prefix: str) -> EncoderEmbeddings:
        concepts, neurons = arrays[f"{prefix}/concepts"], arrays[f"{prefix}/neurons"]
        rare_concepts, slice_images = (
            arrays.get(f"{prefix}/{name}", concepts[:0]) for name in ("rare_concepts", "slice_images")
        )
        contexts = arrays.get(f"{prefix}/contexts", np.zeros_like(np.vstack([concepts, neurons])))
        return cls(concepts, neurons, rare_concepts, contexts, slice_images)

    def to_arrays(self, prefix: str) -> dict[str, np.ndarray]:
        return {f"{prefix}/{name}": array for name, array in vars(self).items()}

    @property
    def close_ups(self) -> np.ndarray:
        """The rows of `concepts`, `neurons` and `rare_concepts`, in that order."""
        return np.vstack([self.concepts, self.neurons, self.rare_concepts])

    def iter_slices(self, result: StoredResult) -> Iterator[tuple[ErrorSlice, np.ndarray, np.ndarray]]:
        """Yield each slice of `result` that has examples, with the embeddings of those inside and outside it."""
        rows = {key: row for row, key in enumerate(_list_slice_image_keys(result))}
        for error_slice in result.slices or ():
            if error_slice.examples:
                sides = error_slice.examples, error_slice.other_examples
                inside, outside = (self.slice_images[[rows[image.picture] for image in side]] for side in sides)
                yield error_slice, inside, outside


def list_concepts(result: StoredResult) -> list[tuple[ClassResult, Concept]]:
    """Return every discovered concept in `result`, paired with the result of its class."""
    class_results = result.ace.classes if result.ace else ()
    return [(class_result, concept) for class_result in class_results for concept in class_result.concepts]


def list_rare_concepts(result: StoredResult) -> list[RareConcept]:
    """Return the rare concepts of `result` that have examples."""
    return [concept for concept in result.rare_concepts or () if concept.examples]


def get_top_neurons(result: StoredResult) -> dict[NeuronKey, list[tuple[ConceptProbe, Neuron]]]:
    """Map (layer name, channel index) to a (concept, neuron) pair for each concept where it is a top neuron."""
    discovered = [concept.neurons for _, concept in list_concepts(result) if concept.neurons]
    top_neurons: dict[NeuronKey, list[tuple[ConceptProbe, Neuron]]] = {}
    for concept in [*discovered, *(result.hint.concepts if result.hint else ())]:
        for neuron in concept.responsible[:_TOP_NEURON_COUNT]:
            top_neurons.setdefault((concept.layer, neuron.index), []).append((concept, neuron))
    return top_neurons


def check_embeddable(result: StoredResult) -> None:
    """Raise `InputError` if `result` has nothing to embed. Call it before an encoder is downloaded."""
    if not (list_concepts(result) or get_top_neurons(result) or list_rare_concepts(result) or result.slices):
        raise InputError("That run has no concepts or neurons, and no slices. Give the output of audit, ace or hint.")
    if not result.arrays:
        raise InputError("That run was saved without its images, so there is nothing to embed.")


def get_embeddings(
    context: PipelineContext, result: Result, encoder: Encoder, image_source: ImageSource | None
) -> EncoderEmbeddings:
    """Return the embeddings stored in `result` if `encoder` made them, or else weighted means of crop embeddings.

    Neurons are probed on the images stored in `result` or, if there are none, on those of `image_source`,
    which defaults to the run's recorded path.
    """
    if result.naming and result.naming.encoder_sha256 == encoder.files.sha256:
        return EncoderEmbeddings.from_arrays(result.arrays, result.naming.vectors)
    pairs, neurons = list_concepts(result), list(get_top_neurons(result))
    views = [crop_concept(result, *pair) for pair in pairs]
    if neurons:
        views += _crop_neuron_peaks(context, neurons, list(_load_probe_images(context, result, image_source)))
    views += (crop_examples(load_rare_examples(result, concept)) for concept in list_rare_concepts(result))
    slice_images = [[(decode_jpeg(result.pictures[key]), 1.0)] for key in _list_slice_image_keys(result)]
    crop_sets = [*(item.close_ups for item in views), *(item.contexts for item in views), *slice_images]
    offsets = len(pairs), len(pairs) + len(neurons), len(views), 2 * len(views)
    return EncoderEmbeddings(*np.split(embed_crop_sets(encoder, crop_sets), offsets))


def embed_crop_sets(encoder: Encoder, crop_sets: Sequence[_WeightedCrops]) -> np.ndarray:
    """Return the weighted sum of the embeddings of each of `crop_sets`."""
    # Deduplicate: several neurons often peak on the same crop.
    crops = {crop.tobytes(): crop for crop, _ in chain(*crop_sets)}
    crop_embeddings = dict(zip(crops, encoder.embed_images(list(crops.values())), strict=True))
    embeddings = np.zeros((len(crop_sets), max(map(len, crop_embeddings.values()), default=0)), np.float32)
    for embedding, crop_set in zip(embeddings, crop_sets, strict=True):
        for crop, weight in crop_set:
            embedding += weight * crop_embeddings[crop.tobytes()]
    return embeddings


def load_distinct_examples(
    result: StoredResult, class_result: ClassResult, concept: Concept, max_count: int | None = None
) -> list[tuple[Segment, np.ndarray]]:
    """Return up to `max_count` examples of `concept`, one per group, each with the concept's mask in its image."""
    rows = select_distinct_images(class_result, concept.examples.photos if concept.examples else ())
    return [
        (example, result.get_concept_mask(class_result, concept, example.image.record.name, example.to_mask()))
        for example in load_examples(result, concept, {}, rows[:max_count])
    ]


def load_rare_examples(result: StoredResult, concept: RareConcept) -> list[tuple[Segment, np.ndarray]]:
    """Return each example of the rare `concept`, with its mask."""
    images = [load_stored_image(result, image.picture) for image in concept.examples]
    masks = np.unpackbits(result.arrays[concept.masks or ""], axis=2, count=images[0].size[1])
    return [(Segment.from_mask(image, mask), mask) for image, mask in zip(images, masks, strict=True)]


def crop_concept(result: StoredResult, class_result: ClassResult, concept: Concept) -> Views:
    """Return the crops that stand for `concept`."""
    return crop_examples(load_distinct_examples(result, class_result, concept, _CROPS_PER_CONCEPT))


def crop_examples(examples: Sequence[tuple[Segment, np.ndarray]]) -> Views:
    """Return the crops of `examples`, each a segment with its concept's mask."""
    close_ups = [crop_inside_mask(*example) for example in examples]
    contexts = [crop_inside_mask(*example, CONTEXT_SCALE) for example in examples[:_CONTEXTS_PER_CONCEPT]]
    return Views(_weight_equally(close_ups), _weight_equally(contexts))


def _weight_equally(crops: Sequence[np.ndarray]) -> _WeightedCrops:
    return [(crop, 1 / len(crops)) for crop in crops]


def _list_slice_image_keys(result: StoredResult) -> list[str]:
    images = (image for item in result.slices or () for image in (*item.examples, *item.other_examples))
    return list(dict.fromkeys(image.picture for image in images))


def _load_probe_images(
    context: PipelineContext, result: Result, image_source: ImageSource | None
) -> Iterable[DecodedImage]:
    keys_by_class = {
        class_result.index: [key for c in class_result.concepts if c.examples for key in c.examples.photos]
        for class_result in (result.ace.classes if result.ace else ())
        if class_result.concepts
    }
    if keys := dict.fromkeys(interleave(map(dict.fromkeys, keys_by_class.values()))):
        max_image_count = max(_PROBE_IMAGE_COUNT, 16 * len(keys_by_class))
        return (load_stored_image(result, key) for key in islice(keys, max_image_count))
    records = context.images.list_images(resolve_run_images(result, image_source), labeled=False)
    records = context.images.sample_unique_images(records, _PROBE_IMAGE_COUNT)
    return context.images.decode_images(records[:_PROBE_IMAGE_COUNT])


def _crop_neuron_peaks(
    context: RunContext, neurons: Sequence[NeuronKey], images: Sequence[DecodedImage]
) -> list[Views]:
    views: dict[NeuronKey, Views] = {}
    for layer_name in dict.fromkeys(layer for layer, _ in neurons):
        layer = context.model.calibrate_grid(context.model.network.resolve_layer(layer_name))
        channels = [channel for neuron_layer, channel in neurons if neuron_layer == layer_name]
        feature_maps = FeatureMapReader(context, layer).compute_feature_maps(image.pixels for image in images)
        feature_maps = context.track_items("reading neurons", feature_maps, total=len(images))
        flat_maps = (feature_map[channels].reshape(len(channels), -1) for feature_map in feature_maps)
        maxima = [(flat_map.max(axis=1), flat_map.argmax(axis=1)) for flat_map in flat_maps]
        peaks, positions = map(np.array, zip(*maxima, strict=True))
        for column, channel in enumerate(channels):
            rows, weights = select_top_images(peaks[:, column])
            sites = [(images[row], int(positions[row, column]), layer.geometry) for row in rows]
            close_ups = [(crop_at_position(*site), weight) for site, weight in zip(sites, weights, strict=True)]
            contexts = [crop_at_position(*site, CONTEXT_SCALE) for site in sites[:_CONTEXTS_PER_NEURON]]
            views[layer_name, channel] = Views(close_ups, _weight_equally(contexts))
    return [views[key] for key in neurons]
