import cv2
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from conceptrt.export.grid_geometry import GridGeometry
from conceptrt.kernels.upsample_argmax import upsample_argmax


@settings(derandomize=True, deadline=None, max_examples=20)
@given(
    st.tuples(st.integers(1, 9), st.integers(2, 7), st.integers(2, 7)),
    st.tuples(st.integers(7, 40), st.integers(7, 40)),
)
def test_matches_argmax_of_bilinear_resize(shape, size):
    scores = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    upsampled = np.array([cv2.resize(score_map, size[::-1]) for score_map in scores])
    indices = upsample_argmax(scores, *GridGeometry.from_uniform(shape[1:]).compute_weights(size))
    np.testing.assert_allclose(np.take_along_axis(upsampled, indices[None], 0)[0], upsampled.max(axis=0), atol=1e-4)
