"""Training of models with known shortcuts, by fine-tuning the last layers of a pretrained ResNet-18."""

import copy
import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image

from conceptrt.export import export

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

_BATCH_SIZE = 32
_HAS_BFLOAT16 = torch.cpu.get_capabilities().get("avx512_bf16", False)  # emulating it is ten times slower


@functools.cache
def load_pretrained_model() -> torch.nn.Module:
    return timm.create_model("resnet18.a1_in1k", pretrained=True).eval().requires_grad_(False)


def read_image(path: Path, image_size: int) -> np.ndarray:
    return np.asarray(Image.open(path).convert("RGB").resize((image_size, image_size), Image.Resampling.BICUBIC))


def normalize_images(images: Sequence[np.ndarray]) -> torch.Tensor:
    values = (torch.from_numpy(np.array(images)) / 255 - torch.tensor(MEAN)) / torch.tensor(STD)
    return values.permute(0, 3, 1, 2)


def compute_frozen_features(images: Sequence[np.ndarray], layer_name: str) -> torch.Tensor:
    """Return the output of the pretrained model's child module `layer_name` for `images`."""
    names, children = zip(*load_pretrained_model().named_children(), strict=True)
    trunk = torch.nn.Sequential(*children[: names.index(layer_name) + 1])
    batches = (images[start : start + _BATCH_SIZE] for start in range(0, len(images), _BATCH_SIZE))
    with torch.autocast("cpu", enabled=_HAS_BFLOAT16):
        return torch.cat([trunk(normalize_images(batch)) for batch in batches])


def compute_top_logits(model: torch.nn.Module, features: torch.Tensor) -> torch.Tensor:
    """Return the logits of `model` for `features` of `layer3`."""
    with torch.autocast("cpu", enabled=_HAS_BFLOAT16):
        return model.forward_head(model.layer4(features)).float()


def fine_tune_model(features: torch.Tensor, labels: np.ndarray, seed: int, epoch_count: int = 3) -> torch.nn.Module:
    """Train `layer4` and a new head on features of `layer3`."""
    torch.manual_seed(seed)
    model, targets = copy.deepcopy(load_pretrained_model()), torch.from_numpy(labels)
    model.reset_classifier(int(labels.max()) + 1)
    model.layer4.requires_grad_().train()
    parameter_groups = [{"params": module.parameters()} for module in (model.layer4, model.fc)]
    optimizer = torch.optim.AdamW(parameter_groups, fused=True)
    batches = [batch for _ in range(epoch_count) for batch in torch.randperm(len(labels)).split(_BATCH_SIZE)]
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [1e-3, 1e-2], len(batches))
    for batch in batches:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(compute_top_logits(model, features[batch]), targets[batch]).backward()
        optimizer.step()
        scheduler.step()
    return model.eval().requires_grad_(False)


def fit_linear_head(images: Sequence[np.ndarray], labels: np.ndarray) -> torch.nn.Module:
    """Return the frozen pretrained model with a logistic regression on `labels` as its head."""
    from sklearn.linear_model import LogisticRegression

    features = compute_frozen_features(images, "global_pool").float().numpy()
    regression = LogisticRegression(max_iter=2000, class_weight="balanced").fit(features, labels)
    model = copy.deepcopy(load_pretrained_model())
    model.reset_classifier(len(regression.classes_))
    model.fc.load_state_dict({"weight": torch.tensor(regression.coef_), "bias": torch.tensor(regression.intercept_)})
    return model.eval()


def export_model(model: torch.nn.Module, path: Path, image_size: int, labels: Sequence[str]) -> None:
    export(model, path, size=image_size, scale="1/255", mean=MEAN, std=STD, resize="stretch", labels=list(labels))
