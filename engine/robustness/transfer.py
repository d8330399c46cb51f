"""The transfer test: whether a probe trained on adversarial regions localizes the concept in real images."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ...export import Layer
from ...export.errors import InputError
from ..context.pipeline_context import PipelineContext
from ..data.image_record import ImageRecord
from ..data.image_sources import ImageSource
from ..localization.evaluation import LocalizationEvaluator
from ..neurons.discriminant import LinearProbes, Moments
from ..neurons.salient_regions import SalientActivationSampler
from ..results.checks import TransferMetrics
from ..results.neurons import ConceptProbe
from ..results.result import StoredResult
from ..visualization.thumbnails import encode_jpeg, make_thumbnail_row, overlay_heatmap, resize_to_height
from .inputs import sample_class_images

_MAX_THUMBNAILS, _THUMBNAIL_HEIGHT = 8, 128


class TransferResult(NamedTuple):
    """The metrics of each probe against `reference`, or the reason why the test was skipped."""

    rows: list[TransferMetrics]
    reference: str | None = None
    training_image_count: int = 0
    skip_reason: str | None = None


class TransferEvaluator:
    """Scores probes on real images of a concept. Call `select_images` before `evaluate_probes`."""

    def __init__(
        self,
        source_result: StoredResult,
        concept: ConceptProbe,
        truth: str | os.PathLike[str] | None,
        objects: str | Iterable[str] | None,
        max_image_count: int,
    ) -> None:
        self._concept, self.max_image_count = concept, max_image_count
        self._evaluator = LocalizationEvaluator(source_result, concept, truth, objects)
        self._images: list[ImageRecord] = []

    def select_images(
        self, context: PipelineContext, images_by_class: Mapping[int, Sequence[ImageRecord]], source: ImageSource | None
    ) -> None:
        """Select up to `max_image_count` images from `source` or, if it is None, from the concept's classes.

        With a ground truth, only annotated images are selected.
        """
        can_score, max_count = self._evaluator.can_score, self.max_image_count
        if source is None:
            by_class = {i: list(filter(can_score, images_by_class.get(i, ()))) for i in self._concept.classes}
            self._images = sample_class_images(context, by_class, by_class, max_count)
        else:
            candidates = list(filter(can_score, context.images.list_images(source, labeled=False)))
            self._images = context.images.sample_unique_images(candidates, max_count)[:max_count]
        if self._evaluator.ground_truth is not None and not self._images:
            raise InputError(
                f"No real image of {self._concept.name!r} is in the ground truth "
                f"{self._evaluator.ground_truth.source}. Do their file names match? Give other images with `real`."
            )

    def evaluate_probes(
        self, context: PipelineContext, layer: Layer, run_probe: LinearProbes, samplers: list[SalientActivationSampler]
    ) -> TransferResult:
        """Score `run_probe`, and probes fitted on `samplers`: the activations before and after the attack.

        The first is the control: `run_probe` selected its positions, and that selection alone leaks
        information about the concept.
        """
        concept, nonempty = self._concept, [sampler for sampler in reversed(samplers) if len(sampler.image_indices)]
        datasets = [sampler.build_dataset([concept.classes]) for sampler in nonempty]
        if not self._images:
            return TransferResult([], skip_reason=f"there is no real photo of {concept.name}; give some with --real")
        if not datasets or datasets[0].positives.all():
            return TransferResult([], skip_reason="no successful attack gave both a region and a background")
        probes = [Moments.from_vectors(dataset.vectors, dataset.positives).fit(balanced=True) for dataset in datasets]

        displayed = context.images.decode_images(self._images[:_MAX_THUMBNAILS])
        backgrounds = {image.record: resize_to_height(image.pixels, _THUMBNAIL_HEIGHT) for image in displayed}
        rows, sections = [], []
        for name, probe in zip(("real", "attacked", "before"), (run_probe, *probes), strict=True):
            localizations, section = self._evaluator.evaluate_probe(context, self._images, layer, probe)
            sections.append(section)
            metrics = section.model_dump(include=set(TransferMetrics.model_fields))
            rows.append(row := TransferMetrics(trained_on=name, **metrics))
            if items := [item for item in localizations if item.image in backgrounds]:
                overlays = [overlay_heatmap(backgrounds[item.image], item.heatmap, item.geometry) for item in items]
                row.picture = f"attack/{name}"
                context.result.thumbnails[row.picture] = encode_jpeg(make_thumbnail_row(overlays))
        return TransferResult(rows, sections[-1].against, sections[-1].training_photos)
