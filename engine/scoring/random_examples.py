"""The random images or segments that serve as negative examples for concepts."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from ...export import Layer
from ...export.errors import InputError
from ..context.pipeline_context import PipelineContext
from ..data.decoding import DecodedImage
from ..data.image_record import ImageRecord, select_one_per_image
from ..data.image_sources import ImageSource
from ..data.splits import interleave
from ..features.embedding import Embedder, Example
from ..features.segmentation import sample_segments
from ..results.settings import EXTRACTION_METHODS, TcavSettings
from ..runtime.threads import map_parallel
from .cav import CavNullModel

_SEGMENTS_PER_IMAGE = 3
_MIN_IMAGE_COUNT = 5
_MIN_DENSE_BASELINE_COUNT = 10
_LABEL_SET_OVERSAMPLING = 10
_CALIBRATION_IMAGE_COUNT = 32


class RandomExamplePlan:
    """Each class's `baseline_images`, and in `quotas` the number of examples to take from the first of them.

    The images come from `random`, or else evenly from the other classes. No class's selection depends on
    which other classes are analyzed, and the selections overlap as much as possible.
    """

    def __init__(
        self,
        context: PipelineContext,
        images_by_class: Mapping[int, Sequence[ImageRecord]],
        random: ImageSource | None,
        excluded_digests: Mapping[int, Collection[str]],
        settings: TcavSettings,
        method: str | None,
        normal_index: int | None = None,
    ) -> None:
        """Plan for the classes that are keys of `excluded_digests`, avoiding each one's listed digests.

        `method` is the discovery method. None means user-supplied concepts, whose negatives are whole images.
        Without `random`, the images of the class `normal_index` are the only baselines of all other classes.
        """
        self.settings, self._context, self._images_by_class = settings, context, images_by_class
        self._method = method
        pool_size = settings.pool_size
        source_count = -(-pool_size // _SEGMENTS_PER_IMAGE) if method else pool_size
        baseline_count = max(source_count, settings.scoring_photos if method else 0)
        user_images = [] if random is None else context.images.list_images(random, labeled=False)
        self._user_images = context.images.sample_unique_images(user_images, baseline_count)
        candidates = self._sample_across_classes(baseline_count) if random is None else self._user_images
        normal_images = images_by_class[normal_index] if normal_index is not None and random is None else []
        normal_images = context.images.sample_unique_images(normal_images, baseline_count)
        self.classes_without_baselines: set[int] = set()
        """Classes of a dense model that nearly every image shows, whose own images serve once the object is removed."""
        self.baseline_images: dict[int, list[ImageRecord]] = {}
        self.quotas: dict[int, list[tuple[ImageRecord, int]]] = {}
        for class_index, digests in excluded_digests.items():
            target = context.model.get_target(class_index)
            source = candidates if class_index == normal_index else normal_images or candidates
            baselines = (image for image in source if all(map(target.is_baseline, image.class_indices or [None])))
            eligible = {image.digest: image for image in baselines if image.digest not in digests}
            if len(eligible) < _MIN_DENSE_BASELINE_COUNT and context.model.network.dense_outputs and random is None:
                self.classes_without_baselines.add(class_index)
                eligible = {image.digest: image for image in source}
            self.baseline_images[class_index] = list(eligible.values())[:baseline_count]
            images = self.baseline_images[class_index][:source_count]
            if len(images) < _MIN_IMAGE_COUNT:
                raise InputError(
                    f"{context.model.classes.get_name(class_index)} needs at least {_MIN_IMAGE_COUNT} images of "
                    f"other things to be compared with (20 for a p-value), and there are {len(images)}. "
                    "Provide some with `random`."
                )
            quota, remainder = divmod(pool_size, len(images)) if method else (1, 0)
            self.quotas[class_index] = [(image, quota + (i < remainder)) for i, image in enumerate(images)]

    def stream_examples(self, quotas: Mapping[ImageRecord, int]) -> Iterator[tuple[ImageRecord, list[Example]]]:
        """Yield each readable image of `quotas` with its examples: itself, or its quota of segments."""

        def extract_examples(image: DecodedImage) -> tuple[ImageRecord, list[Example]]:
            if self._method is None:
                return image.record, [image]
            rng = self._context.create_rng("pool", image.record.digest)
            segments = sample_segments(image, self.settings.levels, rng)
            return image.record, list(itertools.islice(segments, quotas[image.record]))

        return map_parallel(extract_examples, self._context.images.decode_images(quotas))

    def create_embedder(self, layer: Layer, probes: Iterable[Iterable[Example]] = ()) -> Embedder:
        """Return the embedder for `layer` that the pool and its concepts share."""
        # A method on feature maps has too few examples to amortize a quantization that wasn't requested.
        use_fp32 = self._method and not EXTRACTION_METHODS[self._method] and self._context.model.precision == "auto"
        calibration = () if use_fp32 else self._stream_calibration_examples()
        return Embedder(self._context, layer, self.settings, calibration, probes)

    def _stream_calibration_examples(self) -> Iterator[Example]:
        """Yield a few examples from all classes and `random`, regardless of which classes are analyzed."""
        images = interleave([self._sample_across_classes(_CALIBRATION_IMAGE_COUNT), self._user_images])
        for _, examples in self.stream_examples(dict.fromkeys(itertools.islice(images, _CALIBRATION_IMAGE_COUNT), 1)):
            yield from examples

    def _sample_across_classes(self, required_count: int) -> list[ImageRecord]:
        """Return interleaved images, enough to leave `required_count` after removing any one class."""
        context, images_by_class = self._context, self._images_by_class
        if any(images[0].label_set is not None for images in images_by_class.values()):
            # With sets of labels, any image may show the class that a baseline must lack.
            records = itertools.chain(context.images.negative_images, *images_by_class.values())
            images = select_one_per_image(records)
            return context.images.sample_unique_images(images, _LABEL_SET_OVERSAMPLING * required_count)
        per_class_count = -(-required_count // max(len(images_by_class) - 1, 1))
        classes = context.create_rng("pool classes").permutation(list(images_by_class))[: 2 * required_count]
        sample = context.images.sample_unique_images
        return list(interleave([sample(images_by_class[i], per_class_count, len(images_by_class)) for i in classes]))


class RandomExamplePool:
    """The random examples of all classes at one layer, each embedded once."""

    def __init__(self, plan: RandomExamplePlan, embedder: Embedder) -> None:
        self.embedder, self._plan, self._context = embedder, plan, embedder.context
        self.settings = plan.settings
        quotas: dict[ImageRecord, int] = {}
        for image, quota in itertools.chain(*plan.quotas.values()):
            quotas[image] = max(quota, quotas.get(image, 0))
        self._rows: dict[ImageRecord, range] = {}
        stage = "random examples", ""
        self.embedded = embedder.embed_examples(self._stream_examples(quotas), sum(quotas.values()), stage)
        with self._context.track_stage("scoring"):
            self._gram = self.embedded.table.compute_products(self.embedded.table)
        self._cached_null_model: tuple[list[int], CavNullModel] | None = None

    def get_null_model(self, class_index: int) -> tuple[list[int], CavNullModel]:
        """Return the class's rows of `embedded` and their null model, shared by classes with equal rows."""
        rows = [row for image, quota in self._plan.quotas[class_index] for row in self._rows.get(image, ())[:quota]]
        if len(rows) < _MIN_IMAGE_COUNT:
            raise InputError(f"Too few of the random images could be read.{self._context.images.format_skipped_note()}")
        if (cached := self._cached_null_model) is None or cached[0] != rows:
            gram, group_ids = self._gram[np.ix_(rows, rows)], self.embedded.group_ids[rows]
            null_model = CavNullModel(gram, group_ids, self.settings, self._context.create_rng)
            self._cached_null_model = cached = rows, null_model
        return cached

    def compute_mean_activation(self, class_index: int) -> np.ndarray:
        """Return the spatial mean activation averaged over the class's random examples, shape (channels,)."""
        return self.embedded.spatial_means[self.get_null_model(class_index)[0]].mean(axis=0)

    def _stream_examples(self, quotas: Mapping[ImageRecord, int]) -> Iterator[Example]:
        """Yield the examples for `quotas`, recording each image's rows in `_rows`."""
        row = 0
        for image, examples in self._plan.stream_examples(quotas):
            self._rows[image] = range(row, row + len(examples))
            row += len(examples)
            yield from examples
