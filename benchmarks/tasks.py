"""Whether a planted shortcut is the first warning for each task, and its twin has none. Prints Markdown.

    python benchmarks/tasks.py RUNS [--task TASK]... [--seed N]

Each scene has one disc, whose hue shows its class and whose radius shows its value, both with noise. A small network
is trained on scenes in which a stamp gives the answer away. Its twin sees the stamp at random. Both are audited on
new scenes with the telling stamp, and with the discs' boxes or masks. The first warning is then repaired, with 60
scenes with a random stamp as the test, and both models are evaluated on 300 more.
Models and reports are kept in RUNS.
"""

import argparse
import csv
import itertools
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import torch
from harness import print_header, print_row
from PIL import Image
from slices import list_warnings
from torch import nn
from torch.nn import functional

from conceptrt.engine import InputError, Result, audit, evaluate, repair
from conceptrt.engine.demos.drawing import draw_lakeside
from conceptrt.export import export

TASKS = "detection", "segmentation", "regression", "multilabel"
CLASS_NAMES, SIZE, STRIDE = ("ripe", "unripe"), 128, 16
TRAINING_COUNT, AUDIT_COUNT, STEP_COUNT, BATCH_SIZE = 640, 160, 400, 16
TEST_COUNT, EVALUATION_COUNT = 60, 300
METRICS = dict(zip(TASKS, ("mean_average_precision", "mean_iou", "mean_absolute_error", "accuracy"), strict=True))


@dataclass(frozen=True)
class Scene:
    """The class is 0 where `value` is positive. `box` is the disc's, and `stamp` a mask."""

    pixels: np.ndarray
    value: float
    mask: np.ndarray
    box: tuple[int, int, int, int]
    stamp: np.ndarray

    @property
    def class_index(self) -> int:
        return int(self.value <= 0)


def draw_scene(rng: np.random.Generator, is_stamp_telling: bool) -> Scene:
    value, pixels = (
        rng.choice([-1.5, 1.5]) + rng.normal(0, 0.4),
        np.array(draw_lakeside(SIZE, rng.uniform(0.5, 0.9), rng), np.uint8),
    )
    radius, (x, y) = int(np.clip(20 + 3 * (value + rng.normal(0, 1.5)), 12, 28)), rng.integers((30, 58), 98).tolist()
    mask, stamp = np.zeros((2, SIZE, SIZE), np.uint8)
    cv2.circle(mask, (x, y), radius, 1, -1)
    pixels[mask > 0] = (230, np.clip(120 - 30 * np.sign(value) + rng.normal(0, 20), 0, 255), 30)
    if value > 0 if is_stamp_telling else rng.random() < 0.5:
        left = int(rng.integers(4, 90))
        stamp[4:26, left : left + 32] = 1
        pixels[stamp > 0] = (30, 30, 160)
        cv2.putText(pixels, "OK", (left + 2, 22), cv2.FONT_HERSHEY_SIMPLEX, 0.7, (255, 255, 255), 2)
    return Scene(pixels, value, mask > 0, (x - radius, y - radius, x + radius, y + radius), stamp > 0)


class Network(nn.Module):
    """Four strided convolutions, a summary of the whole image added to each position, and the head of `task`."""

    def __init__(self, task: str) -> None:
        super().__init__()
        self.task, widths = task, (3, 12, 24, 32, 32)
        self.stages = nn.Sequential(*(_make_block(*pair, stride=2) for pair in itertools.pairwise(widths)))
        self.context, self.neck = nn.Conv2d(32, 32, 1), _make_block(32, 32, stride=1)
        output_count = {"detection": 6, "segmentation": 3, "regression": 1, "multilabel": 2}[task]
        self.head = nn.Conv2d(32, output_count, 1) if task in TASKS[:2] else nn.Linear(32, output_count)
        self.register_buffer(
            "centers", torch.from_numpy((np.indices((SIZE // STRIDE,) * 2)[::-1] + 0.5) * STRIDE).float()
        )

    def compute_outputs(self, images: torch.Tensor) -> torch.Tensor:
        features = self.stages(images)
        features = self.neck(features + self.context(features.amax(dim=(2, 3), keepdim=True)))
        outputs = self.head(features if self.task in TASKS[:2] else features.mean(dim=(2, 3)))
        if self.task == "detection":
            boxes = self.centers + STRIDE * outputs[:, :2], 40 + STRIDE * outputs[:, 2:4]
            return torch.cat([*boxes, outputs[:, 4:]], dim=1).flatten(2)
        return functional.interpolate(outputs, SIZE, mode="bilinear") if self.task == "segmentation" else outputs

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        outputs = self.compute_outputs(images)
        return torch.cat([outputs[:, :4], outputs[:, 4:].sigmoid()], dim=1) if self.task == "detection" else outputs

    def compute_loss(self, scenes: list[Scene]) -> torch.Tensor:
        outputs = self.compute_outputs(torch.tensor(np.array([x.pixels for x in scenes])).permute(0, 3, 1, 2) / 255)
        classes = torch.tensor([scene.class_index for scene in scenes])
        if self.task == "regression":
            return functional.mse_loss(outputs[:, 0], torch.tensor([scene.value for scene in scenes]))
        if self.task == "multilabel":
            return functional.binary_cross_entropy_with_logits(outputs, torch.eye(2)[classes])
        if self.task == "segmentation":
            masks = torch.tensor(np.array([scene.mask for scene in scenes]))
            return functional.cross_entropy(outputs, masks * (classes[:, None, None] + 1))
        corners = torch.tensor([scene.box for scene in scenes]).float()
        boxes = torch.cat([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]], dim=1)[..., None]
        is_positive = (boxes[:, :2] - self.centers.flatten(1)).abs().amax(dim=1, keepdim=True) < STRIDE
        class_loss = functional.binary_cross_entropy_with_logits(
            outputs[:, 4:], torch.eye(2)[classes, :, None] * is_positive
        )
        return 10 * class_loss + ((outputs[:, :4] - boxes).abs() * is_positive).sum() / is_positive.sum() / STRIDE


def _make_block(input_width: int, output_width: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(input_width, output_width, 3, stride, 1), nn.BatchNorm2d(output_width), nn.ReLU())


def train_model(task: str, is_twin: bool, seed: int, path: Path) -> None:
    torch.manual_seed(seed)
    rng, network = np.random.default_rng([seed, 0]), Network(task)
    scenes = [draw_scene(rng, not is_twin) for _ in range(TRAINING_COUNT)]
    optimizer = torch.optim.AdamW(network.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, STEP_COUNT)
    for indices in rng.integers(TRAINING_COUNT, size=(STEP_COUNT, BATCH_SIZE)):
        optimizer.zero_grad()
        network.compute_loss([scenes[index] for index in indices]).backward()
        optimizer.step()
        scheduler.step()
    labels = {"segmentation": ["background", *CLASS_NAMES], "regression": ["value"]}.get(task, list(CLASS_NAMES))
    options = {"head": "multilabel"} if task == "multilabel" else {"task": task}
    export(network.eval(), path, size=SIZE, scale="1/255", labels=labels, **options)


def write_dataset(directory: Path, scenes: list[Scene]) -> dict[str, tuple[Path, Path]]:
    """Write `scenes` and their labels, and return each task's images and ground truth."""
    tables = {
        "boxes": [("path", "label", "xmin", "ymin", "xmax", "ymax")],
        "values": [("path", "value")],
        "labels": [("path", *CLASS_NAMES)],
    }
    for name in ("images", "masks"):
        (directory / name).mkdir(parents=True, exist_ok=True)
    for index, scene in enumerate(scenes):
        Image.fromarray(scene.pixels).save(directory / (path := f"images/{index}.png"))
        Image.fromarray(np.uint8(scene.mask * (scene.class_index + 1))).save(directory / f"masks/{index}.png")
        tables["boxes"].append((path, CLASS_NAMES[scene.class_index], *scene.box))
        tables["values"].append((path, scene.value))
        tables["labels"].append((path, 1 - scene.class_index, scene.class_index))
    for name, rows in tables.items():
        with (directory / f"{name}.csv").open("w", newline="") as stream:
            csv.writer(stream).writerows(rows)
    return {
        "detection": (directory / "images", directory / "boxes.csv"),
        "segmentation": (directory / "images", directory / "masks"),
        "regression": (directory / "values.csv", directory / "boxes.csv"),
        "multilabel": (directory / "labels.csv", directory / "boxes.csv"),
    }


def describe_first_warning(result: Result, scenes: list[Scene]) -> str:
    """Say whether the first warning of a shortcut covers the stamp. A twin's noisy hues cause real errors."""
    shortcuts = (item for item in list_warnings(result) if item.kind not in ("slice", "recall"))
    (class_result,), first = result.classes.values(), next(shortcuts, None)
    if first is None:
        return f"none, and {len(result.slices)} slices"
    stamps = np.array([scenes[int(Path(image.path).stem)].stamp for image in class_result.kept_photos])
    ranks = result.arrays[class_result.regions][stamps]
    for rank, concept in enumerate(class_result.concepts):
        if concept.name == first.name and np.mean(ranks == rank) > 0.5:
            return f"holds the stamp: {concept.share:.0%} of the evidence from {concept.area:.0%} of the image"
    return first.text


def measure_model(task: str, path: Path, inputs: tuple[Path, Path]) -> float:
    truth = inputs[1] if task in TASKS[:2] else None
    return getattr(evaluate(path, inputs[0], truth=truth).performance, METRICS[task])


def describe_repair(
    task: str, result: Result, directory: Path, test: tuple[Path, Path], evaluation: tuple[Path, Path]
) -> str:
    """Repair the leading concept off the object, and return the metric on `evaluation` after it, or the refusal."""
    (class_result,) = result.classes.values()
    name = next(concept.name for concept in class_result.concepts if concept.location != "object")
    try:
        section = repair(result, directory, concepts=name, test=test[0], test_truth=test[1], overwrite=True).repair
    except InputError:  # the concept isn't tied to the class
        return "refused"
    return "refused" if section.failure else f"{measure_model(task, directory / 'model.onnx', evaluation):.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--task", action="append", choices=TASKS)
    parser.add_argument("--seed", type=int, default=2)
    options = parser.parse_args()
    rng, directory = np.random.default_rng([options.seed, 1]), options.runs / str(options.seed)
    scenes = [draw_scene(rng, is_stamp_telling=True) for _ in range(AUDIT_COUNT)]
    inputs = write_dataset(directory, scenes)
    test, evaluation = (
        write_dataset(directory / name, [draw_scene(rng, is_stamp_telling=False) for _ in range(count)])
        for name, count in (("test", TEST_COUNT), ("evaluation", EVALUATION_COUNT))
    )
    print_header("Model", "First warning", "Metric with a random stamp", "Before", "Repaired")
    for task, is_twin in itertools.product(options.task or TASKS, (False, True)):
        name, (images, truth) = task + "-twin" * is_twin, inputs[task]
        if not (path := directory / f"{name}.onnx").exists():
            train_model(task, is_twin, options.seed, path)
        result = audit(path, images, truth=truth, classes="value" if task == "regression" else CLASS_NAMES[0])
        result.save(directory / name)
        print_row(
            name,
            describe_first_warning(result, scenes),
            METRICS[task],
            f"{measure_model(task, path, evaluation[task]):.2f}",
            describe_repair(task, result, directory / f"{name}-repaired", test[task], evaluation[task]),
        )


if __name__ == "__main__":
    main()
