"""The check that the model's predictions agree with the labels of each class."""

import numpy as np
import pytest
from support.color_model import build_color_model, draw_color_scene
from support.graphs import parse_model, save_model

from conceptrt.engine import InputError, Model
from conceptrt.engine.context.pipeline_context import PipelineContext
from conceptrt.engine.pipeline.labeling import list_images_by_class

CORRECT_LABELS = {color: {color: 40} for color in ("red", "yellow", "blue")}
MISLABELED_RED = CORRECT_LABELS | {"red": {"blue": 40}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return build_color_model(tmp_path_factory.mktemp("model"))


def run_accuracy_check(model, confusion, seed=0, **options):
    """Check a dataset with `confusion[label][color]` images, and return the number of images evaluated."""
    rng, events = np.random.default_rng(0), []
    images = [
        (draw_color_scene(rng, color)[0], label)
        for label, counts in confusion.items()
        for color, count in counts.items()
        for _ in range(count)
    ]
    list_images_by_class(PipelineContext("test", model, {"seed": seed, "progress": events.append}), images, **options)
    return sum(event.stage == "checking accuracy" and event.done > 0 for event in events)


def test_accurate_model_needs_one_batch(model):
    assert run_accuracy_check(model, CORRECT_LABELS) == 16


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("correct_count", [0, 6])
def test_error_names_swapped_labels(model, correct_count, seed):
    swapped_labels = {
        "red": {"blue": 40 - correct_count, "red": correct_count},
        "blue": {"red": 40 - correct_count, "blue": correct_count},
    }
    with pytest.raises(InputError, match=r"labeled '(red|blue)'.* classifies \d+ as '(blue|red)'"):
        run_accuracy_check(model, CORRECT_LABELS | swapped_labels, seed)


def test_unrequested_class_may_be_mislabeled(model):
    assert run_accuracy_check(model, MISLABELED_RED, classes=[1]) <= 64


def test_class_that_is_taken_for_an_accurate_one_is_accepted(model):
    assert run_accuracy_check(model, MISLABELED_RED, classes=[0]) <= 64


@pytest.mark.parametrize("seed", range(3))
def test_biased_binary_predictions_are_accepted(tmp_path, seed):
    confusion = {"red": {"red": 18, "blue": 102}, "blue": {"red": 3, "blue": 117}}
    text = """binary (float[N,3,32,32] x) => (float[N,2] y) {
        features = Conv<strides=[4,4]>(x, kernels)
        pooled = GlobalAveragePool(features)
        y = Flatten(pooled)
    }"""
    kernels = np.tile(np.eye(3, dtype=np.float32)[[0, 2], :, None, None], (1, 1, 4, 4))
    path = save_model(parse_model(text, kernels=kernels), tmp_path)
    model = Model(path, device="cpu", scale="1/255", labels=["red", "blue"])
    assert run_accuracy_check(model, confusion, seed) >= 64


def test_constant_predictions_are_rejected(model):
    with pytest.raises(InputError, match=r"correct on 33% of .* guessing gives 33.3%"):
        run_accuracy_check(model, {color: {"blue": 20} for color in CORRECT_LABELS})


@pytest.mark.parametrize("seed", range(5))
def test_low_accuracy_class_is_accepted(model, seed):
    assert run_accuracy_check(model, CORRECT_LABELS | {"red": {"red": 15, "blue": 25}}, seed, classes=[0]) <= 64


@pytest.fixture(scope="module")
def resnet18():
    return Model("timm:resnet18.a1_in1k")


@pytest.fixture(scope="module")
def class_directories(data):
    return {directory.name: directory for directory in (data / "classes").iterdir()}


@pytest.mark.real
def test_resnet18_passes_on_its_least_accurate_class(class_directories, resnet18):
    images_by_class = list_images_by_class(PipelineContext("test", resnet18, {}), class_directories)
    assert resnet18.classes.resolve_index("church") in images_by_class


@pytest.mark.real
def test_resnet18_fails_on_swapped_directories(class_directories, resnet18):
    swapped = {"n02391049": class_directories["n02206856"], "n02206856": class_directories["n02391049"]}
    with pytest.raises(InputError, match=r"labeled 'bee'.* as 'zebra'"):
        list_images_by_class(PipelineContext("test", resnet18, {}), class_directories | swapped)
