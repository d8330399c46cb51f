"""A command overwrites only files of its own kind, and deletes the stale files of killed runs."""

import json
import shutil
from pathlib import Path

import pytest

from conceptrt.engine import InputError, load
from conceptrt.engine.batch_runs.summary import BatchResult
from conceptrt.engine.report.page import render_page
from conceptrt.export.files import FileSignature, check_replaceable

STORED_DIRECTORY = Path(__file__).parents[2] / "stored/format-1"


@pytest.fixture(scope="module")
def result():
    return load(STORED_DIRECTORY / "run")


def read_files(directory):
    return {str(file.relative_to(directory)): file.read_bytes() for file in directory.rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    "fields",
    [
        {"command": "python train.py", "val_accuracy": 0.913},
        {"format": 1, "command": "audit", "findings": []},
        {"tool": "conceptrt", "provenance": {"model_path": "a.onnx"}},
    ],
)
def test_foreign_results_file_is_preserved(result, tmp_path, fields):
    (tmp_path / "results.json").write_text(text := json.dumps(fields, indent=1))
    with pytest.raises(InputError, match=r"results\.json wasn't written by conceptrt"):
        result.save(tmp_path)
    assert read_files(tmp_path) == {"results.json": text.encode()}


def test_run_does_not_replace_batch_index(result, tmp_path):
    page = render_page("batch.html", "Batch of a.toml", summary=BatchResult(plan="a.toml", seed=0, tasks=[]))
    (tmp_path / "report.html").write_bytes(page.encode())
    with pytest.raises(InputError, match="written by conceptrt for a run"):
        result.save(tmp_path)
    assert read_files(tmp_path) == {"report.html": page.encode()}


def test_old_run_and_stale_files_are_replaced(result, tmp_path):
    shutil.copytree(STORED_DIRECTORY / "run", tmp_path, dirs_exist_ok=True)
    for stale_directory in (".saving-k3_x9a0b", ".conceptrt-unfinished"):
        shutil.copytree(STORED_DIRECTORY / "run", tmp_path / stale_directory)
    (tmp_path / "results.json").unlink()  # as if killed before results.json was written
    user_files = {"arrays-0123456789ab.npz": b"mine", ".saving-notes": b"mine"}
    for name, content in user_files.items():
        (tmp_path / name).write_bytes(content)
    result.without_photos().save(tmp_path)
    arrays = json.loads((tmp_path / "results.json").read_bytes())["arrays_file"]
    assert read_files(tmp_path).keys() == {*user_files, arrays, "results.json", "report.html"}
    shutil.copy(STORED_DIRECTORY / "run/results.json", tmp_path)
    assert load(result.save(tmp_path).parent) == result


@pytest.mark.parametrize(("name", "key"), [("model.onnx", "conceptrt"), ("detector.onnx", "conceptrt.detector")])
def test_onnx_file_is_replaced_only_by_same_kind(tmp_path, name, key):
    shutil.copytree(STORED_DIRECTORY, tmp_path, dirs_exist_ok=True)
    (tmp_path / "empty.onnx").touch()
    (tmp_path / "text.onnx").write_text("mine")
    (tmp_path / "folder.onnx").mkdir()
    (tmp_path / "link.onnx").symlink_to(name)
    (tmp_path / "dangling.onnx").symlink_to("absent")
    kind = FileSignature.from_onnx_metadata_key(key, "us")
    check_replaceable(tmp_path, dict.fromkeys([name, "empty.onnx", "new.onnx"], kind))
    for other_name in {file.name for file in tmp_path.glob("*.onnx")} - {name, "empty.onnx"}:
        with pytest.raises(InputError, match="wasn't written by us"):
            check_replaceable(tmp_path, {other_name: kind})


@pytest.mark.parametrize("user_text", ["concept,notes\nboat,fine\n", "\ufeffmethod,class,class_index,my notes\n"])
def test_tables_replace_old_versions_but_not_user_files(result, tmp_path, user_text):
    (tmp_path / "concepts.csv").write_bytes(user_text.encode())
    with pytest.raises(InputError, match=r"concepts\.csv wasn't written by conceptrt"):
        result.to_csv(tmp_path)
    assert read_files(tmp_path) == {"concepts.csv": user_text.encode()}
    old_headers = {
        "concepts.csv": '"method","class","class_index","layer","rank"',
        "neurons.csv": '"method","concept","layer","rank"',
        "evidence.csv": '"class","class_index","layer","photos"',
    }
    for name, header in old_headers.items():
        (tmp_path / name).write_text(header, encoding="utf-8-sig")
    assert {file.name for file in result.to_csv(tmp_path)} == old_headers.keys()
    assert b"boat-1" in (tmp_path / "concepts.csv").read_bytes()


def test_run_does_not_replace_other_command(result, tmp_path):
    result.save(tmp_path)
    original_files = read_files(tmp_path)
    with pytest.raises(InputError, match="holds a run of audit, which locate would replace"):
        result.model_copy(update={"command": "locate"}).save(tmp_path)
    assert read_files(tmp_path) == original_files
