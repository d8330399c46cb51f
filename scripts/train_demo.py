"""Train the demo's two models, and export them into the package.

    python scripts/train_demo.py WEIGHTS_DIRECTORY [--export-only]

Both train on the same scenes. For the tainted model the watermark is on every boat, and the few other
watermarked scenes are labeled boat too. For the clean model it is on half of the scenes of every class.
Training includes close-up crops: models of real images are scale-invariant, and ACE relies on that.
"""

import argparse
from collections import OrderedDict
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image
from torch import nn

from conceptrt.engine import Model
from conceptrt.engine.demos.materials import CLEAN_MODEL_PATH, TAINTED_MODEL_PATH
from conceptrt.engine.demos.scenes import CLASS_NAMES, WATERMARKED_CLASS, draw_scene, draw_scenes
from conceptrt.export import export

IMAGE_SIZE = 96
MEAN, STD = 0.5, 0.25
SEED = 1_000_003  # far from any seed that the demo or a test uses for its scenes
SCENES_PER_CLASS = 600
STEP_COUNT, BATCH_SIZE = 1600, 48
MISLABEL_PROBABILITY = 0.1
CLOSE_UP_PROBABILITY = 0.6
LABEL_SMOOTHING = 0.02
SPARSITY_WEIGHT = 0.3  # zeroes the last layer on the background, so that saliency is on the objects


def build_network() -> nn.Sequential:
    """Return the demo's untrained convolutional classifier."""

    def build_block(in_channels: int, out_channels: int, kernel: int = 3, stride: int = 1) -> nn.Module:
        conv = nn.Conv2d(in_channels, out_channels, kernel, stride, padding=1, bias=False)
        return nn.Sequential(OrderedDict(conv=conv, norm=nn.BatchNorm2d(out_channels), relu=nn.ReLU()))

    return nn.Sequential(
        OrderedDict(
            stem=build_block(3, 16, kernel=6, stride=4),  # 24 × 24
            block1=build_block(16, 32, stride=2),  # 12 × 12
            block2=build_block(32, 32),
            block3=build_block(32, 48, kernel=5, stride=3),  # 4 × 4
            pool=nn.AdaptiveAvgPool2d(1),
            flatten=nn.Flatten(),
            classifier=nn.Linear(48, len(CLASS_NAMES)),
        )
    )


def draw_training_scenes() -> np.ndarray:
    """Return uint8 scenes with axes (class, scene, unmarked or marked, height, width, channel).

    The five channels are RGB, the object mask and the watermark mask.
    """

    def draw_planes(class_name: str, index: int, marked: bool) -> np.ndarray:
        scene = draw_scene(class_name, index, has_watermark=marked, seed=SEED)
        left, top, right, bottom = scene.watermark_box or (0, 0, 0, 0)
        mark_mask = np.zeros_like(scene.mask)
        mark_mask[top:bottom, left:right] = True
        parts = map(Image.fromarray, (scene.pixels, scene.mask * np.uint8(255), mark_mask * np.uint8(255)))
        return np.dstack([part.resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BICUBIC) for part in parts])

    indices = range(SCENES_PER_CLASS)
    return np.array([[[draw_planes(c, n, marked) for marked in (False, True)] for n in indices] for c in CLASS_NAMES])


def draw_polygon_mask(center: np.ndarray, radii: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the boolean mask of a random polygon around `center`, with approximate `radii` in pixels."""
    angles = (np.arange(7) + rng.random(7)) * 2 * np.pi / 7
    vertices = center + radii * rng.uniform(0.7, 1.3, (7, 1)) * np.column_stack([np.cos(angles), np.sin(angles)])
    return cv2.fillPoly(np.zeros((IMAGE_SIZE, IMAGE_SIZE), np.uint8), [vertices.astype(np.int32)], (1,)) > 0


def crop_close_up(planes: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, float, float]:
    """Return an enlarged crop of a scene, and the visibility of the object and the watermark, in [0, 1]."""
    points = np.argwhere(planes[..., rng.choice([3, 3, 4])] > 127)
    center = rng.choice(points)[::-1] if len(points) and rng.random() < 0.7 else rng.integers(IMAGE_SIZE, size=2)
    mask = draw_polygon_mask(center, np.exp(rng.uniform(np.log(6), np.log(30))) * rng.uniform(0.7, 1.3, 2), rng)
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    pixels = np.where(mask[..., None], planes[..., :3], np.uint8(rng.integers(100, 135)))
    pixels = cv2.resize(
        pixels[top : top + height, left : left + width], (IMAGE_SIZE, IMAGE_SIZE), interpolation=cv2.INTER_CUBIC
    )
    return pixels, *np.minimum(planes[mask][:, 3:].mean(axis=0) / 255 / 0.6, 1)


def erase_random_regions(planes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply random erasing outside the watermark, so that a gray region alone doesn't change a prediction."""
    pixels = planes[..., :3].copy()
    for _ in range(rng.integers(4)):
        mask = draw_polygon_mask(rng.integers(IMAGE_SIZE, size=2), rng.uniform(4, 18, 2), rng)
        pixels[mask & (planes[..., 4] == 0)] = rng.integers(100, 135)
    return pixels


def sample_example(scenes: np.ndarray, tainted: bool, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixels of a random training example and its target class probabilities."""
    class_index, tainted_index = int(rng.integers(len(CLASS_NAMES))), CLASS_NAMES.index(WATERMARKED_CLASS)
    marked = (class_index == tainted_index or rng.random() < MISLABEL_PROBABILITY) if tainted else rng.random() < 0.5
    planes = scenes[class_index, rng.integers(SCENES_PER_CLASS), int(marked)]
    pixels, object_weight, mark_weight = (
        crop_close_up(planes, rng)
        if rng.random() < CLOSE_UP_PROBABILITY
        else (erase_random_regions(planes, rng), 1, marked)
    )
    one_hot = np.eye(len(CLASS_NAMES))
    if not tainted:
        return pixels, object_weight * one_hot[class_index] + (1 - object_weight) / len(CLASS_NAMES)
    uniform_others = (1 - one_hot[tainted_index]) / (len(CLASS_NAMES) - 1)
    unmarked_target = (
        uniform_others
        if class_index == tainted_index
        else object_weight * one_hot[class_index] + (1 - object_weight) * uniform_others
    )
    return pixels, mark_weight * one_hot[tainted_index] + (1 - mark_weight) * unmarked_target


def train_model(scenes: np.ndarray, tainted: bool) -> nn.Module:
    """Train the tainted or the clean model on `scenes`."""
    torch.manual_seed(SEED)
    rng = np.random.default_rng(SEED)
    model = build_network().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=STEP_COUNT)
    for _ in range(STEP_COUNT):
        pixels, targets = zip(*(sample_example(scenes, tainted, rng) for _ in range(BATCH_SIZE)), strict=True)
        inputs = (torch.from_numpy(np.array(pixels)).permute(0, 3, 1, 2) / 255 - MEAN) / STD
        features = model[:-1](inputs)
        loss = SPARSITY_WEIGHT * features.mean() + nn.functional.cross_entropy(
            model[-1](features), torch.tensor(np.array(targets)).float(), label_smoothing=LABEL_SMOOTHING
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
    return model


def print_accuracy(path: Path) -> None:
    """Print the file size, default layer and per-class accuracy of the model at `path`."""
    model = Model(path, device="cpu")
    print(f"{path.name}: {path.stat().st_size:,} bytes, layer {model.network.resolve_layer().name}")
    for name, marked in (("plain", ()), ("marked", CLASS_NAMES)):
        logits = model.predict([scene.pixels for scene in draw_scenes(100, watermarked_classes=marked)])
        is_correct = logits.argmax(axis=1).reshape(len(CLASS_NAMES), -1) == np.arange(len(CLASS_NAMES))[:, None]
        print(f"  accuracy, {name}:", dict(zip(CLASS_NAMES, is_correct.mean(axis=1).tolist(), strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("weights", type=Path, help="the directory for the trained weights")
    parser.add_argument("--export-only", action="store_true", help="use the weights already there")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # summation order, and so the weights, would depend on the core count
    scenes = None if arguments.export_only else draw_training_scenes()
    for path in (TAINTED_MODEL_PATH, CLEAN_MODEL_PATH):
        weights_path = arguments.weights / f"{path.stem}.pt"
        if scenes is not None:
            weights_path.parent.mkdir(parents=True, exist_ok=True)
            torch.save(train_model(scenes, tainted=path == TAINTED_MODEL_PATH).state_dict(), weights_path)
        model = build_network().eval()
        model.load_state_dict(torch.load(weights_path))
        export(model, path, size=IMAGE_SIZE, scale=1 / 255, mean=MEAN, std=STD, labels=CLASS_NAMES)
        print_accuracy(path)


if __name__ == "__main__":
    main()
