"""Projected gradient descent on linear models, whose optimum is known."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.graphs import parse_model, save_model

from conceptrt.engine import Model
from conceptrt.engine.robustness.pgd import run_pgd


def build_linear_model(directory, class_count, **options):
    weights = np.random.default_rng(0).normal(0, 0.05, (3 * 8 * 8, class_count)).astype(np.float32)
    text = f"""linear (float[N,3,8,8] x) => (float[N,{class_count}] y) {{
        cells = Conv(x, identity)
        flat = Flatten(cells)
        y = Gemm(flat, weights)
    }}"""
    graph = parse_model(text, weights=weights, identity=np.eye(3, dtype=np.float32)[:, :, None, None])
    return Model(save_model(graph, directory), device="cpu", scale="1/255", **options), weights


@pytest.fixture(scope="module")
def three_class_model(tmp_path_factory):
    return build_linear_model(tmp_path_factory.mktemp("linear"), 3)[0]


@pytest.mark.parametrize(("class_count", "head"), [(2, "softmax"), (1, "binary"), (3, "multilabel")])
def test_pgd_finds_optimal_corner_for_linear_model(tmp_path, class_count, head):
    model, weights = build_linear_model(tmp_path, class_count, head=head)
    gradients = {
        "softmax": weights[:, -1] - weights[:, 0],
        "binary": weights[:, 0],
        "multilabel": weights[:, 1 % class_count],
    }
    image = np.random.default_rng(1).integers(0, 256, (8, 8, 3), np.uint8)
    (example,) = run_pgd(model, [image], [1], 3, 10)
    corner = image + 3 * np.sign(gradients[head]).reshape(3, 8, 8).transpose(1, 2, 0)
    assert np.array_equal(example.pixels, corner.clip(0, 255))


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(0, 2**32), st.integers(1, 255), st.integers(1, 8), st.integers(0, 2))
def test_pgd_respects_epsilon_and_never_regresses(three_class_model, seed, epsilon, steps, target):
    image = np.random.default_rng(seed).choice(np.array([0, 1, 128, 254, 255], np.uint8), (8, 8, 3))
    (example,) = run_pgd(three_class_model, [image], [target], epsilon, steps)
    before, after = three_class_model.predict([image, example.pixels])
    assert np.abs(example.pixels.astype(int) - image).max() <= epsilon
    assert example.is_successful == (after.argmax() == target) >= (before.argmax() == target)
