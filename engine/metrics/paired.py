"""The difference between two proportions that were measured on the same rows."""

import numpy as np
from scipy.special import ndtri


def compute_paired_interval(first: np.ndarray, second: np.ndarray, group_ids: np.ndarray) -> tuple[float, float]:
    """Return the 95% interval of the mean of boolean `second` minus that of `first`, measured on the same rows.

    It is Bonett and Price's (2012), with the variance between groups: one group of mean size is added that only
    `first` gets right, and one that only `second` does, so that equal outcomes don't give an interval of no width.
    """
    groups, differences = np.unique(group_ids, return_inverse=True)[1], second.astype(float) - first
    mean_size = len(groups) / (groups.max() + 1)
    sums = np.append(np.bincount(groups, differences), [mean_size, -mean_size])
    sizes = np.append(np.bincount(groups), [mean_size, mean_size])
    center = sums.sum() / sizes.sum()
    margin, observed = ndtri(0.975) * np.linalg.norm(sums - center * sizes) / sizes.sum(), differences.mean()
    return float(np.clip(center - margin, -1, observed)), float(np.clip(center + margin, observed, 1))
