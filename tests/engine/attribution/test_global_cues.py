"""Each cue transform gives an image its donor's cue."""

import numpy as np
import pytest

from conceptrt.engine.attribution.global_cues import CUE_TRANSFORMS

IMAGE = np.repeat(np.linspace(60, 160, 64, dtype=np.float32), 64 * 3).reshape(64, 64, 3)
DONOR = np.random.default_rng(0).normal((90, 140, 200), 9, (64, 64, 3)).astype(np.float32)


def test_color_transfer_matches_channel_means():
    edited = CUE_TRANSFORMS["colour"](IMAGE, DONOR)
    assert edited.mean(axis=(0, 1)) == pytest.approx(DONOR.mean(axis=(0, 1)), abs=0.01)


def test_contrast_transfer_matches_std_and_preserves_mean():
    edited = CUE_TRANSFORMS["contrast"](IMAGE, DONOR)
    assert (edited.std(), edited.mean()) == pytest.approx((9, IMAGE.mean()), abs=0.2)


def test_detail_transfer_replaces_only_high_frequencies():
    edited = CUE_TRANSFORMS["detail"](IMAGE, DONOR)
    assert np.diff(edited, axis=1).std() == pytest.approx(np.diff(DONOR, axis=1).std(), rel=0.05)
    assert edited.mean(axis=(1, 2)) == pytest.approx(IMAGE.mean(axis=(1, 2)), abs=3)
