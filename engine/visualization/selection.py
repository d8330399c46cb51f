"""Selection of the images to display."""

from collections.abc import Hashable, Iterable

from ..results.concepts import ClassResult


def find_first_occurrences(group_ids: Iterable[Hashable]) -> list[int]:
    """Return the index of the first item of each group, in ascending order.

    >>> find_first_occurrences("aabac")
    [0, 2, 4]
    """
    indices: dict[Hashable, int] = {}
    for index, group_id in enumerate(group_ids):
        indices.setdefault(group_id, index)
    return list(indices.values())


def select_distinct_images(class_result: ClassResult, image_keys: Iterable[str]) -> list[int]:
    """Return the index of the first of `image_keys` from each group of the stored images of `class_result`."""
    groups = {image.picture: image.group_index for image in class_result.kept_photos if image.group_index is not None}
    return find_first_occurrences(groups.get(key, key) for key in image_keys)
