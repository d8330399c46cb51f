"""The permutation estimator, and its merging of tiny players."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conceptrt.engine.attribution.pasting import sample_antithetic_permutations
from conceptrt.engine.attribution.shapley import estimate_shapley_values

AREAS = [0.5, 0.44, 0.01, 0.02, 0.03]


def estimate_additive_game(weights, seed):
    """Return the estimate for the additive game `weights`, and the number of evaluated coalitions."""
    evaluated_coalitions = []

    def evaluate_coalitions(coalitions):
        evaluated_coalitions.extend(coalitions)
        return np.array([weights[list(players)].sum() for _, players in coalitions])

    permutations = sample_antithetic_permutations(np.arange(len(weights)), np.random.default_rng(seed))
    values = estimate_shapley_values(evaluate_coalitions, [permutations], np.array([AREAS]))
    return values[0], len(evaluated_coalitions)


@pytest.mark.parametrize("seed", range(5))
def test_minor_tiny_players_are_merged(seed):
    values, coalition_count = estimate_additive_game(np.array([6, 4, 0.2, 0, 0.1]), seed)
    assert values == pytest.approx([6, 4, 0.05, 0.1, 0.15])
    assert coalition_count == 6  # as for three players


@pytest.mark.parametrize("seed", range(5))
def test_major_tiny_player_is_evaluated_separately(seed):
    weights = np.array([1, 1, 8, 0, 0.1])
    assert estimate_additive_game(weights, seed)[0] == pytest.approx(weights)


# `tiny_scale` is the size of the tiny players' contributions: 1e-4 is interpolated by area, and 1 is evaluated.
@pytest.mark.parametrize(("tiny_count", "tiny_scale"), [(0, 1), (1, 1), (2, 1), (4, 1), (2, 1e-4), (4, 1e-4)])
@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    game_count=st.integers(1, 4),
    large_count=st.integers(0, 5),
    permutation_count=st.integers(1, 3),
    seed=st.integers(0, 10**6),
)
def test_rows_sum_to_game_totals(tiny_count, tiny_scale, game_count, large_count, permutation_count, seed):
    rng = np.random.default_rng(seed)
    # The last player is absent: it has no area and occurs in no permutation.
    player_count = tiny_count + large_count
    is_tiny = np.array([rng.permutation(player_count) < tiny_count for _ in range(game_count)])
    areas = np.where(is_tiny, rng.uniform(0.001, 0.049, is_tiny.shape), rng.uniform(0.05, 0.2, is_tiny.shape))
    permutations = [[rng.permutation(player_count) for _ in range(permutation_count)] for _ in range(game_count)]

    @functools.cache
    def sample_term(*key):
        return rng.normal()

    def compute_value(game, players):
        """Return a random value, with interactions of every order."""
        large_players = frozenset(player for player in players if not is_tiny[game, player])
        return sample_term("large", game, large_players) + tiny_scale * sample_term("all", game, players)

    def evaluate_coalitions(coalitions):
        return np.array([compute_value(*coalition) for coalition in coalitions])

    values = estimate_shapley_values(evaluate_coalitions, permutations, np.pad(areas, ((0, 0), (0, 1))))
    all_players = frozenset(range(player_count))
    totals = [compute_value(game, all_players) - compute_value(game, frozenset()) for game in range(game_count)]
    assert values.sum(axis=1) == pytest.approx(totals, abs=1e-9)
    assert not values[:, -1].any()
