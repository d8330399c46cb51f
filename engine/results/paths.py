"""The types of fields that hold users' paths, and the conversions that find them by type.

In memory a path is usable as it is. In results.json it is relative to the run's directory, and begins with `./` or
`../`. Any other value of such a field, such as a hub model's name or `photo 3`, is never converted.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, PlainSerializer, SerializationInfo, ValidationInfo

_RELATIVE_PREFIXES = ("./", "../")


@dataclass(frozen=True)
class PathMapping:
    """A pydantic `context` that applies `convert_path` to every path. None removes the path."""

    convert_path: Callable[[str], str | None]


def _convert_path(value: Any, info: ValidationInfo | SerializationInfo) -> Any:
    mapping = info.context
    return mapping.convert_path(value) if isinstance(value, str) and isinstance(mapping, PathMapping) else value


def _convert_paths(values: list[str], info: ValidationInfo | SerializationInfo) -> list[str]:
    return [path for value in values if (path := _convert_path(value, info)) is not None]


_PATH_VALIDATOR = AfterValidator(_convert_path)

UserPath = Annotated[str | None, _PATH_VALIDATOR, PlainSerializer(_convert_path, str | None)]
"""The path of a user's file or directory. None in a private result."""

UserPaths = Annotated[list[str], AfterValidator(_convert_paths), PlainSerializer(_convert_paths)]
"""Such paths. Empty in a private result."""

UserPathOrList = Annotated[
    str | list[str] | None, _PATH_VALIDATOR, PlainSerializer(_convert_path, str | list[str] | None)
]
"""The path of a file of lines, or those lines."""


def make_absolute(path: str) -> str:
    """Return the normalized absolute form of `path`, or `path` itself if it is a name of something else."""
    is_path = os.path.isabs(path) or path.startswith(_RELATIVE_PREFIXES) or os.path.isfile(path)  # noqa: PTH113, PTH117
    return os.path.abspath(path) if is_path else path  # noqa: PTH100 (keeps symbolic links)


def make_relative(path: str, run_directory: Path) -> str:
    """Return the stored form of `path` for a run in `run_directory`."""
    if not os.path.isabs(path := make_absolute(path)):  # noqa: PTH117
        return path
    try:
        relative_path = os.path.relpath(path, run_directory).replace(os.sep, "/")
    except ValueError:  # on another Windows drive
        return path
    return relative_path if relative_path.startswith("../") else f"./{relative_path}"


def resolve_stored_path(path: str, run_directories: Sequence[str]) -> str:
    """Return `path` joined to the first of `run_directories` at which it exists, or else to the first of them."""
    if not path.startswith(_RELATIVE_PREFIXES):
        return path
    candidates = [os.path.normpath(f"{directory}/{path}") for directory in run_directories]
    return next(filter(os.path.exists, candidates), candidates[0]) if len(candidates) > 1 else candidates[0]
