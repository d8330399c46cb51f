"""Device selection, with a mock driver."""

import logging

import pytest

from conceptrt.engine import DeviceError, InputError
from conceptrt.engine.runtime import device
from conceptrt.engine.runtime.device import CPU, Device, resolve_device
from conceptrt.engine.runtime.ops.cuda_probe import run_cuda_probe


def raise_missing_cudnn(_):
    raise RuntimeError("libcudnn.so.9: cannot open shared object file")


@pytest.mark.parametrize(("name", "expected"), [("auto", Device(0)), ("CUDA:1", Device(1)), ("cpu", CPU)])
def test_device_name_resolves_with_working_gpus(mock_driver, name, expected):
    mock_driver(2)
    assert resolve_device(name) == expected


def test_device_formats_as_its_name():
    assert [str(CPU), str(Device(0)), str(Device(1))] == ["cpu", "cuda:0", "cuda:1"]


def test_unknown_device_name_raises():
    with pytest.raises(InputError, match="cuda:N"):
        resolve_device("gpu")


@pytest.mark.parametrize(
    ("gpu_count", "name", "cause"), [(0, "cuda", "no NVIDIA driver"), (1, "cuda:1", "1 GPU"), (1, "cuda", "libcudnn")]
)
def test_explicit_cuda_raises_with_the_cause(mock_driver, gpu_count, name, cause):
    mock_driver(gpu_count, probe=raise_missing_cudnn)
    with pytest.raises(DeviceError, match=cause):
        resolve_device(name)


def test_auto_warns_about_an_unusable_gpu(mock_driver, caplog):
    mock_driver(1, probe=raise_missing_cudnn)
    with caplog.at_level(logging.WARNING):
        assert resolve_device("auto") == CPU
    assert "libcudnn" in caplog.text


def test_conflicting_wheels_are_reported_with_a_fix(mock_driver, monkeypatch):
    mock_driver(1, providers=["CPUExecutionProvider"])
    monkeypatch.setattr(device, "_is_installed", lambda _: True)
    with pytest.raises(DeviceError, match=r"both installed.*pip uninstall"):
        resolve_device("cuda")


def test_cuda_is_rejected_on_an_old_runtime(mock_driver, monkeypatch):
    mock_driver(1)
    monkeypatch.setattr(device.ort, "__version__", "1.25.1")
    with pytest.raises(DeviceError, match=r"1\.27 or later"):
        resolve_device("cuda")


def test_probe_detects_cpu_fallback(monkeypatch):
    monkeypatch.setattr(device.ort, "preload_dlls", lambda: print("Failed to load libcublas"))
    with pytest.raises(RuntimeError, match="libcublas"):
        run_cuda_probe(CPU.list_providers())
