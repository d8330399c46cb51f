"""Each gradient rule against torch.autograd."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support.graphs import open_session, parse_model
from torch.nn import functional as F

from conceptrt.export.gradients.backprop import backpropagate, find_unsupported_operators
from conceptrt.export.gradients.table import RULES
from conceptrt.export.graphs import GraphBuilder, prune_graph
from conceptrt.export.passes.opset import convert_opset
from conceptrt.export.passes.shapes import trace_shapes

HYPOTHESIS_SETTINGS = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def make_pair_strategy(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def assert_matches_autograd(body, reference, shape=(4, 5, 6), opset=20, positive=False, **weights):
    """Compare the output and gradient of the ONNX nodes `body` (x to y) with `reference(x, *weights)` in torch."""
    proto = parse_model(f"g (float[N,{','.join(map(str, shape))}] x) => (y) {{ {body} }}", opset, **weights)
    initializers = {t.name: torch.tensor(onnx.numpy_helper.to_array(t)) for t in proto.graph.initializer}
    rng = np.random.default_rng(2)
    x = 2 * rng.normal(size=(3, *shape)).astype(np.float32)
    x = torch.tensor(np.abs(x) + 0.5 if positive else x, requires_grad=True)
    y = reference(x, *(array for array in initializers.values() if array.is_floating_point() and array.ndim))
    seed = rng.normal(size=y.shape).astype(np.float32)
    (expected_gradient,) = torch.autograd.grad(y, x, torch.tensor(seed))

    model = convert_opset(ir.serde.deserialize_model(proto))
    graph = model.graph
    trace_shapes(graph, shape, 0)
    prune_graph(graph)
    assert not find_unsupported_operators(graph)[graph.inputs[0]]
    graph.inputs.append(ir.val("seed", ir.DataType.FLOAT, graph.outputs[0].shape))
    b = GraphBuilder(graph)
    (gradient,) = backpropagate(b, graph.outputs[0], graph.inputs[1], graph.inputs[:1], RULES)
    graph.outputs.append(b.Identity(gradient))
    feeds = {"x": x.detach().numpy(), "seed": seed}
    outputs = open_session(ir.serde.serialize_model(model).SerializeToString()).run(None, feeds)
    for actual, expected in zip(outputs, (y.detach().numpy(), expected_gradient.numpy()), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * max(1, np.abs(expected).max()), strict=True)


def pad_spatial(x, before, after, value=0.0):
    return F.pad(x, (before[1], after[1], before[0], after[0]), value=value)


@HYPOTHESIS_SETTINGS
@given(
    make_pair_strategy(5, 11),
    make_pair_strategy(1, 4),
    make_pair_strategy(1, 3),
    make_pair_strategy(1, 2),
    make_pair_strategy(0, 3),
    make_pair_strategy(0, 3),
    st.sampled_from([1, 2, 4]),
)
def test_conv_gradient(size, kernel, strides, dilations, before, after, group):
    assume(all(size[i] + before[i] + after[i] > dilations[i] * (kernel[i] - 1) for i in (0, 1)))
    attributes = f"strides={[*strides]}, dilations={[*dilations]}, pads={[*before, *after]}, group={group}"
    assert_matches_autograd(
        f"y = Conv<{attributes}>(x, w, b)",
        lambda x, w, b: F.conv2d(pad_spatial(x, before, after), w, b, strides, 0, dilations, group),
        (4, *size),
        w=(8, 4 // group, *kernel),
        b=(8,),
    )


@HYPOTHESIS_SETTINGS
@given(
    make_pair_strategy(5, 9),
    make_pair_strategy(1, 4),
    make_pair_strategy(1, 2),
    make_pair_strategy(0, 2),
    st.sampled_from([1, 2]),
)
def test_unit_stride_conv_gradient(size, kernel, dilations, pads, group):
    assume(all(size[i] + 2 * pads[i] > dilations[i] * (kernel[i] - 1) for i in (0, 1)))
    assert_matches_autograd(
        f"y = Conv<dilations={[*dilations]}, pads={[*pads, *pads]}, group={group}>(x, w)",
        lambda x, w: F.conv2d(x, w, None, 1, pads, dilations, group),
        (4, *size),
        w=(6, 4 // group, *kernel),
    )


@HYPOTHESIS_SETTINGS
@given(
    make_pair_strategy(2, 4),
    make_pair_strategy(1, 3),
    make_pair_strategy(1, 2),
    make_pair_strategy(0, 1),
    make_pair_strategy(0, 2),
    st.sampled_from([1, 2]),
)
def test_conv_transpose_gradient(kernel, strides, dilations, pads, output_padding, group):
    output_padding = [min(e, s - 1) for e, s in zip(output_padding, strides, strict=True)]
    attributes = f"strides={[*strides]}, dilations={[*dilations]}, pads={[*pads, *pads]}, group={group}"
    assert_matches_autograd(
        f"y = ConvTranspose<{attributes}, output_padding={output_padding}>(x, w)",
        lambda x, w: F.conv_transpose2d(x, w, None, strides, pads, output_padding, group, dilations),
        w=(4, 3, *kernel),
    )


@HYPOTHESIS_SETTINGS
@given(
    make_pair_strategy(7, 12),
    make_pair_strategy(2, 4),
    make_pair_strategy(1, 3),
    make_pair_strategy(1, 2),
    make_pair_strategy(0, 1),
    st.booleans(),
)
def test_max_pool_gradient(size, kernel, strides, dilations, pads, ceil_mode):
    attributes = f"kernel_shape={[*kernel]}, strides={[*strides]}, dilations={[*dilations]}"
    assert_matches_autograd(
        f"y = MaxPool<{attributes}, pads={[*pads, *pads]}, ceil_mode={int(ceil_mode)}>(x)",
        lambda x: F.max_pool2d(x, kernel, strides, pads, dilations, ceil_mode),
        (2, *size),
    )


@HYPOTHESIS_SETTINGS
@given(
    make_pair_strategy(5, 12),
    make_pair_strategy(2, 4),
    make_pair_strategy(1, 3),
    make_pair_strategy(0, 1),
    st.booleans(),
    st.booleans(),
)
def test_average_pool_gradient(size, kernel, strides, pads, ceil_mode, count_include_pad):
    attributes = f"kernel_shape={[*kernel]}, strides={[*strides]}, pads={[*pads, *pads]}"
    assert_matches_autograd(
        f"y = AveragePool<{attributes}, ceil_mode={int(ceil_mode)}, count_include_pad={int(count_include_pad)}>(x)",
        lambda x: F.avg_pool2d(x, kernel, strides, pads, ceil_mode, count_include_pad),
        (2, *size),
    )


@HYPOTHESIS_SETTINGS
@given(st.integers(-7, 5), st.integers(-7, 8), st.integers(1, 3), st.sampled_from([1, 2, 3, -1]))
def test_slice_gradient(start, end, step, axis):
    assume(len(range(6)[start:end:step]) > 0)
    assert_matches_autograd(
        "s = Slice(x, starts, ends, axes, steps) y = Neg(s)",
        lambda x: -x.movedim(axis, 0)[start:end:step].movedim(0, axis),
        (6, 6, 6),
        starts=[start],
        ends=[end],
        axes=[axis],
        steps=[step],
    )


UNARY = {
    "Relu": F.relu,
    "Neg": torch.neg,
    "Abs": torch.abs,
    "Exp": torch.exp,
    "Sin": torch.sin,
    "Cos": torch.cos,
    "Tanh": torch.tanh,
    **{name: getattr(torch, name.lower()) for name in ("Atan", "Sinh", "Cosh", "Asinh")},
    "Celu<alpha=0.7>": lambda x: F.celu(x, 0.7),
    "ThresholdedRelu<alpha=0.4>": lambda x: F.threshold(x, 0.4, 0),
    "Shrink<bias=0.5>": F.softshrink,
    "Trilu<upper=0>": torch.tril,
    "Erf": torch.erf,
    "Sigmoid": torch.sigmoid,
    "Softplus": F.softplus,
    "Softsign": F.softsign,
    "Selu": F.selu,
    "Mish": F.mish,
    "Gelu": F.gelu,
    "HardSwish": F.hardswish,
    'Gelu<approximate="tanh">': lambda x: F.gelu(x, approximate="tanh"),
    "Elu<alpha=0.7>": lambda x: F.elu(x, 0.7),
    "LeakyRelu<alpha=0.2>": lambda x: F.leaky_relu(x, 0.2),
    "HardSigmoid<alpha=0.16666667>": F.hardsigmoid,
    "Softmax<axis=1>": lambda x: x.softmax(1),
    "LogSoftmax": lambda x: x.log_softmax(-1),
    "GlobalAveragePool": lambda x: x.mean((2, 3), True),
    "GlobalMaxPool": lambda x: x.amax((2, 3), True),
    "Flatten": lambda x: x.flatten(1),
    "Transpose<perm=[0,2,3,1]>": lambda x: x.permute(0, 2, 3, 1),
    "LpNormalization<axis=1>": lambda x: F.normalize(x),
    "LpNormalization<p=1>": lambda x: F.normalize(x, 1, -1),
    "LRN<size=3, alpha=0.5, bias=2.0>": lambda x: F.local_response_norm(x, 3, 0.5, 0.75, 2),
    'DepthToSpace<blocksize=2, mode="CRD">': lambda x: F.pixel_shuffle(x, 2),
    "DepthToSpace<blocksize=2>": lambda x: F.pixel_shuffle(x, 2),
    'MaxPool<kernel_shape=[2,2], auto_pad="SAME_LOWER">': lambda x: F.max_pool2d(
        pad_spatial(x, (1, 1), (0, 0), -99.0), 2, 1
    ),
}


@pytest.mark.parametrize("operator", UNARY)
def test_unary_operator_gradient(operator):
    assert_matches_autograd(f"y = {operator}(x)", UNARY[operator])


@pytest.mark.parametrize("operator", ["Log", "Sqrt", "Reciprocal"])
def test_positive_domain_operator_gradient(operator):
    assert_matches_autograd(f"y = {operator}(x)", getattr(torch, operator.lower()), positive=True)


@pytest.mark.parametrize("operator", ["Tan", "Asin", "Acos", "Atanh", "Acosh"])
def test_bounded_domain_operator_gradient(operator):
    shift, function = 2.0 * (operator == "Acosh"), getattr(torch, operator.lower())
    body = f"s = Softsign(x) t = Add(s, shift) y = {operator}(t)"
    assert_matches_autograd(body, lambda x: function(F.softsign(x) + shift), shift=shift)


REDUCTIONS = {
    "ReduceSum": torch.sum,
    "ReduceMean": torch.mean,
    "ReduceMax": torch.amax,
    "ReduceMin": torch.amin,
    "ReduceLogSumExp": torch.logsumexp,
    "ReduceL1": lambda x, *reduce_args: x.abs().sum(*reduce_args),
    "ReduceL2": lambda x, *reduce_args: x.square().sum(*reduce_args).sqrt(),
    "ReduceSumSquare": lambda x, *reduce_args: x.square().sum(*reduce_args),
}


@pytest.mark.parametrize(("axes", "keepdims"), [([1], False), ([-1, 2], True), ([1, 3], False)])
@pytest.mark.parametrize("operator", REDUCTIONS)
def test_reduction_gradient(operator, axes, keepdims):
    assert_matches_autograd(
        f"y = {operator}<keepdims={int(keepdims)}>(x, axes)",
        lambda x: REDUCTIONS[operator](x, axes, keepdims),
        axes=axes,
    )


BINARY = {
    "Add": torch.add,
    "Sum": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Div": torch.div,
    "Max": torch.maximum,
    "Min": torch.minimum,
    "Pow": torch.pow,
    "Mod<fmod=1>": torch.fmod,
    "Mean": lambda a, b: (a + b) / 2,
}


@pytest.mark.parametrize("operator", BINARY)
def test_binary_gradient_sums_over_broadcast_axes(operator):
    body = f"a = GlobalAveragePool(x) b = ReduceMean(x, axes) y = {operator}(a, b)"
    assert_matches_autograd(
        body, lambda x: BINARY[operator](x.mean((2, 3), True), x.mean(1, True)), positive=True, axes=[1]
    )


@pytest.mark.parametrize("transpose_b", [0, 1])
@pytest.mark.parametrize("transpose_a", [0, 1])
@pytest.mark.parametrize("is_input_first", [True, False])
def test_gemm_gradient(transpose_a, transpose_b, is_input_first):
    gemm = f"Gemm<alpha=0.5, transA={transpose_a}, transB={transpose_b}>"
    flip_x, flip_w = (transpose_a, not transpose_b) if is_input_first else (not transpose_b, transpose_a)
    body = f"a = {'Transpose' if flip_x else 'Identity'}(x) v = {'Transpose' if flip_w else 'Identity'}(w) "
    body += f"y = {gemm}(a, v)" if is_input_first else f"t = {gemm}(v, a) y = Transpose(t)"
    assert_matches_autograd(body, lambda x, w: 0.5 * x @ w.T, (6,), w=(4, 6))


@pytest.mark.parametrize(
    ("mode", "torch_mode"), [("constant", "constant"), ("reflect", "reflect"), ("edge", "replicate")]
)
def test_pad_gradient(mode, torch_mode):
    body = f'y = Pad<mode="{mode}">(x, pads)'
    assert_matches_autograd(body, lambda x: F.pad(x, (2, 3, 1, 0), torch_mode), pads=[0, 0, 1, 2, 0, 0, 0, 3])


RESIZES = {
    'mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor"': {"mode": "nearest"},
    'mode="linear"': {"mode": "bilinear"},
    'mode="linear", coordinate_transformation_mode="align_corners"': {"mode": "bilinear", "align_corners": True},
    'mode="cubic"': {"mode": "bicubic"},
}


@pytest.mark.parametrize("attributes", RESIZES)
def test_resize_gradient(attributes):
    mode = RESIZES[attributes]
    assert_matches_autograd(
        f"y = Resize<{attributes}>(x, , , n)", lambda x: F.interpolate(x, (8, 4), **mode), n=[1, 4, 8, 4]
    )
    scales = np.array([1, 1, 2, 1.5], np.float32)
    assert_matches_autograd(
        f"y = Resize<{attributes}>(x, , s)", lambda x, _: F.interpolate(x, (10, 9), **mode), s=scales
    )


VARIANCE = np.array([0.5, 1, 2, 3], np.float32)
COMPOSITES = {
    "clip": ("y = Clip(x, low, high)", lambda x: x.clamp(-1, 2), {"low": -1.0, "high": 2.0}),
    "clip above": ("y = Clip(x, , high)", lambda x: x.clamp(max=1), {"high": 1.0}),
    "prelu": ("y = PRelu(x, a)", lambda x, a: F.prelu(x, a.flatten()), {"a": (4, 1, 1)}),
    "pow": ("y = Pow(x, three)", lambda x: x**3, {"three": 3.0}),
    "square": ("y = Pow(x, two)", lambda x: x**2, {"two": 2.0}),
    "where": ("c = Less(x, z) s = Sin(x) y = Where(c, s, x)", lambda x: x.sin().where(x < 0, x), {"z": 0.0}),
    "matmul": ("y = MatMul(x, w)", lambda x, w: x @ w, {"w": (6, 3)}),
    "matmul from the left": ("y = MatMul(w, x)", lambda x, w: w @ x, {"w": (2, 5)}),
    "matmul with a vector": ("y = MatMul(x, w)", lambda x, w: x @ w, {"w": (6,)}),
    "matmul of activations": ("t = Transpose<perm=[0,1,3,2]>(x) y = MatMul(x, t)", lambda x: x @ x.mT, {}),
    "einsum": ('y = Einsum<equation="nhad,nhbd->nhab">(x, x)', lambda x: x @ x.mT, {}),
    "concat": ("s = Sin(x) y = Concat<axis=-2>(x, s, x)", lambda x: torch.cat([x, x.sin(), x], 2), {}),
    "split": ("a, b, c = Split<axis=1>(x, n) y = Mul(a, c)", lambda x: x[:, :1] * x[:, 2:], {"n": [1, 1, 2]}),
    "gather one": ("y = Gather<axis=2>(x, i)", lambda x: x[:, :, -2], {"i": -2}),
    "gather repeats": (
        "y = Gather<axis=1>(x, i)",
        lambda x: x[:, torch.tensor([[0, 3], [3, 1]])],
        {"i": [[0, 3], [3, 1]]},
    ),
    "flip": ("y = Slice(x, a, b, a, a)", lambda x: x.flip(-1), {"a": [-1], "b": [-99]}),
    "tile": ("y = Tile(x, n)", lambda x: x.tile(1, 2, 1, 3), {"n": [1, 2, 1, 3]}),
    "reshape": ("y = Reshape(x, n)", lambda x: x.reshape(-1, 2, 15), {"n": [-1, 2, 15]}),
    "expand": (
        "u = Unsqueeze(x, a) y = Expand(u, n)",
        lambda x: x[:, None].expand(-1, 2, -1, -1, -1),
        {"a": [1], "n": [2, 1, 1, 1]},
    ),
    "squeeze": ("p = GlobalAveragePool(x) y = Squeeze(p)", lambda x: x.mean((2, 3)), {}),
    "space to depth": ("d = DepthToSpace<blocksize=2>(x) s = Sin(d) y = SpaceToDepth<blocksize=2>(s)", torch.sin, {}),
    "same padding": (
        'y = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(x, w)',
        lambda x, w: F.conv2d(pad_spatial(x, (1, 0), (1, 1)), w, stride=2),
        {"w": (3, 4, 3, 3)},
    ),
    "dense convolution": ("y = Conv(x, w, b)", F.conv2d, {"w": (3, 4, 5, 6), "b": (3,)}),
    "batch norm": (
        "y = BatchNormalization(x, w, b, m, v)",
        lambda x, w, b, m, v: F.batch_norm(x, m, v, w, b),
        {"w": (4,), "b": (4,), "m": (4,), "v": VARIANCE},
    ),
    "layer norm": (
        "y = LayerNormalization<axis=2>(x, w, b)",
        lambda x, w, b: F.layer_norm(x, (5, 6), w, b),
        {"w": (5, 6), "b": (5, 6)},
    ),
    "instance norm": (
        "y = InstanceNormalization(x, w, b)",
        lambda x, w, b: F.instance_norm(x, weight=w, bias=b),
        {"w": (4,), "b": (4,)},
    ),
    "group norm": (
        "y = GroupNormalization<num_groups=2>(x, w, b)",
        lambda x, w, b: F.group_norm(x, 2, w, b),
        {"w": (4,), "b": (4,), "opset": 21},
    ),
    "rms norm": ("y = RMSNormalization(x, w)", lambda x, w: F.rms_norm(x, [6], w, 1e-5), {"w": (6,), "opset": 23}),
    "prelu of a computed slope": ("a = Sin(x) y = PRelu(x, a)", lambda x: x.where(x > 0, x * x.sin()), {}),
    "log of a sum": ("e = Exp(x) y = ReduceLogSum(e, a)", lambda x: x.logsumexp(1, True), {"a": [1]}),
    "cumulative sum": ("y = CumSum(x, a)", lambda x: x.cumsum(2), {"a": 2}),
    "reverse cumulative sum": (
        "y = CumSum<reverse=1, exclusive=1>(x, a)",
        lambda x: x.flip(1).cumsum(1).flip(1) - x,
        {"a": 1},
    ),
    "top two": ("y, i = TopK<axis=2>(x, k)", lambda x: x.topk(2, 2).values, {"k": [2]}),
    "gather at argmax": (
        "s = Sin(x) i = ArgMax<axis=1>(s) y = GatherElements<axis=1>(x, i)",
        lambda x: x.gather(1, x.sin().argmax(1, True)),
        {},
    ),
    "gather nd": (
        "t = Transpose<perm=[1,2,0,3]>(x) g = GatherND(t, i) y = Transpose<perm=[1,0,2]>(g)",
        lambda x: x[:, [0, 3, 0], [1, -1, 1]],
        {"i": [[0, 1], [3, -1], [0, 1]]},
    ),
    "assignment to a slice": (
        "t = Transpose<perm=[1,0,2,3]>(x) s = Gather(t, j) u = Sin(s) w = ScatterND(t, i, u) "
        "y = Transpose<perm=[1,0,2,3]>(w)",
        lambda x: x.index_copy(1, torch.tensor([3, 0]), x[:, :2].sin()),
        {"i": [[3], [0]], "j": [0, 1]},
    ),
    "compress": ("y = Compress<axis=1>(x, c)", lambda x: x[:, [0, 2]], {"c": [True, False, True, False]}),
    "center crop and pad": (
        "y = CenterCropPad<axes=[2,3]>(x, n)",
        lambda x: F.pad(x[:, :, 1:4], (1, 1)),
        {"n": [3, 8]},
    ),
    "reverse sequence": (
        "t = Transpose<perm=[1,2,0,3]>(x) r = ReverseSequence<batch_axis=0, time_axis=1>(t, n) "
        "y = Transpose<perm=[2,0,1,3]>(r)",
        lambda x: x[:, :, [2, 1, 0, 3, 4]],
        {"n": [3, 3, 3, 3]},
    ),
    "unpool": (
        "p, i = MaxPool<kernel_shape=[1,2], strides=[1,2]>(x) y = MaxUnpool<kernel_shape=[1,2], strides=[1,2]>(p, i)",
        lambda x: F.max_unpool2d(*F.max_pool2d(x, (1, 2), return_indices=True), (1, 2)),
        {},
    ),
    "columns to image": (
        "r = Reshape(x, n) y = Col2Im<strides=[2,1], pads=[1,0,1,0], dilations=[1,2]>(r, sides, block)",
        lambda x: F.fold(x.reshape(-1, 12, 10), (3, 7), (3, 2), (1, 2), (1, 0), (2, 1)),
        {"n": [-1, 12, 10], "sides": [3, 7], "block": [3, 2]},
    ),
    "wrap": (
        'y = Pad<mode="wrap">(x, p)',
        lambda x: F.pad(x, (2, 1, 1, 0), "circular"),
        {"p": [0, 0, 1, 2, 0, 0, 0, 1]},
    ),
    "swish": ("y = Swish(x)", F.silu, {"opset": 24}),
    "attention": (
        "k = Sin(x) v = Cos(x) y = Attention(x, k, v)",
        lambda x: F.scaled_dot_product_attention(x, x.sin(), x.cos()),
        {"opset": 23},
    ),
    "masked attention": (
        "k = Sin(x) y = Attention<scale=0.3>(x, k, x, mask)",
        lambda x, mask: F.scaled_dot_product_attention(x, x.sin(), x, mask, scale=0.3),
        {"opset": 24, "mask": (5, 5)},
    ),
}


@pytest.mark.parametrize("name", COMPOSITES)
def test_parameterized_operator_gradient(name):
    body, reference, weights = COMPOSITES[name]
    assert_matches_autograd(body, reference, **weights)


@pytest.mark.parametrize(
    ("reduction", "torch_reduction"),
    [("none", None), ("add", "sum"), ("mul", "prod"), ("max", "amax"), ("min", "amin")],
)
def test_scatter_elements_gradient(reduction, torch_reduction):
    def reference(x):
        indices, updates = x.sin().argmax(1, True), x.mean(1, True)
        return (
            x.scatter_reduce(1, indices, updates, torch_reduction)
            if torch_reduction
            else x.scatter(1, indices, updates)
        )

    body = "s = Sin(x) i = ArgMax<axis=1>(s) u = ReduceMean(x, a) "
    assert_matches_autograd(f'{body} y = ScatterElements<axis=1, reduction="{reduction}">(x, i, u)', reference, a=[1])
