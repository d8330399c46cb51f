"""Tests of whether two images are copies, up to re-encoding, resizing, a slight crop and a change of tone.

A signature is a blurred 16 × 16 grayscale image, which is cheap to store and to compare. It can only rule a pair
out: `is_near_duplicate` decides, by aligning two thumbnails and comparing their detail.
"""

import cv2
import numpy as np
import scipy.fft

THUMBNAIL_SIDE = 96
SIGNATURE_SIDE = 16

_DESCRIPTOR_FREQUENCIES = 6  # per axis; higher ones don't survive a crop
_LUMINANCE_WEIGHT = 0.4
_MAX_CROP_FRACTION = 0.12  # of a side, at any corner
_ALIGNMENT_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 1e-4)
_BLOCKS_PER_SIDE = 8
_TONE_KNOT_COUNT = 33
# Gray levels, as root mean squares over a block.
_MIN_DETAIL = 1.0
_NOISE_FLOOR = 1.5
_MAX_COLOR_DIFFERENCE = 16.0
# Fractions of a block's detail.
_MAX_BLOCK_ERROR = 0.6
_MAX_MEDIAN_ERROR = 0.45
_MIN_DETAILED_BLOCK_COUNT = 4
_MAX_FLAT_CURVATURE = 0.02
_MAX_FLAT_FRACTION = 0.5


def compute_signature(thumbnail: np.ndarray) -> np.ndarray:
    """Return the signature of the uint8 RGB `thumbnail`: uint8, shape (SIGNATURE_SIDE, SIGNATURE_SIDE)."""
    colors = _resize(_blur(_resize(thumbnail.astype(np.float32), (4 * SIGNATURE_SIDE,) * 2), 3), (SIGNATURE_SIDE,) * 2)
    # Brightening clips the darkest channel last, but that channel alone would miss pure colors on black.
    reduced = colors.min(axis=2) + _LUMINANCE_WEIGHT * _convert_to_gray(colors)
    return np.rint((reduced - reduced.min()) * (255 / max(np.ptp(reduced), 1))).astype(np.uint8)


def compute_descriptors(signatures: np.ndarray) -> np.ndarray:
    """Return a unit vector of low frequencies for each of `signatures`, for a search by cosine similarity."""
    frequencies = np.arange(_DESCRIPTOR_FREQUENCIES, dtype=np.float32)
    basis = np.asarray(scipy.fft.dct(np.eye(SIGNATURE_SIDE, dtype=np.float32), norm="ortho"))[:, : len(frequencies)]
    # The weights remove the mean, and flatten the spectrum so that a common layout doesn't dominate.
    coefficients = basis.T @ signatures.astype(np.float32) @ basis * np.hypot(frequencies, frequencies[:, None])
    return _normalize_rows(coefficients.reshape(len(signatures), -1))


def compute_signature_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the tangent distance between paired signatures: the variance that no slight crop or gamma explains."""
    pair_count, shape = len(first), first.shape
    first, second = (
        _normalize_rows((images - images.mean(axis=(1, 2), keepdims=True)).reshape(pair_count, -1)).reshape(shape)
        for images in (first.astype(np.float32), second.astype(np.float32))
    )
    mean = (first + second) / 2
    dy, dx = np.gradient(mean, axis=(1, 2))
    x = np.linspace(-1, 1, SIGNATURE_SIDE, dtype=np.float32)
    terms = [dx, dy, dx * x, dy * x[:, None], mean, SIGNATURE_SIDE * mean**2, np.ones_like(mean), first - second]
    rows = np.stack(terms, axis=1)[:, :, 1:-1, 1:-1].reshape(pair_count, len(terms), -1)
    gram = (rows @ rows.mT).astype(np.float64)
    weights = np.linalg.solve(gram[:, :-1, :-1] + 1e-4 * np.eye(len(terms) - 1), gram[:, :-1, -1:])
    return gram[:, -1, -1] - (weights * gram[:, :-1, -1:]).sum(axis=(1, 2))


def is_near_duplicate(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two uint8 RGB thumbnails have the same colors and detail in every block, once aligned.

    Images with no detail, such as gradients, match nothing.
    """
    height, width = np.minimum(first.shape[:2], second.shape[:2]).tolist()
    if min(height, width) < SIGNATURE_SIDE:
        return False
    first, second = (_blur(_resize(image.astype(np.float32), (width, height)), 0.8) for image in (first, second))
    if _compare_blocks(first, second):
        return True
    # On a plain background, a shape that moved can't be told from a crop.
    if np.mean(np.abs(cv2.Laplacian(_convert_to_gray(first), -1)) < _MAX_FLAT_CURVATURE) > _MAX_FLAT_FRACTION:
        return False
    if (transform := _estimate_transform(_convert_to_gray(first), _convert_to_gray(second))) is None:
        return False
    corners = np.array([[0, 0], [width - 1, height - 1]])
    shifts = corners @ transform[:, :2].T + transform[:, 2] - corners
    if (np.abs(shifts) > _MAX_CROP_FRACTION * np.array([width, height])).any():
        return False
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    second = cv2.warpAffine(second, transform, (width, height), flags=flags, borderMode=cv2.BORDER_REPLICATE)
    (left, top), (right, bottom) = np.ceil(np.maximum(shifts * [[-1], [1]], 0)).astype(int) + 1
    overlap = np.s_[top : height - bottom, left : width - right]
    return _compare_blocks(first[overlap], second[overlap])


def _estimate_transform(first: np.ndarray, second: np.ndarray) -> np.ndarray | None:
    """Return the affine map, shape (2, 3), from coordinates in `first` to those in `second`, or None."""
    transform = np.eye(2, 3, dtype=np.float32)
    for stride in (3, 1) if min(first.shape) >= 3 * SIGNATURE_SIDE else (1,):
        template, image = (
            np.ascontiguousarray(_blur(gray, stride / 2)[::stride, ::stride]) for gray in (first, second)
        )
        transform[:, 2] /= stride
        try:
            transform = np.asarray(
                cv2.findTransformECC(template, image, transform, cv2.MOTION_AFFINE, _ALIGNMENT_CRITERIA)[1]
            )
        except cv2.error:  # it diverged
            return None
        transform[:, 2] *= stride
    return transform if np.isfinite(transform).all() else None


def _compare_blocks(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether aligned float RGB images agree in every block, after their tones are matched."""

    def average_blocks(values: np.ndarray) -> np.ndarray:
        return _resize(values, (_BLOCKS_PER_SIDE,) * 2)

    # Brightening clips highlights, so only the darker image can be mapped to the other.
    first, second = (first, second) if first.mean() <= second.mean() else (second, first)
    levels, other_levels = (np.sort(image[::3, ::3], axis=None) for image in (first, second))
    knots = np.linspace(0, len(levels) - 1, _TONE_KNOT_COUNT).astype(int)
    first = np.interp(first, levels[knots], other_levels[knots]).astype(np.float32)
    if np.abs(average_blocks(first - second)).max() > _MAX_COLOR_DIFFERENCE:
        return False
    first, second = ((gray - _blur(gray, 2))[2:-2, 2:-2] for gray in map(_convert_to_gray, (first, second)))
    details, errors = (
        np.sqrt(average_blocks((first**2 + second**2) / 2)),
        np.sqrt(average_blocks((first - second) ** 2)),
    )
    is_detailed = details > _MIN_DETAIL
    return bool(
        is_detailed[1:-1, 1:-1].sum() >= _MIN_DETAILED_BLOCK_COUNT  # blurring makes false detail at the border
        and (errors <= _NOISE_FLOOR + _MAX_BLOCK_ERROR * details).all()
        and np.median(errors[is_detailed] / details[is_detailed]) <= _MAX_MEDIAN_ERROR
    )


def _resize(image: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)


def _blur(image: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(image, (0, 0), sigma)


def _convert_to_gray(image: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)


def _normalize_rows(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-6)
