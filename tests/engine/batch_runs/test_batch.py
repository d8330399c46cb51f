import csv
import errno
import json
import multiprocessing
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask.config
import psutil
import pytest
from distributed import Client, LocalCluster
from support.demo import CLEAN_MODEL_PATH, TAINTED_MODEL_PATH, write_class_directories
from typer.testing import CliRunner

from conceptrt.engine import CancelledError, InputError, Model, ace, load
from conceptrt.engine.batch_runs import work
from conceptrt.engine.batch_runs.batch import batch
from conceptrt.engine.cli.application import app

SMALL_SETTINGS = {"clusters": 4, "examples": 8, "random_sets": 3, "levels": [8]}
ONE_MODEL = """
seed = 1
device = "cpu"
[photos]
scenes = "scenes"
[models]
tainted = "tainted.onnx"
"""
TWO_MODELS = ONE_MODEL + 'clean = "clean.onnx"\n'
ACE = "[analyses.ace]\n" + "".join(f"{key} = {value}\n" for key, value in SMALL_SETTINGS.items())
HINT = "[analyses.hint]\ntolerance = 0.3\nmax_photos = 16\n"
TCAV = '[analyses.tcav]\nconcepts = "concepts"\nclasses = "boat"\nexamples = 5\nrandom_sets = 2\nnull_draws = 19\n'
PLAN = TWO_MODELS + ACE + HINT
SCRIPT_WITHOUT_DASK = """
import sys
sys.modules |= dict.fromkeys(["cryptography", "dask", "distributed"])
from conceptrt.engine import batch
if {condition}:
    print(batch("plan.toml", "out", cluster="local").tasks[0].status)
"""


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("materials")
    write_class_directories(directory / "scenes")
    write_class_directories(directory / "concepts", 5, seed=9)
    for model in (TAINTED_MODEL_PATH, CLEAN_MODEL_PATH):
        shutil.copy(model, directory)
    (directory / "hierarchy.yaml").write_text("vehicle: [boat, car]\n")
    (directory / "plan.toml").write_text(PLAN)
    return directory


@pytest.fixture(scope="module")
def reference_output(input_directory, tmp_path_factory):
    """The output of `PLAN`, run in this process."""
    output_directory = tmp_path_factory.mktemp("reference")
    assert not batch(input_directory / "plan.toml", output_directory).failed
    return output_directory


@pytest.fixture
def project(input_directory, tmp_path):
    return shutil.copytree(input_directory, tmp_path / "project")


@pytest.fixture
def scheduler(tmp_path, monkeypatch):
    """A loopback Dask scheduler with one worker, in this process."""
    monkeypatch.setenv("CONCEPTRT_CACHE", str(tmp_path / "cache"))
    cluster_options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(
        n_workers=1, processes=False, scheduler_kwargs={"dashboard": False}, **cluster_options
    ) as cluster:
        yield cluster


def run_plan(project, text, **options):
    (project / "plan.toml").write_text(text, encoding="utf-8")
    return batch(project / "plan.toml", project / "out", **options)


def list_reused_flags(summary):
    return [task.reused for task in summary.tasks]


def strip_timings(result):
    return result.model_copy(update={"timings": {}})


def assert_same_output(output_directory, reference_output):
    assert (output_directory / "table.csv").read_bytes() == (reference_output / "table.csv").read_bytes()
    for task in json.loads((reference_output / "batch.json").read_text())["tasks"]:
        assert strip_timings(load(output_directory / task["folder"])) == strip_timings(
            load(reference_output / task["folder"])
        )
    assert sorted(path.name for path in output_directory.iterdir()) == [
        "batch.json",
        "report.html",
        "runs",
        "table.csv",
    ]


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_task_result_equals_direct_call(input_directory, reference_output):
    stored = load(reference_output / "runs/clean/scenes/block2/ace")
    model = Model(input_directory / "clean.onnx", device=stored.provenance.device)
    direct = ace(model, input_directory / "scenes", settings=SMALL_SETTINGS, seed=1)
    assert (stored.ace, stored.evidence) == (direct.ace, direct.evidence)


def test_index_lists_tasks_in_plan_order(reference_output):
    tasks = json.loads((reference_output / "batch.json").read_text())["tasks"]
    assert [(task["model"], task["analysis"]) for task in tasks] == [
        (model, analysis) for model in ("tainted", "clean") for analysis in ("ace", "hint")
    ]


def test_index_links_every_report(reference_output):
    for task in json.loads((reference_output / "batch.json").read_text())["tasks"]:
        assert f'href="{task["folder"]}/report.html"' in (reference_output / "report.html").read_text("utf-8")


def test_table_lists_every_concept(reference_output):
    tasks = json.loads((reference_output / "batch.json").read_text())["tasks"]
    rows = list(csv.DictReader((reference_output / "table.csv").read_text("utf-8-sig").splitlines()))
    for task in tasks:
        result = load(reference_output / task["folder"])
        concepts = (
            result.hint.concepts
            if result.hint
            else [concept for entry in result.ace.classes for concept in entry.concepts]
        )
        assert [row["concept"] for row in rows if row["folder"] == task["folder"]] == [
            concept.name for concept in concepts
        ]


def test_model_is_loaded_once_for_all_layers(project, monkeypatch):
    loaded_models, model = [], work.Model
    monkeypatch.setattr(work, "Model", lambda *args, **kwargs: loaded_models.append(args) or model(*args, **kwargs))
    audit = ACE.replace("[analyses.ace]", '[analyses.whole]\nkind = "audit"\nclasses = [0]\ntolerance = 0.3')
    summary = run_plan(project, 'layers = ["block2", "block1"]' + ONE_MODEL + TCAV + audit)
    assert [(task.layer, task.kind, task.status) for task in summary.tasks] == [
        (layer, kind, "done") for layer in ("block1", "block2") for kind in ("tcav", "audit")
    ]
    assert len(loaded_models) == 1


def test_moved_project_is_not_recomputed(project, reference_output):
    shutil.copytree(reference_output, project / "out")
    assert list_reused_flags(run_plan(project, PLAN)) == [True] * 4
    assert_same_output(project / "out", reference_output)


def test_changed_input_invalidates_only_dependent_tasks(project):
    def swap_files(first_name, second_name):
        contents = (project / first_name).read_bytes(), (project / second_name).read_bytes()
        (project / first_name).write_bytes(contents[1])
        (project / second_name).write_bytes(contents[0])

    def list_pending_analyses(text, **options):
        """Return the analyses that would run, and cancel the batch before the first one starts."""

        def cancel_before_tasks(step):
            if step.stage == "tasks":
                raise CancelledError

        with pytest.raises(CancelledError):
            run_plan(project, text, progress=cancel_before_tasks, **options)
        tasks = json.loads((project / "out/batch.json").read_text())["tasks"]
        return [task["analysis"] for task in tasks if task["status"] == "unfinished"]

    plan, all_analyses = ONE_MODEL + TCAV + HINT + 'hierarchy = "hierarchy.yaml"\n', ["tcav", "hint"]
    run_plan(project, plan)
    assert list_pending_analyses(plan.replace("0.3", "0.25")) == ["hint"]
    assert list_pending_analyses(plan.replace("examples = 5", "examples = 6")) == ["tcav"]
    assert list_pending_analyses(plan, seed=2) == all_analyses
    assert (
        list_pending_analyses(plan.replace('"tainted.onnx"', '{source = "tainted.onnx", precision = "int8"}'))
        == all_analyses
    )
    assert (
        list_pending_analyses(plan.replace('"tainted.onnx"', '{source = "tainted.onnx", resize = "pad"}'))
        == all_analyses
    )
    for pair, expected in [
        (("tainted.onnx", "clean.onnx"), all_analyses),
        (("scenes/car/car-000.png", "scenes/tree/tree-000.png"), all_analyses),
        (("concepts/car/car-000.png", "concepts/tree/tree-000.png"), ["tcav"]),
    ]:
        swap_files(*pair)
        assert list_pending_analyses(plan) == expected
        swap_files(*pair)
    assert list_pending_analyses(plan) == []
    (project / "hierarchy.yaml").write_text("plant: [tree, flower]\n")
    assert list_pending_analyses(plan) == ["hint"]
    (project / "scenes/car/car-000.png").rename(project / "scenes/tree/car-000.png")
    assert list_pending_analyses(plan) == all_analyses


@pytest.mark.parametrize("pattern", ["results.json", "report.html", "arrays-*"])
def test_corrupt_result_is_recomputed(project, reference_output, pattern):
    shutil.copytree(reference_output, project / "out")
    (file,) = (project / "out/runs/clean/scenes/block2/hint").glob(pattern)
    file.write_bytes(file.read_bytes()[:-20])
    assert list_reused_flags(run_plan(project, PLAN)) == [True, True, True, False]


def test_cancelled_batch_resumes_from_checkpoints(input_directory, reference_output, tmp_path):
    cancel, steps = threading.Event(), []

    def cancel_at_third_class(step):
        if step.subject.startswith("task 3 ") and step.subject.endswith("flower"):
            cancel.set()

    with pytest.raises(CancelledError):
        batch(input_directory / "plan.toml", tmp_path, progress=cancel_at_third_class, cancel=cancel)
    assert "2 are unfinished" in (tmp_path / "report.html").read_text("utf-8")
    assert list_reused_flags(batch(input_directory / "plan.toml", tmp_path, progress=steps.append)) == [
        True,
        True,
        False,
        False,
    ]
    processed_subjects = {step.subject.rpartition(", ")[2] for step in steps if step.stage != "decoding"}
    assert processed_subjects & {"boat", "car", "flower", "tree"} == {"flower", "tree"}
    assert [step.done for step in steps if step.stage == "tasks"] == [2, 3, 4]
    assert_same_output(tmp_path, reference_output)


def test_full_disk_preserves_stored_results(project, reference_output, monkeypatch):
    def write_to_full_disk(path, content):
        if path.suffix == ".npz":
            raise OSError(errno.ENOSPC, "No space left on device")
        write_bytes(path, content)

    write_bytes = Path.write_bytes
    shutil.copytree(reference_output, project / "out")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_to_full_disk)
        with pytest.raises(InputError, match="No space left"):
            run_plan(project, PLAN.replace("0.3", "0.25"))
    assert list_reused_flags(run_plan(project, PLAN)) == [True] * 4


def test_result_is_discarded_if_images_change(project):
    def modify_image(step):
        if step.stage == "Shapley values":
            (project / "scenes/car/car-000.png").write_bytes(b"changed")

    assert "changed while it ran" in run_plan(project, ONE_MODEL + HINT, progress=modify_image).failed[0].message


@pytest.fixture(scope="module")
def failed_batch(input_directory, tmp_path_factory):
    """The output directory and CLI result of a plan with markup in its names, of which only the last task succeeds."""
    project = shutil.copytree(input_directory, tmp_path_factory.mktemp("failures") / "project")
    (project / "odd/<b>giraffe").mkdir(parents=True)
    shutil.copy(project / "scenes/car/car-000.png", project / "odd/<b>giraffe")
    image_sets = '"=odd/../<i>" = "odd"\n"few/../<i>" = "concepts"'
    (project / "plan.toml").write_text(ONE_MODEL.replace('scenes = "scenes"', image_sets) + ACE + TCAV + HINT)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(work._ANALYSES, "tcav", lambda *_, **__: 1 / 0)
        invocation = CliRunner().invoke(app, ["batch", str(project / "plan.toml"), "-o", str(project / "out"), "-q"])
    return project / "out", invocation


def test_failed_tasks_produce_one_error_message(failed_batch):
    _, invocation = failed_batch
    assert (invocation.exit_code, invocation.stdout, invocation.stderr.count("\n")) == (2, "", 1)
    assert "5 of 6 tasks failed" in invocation.stderr


def test_failed_tasks_do_not_stop_later_tasks(failed_batch):
    output_directory, _ = failed_batch
    *_, rejected_task, crashed_task, last_task = json.loads((output_directory / "batch.json").read_text())["tasks"]
    assert "discovery needs 20" in rejected_task["message"]
    assert crashed_task["message"] == "ZeroDivisionError: division by zero"
    assert load(output_directory / last_task["folder"]).hint.concepts


def test_names_are_escaped_in_paths_html_and_csv(failed_batch):
    output_directory, _ = failed_batch
    assert len(json.loads((output_directory / "batch.json").read_text())["tasks"][-1]["folder"].split("/")) == 5
    page = (output_directory / "report.html").read_text("utf-8")
    assert ("&lt;b&gt;giraffe" in page, "<b>" in page, "<i>" in page) == (True, False, False)
    assert "\"'=odd" in (output_directory / "table.csv").read_text("utf-8")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seed = 1", "sead = 1", "Unknown key 'sead'. Did you mean 'seed'"),
        ("seed = 1", "seed = 1.5", "seed = .* is refused"),
        ("seed = 1", "seed = = 1", "not valid TOML.*line 2"),
        ('"cpu"', '"tpu"', "device: Unknown device"),
        ('scenes = "scenes"', "", "'photos' is missing or empty"),
        ('"scenes"', '"gone"', "photos.scenes: There is no directory"),
        ('"scenes"', r'"C:\Users"', "single quotes"),
        ('"clean.onnx"', '"gone.onnx"', "models.clean: There is no directory or file"),
        ('"clean.onnx"', '"hierarchy.yaml"', "models.clean: .* is not an ONNX model"),
        ('"clean.onnx"', '{source = "clean.onnx", scal = 1}', "models.clean: Unknown key 'scal'"),
        ('"clean.onnx"', '{source = "clean.onnx", size = "big"}', "models.clean: `size` must be"),
        ('"clean.onnx"', '{source = "clean.onnx", layers = "blok2"}', "models.clean: .*blok2"),
        ('"clean.onnx"', '{source = "clean.onnx", precision = "fp16"}', "models.clean: The precision on cpu"),
        ("clean =", "Tainted =", "differ only in letter case"),
        ("analyses.hint", "analyses.mine", "analyses.mine: Name it after an analysis"),
        ("analyses.hint", "analyses.tcav", "analyses.tcav: Unknown key 'tolerance'"),
        ("clusters = 4", "clusters = 1", "analyses.ace: The setting clusters = 1"),
        ("clusters = 4", 'classes = ["yacht"]', "analyses.ace on models.tainted: The model has no class"),
        ("tolerance = 0.3", "tolerance = 3", "analyses.hint: The setting tolerance"),
        ("tolerance = 0.3", 'saliency = "magic"', "analyses.hint .*Unknown saliency"),
        ("tolerance = 0.3", 'concepts = "animal"', "analyses.hint on models.tainted: .*animal"),
        ("tolerance = 0.3", 'hierarchy = "gone.yaml"', "analyses.hint: There is no directory or file"),
    ],
)
def test_invalid_plan_is_rejected_before_any_task(input_directory, tmp_path, old, new, message):
    (input_directory / "bad.toml").write_text(PLAN.replace(old, new))
    with pytest.raises(InputError, match=message):
        batch(input_directory / "bad.toml", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_windows_plan_is_equivalent(project, reference_output):
    shutil.copytree(reference_output, project / "out")
    text = "\ufeff" + PLAN.replace('"scenes"', r"'.\scenes\'").replace("\n", "\r\n")
    assert list_reused_flags(run_plan(project, text)) == [True] * 4


@pytest.mark.parametrize("name", ["report.html", "table.csv", "batch.json", "runs/clean/scenes/block2/ace/report.html"])
def test_user_file_is_not_overwritten(input_directory, tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="wasn't written by conceptrt"):
        batch(input_directory / "plan.toml", tmp_path)
    assert [file.read_text() for file in tmp_path.rglob("*") if file.is_file()] == ["mine"]


def test_output_inside_input_directory_is_rejected(input_directory):
    with pytest.raises(InputError, match="which the plan reads"):
        batch(input_directory / "plan.toml", input_directory / "scenes/out")


def test_output_over_single_run_is_rejected(input_directory, reference_output):
    with pytest.raises(InputError, match="wasn't written by conceptrt for a batch"):
        batch(input_directory / "plan.toml", reference_output / "runs/clean/scenes/block2/ace")


def wait_for_checkpoint(future, output_directory):
    """Block until a worker has finished one of a task's four classes."""
    wait_until(lambda: future.done() or any(output_directory.glob(".conceptrt-unfinished/*/checkpoints/*.npz")))


def test_local_results_survive_worker_death(input_directory, reference_output, tmp_path):
    events = []
    with ThreadPoolExecutor(1) as pool:
        options = {"cluster": "local", "workers": 2, "progress": events.append}
        future = pool.submit(batch, input_directory / "plan.toml", tmp_path, **options)
        wait_for_checkpoint(future, tmp_path)
        workers = [psutil.Process(child.pid) for child in multiprocessing.active_children()]
        connections = [connection for worker in workers for connection in worker.net_connections()]
        # With more tasks left than workers, neither is idle.
        workers[0].kill()
        assert len(list(tmp_path.glob("runs/*/*/*/ace"))) < 2
        summary = future.result()
    assert (len(workers), connections) == (2, [])
    assert [task.status for task in summary.tasks] == ["done"] * 4
    assert [event.done for event in events if event.stage == "tasks"] == [0, 1, 2, 3, 4]
    assert_same_output(tmp_path, reference_output)
    assert not multiprocessing.active_children()


def test_cancellation_stops_local_workers(input_directory, tmp_path):
    cancel = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(batch, input_directory / "plan.toml", tmp_path, cluster="local", workers=1, cancel=cancel)
        wait_for_checkpoint(future, tmp_path)
        cancel.set()
        with pytest.raises(CancelledError):
            future.result()
    assert not multiprocessing.active_children()
    assert "are unfinished" in (tmp_path / "report.html").read_text("utf-8")


def run_script_without_dask(project, condition):
    (project / "plan.toml").write_text(ONE_MODEL + HINT)
    (project / "script.py").write_text(SCRIPT_WITHOUT_DASK.format(condition=condition))
    return subprocess.run([sys.executable, "script.py"], cwd=project, capture_output=True, text=True, timeout=600)


def test_guarded_script_runs_local_workers_without_dask(project):
    process = run_script_without_dask(project, '__name__ == "__main__"')
    assert (process.returncode, process.stdout, process.stderr) == (0, "done\n", "")


def test_unguarded_script_error_names_main_guard(project):
    process = run_script_without_dask(project, "True")
    assert (process.returncode, process.stdout) == (1, "")
    assert 'if __name__ == "__main__":' in process.stderr.rpartition("InputError: ")[2]


def test_scheduler_address_requires_dask(input_directory, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unlistening_socket.getsockname()[1]}"
        with pytest.raises(InputError, match="'cluster' extra"):
            batch(input_directory / "plan.toml", tmp_path, cluster=address)


def test_remote_workers_need_no_output_access(input_directory, reference_output, scheduler, tmp_path):
    shutil.copytree(reference_output, tmp_path / "out")
    shutil.rmtree(tmp_path / "out/runs/clean")
    cancel = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        options = {"cluster": scheduler.scheduler_address, "cancel": cancel}
        future = pool.submit(batch, input_directory / "plan.toml", tmp_path / "out", **options)
        wait_until(lambda: future.done() or any((tmp_path / "cache").rglob("*.npz")))
        assert not (tmp_path / "out/.conceptrt-unfinished").exists()
        cancel.set()
        with pytest.raises(CancelledError):
            future.result()
    with Client(scheduler, set_as_default=False) as client:
        wait_until(lambda: not scheduler.workers[0].state.executing)
        assert not batch(input_directory / "plan.toml", tmp_path / "out", cluster=client).failed
    assert_same_output(tmp_path / "out", reference_output)
    assert not any((tmp_path / "cache").rglob("*.npz"))


def test_lost_scheduler_raises_input_error(input_directory, scheduler, tmp_path):
    with dask.config.set({"distributed.comm.timeouts.connect": "2s"}), ThreadPoolExecutor(1) as pool:
        future = pool.submit(
            batch, input_directory / "plan.toml", tmp_path / "out", cluster=scheduler.scheduler_address
        )
        wait_until(lambda: future.done() or scheduler.workers[0].state.executing)
        scheduler.close()
        with pytest.raises(InputError, match="scheduler went away"):
            future.result()


def test_unreachable_scheduler_is_rejected(input_directory, tmp_path):
    with socket.socket() as unlistening_socket, dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        unlistening_socket.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="Can't reach a Dask scheduler"):
            batch(
                input_directory / "plan.toml",
                tmp_path,
                cluster=f"tcp://127.0.0.1:{unlistening_socket.getsockname()[1]}",
            )


def test_private_batch_removes_all_images_and_paths(project, reference_output):
    def find_leaks():
        files = [file for file in output_directory.rglob("*") if file.is_file()]
        secrets = (b"picture/", b"base64,/9j", b"materials", str(project).encode(), b"boat-000")
        return {secret for file in files for secret in secrets if secret in file.read_bytes()}

    output_directory = shutil.copytree(reference_output, project / "out")
    task = output_directory / "runs/clean/scenes/block2/ace"
    for stale_directory in (task / ".saving-abcd1234", output_directory / ".conceptrt-unfinished"):
        shutil.copytree(reference_output / task.relative_to(output_directory), stale_directory)
    assert len(find_leaks()) >= 3
    (project / "list.csv").write_text("path,label\nscenes/boat/boat-000.png,boat\nscenes/car/car-000.png,\n")
    plan = project / "plan.toml"
    plan.write_text(ONE_MODEL.replace("[models]", 'bad = "list.csv"\n[models]') + HINT + TCAV)
    invocation = CliRunner().invoke(app, ["batch", str(plan), "-o", str(output_directory), "--private"])
    assert "car-000.png has no label" in invocation.stderr
    assert [record["status"] for record in json.loads((output_directory / "batch.json").read_text())["tasks"][:2]] == [
        "done"
    ] * 2
    assert not find_leaks()
    assert load(task).findings() == load(reference_output / task.relative_to(output_directory)).findings()
    assert list_reused_flags(batch(plan, output_directory, private=True))[:2] == [True, True]
    assert list_reused_flags(batch(plan, output_directory))[:2] == [False, False]
    assert "scenes/car/car-000.png has no label" in (page := (output_directory / "report.html").read_text())
    assert str(project) not in page
