"""Atomic output of one file or of several, which overwrites only files written by the same kind of command."""

import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import BinaryIO, Self

import platformdirs

from .errors import InputError

LOCK_TIMEOUT_SECONDS = 5.0  # long enough for another process to save, but not to analyze

_LOCK_FILE = ".conceptrt-lock"
_WORK_DIRECTORY = ".conceptrt-saving"
_LEGACY_WORK_PATTERN = ".saving-" + "[a-z0-9_]" * 8  # left by a killed 0.3.0, and may contain images
_HEADER_BYTES = 4096


@dataclass(frozen=True)
class FileSignature:
    """The type of file that a command writes. `writer` completes the message "wasn't written by ..."."""

    writer: str
    matches_file: Callable[[Path], bool]

    @classmethod
    def from_header_pattern(cls, pattern: bytes, writer: str) -> Self:
        """Match files whose first bytes match the regular expression `pattern`."""

        def matches_file(path: Path) -> bool:
            with path.open("rb") as file:
                return re.match(pattern, file.read(_HEADER_BYTES), re.DOTALL) is not None

        return cls(writer, matches_file)

    @classmethod
    def from_onnx_metadata_key(cls, key: str, writer: str) -> Self:
        """Match ONNX files whose metadata contains `key`."""

        def matches_file(path: Path) -> bool:
            import onnx
            from google.protobuf.message import DecodeError

            try:
                return any(entry.key == key for entry in onnx.load(path, load_external_data=False).metadata_props)
            except DecodeError:
                return False

        return cls(writer, matches_file)


def get_default_cache_dir() -> Path:
    """Return CONCEPTRT_CACHE if set, else the user's cache directory, without creating it."""
    return Path(os.environ.get("CONCEPTRT_CACHE") or platformdirs.user_cache_dir("conceptrt")).expanduser()


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an OSError raised while writing to `path`, such as a full disk, to an InputError."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Can't write to {path}: {error.strerror}.") from error


def check_replaceable(directory: Path, signatures: Mapping[str, FileSignature]) -> None:
    """Raise InputError unless the outputs can be written. Call this before computing them, to fail early.

    `directory` must be writable, and each file in it that `signatures` names must be absent, be empty or match.
    """
    with translate_write_errors(directory):
        existing_ancestor = next(path for path in (directory, *directory.absolute().parents) if path.exists())
        tempfile.TemporaryFile(dir=existing_ancestor).close()
        for name, signature in signatures.items():
            path = directory / name
            is_regular_file = path.is_file() and not path.is_symlink()
            if os.path.lexists(path) and not (
                is_regular_file and (path.stat().st_size == 0 or signature.matches_file(path))
            ):
                raise InputError(
                    f"{path} wasn't written by {signature.writer}, so it isn't replaced. Move it, or write elsewhere."
                )


@contextmanager
def atomic_open(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` once it is complete. Creates missing directories."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.saving")
    try:
        if (descriptor := _open_anonymous_file(path.parent)) is None:
            with temporary_path.open("xb") as file:
                yield file
        else:
            with os.fdopen(descriptor, "wb") as file:
                yield file
                file.flush()
                os.link(f"/proc/self/fd/{descriptor}", temporary_path, follow_symlinks=True)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _open_anonymous_file(directory: Path) -> int | None:
    """Return a descriptor of a file without a name, of which a kill leaves nothing, or None if unsupported."""
    if hasattr(os, "O_TMPFILE") and Path("/proc/self/fd").is_dir():
        with suppress(OSError):
            return os.open(directory, os.O_TMPFILE | os.O_WRONLY, 0o666)
    return None


def atomic_write(path: str | os.PathLike[str], data: bytes) -> None:
    """Write `data` to `path` atomically. After an OSError, any existing file is intact."""
    with atomic_open(path) as file:
        file.write(data)


class DirectoryWriter:
    """A context manager that locks `directory`. Nothing in it changes until `commit`.

    A commit writes a journal, moves the old files to a backup directory, moves the staged ones in, and deletes the
    journal. Old and new files are therefore never visible together. A commit that didn't finish is rolled back:
    immediately after an exception, and after a kill by the next writer or by `recover_directory`.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._work_directory = directory.absolute() / _WORK_DIRECTORY
        self.staging_directory = self._work_directory / "new"
        self._backup_directory = self._work_directory / "old"
        self._journal_path = self._work_directory / "journal.json"

    def __enter__(self) -> Self:
        with ExitStack() as stack, translate_write_errors(self.directory):
            stack.enter_context(_lock_directory(self.directory))
            self._roll_back()
            stack.callback(self._roll_back)
            for legacy_directory in self.directory.glob(_LEGACY_WORK_PATTERN):
                shutil.rmtree(legacy_directory, ignore_errors=True)
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with translate_write_errors(self.directory):
            self._exit_stack.close()

    def stage_path(self, name: str) -> Path:
        """Return the path to write to, so that `commit` installs it as `name`, a relative POSIX path."""
        path = self.staging_directory / name
        if not path.resolve().is_relative_to(self.staging_directory.resolve()):
            raise InputError(f"The file name {name!r} leads outside {self.directory}.")
        with translate_write_errors(self.directory):
            path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def stage_bytes(self, name: str, content: bytes) -> None:
        """Stage `content` as the file `name`."""
        with translate_write_errors(self.directory):
            self.stage_path(name).write_bytes(content)

    def list_staged_names(self) -> list[str]:
        """Return the relative POSIX paths of the staged files."""
        paths = filter(Path.is_file, self.staging_directory.rglob("*"))
        return sorted(path.relative_to(self.staging_directory).as_posix() for path in paths)

    def commit(self, stale_names: Iterable[str] = ()) -> None:
        """Install the staged files and delete `stale_names`. The caller has checked that they may be replaced."""
        with translate_write_errors(self.directory):
            staged_names = self.list_staged_names()
            old_names = [name for name in {*staged_names, *stale_names} if os.path.lexists(self.directory / name)]
            for name in staged_names:
                with (self.staging_directory / name).open("r+b") as file:
                    os.fsync(file.fileno())  # a network file system may report a full disk only now
            try:
                atomic_write(self._journal_path, json.dumps([staged_names, old_names]).encode())
                _move_files(old_names, self.directory, self._backup_directory)
                _move_files(staged_names, self.staging_directory, self.directory)
                self._journal_path.unlink()
            finally:
                self._roll_back()
            self._remove_empty_parents(old_names)

    def _roll_back(self) -> None:
        """Undo a journaled commit, if any, and delete the work directory. This is idempotent."""
        if self._journal_path.exists():
            staged_names, old_names = self._read_journal()
            installed_names = [
                name
                for name in staged_names
                if (self.directory / name).exists() and not (self.staging_directory / name).exists()
            ]
            _move_files(installed_names, self.directory, self.staging_directory)
            moved_names = [name for name in old_names if os.path.lexists(self._backup_directory / name)]
            _move_files(moved_names, self._backup_directory, self.directory)
            self._journal_path.unlink()
            self._remove_empty_parents(staged_names)
        shutil.rmtree(self._work_directory, ignore_errors=True)

    def _read_journal(self) -> tuple[list[str], list[str]]:
        """Return the staged and the old names. A directory from someone else must not move files outside itself."""
        with suppress(ValueError, TypeError):
            staged_names, old_names = json.loads(self._journal_path.read_bytes())
            roots = self.directory, self.staging_directory, self._backup_directory
            parents = {(root / name).parent for root in roots for name in (*staged_names, *old_names)}
            if all(parent.resolve().is_relative_to(self.directory.resolve()) for parent in parents):
                return staged_names, old_names
        raise InputError(f"{self._journal_path} is damaged. The previous files are in {self._backup_directory}.")

    def _remove_empty_parents(self, names: Iterable[str]) -> None:
        _remove_empty_directories({self.directory / parent for name in names for parent in Path(name).parents[:-1]})


def recover_directory(directory: Path) -> None:
    """Wait for a commit that is in progress in `directory`, or roll back one whose process was killed."""
    if os.path.lexists(directory / _WORK_DIRECTORY / "journal.json"):
        with DirectoryWriter(directory):
            pass


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Create and lock `directory`. Afterwards, delete the lock file, and the created directories if they are empty."""
    from filelock import FileLock, Timeout

    absolute_path = directory.absolute()
    created_directories = list(takewhile(lambda path: not path.exists(), (absolute_path, *absolute_path.parents)))
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(absolute_path / _LOCK_FILE, timeout=LOCK_TIMEOUT_SECONDS)
    with ExitStack() as stack:
        stack.callback(_remove_empty_directories, created_directories)
        try:
            stack.enter_context(lock)
        except Timeout:
            raise InputError(
                f"Another command is writing to {directory}. Wait until it has finished, or choose another directory."
            ) from None
        try:
            yield
        finally:
            # A waiter that then locks the unlinked file retries. Windows refuses this, and filelock deletes it there.
            with suppress(OSError):
                (absolute_path / _LOCK_FILE).unlink()


def _remove_empty_directories(directories: Iterable[Path]) -> None:
    for directory in sorted(directories, reverse=True):  # children first
        with suppress(OSError):
            directory.rmdir()


def _move_files(names: Iterable[str], source: Path, destination: Path) -> None:
    for name in names:
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).replace(destination / name)
