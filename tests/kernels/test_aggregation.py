import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from conceptrt.kernels.aggregation import AGGREGATIONS, aggregate_saliency

REFERENCE_FUNCTIONS = {
    "norm": lambda values: np.linalg.norm(values, axis=0),
    "filter-norm": lambda values: np.linalg.norm(values * (values > 0), axis=0),
    "max": lambda values: values.max(axis=0),
    "abs-max": lambda values: np.abs(values).max(axis=0),
    "abs-sum": lambda values: np.abs(values).sum(axis=0),
}
FLOATS = st.floats(width=32, allow_nan=False, allow_infinity=False)


@pytest.mark.parametrize("method", AGGREGATIONS)
@settings(derandomize=True, deadline=None, max_examples=30)
@given(arrays(np.float32, array_shapes(min_dims=3, max_dims=3, max_side=9), elements=FLOATS))
def test_aggregation_matches_formula_over_float32_range(method, saliency):
    np.testing.assert_allclose(
        aggregate_saliency(saliency, method), REFERENCE_FUNCTIONS[method](saliency.astype(float)), rtol=1e-12
    )


def test_channels_last_view_gives_same_map():
    channels_last = np.random.default_rng(0).normal(size=(4, 5, 3)).astype(np.float32)
    np.testing.assert_allclose(
        aggregate_saliency(channels_last.transpose(2, 0, 1)), np.linalg.norm(channels_last, axis=2), rtol=1e-6
    )
