"""A network's layers, and the graphs that it builds."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from captum.attr import GuidedBackprop
from support.architectures import compute_torch_gradients, create_module, randomize_weights
from support.graphs import (
    build_small_cnn,
    load_test_network,
    make_random_images,
    open_session,
    parse_model,
    run_network,
    save_model,
    to_channels_first,
)
from torch import nn

from conceptrt.engine import Model
from conceptrt.export import ModelError, export, load_network

IMAGES = make_random_images()


def build_block(input_channel_count):
    return nn.Sequential(nn.Conv2d(input_channel_count, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())


@pytest.fixture(scope="module")
def module():
    torch.manual_seed(0)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2)
    return randomize_weights(nn.Sequential(build_block(3), nn.MaxPool2d(2), build_block(8), build_block(8), *head), 16)


@pytest.fixture(scope="module")
def network(module, tmp_path_factory):
    return export(module, tmp_path_factory.mktemp("cnn") / "model.onnx", layers=["2"], size=16, scale="1/255")


@pytest.fixture(scope="module")
def transformer():
    return load_network(create_module("vit_registers"), cache_dir=None, scale="1/255", size=32)


def test_unexported_layers_match_autograd_in_one_graph(module, network):
    layers, target = ["0.0", "2.1", "3", "5"], [1, 0, 1]
    outputs = [f"{kind}:{layer}" for layer in layers for kind in ("activation", "gradient")]
    results = iter(run_network(network, outputs, IMAGES, target))
    for layer in layers:
        for expected in compute_torch_gradients(module, to_channels_first(IMAGES), layer, target)[1:3]:
            np.testing.assert_allclose(next(results), expected, atol=1e-5)


@pytest.mark.filterwarnings("ignore:Setting backward hooks")
def test_guided_backpropagation_matches_captum(module, network):
    inputs = torch.tensor(to_channels_first(IMAGES), requires_grad=True)
    expected = GuidedBackprop(module).attribute(inputs, target=1).detach().numpy()
    guided, reference = run_network(network, ["guided:photos", "gradient:photos"], IMAGES, [1, 1, 1])
    np.testing.assert_allclose(guided.transpose(0, 3, 1, 2) * 255, expected, atol=1e-6)
    assert not np.allclose(guided, reference)


def test_rectifiers_are_detected_downstream_of_layer(network, transformer):
    assert network.has_rectifiers(network.resolve_layer("2"))
    assert not network.has_rectifiers(network.resolve_layer("3"))
    assert not transformer.has_rectifiers(transformer.resolve_layer())


@pytest.mark.parametrize(("shift", "expected"), [(3.0, False), (1.0, True)])
def test_clip_is_rectifier_unless_part_of_hard_sigmoid(shift, expected, tmp_path):
    last = "a = Add(scores, shift) c = Clip(a, low, high) y = Mul(scores, c)"
    model = build_small_cnn(last=last, shift=shift, low=0.0, high=6.0)
    assert load_test_network(model, tmp_path).has_rectifiers("relu_2") is expected


def test_negative_or_omitted_target_selects_predicted_class(network):
    logits, predicted_gradient = run_network(network, ["logits", "gradient:2"], IMAGES)
    np.testing.assert_array_equal(run_network(network, ["gradient:2"], IMAGES, logits.argmax(1))[0], predicted_gradient)
    session = open_session(network.source)
    (default_gradient,) = session.run(["gradient:2"], {session.get_inputs()[0].name: to_channels_first(IMAGES)})
    np.testing.assert_allclose(default_gradient, predicted_gradient, atol=1e-6)


@pytest.mark.parametrize("seed", [(-1, 1), (0.5, 2)])
def test_seed_matrix_row_weights_logit_gradients(seed, network):
    first, second = (run_network(network, ["gradient:2"], IMAGES, [k] * 3)[0] for k in (0, 1))
    (actual,) = run_network(network, ["gradient:2"], IMAGES, [1] * 3, seed_matrix=np.float32([(1, 0), seed]))
    np.testing.assert_allclose(actual, seed[0] * first + seed[1] * second, atol=1e-6)


@pytest.mark.parametrize("class_count", [2, 4])
def test_target_seed_subtracts_other_logit_only_for_two_classes(class_count, tmp_path):
    path = save_model(build_small_cnn(outputs=f"float[N,{class_count}] y", classes=class_count), tmp_path)
    model, name = Model(path, device="cpu", scale="1/255"), "gradient:relu_1"
    first, second = (run_network(model.network, [name], IMAGES, [k] * 3)[0] for k in (0, 1))
    rows = model.stream_outputs(IMAGES, [name], get_target=lambda _: 1, use_target_seed=True)
    np.testing.assert_allclose(
        [row[name] for _, row in rows], second - first if class_count == 2 else second, atol=1e-6
    )


def test_lead_output_is_logit_margin_gradient(tmp_path):
    network, images, targets = load_test_network(build_small_cnn(), tmp_path), make_random_images(4), np.arange(4)
    logits, target_gradient, margin_gradient = run_network(
        network, ["logits", "gradient:photos", "lead:photos"], images, targets
    )
    runner_up_classes = np.where(np.eye(4), -np.inf, logits).argmax(axis=1)
    (runner_up_gradient,) = run_network(network, ["gradient:photos"], images, runner_up_classes)
    np.testing.assert_allclose(
        margin_gradient, target_gradient - runner_up_gradient, atol=1e-5 * np.abs(target_gradient).max()
    )


def test_graph_is_pruned_to_requested_outputs(network):
    graph = onnx.load_from_string(network.build_graph(["mean:0"]).proto).graph
    operators = [node.op_type for node in graph.node]
    assert (operators.count("Conv"), operators.count("BatchNormalization"), operators.count("Gemm")) == (1, 0, 0)
    assert [value.name for value in (*graph.input, *graph.output)] == ["photos", "mean:0"]


def test_backward_convolutions_have_symmetric_pads(tmp_path):
    """With asymmetric pads, ConvTranspose falls back from the GPU to the CPU."""
    model = build_small_cnn(middle="hidden = Conv<strides=[2,2], pads=[0,0,1,1]>(r1, w2)")
    graph = ir.from_proto(
        onnx.load_from_string(load_test_network(model, tmp_path).build_graph(["gradient:photos"]).proto)
    ).graph
    pads = [node.attributes["pads"].value for node in graph if node.op_type == "ConvTranspose"]
    assert [node_pads[:2] == node_pads[2:] for node_pads in pads] == [True, True]


def test_concurrent_builds_are_identical(network):
    with ThreadPoolExecutor(4) as pool:
        graphs = list(pool.map(network.build_graph, [["logits", "guided:0", "gradient:2"]] * 8))
    assert len({graph.proto for graph in graphs}) == 1


def test_export_contains_no_local_path(network):
    content = onnx.load(network.source).SerializeToString()
    assert b"site-packages" not in content
    assert b".py" not in content


def test_reserved_tensor_names_are_renamed(tmp_path):
    model = build_small_cnn(
        "float[N,3,16,16] photos",
        first="image = Identity(photos)",
        middle="target = Sin(r1) logits = Cos(target) hidden = Identity(logits)",
    )
    network = export(save_model(model, tmp_path), tmp_path / "out.onnx", scale=1)
    sine, cosine, _ = run_network(network, ["activation:sin_1", "activation:cos_1", "gradient:sin_1"], IMAGES)
    np.testing.assert_allclose(np.cos(sine), cosine, atol=1e-5)


@pytest.mark.parametrize(("name", "hint"), [("2.O", "Did you mean .*'2.0'"), ("encoder", "would work include '3'")])
def test_unknown_layer_error_has_suggestions(network, name, hint):
    with pytest.raises(ModelError, match=hint):
        network.resolve_layer(name)


def test_folded_convolution_error_names_batch_norm(module, tmp_path):
    torch.onnx.export(module, (torch.zeros(1, 3, 16, 16),), tmp_path / "folded.onnx", verbose=False)
    with pytest.raises(ModelError, match=r"folded '2\.0' .* Use '2\.1'"):
        load_network(tmp_path / "folded.onnx", cache_dir=None).resolve_layer("2.0")


def test_error_lists_unsupported_operators_and_usable_layers(tmp_path):
    model = build_small_cnn(
        middle="a = LpPool<kernel_shape=[1,1]>(r1) b = ReduceProd<axes=[1]>(a) "
        'hidden = Einsum<equation="nchw,ndhw->nchw">(a, b)'
    )
    network = load_test_network(model, tmp_path)
    expected = r"Einsum \(in this form\), LpPool, ReduceProd\. Layers that would work include 'relu_2'"
    for request_gradient in (lambda: network.resolve_layer("relu_1"), lambda: network.build_graph(["gradient:photos"])):
        with pytest.raises(ModelError, match=expected):
            request_gradient()
    assert network.resolve_layer().name == "relu_2"
    assert run_network(network, ["activation:relu_1"], IMAGES)[0].shape == (3, 8, 16, 16)


def test_custom_operator_blocks_only_upstream_layers(tmp_path):
    model = build_small_cnn(middle="hidden = com.example.Spindle(r1)")
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("hidden", 1, ["N", 8, 16, 16]))
    rejection_reasons = {layer.name: layer.rejection_reason for layer in load_test_network(model, tmp_path).layers}
    assert "com.example.Spindle" in rejection_reasons["relu_1"]
    assert rejection_reasons["relu_2"] is None


def test_layer_upstream_of_step_function_is_rejected(tmp_path):
    with pytest.raises(ModelError, match="no gradient reaches it"):
        load_test_network(build_small_cnn(middle="hidden = Sign(r1)"), tmp_path).resolve_layer("relu_1")


def test_only_token_grids_without_gradient_are_rejected(transformer):
    module, images = create_module("vit_registers"), to_channels_first(make_random_images(3, (32, 32)))
    grids = [layer for layer in transformer.layers if layer.grid == (4, 4)]
    assert len(grids) > 30
    for layer in grids:
        gradient = compute_torch_gradients(module, images, layer.name, [0, 1, 2])[2]
        assert layer.to_feature_map(gradient).any() == (layer.rejection_reason is None), layer.name
    with pytest.raises(ModelError, match=r"only the class token.*'blocks\.1'"):
        transformer.resolve_layer("blocks.2")
    assert transformer.resolve_layer().name == "blocks.1"


def test_token_grid_excludes_class_and_register_tokens(transformer):
    outputs = [f"{kind}:blocks.0" for kind in ("activation", "grid", "mean")]
    tokens, grid, mean = run_network(transformer, outputs, make_random_images(3, (32, 32)))
    assert tokens.shape == (3, 3 + 16, 24)
    np.testing.assert_array_equal(grid[:, :, 1, 2], tokens[:, 3 + 4 + 2])
    np.testing.assert_array_equal(transformer.resolve_layer("blocks.0").to_feature_map(tokens), grid)
    np.testing.assert_allclose(mean, grid.mean((2, 3)), atol=1e-6)


def test_channels_last_is_detected_for_equal_dimensions(tmp_path):
    model = parse_model(
        """g (float[N,8,8,3] x) => (float[N,8] y) {
            t = Transpose<perm=[0,3,1,2]>(x) c = Conv(t, w) u = Transpose<perm=[0,2,3,1]>(c)
            s = Sin(u) y = ReduceMean<axes=[1,2], keepdims=0>(s)
        }""",
        w=(8, 3, 1, 1),
    )
    network = load_test_network(model, tmp_path)
    outputs = ["activation:conv_1", "activation:sin_1", "mean:sin_1"]
    first, last, mean = run_network(network, outputs, make_random_images(2, (8, 8)))
    np.testing.assert_allclose(network.resolve_layer("sin_1").to_feature_map(last), np.sin(first), atol=1e-6)
    np.testing.assert_allclose(mean, np.sin(first).mean((2, 3)), atol=1e-6)
    assert network.resolve_layer("reducemean_1").to_feature_map(mean).shape == (2, 8, 1, 1)


CASCADE_OUTPUTS = ["activation:0", "activation:2", "activation:3", "logits"]


def test_randomization_cascades_from_logits_to_input(network):
    original = run_network(network, CASCADE_OUTPUTS, IMAGES)
    stages = list(network.randomize_weights(9, seed=1))
    assert [names for _, names in stages] == [("6",), ("3.0",), ("2.0",), ("0.0",)]
    for count, (stage, _) in enumerate(stages, start=1):
        outputs = run_network(stage, CASCADE_OUTPUTS, IMAGES)
        changed = [not np.array_equal(a, b) for a, b in zip(outputs, original, strict=True)]
        assert changed == [False] * (4 - count) + [True] * count


def test_randomization_does_not_modify_original(network):
    expected = run_network(network, CASCADE_OUTPUTS, IMAGES)
    list(network.randomize_weights(9, seed=1))
    np.testing.assert_equal(run_network(network, CASCADE_OUTPUTS, IMAGES), expected)


def test_fully_randomized_network_is_independent_of_step_count(network):
    *_, (last_stage, _) = network.randomize_weights(9, seed=1)
    ((single_stage, _),) = network.randomize_weights(1, seed=1)
    assert single_stage.build_graph(["logits"]) == last_stage.build_graph(["logits"])


def test_randomized_networks_have_distinct_hashes(network):
    assert len({network.sha256, *(stage.sha256 for stage, _ in network.randomize_weights(9, seed=1))}) == 5


def test_built_model_accepts_appended_nodes(network):
    model = network.build_model(["logits", "grid:2"])
    model.graph.append(peak := ir.node("GlobalMaxPool", [model.graph.outputs[1]]))
    model.graph.outputs.append(peak.outputs[0])
    _, grid, peaks = open_session(ir.to_proto(model).SerializeToString()).run(None, {"photos": IMAGES})
    np.testing.assert_array_equal(peaks, grid.max((2, 3), keepdims=True))
