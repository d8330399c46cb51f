"""The partition of a class's images into those that discover concepts and those that measure them."""

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ..data.image_record import ImageRecord
from ..data.splits import interleave, split_by_group
from ..plurals import format_count
from ..results.settings import DiscoverySettings

MIN_GROUP_COUNT = 10  # with fewer, the shares' intervals are usually too wide for a verdict

_MIN_IMAGE_COUNT = 20
# Discovery : scoring : evaluation. Feature maps need fewer discovery images, which leaves more for the shares.
_SEGMENT_SPLIT, _FEATURE_MAP_SPLIT = (5, 3, 2), (4, 5, 1)
_RESERVED_EVALUATION_COUNT = 8  # with feature maps, further evaluation images are only those that are left over
_MIN_SPLIT_SIZES = (6, 3, 2)
_MAX_CROSS_FITTED_GROUPS = 23  # of the scoring images; more give the shares enough samples by themselves


class ClassSplits(NamedTuple):
    """Three sets of a class's images that share no group."""

    discovery: list[ImageRecord]
    scoring: list[ImageRecord]
    evaluation: list[ImageRecord]

    def select_share_images(self, settings: DiscoverySettings) -> list[ImageRecord]:
        """Return the images on which to measure the shares. If the scoring groups are few, every group takes part."""
        if settings.uses_segments or count_groups(self.scoring) > _MAX_CROSS_FITTED_GROUPS:
            return self.scoring
        groups = _list_groups([*self.scoring, *self.evaluation, *self.discovery])
        return list(itertools.islice(interleave(groups), settings.scoring_photos))


def count_groups(images: Sequence[ImageRecord]) -> int:
    return len({image.group_id for image in images})


def get_max_split_sizes(settings: DiscoverySettings) -> tuple[int, int, int]:
    return settings.discovery_photos, settings.scoring_photos, settings.evidence_photos


def split_class_images(images: Sequence[ImageRecord], settings: DiscoverySettings) -> ClassSplits:
    """Split one class's shuffled `images`."""
    *max_sizes, evaluation_count = get_max_split_sizes(settings)
    if settings.uses_segments:
        parts = split_by_group(images, _SEGMENT_SPLIT, [*max_sizes, evaluation_count])
        return ClassSplits(*([images[index] for index in part] for part in parts))
    max_sizes.append(min(evaluation_count, _RESERVED_EVALUATION_COUNT))
    # A few images from each of many groups say more than all the images of a few.
    groups = _list_groups(images)
    max_group_size = next(
        (size for size in range(1, sum(max_sizes)) if sum(min(len(group), size) for group in groups) >= sum(max_sizes)),
        math.inf,
    )
    thinned = [image for group in groups for index, image in enumerate(group) if index < max_group_size]
    parts = split_by_group(thinned, _FEATURE_MAP_SPLIT, max_sizes)
    discovery, scoring = ([thinned[index] for index in part] for part in parts[:2])
    used_groups = {image.group_id for image in discovery + scoring}
    unused = [image for image in images if image.group_id not in used_groups]
    return ClassSplits(discovery, scoring, unused[:evaluation_count])


def get_exclusion_reason(images: Sequence[ImageRecord], settings: DiscoverySettings) -> str | None:
    """Return the text that results store in `left_out`, or None if a class's `images` suffice."""
    if len(images) < _MIN_IMAGE_COUNT:
        count = format_count(len(images), "usable image")
        return f"it has {count}, and discovery needs {_MIN_IMAGE_COUNT} (60 or more is better)"
    if not images[0].digest:
        return None
    min_sizes = map(min, _MIN_SPLIT_SIZES, get_max_split_sizes(settings), strict=True)
    if any(map(operator.lt, map(len, split_class_images(images, settings)), min_sizes, strict=True)):
        return "its images are in too few groups to be split into discovery, scoring and evidence"
    return None


def _list_groups(images: Sequence[ImageRecord]) -> list[list[ImageRecord]]:
    groups = defaultdict(list)
    for image in images:
        groups[image.group_id].append(image)
    return list(groups.values())
