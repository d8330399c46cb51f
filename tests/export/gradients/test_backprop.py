"""Backpropagation through random graphs, compared with finite differences."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from support.graphs import (
    load_test_network,
    make_random_images,
    open_session,
    parse_model,
    run_network,
    to_channels_first,
)

# (minimum opset, nodes). The nodes map {a} and optionally {b} to {y}, all of shape [N, 4, 6, 6].
NODE_TEMPLATES = [
    *((7, f"{{y}} = {op}({{a}})") for op in ("Tanh", "Sigmoid", "Softplus", "Softsign", "Sin", "Atan", "Elu")),
    *((7, f"{{y}} = {op}({{a}}, {{b}})") for op in ("Add", "Sub", "Mul", "Mean")),
    (7, "{y} = Conv<pads=[1,1,1,1]>({a}, w)"),
    (7, '{y} = Conv<auto_pad="SAME_UPPER">({a}, even)'),
    (7, "{y} = ConvTranspose<pads=[1,1,1,1]>({a}, w)"),
    (7, "{y} = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>({a})"),
    (7, "{y} = BatchNormalization({a}, v, v, v, positive)"),
    (7, "{y} = Transpose<perm=[0,1,3,2]>({a})"),
    (7, "{y} = Softmax<axis=2>({a})"),
    (7, "{y} = Gather<axis=1>({a}, order)"),
    (7, "{y}g = GlobalAveragePool({b}) {y} = Mul({a}, {y}g)"),
    (7, "{y}c = Concat<axis=1>({a}, {b}) {y}l, {y} = Split<axis=1>({y}c)"),
    (7, "{y}f = Flatten({a}) {y}s = Shape({a}) {y} = Reshape({y}f, {y}s)"),
    (7, "{y} = MatMul({a}, {b})"),
    (9, "{y} = Erf({a})"),
    (9, "{y} = Asinh({a})"),
    (10, '{y}h = AveragePool<kernel_shape=[2,2], strides=[2,2]>({a}) {y} = Resize<mode="linear">({y}h, {roi}twice)'),
    (11, "{y} = CumSum({a}, last)"),
    (12, "{y} = Celu({a})"),
    (14, "{y} = Trilu({a})"),
    (17, "{y} = LayerNormalization<epsilon=0.1>({a}, row)"),
]


WEIGHTS = {
    "stem": (4, 3, 1, 1),
    "w": (4, 4, 3, 3),
    "even": (4, 4, 2, 2),
    "v": (4,),
    "row": (6,),
    "head": (3, 144),
    "positive": np.full(4, 2, np.float32),
    "twice": np.float32([1, 1, 2, 2]),
    "order": [3, 0, 0, 2],
    "last": -1,
    "empty": np.float32([]),
}


@st.composite
def draw_random_graph(draw):
    version, batch = draw(st.sampled_from([7, 9, 10, 11, 13, 17])), draw(st.sampled_from(["N", "1"]))
    templates = draw(
        st.lists(
            st.sampled_from([text for min_version, text in NODE_TEMPLATES if min_version <= version]),
            min_size=2,
            max_size=6,
        )
    )
    body = " ".join(
        text.format(a=f"t{i}", b=f"t{draw(st.integers(0, i))}", y=f"t{i + 1}", roi="empty, " * (version > 10))
        for i, text in enumerate(templates)
    )
    text = f"""g (float[{batch},3,6,6] x) => (float[{batch},3] y) {{
        t0 = Conv(x, stem) {body} f = Flatten(t{len(templates)}) y = Gemm<transB=1>(f, head, bias) }}"""
    return parse_model(text, version, bias=(3,), **WEIGHTS)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(draw_random_graph())
def test_random_graph_has_correct_logits_and_gradients(tmp_path_factory, model):
    images = make_random_images(2, (6, 6))
    network = load_test_network(model, tmp_path_factory.getbasetemp())
    logits, gradient = run_network(network, ["logits", "gradient:photos"], images, [1, 1])
    original = open_session(model.SerializeToString())

    def run_original(pixels):
        return np.vstack([original.run(None, {"x": x[None]})[0] for x in to_channels_first(pixels.astype("f4"))])

    np.testing.assert_allclose(logits, run_original(images), rtol=1e-4, atol=1e-5)
    for step in (np.sign(gradient), np.random.default_rng(0).choice([-1, 1], images.shape)):
        finite_difference = (run_original(images + step) - run_original(images - step))[:, 1] / 2
        tolerance = 0.01 * np.abs(gradient).sum(axis=(1, 2, 3)).max() + 1e-6 * (1 + np.abs(logits).max())
        np.testing.assert_allclose((gradient * step).sum(axis=(1, 2, 3)), finite_difference, rtol=0, atol=tolerance)
