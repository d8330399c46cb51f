"""Evaluation of heatmaps against the ground-truth objects of the concept, or against saliency maps."""

import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, replace
from math import fsum
from pathlib import Path
from typing import Any

from ...export import Layer
from ...export.errors import InputError
from ..context.pipeline_context import PipelineContext
from ..data.annotation import Size, resize_nearest
from ..data.ground_truth import Annotation, AnnotationSet, load_annotations
from ..data.hierarchy_graph import normalize_name
from ..data.image_record import ImageRecord
from ..metrics.intervals import compute_wilson_interval
from ..metrics.localization import ImageScore, LocalizationScorer, score_image
from ..neurons.discriminant import LinearProbes
from ..neurons.records import truncate_digest
from ..pipeline.object_masks import is_annotated, select_matching_labels
from ..results.neurons import ConceptProbe, Localization, StoredGridGeometry
from ..results.result import StoredResult
from ..runtime.threads import map_parallel
from .heatmaps import compute_box_scale, limit_size
from .inference import MAX_MASK_SIDE, ImageLocalization, localize_images


class LocalizationEvaluator:
    """Scores probes of one concept of a source run against `truth` or, if that is None, against saliency."""

    def __init__(
        self,
        source_result: StoredResult,
        concept: ConceptProbe,
        truth: str | os.PathLike[str] | None,
        objects: str | Iterable[str] | None,
    ) -> None:
        self._objects = [objects] if isinstance(objects, str) else sorted(objects or ())
        if self._objects and truth is None:
            raise InputError("`objects` names labels in a ground truth, and none was given. Add `truth`.")
        assert source_result.hint is not None
        self._source_result, self._hint, self._concept = source_result, source_result.hint, concept
        self.ground_truth = None if truth is None else load_annotations(truth)

    def can_score(self, image: ImageRecord) -> bool:
        return self.ground_truth is None or is_annotated(image, self.ground_truth)

    def evaluate_probe(
        self, context: PipelineContext, images: Sequence[ImageRecord], layer: Layer, probe: LinearProbes
    ) -> tuple[list[ImageLocalization], Localization]:
        """Apply `probe` to `images`, and return the per-image results and the record of their metrics.

        The record's `neurons` and `select`, and the array that its `heat` refers to, are left to the caller.
        """
        if self.ground_truth is None:
            method = next(record.saliency for record in self._hint.layers if record.name == layer.name)
            localizations = localize_images(context, images, layer, probe, (method, self._hint.aggregate))
            metrics = _score_against_saliency(localizations, method)
        else:
            localizations = localize_images(context, images, layer, probe)
            metrics = self._score_against_ground_truth(context, localizations, self.ground_truth)
        training_digests = set(self._source_result.arrays[self._hint.digests].tolist())
        return localizations, Localization(
            concept=self._concept.name,
            layer=self._concept.layer,
            f1=self._concept.f1,
            warning=self._concept.withheld,
            neurons=None,
            select=None,
            training_photos=sum(truncate_digest(item.digest) in training_digests for item in localizations),
            heat="localization/heat",
            cells=StoredGridGeometry.from_geometry(layer.geometry),
            located=[localization.record for localization in localizations],
            **metrics,
        )

    def _score_against_ground_truth(
        self, context: PipelineContext, localizations: Sequence[ImageLocalization], ground_truth: AnnotationSet
    ) -> dict[str, Any]:
        """Return the metric fields of `Localization`, and set `box_iou` and `pointed` in each scored record.

        An image is scored if it has an object with a requested label or, if none is requested, of the concept.
        """
        concept, requested_labels = self._concept, set(map(normalize_name, self._objects))
        annotations = map_parallel(lambda item: load_scaled_annotation(item, ground_truth, None, (1, 1)), localizations)
        labels = {label for annotation in annotations if annotation for label in annotation.labels if label}
        listing = ", ".join(map(repr, sorted(labels)[:30])) or "none"
        if missing := requested_labels - set(map(normalize_name, labels)):
            raise InputError(f"No object in these images is labelled {min(missing)!r}. The labels are: {listing}.")
        objects = {label for label in labels if normalize_name(label) in requested_labels}
        if not objects:
            objects = select_matching_labels([concept.name, *concept.asked_as], concept.classes, labels, context.model)

        def score_localization(localization: ImageLocalization) -> ImageScore | None:
            size = limit_size(localization.record.size, MAX_MASK_SIDE)
            annotation = load_scaled_annotation(localization, ground_truth, objects, size)
            return None if annotation is None else score_image(localization.upsample_heatmap(size), annotation)

        scorer, scores = LocalizationScorer(), map_parallel(score_localization, localizations)
        scores = context.track_items("scoring", scores, total=len(localizations))
        for score, item in zip(scores, localizations, strict=True):
            if score is not None:
                scorer.add_score(score)
                item.record.box_iou, item.record.pointed = score.heatmap_score.box_iou, score.heatmap_score.pointed
        if labels and not len(scorer):
            raise InputError(
                f"No object in the ground truth is known to be {concept.name!r}. "
                f"Name the labels to score against with `objects`. They are: {listing}."
            )
        fields = {"against": "truth", "objects": sorted(objects), "ignored_objects": sorted(labels - objects)}
        return asdict(scorer.compute_summary()) | fields


def _score_against_saliency(localizations: Sequence[ImageLocalization], method: str) -> dict[str, Any]:
    """Return the metric fields of `Localization`, and set `pointed` in each image's record."""
    agreements = [item.saliency_agreement for item in localizations if item.saliency_agreement]
    hits, spearman, ssim = zip(*agreements, strict=True)
    for localization, is_hit in zip(localizations, hits, strict=True):
        localization.record.pointed = is_hit
    image_count = len(localizations)
    return {
        "against": method,
        "photos": image_count,
        "pointing": sum(hits) / image_count,
        "pointing_interval": compute_wilson_interval(sum(hits), image_count),
        "highlighted": fsum(localization.record.highlighted for localization in localizations) / image_count,
        "spearman": fsum(spearman) / image_count,
        "ssim": fsum(ssim) / image_count,
    }


def load_scaled_annotation(
    localization: ImageLocalization, ground_truth: AnnotationSet, objects: Collection[str] | None, size: Size
) -> Annotation | None:
    """Return the image's annotation of `objects`, scaled to `size` (height, width), or None if it has none."""
    source, original_size = localization.image.source, localization.record.size
    annotation = ground_truth.read_annotation(source, original_size, objects) if isinstance(source, Path) else None
    if annotation is None:
        return None
    mask = None if annotation.mask is None else resize_nearest(annotation.mask, size)
    void = None if annotation.void is None else resize_nearest(annotation.void, size)
    return replace(annotation, boxes=annotation.boxes * compute_box_scale(original_size, size), mask=mask, void=void)
