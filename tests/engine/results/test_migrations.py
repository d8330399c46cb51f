"""The upgrade of format 1. A test that needs another stored value edits a copy of a sample."""

import json
from pathlib import Path

import numpy as np
import pytest

from conceptrt.engine import InputError, Model, load
from conceptrt.engine.concepts.clustering import compute_channel_weights
from conceptrt.engine.pipeline.run_loading import load_model
from conceptrt.engine.results.archive import compute_digest, pack_attachments, unpack_attachments
from conceptrt.engine.results.migrations import migrate_result
from conceptrt.engine.targets import SoftmaxTarget

SAMPLE_0_1 = Path(__file__).parents[2] / "stored/format-1"
SAMPLE_0_3 = SAMPLE_0_1.with_name("format-1-0.3.0")


class CustomTarget(SoftmaxTarget):
    pass


def read_run(sample_directory):
    """Return the unmigrated fields and arrays of a sample's run."""
    fields = json.loads((sample_directory / "run/results.json").read_text())
    return fields, unpack_attachments((sample_directory / "run" / fields["arrays_file"]).read_bytes())[0]


def write_run(directory, fields, arrays):
    content = pack_attachments(arrays, {})
    archive_name = f"arrays-{compute_digest(content)[:12]}.npz"
    (directory / archive_name).write_bytes(content)
    (directory / "results.json").write_text(json.dumps(fields | {"arrays_file": archive_name}))
    return directory


@pytest.mark.parametrize(("sample_directory", "method"), [(SAMPLE_0_1, "ace"), (SAMPLE_0_3, "regions")])
def test_discovery_settings_become_explicit(sample_directory, method):
    settings = load(sample_directory / "run").provenance.settings["ace"]
    assert (settings["method"], settings["full"]) == (method, True)


def test_migrated_identity_equals_model_identity():
    identity = Model(SAMPLE_0_3 / "model.onnx").identity
    del identity["preprocessing"]
    assert load(SAMPLE_0_3 / "run").provenance.model_identity == identity


@pytest.mark.parametrize("sample_directory", [SAMPLE_0_1, SAMPLE_0_3])
def test_custom_target_is_rejected(sample_directory):
    model = Model(sample_directory / "model.onnx", target_type=CustomTarget)
    with pytest.raises(InputError, match="differ in target"):
        load_model(load(sample_directory / "run"), model, {})


@pytest.mark.parametrize(("options", "expected"), [({}, "stretch"), ({"window": [0, 4095]}, (0, 4095))])
def test_window_is_restored(tmp_path, options, expected):
    fields, arrays = read_run(SAMPLE_0_1)
    fields["provenance"]["model_options"] = options
    result = load(write_run(tmp_path, fields, arrays))
    assert load_model(result, SAMPLE_0_1 / "model.onnx", {}).window == expected
    assert load_model(result.without_photos(), SAMPLE_0_1 / "model.onnx", {}).window == expected


def test_bank_weights_damp_an_outlier_channel():
    fields, arrays = read_run(SAMPLE_0_1)
    class_fields = fields["ace"]["classes"][0]
    centroids = [arrays[concept["examples"]["centre"]] for concept in class_fields["concepts"]]
    centroids[0][3] = 1e4
    migrate_result(fields, arrays)
    weights = arrays[f"{class_fields['bank']}/weights"]
    assert np.flatnonzero(weights < 1).tolist() == [3]
    np.testing.assert_array_equal(weights, compute_channel_weights(np.array(centroids)), strict=True)


def test_run_saved_again_by_0_3_migrates_like_the_original(tmp_path):
    fields, arrays = read_run(SAMPLE_0_1)
    fields["provenance"]["model_identity"] = {}
    fields["ace"]["classes"][0] |= {"method": "ace", "bank": None}
    assert load(write_run(tmp_path, fields, arrays)).model_dump() == load(SAMPLE_0_1 / "run").model_dump()


@pytest.mark.parametrize("sample_directory", [SAMPLE_0_1, SAMPLE_0_3])
def test_run_without_attachments_loads_and_gains_none(sample_directory, tmp_path):
    result = load(write_run(tmp_path, read_run(sample_directory)[0], {}))
    assert result.arrays == {}
    assert result.findings() == load(sample_directory / "run").findings()
    assert "boat-1" in result.to_html()


def test_verdict_before_shares_is_attributed_to_removal(tmp_path):
    fields, arrays = read_run(SAMPLE_0_1)
    fields["ace"]["classes"][0]["concepts"][0]["significant"] = True
    sentence = load(write_run(tmp_path, fields, arrays)).findings()[0]
    assert sentence == "For boat, the model relies on boat-1, by TCAV and by removal."


def test_localization_gets_uniform_geometry():
    fields, arrays = read_run(SAMPLE_0_1)
    fields["localization"] = {"heat": "heat"}
    migrate_result(fields, arrays | {"heat": np.zeros((1, 2, 4))})
    assert fields["localization"]["cells"] == {"first": [0.25, 0.125], "step": [0.5, 0.25]}


@pytest.mark.parametrize(("is_mistake", "expected"), [(None, True), (True, False)])
def test_explanation_before_0_3_is_marked_as_resized(is_mistake, expected):
    fields, arrays = read_run(SAMPLE_0_1)
    fields["ace"]["mistakes"] = [{"is_mistake": is_mistake}]
    migrate_result(fields, arrays)
    assert fields["ace"]["mistakes"][0]["picture_is_resized"] is expected


def test_damaged_format_1_is_rejected(tmp_path):
    fields, arrays = read_run(SAMPLE_0_1)
    del fields["provenance"]["model_options"]
    with pytest.raises(InputError, match=r"damaged.*model_options"):
        load(write_run(tmp_path, fields, arrays))
