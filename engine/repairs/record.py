"""The `Repair` record: a refitted layer's accuracies and attribution shares, and the verdict on it."""

from collections.abc import Sequence
from functools import partial
from itertools import compress

import numpy as np

from ..context.pipeline_context import PipelineContext
from ..data.image_record import ImageRecord
from ..data.splits import interleave
from ..results.concepts import MIN_SIGNIFICANT_SHARE
from ..results.evaluation import ErrorSlice
from ..results.repair import ImageRequest, Repair, ShareChange
from ..visualization import thumbnails
from .attribution_change import measure_concept_changes, measure_global_cue_change
from .evaluation import GroupPredictions
from .job import RepairJob
from .labeled_images import LabeledImages, get_class_name
from .regions import ConceptSelection
from .selection import RepairRequest
from .shortcuts import Counterfactual
from .verdict import Evidence

_ENOUGH_IMAGES = 30  # of one kind, to show a gain of about 25 points
_EXAMPLE_COUNT = 6


def build_repair_section(
    context: PipelineContext,
    job: RepairJob,
    request: RepairRequest,
    selections: Sequence[ConceptSelection],
    test_images: LabeledImages | None,
) -> Repair:
    """Evaluate the last layers of `job`, which carried out `request`. The output paths are None."""
    network, real = context.model.network, job.evaluate_real_images()
    edited = job.evaluate_edited_images(real)
    test = None if test_images is None else job.evaluate_test_images(test_images)
    real_check, edited_check, test_check = (
        item and item.build_check(partial(get_class_name, context), context.create_rng("gain"))
        for item in (real, edited, test)
    )
    assert real_check is not None
    changes = _measure_share_changes(context, job, request, selections)
    repaired_changes = [change for change in changes if change.is_repaired]
    evidence = Evidence(
        edited_check,
        real_check,
        test_check,
        # The held-out images can make a shortcut significant that the audit didn't confirm, but not the reverse.
        is_significant=any(shortcut.is_significant for shortcut in job.shortcuts)
        or any(item.before_interval and item.before_interval[0] > MIN_SIGNIFICANT_SHARE for item in repaired_changes),
        is_on_object=any(shortcut.is_on_object for shortcut in job.shortcuts),
        has_large_edit_area=any(shortcut.has_large_edit_area for shortcut in job.editable_shortcuts),
    )
    failure, main_check = evidence.get_rejection_reason(), edited_check or real_check
    main_check.before.share = _average_shares([change.before for change in repaired_changes])
    main_check.after.share = _average_shares([change.after for change in repaired_changes])
    seen_classes = {index for image in job.images for index in image.record.class_indices}
    return Repair(
        concepts=[name for shortcut in job.shortcuts for name in shortcut.list_names()],
        slices=[pattern.name for pattern in request.patterns if isinstance(pattern, ErrorSlice)],
        measure=job.examples.measure,
        method=job.selection.candidate.method,
        penalty=job.selection.candidate.penalties.l2,
        before=main_check.before,
        after=main_check.after,
        gain_interval=(edited or real).compute_worst_group_interval(context.create_rng("worst group")),
        conflicting=edited_check and edited_check.conflicting,
        aligned=edited_check and edited_check.aligned,
        real=real_check,
        test=test_check,
        gain_measured_on=evidence.find_gain_source(),
        failure=failure,
        needed_images=_list_needed_images(context, real) if evidence.needs_more_images() else [],
        shares=changes,
        fitted_digests=sorted({image.record.digest for image in job.training_images}),
        fitted_photos=len(job.training_images),
        checked_photos=len(job.validation_images),
        counterfactuals=len(job.training_counterfactuals),
        unseen_classes=len(network.labels) - len(seen_classes) if network.task == "classification" else 0,
        source_path=network.source,
        source_sha256=network.sha256,
        model_path=None,
        head_path=None,
        learnt_picture=_draw_counterfactuals(context, job.training_counterfactuals, "repair/learnt"),
        checked_picture=_draw_counterfactuals(context, job.validation_counterfactuals, "repair/checked"),
        conflicting_picture=_draw_conflicting_images(context, job),
    )


def _measure_share_changes(
    context: PipelineContext, job: RepairJob, request: RepairRequest, selections: Sequence[ConceptSelection]
) -> list[ShareChange]:
    images, contexts = job.validation_images, (context, context.copy_with_model(job.create_repaired_model()))
    changes = [measure_global_cue_change(contexts, *item, images) for item in request.cues.items()]
    changes += [change for selection in selections for change in measure_concept_changes(contexts, selection, images)]
    context.result.thumbnails |= {
        item.picture: request.result.pictures[item.picture] for item in changes if item.picture
    }
    return changes


def _average_shares(shares: list[float | None]) -> float | None:
    """Return the mean of `shares`, or None if there are none or any of them is None."""
    defined = [share for share in shares if share is not None]
    return float(np.mean(defined)) if 0 < len(defined) == len(shares) else None


def _list_needed_images(context: PipelineContext, real: GroupPredictions) -> list[ImageRequest]:
    """Return the kinds of image that contradict a shortcut and are scarce in `real`, or all kinds if none is scarce."""
    requests = []
    for shortcut, _, has_shortcut, _ in real.observations:
        masks: dict[int | None, np.ndarray] = {i: real.class_indices == i for i in sorted(shortcut.class_indices)}
        masks[None] = ~np.isin(real.class_indices, list(shortcut.class_indices))
        for class_index, in_class in masks.items():
            classes = np.unique(real.class_indices[in_class])
            for has_concept in (True, False):
                if shortcut.find_conflicts(classes, np.full(len(classes), has_concept)).any():
                    request = ImageRequest(
                        label=get_class_name(context, int(classes[0])) if len(classes) == 1 else None,
                        concept=shortcut.get_name(class_index),
                        has_concept=has_concept,
                        image_count=int(np.sum(in_class & (has_shortcut == has_concept))),
                    )
                    requests.append(request)
    return [request for request in requests if request.image_count < _ENOUGH_IMAGES] or requests


def _draw_counterfactuals(context: PipelineContext, edits: Sequence[Counterfactual], key: str) -> str | None:
    """Store a thumbnail of some images of `edits`, above their counterfactuals, and return `key`."""
    if not edits:
        return None
    displayed = _select_examples(edits, [edit.image.record for edit in edits])
    rows = [edit.image.pixels for edit in displayed], [edit.render_pixels() for edit in displayed]
    rows = [[thumbnails.resize_to_height(pixels, thumbnails.THUMBNAIL_SIZE) for pixels in row] for row in rows]
    context.result.thumbnails[key] = thumbnails.encode_jpeg(np.vstack(list(map(thumbnails.make_thumbnail_row, rows))))
    return key


def _draw_conflicting_images(context: PipelineContext, job: RepairJob) -> str | None:
    images = list(compress(job.images, job.is_conflicting))
    pixels = [image.pixels for image in _select_examples(images, [image.record for image in images])]
    return thumbnails.add_thumbnail_row(context.result.thumbnails, "repair/conflicting", pixels) if pixels else None


def _select_examples[Item](items: Sequence[Item], records: Sequence[ImageRecord]) -> list[Item]:
    """Return a few of `items`, taken round-robin from the classes of their `records`, and from different groups."""
    by_class: dict[int | None, dict[str, Item]] = {}
    for item, record in zip(items, records, strict=True):
        by_class.setdefault(record.class_index, {}).setdefault(record.group_id, item)
    return list(interleave(groups.values() for groups in by_class.values()))[:_EXAMPLE_COUNT]
