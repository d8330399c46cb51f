"""`locate` on a model with fixed weights and scenes whose boxes are known."""

import numpy as np
import pytest
from PIL import Image
from support.color_model import BLUE, HIERARCHY, build_color_model, draw_color_scene, draw_labeled_color_scenes

from conceptrt.engine import InputError, hint, load, locate
from conceptrt.engine.localization.heatmaps import heat_map

SCENES = draw_labeled_color_scenes()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return build_color_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def run(model):
    return hint(model, SCENES, hierarchy=HIERARCHY, layers="features")


def write_annotated_images(directory, objects, size=(64, 96)):
    """Write an image for each (color, label) of `objects`. Return the image directory and the CSV file of boxes."""
    rng, lines = np.random.default_rng(1), ["path,label,xmin,ymin,xmax,ymax"]
    (directory / "photos").mkdir()
    for index, (color, label) in enumerate(objects):
        box = [size[1] // 16, size[0] // 8, size[1] * 7 // 16, size[0] // 2]
        Image.fromarray(draw_color_scene(rng, color, size, box)[0]).save(directory / "photos" / f"{index}.bmp")
        lines.append(",".join(map(str, [f"{index}.bmp", label, *box])))
    (directory / "boxes.csv").write_text("\n".join(lines))
    return directory / "photos", directory / "boxes.csv"


@pytest.mark.parametrize("resize", ["stretch", "crop", "pad"])
@pytest.mark.parametrize(("size", "box"), [((120, 180), (40, 10, 100, 70)), ((1800, 1200), (500, 800, 1100, 1400))])
def test_boxes_and_heatmaps_use_original_coordinates(tmp_path, resize, size, box):
    model = build_color_model(tmp_path, resize=resize)
    source_result = hint(model, SCENES, concepts="blue", layers="features")
    result = locate(
        source_result, [draw_color_scene(np.random.default_rng(0), "blue", size, box)[0]], concept="blue", model=model
    )
    (record,), heatmap = result.localization.located, heat_map(result, 0)
    assert heatmap.shape == record.size == size
    np.testing.assert_allclose(record.boxes, [box], atol=max(size) / 8)  # one position of the feature map
    rows, columns = np.nonzero(heatmap > 0.5)
    np.testing.assert_allclose(record.boxes, [[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]], atol=2)
    assert box[0] < record.point[0] < box[2]
    assert box[1] < record.point[1] < box[3]


def test_cropped_area_is_not_highlighted(tmp_path):
    model = build_color_model(tmp_path, resize="crop")
    source_result = hint(model, SCENES, concepts="blue", layers="features")
    all_blue = draw_color_scene(np.random.default_rng(0), "blue", (32, 96), (0, 0, 96, 32))[0]
    assert locate(source_result, [all_blue], concept="blue", model=model).localization.located[0].boxes == [
        (32, 0, 64, 32)
    ]


@pytest.fixture(scope="module")
def warm_records(run):
    """The localization of `warm` in an image with two regions of it, and in an image with none."""
    rng = np.random.default_rng(0)
    image = draw_color_scene(rng, "red", box=(0, 0, 8, 8))[0]
    image[16:, 16:] = draw_color_scene(rng, "yellow", box=(16, 16, 32, 32))[0][16:, 16:]
    return locate(run, [image, draw_color_scene(rng, "blue")[0]], concept="warm").localization.located


def test_each_region_gets_box(warm_records):
    record, _ = warm_records
    np.testing.assert_allclose(record.boxes, [(16, 16, 32, 32), (0, 0, 8, 8)], atol=1)
    assert record.enclosing_box == (0, 0, 32, 32)
    assert record.peak > 0.5


def test_image_without_concept_gets_no_box(warm_records):
    _, record = warm_records
    assert (record.boxes, record.enclosing_box, record.highlighted) == ([], None, 0)
    assert record.peak < 0.5


@pytest.mark.parametrize("size", [(64, 96), (1100, 1300)])
def test_metrics_count_empty_heatmap_as_miss_and_ignore_other_labels(run, tmp_path, size):
    image_directory, truth = write_annotated_images(
        tmp_path, [("red", "red"), ("yellow", "Yellow"), ("blue", "red"), ("blue", "blue")], size
    )
    result = locate(run, image_directory, concept="warm", truth=truth)
    section = result.localization
    assert (section.photos, section.accuracy, section.centre_accuracy) == (3, 2 / 3, 0)
    assert (section.objects, section.ignored_objects) == (["Yellow", "red"], ["blue"])
    assert [record.box_iou for record in section.located[2:]] == [0, None]
    assert "66.7%" in result.to_html()


@pytest.mark.parametrize(
    ("labels", "objects", "expected"),
    [
        (["lesion", "opacity"], None, ["lesion", "opacity"]),
        (["red", "plant", "blue"], None, ["red"]),
        (["red", "plant", "blue"], "Plant", ["plant"]),
    ],
)
def test_ground_truth_labels_are_matched_to_concept(run, tmp_path, labels, objects, expected):
    image_directory, truth = write_annotated_images(tmp_path, [("red", label) for label in labels])
    assert locate(run, image_directory, concept="warm", truth=truth, objects=objects).localization.objects == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "`objects`"),
        ({"objects": "green"}, "label+ed 'green'"),
        ({"photos": SCENES}, "None of the images is in the ground truth"),
    ],
)
def test_unmatched_ground_truth_is_rejected(run, tmp_path, options, message):
    image_directory, truth = write_annotated_images(tmp_path, [("blue", "blue")])
    with pytest.raises(InputError, match=message):
        locate(run, **{"photos": image_directory, "concept": "warm", "truth": truth} | options)


def test_saliency_is_reference_without_ground_truth(run):
    blue_images = [pixels for pixels, color in draw_labeled_color_scenes(seed=5) if color == "blue"]
    matching, mismatched = (locate(run, blue_images, concept=name).localization for name in ("blue", "red"))
    assert (matching.against, matching.pointing, matching.accuracy, matching.training_photos) == ("guided", 1, None, 0)
    assert matching.ssim > 0.8 > mismatched.ssim
    assert matching.spearman > 0.5 > mismatched.spearman


def test_findings_report_training_images(run):
    assert "3 of the images also trained" in " ".join(locate(run, SCENES[:3], concept="red").findings())


def select_neurons(run, **options):
    return locate(run, SCENES[-1:], concept="blue", **options).localization.neurons


def test_shapley_and_coefficient_select_responsible_neuron(run):
    assert select_neurons(run, neurons=1) == select_neurons(run, neurons="1", select="coef") == [BLUE]


def test_neuron_count_accepts_percentage(run):
    assert len(select_neurons(run, neurons="50%")) == 6
    assert select_neurons(run) is select_neurons(run, neurons="100%") is None


def test_random_selection_depends_on_seed(run):
    draws = [select_neurons(run, neurons=4, select="random", seed=seed) for seed in (0, 0, 1)]
    assert draws[0] == draws[1] != draws[2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"neurons": value}, "from 1 to 12") for value in (0, 13, 0.4, "0%", "120%", "many")),
        ({"select": "best"}, "shapley, coef, random"),
        ({"concept": "green"}, "'warm'"),
        ({"layer": "scores"}, "didn't analy[sz]e 'scores'"),
        ({"objects": "red"}, "`truth`"),
    ],
)
def test_invalid_input_is_rejected(run, options, message):
    with pytest.raises(InputError, match=message):
        locate(run, SCENES[:1], **{"concept": "red", **options})


@pytest.fixture(scope="module")
def result(run):
    return locate(run, SCENES[:2], concept="red", neurons=3)


def test_saved_run_gives_same_heatmaps(run, result, tmp_path):
    run.save(tmp_path / "run")
    locate(tmp_path / "run", SCENES[:2], concept="red", neurons=3).save(tmp_path / "out")
    assert load(tmp_path / "out").localization == result.localization
    np.testing.assert_array_equal(heat_map(load(tmp_path / "out"), 1), heat_map(result, 1))


def test_private_report_has_no_heatmaps(result):
    assert "heat map of red" not in result.without_photos().to_html().lower()


def test_run_without_probes_is_rejected(result):
    with pytest.raises(InputError, match="no concept classifiers"):
        locate(result, SCENES[:1], concept="red")


def test_run_without_arrays_is_rejected(run):
    with pytest.raises(InputError, match="without its arrays"):
        locate(run.model_copy(update={"arrays": {}}), SCENES[:1], concept="red")
