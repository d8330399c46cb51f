"""The float16 pass must give valid graphs, which are run here on the CPU."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from support.graphs import build_small_cnn, load_test_network, make_random_images, open_session, parse_model

from conceptrt.export.passes.float16 import convert_to_float16

FLOAT, FLOAT16 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16
ATTENTION_NODES = """
    normalized = LayerNormalization<axis=-1>(r1, gamma, beta)
    queries = MatMul(normalized, projection)
    keys = Transpose<perm=[0,1,3,2]>(normalized)
    similarities = MatMul(queries, keys)
    attention = Softmax<axis=-1>(similarities)
    attended = MatMul(attention, normalized)
    hidden = Add(attended, r1)
"""
ATTENTION = {"middle": ATTENTION_NODES, "gamma": (16,), "beta": (16,), "projection": (16, 16)}
POOLING = {"middle": "pool = MaxPool<kernel_shape=[3,3], strides=[2,2]>(r1)  hidden = HardSwish(pool)"}
FORWARD_OUTPUTS = ["logits", "activation:c1", "mean:c1"]
GRADIENT_OUTPUTS = ["logits", "gradient:c1", "guided:c1", "gradient:photos"]
CASES = {
    "cnn": ({}, FORWARD_OUTPUTS),
    "cnn-gradients": ({}, GRADIENT_OUTPUTS),
    "pooling-gradients": (POOLING, GRADIENT_OUTPUTS),
    "attention": (ATTENTION, FORWARD_OUTPUTS),
    "attention-gradients": (ATTENTION, GRADIENT_OUTPUTS),
}
FEEDS = {"photos": make_random_images(12), "target": np.arange(12) % 4}


def convert_copy(original):
    model = ir.from_proto(original)
    convert_to_float16(model)
    return ir.to_proto(model)


def run_model(model, feeds):
    session = open_session(model.SerializeToString())
    return session.run(None, {value.name: feeds[value.name] for value in session.get_inputs()})


def get_output_dtypes(model, *op_types):
    """Return the inferred types of the first outputs of all nodes of `op_types`."""
    graph = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    dtypes = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
    return {dtypes[node.output[0]] for node in graph.node if node.op_type in op_types}


@pytest.fixture(scope="module")
def models(request, tmp_path_factory):
    """The (float32, float16) models of the case `request.param`."""
    parts, outputs = CASES[request.param]
    network = load_test_network(build_small_cnn(**parts), tmp_path_factory.mktemp("model"))
    original = ir.to_proto(network.build_model(outputs))
    return original, convert_copy(original)


all_cases = pytest.mark.parametrize("models", CASES, indirect=True)


@all_cases
def test_converted_model_passes_full_check(models):
    onnx.checker.check_model(models[1], full_check=True)


@all_cases
def test_convolutions_and_matrix_products_are_float16(models):
    assert get_output_dtypes(models[1], "Conv", "ConvTranspose", "MatMul", "Gemm") == {FLOAT16}


@pytest.mark.parametrize("op_type", ["LayerNormalization", "Softmax"])
@pytest.mark.parametrize("models", ["attention", "attention-gradients"], indirect=True)
def test_normalization_stays_float32(models, op_type):
    assert get_output_dtypes(models[1], op_type) == {FLOAT}


@all_cases
def test_inputs_and_outputs_keep_their_types(models):
    original, converted = ([(value.name, value.type) for value in (*m.graph.input, *m.graph.output)] for m in models)
    assert converted == original


@all_cases
def test_outputs_are_close_to_float32(models):
    expected_outputs, actual_outputs = (run_model(model, FEEDS) for model in models)
    for value, actual, expected in zip(models[0].graph.output, actual_outputs, expected_outputs, strict=True):
        errors = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(actual, expected, strict=True)]
        # Rounding can flip a ReLU or a pooling argmax, which changes that image's gradient discontinuously.
        is_gradient = value.name.startswith(("gradient:", "guided:"))
        median_tolerance, max_tolerance = (0.03, 0.25) if is_gradient else (0.005, 0.005)
        assert np.median(errors) < median_tolerance, value.name
        assert max(errors) < max_tolerance, value.name


@pytest.mark.parametrize(
    "nodes",
    [
        "y = MatMul(x, x)",
        "product = MatMul(x, x)  y = Relu(product)",
        "a = Cast<to=7>(x)  b = MatMul(a, a)  c = Max(b, a)  y = Cast<to=1>(c)",
    ],
    ids=["product-output", "activation-output", "integer-product"],
)
def test_edge_case_stays_valid_and_exact(nodes):
    original = onnx.shape_inference.infer_shapes(parse_model(f"g (float[2,2] x) => (float[2,2] y) {{ {nodes} }}"))
    converted, feeds = convert_copy(original), {"x": np.float32([[1, 2], [-3, 4]])}
    onnx.checker.check_model(converted, full_check=True)
    np.testing.assert_array_equal(run_model(converted, feeds), run_model(original, feeds), strict=True)
