"""Composites rendered on each available device, against NumPy and OpenCV."""

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conceptrt.engine.attribution.composites import Composite, Compositor, MaskPartition
from conceptrt.engine.runtime.device import CPU, resolve_device
from conceptrt.engine.runtime.ops.transfers import download_array

SOURCE_SIZE = (30, 37)
hypothesis_settings = settings(derandomize=True, max_examples=40, deadline=None)


@st.composite
def draw_masks(draw):
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    return rng.random(draw(st.tuples(st.integers(1, 12), st.integers(1, 40), st.integers(1, 40)))) < rng.random()


@hypothesis_settings
@given(draw_masks(), st.integers(0, 99))
def test_partition_reproduces_any_union_of_masks(masks, seed):
    partition = MaskPartition.from_masks(masks)
    indices = np.flatnonzero(np.random.default_rng(seed).random(len(masks)) < 0.5).tolist()
    assert np.array_equal(partition.compute_union(indices)[partition.part_ids], masks[indices].any(axis=0).ravel())


@hypothesis_settings
@given(draw_masks())
def test_partition_has_one_part_per_membership_pattern(masks):
    partition = MaskPartition.from_masks(masks)
    assert np.array_equal(partition.areas, np.bincount(partition.part_ids))
    assert len(partition.areas) == np.unique(masks.reshape(len(masks), -1), axis=1).shape[1]


@pytest.mark.parametrize("device", dict.fromkeys([CPU, resolve_device("auto")]), ids=str)
@hypothesis_settings
@given(st.integers(0, 99), st.integers(1, 12), st.sampled_from([SOURCE_SIZE, (20, 20), (45, 60)]))
def test_composites_match_numpy_and_opencv(device, seed, max_mask_count, size):
    rng, composites, expected = np.random.default_rng(seed), [], []
    a, b, c = rng.integers(0, 256, (3, *SOURCE_SIZE, 3), np.uint8)
    for foreground, background, mask_count in ((a, b, max_mask_count), (c, b, 2), (b, a, 1)):
        masks = rng.random((mask_count, *SOURCE_SIZE)) < 0.4
        partition, indices = MaskPartition.from_masks(masks), np.flatnonzero(rng.random(mask_count) < 0.4).tolist()
        composites.append(Composite(foreground, background, partition, partition.compute_union(indices)))
        pixels = np.where(masks[indices].any(axis=0)[..., None], foreground, background)
        expected.append(cv2.resize(pixels, size[::-1], interpolation=cv2.INTER_CUBIC))
    actual = download_array(Compositor(composites, size, device)([2, 0, 1], 4))
    assert np.abs(actual.astype(int) - np.array(expected)[[2, 0, 1, 2]]).max() <= (size != SOURCE_SIZE)
