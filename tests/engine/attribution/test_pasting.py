"""The pasting game's Shapley values, against brute force."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax
from support.demo import TAINTED_MODEL_PATH, draw_scenes

from conceptrt.engine import Model
from conceptrt.engine.attribution.background import measure_background_share
from conceptrt.engine.attribution.logits import compute_composite_logits
from conceptrt.engine.attribution.pasting import (
    pair_with_baselines,
    sample_antithetic_permutations,
    sample_model_shapley_values,
    sample_shapley_values,
)
from conceptrt.engine.attribution.shares import estimate_shares
from conceptrt.engine.context.run_context import RunContext
from conceptrt.engine.data.decoding import DecodedImage
from conceptrt.engine.data.image_record import ImageRecord
from conceptrt.kernels.marginal_contributions import average_marginal_contributions

QUADRANT_MASKS = np.kron(np.arange(4).reshape(2, 2), np.ones((48, 48))) == np.arange(4)[:, None, None]


@pytest.fixture(scope="module")
def context():
    return RunContext(Model(TAINTED_MODEL_PATH, device="cpu"), {})


@pytest.fixture(scope="module")
def pairs(context):
    records = [ImageRecord(scene.pixels, "", digest=str(index)) for index, scene in enumerate(draw_scenes(6))]
    images = [context.model.decode_image(record) for record in records]
    return pair_with_baselines(images[:6], images[6::3])


@pytest.fixture(scope="module")
def sampled_values(context, pairs):
    """The Shapley values of the four quadrants and of an empty mask."""
    masks = np.concatenate([QUADRANT_MASKS, np.zeros((1, 96, 96), bool)])
    return sample_model_shapley_values(context, 0, pairs, [masks] * 6, "").shapley_values


def compute_exact_shapley_values(value_function, player_count):
    """Evaluate the definition, over all coalitions."""
    return [
        sum(
            (value_function({*coalition, player}) - value_function({*coalition}))
            / (player_count * math.comb(player_count - 1, size))
            for size in range(player_count)
            for coalition in itertools.combinations(set(range(player_count)) - {player}, size)
        )
        for player in range(player_count)
    ]


def make_pasting_game(model, pair, masks):
    def compute_log_odds(coalition):
        mask = masks[sorted(coalition)].any(axis=0)[..., None]
        logits = model.predict(np.where(mask, pair.image.pixels, pair.baseline.pixels))[0]
        probabilities = softmax(logits.astype(float))
        return np.log(probabilities[0] / probabilities[1:].sum())

    return compute_log_odds


def make_grouped_images(groups):
    return [DecodedImage(ImageRecord(b"", "", group=group), None, (1, 1), None) for group in groups]


def test_all_permutations_give_exact_shapley_values(context, pairs):
    samples = sample_shapley_values(
        lambda composites: compute_composite_logits(context, composites, ("", "")),
        context.model.get_target(0),
        [(pair.image.pixels, pair.baseline.pixels) for pair in pairs[:2]],
        [QUADRANT_MASKS] * 2,
        [None] * 2,
        lambda players, _: itertools.permutations(players),
    )
    for pair, values in zip(pairs[:2], samples.shapley_values, strict=True):
        expected = compute_exact_shapley_values(make_pasting_game(context.model, pair, QUADRANT_MASKS), 4)
        assert values == pytest.approx(expected, abs=1e-3)


def test_values_sum_to_the_log_odds_difference(context, pairs, sampled_values):
    games = [make_pasting_game(context.model, pair, QUADRANT_MASKS) for pair in pairs]
    assert sampled_values.sum(axis=1) == pytest.approx([game({0, 1, 2, 3}) - game(set()) for game in games], abs=1e-3)


def test_empty_mask_has_zero_value(sampled_values):
    assert not sampled_values[:, 4].any()


def test_shares_sum_to_one(sampled_values):
    assert estimate_shares(sampled_values, sampled_values.sum(axis=1), list("abcdef")).shares.sum() == pytest.approx(1)


def test_background_share_is_exact(context, pairs):
    masks = np.array([~QUADRANT_MASKS[0], QUADRANT_MASKS[0]])
    games = [make_pasting_game(context.model, pair, masks) for pair in pairs]
    expected = np.sum([compute_exact_shapley_values(game, 2) for game in games], axis=0)
    estimate = measure_background_share(context, 0, pairs, [QUADRANT_MASKS[0]] * 6)
    assert estimate.shares[0] == pytest.approx(expected[0] / expected.sum(), abs=1e-4)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(1, 6), st.integers(0, 10**6))
def test_antithetic_sampling_is_exact_for_pairwise_interactions(player_count, seed):
    def to_bitmask(players):
        return sum(1 << player for player in players)

    rng = np.random.default_rng(seed)
    interactions = rng.normal(size=(player_count, player_count))
    membership = (np.arange(2**player_count)[:, None] >> np.arange(player_count)) & 1
    values = np.einsum("ci,ij,cj->c", membership, interactions, membership)
    steps = [
        (0, player, to_bitmask(permutation[:index]), to_bitmask(permutation[: index + 1]))
        for permutation in sample_antithetic_permutations(np.arange(player_count), rng)
        for index, player in enumerate(permutation)
    ]
    expected = compute_exact_shapley_values(lambda coalition: values[to_bitmask(coalition)], player_count)
    assert average_marginal_contributions(np.array(steps), values, 1, player_count)[0] == pytest.approx(expected)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(*[st.lists(st.sampled_from("abcdef"), min_size=1, max_size=12)] * 2)
def test_pairs_with_a_common_group_have_one_group_id(image_groups, baseline_groups):
    pairs = pair_with_baselines(make_grouped_images(image_groups), make_grouped_images(baseline_groups))
    assert [pair.image.record.group for pair in pairs] == image_groups
    for a, b in itertools.combinations(pairs, 2):
        if a.image.record.group == b.image.record.group or a.baseline.record.group == b.baseline.record.group:
            assert a.group_id == b.group_id
    assert len({pair.group_id for pair in pairs}) == min(len(set(image_groups)), len(set(baseline_groups)))
