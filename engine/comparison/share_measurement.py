"""Evaluation of one class's concepts on any model: attribution shares, and accuracy with and without each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..attribution.counterfactuals import paste_region, remove_region
from ..attribution.logits import compute_logits
from ..attribution.pasting import pair_with_baselines
from ..attribution.shares import ShareEstimate, measure_shares
from ..context.run_context import RunContext
from ..data.decoding import DecodedImage
from ..evaluation.group_accuracy import list_groups, summarize_groups
from ..pipeline.dense_objects import compute_position_weights
from ..results.comparison import RunShare
from ..results.repair import GroupAccuracy
from ..runtime.model import Model
from ..runtime.presence import find_present_classes
from ..runtime.threads import map_parallel
from .concept_sample import ConceptSample, Donor, SampledConcept
from .input_frames import InputFrame

type _Variant = tuple[int | None, int]  # the concept that is removed or pasted, if any, and the image's row

_MIN_VISIBLE_FRACTION = 0.5


class ModelEvaluator:
    """Measures `sample`, which was decoded for the model `source`, on `context.model`.

    `class_map` maps the class indices of `source` to those of `context.model`, and must have the sample's class.
    """

    def __init__(self, context: RunContext, source: Model, sample: ConceptSample, class_map: Mapping[int, int]) -> None:
        self._context, self._source, self._sample, self._class_map = context, source, sample, class_map
        self._frame = InputFrame(source, context.model)
        self._images = dict(zip(sample.images, map_parallel(self._frame.convert_image, sample.images), strict=True))
        self._class_index = class_map[sample.images[0].record.class_index or 0]

    def evaluate_concepts(self, run_index: int, baselines: Sequence[DecodedImage]) -> list[RunShare]:
        """Return each concept's share against `baselines`, and its group accuracies."""
        estimate, entries = self._measure_shares(baselines), []
        for index, (item, groups) in enumerate(zip(self._sample.concepts, self._measure_groups(), strict=True)):
            share, interval = estimate.get_share_and_interval(index)
            caveat = self._describe_caveat(item)
            entries.append(RunShare(run=run_index, share=share, interval=interval, groups=groups, caveat=caveat))
        return entries

    def _measure_shares(self, baselines: Sequence[DecodedImage]) -> ShareEstimate:
        """Estimate the shares on the class's images, with each concept pasted into its `pasted_rows`."""
        sample, masks_by_image = self._sample, {}
        for row, image in enumerate(sample.images[: sample.class_image_count]):
            pixels = self._images[image].pixels
            masks = np.array([self._frame.convert_mask(mask, image) for mask in sample.masks[row]])
            for index, item in reversed(list(enumerate(sample.concepts))):  # the most important ends on top
                if row in item.pasted_rows:
                    donor_pixels, mask = self._convert_donor(item.get_donor(row))
                    pixels = paste_region(pixels, donor_pixels, mask)
                    masks &= ~mask
                    masks[index] |= mask
            masks_by_image[replace(self._images[image], pixels=pixels)] = masks
        converted = map_parallel(lambda image: self._images.get(image) or self._frame.convert_image(image), baselines)
        weights = compute_position_weights(self._context, self._class_index, list(masks_by_image), None)
        pairs = pair_with_baselines(list(masks_by_image), list(converted), weights)
        shares = measure_shares(
            self._context, self._class_index, pairs, lambda batch: [masks_by_image[i] for i in batch]
        )
        return shares.estimate

    def _measure_groups(self) -> list[list[GroupAccuracy]]:
        """Return each concept's groups. Every image counts twice: unedited, and with the concept removed or pasted."""
        sample = self._sample
        rows = [row for row, image in enumerate(sample.images) if image.record.class_index in {None, *self._class_map}]
        records = [sample.images[row].record for row in rows]

        def render_variant(variant: _Variant) -> np.ndarray:
            index, row = variant
            image, pixels = sample.images[row], self._images[sample.images[row]].pixels
            if index is None:
                return pixels
            if (mask := sample.concepts[index].masks.get(row)) is not None:
                return remove_region(pixels, self._frame.convert_mask(mask, image))
            return paste_region(pixels, *self._convert_donor(sample.concepts[index].get_donor(row)))

        variants = [(index, row) for index in (None, *range(len(sample.concepts))) for row in rows]
        class_indices = [record.class_index for record in records]
        unedited, *edited = self._judge_variants(variants, render_variant, class_indices)
        labels = [None if index is None else self._source.classes.get_name(index) for index in class_indices]
        return [
            summarize_groups(
                list_groups(
                    labels * 2, [(row in item.masks) != is_edited for is_edited in (False, True) for row in rows]
                ),
                item.concept.name,
                np.concatenate([unedited, is_edit_correct]),
                [record.group_id for record in records] * 2,
            )
            for item, is_edit_correct in zip(sample.concepts, edited, strict=True)
        ]

    def _judge_variants(
        self,
        variants: Sequence[_Variant],
        render: Callable[[_Variant], np.ndarray],
        class_indices: Sequence[int | None],
    ) -> np.ndarray:
        """Return whether each of `variants` is predicted correctly, with a column for each of `class_indices`.

        Any model but a classifier is right if it reports the sample's class in the images of that class alone. A
        regressor reports it above the midpoint between its outputs for the unedited images with and without it.
        """
        context, model, index = self._context, self._context.model, self._class_index
        stage = "taking concepts out", model.classes.get_name(index)
        if model.task == "classification":
            rows = compute_logits(context, variants, render, stage).reshape(-1, len(class_indices), len(model.classes))
            targets = [model.get_target(index if i is None else self._class_map[i]) for i in class_indices]
            is_predicted = np.array(
                [[target.is_correct(x) for target, x in zip(targets, row, strict=True)] for row in rows]
            )
            return is_predicted != [i is None for i in class_indices]
        has_class = np.arange(len(class_indices)) < self._sample.class_image_count
        if model.task == "regression":
            values = compute_logits(context, variants, render, stage)[:, index].reshape(-1, len(class_indices))
            return (values > (values[0, has_class].mean() + values[0, ~has_class].mean()) / 2) == has_class
        stream = model.stream_outputs(
            variants, ["logits", "dense_logits"][: 1 + (model.task == "segmentation")], render
        )
        stream = context.track_items(stage[0], stream, stage[1], len(variants))
        is_reported = [find_present_classes(model, outputs)[index] for _, outputs in stream]
        return np.reshape(is_reported, (-1, len(class_indices))) == has_class

    def _convert_donor(self, donor: Donor) -> tuple[np.ndarray, np.ndarray]:
        """Return the pixels and the mask of `donor` in the input of this model."""
        image = self._frame.convert_stored_image(donor.image) if donor.is_stored else self._images[donor.image]
        return image.pixels, self._frame.convert_mask(donor.mask, donor.image)

    def _describe_caveat(self, item: SampledConcept) -> str | None:
        visible = np.mean([self._frame.compute_visible_fraction(donor.mask, donor.image) for donor in item.donors])
        if visible < _MIN_VISIBLE_FRACTION:
            return f"its preprocessing crops {1 - visible:.0%} of {item.concept.name} away"
        if item.missing_rows and not item.pasted_rows:
            return f"{item.concept.name} is in only {item.found_count} of these images"
        return None
