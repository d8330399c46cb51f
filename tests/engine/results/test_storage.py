import errno
import json
from pathlib import Path

import pytest
from support.demo import HIERARCHY, TAINTED_MODEL_PATH, write_class_directories
from support.runs import SMALL_SETTINGS

from conceptrt.engine import InputError, audit, load


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    directory = write_class_directories(tmp_path_factory.mktemp("secret-project"), 40)
    (directory / "boat/patient-17.jpg").touch()
    return directory


@pytest.fixture(scope="module")
def result(image_directory):
    return audit(
        TAINTED_MODEL_PATH,
        image_directory,
        classes="boat",
        hierarchy=HIERARCHY,
        full=True,
        settings=SMALL_SETTINGS | {"clusters": 12},
    )


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


def test_save_and_load_round_trip(result, tmp_path):
    result.save(tmp_path)
    assert load(tmp_path) == load(tmp_path / "results.json") == result
    assert load(tmp_path).to_html() == result.to_html()


def test_results_json_has_the_documented_keys(result, tmp_path):
    stored = json.loads((result.save(tmp_path).parent / "results.json").read_text())
    assert stored["format"] == 2
    assert {"model_sha256", "device", "precision", "seed", "versions", "settings"} <= set(stored["provenance"])
    assert stored["provenance"]["gradient_checks"] == {"block2": "passed"}
    assert set(stored["skipped"][0]) == {"path", "reason"}
    class_fields = stored["ace"]["classes"][0]
    assert {"label", "index", "layer", "segments", "concepts"} <= set(class_fields)
    assert {"name", "score", "effect", "p", "q", "significant", "accuracy"} <= set(class_fields["concepts"][0])
    assert set(stored["evidence"]["ssc"]) == set(stored["evidence"]["sdc"]) == {"importance", "random", "reverse"}
    assert {"name", "layer", "f1", "shapley", "shapley_se"} <= set(stored["hint"]["concepts"][0])


def test_audit_stores_neurons_of_top_concept(result):
    neurons = result.ace.classes[0].concepts[0].neurons
    assert neurons.f1 > 0.5
    assert 1 <= len(neurons.responsible) < len(neurons.shapley) == 32
    assert neurons.map_picture in result.pictures


def test_save_replaces_only_result_files(result, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    result.save(tmp_path)
    result.without_photos().save(tmp_path)
    assert sorted(name[:6] for name in read_files(tmp_path)) == ["arrays", "notes.", "report", "result", "slices"]
    assert load(tmp_path).pictures == {}


@pytest.mark.parametrize("name", ["results.json", "report.html"])
def test_foreign_file_is_not_overwritten(result, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match="wasn't written by conceptrt"):
        result.save(tmp_path)
    assert read_files(tmp_path) == {name: b"{}"}


def test_failed_save_keeps_previous_run(result, tmp_path, monkeypatch):
    result.without_photos().save(tmp_path)
    expected, original_write = read_files(tmp_path), Path.write_bytes

    def fail_on_report(path, content):
        if path.name == "report.html":
            raise OSError(errno.ENOSPC, "No space left on device")
        original_write(path, content)

    monkeypatch.setattr(Path, "write_bytes", fail_on_report)
    with pytest.raises(InputError, match="No space left"):
        result.save(tmp_path)
    assert read_files(tmp_path) == expected


@pytest.mark.parametrize(
    ("pattern", "corrupt", "message"),
    [
        ("results.json", lambda content: content[:900], "damaged"),
        ("results.json", lambda content: content.replace(b'"format": 2', b'"format": 3'), "newer conceptrt"),
        ("results.json", lambda content: content.replace(b'"size"', b'"seize"'), "damaged at ace"),
        ("results.json", lambda content: content.replace(b'"coherence"', b'"coherance"'), r"damaged at ace.*coherance"),
        ("results.json", lambda content: content.replace(b'"format": 2', b'"format": 0'), "wasn't written by"),
        ("results.json", lambda content: content.replace(b'"arrays-', b'"../arrays-'), "wasn't written by"),
        ("results.json", lambda _: b"[" * 100_000, "damaged"),
        ("*.npz", lambda content: content[:-9], "damaged"),
    ],
)
def test_damaged_run_is_rejected(result, tmp_path, pattern, corrupt, message):
    file = next(result.save(tmp_path).parent.glob(pattern))
    file.write_bytes(corrupt(file.read_bytes()))
    with pytest.raises(InputError, match=message):
        load(tmp_path)


def test_private_copy_has_no_images_or_paths(result, tmp_path):
    secrets = [b"secret-project", b"patient-17", b"data:image/jpeg;base64,/9j", TAINTED_MODEL_PATH.name.encode()]
    full_content = b"".join(read_files(result.save(tmp_path / "full").parent).values())
    private_content = b"".join(read_files(result.without_photos().save(tmp_path / "shared").parent).values())
    assert [secret in full_content for secret in secrets] == [True] * 4
    assert [secret in private_content for secret in secrets] == [False] * 4
    assert load(tmp_path / "shared").findings() == result.findings()


@pytest.mark.parametrize("format_result", [repr, str])
def test_text_representation_is_a_short_summary(result, format_result):
    assert format_result(result).splitlines() == [
        "Result of audit",
        f"  model: {TAINTED_MODEL_PATH} (SHA-256 {result.provenance.model_sha256[:12]})",
        "  sections: summary, performance, slices, rare_concepts, ace, evidence, hint",
        f"  ace: 1 class, {len(result.ace.classes[0].concepts)} concepts",
        f"  hint: {len(result.hint.concepts)} concepts",
    ]


def test_notebook_representation_is_an_iframe(result):
    markup = result._repr_html_()
    assert markup.startswith("<iframe srcdoc=")
    assert "boat-1" in markup
    assert "<script" not in markup
