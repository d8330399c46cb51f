"""The concepts that TCAV scores: sets of example images, or those that a source run discovered."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...export.errors import InputError
from ..concepts.examples import load_examples
from ..concepts.loading import get_discovered_classes
from ..context.pipeline_context import PipelineContext
from ..data.decoding import DecodedImage
from ..data.directories import list_visible_entries
from ..data.image_record import ImageRecord, compute_content_digest
from ..data.image_sources import ImageSource
from ..features.embedding import Example
from ..features.segmentation import Segment
from ..metrics.hypotheses import ALPHA
from ..plurals import format_count
from ..report.result import Result
from ..results.concepts import Concept
from ..results.settings import MIN_EXAMPLE_COUNT, TcavSettings, validate_settings
from ..results.storage import is_run_directory
from ..scoring.concept_set import ConceptSet, TcavScore
from ..scoring.random_examples import RandomExamplePool
from ..visualization import thumbnails
from .run_loading import RunSource, load_run

TcavOptions = TcavSettings | Mapping[str, Any] | None
_ExampleSource = str | os.PathLike[str] | Mapping[str, ImageSource]

_MIN_IMAGES_PER_CLASS = 5
_CHECK_EXAMPLE_COUNT = 3


def load_concept_source(
    context: PipelineContext, concepts: RunSource | Mapping[str, ImageSource], settings: TcavOptions
) -> UserConcepts | DiscoveredConcepts:
    """Return the source for `concepts`, which is a run, a directory of example directories, or a mapping."""
    if isinstance(concepts, Result) or (not isinstance(concepts, Mapping) and is_run_directory(Path(concepts))):
        return DiscoveredConcepts(context, load_run(concepts), settings)
    return UserConcepts(context, concepts, validate_settings(TcavSettings, settings))


class _ConceptSource:
    """A source of concepts. `example_digests` identifies the images that their examples come from."""

    method: str | None
    settings: TcavSettings
    example_digests: set[str]

    def exclude_examples(self, images: Sequence[ImageRecord]) -> list[ImageRecord]:
        """Return `images` without those that supplied a concept example, which would bias the scores."""
        return [image for image in images if image.digest not in self.example_digests]

    def iter_check_examples(self) -> Iterator[Iterable[Example]]:
        """Yield a few examples of each concept that may lie outside the distribution of the class images."""
        return iter(())

    def get_exclusion_reason(self, images: Sequence[ImageRecord]) -> str | None:
        """Return the text that results store in `left_out`, or None if a class's `images` suffice."""
        if (image_count := len(self.exclude_examples(images))) >= _MIN_IMAGES_PER_CLASS:
            return None
        return (
            f"it has {format_count(image_count, 'usable image')} besides the concepts' own, "
            f"and TCAV needs {_MIN_IMAGES_PER_CLASS}"
        )


class UserConcepts(_ConceptSource):
    """Concepts that the user defines by example images. Every class is scored on all of them."""

    method = None

    def __init__(self, context: PipelineContext, source: _ExampleSource, settings: TcavSettings) -> None:
        self._context, self.settings = context, settings
        if not isinstance(source, Mapping):
            directories = (entry for entry in list_visible_entries(Path(source)) if entry.is_dir())
            source = {ImageRecord.from_source(directory.name, 0).name: directory for directory in directories}
        if not source:
            raise InputError("There are no concepts. Give a directory that holds one subdirectory of images for each.")
        self._examples: dict[str, list[ImageRecord]] = {}
        self._thumbnail_keys: dict[str, str] = {}
        self._fingerprints: dict[str, str] = {}
        for name in sorted(source):
            image_records = context.images.list_images(source[name], labeled=False)
            image_records = context.images.sample_unique_images(image_records, settings.examples)
            images = context.images.decode_first_images(image_records, settings.examples, name)
            if len(images) < MIN_EXAMPLE_COUNT:
                raise InputError(
                    f"The concept {name!r} has {format_count(len(images), 'usable image')} and needs "
                    f"{MIN_EXAMPLE_COUNT} "
                    f"({settings.examples} is best).{context.images.format_skipped_note()}"
                )
            # The fingerprint covers all of the concept's images, so that it is independent of the sample.
            digests = sorted(record.digest for record in image_records)
            self._fingerprints[name] = compute_content_digest("".join(digests).encode())
            self._examples[name] = [image.record for image in images]
            self._thumbnail_keys[name] = key = f"tcav/{len(self._thumbnail_keys)}"
            displayed = images[: thumbnails.THUMBNAILS_PER_ROW]
            row = [thumbnails.resize_to_height(image.pixels, thumbnails.THUMBNAIL_SIZE) for image in displayed]
            context.result.thumbnails[key] = thumbnails.encode_jpeg(thumbnails.make_thumbnail_row(row))
        self.example_digests = {image.digest for examples in self._examples.values() for image in examples}

    def list_default_classes(self, by_class: Mapping[int, object]) -> list[int]:
        return []

    def iter_concept_sets(self, class_indices: Sequence[int], pool: RandomExamplePool) -> Iterator[ConceptSet]:
        """Yield the concepts to score for each of `class_indices`."""
        sizes = {name: len(examples) for name, examples in self._examples.items()}
        images = self._context.images.decode_images(itertools.chain(*self._examples.values()))
        return itertools.repeat(ConceptSet(sizes, images, pool), len(class_indices))

    def iter_check_examples(self) -> Iterator[Iterable[Example]]:
        return (self._context.images.decode_images(images[:_CHECK_EXAMPLE_COUNT]) for images in self._examples.values())

    def build_record(self, name: str, score: TcavScore) -> Concept:
        significant = None if score.q is None else score.q <= ALPHA
        picture, fingerprint = self._thumbnail_keys[name], self._fingerprints[name]
        return Concept(name=name, **vars(score), significant=significant, picture=picture, fingerprint=fingerprint)


class DiscoveredConcepts(_ConceptSource):
    """The concepts of `source_result`. A class is scored on those discovered for it, or else on all."""

    def __init__(self, context: PipelineContext, source_result: Result, settings: TcavOptions) -> None:
        class_results = get_discovered_classes(source_result)
        self._context, self._source_result = context, source_result
        discovery_settings = source_result.provenance.get_discovery_settings()
        self.method = discovery_settings.method
        inherited_settings = discovery_settings.model_dump(include=set(TcavSettings.model_fields))
        self.settings = validate_settings(TcavSettings, inherited_settings, settings)
        self._by_name = {concept.name: concept for class_result in class_results for concept in class_result.concepts}
        self._by_class: dict[int | None, list[Concept]] = {}
        for class_result in class_results:
            # Another model may index its classes differently, so classes are matched by name.
            classes, index = context.model.classes, class_result.index
            if index >= len(classes) or classes.get_name(index) != class_result.label:
                index = classes.find_index(class_result.label)
            self._by_class.setdefault(index, []).extend(class_result.concepts)
        keys = (key for concept in self._by_name.values() if concept.examples for key in concept.examples.photos)
        self.example_digests = {key.rpartition("/")[2] for key in keys}

    def list_default_classes(self, by_class: Mapping[int, object]) -> list[int]:
        return [class_index for class_index in by_class if self._by_class.get(class_index)]

    def iter_concept_sets(self, class_indices: Sequence[int], pool: RandomExamplePool) -> Iterator[ConceptSet]:
        """Yield the concepts to score for each of `class_indices`."""
        for class_index in class_indices:
            concepts = self._by_class.get(class_index) or list(self._by_name.values())
            sizes = {concept.name: concept.size for concept in concepts}
            class_name = self._context.model.classes.get_name(class_index)
            yield ConceptSet(sizes, self._iter_segments(concepts), pool, class_name)

    def build_record(self, name: str, score: TcavScore) -> Concept:
        original = self._by_name[name]
        for key in filter(None, (original.picture, original.context_picture)):
            self._context.result.thumbnails[key] = self._source_result.pictures[key]
        copied_fields = original.model_dump(include={"fingerprint", "picture", "context_picture"})
        # Any coherent cluster differs from random segments, so a small q doesn't imply significance here.
        return Concept(name=name, **vars(score), significant=None, **copied_fields)

    def _iter_segments(self, concepts: Sequence[Concept]) -> Iterator[Segment]:
        image_cache: dict[str, DecodedImage] = {}
        for concept in concepts:
            yield from load_examples(self._source_result, concept, image_cache)
