"""Rendering of the HTML report and of its text summary."""

import functools
import shlex
from dataclasses import dataclass
from importlib import resources
from pathlib import Path, PureWindowsPath
from types import ModuleType
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from ...export import Preprocessing
from ..plurals import format_count
from ..results.result import StoredResult
from ..results.settings import RunSettings
from ..results.storage import REPORT_GENERATOR_TAG
from ..results.tables import build_image_rows
from . import checks, comparison, concepts, explanations, images, neurons, repair, summary
from .charts import CHART_TAG_PREFIX, render_chart
from .findings import MAX_TOP_FINDINGS, list_audit_findings
from .shares import format_interval
from .thumbnails import ThumbnailRenderer

_MAX_CLASSES_WITH_THUMBNAILS = 30  # a page with thumbnails of hundreds of classes wouldn't load


@dataclass(frozen=True)
class _Section:
    """A section of the report.

    `key` names a field of the result, the template `KEY.html` and the function `view.summarize_KEY(result)`.
    In an audit, a section with `is_technical` is collapsed and omitted from the summary.
    """

    key: str
    title: str
    view: ModuleType
    is_technical: bool = False

    def summarize_result(self, result: StoredResult) -> list[str]:
        """Return this section's summary sentences for `result`."""
        return getattr(self.view, f"summarize_{self.key}")(result)


_SECTIONS = (
    _Section("ace", "Classes", concepts),
    _Section("performance", "Performance", summary),
    _Section("repair", "Repair", repair),
    _Section("evidence", "Occlusion tests", concepts, is_technical=True),
    _Section("tcav", "TCAV", concepts),
    _Section("explanations", "Local explanations", explanations),
    _Section("search", "Search", images),
    _Section("hint", "Neurons", neurons, is_technical=True),
    _Section("localization", "Localization", neurons),
    _Section("sanity", "Sanity check", checks),
    _Section("attack", "Adversarial examples", checks),
    _Section("comparison", "Comparison", comparison),
)
_TITLE_PREFIXES = {
    "repair": "Repair of",
    "search": "Search in the audit of",
    "explain": "Images explained for",
    "evaluate": "Evaluation of",
}


def summarize_findings(result: StoredResult) -> list[str]:
    """Return the summary sentences of `result`, followed by its caveats."""
    main_sections = (section for section in _list_sections(result) if not (section.is_technical and result.ace))
    sentences = [f"Gate {gate.verdict}: {gate.name or gate.rule}. {gate.detail}" for gate in result.gates]
    if result.summary:
        sentences += summary.summarize_first_screen(result)
    for section in main_sections:
        sentences += [] if result.summary and section.key == "ace" else section.summarize_result(result)
    unchecked = [f"Not checked: {sentence}" for sentence in result.summary.unchecked] if result.summary else []
    return sentences + unchecked + _list_caveats(result)


def render_report(result: StoredResult) -> str:
    """Return the report of `result` as a self-contained HTML page."""

    def format_path(path: str | None) -> str:
        return _shorten_path(path, result.provenance.settings)

    model_path = result.repair.source_path if result.repair else result.provenance.model_path
    title = f"{_TITLE_PREFIXES.get(result.command, 'Concept audit of')} {format_path(model_path) or 'a model'}"
    if result.comparison:
        title = f"Comparison of {', '.join(run.name for run in result.comparison.runs)}"
    thumbnails, findings = ThumbnailRenderer(result, format_path), list_audit_findings(result) if result.ace else []
    findings_by_class, cards = concepts.group_findings_by_class(findings), summary.list_cards(result)
    return render_page(
        "report.html",
        title=title,
        result=result,
        sections=_list_sections(result),
        summary=summarize_findings(result),
        caveats=_list_caveats(result),
        top_cards=cards[:MAX_TOP_FINDINGS],
        other_cards=cards[MAX_TOP_FINDINGS:],
        describe_performance=summary.describe_performance,
        findings_by_class=findings_by_class,
        illustrated_classes=[
            class_findings[0].class_result for class_findings in findings_by_class[:_MAX_CLASSES_WITH_THUMBNAILS]
        ],
        thumbnails=thumbnails,
        render_thumbnail=thumbnails.render_thumbnail,
        format_path=format_path,
        metric_name="agreement" if result.provenance.settings.get("labels_from") == "model" else "accuracy",
    )


def _list_caveats(result: StoredResult) -> list[str]:
    sentences = list(result.provenance.caveats)
    if not result.comparison and (cropped_fraction := _compute_cropped_fraction(result)) >= 0.005:
        sentences.append(
            f"The model crops its input and never sees the outer {cropped_fraction:.0%} of a 4:3 image, so the "
            "findings cover only the middle."
        )
    if result.provenance.settings.get("labels_from") == "model":
        sentences.append("The images came without labels, so each was given the model's own prediction.")
    for layer, outcome in result.provenance.gradient_checks.items():
        if outcome != "passed":
            sentences.append(f"The gradient at {layer} couldn't be confirmed by finite differences.")
    if result.skipped:
        sentences.append(f"{format_count(len(result.skipped), 'file was', 'files were')} skipped; the report says why.")
    return sentences


def render_page(template: str, title: str, **context: Any) -> str:
    """Render `template` with `context` as the body of an offline page.

    Plotly's 4 MB script is embedded only if the body contains a chart.
    """
    environment = _get_environment()
    body = Markup(environment.get_template(template).render(title=title, **context))
    plotly_script = ""
    if CHART_TAG_PREFIX in body:
        plotly_script = (resources.files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8")
    page_template = environment.get_template("page.html")
    return page_template.render(
        title=title, body=body, plotly_script=Markup(plotly_script), generator_tag=Markup(REPORT_GENERATOR_TAG)
    )


def _shorten_path(path: str | None, settings: RunSettings) -> str:
    """Return `path` relative to the parent of the input that contains it, or else its last component.

    Reports are shared, so they must not reveal absolute paths.
    """
    if path is None or not (full_path := PureWindowsPath(path)).root:  # accepts both kinds of separator
        return path or ""
    input_paths = [
        settings.get("photo_table", {}).get("folder_path"),
        settings.get("photos_path"),
        settings.get("random_path"),
        settings.get("test_path"),
    ]
    roots = (PureWindowsPath(input_path).parent for input_path in input_paths if input_path)
    root = next((root for root in roots if root in full_path.parents and root != root.parent), full_path.parent)
    return full_path.relative_to(root).as_posix()


def _compute_cropped_fraction(result: StoredResult) -> float:
    """Return the fraction of a 4:3 image that the model's preprocessing crops away."""
    return Preprocessing(**result.provenance.preprocessing).unseen_share_of((3000, 4000))


def _list_sections(result: StoredResult) -> list[_Section]:
    return [section for section in _SECTIONS if getattr(result, section.key) is not None]


@functools.cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = lambda fraction, digits=0: "–" if fraction is None else f"{fraction:z.{digits}%}"
    environment.filters["number"] = lambda value, spec=".2f": "–" if value is None else format(value, spec)
    environment.filters["shell"] = shlex.quote
    environment.filters["anchor"] = lambda name: quote(name.replace(" ", "_"), safe="")
    helpers: dict[str, Any] = {
        "render_chart": render_chart,
        "describe_occurrence": concepts.describe_occurrence,
        "find_class_category": neurons.find_class_category,
        "format_count": format_count,
        "format_interval": format_interval,
        "build_image_rows": build_image_rows,
    }
    environment.globals.update(helpers | {"format_top_neurons": neurons.format_top_neurons})
    return environment
