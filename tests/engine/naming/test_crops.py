"""Selection of the crops that represent a concept."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from conceptrt.engine.data.decoding import DecodedImage
from conceptrt.engine.features.segmentation import Segment
from conceptrt.engine.naming.crops import crop_inside_mask


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(0, 30), st.integers(0, 30), st.integers(20, 34))
def test_crop_stays_inside_large_mask(top, left, side):
    mask = np.zeros((64, 64), bool)
    mask[top : top + side, left : left + side] = True
    image = DecodedImage(None, np.dstack([mask] * 3).astype(np.uint8), (64, 64), (0, 0, 64, 64))
    crop = crop_inside_mask(Segment.from_mask(image, mask), mask)
    assert crop.mean() >= 0.88
    assert len(crop) >= 0.7 * side
