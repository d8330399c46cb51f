"""Torch modules, hub names with user-supplied weights, and the cache. No test needs network access."""

import os
import subprocess
import sys
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file, save_file
from support.architectures import compute_cosine, compute_torch_gradients, randomize_weights
from support.graphs import make_random_images, quantize_model, run_network, to_channels_first
from torch import nn

from conceptrt.export import ModelError, export, load_network
from conceptrt.export.importers import hubs
from conceptrt.export.importers.revisions import fetch_current_revision

TINY_MODEL = "timm:test_resnet"


def normalize_images(images, network):
    preprocessing = network.preprocessing
    return (
        ((images * preprocessing.scale - preprocessing.mean) / preprocessing.std)
        .transpose(0, 3, 1, 2)
        .astype(np.float32)
    )


def assert_matches_module(module, network, layer):
    images, target = make_random_images(2, network.preprocessing.size), [0, 1]
    logits, _, gradient, _ = compute_torch_gradients(module, normalize_images(images, network), layer, target)
    outputs = run_network(network, ["logits", f"gradient:{layer}"], images, target)
    np.testing.assert_allclose(outputs[0], logits, atol=1e-3 * np.abs(logits).max())
    assert compute_cosine(outputs[1], gradient) > 0.999


def create_random_module(*_):
    """Replace `hubs.create_module`. Every call has new weights, so a cache miss changes the hash."""
    return nn.Sequential(nn.Conv2d(3, 2, 1), nn.AdaptiveAvgPool2d(1)), {"size": 4}


@pytest.fixture(scope="module")
def fine_tuned(tmp_path_factory):
    """Return a fine-tuned timm module, the directory with its weights and cached export, and its network."""
    torch.manual_seed(0)
    module = randomize_weights(timm.create_model("test_resnet", num_classes=3), 64)
    directory = tmp_path_factory.mktemp("tuned")
    save_file(module.state_dict(), directory / "tuned.safetensors")
    return module, directory, load_network(TINY_MODEL, cache_dir=directory, weights=directory / "tuned.safetensors")


def test_user_weights_replace_head_and_keep_hub_normalization(fine_tuned):
    module, _, network = fine_tuned
    assert (network.labels, network.synsets) == (("0", "1", "2"), None)
    assert network.preprocessing.mean == module.pretrained_cfg["mean"]
    assert network.preprocessing.unseen_share_of((300, 400)) == 0
    assert network.resolve_layer().name == "layer3"
    assert_matches_module(module, network, "layer3")


def test_cache_hit_equals_fresh_export(fine_tuned):
    _, directory, fresh = fine_tuned
    cached = load_network(fresh.source, cache_dir=directory, **fresh.options)
    assert (cached.sha256, cached.layers) == (fresh.sha256, fresh.layers)
    np.testing.assert_equal(*(vars(network.build_graph(["gradient:layer2"])) for network in (cached, fresh)))


def test_cache_hit_does_not_import_torch(fine_tuned):
    _, directory, fresh = fine_tuned
    script = f"""
import sys
import conceptrt.export as export
assert not {{"numpy", "onnx"}} & set(sys.modules)
network = export.load_network({TINY_MODEL!r}, cache_dir={str(directory)!r}, **{fresh.options!r}, labels=list("abc"))
assert not {{"torch", "onnxruntime"}} & set(sys.modules)
print(network.sha256)
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=directory, capture_output=True, text=True, check=True)
    assert result.stdout.strip() == fresh.sha256


def test_corrupt_cache_entry_is_rebuilt(fine_tuned):
    _, directory, fresh = fine_tuned
    (entry,) = directory.glob("exports/*.onnx")
    original = entry.read_bytes()
    entry.write_bytes(
        original[: len(original) // 2] + bytes([original[len(original) // 2] ^ 1]) + original[len(original) // 2 + 1 :]
    )
    assert load_network(TINY_MODEL, cache_dir=directory, **fresh.options).sha256 == fresh.sha256
    assert entry.read_bytes() == original


def test_cli_export_writes_nothing_to_stderr(fine_tuned, tmp_path):
    _, directory, _ = fine_tuned
    program = "from conceptrt.engine.cli import main; main()"
    arguments = ["export", TINY_MODEL, "--weights", directory / "tuned.safetensors", "-o", tmp_path / "model.onnx"]
    process = subprocess.run(
        [sys.executable, "-P", "-c", program, *arguments],
        capture_output=True,
        text=True,
        env=os.environ | {"CONCEPTRT_CACHE": str(tmp_path)},
    )
    assert (process.returncode, process.stderr) == (0, "")


def test_changed_weights_invalidate_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(hubs, "create_module", create_random_module)
    weights, hashes = tmp_path / "weights", []
    for content in "aab":
        weights.write_text(content)
        hashes.append(load_network(TINY_MODEL, cache_dir=tmp_path, weights=weights).sha256)
    assert hashes[0] == hashes[1] != hashes[2]


def test_unwritable_cache_logs_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(hubs, "create_module", create_random_module)
    (weights := tmp_path / "weights").write_text("a")
    assert load_network(TINY_MODEL, cache_dir=weights, weights=weights).labels == ("0", "1")
    assert "can't be cached" in caplog.text


def test_torchvision_model_loads_user_weights(tmp_path):
    torch.manual_seed(0)
    module = randomize_weights(torchvision.models.squeezenet1_1(num_classes=2), 64)
    torch.save(module.state_dict(), tmp_path / "tuned.pth")
    network = load_network("torchvision:squeezenet1_1", cache_dir=None, weights=tmp_path / "tuned.pth", size=64)
    assert network.preprocessing.std == (0.229, 0.224, 0.225)
    assert_matches_module(module, network, "features.5")


def test_hugging_face_directory_sets_labels_and_preprocessing(tmp_path, capfd):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=32, patch_size=8, id2label={0: "cat", 1: "dog"}, **sizes)
    module = randomize_weights(transformers.ViTForImageClassification(config), 32)
    module.save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}, image_mean=[0.1] * 3).save_pretrained(tmp_path)
    capfd.readouterr()
    network = load_network(tmp_path, cache_dir=None)
    assert capfd.readouterr() == ("", "")
    assert (network.labels, network.preprocessing.mean) == (("cat", "dog"), (0.1, 0.1, 0.1))
    assert network.resolve_layer().grid == (4, 4)
    assert_matches_module(module, network, network.resolve_layer().name)


@pytest.mark.parametrize("family", ["ViT", "Swin", "Beit"])
def test_save_pretrained_weights_load_strictly_as_float32(family, tmp_path):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    if family == "Swin":
        sizes = {"embed_dim": 16, "depths": [1], "num_heads": [2], "window_size": 2}
    create_config = partial(getattr(transformers, f"{family}Config"), image_size=32, patch_size=8, **sizes)
    trained = getattr(transformers, f"{family}ForImageClassification")(create_config(num_labels=5))
    trained.save_pretrained(tmp_path / "tuned")
    create_config(dtype="bfloat16").save_pretrained(tmp_path / "base")
    options = {"weights": str(tmp_path / "tuned" / "model.safetensors")}
    module, _ = hubs.create_module("hf", str(tmp_path / "base"), options)
    torch.testing.assert_close(module.state_dict(), trained.state_dict(), rtol=0, atol=0)
    partial_state = load_file(options["weights"])
    del partial_state["classifier.weight"]
    save_file(partial_state, tmp_path / "headless.safetensors")
    with pytest.raises(ModelError, match=r"1 missing \(classifier.weight\)"):
        hubs.create_module("hf", str(tmp_path / "base"), {"weights": str(tmp_path / "headless.safetensors")})


def test_new_hub_revision_invalidates_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(hubs, "create_module", create_random_module)

    def load_model_hash(remote_revision, local_revision=None):
        def fetch_metadata(*_, **__):
            if remote_revision is None:
                raise OSError("offline")
            return SimpleNamespace(commit_hash=remote_revision)

        cached_path = local_revision and f"/hub/snapshots/{local_revision}/config.json"
        monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", fetch_metadata)
        monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: cached_path)
        return load_network("hf:someone/model", cache_dir=tmp_path).sha256

    first = load_model_hash("abc")
    assert load_model_hash("abc") == load_model_hash(None) == load_model_hash(None, "abc") == first
    assert len({first, load_model_hash("def"), load_model_hash(None, "ghi")}) == 3


@pytest.mark.parametrize("filename", ["pytorch_model.bin", "model.safetensors"])
def test_timm_revision_is_read_from_the_downloaded_weight_file(filename, tmp_path, monkeypatch):
    repository = tmp_path / "models--someone--model"
    for path in (repository / "refs" / "main", repository / "snapshots" / "abc" / filename):
        path.parent.mkdir(parents=True)
        path.write_text("abc")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", Mock(side_effect=OSError("offline")))
    module = SimpleNamespace(pretrained_cfg={"hf_hub_id": "someone/model"})
    repository_file = hubs.get_source_repository("timm", "hf-hub:someone/model", module, {})
    assert repository_file == ("someone/model", filename)
    assert fetch_current_revision(*repository_file) == "abc"


def test_module_that_exports_another_computation_is_rejected():
    class ExportAwareModule(nn.Conv2d):
        def forward(self, x):
            return super().forward(x.flip(1) if torch.compiler.is_exporting() else x).mean((2, 3))

    with pytest.raises(ModelError, match=r"After export to ONNX, .* off torch's"):
        load_network(ExportAwareModule(3, 4, 1), cache_dir=None, size=8)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_module_of_another_float_type_is_verified(dtype):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.GELU(), nn.AdaptiveAvgPool2d(1)).to(dtype)
    assert load_network(module, cache_dir=None, size=8).unverified_reason is None


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("timm:resnet_18", "Did you mean timm:resnet18"),
        ("torchvision:resnet_18", "Did you mean torchvision:resnet18"),
        ("torchvision:resnet18.v9", "has the weights IMAGENET1K_V1"),
        ("resnet18", "There is no model at .*timm:NAME"),
        (3, "not int"),
    ],
)
def test_unknown_source_error_has_hint(source, message):
    with pytest.raises(ModelError, match=message):
        load_network(source, cache_dir=None)


def test_plain_module_is_unmodified_and_has_no_preprocessing(tmp_path, capfd):
    module = nn.Sequential(nn.Conv2d(3, 4, 16, 16), nn.BatchNorm2d(4).eval(), nn.AdaptiveAvgPool2d(1))
    original_state = {key: value.clone() for key, value in module.state_dict().items()}
    network = export(module, tmp_path / "model.onnx", layers=["0"])
    assert capfd.readouterr() == ("", "")
    assert [child.training for child in module.modules()] == [True, True, False, True]
    torch.testing.assert_close(module.state_dict(), original_state)
    assert network.resolve_layer("0").grid == (14, 14)
    with pytest.raises(ModelError, match=r"conceptrt export .*model\.onnx .*--scale"):
        _ = network.preprocessing


def test_failure_at_default_size_suggests_size_option():
    with pytest.raises(ModelError, match=r"fails on an input of shape \[2, 3, 224, 224\].*`size`"):
        load_network(nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(16, 4)), cache_dir=None)


def test_module_output_is_selected_by_name():
    class TwoHeadModule(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Conv2d(1, 5, 3)

        def forward(self, x):
            pooled = self.body(x).relu().mean((2, 3))
            return {"color": pooled[:, :2], "shape": pooled[:, 2:].sigmoid()}

    network = load_network(TwoHeadModule(), cache_dir=None, output="shape", size=(8, 12), scale=1)
    assert (len(network.labels), network.head, network.preprocessing.channels) == (3, "multilabel", "gray")
    assert network.has_rectifiers("body")


@pytest.mark.real
@pytest.mark.parametrize(
    ("source", "layer"),
    [
        ("timm:resnet18.a1_in1k", "layer3"),
        ("timm:inception_v3.tv_in1k", "Mixed_6e"),
        ("timm:convnext_atto.d2_in1k", "stages.2"),
        ("timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k", "blocks.8"),
        ("hf:microsoft/resnet-50", "resnet.encoder.stages.2"),
    ],
)
def test_pretrained_model_has_correct_predictions_and_default_layer(source, layer, data):
    network = load_network(source, cache_dir=None)
    (logits,) = run_network(network, ["logits"], load_zebra_images(data, network.preprocessing.size, 4))
    assert {(network.labels[k], network.synsets[k]) for k in logits.argmax(1)} == {("zebra", "n02391049")}
    assert network.resolve_layer().name == layer


def load_zebra_images(data, size, count):
    files = sorted((data / "classes" / "n02391049").iterdir())[:count]
    return np.stack([np.array(Image.open(file).convert("RGB").resize(size)) for file in files])


@pytest.mark.real
def test_quantized_resnet_gradients_match_float_model(data, tmp_path):
    module = timm.create_model("resnet50.tv_in1k", pretrained=True).eval()
    torch.onnx.export(module, (torch.zeros(1, 3, 224, 224),), tmp_path / "float.onnx", input_names=["x"])
    images, options = load_zebra_images(data, (224, 224), 16), {"scale": "1/255", "mean": 0.45, "std": 0.225}
    feeds = [{"x": (x[None] - 0.45) / 0.225} for x in to_channels_first(images)]
    gradients = [
        run_network(load_network(path, cache_dir=None, **options), ["gradient:layer3"], images, [340] * 16)[0]
        for path in (
            tmp_path / "float.onnx",
            quantize_model(tmp_path / "float.onnx", tmp_path / "int8.onnx", feeds, per_channel=True),
        )
    ]
    assert compute_cosine(*gradients) >= 0.9
