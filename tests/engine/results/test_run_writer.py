"""Which runs may replace which, the lock, and the files that belong to a run."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.demo import CLEAN_MODEL_PATH, TAINTED_MODEL_PATH, write_class_directories
from typer.testing import CliRunner

from conceptrt.engine import InputError, load
from conceptrt.engine.cli.application import app
from conceptrt.engine.results.run_writer import open_run
from conceptrt.export import files

STORED_DIRECTORY = Path(__file__).parents[2] / "stored/format-1-0.3.0"


@pytest.fixture
def result():
    return load(STORED_DIRECTORY / "run").without_photos()


@pytest.fixture
def repair_result():
    return load(STORED_DIRECTORY / "repaired").without_photos()


def read_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


def save_with_files(result, directory, contents, **options):
    with open_run(directory, result.command, **options) as writer:
        for name, content in contents.items():
            writer.stage_bytes(name, content, is_shareable=not name.endswith(".png"))
        return writer.set_result(result)


@pytest.mark.parametrize("difference", ["command", "model"])
def test_other_run_is_replaced_only_with_overwrite(result, tmp_path, difference):
    result.save(tmp_path)
    expected, other = read_files(tmp_path), result.model_copy(deep=True)
    if difference == "command":
        other.command = "ace"
    else:
        other.provenance.model_sha256 = "0" * 64
    with pytest.raises(InputError, match=r"holds a run of audit.*`overwrite=True`"):
        other.save(tmp_path)
    assert read_files(tmp_path) == expected
    other.save(tmp_path, overwrite=True)
    assert load(tmp_path) == other


def test_overwrite_does_not_replace_user_file(result, tmp_path):
    (tmp_path / "results.json").write_text("{}")
    with pytest.raises(InputError, match="wasn't written by conceptrt"):
        result.save(tmp_path, overwrite=True)


def test_command_refuses_other_model_before_reading_images(tmp_path):
    def run_evaluate(model_path, images, *flags):
        arguments = ["evaluate", model_path, tmp_path / images, "-o", tmp_path / "out", "-q", *flags]
        return CliRunner().invoke(app, list(map(str, arguments)))

    write_class_directories(tmp_path / "images", 2)
    assert [run_evaluate(TAINTED_MODEL_PATH, "images").exit_code for _ in range(2)] == [0, 0]
    assert "on another model" in (message := run_evaluate(CLEAN_MODEL_PATH, "absent").stderr)
    assert "--overwrite" in message
    assert run_evaluate(CLEAN_MODEL_PATH, "images", "--overwrite").exit_code == 0
    assert Path(load(tmp_path / "out").provenance.model_path).samefile(CLEAN_MODEL_PATH)


def test_locked_directory_refuses_second_writer(result, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "LOCK_TIMEOUT_SECONDS", 0)
    with open_run(tmp_path, "audit"), ThreadPoolExecutor(1) as executor:
        with pytest.raises(InputError, match="Another command is writing"):
            executor.submit(result.save, tmp_path).result()
        assert list(read_files(tmp_path)) == [".conceptrt-lock"]
    assert not read_files(tmp_path)


def test_simultaneous_saves_leave_one_whole_run(result, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "LOCK_TIMEOUT_SECONDS", 300)
    results = [result.model_copy(update={"pictures": {"key": bytes([index])}}) for index in range(4)]
    barrier = threading.Barrier(len(results))
    with ThreadPoolExecutor(len(results)) as executor:
        list(executor.map(lambda other: (barrier.wait(), other.save(tmp_path / "new")), results))
    assert load(tmp_path / "new") in results
    assert len(read_files(tmp_path)) == 3


def test_failed_command_leaves_no_directory(tmp_path):
    with pytest.raises(ZeroDivisionError), open_run(tmp_path / "new/out", "audit") as writer:
        writer.stage_bytes("a/b.png", bytes(1 // 0))
    assert not any(tmp_path.iterdir())


def test_rerun_deletes_only_unedited_files_of_previous_run(result, tmp_path):
    save_with_files(result, tmp_path, {"a/1.png": b"1", "b/2.png": b"2", "b/3.png": b"3"})
    (tmp_path / "b/2.png").write_bytes(b"edited")
    with pytest.raises(InputError, match=r"2\.png wasn't written by an earlier run here, or has changed"):
        save_with_files(result, tmp_path, {"b/2.png": b"new"})
    save_with_files(result, tmp_path, {"b/3.png": b"new"})
    images = {name: content for name, content in read_files(tmp_path).items() if name.endswith(".png")}
    assert images == {"b/2.png": b"edited", "b/3.png": b"new"}
    assert not (tmp_path / "a").exists()


def test_saving_again_keeps_files_unless_private(result, tmp_path):
    save_with_files(result, tmp_path, {"patient-17.png": b"1", "weights.bin": b"2"})
    load(tmp_path).save(tmp_path)
    assert {"patient-17.png", "weights.bin"} <= read_files(tmp_path).keys()
    load(tmp_path).without_photos().save(tmp_path)
    assert (tmp_path / "weights.bin").exists()
    assert "patient-17" not in repr(read_files(tmp_path))


def test_refused_repair_keeps_accepted_repair_whole(repair_result, tmp_path):
    directory = shutil.copytree(STORED_DIRECTORY / "repaired", tmp_path / "out")
    accepted_files, refused = read_files(directory), repair_result.model_copy(deep=True)
    refused.repair.failure = "no gain"
    assert refused.save(directory) == directory / "refused/report.html"
    assert accepted_files.items() <= read_files(directory).items()
    assert load(directory / "refused").repair.failure == "no gain"
    save_with_files(repair_result, directory, {"model.onnx": accepted_files["model.onnx"]})
    assert not (directory / "refused").exists()


def test_dry_run_does_not_delete_accepted_model(repair_result, tmp_path):
    save_with_files(repair_result, tmp_path, {"model.onnx": (STORED_DIRECTORY / "repaired/model.onnx").read_bytes()})
    expected = read_files(tmp_path)
    with pytest.raises(InputError, match="holds a repaired model"):
        repair_result.save(tmp_path)
    assert read_files(tmp_path) == expected
