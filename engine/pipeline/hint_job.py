"""Association of neurons with the concepts of a hierarchy, for `hint` and `audit`."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from ...export import Layer
from ..context.pipeline_context import PipelineContext
from ..context.run_context import Controls
from ..data.decoding import DecodedImage
from ..data.hierarchy import HierarchySource, load_hierarchy
from ..data.hierarchy_graph import ConceptNode
from ..data.image_record import ImageRecord, get_absolute_path
from ..features.whole_images import ImageFeatures, WholeImagePass
from ..neurons.records import build_probe_records, find_multimodal_neurons, truncate_digest
from ..neurons.salient_regions import SalientActivationSampler, check_layer, stream_salient_activations
from ..neurons.sampling import sample_stratified_images, select_concepts
from ..neurons.storage import serialize_moments
from ..neurons.visualization import draw_neurons
from ..results.archive import Attachments
from ..results.neurons import ConceptProbe, HintLayer, HintResult, MultimodalNeuron
from ..results.settings import HintSettings, validate_settings
from ..runtime.saliency import resolve_saliency_method
from ..runtime.threads import use_lowest_priority

_MAX_WORDNET_CONCEPTS, _MAX_CUSTOM_CONCEPTS = 16, 100
_IMAGES_PER_REQUESTED_CLASS = 80  # sets the sample size; the sample itself is drawn from all classes


class HintKeywords(Controls, total=False):
    """The fields of `HintSettings` and a hierarchy, as keyword arguments of `hint` and `audit`."""

    hierarchy: HierarchySource
    concepts: str | int | Iterable[str | int] | None
    saliency: str | None
    aggregate: str
    tolerance: float
    max_photos: int


def split_keywords(keywords: HintKeywords) -> tuple[HintSettings, HierarchySource, Controls]:
    """Split `keywords` into validated settings, the hierarchy source and the run controls."""
    remaining: dict[str, Any] = dict(keywords)
    settings = validate_settings(HintSettings, {name: remaining.pop(name, None) for name in HintSettings.model_fields})
    return settings, remaining.pop("hierarchy", None), cast(Controls, remaining)


class HintJob:
    """HINT at one or more layers. The constructor validates the settings and reads no image."""

    def __init__(
        self, context: PipelineContext, layers: Sequence[Layer], settings: HintSettings, hierarchy: HierarchySource
    ) -> None:
        for layer in layers:
            check_layer(layer)
        model, network = context.model, context.model.network
        self._context, self._settings = context, settings
        self._methods = {layer: resolve_saliency_method(model, layer, settings.saliency) for layer in layers}
        self._hierarchy = load_hierarchy(hierarchy, network.labels, network.synsets, model.classes.find_index)
        self._max_concepts = _MAX_WORDNET_CONCEPTS if hierarchy is None and network.synsets else _MAX_CUSTOM_CONCEPTS
        self._requested_nodes = {name: self._hierarchy.find_concept(name) for name in settings.concepts}
        context.result.settings["hierarchy_path"] = get_absolute_path(hierarchy)

    def select_inputs(
        self, by_class: Mapping[int, Sequence[ImageRecord]], class_indices: Collection[int] = ()
    ) -> tuple[list[ConceptNode], list[ImageRecord]]:
        """Return the concept nodes and the images to analyze. Raise `InputError` for too few images.

        Nonempty `class_indices` restrict the default concepts to those that contain one of these classes,
        and make the default `max_photos` proportional to their number.
        """
        context, settings, requested = self._context, self._settings, self._requested_nodes.values()
        if class_indices and not settings.concepts and "max_photos" not in settings.model_fields_set:
            max_images = min(_IMAGES_PER_REQUESTED_CLASS * len(class_indices), settings.max_photos)
            settings = settings.model_copy(update={"max_photos": max_images})
        context.result.settings["hint"] = settings.model_dump() | {"saliency": sorted(set(self._methods.values()))}
        nodes = select_concepts(context, self._hierarchy, requested, by_class, self._max_concepts, class_indices)
        return nodes, sample_stratified_images(context, by_class, nodes, settings.max_photos)

    def create_image_pass(self, quick_start: bool = False) -> WholeImagePass:
        """Return a pass that computes this job's saliency maps. `quick_start` is as in `Runner.stream`."""
        methods = {layer.name: method for layer, method in self._methods.items()}
        return WholeImagePass(self._context, list(self._methods), methods, quick_start)

    def sample_activations(
        self, image_pass: WholeImagePass, images: Sequence[ImageRecord]
    ) -> list[SalientActivationSampler]:
        """Run the `images` from `select_inputs` through `image_pass`, and return a sampler for each layer."""
        samplers, stream = self.stream_activations(image_pass, images)
        deque(self._context.track_items("finding salient cells", stream, total=len(images)), maxlen=0)
        return samplers

    def stream_activations(
        self, image_pass: WholeImagePass, images: Sequence[ImageRecord]
    ) -> tuple[list[SalientActivationSampler], Iterator[tuple[DecodedImage, ImageFeatures]]]:
        """As `sample_activations`, but the samplers fill while the caller consumes the images' features."""
        samplers, aggregation = (
            [SalientActivationSampler(layer, len(images)) for layer in self._methods],
            self._settings.aggregate,
        )
        return samplers, stream_salient_activations(
            self._context, image_pass, images, samplers, self._methods, aggregation
        )

    def build_section(
        self,
        image_pass: WholeImagePass,
        nodes: Sequence[ConceptNode],
        samplers: list[SalientActivationSampler],
        input_count: int,
    ) -> tuple[HintResult, Attachments]:
        """Return the `hint` section for `nodes`, with its arrays and thumbnails. This empties `samplers`.

        `input_count` is the number of images before sampling.
        """
        context, attachments, tolerance = self._context, Attachments(), self._settings.tolerance
        parents, images = self._hierarchy.find_parents(nodes), samplers[0].images
        concepts: list[ConceptProbe] = []
        multimodal: list[MultimodalNeuron] = []
        layers = []
        for layer_index, (layer, method) in enumerate(self._methods.items()):
            sampler = samplers.pop(0)  # frees each layer's activations after use
            dataset, key = sampler.build_dataset(node.class_indices for node in nodes), f"hint/{layer_index}"
            # A class that waits for its neuron attribution delays the next class's GPU work.
            with use_lowest_priority():
                records, associations = build_probe_records(
                    context, layer, dataset, sampler.image_indices, nodes, key, tolerance
                )
            attachments.arrays.update(serialize_moments(associations.moments, key))
            for record, node in zip(records, nodes, strict=True):
                record.parent, record.ancestors = parents[node.name], self._hierarchy.list_ancestor_names(node)
                requested_names = (name for name, requested in self._requested_nodes.items() if requested == node)
                record.asked_as = [name for name in requested_names if name != node.name]
            shared_neurons = find_multimodal_neurons(records)
            draw_neurons(context, image_pass, sampler, dataset, associations, records, shared_neurons, attachments)
            concepts += records
            multimodal += shared_neurons
            layers.append(
                HintLayer(
                    name=layer.name,
                    neurons=layer.channel_count,
                    grid=layer.grid,
                    saliency=method,
                    vectors=len(dataset.vectors),
                    responsible_area=sampler.salient_fraction,
                )
            )
        attachments.arrays["hint/digests"] = np.array([truncate_digest(image.digest) for image in images], np.uint64)
        class_indices = sorted({image.class_index for image in images if image.class_index is not None})
        return HintResult(
            concepts=concepts,
            multimodal=multimodal,
            layers=layers,
            class_names={index: context.model.classes.get_name(index) for index in class_indices},
            aggregate=self._settings.aggregate,
            tolerance=tolerance,
            photos=len(images),
            photos_given=input_count,
            digests="hint/digests",
        ), attachments
