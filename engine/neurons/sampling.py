"""Selection of the concepts to analyze, and sampling of images that cover them."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence

from ...export.errors import InputError
from ..context.pipeline_context import PipelineContext
from ..data.hierarchy import Hierarchy
from ..data.hierarchy_graph import ConceptNode
from ..data.image_record import ImageRecord
from ..data.splits import interleave

_MIN_IMAGES_PER_DEFAULT_CONCEPT = 5


def select_concepts(
    context: PipelineContext,
    hierarchy: Hierarchy,
    requested_nodes: Collection[ConceptNode],
    by_class: Mapping[int, Sequence[ImageRecord]],
    max_count: int,
    class_indices: Collection[int],
) -> list[ConceptNode]:
    """Return `requested_nodes`, or by default up to `max_count` nodes that the images cover, broadest first.

    Nonempty `class_indices` restrict the default to nodes that contain one of those classes.
    """
    class_sizes = Counter({class_index: len(images) for class_index, images in by_class.items()})
    nodes = set(requested_nodes) or hierarchy.select_concepts(class_sizes, _MIN_IMAGES_PER_DEFAULT_CONCEPT, max_count)
    if class_indices and not requested_nodes:
        nodes = {node for node in nodes if not node.class_indices.isdisjoint(class_indices)}
        covered = [node.class_indices & by_class.keys() for node in nodes]
        nodes |= {hierarchy.find_concept(str(index)) for index in class_indices if {index} not in covered}
    if not nodes:
        raise InputError(
            f"No concept has {_MIN_IMAGES_PER_DEFAULT_CONCEPT} images, and HINT needs that many."
            f"{context.images.format_skipped_note()}"
        )
    image_counts = {node: sum(class_sizes[index] for index in node.class_indices) for node in nodes}
    sorted_nodes = sorted(nodes, key=lambda node: (-image_counts[node], -len(node.class_indices), node.name))
    if image_counts[rarest := sorted_nodes[-1]] < 2:
        note = " Images were labeled by the model." if context.result.settings.get("labels_from") == "model" else ""
        raise InputError(
            f"{image_counts[rarest]} of the images show {rarest.name!r}. Its classifier needs at least two, "
            f"and 20 or more is better.{note}{context.images.format_skipped_note()}"
        )
    return sorted_nodes


def sample_stratified_images(
    context: PipelineContext,
    by_class: Mapping[int, Sequence[ImageRecord]],
    concepts: Sequence[ConceptNode],
    max_count: int,
) -> list[ImageRecord]:
    """Return up to `max_count` images, balanced over `concepts` and classes, sorted by content digest."""
    if sum(map(len, by_class.values())) <= max_count:
        sample = context.images.sample_unique_images(list(itertools.chain(*by_class.values())))
    else:
        strata: dict[tuple[bool, ...], list[int]] = defaultdict(list)
        for class_index in context.create_rng("classes").permutation(sorted(by_class)).tolist():
            strata[tuple(class_index in concept.class_indices for concept in concepts)].append(class_index)
        class_streams = [
            interleave([itertools.repeat(class_index, len(by_class[class_index])) for class_index in stratum])
            for stratum in strata.values()
        ]
        quotas = Counter(itertools.islice(interleave(class_streams), max_count))
        sample = [
            image
            for class_index, quota in quotas.items()
            for image in context.images.sample_unique_images(by_class[class_index], quota, len(quotas))[:quota]
        ]
    if not sample:
        raise context.images.make_unreadable_error()
    return sorted(sample, key=lambda image: (image.digest, image.class_index))
