"""The runs of one comparison, their names, and the state that its steps share."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..context.run_context import Controls
from ..data.hierarchy_graph import normalize_name
from ..data.image_record import get_absolute_path
from ..data.image_sources import ImageSource
from ..pipeline.run_loading import RunSource
from ..report.result import Result
from ..results.comparison import ComparedRun
from ..results.result import SkippedFile


@dataclass(frozen=True)
class RunSet:
    """The compared `results`, and the options for rerunning their models. Steps add to `thumbnails` and `skipped`."""

    results: Sequence[Result]
    names: Sequence[str]
    images: ImageSource | None
    truth: str | os.PathLike[str] | None
    device: str
    controls: Controls
    thumbnails: dict[str, bytes] = field(default_factory=dict)
    skipped: list[SkippedFile] = field(default_factory=list)

    def find_source_index(self) -> int | None:
        """Return the index of the first run that discovered any concept, or None."""
        has_concepts = [bool(run.ace and any(c.concepts for c in run.ace.classes)) for run in self.results]
        return has_concepts.index(True) if any(has_concepts) else None

    def copy_thumbnail(self, run_index: int, key: str | None) -> str | None:
        """Copy a run's thumbnail `key` to `thumbnails` under a per-run key. Return that key, or None if absent."""
        if key is None or key not in self.results[run_index].pictures:
            return None
        self.thumbnails[f"comparison/{run_index}/{key}"] = self.results[run_index].pictures[key]
        return f"comparison/{run_index}/{key}"


def derive_run_names(sources: Sequence[RunSource], results: Sequence[Result]) -> list[str]:
    """Return each run's directory name, or model name for an in-memory result. Duplicates are numbered."""
    names = []
    for source, result in zip(sources, results, strict=True):
        if isinstance(source, Result):
            names.append(Path(result.provenance.model_path or "run").name.removesuffix(".onnx"))
        else:
            path = Path(os.path.normpath(get_absolute_path(source) or ""))
            names.append((path.parent if Path(source).is_file() else path).name)
    counts = Counter(map(normalize_name, names))
    return [name if counts[normalize_name(name)] == 1 else f"{name} #{n}" for n, name in enumerate(names, start=1)]


def describe_run(name: str, source: RunSource, result: Result) -> ComparedRun:
    """Return the record that identifies the run `result`, which was loaded from `source`."""
    provenance = result.provenance
    return ComparedRun(
        name=name,
        path=get_absolute_path(source),
        command=result.command,
        model_path=provenance.model_path,
        model_sha256=provenance.model_sha256,
        layers=provenance.settings.get("layers", []),
        performance=result.performance,
        slice_error_rates=None if result.slices is None else [(item.label, item.error_rate) for item in result.slices],
        warning_count=sum(item.severity == "warning" for item in result.summary.findings) if result.summary else None,
        unanalyzed_classes=list(result.ace.left_out) if result.ace else [],
    )
