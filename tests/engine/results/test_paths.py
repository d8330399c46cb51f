"""Paths are found by type, stored relative to the run, and absent from a private result with a table's values."""

import json
import shutil
import typing
from pathlib import Path

import pytest
from pydantic import BaseModel
from support.demo import TAINTED_MODEL_PATH, write_class_directories

from conceptrt.engine import Model, PhotoTable, evaluate, load
from conceptrt.engine.pipeline.run_loading import load_model, resolve_run_images
from conceptrt.engine.results.paths import UserPath, UserPaths
from conceptrt.engine.results.result import StoredResult

STORED_DIRECTORY = Path(__file__).parents[2] / "stored"
LABELS = ["boat", "car_path", "flower", "path"]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A directory with a run in `runs/out`, made with relative paths. One site's boats are mislabeled as cars."""
    directory = tmp_path_factory.mktemp("secret-project")
    shutil.copy(TAINTED_MODEL_PATH, directory / "model.onnx")
    (directory / "labels.txt").write_text("\n".join(LABELS))
    rows = ["path,label,site", "boat/absent.png,boat,North"]
    for index, path in enumerate(sorted(write_class_directories(directory / "images", 60).glob("[bc]*/*.png"))):
        is_mislabeled = path.parent.name == "boat" and index % 2
        label = "car_path" if is_mislabeled or path.parent.name == "car" else "boat"
        rows.append(f"{path.parent.name}/{path.name},{label},{'Hopkins' if is_mislabeled else 'North'}")
    (directory / "table.csv").write_text("\n".join(rows))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        result = evaluate(Model("model.onnx", labels="labels.txt"), PhotoTable("table.csv", photo_folder="images"))
        result.save("runs/out")
        assert load("runs/out") == result
    return directory


def assert_inputs_are_in(result, directory):
    paths = []
    result.map_paths(lambda path: paths.append(path) or path)
    existing_paths = [Path(path) for path in paths if "absent" not in path]
    assert len(existing_paths) > 20
    assert all(path.is_relative_to(directory) and path.exists() for path in existing_paths)
    assert list(load_model(result, None, {}).network.labels) == LABELS
    assert Path(resolve_run_images(result, None).photo_folder) == directory / "images"


def test_results_file_has_relative_paths(project):
    text = (project / "runs/out/results.json").read_text()
    assert project.name not in text
    assert json.loads(text)["provenance"]["model_path"] == "../../model.onnx"


def test_run_copied_with_its_inputs_uses_the_copies(project, tmp_path):
    assert_inputs_are_in(load(shutil.copytree(project, tmp_path / "moved") / "runs/out"), tmp_path / "moved")


def test_run_moved_alone_finds_the_original_inputs(project, tmp_path):
    assert_inputs_are_in(load(shutil.copytree(project / "runs/out", tmp_path / "a/b/c")), project)


def test_run_opens_through_symbolic_link(project, tmp_path):
    moved = shutil.copytree(project, tmp_path / "moved")
    (tmp_path / "latest").symlink_to(moved / "runs/out")
    assert_inputs_are_in(load(tmp_path / "latest"), moved)


def test_absolute_paths_of_format_1_become_relative_when_saved(tmp_path):
    directory = shutil.copytree(STORED_DIRECTORY / "format-1-0.3.0/run", tmp_path / "run")
    fields = json.loads((directory / "results.json").read_text())
    fields["provenance"]["model_path"] = str(tmp_path / "model.onnx")
    (directory / "results.json").write_text(json.dumps(fields))
    load(directory).save(directory)
    assert json.loads((directory / "results.json").read_text())["provenance"]["model_path"] == "../model.onnx"
    assert load(directory).provenance.model_path == str(tmp_path / "model.onnx")


def test_private_result_has_no_paths_or_column_values(project, tmp_path):
    def find_secrets(directory):
        content = b"".join(path.read_bytes() for path in directory.iterdir())
        sites = [b"Hopkins", b"North\\u201d", "North”".encode()]
        secrets = [project.name.encode(), b"boat-0", b"absent", b"labels.txt", b"table.csv"]
        return [any(site in content for site in sites), *(secret in content for secret in secrets)]

    directory = shutil.copytree(project / "runs/out", tmp_path / "out")
    assert all(find_secrets(directory))
    result = load(directory)
    result.without_photos().save(directory)
    assert not any(find_secrets(directory))
    private = load(directory)
    assert private.performance.confusion == result.performance.confusion  # its keys end in `path`
    assert [item.error_rate for item in private.slices] == [item.error_rate for item in result.slices]


def iter_fields(annotation, seen):
    """Yield the owner, name and annotation of each field that is nested in `annotation`."""
    is_model = isinstance(annotation, type) and issubclass(annotation, BaseModel)
    if (is_model or typing.is_typeddict(annotation)) and annotation not in seen:
        seen.add(annotation)
        for name, hint in typing.get_type_hints(annotation, include_extras=True).items():
            if not name.startswith(("_", "model_config")):
                yield annotation.__name__, name, hint
                yield from iter_fields(hint, seen)
    for argument in typing.get_args(annotation):
        yield from iter_fields(argument, seen)


def test_every_field_named_like_a_path_has_the_type():
    suffixes = ("path", "paths", "directory", "folder", "file")
    fields = [field for field in iter_fields(StoredResult, set()) if field[1].rpartition("_")[2] in suffixes]
    assert len(fields) > 20
    assert [field[:2] for field in fields if field[2] not in (UserPath, UserPaths)] == []
