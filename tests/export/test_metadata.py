"""Validation of the metadata in an exported file."""

import json

import onnx
import pytest
from support.graphs import build_small_cnn, load_test_network, save_model

from conceptrt.export import ModelError, export


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format": 99}, "newer conceptrt"), ({"layers": 3}, "damaged"), ({"options": {"labels": "a.txt"}}, "damaged")],
)
def test_newer_or_corrupt_metadata_is_rejected(change, message, tmp_path):
    model = onnx.load(export(save_model(build_small_cnn(), tmp_path), tmp_path / "out.onnx").source)
    (entry,) = model.metadata_props
    entry.value = json.dumps(json.loads(entry.value) | change)
    with pytest.raises(ModelError, match=message):
        load_test_network(model, tmp_path)
