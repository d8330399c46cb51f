"""Statistical significance tests. `scipy.stats` is imported on first use, since that takes half a second."""

from typing import Any

import numpy as np
from scipy.special import betaln, logsumexp, ndtr

ALPHA = 0.05


def adjust_p_values(p_values: list[float]) -> list[float]:
    """Return the Benjamini-Hochberg adjustment of `p_values`, which bounds the false discovery rate.

    >>> [round(q, 4) for q in adjust_p_values([0.01, 0.04, 0.03, 0.5])]
    [0.04, 0.0533, 0.0533, 0.5]
    """
    from scipy.stats import false_discovery_control

    return false_discovery_control(p_values).tolist()


def compute_signed_rank_p_value(differences: np.ndarray) -> float:
    """Return the exact one-sided Wilcoxon signed-rank p-value for paired `differences` being above zero.

    Ranks keep one outlier image from deciding the test. Zeros are dropped, and with nothing left it returns 1.
    """
    from scipy.stats import wilcoxon

    # The exact distribution assumes no ties. Ranking the positive differences lowest among ties is conservative.
    ordered = sorted(differences[differences != 0], key=lambda value: (abs(value), -value))
    if not ordered:
        return 1.0
    # SciPy's upper tail is 1 - CDF, which rounds p-values below 1e-16 to 0, so negate and use the lower tail.
    result: Any = wilcoxon(-np.sign(ordered) * np.arange(1, len(ordered) + 1), alternative="less", method="exact")
    return float(result.pvalue)


def compute_fisher_p_value(is_inside: np.ndarray, is_event: np.ndarray) -> float:
    """Return the one-sided p-value of Fisher's exact test that events are more frequent inside."""

    def compute_log_binomial(n: int, k: int | np.ndarray) -> np.ndarray:
        return -np.log(n + 1) - betaln(n - k + 1, k + 1)

    total, inside_count, event_count = len(is_event), int(is_inside.sum()), int(is_event.sum())
    tail = np.arange(np.count_nonzero(is_inside & is_event), min(inside_count, event_count) + 1)
    ways = compute_log_binomial(event_count, tail) + compute_log_binomial(total - event_count, inside_count - tail)
    return float(np.exp(logsumexp(ways) - compute_log_binomial(total, inside_count)))


def compute_clustered_p_value(is_inside: np.ndarray, is_event: np.ndarray, group_ids: np.ndarray) -> float:
    """Return the one-sided p-value of a score test that events are more frequent inside, with dependent groups.

    The variance is the cluster-robust one under the null hypothesis, and at least that of independent rows.
    """
    products = (is_inside - is_inside.mean()) * (is_event - is_event.mean())
    variance = max(np.square(np.bincount(group_ids, products)).sum(), len(products) * is_inside.var() * is_event.var())
    return float(ndtr(-products.sum() / np.sqrt(variance))) if variance > 0 else 1.0
