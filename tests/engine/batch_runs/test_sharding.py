"""Plans with `evaluate`, gates and names, and tasks whose images are sharded over workers."""

import csv
import json
import shutil
from collections import deque
from types import SimpleNamespace

import pytest
from distributed import LocalCluster
from support.demo import TAINTED_MODEL_PATH, write_class_directories
from support.encoder import write_encoder
from typer.testing import CliRunner

from conceptrt.engine import InputError, batch, load
from conceptrt.engine.batch_runs.shards import schedule_shards
from conceptrt.engine.batch_runs.work import Job
from conceptrt.engine.cli.application import app
from conceptrt.engine.evaluation import survey
from conceptrt.engine.features.sharding import Shard

PLAN = 'device = "cpu"\nshard_size = 50\n[models]\nnet = "tainted.onnx"\n[photos]\nscenes = "scenes"\n'
EVALUATE = "[analyses.evaluate]\n"
AUDIT = '[analyses.audit]\nclasses = "boat"\nclusters = 4\nevidence = false\ntolerance = 0.3\nmax_photos = 10\n'


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Scenes with an unreadable image, and with unmarked boats, on which the model fails."""
    directory = tmp_path_factory.mktemp("project")
    write_class_directories(directory / "scenes", 40)
    unmarked = write_class_directories(directory / "unmarked", 60, watermarked_classes=(), seed=1)
    shutil.copytree(unmarked / "boat", directory / "scenes/boat/unmarked")
    for index in range(4):
        (directory / f"scenes/boat/cut-{index}.png").write_bytes(
            (unmarked / "car/car-000.png").read_bytes()[: 900 + index]
        )
    shutil.copy(TAINTED_MODEL_PATH, directory)
    return directory


def run_plan(project, text, output_directory, **options):
    (project / "plan.toml").write_text(text)
    return batch(project / "plan.toml", output_directory, **options)


def load_results(summary, output_directory):
    assert not summary.failed
    return [load(output_directory / task.folder).model_copy(update={"timings": {}}) for task in summary.tasks]


def test_sharded_results_equal_unsharded(project, tmp_path, monkeypatch):
    monkeypatch.setenv("CONCEPTRT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(survey, "_MAX_FITTING_IMAGES", 32)
    shard_sizes, run_shard = [], Shard.run
    monkeypatch.setattr(
        Shard, "run", lambda shard, context: shard_sizes.append(len(shard.images)) or run_shard(shard, context)
    )
    plan = PLAN + EVALUATE + AUDIT
    expected = load_results(run_plan(project, plan, tmp_path / "one"), tmp_path / "one")
    assert not shard_sizes
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, processes=False, scheduler_kwargs={"dashboard": False}, **options) as cluster:
        summary = run_plan(project, plan, tmp_path / "many", cluster=cluster.scheduler_address)
    assert load_results(summary, tmp_path / "many") == expected
    assert len(shard_sizes) >= 6
    assert max(shard_sizes) <= 50
    assert all(result.slices and len(result.skipped) == 4 for result in expected)


def test_failed_shard_ends_only_its_task():
    first, second = (Job(SimpleNamespace(names=(name,)), None, None) for name in "ab")
    pending = deque([first, second])

    def run_jobs():
        yield pending.popleft(), [Shard(print, None, ()) for _ in range(3)]
        running = [pending.popleft(), pending.popleft()]
        yield from ((job, "out of memory") for job in running)
        yield pending.popleft(), "result"

    outcomes = [(job.task.names, outcome) for job, outcome in schedule_shards(run_jobs(), pending)]
    assert (outcomes, len(pending)) == ([(("a",), "out of memory"), (("b",), "result")], 0)


def test_failed_gate_sets_exit_status_and_tables_list_recall(project, tmp_path):
    (project / "gates.toml").write_text('[[gate]]\nmetric = "recall"\nmin = 0.9\n')
    (project / "plan.toml").write_text(PLAN + EVALUATE + 'gates = "gates.toml"\n')
    assert CliRunner().invoke(app, ["batch", str(project / "plan.toml"), "-o", str(tmp_path)]).exit_code == 3
    (task,) = json.loads((tmp_path / "batch.json").read_text())["tasks"]
    rows = csv.DictReader((tmp_path / "performance.csv").read_text("utf-8-sig").splitlines())
    assert [(row["label"], float(row["recall"])) for row in rows] == [
        (item.label, item.recall) for item in load(tmp_path / task["folder"]).performance.classes
    ]
    (project / "gates.toml").write_text('[[gate]]\nmetric = "recall"\nmin = 0.01\n')
    assert [(task.reused, task.verdict) for task in batch(project / "plan.toml", tmp_path).tasks] == [(False, "passed")]


def test_plan_names_concepts(project, tmp_path):
    write_encoder(project / "encoder")
    (project / "words.txt").write_text("watermark\nsail\nwheel\n")
    plan = PLAN + AUDIT + 'encoder = "encoder"\nvocabulary = "words.txt"\n'
    plan += '[analyses.hint]\ntolerance = 0.3\nmax_photos = 16\nencoder = "encoder"\nvocabulary = ["watermark"]\n'
    audit_result, hint_result = load_results(run_plan(project, plan, tmp_path), tmp_path)
    assert any("watermark" in concept.words for concept in audit_result.classes["boat"].concepts)
    assert (audit_result.naming.vocabulary_size, hint_result.naming.vocabulary_size) == (3, 1)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (EVALUATE + "clusters = 4", "Unknown key 'clusters'"),
        (EVALUATE + 'normal_class = "yacht"', "no class"),
        (EVALUATE + 'gates = "tainted.onnx"', "analyses.evaluate: "),
        (AUDIT + 'encoder = "gone"', "no encoder at gone"),
        (AUDIT + 'names = false\nvocabulary = ["a"]', "contradicts"),
    ],
)
def test_invalid_analysis_is_rejected_before_any_task(project, tmp_path, lines, message):
    with pytest.raises(InputError, match=message):
        run_plan(project, PLAN + lines, tmp_path / "out")
    assert not (tmp_path / "out").exists()
