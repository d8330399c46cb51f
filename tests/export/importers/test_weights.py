"""Loading checkpoints into a module."""

from argparse import Namespace

import pytest
import timm
import torch
from torch import nn

from conceptrt.export import ModelError
from conceptrt.export.importers.hubs import create_module
from conceptrt.export.importers.weights import load_weights


def build_small_module(class_count=4):
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, class_count))


@pytest.mark.parametrize("prefix", ["", "module.", "model._orig_mod."])
@pytest.mark.parametrize("wrapper", [None, "state_dict", "model"])
def test_checkpoints_are_unwrapped(prefix, wrapper, tmp_path):
    trained, untrained = build_small_module(7), build_small_module()
    state = {prefix + key: value for key, value in trained.state_dict().items()}
    torch.save({wrapper: state, "epoch": 3} if wrapper else state, tmp_path / "checkpoint.pt")
    assert load_weights(untrained, tmp_path / "checkpoint.pt")
    torch.testing.assert_close(untrained.state_dict(), trained.state_dict())


@pytest.mark.parametrize(
    "keys", [("state_dict", "state_dict_ema"), ("model", "model_ema"), ("model_ema", "state_dict_ema", "state_dict")]
)
def test_timm_checkpoint_gives_the_weights_that_timm_loads(keys, tmp_path):
    torch.save({key: timm.create_model("test_vit").state_dict() for key in keys}, tmp_path / "last.pth.tar")
    expected, actual = (
        timm.create_model("test_vit", checkpoint_path=tmp_path / "last.pth.tar"),
        timm.create_model("test_vit"),
    )
    load_weights(actual, tmp_path / "last.pth.tar")
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_timm_training_arguments_set_the_preprocessing(tmp_path):
    state = timm.create_model("test_vit", img_size=64).state_dict()
    arguments = Namespace(mean=[0.1, 0.2, 0.3], std=None, img_size=64, input_size=None)
    torch.save({"arch": "test_vit", "state_dict": state, "version": 2, "args": arguments}, tmp_path / "last.pth.tar")
    module, options = create_module("timm", "test_vit", {"weights": tmp_path / "last.pth.tar"})
    assert (options["mean"], options["size"]) == ([0.1, 0.2, 0.3], [64, 64])
    assert tuple(options["std"]) == module.pretrained_cfg["std"]


def add_prefix(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize(
    ("build_checkpoint", "locations"),
    [
        (lambda a, b: {"model": a, "model_ema": add_prefix("module.", b)}, "'model' and 'model_ema.module'"),
        (lambda a, b: {"model": a, "ema": {"decay": 0.9, "shadow": b}}, "'model' and 'ema.shadow'"),
        (lambda a, b: add_prefix("student.", a) | add_prefix("teacher.", b), "'student' and 'teacher'"),
    ],
)
def test_several_versions_of_the_weights_are_rejected_unless_equal(build_checkpoint, locations, tmp_path):
    first, second, module = build_small_module().state_dict(), build_small_module().state_dict(), build_small_module()
    torch.save(build_checkpoint(first, second), tmp_path / "different.pt")
    with pytest.raises(ModelError, match=f"several versions of the weights, at {locations}"):
        load_weights(module, tmp_path / "different.pt")
    torch.save(build_checkpoint(first, {key: value.clone() for key, value in first.items()}), tmp_path / "equal.pt")
    load_weights(module, tmp_path / "equal.pt")
    torch.testing.assert_close(module.state_dict(), first)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (build_small_module(), "Pickled objects are never loaded"),
        ({"epoch": 3}, "holds no state dict"),
        (build_small_module()[:2].state_dict(), r"2 missing \(3.weight, 3.bias\)"),
        (build_small_module().append(nn.Linear(4, 2)).state_dict(), "2 not in the architecture"),
        (build_small_module().state_dict() | {"0.weight": torch.zeros(4, 3, 5, 5)}, r"1 of another shape \(0.weight\)"),
    ],
)
def test_invalid_checkpoint_is_rejected(content, message, tmp_path):
    torch.save(content, tmp_path / "checkpoint.pt")
    with pytest.raises(ModelError, match=message):
        load_weights(build_small_module(), tmp_path / "checkpoint.pt")
