"""A hub model's images are resized and cropped as in the hub's pipeline."""

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image

from conceptrt.engine import Model
from conceptrt.engine.data.resizing import resize_to_input
from conceptrt.export import ModelError, Preprocessing, load_network
from conceptrt.export.importers import hubs
from conceptrt.export.importers.pipelines import fit_options
from conceptrt.export.importers.processors import load_processor_options
from conceptrt.export.importers.pytorch import get_timm_resize_options
from conceptrt.export.options import check_options
from conceptrt.export.preprocessing import InputFormat

# The crop offsets include whole pixels, and half pixels that round up and down.
SHAPES = [(375, 500), (500, 333), (213, 320), (301, 304), (300, 302), (97, 131), (224, 224)]


def assert_preprocessing_matches(pipeline, options, shapes=SHAPES):
    """Compare `options` with `pipeline`, which maps a PIL image to a CHW tensor. Noise reveals a 1-pixel shift."""
    options = check_options(options)
    preprocessing = Preprocessing.from_options(InputFormat("NCHW", 3, tuple(options["size"]), None), options)
    for shape in shapes:
        image = Image.fromarray(np.random.default_rng(0).integers(64, 192, (*shape, 3), np.uint8))
        expected = (
            np.asarray(pipeline(image)).transpose(1, 2, 0) * preprocessing.std + preprocessing.mean
        ) / preprocessing.scale
        pixels = resize_to_input(image, shape, preprocessing)[0][..., :: -1 if preprocessing.channels == "bgr" else 1]
        assert np.abs(pixels - expected).max() < 2.1, shape


@pytest.mark.parametrize(
    "config",
    [
        {"crop_pct": 0.95, "interpolation": "bicubic"},
        {"crop_pct": 0.875, "interpolation": "bilinear", "crop_mode": "center"},
        {"crop_pct": 1.16, "interpolation": "bicubic"},
        {"crop_pct": 0.9, "interpolation": "lanczos", "crop_mode": "squash"},
        {"crop_pct": 1.0, "interpolation": "bicubic", "crop_mode": "border"},
    ],
    ids=str,
)
def test_resizing_matches_timm(config):
    statistics = {"mean": (0.2, 0.4, 0.6), "std": (0.5, 0.5, 0.5)}
    pipeline = timm.data.create_transform((3, 224, 224), **config, **statistics)
    assert_preprocessing_matches(
        pipeline, {"size": 224, "scale": 1 / 255, **statistics, **get_timm_resize_options(config)}
    )


def test_resizing_matches_torchvision(monkeypatch):
    monkeypatch.setattr(torchvision.models, "get_model", lambda *_, **__: torch.nn.Identity())
    _, hub_options = hubs.create_module("torchvision", "resnet50", {})
    assert_preprocessing_matches(torchvision.models.ResNet50_Weights.DEFAULT.transforms(), hub_options)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("ViT", {}),
        ("DeiT", {}),
        ("Bit", {"size": {"shortest_edge": 256}}),
        ("ConvNext", {"size": {"shortest_edge": 224}}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("Levit", {}),
        ("MobileViT", {"size": {"shortest_edge": 288}}),
        ("PoolFormer", {}),
        ("EfficientNet", {"size": {"height": 64, "width": 64}, "rescale_offset": True, "include_top": True}),
    ],
)
def test_resizing_matches_hugging_face_processor(family, settings, tmp_path):
    processor = getattr(transformers, f"{family}ImageProcessor")(**settings)
    processor.save_pretrained(tmp_path)
    assert_preprocessing_matches(
        lambda image: processor(image)["pixel_values"][0], load_processor_options(str(tmp_path))
    )


def test_undeclared_channel_swap_is_measured(tmp_path):
    processor = transformers.PPLCNetImageProcessor(image_mean=[0.1, 0.2, 0.3], image_std=[0.4, 0.5, 0.6])
    processor.save_pretrained(tmp_path)
    options = load_processor_options(str(tmp_path))
    assert (options["channels"], options["mean"], options["std"]) == ("bgr", [0.3, 0.2, 0.1], [0.6, 0.5, 0.4])
    assert_preprocessing_matches(lambda image: processor(image)["pixel_values"][0], options, [(375, 500), (500, 333)])


@pytest.mark.parametrize(
    ("family", "settings", "expected"),
    [
        ("Perceiver", {"size": 96, "crop_size": 128}, {"size": [96, 96], "resize": "crop", "crop_pct": 0.75}),
        ("Donut", {"size": {"height": 160, "width": 120}}, {"size": [160, 120], "resize": "pad", "crop_pct": 1}),
        ("Donut", {"size": {"height": 160, "width": 120}, "do_align_long_axis": True}, {"resize": None}),
        ("Bit", {"size": {"shortest_edge": 64}, "do_center_crop": False}, {"size": None, "resize": None}),
    ],
)
def test_geometry_is_measured_or_omitted(family, settings, expected, tmp_path):
    getattr(transformers, f"{family}ImageProcessor")(**settings).save_pretrained(tmp_path)
    options = load_processor_options(str(tmp_path))
    assert {name: options.get(name) for name in expected} == expected


@pytest.mark.parametrize(
    ("edit", "omitted"),
    [(np.sqrt, "scale"), (lambda x: x[[1, 0, 2]], "scale"), (lambda x: np.roll(x, 2, axis=2), "resize")],
)
def test_option_that_cannot_reproduce_the_pipeline_is_omitted(edit, omitted):
    def resize_image(image):
        return np.asarray(image.resize((64, 64))).transpose(2, 0, 1) / 255

    declared = {"scale": 1 / 255, "resize": "stretch"}
    assert omitted in fit_options(resize_image, declared)
    assert omitted not in fit_options(lambda image: edit(resize_image(image)), declared)


def test_irreproducible_geometry_raises_unless_resize_is_stated(tmp_path, monkeypatch):
    transformers.ViTConfig().save_pretrained(tmp_path)
    transformers.DonutImageProcessor(size={"height": 48, "width": 32}, do_align_long_axis=True).save_pretrained(
        tmp_path
    )
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 1), torch.nn.AdaptiveAvgPool2d(1))
    monkeypatch.setattr(hubs, "_load_transformer", lambda *_: module)
    assert load_network(tmp_path, cache_dir=tmp_path / "cache", resize="pad").preprocessing.size == (48, 32)
    with pytest.raises(ModelError, match="no `resize` mode reproduces"):
        load_network(tmp_path, cache_dir=tmp_path / "cache")


@pytest.mark.real
@pytest.mark.parametrize("source", ["timm:resnet18.a1_in1k", "hf:microsoft/resnet-50"])
def test_predictions_match_hub_pipeline(source, data):
    files = sorted((data / "classes" / "n02391049").iterdir())[:6]
    images = [Image.open(file).convert("RGB") for file in files]
    hub, name = source.split(":")
    with torch.no_grad():
        if hub == "timm":
            module = timm.create_model(name, pretrained=True).eval()
            pipeline = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
            expected = module(torch.stack([pipeline(image) for image in images]))
        else:
            inputs = transformers.AutoImageProcessor.from_pretrained(name)(images, return_tensors="pt")
            expected = transformers.AutoModelForImageClassification.from_pretrained(name)(**inputs).logits
    np.testing.assert_allclose(Model(source, device="cpu").predict(files), expected, atol=0.05)
