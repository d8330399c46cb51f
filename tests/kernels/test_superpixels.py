import itertools

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from skimage import data as samples
from skimage.segmentation import slic
from sklearn.metrics import adjusted_rand_score

from conceptrt.engine.features.segmentation import compute_lab_planes, compute_superpixels

SEEDS = st.integers(0, 2**31)
FAST_SETTINGS = settings(derandomize=True, deadline=None, max_examples=40)


def compute_color_error(pixels, labels):
    """Return the residual Lab variance of `pixels` around the mean color of each segment in `labels`."""
    planes, index = compute_lab_planes(pixels), np.arange(labels.max() + 1)
    return sum(np.mean((plane - ndimage.mean(plane, labels, index)[labels]) ** 2) for plane in planes)


@pytest.mark.parametrize("target_count", [15, 50, 80])
def test_superpixels_match_scikit_image_slic(target_count):
    metrics = []
    # Average over images, since a one-pixel shift of the initial grid can change a single segmentation.
    for load_image, rotation_count in itertools.product((samples.astronaut, samples.chelsea, samples.coffee), range(4)):
        pixels = np.rot90(cv2.resize(load_image(), (224, 224), interpolation=cv2.INTER_AREA), rotation_count).copy()
        labels, segment_count = compute_superpixels(compute_lab_planes(pixels), target_count)
        reference_labels = slic(pixels, target_count, compactness=20, sigma=1, start_label=0)
        error = compute_color_error(pixels, labels) / compute_color_error(pixels, reference_labels)
        metrics.append(
            (
                segment_count / (reference_labels.max() + 1),
                error,
                adjusted_rand_score(reference_labels.ravel(), labels.ravel()),
            )
        )
    count_ratio, error_ratio, agreement = np.mean(metrics, axis=0)
    assert count_ratio == pytest.approx(1, abs=0.1)
    assert error_ratio < 1.1
    assert agreement > 0.7


@FAST_SETTINGS
@given(SEEDS, st.integers(1, 70), st.integers(1, 70), st.integers(2, 200))
def test_every_pixel_is_in_connected_segment(seed, height, width, target_count):
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 3 + 1, width // 3 + 1, 3), np.uint8)
    labels, segment_count = compute_superpixels(
        compute_lab_planes(coarse.repeat(3, 0).repeat(3, 1)[:height, :width]), target_count
    )
    assert np.array_equal(np.unique(labels), np.arange(segment_count))
    # Label 0 is exempt: small components before the first large one are merged into it even if not adjacent.
    assert all(ndimage.label(labels == label)[1] == 1 for label in range(1, segment_count))
