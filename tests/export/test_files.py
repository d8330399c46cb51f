"""Atomic writes and the cache directory."""

import pytest

from conceptrt.export import atomic_write, get_default_cache_dir


def test_failed_write_preserves_file_and_removes_temporary_file(tmp_path):
    atomic_write(tmp_path / "new" / "file", b"good")
    with pytest.raises(TypeError):
        atomic_write(tmp_path / "new" / "file", None)
    assert [file.read_bytes() for file in (tmp_path / "new").iterdir()] == [b"good"]


def test_cache_directory_is_read_from_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("CONCEPTRT_CACHE", str(tmp_path))
    assert get_default_cache_dir() == tmp_path
