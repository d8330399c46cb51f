"""Listing, sampling and decoding a run's images."""

import functools
import itertools
import os
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ...export.errors import InputError
from ..data.decoding import DecodedImage, WindowValidator, identify_image
from ..data.duplicates import DuplicateIndex
from ..data.image_matching import compute_signature, is_near_duplicate
from ..data.image_record import ImageRecord, UnreadableImageError
from ..data.image_sources import ImageSource, list_images
from ..plurals import format_count
from ..runtime.threads import map_parallel
from .run_context import RunContext

_READ_BATCH_SIZE = 8  # reading a small file takes less time than dispatching it to a thread
_MAX_CANDIDATE_COUNT = 5000
_CACHED_THUMBNAIL_COUNT = 256
_MIN_DOMINANT_GROUP_SIZE = 3


class ImageLoader:
    """Reads images for the model of `context`. `skipped` maps the name of each file that it left out to the reason.

    `negative_images` are the listed images of a multi-label model that have none of its labels.
    """

    def __init__(self, context: RunContext) -> None:
        self._context, self._window_validator = context, WindowValidator()
        self.skipped: dict[str, str] = {}
        self.negative_images: list[ImageRecord] = []
        self._identified: dict[ImageRecord, ImageRecord] = {}
        self._label_sets: dict[str, frozenset[int]] = defaultdict(frozenset)  # by digest
        self._pending_images: list[ImageRecord] = []
        self._duplicates, self._lock = DuplicateIndex(functools.partial(_verify_pairs, context)), threading.Lock()

    def list_images(self, source: ImageSource, *, labeled: bool = True) -> list[ImageRecord]:
        """List the images of `source`, or raise `InputError` if it has none. See `list_images_by_class`."""
        images = list_images(source, self._context.model.classes if labeled else None, self.skipped.__setitem__)
        if self.reads_all_images(images):
            self._pending_images += images
        self.negative_images += [image for image in images if image.label_set == frozenset()]
        if not (images := [image for image in images if image.label_set != frozenset()]):
            location = f" in {source}" if isinstance(source, str | os.PathLike) else ""
            subject = "images with a label" if self.negative_images else "images"
            raise InputError(f"There are no {subject}{location}.{self.format_skipped_note()}")
        return images

    @staticmethod
    def reads_all_images(images: Sequence[ImageRecord]) -> bool:
        """Return whether all the listed `images` are read as soon as any is, to complete their groups and labels."""
        return len(images) <= _MAX_CANDIDATE_COUNT or images[0].label_set is not None

    def identify_images(self, images: Sequence[ImageRecord]) -> list[ImageRecord]:
        """Return the readable `images`, copies included, in order, with their digests and group IDs."""

        def read_signature(image: ImageRecord) -> tuple[ImageRecord, ImageRecord, bytes]:
            record, thumbnail = identify_image(image)
            return image, record, compute_signature(thumbnail).tobytes()

        with self._lock:
            candidates, self._pending_images = dict.fromkeys([*self._pending_images, *images]), []
            if unread := [image for image in candidates if not self._is_identified(image)]:
                stream = self._map_readable(read_signature, unread, _READ_BATCH_SIZE)
                outcomes = list(self._context.track_items("reading", stream, total=len(unread)))
                self._duplicates.add_images([(record, signature) for _, record, signature in outcomes])
                self._identified.update((image, record) for image, record, _ in outcomes)
                for _, record, _ in outcomes:
                    if record.label_set is not None:
                        self._label_sets[record.digest] |= record.label_set
            return [self._update_record(image) for image in images if self._is_identified(image)]

    def list_label_conflicts(self, images: Iterable[ImageRecord]) -> list[list[ImageRecord]]:
        """Return each set of copies or near-duplicates, among the identified `images`, whose labels differ."""
        copy_sets: dict[int, list[ImageRecord]] = defaultdict(list)
        for image in images:
            copy_sets[self._duplicates.get_copy_set(image.digest)].append(image)
        conflicts = (
            copies
            for copies in copy_sets.values()
            if len({image.class_indices for image in copies if image.target_values is None}) > 1
        )
        ordered = (sorted(copies, key=lambda image: (image.name, image.class_index or 0)) for copies in conflicts)
        return sorted(ordered, key=lambda copies: copies[0].name)

    def sample_unique_images(
        self, images: Sequence[ImageRecord], required_count: int | None = None, set_count: int = 1
    ) -> list[ImageRecord]:
        """Return `images` with digests and without duplicates, in an order set by the seed and their content.

        If only `required_count` images of a very large set will be used, candidates are first sampled by file
        name. In-memory images are named only by their index, so all of them are read.
        `set_count` is the number of such calls that share the budget of candidates to read.
        """
        hash_with_seed, max_count = self._context.hash_with_seed, len(images)
        if required_count is not None:
            max_count = max(_MAX_CANDIDATE_COUNT // set_count, 2 * required_count)
        if len(images) > max_count and all(isinstance(image.source, Path) for image in images):
            images = sorted(images, key=lambda image: (hash_with_seed(Path(image.name).name), image.name))[:max_count]
        unique: dict[tuple[str, int | None], ImageRecord] = {}
        for image in sorted(self.identify_images(images), key=lambda image: (image.declared_group_id, image.name)):
            if unique.setdefault((image.digest, image.class_index), image).name != image.name:
                self.skipped[image.name] = "it is a copy of another image, so it was left out of the samples"
        return sorted(unique.values(), key=lambda image: (hash_with_seed(image.digest), image.class_index or 0))

    def decode_images(self, images: Iterable[ImageRecord]) -> Iterator[DecodedImage]:
        """Decode `images` in parallel, preserving order. Unreadable ones are added to `skipped` instead."""
        return self._window_validator.validate_images(self._map_readable(self._context.model.decode_image, images))

    def decode_first_images(
        self,
        records: Iterable[ImageRecord],
        image_count: int,
        subject: str,
        cache: dict[ImageRecord, DecodedImage] | None = None,
    ) -> list[DecodedImage]:
        """Decode the first `image_count` readable `records`, reusing and updating `cache`.

        Nothing is read ahead, so that the set of skipped files doesn't depend on timing.
        """
        remaining, cache = iter(records), {} if cache is None else cache
        images: list[DecodedImage] = []
        while batch := list(itertools.islice(remaining, image_count - len(images))):
            if uncached := [record for record in batch if record not in cache]:
                decoded = self._context.track_items("decoding", self.decode_images(uncached), subject, len(uncached))
                cache |= {image.record: image for image in decoded}
            images += [cache[record] for record in batch if record in cache]
        return images

    def format_skipped_note(self) -> str:
        """Return sentences on skipped files and on a dominant group, to append to an error about too few images."""
        if not self.skipped:
            return self._format_group_note()
        (name, reason), count = min(self.skipped.items()), format_count(len(self.skipped), "file was", "files were")
        return f" {count} skipped, such as {name}: {reason}.{self._format_group_note()}"

    def make_unreadable_error(self) -> InputError:
        """Return the error to raise when no image could be read."""
        return InputError(f"None of the images could be read.{self.format_skipped_note()}")

    def _is_identified(self, image: ImageRecord) -> bool:
        return image in self._identified or image.digest in self._duplicates

    def _update_record(self, image: ImageRecord) -> ImageRecord:
        """Return the identified record of `image`. Records are cache keys, so an unchanged one is never copied."""
        record = self._identified.get(image, image)
        group_id = self._duplicates.get_group_id(record.digest)
        label_set = None if record.label_set is None else self._label_sets[record.digest]
        if (record.group_id, record.label_set) != (group_id, label_set):
            record = self._identified[image] = replace(record, merged_group_id=group_id, label_set=label_set)
        return record

    def _format_group_note(self) -> str:
        """Return a sentence on the largest group that the user didn't declare, if it has most of a class, or ""."""
        class_sizes = Counter(record.class_index for record in self._identified.values())
        groups: dict[tuple[str, int | None], list[ImageRecord]] = defaultdict(list)
        for image, record in self._identified.items():
            if image.group is None:
                groups[self._duplicates.get_group_id(record.digest), record.class_index].append(record)
        records = max(groups.values(), key=lambda group: (len(group), group[0].name), default=[])
        if len(records) < _MIN_DOMINANT_GROUP_SIZE or 2 * len(records) <= class_sizes[records[0].class_index]:
            return ""
        subject = f" {len(records)} images, such as {min(record.name for record in records)},"
        if len({record.group for record in records}) > 1 or records[0].group is None:
            return f"{subject} are copies or near-duplicates of one another, so they count as one group."
        return f'{subject} have one PatientID. If it is a placeholder, pass `group_column="none"`.'

    def _map_readable[Value](
        self, read: Callable[[ImageRecord], Value], images: Iterable[ImageRecord], batch_size: int = 1
    ) -> Iterator[Value]:
        """Apply `read` to `images` in parallel, in order. Unreadable ones are added to `skipped` instead."""

        def try_read(image: ImageRecord) -> Value | UnreadableImageError:
            try:
                return read(image)
            except UnreadableImageError as error:
                return error

        batches = itertools.batched(images, batch_size, strict=False)
        for outcome in itertools.chain.from_iterable(map_parallel(lambda batch: [*map(try_read, batch)], batches)):
            if isinstance(outcome, UnreadableImageError):
                self.skipped[outcome.name] = outcome.reason
            else:
                yield outcome


def _verify_pairs(context: RunContext, pairs: list[tuple[ImageRecord, ImageRecord]]) -> Iterable[bool]:
    """Return whether each of `pairs` holds near-duplicates. Their thumbnails are decoded again, since none is kept."""
    read_thumbnail = functools.lru_cache(_CACHED_THUMBNAIL_COUNT)(lambda image: identify_image(image)[1])

    def verify_pair(pair: tuple[ImageRecord, ImageRecord]) -> bool:
        return is_near_duplicate(*map(read_thumbnail, pair))

    return context.track_items("reading", map_parallel(verify_pair, pairs), total=len(pairs)) if pairs else ()
