"""Each real command, killed at any change to its output or starved of disk space, leaves the old output or the new."""

import errno
import random
import shutil
from types import SimpleNamespace

import onnx_ir as ir
import pytest
from support.demo import TAINTED_MODEL_PATH, write_class_directories
from support.encoder import write_encoder
from support.interruptions import intercept_calls, read_files
from typer.testing import CliRunner

from conceptrt.engine import load
from conceptrt.engine.cli.application import app
from conceptrt.engine.results.storage import CHECKPOINT_DIRECTORY
from conceptrt.export.files import recover_directory

DISCOVERY = "--class boat --clusters 4 --examples 6 --no-evidence"
# {version} is 1 for the old output and 2 for the new.
COMMANDS = {
    "export": "{model} --layer block{version} -o {out}/model.onnx",
    "evaluate": "{model} {images} -o {out}",
    "audit": f"{{model}} {{images}} {DISCOVERY} -o {{out}}",
    "ace": f"{{model}} {{images}} {DISCOVERY} -o {{out}}",
    "hint": "{model} {images} --concept boat --tolerance 0.5 -o {out}",
    "tcav": "{model} {images} --concepts {run} --class boat -o {out}",
    "explain": "{run} {image} -o {out}",
    "locate": "{run} {image} --concept boat-1 -o {out}",
    "sanity": "{run} {images} --concept boat --max-photos 5 --steps 2 -o {out}",
    "attack": "{run} {images} --concept boat --max-photos 2 -o {out}",
    "detector": "{run} --concept boat-{version} -o {out}/detector.onnx",
    "repair": "{run} --concept boat-1 --no-reaudit -o {out}",
    "compare": "{run} {run} --no-rescore -o {out}",
    "name": "{out} --encoder {encoder} --vocabulary {words}{version}.txt",
    "encoder": "{source}{version} -o {out}",
    "search": "{run} watermark --encoder {encoder} -o {out}",
}


def invoke_cli(command_line):
    return CliRunner().invoke(app, command_line.split(), catch_exceptions=False)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    root = tmp_path_factory.mktemp("inputs")
    images, model = write_class_directories(root / "images", 24), shutil.copy(TAINTED_MODEL_PATH, root)
    for version, words in enumerate(("watermark\nsky", "stempel\nsea"), start=1):
        (root / f"words{version}.txt").write_text(words)
        (root / f"source{version}").mkdir()
        (root / f"source{version}/config.json").touch()
    assert invoke_cli(f"audit {model} {images} --class boat -o {root / 'run'}").exit_code == 0
    paths = {"model": model, "images": images, "image": images / "boat/boat-000.png", "run": root / "run"}
    return paths | {"encoder": write_encoder(root / "encoder"), "words": root / "words", "source": root / "source"}


def read_output(directory):
    """Return the files that a reader sees, once any interrupted commit is rolled back."""
    recover_directory(directory)
    files = read_files(directory).items()
    return {name: content for name, content in files if not name.startswith((".", CHECKPOINT_DIRECTORY))}


def test_every_command_is_covered():
    """`layers` writes nothing, and the writers of the other two are interrupted in their own tests."""
    names = {command.name or command.callback.__name__ for command in app.registered_commands}
    assert names - COMMANDS.keys() == {"layers", "batch", "demo"}


@pytest.mark.parametrize("command", COMMANDS)
def test_interrupted_command_leaves_old_or_new_output(command, paths, tmp_path, monkeypatch):
    directory, has_seed = tmp_path / "out", command not in ("export", "detector", "name", "encoder")
    if command == "name":  # it adds to a run
        shutil.copytree(paths["run"], directory)
    if command == "encoder":  # exporting real towers takes a minute
        image, text = (ir.load(paths["encoder"] / f"{name}.onnx") for name in ("image", "text"))
        towers = SimpleNamespace(image=image, text=text, tokenizer=SimpleNamespace(to_str=lambda: "{}"))
        monkeypatch.setattr("conceptrt.export.importers.towers.export_towers", lambda _: towers)

    def run_command(version):
        seed = f" --seed {version}" * has_seed
        return invoke_cli(f"{command} {COMMANDS[command].format(**paths, out=directory, version=version)}{seed}")

    assert run_command(1).exit_code == 0
    old_files, snapshots, allocating_indices = read_output(directory), [], []

    def copy_directory(index, allocates_space):  # the copy is what a kill before that call leaves
        snapshots.append(shutil.copytree(directory, tmp_path / str(index)))
        allocating_indices.extend([index] * allocates_space)

    with intercept_calls(copy_directory):
        assert run_command(2).exit_code == 0
    new_files = read_output(directory)
    assert old_files != new_files
    assert read_output(snapshots[0]) == old_files
    assert all(read_output(snapshot) in (old_files, new_files) for snapshot in snapshots)

    first_failing_index = random.Random(command).choice(allocating_indices)

    def fill_disk(index, allocates_space):
        if allocates_space and index >= first_failing_index:
            raise OSError(errno.ENOSPC, "No space left on device")

    with intercept_calls(fill_disk):
        invocation = run_command(1)
    if invocation.exit_code:
        assert "No space left on device" in invocation.stderr
        assert read_output(directory) == new_files
    elif has_seed:
        assert load(directory).provenance.seed == 1
    else:
        assert read_output(directory).keys() == old_files.keys()
