"""The seam at which a batch splits a pass over many images among its workers.

A sharded analysis runs twice. The first call fits the state that the shards share, and stops with a `ShardRequest`.
Workers then run the request's shards, and the second call continues with their outputs. No worker waits for another,
so any number of workers will do, and any of them may die. Outside a batch, all images are read locally.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from ..context.pipeline_context import PipelineContext
from ..data.image_record import ImageRecord, subtract_images

type ShardFunction[State, Value] = Callable[[PipelineContext, State, Sequence[ImageRecord]], Value]


@dataclass(frozen=True)
class ShardOutput:
    """What a shard's function returned, and the files that it skipped."""

    value: Any
    skipped: dict[str, str]


@dataclass(frozen=True, eq=False)
class Shard:
    """A picklable call of `function` on some of the images."""

    function: ShardFunction[Any, Any]
    state: Any
    images: Sequence[ImageRecord]

    def run(self, context: PipelineContext) -> ShardOutput:
        return ShardOutput(self.function(context, self.state, self.images), context.images.skipped)


@dataclass(frozen=True)
class CompletedShards:
    """`outputs` has an entry for each of `shards`."""

    shards: Sequence[Shard]
    outputs: Sequence[ShardOutput]


class ShardRequest(Exception):
    """Stops the first call of a sharded analysis."""

    def __init__(self, shards: list[Shard]) -> None:
        super().__init__(shards)
        self.shards = shards


sharding: ContextVar[int | CompletedShards | None] = ContextVar("sharding", default=None)
"""The maximum image count of a shard during the first call, and the completed shards during the second."""


def omit_sharded_images(images: Sequence[ImageRecord]) -> Sequence[ImageRecord]:
    """Return those of `images` that no shard has read."""
    if not isinstance(completed := sharding.get(), CompletedShards):
        return images
    return subtract_images(images, (image for shard in completed.shards for image in shard.images))


def exchange_shards[State, Value](
    context: PipelineContext,
    fit_state: Callable[[], State],
    function: ShardFunction[State, Value],
    images: Sequence[ImageRecord],
) -> tuple[State, list[Value]]:
    """Return the state, and the value of `function` for each shard of `images`. Without shards, the list is empty.

    The second call returns the first call's state, since another machine's rounding could fit a different one.
    """
    if isinstance(current := sharding.get(), CompletedShards):
        for output in current.outputs:
            context.images.skipped |= output.skipped
        return current.shards[0].state, [output.value for output in current.outputs]
    state = fit_state()
    if current is None or len(images) <= current:
        return state, []
    shard_size = math.ceil(len(images) / math.ceil(len(images) / current))
    raise ShardRequest([Shard(function, state, part) for part in itertools.batched(images, shard_size, strict=False)])
