"""A command that is killed, or runs out of disk space, leaves its old output or its new one, whole."""

import contextlib
import errno
import shutil
import signal
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.interruptions import intercept_calls, read_files

from conceptrt.engine import InputError, load
from conceptrt.engine.cli.execution import RunFlags
from conceptrt.engine.demos.materials import stage_tracked_files
from conceptrt.engine.report.result import Result
from conceptrt.engine.results.comparison import GateOutcome
from conceptrt.engine.results.run_writer import open_run
from conceptrt.engine.results.storage import REPORT_GENERATOR_TAG, is_run_directory
from conceptrt.export.files import DirectoryWriter, recover_directory

STORED_DIRECTORY = Path(__file__).parents[2] / "stored/format-1-0.3.0"
USER_FILES = {"notes.txt": b"mine", "overlays/mine.png": b"mine too"}


@cache
def load_stored_result(name):
    return load(STORED_DIRECTORY / name)


def make_result(stored_name, command, version):
    """Return a stored result as one of `command`, whose every file depends on `version`."""
    result = load_stored_result(stored_name).model_copy(update=dict.fromkeys(["ace", "hint", "evidence"]))
    gates = [GateOutcome.model_construct(name=None, rule=f"rule {version}", detail="", verdict="passed")]
    updates = {"command": command, "timings": {"total": version}, "arrays": {}, "pictures": {"key": bytes([version])}}
    return result.model_copy(update=updates | {"gates": gates if command == "evaluate" and version == 1 else []})


def write_analysis(command, directory, version):
    """The command line's way of saving, with files that differ between versions, as the overlays of `locate` do."""

    def analyze(_):
        with open_run(directory, command) as writer:
            for number in range(version, version + 2 * (command == "locate")):
                writer.stage_bytes(f"overlays/{number}.png", bytes([version]))
            return writer.set_result(make_result("run", command, version))

    RunFlags(directory, quiet=True).execute_analysis(command, analyze)


def write_repair(directory, version, failure=None):
    result = make_result("repaired", "repair", version)
    result.repair = result.repair.model_copy(update={"failure": failure})
    with open_run(directory, "repair") as writer:
        if failure is None:
            content = (STORED_DIRECTORY / "repaired/model.onnx").read_bytes() + b"\x28" + bytes([version])
            writer.stage_bytes("model.onnx", content, is_shareable=True)  # the suffix is ONNX's `model_version`
        writer.stage_bytes(f"counterfactuals/{version}/image.png", bytes([version]))
        writer.set_result(result)


def write_demo(directory, version):
    with open_run(directory, "audit") as writer:
        stage_tracked_files(writer.directory_writer, {"photos/boat/0.png": bytes([version])})
        write_repair(directory / "repaired", version)
        writer.set_result(make_result("run", "audit", version))


def write_tables(directory, version):
    result = load_stored_result("run").model_copy(deep=True)
    for class_result in result.ace.classes:
        class_result.label = f"class {version}"
    result.to_csv(directory)


WRITERS = {
    "evaluate": partial(write_analysis, "evaluate"),
    "locate": partial(write_analysis, "locate"),
    "repair": write_repair,
    "refused repair": lambda directory, version: write_repair(directory, version, "no gain" if version > 1 else None),
    "demo": write_demo,
    "save": lambda directory, version: make_result("run", "hint", version).save(directory),
    "tables": write_tables,
}


class Scenario:
    """A directory with a user's files and version 1 of an output, over which `write` puts version 2."""

    def __init__(self, write, root):
        self.write, self.directory, self._template = partial(write, root / "out", 2), root / "out", root / "template"
        (self.directory / "overlays").mkdir(parents=True)
        for name, content in USER_FILES.items():
            (self.directory / name).write_bytes(content)
        write(self.directory, 1)
        self.old_files = read_files(shutil.copytree(self.directory, self._template))
        # A copy made before a call is what a kill at that moment leaves.
        self.killed_directories = []
        with intercept_calls(
            lambda index, _: self.killed_directories.append(shutil.copytree(self.directory, root / str(index)))
        ):
            self.write()
        self.new_files = read_files(self.directory)

    def restore_old_files(self):
        shutil.rmtree(self.directory)
        shutil.copytree(self._template, self.directory)


@pytest.fixture(scope="module", params=WRITERS)
def scenario(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:  # rendering isn't under test, and would dominate the time
        patch.setattr(Result, "to_html", lambda self: f"{REPORT_GENERATOR_TAG}<title>{self.timings}")
        yield Scenario(WRITERS[request.param], tmp_path_factory.mktemp("scenario"))


def test_rerun_keeps_user_files(scenario):
    assert scenario.old_files != scenario.new_files
    assert USER_FILES.items() <= scenario.new_files.items()


def test_kill_at_any_call_leaves_old_or_new_output(scenario):
    def select_visible_files(files):
        return {(name, content) for name, content in files.items() if "/.conceptrt-" not in f"/{name}"}

    old_files, new_files, is_new = *map(select_visible_files, (scenario.old_files, scenario.new_files)), []
    for directory in scenario.killed_directories:
        visible_files = select_visible_files(read_files(directory))
        assert visible_files <= old_files or visible_files <= new_files
        assert not list(directory.rglob("*.partial"))
        for run_directory in (directory, directory / "refused"):
            is_run_directory(run_directory)  # as `load` does
        visible_files = select_visible_files(read_files(directory))
        assert visible_files in (old_files, new_files)
        is_new.append(visible_files == new_files)
    assert is_new == sorted(is_new)
    assert (is_new[0], is_new[-1]) == (False, True)


@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_full_disk_leaves_old_or_new_output(scenario, data):
    first_failing_index = data.draw(st.sampled_from(range(len(scenario.killed_directories))))
    error = data.draw(st.sampled_from([OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()]))

    def fail_call(index, allocates_space):
        if index == first_failing_index or (
            index > first_failing_index and allocates_space and isinstance(error, OSError)
        ):
            raise error

    scenario.restore_old_files()
    with intercept_calls(fail_call), contextlib.suppress(InputError, KeyboardInterrupt):
        scenario.write()
    files = {name: content for name, content in read_files(scenario.directory).items() if ".conceptrt-lock" not in name}
    outputs = {name: content for name, content in files.items() if ".conceptrt-saving" not in name}
    assert outputs in (scenario.old_files, scenario.new_files)
    scenario.write()
    assert read_files(scenario.directory) == scenario.new_files


KILLED_WRITER = """
import os, signal, sys
from pathlib import Path
from conceptrt.export.files import DirectoryWriter, atomic_open

directory = Path(sys.argv[1])
with DirectoryWriter(directory) as writer, atomic_open(directory / "large") as file:
    file.write(bytes(100_000))
    for name in "ab":
        writer.stage_bytes(name, b"new")
    sys.addaudithook(
        lambda event, paths: event == "os.rename" and paths[1] == str(directory / "b") and os.kill(os.getpid(), 9)
    )
    writer.commit()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs files without names")
def test_killed_process_releases_lock_and_is_rolled_back(tmp_path):
    for name in "ab":
        (tmp_path / name).write_bytes(b"old")
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path]).returncode == -signal.SIGKILL
    assert (tmp_path / "a").read_bytes() == b"new"
    recover_directory(tmp_path)
    assert read_files(tmp_path) == {"a": b"old", "b": b"old"}


def test_journal_cannot_move_files_outside_directory(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "run/.conceptrt-saving").mkdir(parents=True)
    (tmp_path / "run/.conceptrt-saving/journal.json").write_text('[["../notes.txt"], []]')
    with pytest.raises(InputError, match="is damaged"), DirectoryWriter(tmp_path / "run"):
        pass
    assert (tmp_path / "notes.txt").read_text() == "mine"
