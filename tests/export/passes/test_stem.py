"""Pixel packing in a quantized first convolution."""

import numpy as np
import onnx_ir as ir
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from onnx import numpy_helper, parser, shape_inference

from conceptrt.export.onnx_runtime import GraphSession
from conceptrt.export.passes.int8 import add_range_outputs, quantize_convolutions
from conceptrt.export.passes.stem import pack_stem_pixels
from conceptrt.export.storage import serialize_model


def run_model(model, x):
    session = GraphSession(serialize_model(model), ["CPUExecutionProvider"])
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, {"x": x}), strict=True))


@settings(derandomize=True, max_examples=80, deadline=None)
@given(
    kernel=st.tuples(st.integers(1, 7), st.integers(1, 11)),
    stride=st.integers(1, 4),
    left_pad=st.integers(0, 5),
    extra_pad=st.sampled_from([0, 0, 1, 3]),
    width=st.sampled_from([12, 16, 16, 18]),
    bias=st.sampled_from(["", ", b"]),
    rectifier=st.sampled_from(["Relu", "Identity"]),
)
def test_pixel_packing_preserves_output(kernel, stride, left_pad, extra_pad, width, bias, rectifier):
    right_pad = kernel[1] - stride - left_pad + extra_pad
    assume(right_pad >= 0)
    proto = parser.parse_model(f"""<ir_version: 9, opset_import: ["": 20]>
    g (float[2, 3, 9, {width}] x) => (float[2, 8, h, w] y) {{
        c = Conv <strides = [2, {stride}], pads = [1, {left_pad}, 2, {right_pad}]> (x, k{bias})
        r = {rectifier} (c)
        y = Identity (r)
    }}""")
    rng = np.random.default_rng(0)
    k, b, x = (rng.normal(size=shape).astype(np.float32) for shape in ((8, 3, *kernel), 8, (2, 3, 9, width)))
    proto.graph.initializer.extend([numpy_helper.from_array(k, "k"), numpy_helper.from_array(b, "b")])
    model = ir.from_proto(shape_inference.infer_shapes(proto))
    calibration_model = model.clone()
    add_range_outputs(calibration_model)
    quantize_convolutions(model, run_model(calibration_model, x), 63)
    expected = run_model(model, x)["y"]
    assert pack_stem_pixels(model) == (width % 4 == 0 and stride != 3 and extra_pad < stride)
    assert np.array_equal(run_model(model, x)["y"], expected)
