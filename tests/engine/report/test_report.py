import re
from pathlib import Path

import pytest
from support.browser import open_report
from support.demo import CLASS_NAMES, TAINTED_MODEL_PATH, draw_labeled_scenes, write_class_directories
from support.runs import SMALL_SETTINGS

from conceptrt.engine import Model, audit, explain, load, repair
from conceptrt.engine.report.concepts import describe_verdict
from conceptrt.engine.report.findings import list_audit_findings

HTML_INJECTION_LABEL = "<a href='x' id='made'>boat</a><script>made = 1</script>%{y}\"'"
EXPAND_ALL_SCRIPT = "document.querySelectorAll('details').forEach((details) => (details.open = true))"
IS_IN_VIEWPORT_SCRIPT = (
    "(e) => (box => box.height > 0 && box.top >= -1 && box.top < innerHeight)(e.getBoundingClientRect())"
)


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    """Return the output directory of an audit whose input has one damaged file."""
    run_directory = tmp_path_factory.mktemp("report")
    image_directory = write_class_directories(run_directory / "photos", 40)
    (image_directory / "boat/damaged.png").write_text("no photo")
    audit(TAINTED_MODEL_PATH, image_directory).save(run_directory)
    return run_directory


@pytest.fixture(scope="module")
def report_path(run_directory):
    return run_directory / "report.html"


def test_pages_open_offline_and_escape_labels(tmp_path):
    model = Model(TAINTED_MODEL_PATH, labels=[HTML_INJECTION_LABEL, *CLASS_NAMES[1:]])
    images = [(pixels, CLASS_NAMES.index(label)) for pixels, label in draw_labeled_scenes(30)]
    images.append((tmp_path / "<img src=x id=made>.png", 0))
    result = audit(model, images, classes=[0, 1], full=True, settings=SMALL_SETTINGS)
    concept = f"{HTML_INJECTION_LABEL}-1"
    results = [result, explain(result, images, concept=concept), repair(result, concepts=concept, photos=images)]
    for page_result in results:
        with open_report(page_result.save(tmp_path / page_result.command)) as page:
            page.evaluate(EXPAND_ALL_SCRIPT)
            assert HTML_INJECTION_LABEL in page.inner_text(".summary")
            assert "<img src=x id=made>.png" in page.inner_text("#skipped")
            assert page.evaluate("typeof made") == "undefined"
            assert page.locator(".chart a").count() == 0
            assert page.locator(".chart").count() >= (5 if page_result is result else 0)
            assert page.evaluate("[...document.images].every((image) => image.naturalWidth)")
            assert page.locator(".tile, .thumbnail").count() >= 4


def test_shortcut_is_first_finding_in_viewport(report_path):
    with open_report(report_path, viewport={"width": 1280, "height": 720}) as page:
        first_finding = page.locator(".finding").first
        assert re.match(
            r"boat\s*off the object small area\s+boat-1 is the clear part.*\s+For boat, the model relies on boat-1",
            first_finding.inner_text(),
        )
        assert first_finding.locator(".tile").count() == 3
        assert sum(first_finding.bounding_box()[key] for key in ("y", "height")) < 720
        assert re.search(r"\d{4}-\d\d-\d\d .* 1 file skipped", page.inner_text("header"))
        assert page.evaluate("document.body.scrollHeight") < 4000


def test_links_expand_their_class_or_concept(run_directory, report_path):
    classes = load(run_directory).ace.classes
    with open_report(report_path, "#concept-tree-3") as page:
        assert page.locator("#concept-tree-3 .terms").evaluate(IS_IN_VIEWPORT_SCRIPT)
        links = set(page.eval_on_selector_all("a[href^='#']", "(all) => all.map((a) => a.getAttribute('href'))"))
        assert links >= {f"#concept-{concept.name}" for class_result in classes for concept in class_result.concepts}
        assert links >= {f"#class-{class_result.index}" for class_result in classes}
        assert [link for link in links if page.locator(f"[id='{link[1:]}']").count() != 1] == []
        page.click(".listing a[href='#class-2']")
        page.locator("#concept-flower-1").wait_for()
        page.click("header a[href='#skipped']")
        assert "photos/boat/damaged.png" in page.inner_text("#skipped")


def test_viewer_opens_by_keyboard_and_shows_file(run_directory, report_path):
    with open_report(report_path) as page:
        tile = page.locator(".finding .tile").nth(1)
        tile.focus()
        page.keyboard.press("Enter")
        assert (run_directory / page.inner_text("#viewer .file")).parent == run_directory / "photos/boat"
        assert (run_directory / page.inner_text("#viewer .file")).is_file()
        assert page.locator("#viewer svg").bounding_box()["width"] > 3 * tile.bounding_box()["width"]
        assert page.get_attribute("#viewer svg", "viewBox") == "0 0 96 96"
        assert page.eval_on_selector("#viewer path", "(path) => getComputedStyle(path).fill") == 'url("#hatch")'
        page.keyboard.press("Escape")
        assert not page.is_visible("#viewer")
        assert tile.evaluate("(tile) => tile === document.activeElement")


def test_print_layout_fits_two_pages(report_path):
    with open_report(report_path) as page:
        page.evaluate(EXPAND_ALL_SCRIPT)
        assert len(re.findall(rb"/Type\s*/Page\b", page.pdf(format="A4"))) <= 2
        page.emulate_media(media="print")
        assert page.locator(".finding .tile").first.is_visible()
        assert "1 file was skipped" in page.inner_text("main")


def test_layout_fits_mobile_viewport(report_path):
    with open_report(report_path, viewport={"width": 360, "height": 740}, has_touch=True) as page:
        assert page.locator(".finding .tile").first.evaluate(IS_IN_VIEWPORT_SCRIPT)
        page.evaluate(EXPAND_ALL_SCRIPT)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        heights = page.eval_on_selector_all(".tile, .thumbnail", "(all) => all.map((element) => element.offsetHeight)")
        assert min(heights) >= 50
        assert page.evaluate("[...document.querySelectorAll('.chart')].every((c) => c.layout.dragmode === false)")


def test_large_class_table_paginates_sorts_and_filters(run_directory, tmp_path):
    result = load(run_directory)
    boat, classes = result.ace.classes[0], []
    for index in range(1000):
        concepts = [
            concept.model_copy(update={"name": f"kind {index}-{rank}"}) for rank, concept in enumerate(boat.concepts)
        ]
        concepts[0].share = 0.5 + index / 2000
        classes.append(boat.model_copy(update={"index": index, "label": f"kind {index}", "concepts": concepts}))
    result.ace.classes = classes
    with open_report(result.save(tmp_path), "#concept-kind_777-0") as page:
        assert page.locator("#concept-kind_777-0").evaluate(IS_IN_VIEWPORT_SCRIPT)
        names = page.locator(".listing:has-text('Leading share') tbody td:first-child")
        assert names.count() == 50
        page.click(".listing th:has-text('Leading share') button")
        assert names.all_inner_texts()[:2] == ["kind 999", "kind 998"]
        page.fill(".listing:has-text('Leading share') input", "KIND 77-")
        assert names.all_inner_texts() == [f"kind {n}77" for n in range(9, 0, -1)] + ["kind 77"]


@pytest.mark.parametrize(
    ("changes", "expected_flags"),
    [
        ({"share": 0.6, "area": 0.1, "border_ratio": 0.7}, ("small area",)),
        ({"share": 0.6, "area": 0.7, "border_ratio": 1.2}, ("off the object",)),
        ({"share": 0.6, "area": 0.7, "border_ratio": 0.3}, ()),
        ({"share": 0.15, "area": 0.08, "border_ratio": 1.2}, ()),
        ({"share": 0.6, "area": 0.15, "inside": 0.9}, ()),
        ({"share": 0.6, "area": 0.7, "inside": 0.1}, ("off the object",)),
        ({"share": 0.6, "area": 0.7, "named_as_object": False}, ("off the object",)),
        ({"share": 0.6, "area": 0.7, "named_as_object": False, "inside": 0.9}, ()),
        ({"share": 0.2, "area": 0.7, "inside": 0.1}, ()),
    ],
)
def test_shortcut_flags(run_directory, changes, expected_flags):
    result = load(run_directory)
    boat = result.ace.classes[0]
    boat.concepts[0] = boat.concepts[0].model_copy(update=changes)
    finding = next(finding for finding in list_audit_findings(result) if finding.concept is boat.concepts[0])
    assert finding.flags == expected_flags


def test_verdict_reports_share_lower_bound(run_directory):
    concept = load(run_directory).ace.classes[0].concepts[0]
    assert describe_verdict(concept)[1:] == ("relied on", f"at least {concept.share_low:.1%}")


def test_removal_verdict_reports_too_few_images():
    concept = load(Path(__file__).parents[2] / "stored/format-1/run").ace.classes[0].concepts[0]
    concept.significant, concept.removal.photos = False, 3
    assert describe_verdict(concept)[1:] == ("too few images to test", "seen in 3")


@pytest.mark.real
def test_report_of_third_party_model_opens_offline(data, tmp_path):
    options = {"scale": 1, "mean": "104,117,123", "channels": "bgr", "labels": "imagenet"}
    model = Model(data / "onnx/SqueezeNet_fp16.onnx", **options)
    result = audit(
        model,
        data / "classes",
        classes="zebra",
        concepts="zebra",
        max_photos=200,
        settings={"discovery_photos": 20},
        full=True,
    )
    assert result.evidence.ssc.importance[5] > result.evidence.ssc.reverse[5] + 0.5
    with open_report(result.save(tmp_path)) as page:
        assert "For zebra" in page.inner_text(".summary")
