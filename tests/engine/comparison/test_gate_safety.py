"""Gates can't be passed by changing anything but the model, and `compare` judges each model by its own pipeline."""

import numpy as np
import onnx
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from sklearn import metrics
from support.browser import PHONE_VIEWPORT, list_clipped_elements, open_report
from support.demo import CLASS_NAMES, CLEAN_MODEL_PATH, TAINTED_MODEL_PATH, draw_labeled_scenes, write_class_directories

from conceptrt.engine import Model, Result, audit, compare, evaluate, repair
from conceptrt.engine.comparison.gates import evaluate_gates
from conceptrt.engine.comparison.gates_file import load_gates
from conceptrt.engine.comparison.input_frames import InputFrame
from conceptrt.engine.context.pipeline_context import PipelineContext
from conceptrt.engine.data.image_record import ImageRecord
from conceptrt.engine.demos.scenes import draw_scene
from conceptrt.engine.results.comparison import ComparedRun, Comparison, RunBackgroundShare

GATES = [
    {"name": "no watermark", "metric": "share", "concept": "boat-1", "max": 0.3},
    {"metric": "share", "concept": "boat-1", "class": 0, "max_drop": 1, "max": 0.3},
    {"metric": "worst_group", "concept": "boat-1", "min": 0.6},
]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("gates")


@pytest.fixture(scope="module")
def tainted_result(directory):
    """An audit of the model that tells boats by their watermark, which is `boat-1`."""
    images = write_class_directories(directory / "images", 40, seed=21)
    return audit(TAINTED_MODEL_PATH, images, classes="boat", tolerance=0.5)


def create_run(model):
    """Return a run that holds nothing but the provenance of `model`."""
    return Result(**PipelineContext("tcav", model, {}).build_result_fields())


def open_reordered_model(path, directory, order, **options):
    """Return the model at `path` with its classes in `order`. It classifies every image as before."""
    proto = onnx.load(path)
    for tensor in proto.graph.initializer:
        if tensor.name in ("classifier.weight", "classifier.bias"):
            tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor)[list(order)], tensor.name))
    onnx.save(proto, copy_path := directory / f"{path.stem}-{''.join(map(str, order))}.onnx")
    return Model(copy_path, labels=[CLASS_NAMES[index] for index in order], **options)


def draw_images(marked_fraction, seed, class_names=CLASS_NAMES, count=10):
    return [
        (draw_scene(name, i, has_watermark=name == "boat" and i < marked_fraction * count, seed=seed).pixels, name)
        for name in class_names
        for i in range(count)
    ]


def list_verdicts(result):
    return [gate.verdict for gate in result.comparison.gates]


@settings(derandomize=True, deadline=None, max_examples=6, database=None)
@given(
    order=st.permutations(range(4)),
    marked_fraction=st.sampled_from([0.2, 0.5, 1, 0]),
    class_names=st.sampled_from([CLASS_NAMES, ("boat", "tree"), ("car", "flower")]),
    options=st.fixed_dictionaries(
        {},
        optional={
            "crop_pct": st.floats(0.5, 0.95),
            "interpolation": st.sampled_from(["nearest", "bilinear"]),
            "channels": st.just("bgr"),
        },
    ),
    seed=st.integers(100, 200),
)
@example(order=[1, 0, 3, 2], marked_fraction=0, class_names=CLASS_NAMES, options={"crop_pct": 0.75}, seed=100)
def test_unchanged_model_passes_no_gate(tainted_result, directory, order, marked_fraction, class_names, options, seed):
    candidate = create_run(open_reordered_model(TAINTED_MODEL_PATH, directory, order, **options))
    result = compare([tainted_result, candidate], gates=GATES, photos=draw_images(marked_fraction, seed, class_names))
    assert "passed" not in list_verdicts(result)


@pytest.fixture(scope="module")
def unmarked_comparison(tainted_result, directory):
    """The tainted model, and the clean one with other class indices, on images without the watermark."""
    runs = {"old": tainted_result, "new": create_run(open_reordered_model(CLEAN_MODEL_PATH, directory, [2, 3, 1, 0]))}
    gates = [*GATES, *(gate | {"run": 1} for gate in GATES[::2]), {"metric": "recall", "class": 0, "min": 0.9}]
    return compare(runs, gates=gates, photos=draw_images(0, 22, count=16))


def test_stored_examples_decide_gates_on_unmarked_images(unmarked_comparison):
    assert list_verdicts(unmarked_comparison) == ["passed", "passed", "passed", "failed", "failed", "passed"]
    row = next(row for row in unmarked_comparison.comparison.shares if row.concept == "boat-1")
    assert (row.found_count, row.pasted_count) == (0, 16)


def test_each_class_has_its_own_groups(unmarked_comparison):
    old, _ = next(row for row in unmarked_comparison.comparison.shares if row.concept == "boat-1").runs
    expected = [(name, has_concept, 16) for name in CLASS_NAMES for has_concept in (True, False)]
    assert [(group.label, group.has_concept, group.photos) for group in old.groups] == expected


def test_paired_accuracies_match_scikit_learn(unmarked_comparison):
    pixels, labels = zip(*draw_images(0, 22, count=16), strict=True)
    expected = []
    for path in (TAINTED_MODEL_PATH, CLEAN_MODEL_PATH):
        predictions = np.take(CLASS_NAMES, Model(path).predict(pixels).argmax(axis=1))
        recalls = metrics.recall_score(labels, predictions, average=None)
        expected.append([metrics.accuracy_score(labels, predictions), *recalls])
    rows = unmarked_comparison.comparison.performance
    assert [row.label for row in rows] == [None, *CLASS_NAMES]
    np.testing.assert_allclose([[entry.accuracy for entry in row.runs] for row in rows], np.transpose(expected))
    np.testing.assert_allclose([row.runs[1].difference for row in rows], np.diff(expected, axis=0)[0], atol=1e-12)
    assert [row.runs[1].is_significant for row in rows] == [True, True, False, False, False]


def test_page_shows_decision_and_models_first_on_a_phone(unmarked_comparison, tmp_path):
    with open_report(unmarked_comparison.save(tmp_path), viewport=PHONE_VIEWPORT) as page:
        decision = page.locator("#decision")
        assert all(text in decision.inner_text() for text in ("Failed", "tainted.onnx", "clean-2310.onnx"))
        assert decision.bounding_box()["y"] + decision.bounding_box()["height"] < PHONE_VIEWPORT["height"] / 2
        assert list_clipped_elements(page) == []
        assert "(s)" not in page.locator("main").inner_text()


def test_model_that_crops_the_mark_gets_its_own_figures(tainted_result):
    cropping = create_run(Model(TAINTED_MODEL_PATH, crop_pct=0.55))
    result = compare([tainted_result, cropping], gates=GATES[:1], photos=draw_images(1, 23))
    whole, cropped = next(row for row in result.comparison.shares if row.concept == "boat-1").runs
    assert (whole.groups[0].accuracy, cropped.groups[0].accuracy) == (1, 0)
    assert whole.caveat is None
    assert "crops" in cropped.caveat
    assert result.comparison.verdict == "undecided"


@pytest.mark.parametrize("options", [{"crop_pct": 0.7}, {"resize": "pad"}, {"resize": "crop"}])
def test_mask_follows_the_pixels_into_another_preprocessing(options):
    pixels = np.zeros((200, 300, 3), np.uint8)
    pixels[40:120, 100:170] = 255
    source, target = Model(TAINTED_MODEL_PATH), Model(TAINTED_MODEL_PATH, **options)
    frame, image = InputFrame(source, target), source.decode_image(ImageRecord(pixels, ""))
    mask, expected = (
        frame.convert_mask(image.pixels[..., 0] > 127, image),
        frame.convert_image(image).pixels[..., 0] > 127,
    )
    assert (mask & expected).sum() / (mask | expected).sum() > 0.9


def test_class_that_a_model_lacks_is_undecided(tainted_result):
    renamed = create_run(Model(CLEAN_MODEL_PATH, labels=["boat", "car", "flower", "shrub"]))
    gates = [GATES[2], {"metric": "accuracy", "max_drop": 0.5}, {"metric": "recall", "max_drop": 0.5}]
    result = compare([tainted_result, renamed], gates=gates, photos=draw_images(1, 23))
    assert list_verdicts(result) == ["undecided"] * 3


def test_images_that_a_repair_was_fitted_on_are_left_out(tainted_result, directory):
    repaired = repair(tainted_result, directory / "repaired", concepts="boat-1")
    repaired.save(directory / "repaired")
    fitted_count = len(repaired.repair.fitted_digests)
    for run in (repaired, create_run(Model(directory / "repaired/model.onnx"))):
        comparison = compare([tainted_result, run]).comparison
        assert 0 < comparison.performance[0].image_count == 160 - fitted_count < 160
        assert sum(group.photos for group in comparison.shares[0].runs[1].groups) <= 2 * (160 - fitted_count)
    repaired.repair.fitted_digests = []  # as in a repair of 0.3.0
    assert "passed" not in list_verdicts(compare([tainted_result, repaired], gates=GATES))


def test_slices_of_the_first_run_are_measured_on_every_model(tmp_path):
    for number, (pixels, name) in enumerate(draw_images(0.7, 24, ("boat", "car"), 80)):
        (tmp_path / name).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / name / f"{number}.png", compress_level=1)
    first = evaluate(TAINTED_MODEL_PATH, tmp_path)
    without_errors = evaluate(TAINTED_MODEL_PATH, draw_labeled_scenes(8))
    gates = [{"metric": "slice_error_rate", "max": 0.5, "run": 2}, {"metric": "recall", "max_drop": 0, "run": 2}]
    result = compare([first, without_errors, create_run(Model(CLEAN_MODEL_PATH))], gates=gates)
    row = next(row for row in result.comparison.performance if row.name == first.slices[0].name)
    assert row.image_count == first.slices[0].image_count
    assert row.runs[0].accuracy == row.runs[1].accuracy == pytest.approx(1 - first.slices[0].error_rate)
    assert row.runs[2].difference_interval[0] > 0.5
    assert list_verdicts(result) == ["failed", "passed"]
    without_slice = compare([first, without_errors], gates=gates[:1], photos=draw_labeled_scenes(4))
    assert without_slice.comparison.verdict == "undecided"
    assert "easier images" in without_slice.comparison.notes[0]


def judge_outside_shares(old, new, *, is_same_model=False, left_out=(), **keys):
    """Return the verdict of a gate on two runs, whose classes and shares in the order of their indices are given."""
    fields = {"path": None, "command": "audit", "model_path": None, "layers": []}
    runs = [
        ComparedRun(name="old", model_sha256="a", **fields),
        ComparedRun(name="new", model_sha256="a" if is_same_model else "b", unanalyzed_classes=left_out, **fields),
    ]
    outside = [
        RunBackgroundShare(run=run, label=label, index=index, layer="a", share=share, interval=(share, share))
        for run, shares in enumerate((old, new))
        for index, (label, share) in enumerate(shares.items())
    ]
    comparison = Comparison(runs=runs, outside=outside, effects=[], neurons=[], localization=[], notes=[])
    return evaluate_gates(load_gates([{"metric": "outside_share", **keys}]), comparison)[1]


@pytest.mark.parametrize(
    ("new", "keys", "expected"),
    [
        ({"car": 0.1}, {"max": 0.5}, "undecided"),
        ({"car": 0.1}, {"max": 0.5, "class": "car"}, "passed"),
        ({"car": 0.1, "boat": 0.2}, {"max": 0.5, "left_out": ["tree"]}, "undecided"),
        ({"car": 0.1, "boat": 0.9}, {"max_rise": 0.05}, "passed"),
        ({"car": 0.9, "boat": 0.1}, {"max_rise": 0.05}, "failed"),
        ({"car": 0.1, "boat": 0.9}, {"max": 0.5, "class": 0}, "failed"),
        ({"boat": 0.2, "car": 0.1}, {"max": 0.5}, "passed"),
        ({"boat": 0.2, "car": 0.1}, {"max": 0.5, "is_same_model": True}, "undecided"),
    ],
)
def test_outside_shares_are_paired_by_label(new, keys, expected):
    assert judge_outside_shares({"boat": 0.9, "car": 0.1}, new, **keys) == expected
