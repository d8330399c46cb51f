"""Tables that list images."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ...export.errors import InputError
from .classes import ClassNames
from .datasets import ImageEntry
from .image_record import ImageRecord, get_absolute_path
from .labels import Label, parse_label, parse_output_cells
from .path_groups import list_path_groups, parse_directory_level
from .path_resolver import PathResolver
from .table_columns import COLUMN_ALIASES, NO_COLUMN, TableColumns, resolve_columns
from .table_formats import TABLE_SUFFIXES, find_metadata_file, open_image_table
from .tables import NoHeaderError, Table

_CACHED_LABEL_COUNT = 4096


@dataclass(frozen=True)
class PhotoTable:
    """A table of images, with explicit column names and image directory. Accepted wherever `photos` is.

    Parameters
    ----------
    file
        A CSV or JSON Lines file, or a directory. A directory with no table in it takes only `group_column`.
    path_column, label_column, group_column
        The names of those columns. ``"none"`` means that there is no label, or no group. `label_column` may list
        a column for each output, separated by commas. `group_column` may be a level of the paths: ``"directory 2"``.
    photo_folder
        The base directory of relative paths, by default the directory of `file`. If it is set, bare file
        names, with or without an extension, are also searched for in its subdirectories.
    """

    file: str | os.PathLike[str]
    path_column: str | None = None
    label_column: str | None = None
    group_column: str | None = None
    photo_folder: str | os.PathLike[str] | None = None

    def __fspath__(self) -> str:
        return os.fspath(self.file)

    def __str__(self) -> str:
        return os.fspath(self.file)

    @property
    def is_ungrouped(self) -> bool:
        """Whether the user turned off all declared groups, including those in paths and DICOM tags."""
        return str(self.group_column or "").strip().casefold() == NO_COLUMN

    @classmethod
    def from_settings(cls, file: str | os.PathLike[str], settings: Mapping[str, Any]) -> Self:
        """Create a table for `file` from the output of `to_settings`."""
        columns = {key: name for key, name in settings.items() if key.endswith("_column")}
        if columns["group_column"] == NO_COLUMN and not settings.get("is_ungrouped"):
            columns["group_column"] = ""  # no column, but paths and DICOM tags still count
        return cls(file, photo_folder=settings["folder_path"], **columns)

    def to_settings(self, classes: ClassNames | None) -> dict[str, Any]:
        """Return the columns and the directory that `iter_entries` reads, or {} for a directory with no options."""
        if (path := self.find_table_file()) is not None:
            table, columns = self._open_table(path, classes)
            names: dict[str, str | None] = {
                role: NO_COLUMN if index is None else table.column_names[index] for role, index in columns.roles.items()
            }
            if columns.outputs:
                names["label"] = self.label_column
        elif self.group_column is None:
            return {}
        else:
            names = {"path": None, "label": None, "group": NO_COLUMN}
        if parse_directory_level(self.group_column):
            names["group"] = self.group_column
        settings = {f"{role}_column": name for role, name in names.items()}
        settings["folder_path"] = get_absolute_path(self.photo_folder)
        return settings | {"is_ungrouped": True} if self.is_ungrouped else settings

    def find_table_file(self) -> Path | None:
        """Return `file` or, if that is a directory, its metadata file or None."""
        if not (path := Path(self.file)).is_dir():
            return path
        if (metadata_path := find_metadata_file(path)) is None and (
            self.path_column or self.label_column or self.photo_folder
        ):
            raise InputError(
                f"{path} is a directory, but `path_column`, `label_column` and `photo_folder` are for a CSV file."
            )
        return metadata_path

    def list_path_groups(self, paths: Sequence[str]) -> Sequence[str | None]:
        """Return the group that each of the relative `paths` shows, for use where there is no group column."""
        level = parse_directory_level(self.group_column)
        if self.group_column and not self.is_ungrouped and level is None:
            raise InputError(f'{self} has no table, so `group_column` must be "{NO_COLUMN}" or such as "directory 2".')
        return [None] * len(paths) if self.is_ungrouped else list_path_groups(paths, level)

    def iter_entries(self, table_path: Path, classes: ClassNames | None) -> Iterator[ImageEntry]:
        """Yield (path, label, group) for each row of `table_path`. If `classes` is None, labels are ignored."""
        table, columns = self._open_table(table_path, classes)
        paths, label_index = self._resolve_paths(table, columns), columns.roles["label"]
        indices = columns.roles | {f"label {output}": index for output, index in columns.outputs.items()}
        path_groups = None
        if columns.roles["group"] is None:
            path_groups = self.list_path_groups([row.cells["path"] for row in table.iter_rows(columns.roles, ["path"])])

        @functools.lru_cache(_CACHED_LABEL_COUNT)
        def parse_cells(label: str | None, *output_cells: str) -> Label | None:
            if classes is not None and output_cells:
                return parse_output_cells(dict(zip(columns.outputs, output_cells, strict=True)), classes)
            if classes is None or label is None or not (label or classes.is_multilabel or classes.is_regression):
                return None
            return parse_label(label, classes)

        has_labels = False
        for index, row in enumerate(table.iter_rows(indices, required=["path"])):
            has_labels |= bool(row.cells.get("label"))
            with self._locate_errors(row.line_number):
                label = parse_cells(row.cells.get("label"), *(row.cells[f"label {i}"] for i in columns.outputs))
            yield paths[index], label, path_groups[index] if path_groups else row.cells["group"] or None
        if classes is not None and label_index is not None and not has_labels:
            raise InputError(
                f"The column {table.column_names[label_index]!r} of {self} is empty. Name another with "
                f'`label_column`, or use the model\'s predictions with `label_column="{NO_COLUMN}"`.'
            )

    def read_other_columns(self, classes: ClassNames, image_names: Sequence[str]) -> dict[str, list[str]]:
        """Return the cells of each column but the path, the labels and the group, in the order of `image_names`."""
        if (table_path := self.find_table_file()) is None:
            return {}
        table, columns = self._open_table(table_path, classes)
        others = {name: i for i, name in enumerate(table.column_names) if name and i not in columns.used_indices}
        if not others:
            return {}
        names = (ImageRecord.from_source(path, 0).name for path in self._resolve_paths(table, columns))
        rows = dict(zip(names, (cells for _, cells in table.iter_records()), strict=True))
        return {name: [rows[image_name][index] for image_name in image_names] for name, index in others.items()}

    def _open_table(self, path: Path, classes: ClassNames | None) -> tuple[Table, TableColumns]:
        names = {"path": self.path_column, "label": self.label_column, "group": self.group_column}
        requested = {role: None if name is None else str(name) for role, name in names.items()}
        aliases = {role: [name] if (name := requested[role]) else COLUMN_ALIASES[role] for role in COLUMN_ALIASES}
        try:
            table = open_image_table(path, aliases)
        except NoHeaderError as error:
            raise InputError(f"{error} Name the column of images with `path_column`.") from None
        return table, resolve_columns(table, requested, classes)

    def _resolve_paths(self, table: Table, columns: TableColumns) -> list[Path]:
        directory = table.path.parent if self.photo_folder is None else Path(self.photo_folder)
        cells = {row.line_number: row.cells["path"] for row in table.iter_rows(columns.roles, required=["path"])}
        resolver, paths = PathResolver(directory, self.photo_folder is not None, list(cells.values())), []
        for line_number, cell in cells.items():
            with self._locate_errors(line_number):
                paths.append(resolver.resolve_path(cell))
        if not resolver.has_matches:
            raise InputError(
                f"None of the images that {table.path} lists is in {directory}. Name their directory with "
                "`photo_folder`, or their column with `path_column`."
            )
        return paths

    @contextlib.contextmanager
    def _locate_errors(self, line_number: int) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.find_table_file()}, line {line_number}: {error}") from None


def to_image_table(source: object) -> PhotoTable | None:
    """Return `source` as a `PhotoTable` if it is one, or the path of a table or a directory, and otherwise None."""
    if isinstance(source, PhotoTable):
        return source
    if isinstance(source, str | os.PathLike) and (
        Path(source).suffix.lower() in TABLE_SUFFIXES or Path(source).is_dir()
    ):
        return PhotoTable(source)
    return None
