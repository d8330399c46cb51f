"""The cooperative game behind attribution shares: an image's regions are pasted into a baseline image."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..context.run_context import RunContext
from ..data.decoding import DecodedImage
from ..data.image_record import ImageRecord
from ..data.splits import interleave
from ..runtime.threads import map_parallel
from ..targets import Target
from .composites import Composite, MaskPartition
from .logits import compute_composite_logits
from .shapley import Coalition, estimate_shapley_values

PermutationSampler = Callable[[np.ndarray, np.random.Generator], Iterable[Sequence[int] | np.ndarray]]
# Returns the logits of whole images, given a stage and its subject.
LogitsGetter = Callable[[Sequence[DecodedImage], tuple[str, str]], np.ndarray]


@dataclass(frozen=True)
class ImagePair:
    """An `image` of the class and a `baseline` image of another. Pairs with one `group_id` aren't independent.

    `position_weights` select one object of `image`, whose anchors or pixels are then scored in every composite.
    """

    image: DecodedImage
    baseline: DecodedImage
    group_id: str
    position_weights: np.ndarray | None = None


@dataclass(frozen=True)
class ShapleySamples:
    """The Shapley values of several image pairs.

    `shapley_values` is `[pairs, players]`. A row sums to the image's log-odds minus the baseline's.
    `logits` is `[pairs, 2, classes]`: those of each pair's image, then of its baseline.
    """

    shapley_values: np.ndarray
    logits: np.ndarray


def pair_with_baselines(
    images: Sequence[DecodedImage],
    baseline_images: Sequence[DecodedImage],
    position_weights: Mapping[ImageRecord, np.ndarray] | None = None,
) -> list[ImagePair]:
    """Deal the groups of `baseline_images` to the groups of `images` round-robin, and pair the images within those.

    A pair takes the ID of its first baseline group, so image groups that reuse a baseline group count as one.
    """
    by_group: dict[str, list[DecodedImage]] = {}
    for baseline in baseline_images:
        by_group.setdefault(baseline.record.group_id, []).append(baseline)
    baseline_groups, group_ids = list(by_group.values()), dict.fromkeys(image.record.group_id for image in images)
    assignments = {}
    for index, group_id in enumerate(group_ids):
        # Several baseline groups average out their own variance.
        dealt = baseline_groups[index % len(baseline_groups) :: len(group_ids)]
        dealt = dealt if len(baseline_groups) > len(group_ids) else dealt[:1]
        assignments[group_id] = dealt[0][0].record.group_id, itertools.cycle(interleave(dealt))
    pairs = []
    for image in images:
        group_id, baselines = assignments[image.record.group_id]
        pairs.append(ImagePair(image, next(baselines), group_id, (position_weights or {}).get(image.record)))
    return pairs


def sample_antithetic_permutations(players: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Return a random permutation and its reverse, which is exact unless three or more `players` interact."""
    permutation = rng.permutation(players)
    return [permutation, permutation[::-1]]


def sample_shapley_values(
    predict: Callable[[Sequence[Composite]], np.ndarray],
    target: Target,
    image_pairs: Sequence[tuple[np.ndarray, np.ndarray]],
    masks: Sequence[np.ndarray],
    rngs: Iterable[np.random.Generator],
    sample_permutations: PermutationSampler = sample_antithetic_permutations,
    whole_logits: np.ndarray | None = None,
    position_weights: Sequence[np.ndarray | None] | None = None,
) -> ShapleySamples:
    """Estimate each player's Shapley value for the score of `target`, in each pair of an image and its baseline.

    `predict` returns a row of logits for each composite. For each pair, `masks` holds (player_count, height, width)
    and `rngs` a generator. The grand coalition is the whole image, including pixels outside all masks.
    `whole_logits`, as in `ShapleySamples.logits`, spares the passes for the unedited images.
    `position_weights` holds those of each pair's composites.
    """
    partitions = list(map_parallel(MaskPartition.from_masks, masks))
    areas = np.array([partition.membership @ partition.areas / len(partition.part_ids) for partition in partitions])
    players = [partition.find_nonempty_masks() for partition in partitions]
    whole_images = [(game, frozenset[int](part)) for game, ids in enumerate(players) for part in (ids.tolist(), ())]
    logits = {} if whole_logits is None else dict(zip(whole_images, itertools.chain(*whole_logits), strict=True))

    def make_composite(game: int, coalition: frozenset[int]) -> Composite:
        (image, baseline), partition = image_pairs[game], partitions[game]
        background = image if len(coalition) == len(players[game]) else baseline
        weights = None if position_weights is None else position_weights[game]
        return Composite(image, background, partition, partition.compute_union(coalition), weights)

    def evaluate_coalitions(coalitions: Sequence[Coalition]) -> np.ndarray:
        if missing := [coalition for coalition in coalitions if coalition not in logits]:
            logits.update(zip(missing, predict(list(itertools.starmap(make_composite, missing))), strict=True))
        return target.compute_score(np.array([logits[coalition] for coalition in coalitions]))

    permutations = list(map(sample_permutations, players, rngs, strict=True))
    values = estimate_shapley_values(evaluate_coalitions, permutations, areas)
    return ShapleySamples(values, np.reshape([logits[key] for key in whole_images], (len(masks), 2, -1)))


def sample_model_shapley_values(
    context: RunContext,
    class_index: int,
    pairs: Sequence[ImagePair],
    masks: Sequence[np.ndarray],
    stage_name: str,
    get_logits: LogitsGetter | None = None,
) -> ShapleySamples:
    """Run `sample_shapley_values` on the model of `context`, whose device renders the composites."""
    stage = stage_name, context.model.classes.get_name(class_index)
    images = [image for pair in pairs for image in (pair.image, pair.baseline)]
    position_weights = [pair.position_weights for pair in pairs]
    if any(weights is not None for weights in position_weights):
        get_logits = None  # it gives the logits of whole images, not of objects
    return sample_shapley_values(
        lambda composites: compute_composite_logits(context, composites, stage),
        context.model.get_target(class_index),
        [(pair.image.pixels, pair.baseline.pixels) for pair in pairs],
        masks,
        (context.create_rng("order", pair.image.record.digest) for pair in pairs),
        whole_logits=None if get_logits is None else get_logits(images, stage).reshape(len(pairs), 2, -1),
        position_weights=position_weights,
    )
