"""Shapley value estimates from sampled permutations, in which players join a coalition one at a time."""

import numpy as np

from .compilation import kernel


def average_marginal_contributions(
    steps: np.ndarray, values: np.ndarray, game_count: int, player_count: int
) -> np.ndarray:
    """Return each player's mean marginal contribution, shape (game_count, player_count); 0 if never sampled.

    Each row of `steps` holds a game, a player, and the indices in `values` of the coalitions without and
    with that player.
    """
    sums, counts = np.zeros((game_count, player_count)), np.zeros((game_count, player_count))
    _accumulate_steps(steps, values, sums, counts)
    return sums / np.maximum(counts, 1)


@kernel
def _accumulate_steps(steps: np.ndarray, values: np.ndarray, sums: np.ndarray, counts: np.ndarray) -> None:
    for step in range(len(steps)):
        game, player = steps[step, 0], steps[step, 1]
        sums[game, player] += values[steps[step, 3]] - values[steps[step, 2]]
        counts[game, player] += 1
