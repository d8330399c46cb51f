"""Counterfactual edits of uint8 RGB images: removing, pasting and blending the region of a boolean mask."""

import cv2
import numpy as np

_DILATION_MARGIN, _FEATHER_SIGMA = 0.02, 0.012  # fractions of the image's shorter side
_LOG_OFFSET = 8  # added to pixel values before the logarithm


def remove_region(image: np.ndarray, mask: np.ndarray, baseline: np.ndarray | None = None) -> np.ndarray:
    """Return `image` without the content of `mask`: inpainted, or filled from a `baseline` image of the same shape.

    The edit has an effect of its own. To measure that, also remove `sample_control_mask(mask, rng)`.
    """
    return inpaint_region(image, mask) if baseline is None else blend_region(image, baseline, mask)


def sample_control_mask(mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return `mask` shifted cyclically to a random position among those where it overlaps `mask` least.

    Ties go to shifts that also keep the margins of `remove_region` apart, then to those that don't wrap around.
    A mask of over half the image must overlap its control.
    """
    if not mask.any():
        return mask
    overlaps = [_compute_autocorrelation(region) for region in (mask, dilate_mask(mask))]
    row_wraps, column_wraps = (_find_wrapping_shifts(mask.any(axis=axis)) for axis in (1, 0))
    is_candidate = np.ones(mask.shape, bool)
    for cost in (*overlaps, row_wraps[:, None] | column_wraps):
        is_candidate &= cost == cost[is_candidate].min()
    return np.roll(mask, rng.choice(np.argwhere(is_candidate)), axis=(0, 1))


def paste_region(image: np.ndarray, donor: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return `image` with the pixels of `donor` inside `mask`, with a hard edge and no color correction."""
    return cv2.copyTo(donor, mask.view(np.uint8), image.copy())


def feather_region(image: np.ndarray, foreground: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return `image` with the pixels of `foreground` inside `mask`, with a soft edge and no color correction."""
    alpha = cv2.GaussianBlur(mask.astype(np.float32), (0, 0), _FEATHER_SIGMA * min(mask.shape))[..., None]
    return np.rint(image + alpha * (foreground - image.astype(np.float32))).clip(0, 255).astype(np.uint8)


def blend_region(image: np.ndarray, donor: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return `image` with `donor` inside the dilated `mask`, matched to the surrounding lighting to hide the seam."""
    mask = dilate_mask(mask)
    log_image, log_donor = (np.log(pixels.astype(np.float32) + _LOG_OFFSET) for pixels in (image, donor))
    return feather_region(image, np.exp(log_donor + _fill_hole(log_image - log_donor, mask)) - _LOG_OFFSET, mask)


def inpaint_region(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return `image` with the dilated `mask` filled smoothly from the surrounding colors."""
    mask = dilate_mask(mask)
    return feather_region(image, _fill_hole(image.astype(np.float32), mask), mask)


def dilate_mask(mask: np.ndarray, margin: float = _DILATION_MARGIN) -> np.ndarray:
    """Return `mask` dilated by a disk whose radius is the fraction `margin` of its shorter side."""
    diameter = 2 * int(margin * min(mask.shape)) + 1
    return cv2.dilate(mask.view(np.uint8), cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (diameter, diameter))) > 0


def _compute_autocorrelation(mask: np.ndarray) -> np.ndarray:
    """Return the number of pixels that `mask` shares with each cyclic shift of itself, indexed by the shift."""
    return np.rint(np.fft.irfft2(np.abs(np.fft.rfft2(mask.astype(float))) ** 2, mask.shape))


def _find_wrapping_shifts(is_occupied: np.ndarray) -> np.ndarray:
    """Return whether each cyclic shift splits the occupied range of an axis between its two ends."""
    first, last = np.flatnonzero(is_occupied)[[0, -1]]
    shifts, length = np.arange(len(is_occupied)), len(is_occupied)
    return (first + shifts < length) & (last + shifts >= length)


def _fill_hole(values: np.ndarray, hole_mask: np.ndarray) -> np.ndarray:
    """Fill `values` inside `hole_mask` by push–pull interpolation (Gortler et al., 1996).

    Each level of a pyramid fills the gaps of the next finer one.
    """
    if hole_mask.all():
        return np.broadcast_to(values.mean(axis=(0, 1)), values.shape)

    def fill_level(sums: np.ndarray, weights: np.ndarray) -> np.ndarray:
        if min(weights.shape) <= 2:
            return np.full(sums.shape, sums.sum(axis=(0, 1)) / weights.sum(), np.float32)
        coarse = cv2.resize(fill_level(cv2.pyrDown(sums), cv2.pyrDown(weights)), weights.shape[::-1])
        confidence = np.minimum(2 * weights, 1)[..., None]
        return coarse + confidence * (sums / np.maximum(weights, 1e-6)[..., None] - coarse)

    validity = (~hole_mask).astype(np.float32)
    return fill_level(values * validity[..., None], validity)
