"""The rows of the last layers that produce each class, checked by changing them and running the model."""

import numpy as np
import pytest
from support.graphs import save_model
from support.task_models import DETECTOR_LAYOUTS, SIZE, build_detector, build_regressor, build_segmenter, draw_scene

from conceptrt.engine import Model
from conceptrt.export import ModelError
from conceptrt.export.last_layer import LinearParameters
from conceptrt.export.weight_patching import WeightPatcher

COCO_DOG_INDEX = 16
IMAGE = draw_scene([(0, 16, 16), (1, 64, 48)])


def compute_outputs(model, names):
    ((_, outputs),) = model.stream_outputs([IMAGE], names, quick_start=True)
    return {name: value.copy() for name, value in outputs.items()}


def change_row(model, block, name):
    """Add random weights to the row of `block`. Return the change in output `name`, and in the row's own output."""
    layers = [layer.parameters for layer in model.network.find_last_layers()]
    old = layers[block.layer_index]
    weights, delta = old.weights.copy(), np.random.default_rng(0).normal(0, 0.05, old.weights.shape[1])
    weights[block.rows[0]] += delta
    layers[block.layer_index] = LinearParameters(weights, old.bias)
    before = compute_outputs(model, [name, features_name := f"features:{block.layer_index}"])
    after = compute_outputs(model.with_network(model.network.copy_with_last_layers(tuple(layers))), [name])
    return after[name] - before[name], delta @ before[features_name]


@pytest.mark.parametrize("layout", DETECTOR_LAYOUTS)
def test_detector_rows_move_exactly_their_anchors(layout, tmp_path):
    model = Model(save_model(build_detector(layout), tmp_path), scale="1/255", labels=["red", "green", "blue"])
    blocks = model.network.trace_class_rows([1])
    assert sorted(np.concatenate([block.anchors for block in blocks])) == list(range(model.network.position_count))
    for block in blocks:
        changes, row_changes = change_row(model, block, "dense_logits")
        assert np.corrcoef(changes[1, block.anchors], row_changes)[0, 1] > 0.9
        assert np.abs(np.delete(changes[1], block.anchors)).max() < 1e-4


@pytest.mark.parametrize(("class_count", "activation"), [(4, None), (4, "Softmax"), (4, "ArgMax"), (1, "Sigmoid")])
def test_segmenter_row_moves_its_log_odds(class_count, activation, tmp_path):
    model = Model(save_model(build_segmenter(class_count, activation, "NHWC"), tmp_path), scale="1/255")
    (block,) = model.network.trace_class_rows([1])
    changes, row_changes = change_row(model, block, "dense_logits")
    assert len(row_changes) == SIZE**2
    np.testing.assert_allclose(changes[1], block.gains[0] * row_changes, atol=1e-3)


def test_regressor_row_has_gain_of_its_rescaling(tmp_path):
    graph = build_regressor(
        2, "scaled = Mul(counts, factors)\ny = Gather<axis=1>(scaled, order)", factors=[-30.0, 2.0], order=[1, 0]
    )
    model = Model(save_model(graph, tmp_path), task="regression", scale="1/255")
    (block,) = model.network.trace_class_rows([1])
    changes, row_changes = change_row(model, block, "logits")
    assert (block.rows.tolist(), block.gains.tolist()) == ([0], [-30])
    np.testing.assert_allclose(changes, [0, -30 * row_changes[0]], atol=1e-3)


@pytest.mark.parametrize("operator", ["Sigmoid", "Relu", "Tanh"])
def test_nonlinear_regressor_is_rejected(operator, tmp_path):
    model = Model(save_model(build_regressor(1, f"y = {operator}(counts)"), tmp_path), task="regression", scale="1/255")
    with pytest.raises(ModelError, match="the operators after it aren't linear"):
        model.network.trace_class_rows([0])


def test_wider_convolution_is_rejected(tmp_path):
    graph = build_segmenter(head_w=np.random.default_rng(0).normal(size=(4, 12, 3, 3)))
    with pytest.raises(ModelError, match="its convolution is 3 × 3, not 1 × 1"):
        Model(save_model(graph, tmp_path), scale="1/255").network.find_last_layers()


@pytest.mark.real
@pytest.mark.parametrize("name", ["yolo26n-end-to-end.onnx", "yolo26n-fp16.onnx", "yolox_nano.onnx"])
def test_patched_detector_file_changes_one_class_and_needs_no_options(name, data, tmp_path):
    model, image = Model(data / "onnx-tasks" / name), min((data / "pets/images/dog").iterdir())
    layers = [layer.parameters for layer in model.network.find_last_layers()]
    for block in model.network.trace_class_rows([COCO_DOG_INDEX]):
        weights, bias = layers[block.layer_index].weights, layers[block.layer_index].bias.copy()
        bias[block.rows] -= 8
        layers[block.layer_index] = LinearParameters(weights, bias)
    WeightPatcher(model.network, []).write_patched_model(tuple(layers), tmp_path / "model.onnx")
    (changes,) = Model(tmp_path / "model.onnx").predict(image) - model.predict(image)
    assert changes[COCO_DOG_INDEX] < -3
    assert np.abs(np.delete(changes, COCO_DOG_INDEX)).max() < 1e-3
