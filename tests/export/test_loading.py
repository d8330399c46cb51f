"""The output file of `export`."""

import pytest
from support.graphs import build_small_cnn, save_model

from conceptrt.export import InputError, ModelError, export


def test_invalid_output_path_is_rejected(tmp_path):
    source = save_model(build_small_cnn(), tmp_path)
    unrelated_file = save_model(build_small_cnn(), tmp_path, "other.onnx")
    original_bytes = source.read_bytes()
    for target, message in (
        (source, "is the source"),
        (tmp_path / "w.pt", "end in .onnx"),
        (tmp_path, "directory"),
        (unrelated_file, "wasn't written by conceptrt export"),
    ):
        with pytest.raises(InputError, match=message):
            export(source, target)
    assert source.read_bytes() == unrelated_file.read_bytes() == original_bytes


def test_failed_export_preserves_existing_file(tmp_path):
    source, target = save_model(build_small_cnn(), tmp_path), tmp_path / "out.onnx"
    export(source, target)
    original_bytes = target.read_bytes()
    with pytest.raises(ModelError):
        export(source, target, layers=["missing"])
    assert target.read_bytes() == original_bytes
