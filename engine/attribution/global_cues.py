"""Global cues: the effect of transferring color, contrast or fine detail between an image and its baseline."""

import operator
from collections.abc import Callable, Sequence

import cv2
import numpy as np

from ..context.run_context import RunContext
from ..visualization.thumbnails import THUMBNAIL_SIZE, encode_jpeg, make_thumbnail_row, resize_to_height
from .logits import compute_logits
from .pasting import ImagePair
from .shares import ShareEstimate, estimate_shares

_DETAIL_SIGMA = 1.5  # pixels; fine detail is what a Gaussian blur of this sigma removes
_SCREENING_PAIR_COUNT = 8
_MAX_MINOR_SHARE = 0.3  # for the upper end of an interval; a warning needs a share of a half


def _transfer_color(image: np.ndarray, donor: np.ndarray) -> np.ndarray:
    """Apply a per-channel gain, as lighting and white balance do. An offset would also tint the shadows."""
    return image * (_compute_mean_color(donor) / np.maximum(_compute_mean_color(image), 1))


def _transfer_contrast(image: np.ndarray, donor: np.ndarray) -> np.ndarray:
    image_std, donor_std = (np.linalg.norm(cv2.meanStdDev(pixels)[1]) for pixels in (image, donor))
    mean_color = _compute_mean_color(image)
    return (image - mean_color) * np.float32(donor_std / max(float(image_std), 1)) + mean_color


def _transfer_detail(image: np.ndarray, donor: np.ndarray) -> np.ndarray:
    return donor + cv2.GaussianBlur(image - donor, (0, 0), _DETAIL_SIGMA)


def _compute_mean_color(image: np.ndarray) -> np.ndarray:
    return np.array(cv2.mean(image)[:3], np.float32)


# Each takes a float32 image and donor, and returns the image with the donor's cue.
CUE_TRANSFORMS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "colour": _transfer_color,
    "contrast": _transfer_contrast,
    "detail": _transfer_detail,
}


def transfer_cue(image: np.ndarray, donor: np.ndarray, cue: str) -> np.ndarray:
    """Return `image` with the `cue` of `donor`, as uint8. `cue` is a key of `CUE_TRANSFORMS`."""
    return CUE_TRANSFORMS[cue](image.astype(np.float32), donor.astype(np.float32)).clip(0, 255).round().astype(np.uint8)


def draw_cue_transfer(pair: ImagePair, cue: str) -> bytes:
    """Return a JPEG row of thumbnails: the image of `pair`, that image with the baseline's `cue`, and the baseline."""
    image, baseline = pair.image.pixels, pair.baseline.pixels
    images = image, transfer_cue(image, baseline, cue), baseline
    return encode_jpeg(make_thumbnail_row([resize_to_height(pixels, THUMBNAIL_SIZE) for pixels in images]))


def measure_cue_shares(
    context: RunContext, class_index: int, pairs: Sequence[ImagePair], logits: np.ndarray
) -> ShareEstimate:
    """Return the share of each cue in `CUE_TRANSFORMS`, in a two-player game with all other image content.

    `logits` is `[pairs, 2, classes]`: those of each pair's image, then of its baseline. A cue that is clearly minor
    on the first pairs isn't measured on the rest.
    """
    target, stage = (
        context.model.get_target(class_index),
        ("swapping cues", context.model.classes.get_name(class_index)),
    )
    get_weights = operator.itemgetter(3) if any(pair.position_weights is not None for pair in pairs) else None
    totals, group_ids = -np.diff(target.compute_score(logits))[:, 0], [pair.group_id for pair in pairs]
    values, cues = np.zeros((len(pairs), len(CUE_TRANSFORMS))), np.array(list(CUE_TRANSFORMS))

    def measure_pairs(rows: slice, is_measured: np.ndarray) -> ShareEstimate:
        items = [
            (image.pixels, donor.pixels, cue, pair.position_weights)
            for pair in pairs[rows]
            for image, donor in ((pair.image, pair.baseline), (pair.baseline, pair.image))
            for cue in cues[is_measured].tolist()
        ]
        edited = compute_logits(context, items, lambda item: transfer_cue(*item[:3]), stage, get_weights=get_weights)
        scores = target.compute_score(edited).reshape(len(pairs[rows]), 2, -1)
        values[rows, is_measured] = (totals[rows, None] - (scores[:, 0] - scores[:, 1])) / 2
        return estimate_shares(values[: rows.stop], totals[: rows.stop], group_ids[: rows.stop])

    first = measure_pairs(np.s_[:_SCREENING_PAIR_COUNT], np.ones(len(cues), bool))
    is_open = np.ones(len(cues), bool) if first.intervals is None else first.intervals[:, 1] >= _MAX_MINOR_SHARE
    if len(pairs) <= _SCREENING_PAIR_COUNT or not is_open.any():
        return first
    second = measure_pairs(np.s_[_SCREENING_PAIR_COUNT:], is_open)
    if first.shares is None or first.intervals is None:
        return second
    if second.shares is None or second.intervals is None:
        return ShareEstimate(None, None, second.failure_reason)
    intervals = np.where(is_open[:, None], second.intervals, first.intervals)
    return ShareEstimate(np.where(is_open, second.shares, first.shares), intervals)
