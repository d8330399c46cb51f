"""The edits that remove a region from an image or add one to it."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from conceptrt.engine.attribution.counterfactuals import paste_region, remove_region, sample_control_mask


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.integers(0, 20), st.integers(0, 50), st.integers(1, 24), st.integers(0, 99))
def test_edit_changes_only_region_and_margin(top, left, side, seed):
    image, donor = np.random.default_rng(seed).integers(0, 256, (2, 48, 80, 3), np.uint8)
    region, dilated = np.zeros((2, 48, 80), bool)
    region[top : top + side, left : left + side] = True
    dilated[max(top - 4, 0) : top + side + 4, max(left - 4, 0) : left + side + 4] = True
    for edited in (
        remove_region(image, region, donor),
        remove_region(image, region),
        paste_region(image, donor, region),
    ):
        assert np.array_equal(edited[~dilated], image[~dilated])
        assert not np.array_equal(edited[region], image[region])


def test_removed_region_takes_surrounding_color_or_baseline_texture():
    image, mask = np.full((40, 60, 3), (200, 30, 90), np.uint8), np.zeros((40, 60), bool)
    mask[10:30, 20:40] = True
    marked, baseline = np.where(mask[..., None], 0, image), np.full_like(image, 100)
    baseline[::2] = 60
    assert np.abs(remove_region(marked, mask)[12:28, 22:38].astype(int) - (200, 30, 90)).max() <= 1
    filled = remove_region(marked, mask, baseline).astype(int)
    assert (filled[15, 22:38, 0] > filled[16, 22:38, 0] + 30).all()


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.floats(0, 1), st.integers(0, 99))
def test_control_mask_has_equal_area_and_minimum_overlap(density, seed):
    rng = np.random.default_rng(seed)
    mask = np.kron(rng.random((4, 5)) < density, np.ones((3, 3), bool))
    control = sample_control_mask(mask, rng)
    assert control.sum() == mask.sum()
    assert (control & mask).sum() == min((np.roll(mask, shift, (0, 1)) & mask).sum() for shift in np.ndindex(12, 15))


def test_control_of_small_region_is_not_split_by_image_border():
    mask = np.zeros((64, 80), bool)
    mask[5:25, 50:75] = True
    for seed in range(20):
        rows, columns = np.nonzero(sample_control_mask(mask, np.random.default_rng(seed)))
        assert (np.ptp(rows), np.ptp(columns)) == (19, 24)
