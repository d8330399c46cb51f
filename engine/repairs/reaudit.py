"""The audit of a repaired model, which says what is left. It skips the neurons, which affect no finding."""

from dataclasses import replace

from ..context.pipeline_context import PipelineContext
from ..context.run_context import Controls
from ..features.whole_images import WholeImagePass
from ..pipeline.audit_job import AuditJob
from ..pipeline.discovery_job import DiscoveryJob
from ..pipeline.task_labels import group_by_labels
from ..results.repair import Repair
from ..results.result import StoredResult
from ..results.settings import DiscoverySettings, RunSettings
from ..visualization.thumbnails import add_thumbnail_row, decode_jpeg
from .job import RepairJob

_MAX_EXAMPLE_COUNT = 6


def add_remaining_findings(context: PipelineContext, job: RepairJob, section: Repair, controls: Controls) -> None:
    """Audit the repaired classes with the images of `job`, and store the findings and their pictures in `section`."""
    with context.track_stage("auditing the repaired model"):
        result = _run_audit(job, context.result.settings, controls)
    summary = section.remaining = result.summary
    assert summary is not None
    # The repair's own checks measure accuracy, on images that it wasn't fitted on.
    summary.findings = [finding for finding in summary.findings if finding.kind != "performance"]
    keys_by_name = {item.name: [image.picture for image in item.examples] for item in result.slices or ()}
    keys_by_name |= {item.name: [item.picture] for item in result.rare_concepts or () if item.picture}
    for class_result in result.classes.values():
        keys_by_name |= {item.name: [item.context_picture] for item in class_result.concepts if item.context_picture}
    for finding in summary.findings:
        if finding.name and (keys := keys_by_name.get(finding.name)):
            examples = (decode_jpeg(result.pictures[key]) for key in keys[:_MAX_EXAMPLE_COUNT])
            row_key = add_thumbnail_row(context.result.thumbnails, f"repair/remaining/{finding.name}", examples)
            section.remaining_pictures[finding.name] = row_key


def _run_audit(job: RepairJob, settings: RunSettings, controls: Controls) -> StoredResult:
    with PipelineContext("audit", job.create_repaired_model(), controls) as context:
        context.result.settings |= settings
        layers = context.resolve_and_verify_layers(settings.get("layers", [])[-1:] or None)
        records = [image.record for image in job.images]
        if records[0].label_set is None:
            by_class = {
                i: [x for x in records if x.class_index == i] for i in sorted({x.class_index or 0 for x in records})
            }
        else:
            by_class = group_by_labels(context, ((record, record.class_indices) for record in records))
        dataset = replace(job.source.dataset, by_class=by_class, class_indices=job.repaired_classes)
        image_pass = WholeImagePass(context, layers)
        discovery_job = DiscoveryJob(context, dataset, DiscoverySettings.model_validate({}), None, image_pass)
        return AuditJob(context, layers, dataset, image_pass, discovery_job).build_result([])
