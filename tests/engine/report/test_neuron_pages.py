"""The pages of `hint`, `tcav`, `sanity` and `attack`."""

import re

import pytest
from support.browser import PHONE_VIEWPORT, list_clipped_elements, open_report
from support.demo import CLASS_NAMES, CLEAN_MODEL_PATH, draw_labeled_scenes, write_class_directories

from conceptrt.engine import Model, attack, hint, sanity, tcav
from conceptrt.engine.neurons.records import find_multimodal_neurons
from conceptrt.engine.report.neurons import describe_relation, summarize_hint
from conceptrt.engine.results.neurons import Neuron

HIERARCHY = {"vehicle": {"watercraft": ["boat"], "automobile": ["car"]}, "plant": ["flower", "tree"]}
SCENES = draw_labeled_scenes(8, watermarked_classes=())


@pytest.fixture(scope="module")
def model():
    return Model(CLEAN_MODEL_PATH, device="cpu")


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    """A run whose categories are named unlike its classes, and lack their common ancestor `plant`."""
    directory = write_class_directories(tmp_path_factory.mktemp("scenes"), 10, watermarked_classes=())
    concepts = ["vehicle", "watercraft", "automobile", "flower", "tree"]
    return hint(model, directory, hierarchy=HIERARCHY, concepts=concepts, layers=["block1", "block2"], tolerance=0.5)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (("flower", "tree"), "all within plant"),
        (("vehicle", "watercraft", "automobile"), "all within vehicle"),
        (("watercraft", "tree"), "no common category"),
    ],
)
def test_categories_are_related_by_a_common_ancestor(run, names, expected):
    result = run.model_copy(deep=True)
    probes = [probe for probe in result.hint.concepts if probe.layer == "block2"]
    for index, probe in enumerate(probes):
        probe.responsible = [Neuron(index=9 if probe.name in names else index, sign=1)]
    result.hint.multimodal = (neuron,) = find_multimodal_neurons(probes)
    assert describe_relation(result.hint, neuron) == expected
    assert neuron.unrelated == (expected == "no common category")
    assert neuron.unrelated == ("no common category" in " ".join(summarize_hint(result)))


def test_hint_page_names_classes_and_files(run, tmp_path):
    with open_report(run.save(tmp_path), viewport=PHONE_VIEWPORT) as page:
        assert list_clipped_elements(page) == []
        assert "boat" in page.inner_text("#category-watercraft")
        assert all(name in page.locator("#hint table").first.inner_text() for name in CLASS_NAMES)
        files = page.eval_on_selector_all("#hint .thumbnail", "(all) => all.map((element) => element.dataset.file)")
        assert len(files) > 20
        assert all(text.count(".png") == 4 for text in files)
        page.locator("#category-automobile a").first.click()
        assert page.inner_text(":target").count("/car/car-") == 4


def test_private_run_names_no_file(run):
    assert "car-0" in run.to_html()
    assert "car-0" not in run.without_photos().model_dump_json()


@pytest.mark.parametrize("command", ["tcav", "sanity", "attack"])
def test_page_fits_phone_and_has_plain_wording(run, model, command, tmp_path):
    trees = [pixels for pixels, _ in draw_labeled_scenes(12, seed=1)[-12:]]
    result = {
        "tcav": lambda: tcav(model, draw_labeled_scenes(12), {"trees": trees}, classes="car", check_accuracy=False),
        "sanity": lambda: sanity(run, SCENES, concept="automobile", steps=2, passes=2, model=model),
        "attack": lambda: attack(run, SCENES, concept="automobile", model=model),
    }[command]()
    with open_report(result.save(tmp_path), viewport=PHONE_VIEWPORT) as page:
        assert list_clipped_elements(page) == []
        text = page.inner_text(".summary") + page.inner_text(f"#{command}")
        assert re.findall(r"\w+\(e?s\)|[Pp]hoto|rival|layer block", text) == []
