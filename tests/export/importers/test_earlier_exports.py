"""Unverified imports stop a run, also after export. Release 0.2.0 wrote the files in exports-0.2.0, with onnx 1.20."""

import json
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.color_model import draw_labeled_color_scenes
from support.graphs import build_small_cnn, make_random_images, open_session, save_model, to_channels_first

from conceptrt.engine import Model, evaluate
from conceptrt.export import ModelError, export, load_network
from conceptrt.export.metadata import METADATA_KEY

EXPORT_DIRECTORY = Path(__file__).with_name("exports-0.2.0")
IMAGES = make_random_images()


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("softmax-ensemble", "took probabilities"),
        ("binary-ensemble", "took probabilities"),
        ("confidence", "scores of the top classes"),
        ("linear-resize-opset-10", "Resize at opset 10"),
        ("fractional-upsample-opset-9", "Resize at opset 10"),
    ],
)
def test_faulty_export_raises_unless_allowed(name, fault):
    with pytest.raises(ModelError, match=rf"0\.2\.0 or earlier, which .*{fault}.*`allow_unverified=True`"):
        Model(EXPORT_DIRECTORY / f"{name}.onnx", device="cpu")
    assert len(Model(EXPORT_DIRECTORY / f"{name}.onnx", device="cpu", allow_unverified=True).predict(IMAGES)) == 3


@pytest.mark.parametrize(
    "name", ["nearest-resize-opset-10", "linear-resize-opset-13", "logit-ensemble", "gated-logits"]
)
def test_correct_export_loads_unchanged(name):
    path = EXPORT_DIRECTORY / f"{name}.onnx"
    (expected,) = open_session(path).run(["logits"], {"x": to_channels_first(IMAGES)})
    np.testing.assert_allclose(Model(path, device="cpu").predict(IMAGES), expected, atol=1e-5)


def test_export_of_faulty_export_stays_unverified(tmp_path):
    source, path = EXPORT_DIRECTORY / "softmax-ensemble.onnx", tmp_path / "again.onnx"
    with pytest.raises(ModelError, match="can't be verified"):
        export(source, path)
    assert not path.exists()
    export(source, path, allow_unverified=True)
    with pytest.raises(ModelError, match="took probabilities"):
        Model(path, device="cpu")


def test_export_records_its_version(tmp_path):
    export(save_model(build_small_cnn(), tmp_path), tmp_path / "out.onnx")
    properties = {entry.key: entry.value for entry in onnx.load(tmp_path / "out.onnx").metadata_props}
    assert json.loads(properties[METADATA_KEY])["version"] == version("conceptrt")


def test_source_that_onnx_runtime_rejects_raises_unless_allowed(tmp_path):
    # ONNX Runtime has no float64 convolution, whereas the import computes in float32.
    model = build_small_cnn("double[N,3,16,16] x", "double[N,3] y", classes=3)
    for tensor in model.graph.initializer:
        tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor).astype(float), tensor.name))
    path, options = save_model(model, tmp_path), {"scale": "1/255", "labels": ["red", "yellow", "blue"]}
    assert load_network(path, cache_dir=None).layers
    with pytest.raises(ModelError, match=r"ONNX Runtime can't run the original.*`allow_unverified=True`"):
        Model(path, device="cpu", **options)
    allowed = Model(path, device="cpu", allow_unverified=True, **options)
    result = evaluate(allowed, draw_labeled_color_scenes(), cache_dir=None)
    assert "couldn't be verified" in result.provenance.caveats[0]
    assert result.provenance.model_options["allow_unverified"] is True
