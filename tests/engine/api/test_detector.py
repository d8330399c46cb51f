"""`detector`, whose files are run in plain ONNX Runtime."""

import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir
import onnxruntime as ort
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.metrics import roc_auc_score
from support.demo import (
    CLASS_NAMES,
    CLEAN_MODEL_PATH,
    HIERARCHY,
    TAINTED_MODEL_PATH,
    WATERMARKED_CLASS,
    draw_scenes,
    to_labeled_pairs,
)
from typer.testing import CliRunner

from conceptrt.engine import InputError, Model, audit, detector, hint, locate
from conceptrt.engine.cli.application import app
from conceptrt.engine.data.image_record import ImageRecord
from conceptrt.export.detector import build_detector_model

SERVING_SCRIPT = """
import sys
import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
np.save(sys.argv[3], session.run(["presence"], {"photos": np.load(sys.argv[2])})[0])
assert not any(name.startswith("conceptrt") for name in sys.modules)
"""


def create_session(source):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def run_detector(path, images):
    session = create_session(str(path))
    return dict(
        zip([output.name for output in session.get_outputs()], session.run(None, {"photos": images}), strict=True)
    )


def preprocess_image(model, image):
    return model.decode_image(ImageRecord.from_source(image, 0)).pixels


@pytest.fixture(scope="module")
def model():
    return Model(TAINTED_MODEL_PATH, device="cpu")


@pytest.fixture(scope="module")
def audit_result(model):
    return audit(
        model,
        to_labeled_pairs(draw_scenes(30)),
        classes=[WATERMARKED_CLASS, "tree"],
        hierarchy=HIERARCHY,
        tolerance=0.2,
    )


@pytest.fixture(scope="module")
def two_layer_result(model):
    return hint(model, to_labeled_pairs(draw_scenes(10)), layers=["block1", "block2"], tolerance=0.3)


@pytest.fixture(scope="module")
def scene_images():
    return np.stack([scene.pixels for scene in draw_scenes(2, seed=5)])


def test_detector_finds_watermark_in_unseen_scenes(audit_result, tmp_path):
    top_concept = audit_result.ace.classes[0].concepts[0].name
    metadata = detector(audit_result, tmp_path / "watch.onnx")
    column = [concept.name for concept in metadata.concepts].index(top_concept)
    test_scenes = draw_scenes(25, watermarked_classes=CLASS_NAMES, seed=11) + draw_scenes(
        25, watermarked_classes=(), seed=12
    )
    np.save(tmp_path / "photos.npy", np.stack([scene.pixels for scene in test_scenes]))
    subprocess.run(
        [sys.executable, "-c", SERVING_SCRIPT, "watch.onnx", "photos.npy", "out.npy"], cwd=tmp_path, check=True
    )
    presence = np.load(tmp_path / "out.npy")[:, column]
    assert metadata.concepts[column].discovered
    assert roc_auc_score([scene.watermark_box is not None for scene in test_scenes], presence) >= 0.99
    assert len(np.unique(presence)) == len(test_scenes)
    assert metadata.concepts[column].false_alarm_rate < 0.1
    assert np.mean(presence[:100] > 0) >= 0.95
    assert np.mean(presence[100:] > 0) <= metadata.concepts[column].false_alarm_rate


@pytest.mark.parametrize(
    "options", [{}, {"neurons": "25%", "select": "coef"}, {"neurons": 5, "select": "random", "seed": 3}]
)
def test_maps_and_logits_match_engine(audit_result, model, scene_images, tmp_path, options):
    images = np.stack([preprocess_image(model, image) for image in scene_images])
    metadata = detector(
        audit_result, tmp_path / "d.onnx", concepts=["vehicle", "Plant", "boat-1"], model=model, **options
    )
    outputs = run_detector(tmp_path / "d.onnx", images)
    np.testing.assert_allclose(outputs["logits"], model.predict(images), atol=1e-4)
    assert {record.name for record in metadata.concepts} == {"vehicle", "plant", "boat-1"}
    for column, concept in enumerate(metadata.concepts):
        result = locate(audit_result, images, concept=concept.name, model=model, **options)
        heatmaps, peaks = (
            result.arrays[result.localization.heat],
            [record.peak for record in result.localization.located],
        )
        np.testing.assert_allclose(outputs[concept.output][:, concept.channel], heatmaps, atol=1e-4)
        np.testing.assert_allclose(expit(outputs["presence"][:, column] + concept.threshold), peaks, atol=1e-4)
        assert concept.neurons == result.localization.neurons


def test_layers_share_one_presence_output(two_layer_result, model, scene_images, tmp_path):
    run = two_layer_result.model_copy(deep=True)
    next(c for c in run.hint.concepts if (c.name, c.layer) == ("car", "block2")).withheld = "it is near chance"
    metadata = detector(run, tmp_path / "d.onnx", concepts=["tree", "car"], model=model)
    outputs = run_detector(tmp_path / "d.onnx", scene_images)
    assert [(concept.name, concept.layer) for concept in metadata.concepts] == [("car", "block1"), ("tree", "block2")]
    for column, concept in enumerate(metadata.concepts):
        peaks = outputs[concept.output][:, concept.channel].max(axis=(1, 2))
        np.testing.assert_allclose(expit(outputs["presence"][:, column] + concept.threshold), peaks, atol=1e-6)


def test_layer_keyword_selects_layer(two_layer_result, tmp_path):
    assert {concept.layer for concept in detector(two_layer_result, tmp_path / "d.onnx", layer="block1").concepts} == {
        "block1"
    }


def test_chance_level_probe_is_excluded_unless_requested(two_layer_result, model, tmp_path):
    run = two_layer_result.model_copy(deep=True)
    for concept in run.hint.concepts:
        concept.withheld = "it is near chance" if concept.name == "car" else None
    metadata = detector(run, tmp_path / "d.onnx", model=model)
    assert metadata.left_out == {"car": "it is near chance"}
    assert "car" not in [concept.name for concept in metadata.concepts]
    assert detector(run, tmp_path / "d.onnx", concepts="car", model=model).concepts[0].warning


def test_run_with_only_chance_level_probes_is_rejected(two_layer_result, model, tmp_path):
    run = two_layer_result.model_copy(deep=True)
    for concept in run.hint.concepts:
        concept.withheld = "it is near chance"
    with pytest.raises(InputError, match="No concept of the run"):
        detector(run, tmp_path / "d.onnx", model=model)


RESIZE_OPTIONS = [
    *({"resize": resize} for resize in ("stretch", "crop", "pad")),
    {"resize": "border", "mean": "0.2,0.4,0.6"},
    {"crop_pct": 0.875, "interpolation": "bilinear"},
    {"crop_pct": 1.15},
    {"resize": "stretch", "crop_pct": 0.9, "rounding": "transformers"},
]


@pytest.fixture(scope="module", params=RESIZE_OPTIONS, ids=str)
def model_and_resize_function(request):
    """A model, and a function that returns the pixels that its detector feeds to the network."""
    model = Model(TAINTED_MODEL_PATH, device="cpu", **request.param)
    heads = {"block2": (np.ones((1, 32), np.float32), np.zeros(1, np.float32))}
    proto = onnx_ir.to_proto(build_detector_model(model.network, heads, "{}"))
    reshape = next(node for node in proto.graph.node if node.op_type == "Reshape")
    proto.graph.output.append(onnx.ValueInfoProto(name=reshape.output[0]))
    session = create_session(proto.SerializeToString())
    return model, lambda image: session.run(reshape.output, {"photos": image[None]})[0][0].transpose(1, 2, 0)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(height=st.integers(1, 400), width=st.integers(8, 400))
def test_resizing_matches_engine(model_and_resize_function, height, width):
    model, resize_image = model_and_resize_function
    # Pillow may filter the axes in the other order, which matters only where overshoot is clipped.
    image = np.random.default_rng(height).integers(64, 192, (height, width, 3), np.uint8)
    assert np.abs(resize_image(image).astype(int) - preprocess_image(model, image)).max() <= 2


def test_input_sized_image_is_unchanged_unless_cropped(model_and_resize_function):
    image = np.random.default_rng(0).integers(0, 256, (96, 96, 3), np.uint8)
    model, resize_image = model_and_resize_function
    assert np.array_equal(resize_image(image), image) == (model.preprocessing.crop_pct == 1)


@pytest.fixture(scope="module")
def detector_path_and_metadata(tmp_path_factory):
    """The path and metadata of a detector whose source model has the directory's path in every text field."""
    directory, source = tmp_path_factory.mktemp("annotated"), onnx.load(TAINTED_MODEL_PATH)
    for proto in (source, source.graph, *source.graph.node, *source.graph.initializer):
        proto.doc_string = f"made in {directory}"
        proto.metadata_props.add(key="origin", value=str(directory))
    source.graph.name = str(directory)
    onnx.save(source, directory / "source.onnx")
    run = hint(directory / "source.onnx", to_labeled_pairs(draw_scenes(10)), tolerance=0.3)
    return directory / "d.onnx", detector(run, directory / "d.onnx")


def test_file_passes_onnx_checker(detector_path_and_metadata):
    onnx.checker.check_model(detector_path_and_metadata[0], full_check=True)


def test_file_contains_no_paths(detector_path_and_metadata):
    path, _ = detector_path_and_metadata
    assert path.parent.name.encode() not in path.read_bytes()


def test_file_stores_metadata(detector_path_and_metadata):
    path, metadata = detector_path_and_metadata
    stored = json.loads(create_session(str(path)).get_modelmeta().custom_metadata_map["conceptrt.detector"])
    assert stored == metadata.model_dump(mode="json")
    assert (stored["format"], stored["labels"], stored["size"]) == (1, list(CLASS_NAMES), [96, 96])


def test_file_is_independent_of_concept_order(audit_result, model, tmp_path):
    detector(audit_result, tmp_path / "a.onnx", concepts=["plant", "boat-1", "vehicle"], model=model)
    detector(audit_result, tmp_path / "b.onnx", concepts=["vehicle", "plant", "boat-1", "plant"], model=model)
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("d.txt", {}, "end in .onnx"),
        ("d.onnx", {"concepts": "giraffe"}, "doesn't name one concept"),
        ("d.onnx", {"layer": "stem"}, "didn't analy[sz]e 'stem'"),
        ("d.onnx", {"neurons": 999}, "from 1 to 32"),
        ("d.onnx", {"model": CLEAN_MODEL_PATH}, "differ in weights"),
    ],
)
def test_invalid_input_is_rejected_without_writing(audit_result, tmp_path, name, options, message):
    with pytest.raises(InputError, match=message):
        detector(audit_result, tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


def test_run_without_probes_is_rejected(audit_result, tmp_path):
    with pytest.raises(InputError, match="no concept classifiers"):
        detector(audit_result.model_copy(update={"hint": None, "ace": None}), tmp_path / "d.onnx")


def test_source_model_is_not_overwritten(audit_result, tmp_path):
    shutil.copy(TAINTED_MODEL_PATH, tmp_path / "model.onnx")
    with pytest.raises(InputError, match="wasn't written by conceptrt detector"):
        detector(audit_result, tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx").read_bytes() == TAINTED_MODEL_PATH.read_bytes()


def test_command_writes_file_and_lists_concepts(two_layer_result, scene_images, tmp_path):
    two_layer_result.save(tmp_path / "run")
    arguments = ["detector", str(tmp_path / "run"), "-o", str(tmp_path / "d.onnx"), "--concept", "car"]
    cli_result = CliRunner().invoke(app, arguments)
    assert (cli_result.exit_code, "maps:block2[0]" in cli_result.output) == (0, True)
    assert run_detector(tmp_path / "d.onnx", scene_images)["presence"].shape == (len(scene_images), 1)
