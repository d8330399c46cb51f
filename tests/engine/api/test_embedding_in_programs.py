"""Guarantees for programs that embed the library: imports, side effects, concurrency and checkpoints."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.demo import CLEAN_MODEL_PATH, TAINTED_MODEL_PATH, draw_labeled_scenes, write_class_directories
from support.runs import SMALL_SETTINGS, dump_findings

import conceptrt.engine
from conceptrt.engine import CancelledError, Model, ace, audit, load

EXECUTABLE = Path(sys.executable).with_name("conceptrt")


@pytest.fixture(scope="module")
def images():
    return draw_labeled_scenes()


@pytest.fixture(scope="module")
def populated_cache_dir(images, tmp_path_factory):
    directory = tmp_path_factory.mktemp("cache")
    assert is_cache_miss(directory, images)
    return directory


@pytest.fixture
def cache_dir(populated_cache_dir, tmp_path):
    """A private copy of a cache that holds the checkpoint of `images`."""
    return shutil.copytree(populated_cache_dir, tmp_path / "cache")


def run_python(code, cwd, **environment):
    inherited = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    process = subprocess.run(
        [sys.executable, "-c", code], cwd=cwd, env=inherited | environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process


def is_cache_miss(cache_dir, images, model=TAINTED_MODEL_PATH, settings=SMALL_SETTINGS, seed=0):
    """Run `ace`, and return whether it segmented images instead of loading a checkpoint."""
    stages = set()
    controls = {"cache_dir": cache_dir, "seed": seed, "progress": lambda event: stages.add(event.stage)}
    ace(model, images, classes="boat", evidence=False, settings=settings, **controls)
    return "segments" in stages


def test_import_loads_no_heavy_dependency(tmp_path):
    process = run_python("import sys, conceptrt.engine.cli, conceptrt.export; print(*sys.modules)", tmp_path)
    assert not {"numpy", "onnx", "onnxruntime", "numba", "torch", "pydantic"} & set(process.stdout.split())


def test_onnx_runtime_writes_no_telemetry(tmp_path):
    code = f"from conceptrt.engine import Model; Model({str(TAINTED_MODEL_PATH)!r}).predict(b'P5 1 1 255 a')"
    run_python(code, tmp_path, HOME=str(tmp_path), XDG_CACHE_HOME=str(tmp_path), CI="", CUDA_CACHE_DISABLE="1")
    assert not list(tmp_path.iterdir())


def test_model_is_usable_after_fork(tmp_path):
    code = f"""
import os, signal
from conceptrt.engine import Model
model, images = Model({str(TAINTED_MODEL_PATH)!r}, device="cpu"), [b"P5 1 1 255 a"] * 99
logits = model.predict(images)
if os.fork() == 0:
    signal.alarm(30)
    os._exit(int((model.predict(images) != logits).any()))
print(os.wait()[1])
"""
    assert run_python(code, tmp_path).stdout == "0\n"


def test_concurrent_audits_are_isolated_from_a_canceled_one(images, capfd):
    model, cancel_event = Model(TAINTED_MODEL_PATH), threading.Event()

    def run_audit(seed, **controls):
        return dump_findings(audit(model, images, classes="boat", settings=SMALL_SETTINGS, seed=seed, **controls))

    def cancel_during_discovery(event):
        if event.stage == "finding regions" and event.done == 3:
            cancel_event.set()

    with ThreadPoolExecutor(3) as executor:
        canceled_future = executor.submit(run_audit, 2, progress=cancel_during_discovery, cancel=cancel_event)
        concurrent_findings = list(executor.map(run_audit, (0, 1)))
    with pytest.raises(CancelledError, match="finding regions"):
        canceled_future.result()
    assert concurrent_findings == [run_audit(seed) for seed in (0, 1)]
    assert capfd.readouterr() == ("", "")


def test_audit_needs_neither_torch_nor_a_writable_directory(tmp_path):
    source_directory, site_directory = Path(conceptrt.engine.__file__).parents[1], tmp_path / "site"
    ignore_bytecode = shutil.ignore_patterns("__pycache__")
    for name in ("engine", "export", "kernels"):
        shutil.copytree(source_directory / name, site_directory / "conceptrt" / name, ignore=ignore_bytecode)
    # Root ignores permissions, so a regular file blocks the creation of each directory.
    for init_path in list(site_directory.rglob("__init__.py")):
        init_path.with_name("__pycache__").touch()
    (home_path := tmp_path / "home").touch()
    image_directory = write_class_directories(tmp_path / "images")
    initial_paths = set(tmp_path.rglob("*"))
    code = f"""
import sys
from conceptrt import engine
assert engine.__file__.startswith({str(site_directory)!r})
options = dict(classes="boat", settings={SMALL_SETTINGS!r}, cache_dir=None)
result = engine.audit({str(TAINTED_MODEL_PATH)!r}, {str(image_directory)!r}, **options)
assert result.hint.concepts and "boat-1" in result.to_html() and "torch" not in sys.modules
"""
    cache_variables = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "CONCEPTRT_CACHE"), str(home_path))
    process = run_python(code, tmp_path, PYTHONPATH=str(site_directory), TMPDIR=str(tmp_path), **cache_variables)
    assert (process.stdout, process.stderr, set(tmp_path.rglob("*"))) == ("", "", initial_paths)


def test_killed_audit_resumes_only_unfinished_classes(tmp_path):
    image_directory, output_directory = write_class_directories(tmp_path / "images"), tmp_path / "output"
    options = ["-o", output_directory, "--clusters", "6", "--examples", "10", "-q"]
    command = [EXECUTABLE, "audit", TAINTED_MODEL_PATH, image_directory, *options]
    with subprocess.Popen(command) as process:
        while process.poll() is None and not list(output_directory.glob(".*/checkpoints/*.npz")):
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    checkpoint_count = len(list(output_directory.glob(".*/checkpoints/*.npz")))
    cache_dir = shutil.copytree(next(output_directory.glob(".*/checkpoints")).parent, tmp_path / "cache")

    events, settings = [], {"clusters": 6, "examples": 10}
    resumed = audit(TAINTED_MODEL_PATH, image_directory, settings=settings, cache_dir=cache_dir, progress=events.append)
    recomputed_classes = {event.subject for event in events if event.stage == "finding regions"}
    assert 1 <= checkpoint_count == 4 - len(recomputed_classes) < 4
    subprocess.run(command, check=True)
    expected = audit(TAINTED_MODEL_PATH, image_directory, settings=settings)
    assert dump_findings(resumed) == dump_findings(load(output_directory)) == dump_findings(expected)
    assert load(output_directory).pictures == expected.pictures
    assert [path.name for path in output_directory.glob(".*")] == [".conceptrt-origin"]


def test_reordered_images_reuse_the_checkpoint(cache_dir, images):
    assert not is_cache_miss(cache_dir, images[::-1])


def test_truncated_checkpoint_is_recomputed(cache_dir, images):
    for path in cache_dir.rglob("*.npz"):
        path.write_bytes(path.read_bytes()[:999])
    assert is_cache_miss(cache_dir, images)


@pytest.mark.parametrize("index", [0, -1], ids=["class image", "baseline image"])
def test_changed_image_invalidates_the_checkpoint(cache_dir, images, index):
    changed_images, (pixels, label) = images.copy(), images[index]
    changed_images[index] = pixels[:, ::-1], label
    assert is_cache_miss(cache_dir, changed_images)


def test_changed_preprocessing_invalidates_the_checkpoint(cache_dir, images):
    assert is_cache_miss(cache_dir, images, model=Model(TAINTED_MODEL_PATH, resize="pad"))


@pytest.mark.parametrize(
    ("name", "value"),
    [("model", CLEAN_MODEL_PATH), ("settings", SMALL_SETTINGS | {"fill": 0}), ("seed", 1)],
    ids=["model", "settings", "seed"],
)
def test_changed_argument_invalidates_the_checkpoint(cache_dir, images, name, value):
    assert is_cache_miss(cache_dir, images, **{name: value})
