"""Finding subsets of images with a high error rate, on plain arrays."""

from dataclasses import dataclass

import numpy as np

from ..metrics.hypotheses import compute_clustered_p_value, compute_fisher_p_value

_MIN_SLICE_SIZE = 3
_MAX_SLICE_FRACTION = 0.8
_MIN_CLUSTERED_RATIO = 2  # of rows to groups


@dataclass(frozen=True)
class SliceRule:
    """The images whose feature at `column`, times `sign`, is at least `threshold`. `p_value` is from held-out ones."""

    column: int
    sign: int
    threshold: float
    p_value: float

    def compute_margins(self, features: np.ndarray) -> np.ndarray:
        """Return how far inside the slice each row of `features` lies. Rows outside it are negative or NaN."""
        return self.sign * features[:, self.column] - self.threshold


def search_slice(
    features: np.ndarray, is_error: np.ndarray, losses: np.ndarray, group_ids: np.ndarray, rng: np.random.Generator
) -> SliceRule | None:
    """Return the threshold on one column of `features`, shape (image_count, feature_count), with the most errors.

    Each half of the groups chooses a rule, which the other half tests by Fisher's exact test, with one image from
    each group. The better p-value is doubled for the two tests. A missing value is NaN, and is outside every slice.
    """
    _, first_rows, group_indices = np.unique(group_ids, return_index=True, return_inverse=True)
    is_representative = np.isin(np.arange(len(features)), first_rows)
    # Alternating within errors and within the rest gives both halves half of the errors.
    order = np.lexsort([rng.random(len(first_rows)), is_error[first_rows]])
    in_first_half = (np.argsort(order) % 2 == 0)[group_indices]
    rules = []
    for is_training in (in_first_half, ~in_first_half):
        if is_training.all():  # a single group leaves nothing to test on
            continue
        if (choice := _choose_threshold(features[is_training], is_error[is_training], losses[is_training])) is None:
            continue
        is_inside = SliceRule(*choice, 1).compute_margins(features) >= 0
        is_test = ~is_training & is_representative
        p_value = compute_fisher_p_value(is_inside[is_test], is_error[is_test])
        if len(features) >= _MIN_CLUSTERED_RATIO * len(first_rows):  # one row of each group would waste most of them
            columns = (values[~is_training] for values in (is_inside, is_error, group_indices))
            p_value = 2 * min(p_value, compute_clustered_p_value(*columns))
        rules.append(SliceRule(*choice, min(2 * p_value, 1)))
    return min(rules, key=lambda rule: rule.p_value, default=None)


def _choose_threshold(features: np.ndarray, is_error: np.ndarray, losses: np.ndarray) -> tuple[int, int, float] | None:
    """Return the column, sign and threshold that best separate the errors, or None if no slice can be cut.

    The ranks of `losses` count too, since near misses show where a model is weak when its errors are few.
    """
    count, column_count = features.shape
    if count <= _MIN_SLICE_SIZE:
        return None
    difficulty = is_error + (np.argsort(np.argsort(losses)) / count) ** 4
    signed = np.hstack([features, -features])
    order = np.argsort(-signed, axis=0, kind="stable")  # NaN is last
    values, sizes = np.take_along_axis(signed, order, axis=0), np.arange(1, count)[:, None]
    z_scores = np.cumsum((difficulty - difficulty.mean())[order], axis=0)[:-1] / np.sqrt(sizes * (1 - sizes / count))
    is_cut = ~np.isnan(values[:-1]) & (values[:-1] != values[1:])
    is_allowed = is_cut & (sizes >= _MIN_SLICE_SIZE) & (sizes <= _MAX_SLICE_FRACTION * count)
    if not is_allowed.any():
        return None
    row, column = np.unravel_index(np.where(is_allowed, z_scores, -np.inf).argmax(), z_scores.shape)
    return (
        int(column) % column_count,
        1 if column < column_count else -1,
        float(np.nanmean(values[row : row + 2, column])),
    )
