import numpy as np
import pytest
from support.graphs import parse_model, save_model

from conceptrt.engine import Model


@pytest.mark.parametrize(
    ("taps", "expected_origin"), [(np.s_[:], 0.5), (np.s_[4:], 2.5), (np.s_[:8], 0.5), (np.s_[10:], 4)]
)
def test_grid_origin_follows_the_kernel_only_toward_the_stride_center(tmp_path, taps, expected_origin):
    kernel = np.zeros((2, 3, 17, 17), np.float32)
    kernel[:, :, taps, taps] = 1
    text = """asymmetric (float[N,3,64,64] x) => (float[N,2] y) {
        features = Conv<strides=[8,8], pads=[8,8,8,8]>(x, kernel)
        pooled = GlobalAveragePool(features)
        y = Flatten(pooled)
    }"""
    model = Model(save_model(parse_model(text, kernel=kernel), tmp_path), device="cpu", scale=1, task="classification")
    layer = model.network.resolve_layer("features")
    geometry = model.calibrate_grid(layer).geometry
    assert layer.geometry.y.origin * 64 == pytest.approx(0.5)
    assert [geometry.y.origin * 64, geometry.x.origin * 64] == pytest.approx([expected_origin] * 2, abs=0.6)
