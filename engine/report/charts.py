"""Plotly charts, specified as plain dictionaries and drawn when they scroll into view."""

import html
import json
from typing import Any

from markupsafe import Markup

CHART_TAG_PREFIX = '<div class="chart"'

ACCENT_COLOR, WARNING_COLOR, MUTED_COLOR = "#0b6bcb", "#c2410c", "#94a3b8"
PALETTE = (
    *(ACCENT_COLOR, WARNING_COLOR, "#15803d", "#7e22ce", "#ca8a04", "#06b6d4", "#be185d", "#84cc16"),
    *("#1e293b", "#f472b6", "#78350f", "#a78bfa"),
)

_DEFAULT_LAYOUT = {
    "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#1e293b"},
    "margin": {"l": 56, "r": 16, "t": 36, "b": 44},
    "colorway": PALETTE,
    "dragmode": False,  # so that a swipe scrolls the page
    "paper_bgcolor": "rgba(0,0,0,0)",
    "plot_bgcolor": "rgba(0,0,0,0)",
}


def render_chart(figure: dict[str, Any], height: int = 320) -> Markup:
    """Return the HTML element, `height` pixels high, for a `figure` with the keys `data` and `layout`.

    User-supplied text in `figure` must be escaped with `escape_label`.
    """
    content = json.dumps({"data": figure["data"], "layout": _DEFAULT_LAYOUT | figure.get("layout", {})})
    return Markup(CHART_TAG_PREFIX + ' style="height:{}px" data-figure="{}"></div>').format(height, content)


def escape_label(text: str) -> str:
    """Escape the tags, links and `%{...}` placeholders that Plotly would interpret in the label `text`."""
    return html.escape(text, quote=False).replace("%{", "&#37;{")
