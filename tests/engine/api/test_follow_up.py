"""A run on an image table: its provenance, its report, and the follow-up commands that reuse it."""

import hashlib
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from support.demo import CLEAN_MODEL_PATH, TAINTED_MODEL_PATH, draw_scenes, write_class_directories
from support.dicom import encode_dicom
from support.graphs import parse_model, save_model
from support.runs import dump_findings
from typer.testing import CliRunner

from conceptrt.engine import (
    InputError,
    Model,
    PhotoTable,
    Result,
    ace,
    batch,
    compare,
    detector,
    explain,
    hint,
    load,
    locate,
)
from conceptrt.engine.cli.application import app
from conceptrt.engine.context import image_loader
from conceptrt.engine.context.pipeline_context import PipelineContext
from conceptrt.engine.pipeline.run_loading import load_model

SAMPLE_DIRECTORY = Path(__file__).parents[2] / "stored/format-1"
COLUMNS = {"path_column": "scan", "label_column": "dx", "group_column": "lesion"}
FAST_HINT_OPTIONS = {"tolerance": 0.3, "max_photos": 40, "concepts": "boat"}


@pytest.fixture(scope="module")
def project_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("secret-project")
    files = sorted(write_class_directories(directory / "images").rglob("*.png"))
    rows = [f"L{index // 2},{file.stem},{file.parent.name}" for index, file in enumerate(files)]
    (directory / "meta.csv").write_text("\n".join(["lesion,scan,dx", *rows, "L999,gone.png,boat"]))
    shutil.copy(TAINTED_MODEL_PATH, directory / "model.onnx")
    return directory


@pytest.fixture(scope="module")
def source_result(project_directory):
    options = [f"--{key.replace('_', '-')}={value}" for key, value in COLUMNS.items()]
    arguments = [
        "audit",
        project_directory / "model.onnx",
        project_directory / "meta.csv",
        "-o",
        project_directory / "secret-run",
        "--class=boat",
        "--full",
    ]
    invocation = CliRunner().invoke(
        app, [*map(str, arguments), *options, f"--photo-folder={project_directory / 'images'}"]
    )
    assert invocation.exit_code == 0, invocation.output
    return load(project_directory / "secret-run")


def test_report_lists_table_columns(source_result):
    assert "images: scan; labels: dx; groups: lesion" in source_result.to_html()


def test_report_shortens_absolute_paths(source_result, project_directory):
    page = source_result.to_html()
    assert all(text in page for text in ("<td>images/gone.png", "photos_path: meta.csv", "<td>model.onnx"))
    assert "secret-project" not in page
    assert source_result.provenance.settings["photos_path"] == str(project_directory / "meta.csv")


def test_follow_up_reuses_recorded_columns(source_result, project_directory):
    located = locate(source_result, project_directory / "meta.csv", concept="boat")
    assert len(located.localization.located) == len(list(project_directory.rglob("*.png")))
    clean_result = hint(
        CLEAN_MODEL_PATH,
        PhotoTable(project_directory / "meta.csv", photo_folder=project_directory / "images", **COLUMNS),
        **FAST_HINT_OPTIONS,
    )
    compared = compare([project_directory / "secret-run", clean_result])
    assert any(effect.rescored for row in compared.comparison.effects for effect in row.effects)
    explained = explain(source_result, project_directory / "images/boat/boat-000.png")
    assert "secret-project" not in located.to_html() + compared.to_html() + explained.to_html()


def test_batch_plan_sets_table_columns(project_directory, tmp_path):
    keys = "".join(f'{key} = "{value}"\n' for key, value in COLUMNS.items())
    (project_directory / "plan.toml").write_text(
        f'[models]\nm = "model.onnx"\n[photos.p]\nsource = "meta.csv"\nphoto_folder = "images"\n{keys}'
        "[analyses.hint]\ntolerance = 0.3\nmax_photos = 40\n"
    )
    (task,) = batch(project_directory / "plan.toml", tmp_path).tasks
    assert COLUMNS.items() <= load(tmp_path / task.folder).provenance.settings["photo_table"].items()


def test_private_comparison_redacts_directory_names_used_by_gates(source_result, project_directory, tmp_path):
    source_result.save(tmp_path / "secret-twin")
    gate = '[[gate]]\nmetric = "f1"\nconcept = "boat"\nrun = "Secret-Twin"\nmin = 0.1\n'
    (tmp_path / "gates.toml").write_text(gate)
    arguments = [project_directory / "secret-run", tmp_path / "secret-twin", "--gates", tmp_path / "gates.toml"]
    invocation = CliRunner().invoke(app, ["compare", *map(str, arguments), "-o", str(tmp_path / "out"), "--private"])
    assert (invocation.exit_code, load(tmp_path / "out").comparison.verdict) == (0, "passed")
    assert not any(b"secret-" in file.read_bytes().lower() for file in (tmp_path / "out").iterdir())


@pytest.mark.parametrize(
    ("options", "difference"),
    [
        ({"scale": "1/128"}, "preprocessing"),
        ({"resize": "pad"}, "preprocessing"),
        ({"labels": ["car", "boat", "flower", "tree"]}, "labels"),
        ({"head": "multilabel"}, "head"),
        ({"window": "0,99"}, "window"),
    ],
)
def test_model_with_other_options_is_rejected(source_result, project_directory, tmp_path, options, difference):
    model, image_path = Model(TAINTED_MODEL_PATH, **options), project_directory / "images/boat/boat-000.png"
    for follow_up in (
        lambda: locate(source_result, image_path, concept="boat", model=model),
        lambda: explain(source_result, image_path, model=model),
        lambda: detector(source_result, tmp_path / "d.onnx", model=model),
        lambda: load_model(load(SAMPLE_DIRECTORY / "run"), Model(SAMPLE_DIRECTORY / "model.onnx", **options), {}),
    ):
        with pytest.raises(InputError, match=f"differ in {difference}"):
            follow_up()


def test_load_model_restores_recorded_window(source_result):
    assert load_model(source_result, None, {}).window == "declared"
    for model in (SAMPLE_DIRECTORY / "model.onnx", default_model := Model(SAMPLE_DIRECTORY / "model.onnx")):
        assert load_model(load(SAMPLE_DIRECTORY / "run"), model, {}).window == "stretch"
    assert default_model.window == "declared"


def test_underexposed_images_require_window():
    scenes = draw_scenes(12)
    images = [
        (cv2.imencode(".png", scene.pixels[..., ::-1] * np.uint16(16))[1].tobytes(), scene.class_name)
        for scene in scenes
    ]
    with pytest.raises(InputError, match="`window"):
        hint(TAINTED_MODEL_PATH, images, **FAST_HINT_OPTIONS)
    assert hint(Model(TAINTED_MODEL_PATH, window="0,4080"), images, **FAST_HINT_OPTIONS).hint.concepts[0].f1 > 0.5


def test_sample_is_independent_of_input_order(monkeypatch):
    monkeypatch.setattr(image_loader, "_MAX_CANDIDATE_COUNT", 8)
    images = [(scene.pixels, scene.class_name, index // 2) for index, scene in enumerate(draw_scenes(30))]
    images += [(pixels, label, "a copy") for pixels, label, _ in images[::3]]
    options = FAST_HINT_OPTIONS | {"max_photos": 16}
    assert dump_findings(hint(TAINTED_MODEL_PATH, images, **options)) == dump_findings(
        hint(TAINTED_MODEL_PATH, images[::-1], **options)
    )


@pytest.fixture(scope="module")
def dicom_run_directory(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("dicom")
    (tmp_path / "scans").mkdir()
    for index, scene in enumerate(draw_scenes(30)):
        # The tags have characters outside base64, so no embedded image can contain one by chance.
        content = encode_dicom(scene.pixels, "RGB", 8, PatientID=f"Doe-{index // 2}", PatientName="Doe^Jane")
        (tmp_path / f"scans/{index}.dcm").write_bytes(content)
    model = Model(TAINTED_MODEL_PATH, crop_pct=0.95)
    result = ace(model, tmp_path / "scans", classes="boat", cache_dir=tmp_path / "out")
    return result.save(tmp_path / "out").parent


@pytest.fixture(scope="module")
def dicom_page(dicom_run_directory):
    return (dicom_run_directory / "report.html").read_text(encoding="utf-8").partition("<script>")[0]


def test_dicom_tags_are_not_stored(dicom_run_directory, dicom_page):
    stored = "".join([(dicom_run_directory / "results.json").read_text(), *load(dicom_run_directory).arrays])
    assert not any(tag in stored + dicom_page for tag in ("Doe-", "Doe^", hashlib.sha256(b"Doe-1").hexdigest()[:12]))


def test_report_of_unlabeled_images_claims_no_accuracy(dicom_run_directory, dicom_page):
    assert load(dicom_run_directory).evidence is not None
    assert not any(claim in dicom_page for claim in ("is right", "<th>Accuracy", '"accuracy"', ", accuracy"))


def test_report_states_cropped_fraction(dicom_page):
    assert "never sees the outer 10% of a 4:3 image" in dicom_page


def test_findings_warn_of_partial_ensemble_coverage(tmp_path):
    members = "".join(
        f"""c{n} = Conv<strides=[8,8]>(x, w{n})
        r{n} = Relu(c{n})
        g{n} = GlobalAveragePool(r{n})
        z{n} = Flatten(g{n})
        p{n} = Softmax(z{n})
        """
        for n in range(2)
    )
    weights = {f"w{n}": np.random.default_rng(n).normal(0, 0.1, (3, 3, 8, 8)).astype("f4") for n in range(2)}
    graph = parse_model(f"pair (float[N,3,32,32] x) => (float[N,3] y) {{ {members} y = Mean(p0, p1) }}", **weights)
    context = PipelineContext("test", Model(save_model(graph, tmp_path), scale="1/255"), {})
    context.resolve_and_verify_layers("r0")
    assert "ensemble" in Result(**context.build_result_fields()).findings()[0]
