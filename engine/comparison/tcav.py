"""TCAV scores of one run's discovered concepts on the models of the other compared runs."""

import logging
from pathlib import Path

from ...export.errors import InputError
from ..context.pipeline_context import PipelineContext
from ..pipeline.labeling import list_images_by_class
from ..pipeline.run_loading import load_model, resolve_image_source
from ..pipeline.tcav_concepts import DiscoveredConcepts
from ..pipeline.tcav_job import build_tcav_section
from ..report.result import Result
from .effects import EffectTable
from .runs import RunSet

logger = logging.getLogger(__name__)


def rescore_concepts(runs: RunSet, table: EffectTable, is_enabled: bool, is_required: bool) -> list[str]:
    """Add to `table` the scores of the source run's concepts on every run that analyzed classes and lacks them.

    If the source run has no TCAV statistics, they are computed only if a gate needs them (`is_required`).
    Unless `is_enabled`, nothing is scored. Return a note on each success and failure. Notes contain no paths,
    because a private report includes them.
    """
    source_index, notes = runs.find_source_index(), []
    if source_index is None or not (is_required or runs.results[source_index].provenance.get_discovery_settings().full):
        return []
    source_name = runs.names[source_index]
    for run_index, (run_name, result) in enumerate(zip(runs.names, runs.results, strict=True)):
        has_classes = result.ace or result.tcav or result.hint or result.repair
        if not has_classes or table.has_scored_concepts(source_index, run_index):
            continue
        if reason := _rescore_run(runs, table, source_index, run_index) if is_enabled else "rescoring is turned off":
            notes.append(
                f"{run_name} lacks the concepts discovered in {source_name}, and {reason}. Run `conceptrt tcav "
                f"MODEL PHOTOS --concepts {source_name} -o OUT` with its model, and compare with OUT."
            )
        else:
            notes.append(f"The concepts discovered in {source_name} were scored again on the model of {run_name}.")
            if result.ace and run_index != source_index:
                notes[-1] += f" To compare those discovered in {run_name}, put it first."
    return notes


def _rescore_run(runs: RunSet, table: EffectTable, source_index: int, run_index: int) -> str | None:
    """Score the source run's concepts on run `run_index`. Return the failure reason, or None."""
    source_result, result = runs.results[source_index], runs.results[run_index]
    settings = result.provenance.settings
    images = settings.get("photos_path") if runs.images is None else runs.images
    if not source_result.arrays:
        return "they were saved without their examples"
    if images is None or (runs.images is None and not Path(str(images)).exists()):
        return "its photos can't be found (--photos points to them)"
    failure_reason = "its model can't be reopened"
    try:
        model = load_model(result, None, runs.controls, runs.device)
        failure_reason = "they couldn't be scored on its photos"
        with PipelineContext("tcav", model, runs.controls) as context:
            layers = context.resolve_and_verify_layers(settings.get("layers"), calibrate_grids=False)
            source = DiscoveredConcepts(context, source_result, None)
            # The run itself passed or waived the accuracy check.
            by_class = list_images_by_class(context, resolve_image_source(result, images), check_accuracy=False)
            section = build_tcav_section(context, source, layers, by_class, [], settings.get("random_path"))
            rescored = Result(**context.build_result_fields(), tcav=section)
    except InputError as error:
        logger.warning("Can't rescore for %s: %s", runs.names[run_index], error)
        return failure_reason
    runs.skipped.extend([entry for entry in rescored.skipped if entry not in runs.skipped])
    return None if table.add_result(run_index, rescored, rescored=True) else "it has none of their classes"
