"""Small models of each supported architecture, and torch.autograd as the oracle for their gradients."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import timm
import torch
from torch import nn
from torchvision import models
from torchvision.models import convnext, efficientnet, inception, mobilenetv3, resnet, vgg

CLASS_COUNT = 5


class Family(NamedTuple):
    create_module: Callable[[], nn.Module]
    size: int
    layer: str  # an early layer, so that its gradient passes through most of the model
    grid: tuple[int, int]
    channel_count: int


def _build_classifier(features, feature_count):
    return nn.Sequential(features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(feature_count, CLASS_COUNT))


def _build_vgg():
    features = vgg.make_layers([8, "M", 16, 16, "M"], batch_norm=True)
    head = [nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(256, 32), nn.ReLU(True), nn.Dropout()]
    return nn.Sequential(features, *head, nn.Linear(32, CLASS_COUNT))


def _build_inception():
    stem = inception.BasicConv2d(3, 8, kernel_size=3, stride=2)
    blocks = inception.InceptionA(8, 8), inception.InceptionB(232), inception.InceptionC(712, 8)
    return _build_classifier(nn.Sequential(stem, *blocks), 768)


def _build_efficientnet():
    blocks = [efficientnet.MBConvConfig(1, 3, 1, 8, 8, 1), efficientnet.MBConvConfig(2, 5, 2, 8, 16, 2)]
    return models.EfficientNet(blocks, 0.1, num_classes=CLASS_COUNT)


def _build_mobilenet_v3():
    block = mobilenetv3.InvertedResidualConfig
    blocks = [block(8, 3, 16, 8, True, "RE", 1, 1, 1.0), block(8, 5, 24, 16, True, "HS", 2, 1, 1.0)]
    return models.MobileNetV3(blocks, 16, CLASS_COUNT)


def _build_convnext():
    stages = [convnext.CNBlockConfig(8, 16, 1), convnext.CNBlockConfig(16, None, 1)]
    return models.ConvNeXt(stages, layer_scale=0.5, num_classes=CLASS_COUNT)


def _build_vit_with_registers():
    settings = {"embed_dim": 24, "depth": 3, "num_heads": 2, "reg_tokens": 2, "num_classes": CLASS_COUNT}
    return timm.models.VisionTransformer(img_size=32, patch_size=8, **settings)


FAMILIES = {
    "vgg": Family(_build_vgg, 32, "0.1", (32, 32), 8),
    "resnet": Family(lambda: models.ResNet(resnet.BasicBlock, [1] * 4, CLASS_COUNT), 64, "conv1", (32, 32), 64),
    "inception": Family(_build_inception, 35, "0.0", (17, 17), 8),
    "densenet": Family(lambda: models.DenseNet(4, (2, 2), 8, num_classes=CLASS_COUNT), 32, "features.pool0", (8, 8), 8),
    "efficientnet": Family(_build_efficientnet, 32, "features.0", (16, 16), 8),
    "shufflenet": Family(
        lambda: models.ShuffleNetV2([2, 1, 1], [8, 16, 24, 32, 32], CLASS_COUNT), 64, "stage2.0", (8, 8), 16
    ),
    "squeezenet": Family(lambda: models.SqueezeNet("1_1", CLASS_COUNT), 64, "features.1", (31, 31), 64),
    "mobilenet_v2": Family(
        lambda: models.MobileNetV2(CLASS_COUNT, 1.0, [[1, 8, 1, 1], [2, 16, 2, 2]]), 32, "features.1", (16, 16), 8
    ),
    "mobilenet_v3": Family(_build_mobilenet_v3, 32, "features.0", (16, 16), 8),
    "convnext": Family(_build_convnext, 32, "features.1.0.block.3", (8, 8), 32),
    "vit": Family(
        lambda: models.VisionTransformer(32, 8, 2, 2, 24, 32, num_classes=CLASS_COUNT),
        32,
        "encoder.layers.encoder_layer_0",
        (4, 4),
        24,
    ),
    "vit_registers": Family(_build_vit_with_registers, 32, "blocks.0", (4, 4), 24),
    "swin": Family(
        lambda: models.SwinTransformer([4, 4], 8, [2, 1], [2, 2], [4, 4], num_classes=CLASS_COUNT),
        32,
        "features.1.0",
        (8, 8),
        8,
    ),
}


def randomize_weights(module, size, channel_count=3):
    """Give `module` nonzero weights and calibrated batch statistics, as after training, and return it."""
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if parameter.ndim > 1 and name.endswith("weight"):
                nn.init.kaiming_normal_(parameter, nonlinearity="linear")
            else:
                parameter += 0.1 * torch.randn_like(parameter)
        for child in module.modules():
            if isinstance(child, nn.BatchNorm2d):
                child.momentum = None
        module.train()(torch.rand(4, channel_count, size, size))
    return module.eval()


def create_module(name):
    torch.manual_seed(0)
    return randomize_weights(FAMILIES[name].create_module(), FAMILIES[name].size)


def compute_torch_gradients(module, inputs, layer, target):
    """Return the logits, the output of `layer`, and the gradients of the `target` logits at `layer` and `inputs`."""
    inputs, activations = torch.tensor(inputs, requires_grad=True), []

    def record_activation(_module, _inputs, output):
        activations.append(output)
        return output.clone()  # an in-place ReLU may follow

    hook = module.get_submodule(layer).register_forward_hook(record_activation)
    logits = module(inputs)
    logits = getattr(logits, "logits", logits)
    hook.remove()
    gradients = torch.autograd.grad(logits[range(len(target)), list(target)].sum(), [activations[-1], inputs])
    return [x.detach().numpy() for x in (logits, activations[-1], *gradients)]


def compute_cosine(a, b):
    """Return the minimum cosine similarity between `a` and `b` over their first axis."""
    a, b = (np.reshape(x, (len(x), -1)).astype(np.float64) for x in (a, b))
    return float(np.min((a * b).sum(1) / (np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1))))
