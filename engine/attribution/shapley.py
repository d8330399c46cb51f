"""Shapley values by permutation sampling, for any value function."""

import itertools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ...kernels.marginal_contributions import average_marginal_contributions

# A game's index, and a set of that game's players.
type Coalition = tuple[int, frozenset[int]]

_MAX_TINY_AREA = 0.05  # of the image
_MAX_MINOR_FRACTION = 0.05  # of the game's total


def estimate_shapley_values(
    evaluate_coalitions: Callable[[Sequence[Coalition]], np.ndarray],
    permutations: Sequence[Iterable[Sequence[int] | np.ndarray]],
    areas: np.ndarray,
) -> np.ndarray:
    """Return each player's mean marginal contribution, shape (game_count, player_count).

    `evaluate_coalitions` returns the value of each coalition, and is called at most twice. `permutations`
    holds each game's orders of its players. `areas`, shape (game_count, player_count), is the fraction of the
    image that each player covers.

    A game's tiny players join together, and divide their contribution by area. Only where that contribution is
    more than minor are the coalitions between them evaluated. A row always sums to its game's total.
    """
    indices: dict[Coalition, int] = {}
    steps: list[tuple[int, int, int, int]] = []
    # For each permutation with several tiny players: the game, and the coalitions and areas along those players.
    blocks: list[tuple[int, list[int], np.ndarray]] = []
    endpoints = np.zeros((len(areas), 2), np.intp)
    for game, orders in enumerate(permutations):
        for order in orders:
            players, tiny = _gather_tiny_players(np.asarray(order).tolist(), areas[game])
            path = [indices.setdefault((game, frozenset(players[:n])), len(indices)) for n in range(len(players) + 1)]
            steps += [(game, player, *move) for player, move in zip(players, itertools.pairwise(path), strict=True)]
            endpoints[game] = path[0], path[-1]
            if tiny.stop - tiny.start > 1:
                blocks.append((game, path[tiny.start : tiny.stop + 1], areas[game, players[tiny]]))

    coalitions, values = list(indices), np.zeros(len(indices))

    def fill_values(selected: set[int]) -> None:
        if rows := sorted(selected):
            values[rows] = evaluate_coalitions([coalitions[row] for row in rows])

    fill_values(set(indices.values()).difference(*(path[1:-1] for _, path, _ in blocks)))
    max_minor = _MAX_MINOR_FRACTION * np.abs(values[endpoints[:, 1]] - values[endpoints[:, 0]])
    major_games = {game for game, path, _ in blocks if abs(values[path[-1]] - values[path[0]]) > max_minor[game]}
    for _, path, block_areas in blocks:
        fractions = block_areas.cumsum()[:-1] / block_areas.sum()
        values[path[1:-1]] = values[path[0]] + fractions * (values[path[-1]] - values[path[0]])
    fill_values({row for game, path, _ in blocks if game in major_games for row in path[1:-1]})
    return average_marginal_contributions(np.array(steps, np.int64).reshape(-1, 4), values, *areas.shape)


def _gather_tiny_players(players: list[int], areas: np.ndarray) -> tuple[list[int], slice]:
    """Move the tiny players next to the lowest-numbered one, whose position is uniform. Also return their slice."""
    tiny = [player for player in players if areas[player] < _MAX_TINY_AREA]
    if not tiny:
        return players, slice(0, 0)
    large_players = [player for player in players if player not in tiny]
    start = sum(player not in tiny for player in players[: players.index(min(tiny))])
    return large_players[:start] + tiny + large_players[start:], slice(start, start + len(tiny))
