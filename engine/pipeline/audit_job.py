"""The steps of an audit, in order: the pass over all images, rare concepts, discovery, and their links."""

import operator
from dataclasses import dataclass

from ...export import Layer
from ..context.pipeline_context import PipelineContext
from ..data.image_sources import ImageSource
from ..features.whole_images import WholeImagePass
from ..report.result import Result
from ..report.summary import build_summary
from .concept_links import link_concepts
from .dataset import Dataset
from .discovery_job import DiscoveryJob
from .hint_job import HintJob
from .task_evaluation_job import create_evaluation_job


@dataclass(frozen=True)
class AuditJob:
    """The audit of `dataset` at `layers`. Without a `hint_job`, the neurons are left out, which affect no finding."""

    context: PipelineContext
    layers: list[Layer]
    dataset: Dataset
    image_pass: WholeImagePass
    discovery_job: DiscoveryJob
    hint_job: HintJob | None = None
    normal_index: int | None = None

    def build_result(self, source: ImageSource) -> Result:
        """Run every step. `source` is where `dataset` came from, whose table may have further columns."""
        context, job, hint_job, image_pass = self.context, self.discovery_job, self.hint_job, self.image_pass
        layer, by_class = self.layers[-1], self.dataset.by_class
        # A dense model's images have many classes each, of which most are too rare to audit.
        hint_classes = list(job.splits) if context.model.network.dense_outputs else self.dataset.class_indices
        nodes, hint_images = hint_job.select_inputs(by_class, hint_classes) if hint_job else ([], [])
        image_pass.reserve_images(reserved := [*job.list_whole_images(), *hint_images])
        evaluation_job = create_evaluation_job(context, layer, self.dataset, reserved, self.normal_index)
        samplers, hint_stream = hint_job.stream_activations(image_pass, hint_images) if hint_job else ([], ())
        evaluation = evaluation_job.run_pass(source, image_pass, hint_images, hint_stream)
        min_prevalences = evaluation_job.find_rare_concepts(evaluation, image_pass, job.splits)
        job.isolate_marks(evaluation.rare_concepts, evaluation.survey.dictionary, layer)
        image_count = sum(map(len, by_class.values()))
        tasks = [
            lambda: job.build_sections(self.layers, fit_probes=hint_job is not None),
            lambda: hint_job.build_section(image_pass, nodes, samplers, image_count) if hint_job else (None, None),
        ]
        concurrency = 2 if context.model.device.is_cuda else 1  # the rest of HINT is computed on the host
        sections = context.reporter.map_concurrently(operator.call, tasks, concurrency)
        (ace_section, evidence_section), (hint_section, attachments) = sections
        if attachments is not None:
            context.result.add_attachments(attachments)
        result = Result(**context.build_result_fields(), ace=ace_section, evidence=evidence_section, hint=hint_section)
        result.performance, result.slices = evaluation.performance, evaluation.slice_records
        result.rare_concepts = [mark.record for mark in evaluation.rare_concepts]
        result.min_rare_prevalences = min_prevalences
        link_concepts(context, evaluation, result, image_pass, layer, job.decode_baselines)
        image_pass.clear_cache()
        result.summary = build_summary(result)
        return result
