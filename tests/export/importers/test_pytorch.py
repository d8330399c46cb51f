"""Wrapped torch modules, training checkpoints and unsupported file formats."""

import argparse
import collections
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from support.graphs import make_random_images, run_network, to_channels_first
from torch import nn

from conceptrt.export import ModelError, export, load_network
from conceptrt.export.importers.weights import load_weights

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

IMAGES = make_random_images(3, (8, 8))
EXAMPLE = (torch.zeros(1, 3, 8, 8),)


def build_small_module(channel_count=3):
    body = nn.Sequential(nn.Conv2d(channel_count, 4, 3), nn.ReLU())
    return nn.Sequential(body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)).eval()


WRAPPERS = {
    "parallel and compiled": lambda module: torch.compile(nn.DataParallel(module), backend="eager"),
    "parallel submodule": lambda module: nn.Sequential(nn.DataParallel(module[0]), *module[1:]),
    "exported": lambda module: torch.export.export(module, EXAMPLE),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrapped_module_preserves_logits_and_layer_names(wrapper):
    module = build_small_module()
    wrapped = WRAPPERS[wrapper](module)
    original_repr = str(wrapped)
    network = load_network(wrapped, cache_dir=None, size=8, scale="1/255")
    logits, activation = run_network(network, ["logits", "activation:0.1"], IMAGES)
    inputs = torch.tensor(to_channels_first(IMAGES))
    np.testing.assert_allclose(logits, module(inputs).detach(), atol=1e-5)
    np.testing.assert_allclose(activation, module[0](inputs).detach(), atol=1e-5)
    assert str(wrapped) == original_repr


class TwoInputModule(nn.Module):
    def forward(self, images, age):
        return images.mean((2, 3)) * age


@pytest.mark.parametrize(
    ("module", "message"),
    [(build_small_module(4), "takes 4 channels"), (TwoInputModule(), r"needs 2 inputs \(images, age\)")],
)
def test_module_with_unsupported_inputs_is_rejected(module, message):
    with pytest.raises(ModelError, match=message):
        load_network(module, cache_dir=None)


class FileCreator:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_checkpoint_objects_are_skipped_without_execution(tmp_path):
    trained, untrained = build_small_module(), build_small_module()
    extra_objects = {
        "args": argparse.Namespace(rate=0.1, directory=Path("runs")),
        "best": np.float64(0.9),
        "history": collections.defaultdict(list, loss=[np.arange(3)]),
        "hook": FileCreator(tmp_path / "created"),
    }
    torch.save({"model": trained.state_dict(), **extra_objects}, tmp_path / "checkpoint.pt")
    load_weights(untrained, tmp_path / "checkpoint.pt")
    torch.testing.assert_close(untrained.state_dict(), trained.state_dict())
    assert not (tmp_path / "created").exists()


def write_torchscript_archive(path):
    with zipfile.ZipFile(path, "w") as archive:
        for name in ("data.pkl", "code/__torch__.py", "constants.pkl"):
            archive.writestr(f"model/{name}", "")


def write_keras_archive(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("config.json", "{}")
        archive.writestr("model.weights.h5", "")


@pytest.mark.parametrize(
    ("write_file", "message"),
    [
        (write_keras_archive, "is a Keras model.*format='onnx'"),
        (lambda path: path.write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(64)), "is a Keras model"),
        (write_torchscript_archive, "is a TorchScript module.*torch.jit.load"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
    ],
)
def test_unsupported_format_error_has_conversion_hint(write_file, message, tmp_path):
    write_file(tmp_path / "model")
    with pytest.raises(ModelError, match=message):
        load_network(tmp_path / "model", cache_dir=None)
    with pytest.raises(ModelError, match=message):
        load_weights(build_small_module(), tmp_path / "model")


class AttentionPool(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.query = nn.Conv2d(3, 8, 4, 4), nn.Parameter(torch.randn(1, 1, 8))
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x):
        tokens = self.patches(x).flatten(2).transpose(1, 2)
        return self.attention(self.query.repeat(x.shape[0], 1, 1), tokens, tokens)[0][:, 0]


def test_attention_pooling_matches_torch(tmp_path):
    module = AttentionPool().eval()
    network = export(module, tmp_path / "model.onnx", cache_dir=None, size=8, scale="1/255")
    (logits,) = run_network(network, ["logits"], IMAGES)
    np.testing.assert_allclose(logits, module(torch.tensor(to_channels_first(IMAGES))).detach(), atol=1e-5)
