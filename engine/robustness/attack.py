"""An adversarial attack toward a concept, and the concept's heatmaps before and after it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import batched, islice, repeat
from statistics import fmean

import numpy as np

from ...export.errors import InputError
from ..context.pipeline_context import PipelineContext
from ..data.decoding import DecodedImage
from ..data.image_record import ImageRecord
from ..metrics.intervals import compute_wilson_interval
from ..metrics.localization import HEATMAP_THRESHOLD
from ..neurons.salient_regions import SalientActivationSampler
from ..neurons.selection import fit_probe
from ..results.checks import Attack, AttackedImage
from ..results.neurons import ConceptProbe
from ..results.result import StoredResult
from ..visualization.thumbnails import encode_jpeg, make_thumbnail_row, overlay_heatmap, resize_to_height
from .pgd import AdversarialExample, run_pgd
from .transfer import TransferEvaluator

_ATTACK_BATCH_SIZE = 64  # images whose gradients are in memory at once
_MAX_THUMBNAILS, _THUMBNAIL_HEIGHT = 10, 150


class AttackJob:
    """An attack toward `concept`, or only its class `target`. The constructor validates and reads no image."""

    def __init__(
        self, context: PipelineContext, source_result: StoredResult, concept: ConceptProbe, target: str | int | None
    ) -> None:
        self._context, self._source_result, self._concept = context, source_result, concept
        self._targets = concept.classes if target is None else [context.model.classes.resolve_index(target)]
        if self._targets[0] not in concept.classes:
            raise InputError(f"The target {target!r} isn't a class of {concept.name!r}.")
        (self._layer,) = context.resolve_and_verify_layers(concept.layer)
        context.model.network.build_model(["gradient:photos"])  # rejects a model that has no input gradient
        self._probes = {concept.name: fit_probe(source_result, concept)[0]}

    def build_section(
        self, candidates: Sequence[ImageRecord], epsilon: int, max_steps: int, evaluator: TransferEvaluator
    ) -> Attack:
        """Attack the `candidates` that the model doesn't yet classify as the concept, and run the transfer test."""
        context, concept = self._context, self._concept
        if not (attack_inputs := list(self._assign_targets(candidates))):
            raise InputError(
                f"There is nothing to attack: every image shows {concept.name!r}, or is already "
                "classified as it. Add images of other classes."
            )
        examples: list[AdversarialExample] = []
        for batch in batched(attack_inputs, _ATTACK_BATCH_SIZE, strict=False):
            pixels, targets = [image.pixels for image, _ in batch], [target for _, target in batch]
            with context.track_stage("attacking", total=max_steps) as advance:
                examples += run_pgd(context.model, pixels, targets, epsilon, max_steps, advance)
        context.result.arrays["attack/pixels"] = np.array([example.pixels for example in examples])
        samplers = [SalientActivationSampler(self._layer, evaluator.max_image_count) for _ in ("before", "after")]
        records = self._localize_examples([image.record for image, _ in attack_inputs], examples, samplers)
        success_count = sum(record.reached for record in records)
        skipped_count = sum(image.name not in context.images.skipped for image in candidates) - len(records)
        transfer = evaluator.evaluate_probes(context, self._layer, self._probes[concept.name], samplers)
        return Attack(
            concept=concept.name,
            layer=self._layer.name,
            warning=concept.withheld,
            epsilon=epsilon,
            photos=len(records),
            success=success_count / len(records),
            success_interval=compute_wilson_interval(success_count, len(records)),
            already=skipped_count,
            area_before=fmean(record.area_before for record in records),
            area_after=fmean(record.area_after for record in records),
            original_area_before=_average_areas(record.original_area_before for record in records),
            original_area_after=_average_areas(record.original_area_after for record in records),
            attacked=records,
            pixels="attack/pixels",
            against=transfer.reference,
            transfer=transfer.rows,
            no_transfer=transfer.skip_reason,
            training_photos=transfer.training_image_count,
        )

    def _assign_targets(self, records: Sequence[ImageRecord]) -> Iterator[tuple[DecodedImage, int]]:
        """Yield each image with its highest-scoring target class.

        An image that is already classified as the concept is skipped, since it would be a trivial success.
        """
        model, images = self._context.model, self._context.images.decode_images(records)
        stream = model.stream_outputs(images, ["logits"], lambda image: image.pixels, quick_start=True)
        for image, outputs in self._context.track_items("choosing targets", stream, total=len(records)):
            if not any(model.get_target(index).is_correct(outputs["logits"]) for index in self._concept.classes):
                yield image, self._targets[int(outputs["logits"][self._targets].argmax())]

    def _localize_examples(
        self, images: list[ImageRecord], examples: list[AdversarialExample], samplers: list[SalientActivationSampler]
    ) -> list[AttackedImage]:
        """Apply the source run's probes before and after the attack, and return a record for each image.

        The two `samplers` collect the activations of both versions of each successful example, split by the
        concept's region after the attack.
        """
        context, output_name = self._context, f"grid:{self._layer.name}"
        inputs = (pixels for example in examples for pixels in (example.original, example.pixels))
        stream, records = context.model.stream_outputs(inputs, [output_name], quick_start=True), []
        for image, example in context.track_items("locating", list(zip(images, examples, strict=True))):
            feature_pair = [outputs[output_name] for _, outputs in islice(stream, 2)]
            original_concept = self._find_original_concept(image, example.target)
            probes = [self._probes[name] for name in (self._concept.name, original_concept) if name is not None]
            heatmaps = [probe.compute_heatmaps(features)[0] for probe in probes for features in feature_pair]
            areas = [float(np.mean(heatmap > HEATMAP_THRESHOLD)) for heatmap in heatmaps]
            if example.is_successful:
                for sampler, features in zip(samplers, feature_pair, strict=True):
                    sampler.add_image(replace(image, class_index=example.target), features, heatmaps[1])
            record = AttackedImage(
                path=image.name,
                label=context.model.classes.get_name(image.class_index or 0),
                target=context.model.classes.get_name(example.target),
                reached=example.is_successful,
                confidence=example.confidence,
                steps=example.step_count,
                distance=int(np.abs(example.pixels.astype(np.int16) - example.original).max()),
                area_before=areas[0],
                area_after=areas[1],
                original_concept=original_concept,
                original_area_before=areas[2] if original_concept else None,
                original_area_after=areas[3] if original_concept else None,
            )
            if len(records) < _MAX_THUMBNAILS:
                record.picture = f"attack/{len(records)}"
                context.result.thumbnails[record.picture] = self._render_example(example, record.distance, heatmaps)
            records.append(record)
        return records

    def _find_original_concept(self, image: ImageRecord, target: int) -> str | None:
        """Return the name of the narrowest concept with `image`'s class but not `target`; cache its probe."""
        assert self._source_result.hint is not None
        reliable = (c for c in self._source_result.hint.concepts if c.layer == self._layer.name and not c.withheld)
        if not (candidates := [c for c in reliable if image.class_index in c.classes and target not in c.classes]):
            return None
        concept = min(candidates, key=lambda candidate: (len(candidate.classes), candidate.name))
        if concept.name not in self._probes:
            self._probes[concept.name] = fit_probe(self._source_result, concept)[0]
        return concept.name

    def _render_example(self, example: AdversarialExample, distance: int, heatmaps: Sequence[np.ndarray]) -> bytes:
        """Return a JPEG row: the original, the adversarial image, the amplified perturbation and the overlays."""
        perturbation = example.pixels.astype(np.float32) - example.original
        amplified = (128 + perturbation * 127 / max(distance, 1)).astype(np.uint8)
        panels = [resize_to_height(image, _THUMBNAIL_HEIGHT) for image in (example.original, example.pixels, amplified)]
        overlays = map(overlay_heatmap, panels[:2] * 2, heatmaps, repeat(self._layer.geometry))
        return encode_jpeg(make_thumbnail_row([*panels, *overlays]))


def _average_areas(areas: Iterable[float | None]) -> float | None:
    """Return the mean of the `areas` that aren't None, or None if all are."""
    defined = [area for area in areas if area is not None]
    return fmean(defined) if defined else None
