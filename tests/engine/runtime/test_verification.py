"""Verification of GPU graphs against the CPU, and the precision fallback, on a mock GPU."""

import numpy as np
import pytest
from support.demo import TAINTED_MODEL_PATH, draw_labeled_scenes
from support.graphs import build_small_cnn, make_random_images, quantize_model, save_model, to_channels_first
from support.runs import SMALL_SETTINGS

from conceptrt.engine import DeviceError, Model, audit, hint
from conceptrt.engine.runtime import verification

pytestmark = pytest.mark.usefixtures("mock_gpu")


@pytest.mark.parametrize(("precision", "expected"), [("auto", "fp16"), ("fp16", "fp16"), ("fp32", "fp32")])
def test_gpu_precision_is_recorded(precision, expected):
    result = hint(Model(TAINTED_MODEL_PATH, precision=precision), draw_labeled_scenes(5), tolerance=0.5)
    assert (result.provenance.precision, result.provenance.tf32) == (expected, expected == "fp16")


@pytest.mark.parametrize(("faulty_precisions", "expected"), [({"fp16"}, "tf32"), ({"fp16", "tf32"}, "fp32")])
def test_mismatching_precision_falls_back_to_the_next(corrupt_outputs, faulty_precisions, expected):
    corrupt_outputs(lambda session: session.device.precision in faulty_precisions)
    model, cpu_model = Model(TAINTED_MODEL_PATH), Model(TAINTED_MODEL_PATH, device="cpu")
    image = draw_labeled_scenes(1)[0][0]
    np.testing.assert_allclose(model.gradients(image), cpu_model.gradients(image), atol=1e-5)
    assert model.session_precisions == {expected}


def test_model_that_overflows_float16_runs_in_tf32(tmp_path):
    path = save_model(build_small_cnn(middle="hidden = Mul(r1, gain)", gain=1e6), tmp_path)
    model, cpu_model = (Model(path, scale="1/255", device=device) for device in ("cuda", "cpu"))
    image = np.full((*model.preprocessing.size, 3), 200, np.uint8)
    np.testing.assert_allclose(model.predict(image), cpu_model.predict(image), rtol=1e-4)
    assert model.session_precisions == {"tf32"}


def test_model_output_mismatch_raises(corrupt_outputs):
    corrupt_outputs(lambda session: "logits" in session.output_names)
    with pytest.raises(DeviceError, match=r"On cuda:0.*'logits' differs from the CPU's"):
        Model(TAINTED_MODEL_PATH).predict(draw_labeled_scenes(1)[0][0])


@pytest.mark.parametrize(
    "graph_name",
    ["composites", "patches", "cosines", "assignment", "table_copy", "normalized_copy", "row_inner_products"],
)
def test_operator_output_mismatch_raises(corrupt_outputs, graph_name):
    corrupt_outputs(lambda session: getattr(session, "_name", None) == graph_name)
    images = draw_labeled_scenes()
    with pytest.raises(DeviceError, match=f"the {graph_name} graph"):
        audit(TAINTED_MODEL_PATH, images, classes="boat", full=True, settings=SMALL_SETTINGS, tolerance=0.5)


def test_quantized_weights_are_folded_on_a_gpu(tmp_path, monkeypatch):
    graphs, serialize = [], verification.serialize_model
    monkeypatch.setattr(verification, "serialize_model", lambda model: graphs.append(model.graph) or serialize(model))
    feeds = [{"x": to_channels_first(make_random_images(4))}]
    model = Model(quantize_model(save_model(build_small_cnn(), tmp_path), tmp_path / "int8.onnx", feeds), scale="1/255")
    model.predict(np.zeros((*model.preprocessing.size, 3), np.uint8))
    weights = [node.inputs[1] for node in graphs[-1] if node.op_type == "Conv"]
    assert [value.is_initializer() for value in weights] == [True, True]
