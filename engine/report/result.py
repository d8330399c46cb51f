"""The result type that every analysis returns."""

import html
import os
from pathlib import Path
from typing import Any

from ..plurals import format_count
from ..results.result import StoredResult
from ..results.run_writer import open_run
from ..results.storage import read_result
from ..results.tables import build_tables, write_tables
from .page import render_report, summarize_findings


class Result(StoredResult):
    """The result of one run, with its report. Sections that the run didn't compute are None."""

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write report.html, results.json and the arrays, together or not at all, and return the report's path.

        A run of another command or on another model is replaced only with `overwrite`.
        """
        with open_run(Path(folder), self.command, overwrite=overwrite) as writer:
            writer.set_result(self)
        return writer.report_path

    def to_html(self) -> str:
        """Return the report as one HTML page that works offline."""
        return render_report(self)

    def findings(self) -> list[str]:
        """Return the report's summary as plain-text sentences."""
        return summarize_findings(self)

    def tables(self) -> dict[str, list[dict[str, Any]]]:
        """Return the result as flat tables by name. Each can be passed to `pandas.DataFrame`."""
        return build_tables(self)

    def to_csv(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write each table of `tables` to `folder/NAME.csv`, and return the paths."""
        return write_tables(self, folder)

    def __repr__(self) -> str:
        """Return the command, the model, the sections and their class and concept counts."""
        sections = [name for name, field in type(self).model_fields.items() if field.default is None]
        lines = [
            f"Result of {self.command}",
            f"model: {self.provenance.model_path or 'no path'} (SHA-256 {self.provenance.model_sha256[:12]})",
            f"sections: {', '.join(name for name in sections if getattr(self, name) is not None) or 'none'}",
        ]
        for name, section in (("ace", self.ace), ("tcav", self.tcav)):
            if section:
                class_count = len({class_result.index for class_result in section.classes})
                concept_count = len({concept.name for item in section.classes for concept in item.concepts})
                lines.append(f"{name}: {format_count(class_count, 'class')}, {format_count(concept_count, 'concept')}")
        if self.hint:
            lines.append(f"hint: {format_count(len({probe.name for probe in self.hint.concepts}), 'concept')}")
        return "\n  ".join(lines)

    __str__ = __repr__

    def _repr_html_(self) -> str:
        # An iframe isolates the report's styles and scripts from the notebook's.
        page = html.escape(self.to_html())
        return f'<iframe srcdoc="{page}" sandbox="allow-scripts" style="width:100%;height:720px;border:0"></iframe>'


def load(folder: str | os.PathLike[str]) -> Result:
    """Load the result that `Result.save` or a command wrote to the directory `folder`."""
    return read_result(Result, Path(folder))
