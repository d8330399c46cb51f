"""Parsing, validating and storing model options."""

import json

import numpy as np
import pytest
from support.graphs import build_small_cnn, load_test_network, save_model

from conceptrt.export import ModelError, Preprocessing, export, load_network
from conceptrt.export.options import check_options


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("scale", "1/255", 1 / 255),
        ("scale", " 1 / 127.5", 1 / 127.5),
        ("mean", "0.1, 0.2 ,0.3", [0.1, 0.2, 0.3]),
        ("mean", "[104 117 123]", [104, 117, 123]),
        ("mean", np.array([1, 2, 3]), [1, 2, 3]),
        ("std", 0.5, [0.5]),
        ("size", "48X192", [48, 192]),
        ("size", "48 x 192", [48, 192]),
        ("size", np.int64(224), [224, 224]),
        ("channels", "Grey", "gray"),
        ("head", "multi-label", "multilabel"),
        ("labels", "ImageNet", "imagenet"),
    ],
)
def test_option_is_converted_to_canonical_form(name, value, expected):
    checked = check_options({name: value, "weights": None})
    assert json.loads(json.dumps(checked)) == check_options(checked) == {name: expected}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("scale", value) for value in ("1/0", 0, "nan", "1/2/3", "")),
        *(("size", value) for value in (0, "3x224x224", 22.5, 10**6)),
        ("mean", "0,5"),
        ("std", "1,0,1"),
        ("resize", "squash"),
        ("weights", "missing.pt"),
        ("labels", "missing.txt"),
        ("labels", {"cat", "dog"}),
    ],
)
def test_invalid_option_is_rejected_by_name(name, value):
    with pytest.raises(ModelError, match=f"`{name}` must be"):
        check_options({name: value})


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (build_small_cnn(), {"scales": 1}, "Did you mean 'scale'"),
        (build_small_cnn(), {"size": 32}, "fixed at 16x16"),
        (build_small_cnn(), {"head": "binary"}, "single logit, but the model has 4"),
        (build_small_cnn(), {"labels": "imagenet"}, "4 classes, but imagenet has 1000"),
        (build_small_cnn(), {"weights": __file__}, "not for an .onnx file"),
        (build_small_cnn("float[N,1,16,16] x", channel_count=1), {"channels": "rgb"}, "takes one channel"),
        (build_small_cnn("float[N,1,16,16] x", channel_count=1), {"mean": "1,2,3"}, "one number each"),
    ],
)
def test_option_inconsistent_with_model_is_rejected(model, options, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        load_test_network(model, tmp_path, **options)


def test_stored_options_are_overridable_defaults(tmp_path):
    options = {"scale": 1, "mean": "1,2,3", "std": 2, "resize": "pad", "channels": "bgr", "head": "multilabel"}
    export(
        save_model(build_small_cnn(), tmp_path), tmp_path / "out.onnx", labels=["n02391049", "n01440764"] * 2, **options
    )
    network = load_network(tmp_path / "out.onnx", cache_dir=None)
    assert network.preprocessing == Preprocessing((16, 16), 1, (1, 2, 3), (2, 2, 2), "pad", "bgr")
    assert (network.head, network.labels[0], network.synsets[1]) == ("multilabel", "zebra", "n01440764")
    changed = load_network(network.source, cache_dir=None, resize="crop", labels=list("abcd"))
    assert (changed.preprocessing.resize, changed.preprocessing.mean, changed.synsets) == ("crop", (1, 2, 3), None)
