import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from conceptrt.kernels.segments import compute_max_jaccard, measure_segments

SEEDS, SIDES = st.integers(0, 2**31), st.integers(1, 20)
FAST_SETTINGS = settings(derandomize=True, deadline=None, max_examples=40)


def sample_label_map(rng, shape, max_label_count):
    return np.unique(rng.integers(0, max_label_count, shape), return_inverse=True)[1].astype(np.int16)


def compute_jaccard(first_mask, second_mask):
    return (first_mask & second_mask).sum() / (first_mask | second_mask).sum()


@FAST_SETTINGS
@given(SEEDS, SIDES, SIDES)
def test_areas_and_boxes_match_brute_force(seed, height, width):
    labels = sample_label_map(np.random.default_rng(seed), (height, width), 9)
    areas, boxes = measure_segments(labels, int(labels.max()) + 1)
    assert areas.tolist() == np.bincount(labels.ravel()).tolist()
    assert boxes.tolist() == [[y.start, x.start, y.stop, x.stop] for y, x in ndimage.find_objects(labels + 1)]


@FAST_SETTINGS
@given(SEEDS, SIDES, SIDES)
def test_max_jaccard_matches_brute_force(seed, height, width):
    rng = np.random.default_rng(seed)
    fine, coarse = (sample_label_map(rng, (height, width), label_count) for label_count in (9, 3))
    areas, _ = measure_segments(fine, int(fine.max()) + 1)
    is_kept = rng.random(coarse.max() + 1) < 0.7
    expected = [
        max((compute_jaccard(fine == label, coarse == other) for other in np.flatnonzero(is_kept)), default=0)
        for label in range(len(areas))
    ]
    assert compute_max_jaccard(fine, areas, coarse, np.bincount(coarse.ravel()), is_kept) == pytest.approx(expected)
