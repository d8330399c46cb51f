"""Patches rendered on each available device, against OpenCV."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conceptrt.engine.features.patches import PatchRenderer
from conceptrt.engine.features.segmentation import Segment
from conceptrt.engine.runtime.device import CPU, resolve_device
from conceptrt.engine.runtime.ops.transfers import download_array

SIZES = st.tuples(st.integers(1, 40), st.integers(1, 40))


@pytest.mark.parametrize("device", dict.fromkeys([CPU, resolve_device("auto")]), ids=str)
@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(0, 99), st.lists(SIZES, min_size=1, max_size=3), SIZES)
def test_patches_match_opencv_within_one_level(device, seed, image_sizes, size):
    rng, segments = np.random.default_rng(seed), []
    for image_size in image_sizes:
        image = SimpleNamespace(pixels=rng.integers(0, 256, (*image_size, 3), np.uint8))
        label_map = rng.integers(0, 300, image_size, np.int16)
        for label in rng.choice(label_map.ravel(), 2):
            box = Segment.from_mask(image, label_map == label).box
            segments += [Segment(image, label_map, label, box), Segment.from_mask(image, label_map >= label)]
    batch = [segments[index] for index in rng.permutation(len(segments))[:5]]
    actual = download_array(PatchRenderer(segments, 117.5, size, device)(batch, 6))
    assert actual.shape == (6, *size, 3)
    expected = [segment.render_patch(117.5, size) for segment in batch]
    assert np.abs(actual[: len(batch)].astype(int) - expected).max() <= 1
