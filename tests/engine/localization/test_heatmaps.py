"""Upsampling of heatmaps to the pixels of an image."""

import cv2
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from conceptrt.engine.localization.heatmaps import upsample_map
from conceptrt.export.grid_geometry import GridGeometry


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.tuples(st.integers(1, 9), st.integers(1, 9)), st.tuples(st.integers(9, 60), st.integers(9, 60)))
def test_upsampling_is_bilinear(grid_size, size):
    heatmap = np.random.default_rng(0).random(grid_size, np.float32)
    np.testing.assert_allclose(
        upsample_map(heatmap, GridGeometry.from_uniform(grid_size), (0, 0, size[1], size[0]), size),
        cv2.resize(heatmap, size[::-1]),
        atol=1e-5,
    )
