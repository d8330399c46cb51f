"""Resolution of a table's path cells to files."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ...export.errors import InputError
from .directories import iter_image_files, list_visible_entries

_ABSOLUTE_PATH = re.compile(r"/|\w+:/")  # also a Windows drive or a URL


class PathResolver:
    """Resolves `cells` within `directory`: as paths or, failing that, by file name or stem.

    If `recursive`, a name is also searched for in subdirectories, and so is that of a path from another machine.
    """

    def __init__(self, directory: Path, recursive: bool, cells: Sequence[str]) -> None:
        if not directory.is_dir():
            raise InputError(f"There is no directory {directory}, which `photo_folder` names.")
        self._directory, self._recursive = directory, recursive
        self._listings: dict[Path, dict[str, list[Path]]] = {}
        self._cells_by_file: dict[Path, str] = {}
        # Where other paths work as written, a relative one that doesn't is a missing file, not a moved one.
        self._has_moved = recursive and not any(
            "/" in cell and self._match_path(cell) for cell in map(_normalize_separators, cells)
        )
        self.has_matches = False

    def resolve_path(self, cell: str) -> Path:
        """Return the file that `cell` names. A missing file keeps its literal path and is skipped on reading."""
        cell = _normalize_separators(cell)
        matches = self._match_path(cell)
        if not matches and self._recursive and (self._has_moved or _ABSOLUTE_PATH.match(cell)):
            matches = self._match_name(cell)
        if len(matches) > 1:
            first, second = matches[:2]
            raise InputError(f"{cell!r} could be {first} or {second}. Write it in full, or narrow `photo_folder`.")
        self.has_matches |= bool(matches)
        return matches[0] if matches else self._directory / cell

    def _match_path(self, cell: str) -> list[Path]:
        path = self._directory / cell
        return [path] if os.path.isfile(path) else self._get_listing(path.parent).get(path.name, [])  # noqa: PTH113 (never raises)

    def _match_name(self, cell: str) -> list[Path]:
        """Return the files with the name of `cell` that share the most of its last directories."""
        parts = cell.split("/")[::-1]
        files = self._get_listing(self._directory).get(parts[0], [])
        for depth, part in enumerate(parts[1:], start=2):
            if not (narrowed := [file for file in files if file.parts[-depth:][0] == part]):
                break
            files = narrowed
        if len(files) == 1 and (other := self._cells_by_file.setdefault(files[0], cell)) != cell:
            raise InputError(
                f"{other!r} and {cell!r} both match {files[0]}. Remove the rows of missing images, or write the "
                "paths relative to `photo_folder`."
            )
        return files

    def _get_listing(self, directory: Path) -> dict[str, list[Path]]:
        if directory not in self._listings:
            entries = list_visible_entries(directory) if os.path.isdir(directory) else []  # noqa: PTH112 (never raises)
            if not (self._recursive and directory == self._directory):
                entries = [entry for entry in entries if not entry.is_dir()]
            self._listings[directory] = files_by_name = defaultdict(list)
            for file in iter_image_files(entries, lambda *_: None):
                for name in {file.name, file.stem}:
                    files_by_name[name].append(file)
        return self._listings[directory]


def _normalize_separators(cell: str) -> str:
    return cell.replace("\\", "/")
