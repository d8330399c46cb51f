"""The index page of a batch."""

from types import SimpleNamespace

from support.browser import PHONE_VIEWPORT, list_clipped_elements, open_report

from conceptrt.engine.report.page import render_page


def test_index_fits_phone(tmp_path):
    fields = {"model": "efficientnet_candidate", "photos": "validation_images_north", "layer": "features.denseblock3"}
    details = {
        "folder": "task",
        "seconds": 12.0,
        "device": "cpu",
        "findings": ["For boat, the model relies on boat-1."],
    }
    done = SimpleNamespace(**fields, **details, analysis="audit", status="done")
    failed = SimpleNamespace(**fields, analysis="hint", status="failed", message="The layer has no feature map.")
    summary = SimpleNamespace(tasks=[done, failed], failed=[failed], seed=0)
    (report_path := tmp_path / "index.html").write_text(render_page("batch.html", "Plan", summary=summary), "utf-8")
    with open_report(report_path, viewport=PHONE_VIEWPORT) as page:
        assert "1 of 2 tasks is done" in page.inner_text(".summary")
        assert list_clipped_elements(page) == []
