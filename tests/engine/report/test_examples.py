"""The example images of concepts and slices, and the viewer that enlarges them."""

import csv
import io
import re

import numpy as np
import pytest
from PIL import Image
from support.browser import PHONE_VIEWPORT, list_clipped_elements, open_report
from support.demo import CLASS_NAMES, TAINTED_MODEL_PATH

from conceptrt.engine import audit
from conceptrt.engine.demos.scenes import draw_scene
from conceptrt.engine.report.concepts import describe_occurrence
from conceptrt.engine.visualization.thumbnails import encode_jpeg, outline_mask

GROUP_COUNT, UNMARKED_GROUP_COUNT = 56, 18


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    """An audit of boats, a third of them unmarked. Each boat's scene is a group of two similar files."""
    directory, rows = tmp_path_factory.mktemp("examples"), [("path", "label", "group")]
    for name in CLASS_NAMES:
        for index in range(GROUP_COUNT if name == "boat" else 20):
            pixels = draw_scene(name, index, has_watermark=name == "boat" and index >= UNMARKED_GROUP_COUNT).pixels
            for shift in (0, 3) if name == "boat" else (0,):
                rows.append((f"{name}-{index}-{shift}.png", name, f"{name}-{index}"))
                Image.fromarray(np.roll(pixels, shift, axis=1)).save(directory / rows[-1][0], compress_level=1)
    with (directory / "scenes.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows(rows)
    return audit(TAINTED_MODEL_PATH, directory / "scenes.csv", classes="boat", check_accuracy=False, tolerance=0.5)


@pytest.fixture(scope="module")
def page(result, tmp_path_factory):
    with open_report(result.save(tmp_path_factory.mktemp("run")), viewport=PHONE_VIEWPORT) as page:
        yield page


def test_examples_name_files_of_different_groups(page):
    script = "(rows) => rows.map((row) => [...row.children].map((tile) => tile.dataset.file).join())"
    rows = [re.findall(r"boat-(\d+)-\d\.png", text) for text in page.eval_on_selector_all(".tiles", script)]
    assert sum(len(groups) >= 3 for groups in rows) >= 6
    assert [groups for groups in rows if len(set(groups)) < len(groups)] == []


def test_slice_card_shows_images_inside_and_outside(page):
    inside, outside = (
        [
            int(path.split("-")[-2])
            for path in page.eval_on_selector_all(selector, "(all) => all.map((e) => e.dataset.file)")
        ]
        for selector in (".tile[data-caption='In slice-1']", ".tile[data-caption='Outside slice-1']")
    )
    assert max(inside) < UNMARKED_GROUP_COUNT <= min(outside)


def test_back_closes_viewer_and_stays_on_page(page):
    url = page.url
    for close_viewer in (lambda: page.keyboard.press("Escape"), page.go_back):
        page.locator(".finding .tile").first.click()
        assert page.is_visible("#viewer")
        close_viewer()
        page.wait_for_function("() => !viewer.open && history.state === null")
        assert page.url == url


def test_filtered_table_says_so_in_print(page):
    listing = page.locator("#performance .listing")
    listing.locator("input").fill("no such class")
    page.emulate_media(media="print")
    filtered_text = listing.inner_text()
    page.emulate_media(media="screen")
    assert "This table shows" not in listing.inner_text()
    listing.locator("input").fill("")
    page.emulate_media(media="print")
    whole_text = listing.inner_text()
    page.emulate_media(media="screen")
    assert "This table shows 0 of 4 classes, filtered by “no such class”." in filtered_text
    assert "This table shows" not in whole_text


def test_audit_page_fits_phone(page):
    assert list_clipped_elements(page) == []
    assert page.locator("#ace .stacked td[data-heading='On surroundings']").is_visible()


def test_occurrence_counts_discovery_images(result):
    boat = result.classes["boat"]
    sentences = [describe_occurrence(result, boat, concept) for concept in boat.concepts]
    assert all(f" of the {boat.discovery_photos} images" in sentence for sentence in sentences)


def measure_tint(pixels):
    """Return the mean excess of blue over red, and the standard deviation of green."""
    return np.mean(pixels[..., 2].astype(int) - pixels[..., 0]), pixels[..., 1].std()


@pytest.mark.parametrize("gray_level", [0, 128, 255])
def test_stored_thumbnail_tints_and_hatches_only_the_outside(gray_level):
    mask = np.tile(np.arange(112) < 56, (112, 1))
    thumbnail = outline_mask(np.full((112, 112, 3), gray_level, np.uint8), mask)
    assert np.all(thumbnail[5:-5, 5:50] == gray_level)
    assert np.all(np.greater(measure_tint(thumbnail[:, 62:]), (20, 10)))


def test_viewer_tints_and_hatches_only_the_outside(result, page):
    """The overlay alone must tell the concept from the rest of a uniformly gray image."""
    flat_result, boat = result.model_copy(deep=True), result.classes["boat"]
    flat_result.arrays[boat.regions][...] = np.arange(96) >= 48
    flat_result.pictures |= {
        image.picture: encode_jpeg(np.full((96, 96, 3), 200, np.uint8)) for image in boat.kept_photos
    }
    flat_page = page.context.new_page()
    flat_page.set_content(flat_result.to_html())
    flat_page.locator("#concept-boat-1 .tile").first.click()
    pixels = np.asarray(Image.open(io.BytesIO(flat_page.locator("#viewer svg").screenshot())).convert("RGB"))
    inside, outside = (half[20:-20, 20:-20] for half in np.array_split(pixels, 2, axis=1))
    assert np.all(np.less(measure_tint(inside), 2))
    assert np.all(np.greater(measure_tint(outside), (20, 10)))
    assert "hatched" in flat_page.inner_text("#viewer")
