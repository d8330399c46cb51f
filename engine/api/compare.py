"""Comparison of runs of different models, layers or versions (HINT's supplement, section 4.3)."""

import datetime
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Unpack

from ...export.errors import InputError
from ..comparison.gates_file import GateSource, load_gates
from ..comparison.job import build_comparison
from ..comparison.runs import RunSet, derive_run_names
from ..context.run_context import Controls, validate_controls
from ..data.image_record import get_absolute_path
from ..data.image_sources import ImageSource
from ..pipeline.run_loading import RunSource, load_run
from ..report.result import Result

_MAX_RUNS = 50


def compare(
    runs: Iterable[RunSource] | Mapping[str, RunSource],
    *,
    gates: GateSource | None = None,
    rescore: bool = True,
    photos: ImageSource | None = None,
    truth: str | os.PathLike[str] | None = None,
    device: str = "auto",
    private: bool = False,
    **controls: Unpack[Controls],
) -> Result:
    """Compare runs by accuracy on the same images, by the same concepts, by top neurons and by localization.

    A failed gate raises nothing: see `result.comparison.verdict`.

    Parameters
    ----------
    runs
        Two or more results or their directories, the reference first. The keys of a mapping name the runs.
    gates
        A TOML file of gates, or its tables as mappings.
    rescore
        Whether to run every model on the first run's images, for its accuracy and the first run's concepts.
        Nothing else needs a model or an image.
    photos
        The images to measure on. By default those at the runs' recorded paths.
    truth
        The ground truth of those images, for detectors and segmenters. By default the run's, for its own images.
    device
        The device that rescoring runs on: ``auto``, ``cpu``, ``cuda`` or ``cuda:N``.
    private
        Omit images and paths, and number the runs instead of naming them after their directories.
    **controls
        `seed`, `progress`, `cancel` and `cache_dir`. See `Controls`.
    """
    start_time = time.perf_counter()
    validate_controls("compare", controls)
    runs = [runs] if isinstance(runs, str | os.PathLike | Result) else runs
    sources = list(runs.values() if isinstance(runs, Mapping) else runs)
    if not 2 <= len(sources) <= _MAX_RUNS:
        raise InputError(f"compare takes from 2 to {_MAX_RUNS} runs, and got {len(sources)}.")
    parsed_gates = [] if gates is None else load_gates(gates)
    results = [load_run(source) for source in sources]
    names = list(map(str, runs)) if isinstance(runs, Mapping) else derive_run_names(sources, results)
    if private and not isinstance(runs, Mapping):
        parsed_gates = [gate.replace_run_names(names) for gate in parsed_gates]
        names = [f"run {number}" for number in range(1, len(names) + 1)]
    photos = list(photos) if isinstance(photos, Iterator) else photos  # several models may read them
    run_set = RunSet(results, names, photos, truth, device, controls)
    comparison = build_comparison(run_set, sources, parsed_gates, rescore)

    settings = {"gates_path": get_absolute_path(gates), "photos_path": get_absolute_path(photos), "rescore": rescore}
    updates = {"settings": settings, "seed": controls.get("seed", 0), "gradient_checks": {}, "caveats": []}
    updates["date"] = datetime.date.today().isoformat()
    result = Result(
        command="compare",
        provenance=results[-1].provenance.model_copy(update=updates),
        timings={"total": time.perf_counter() - start_time},
        skipped=run_set.skipped,
        comparison=comparison,
        pictures=run_set.thumbnails,
    )
    return result.without_photos() if private else result
