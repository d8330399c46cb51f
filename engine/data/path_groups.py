"""Groups that only the paths of images show, such as `valid/patient64541/study1/view1.jpg`."""

import re
from collections.abc import Sequence

from ...export.errors import InputError

_DIRECTORY_OPTION = re.compile(r"directory[\s_-]*([1-9]\d?)", re.IGNORECASE)
_SUBJECT_PATTERN = re.compile(r"(?<![a-z])(patient|subject|sub|person)[-_ ]?(\d+)", re.IGNORECASE)
_MIN_SUBJECT_COUNT = 5


def parse_directory_level(group_column: str | None) -> int | None:
    """Return N if `group_column` is "directory N", and otherwise None."""
    match = _DIRECTORY_OPTION.fullmatch((group_column or "").strip())
    return int(match[1]) if match else None


def list_path_groups(paths: Sequence[str], directory_level: int | None) -> list[str | None]:
    """Return the group of each of `paths`: its directory at `directory_level`, from 1, or any numbered subject."""
    if directory_level is not None:
        return [_get_directory(path, directory_level) for path in paths]
    # The last match, since a directory far up an absolute path may be named after its owner.
    matches = (_SUBJECT_PATTERN.findall(path) for path in paths)
    groups = [" ".join(subjects[-1]).casefold() if subjects else None for subjects in matches]
    return groups if len(set(groups) - {None}) >= _MIN_SUBJECT_COUNT else [None] * len(paths)


def _get_directory(path: str, level: int) -> str:
    directories = [part for part in re.split(r"[/\\]", path)[:-1] if part not in ("", ".")]
    if len(directories) < level:
        raise InputError(f"The path {path!r} has no directory {level}, which `group_column` names.")
    return directories[level - 1]
