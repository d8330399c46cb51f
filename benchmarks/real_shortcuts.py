"""Audit two real shortcuts with three seeds. The models are linear heads on a frozen ResNet-18.

    python benchmarks/real_shortcuts.py DATA RUNS

Each run's report is saved in RUNS, since identifying a concept's content requires visual inspection.
"""

import argparse
from pathlib import Path

import numpy as np
from harness import print_header, print_row
from PIL import Image
from training import export_model, fit_linear_head, read_image

from conceptrt.engine import Model, audit

TASKS = {"xray": ("xray", "Covid-19"), "actions": ("actions/train", "diving")}
# The radiographs have no lung masks. This normalized box (left, top, right, bottom) contains the lungs and the
# heart of a typical one, so it underestimates the share outside the lungs.
CHEST_BOX = 0.15, 0.15, 0.85, 0.75


def load_or_train_model(image_directory: Path, output_path: Path) -> Model:
    """Return the model at `output_path`. If it is missing, train it on every second image of each class."""
    if not output_path.exists():
        class_names = sorted(path.name for path in image_directory.iterdir())
        paths = [path for name in class_names for path in sorted((image_directory / name).iterdir())[::2]]
        labels = np.array([class_names.index(path.parent.name) for path in paths])
        export_model(fit_linear_head([read_image(path, 224) for path in paths], labels), output_path, 224, class_names)
    return Model(output_path)


def write_chest_boxes(image_directory: Path, output_path: Path) -> Path:
    """Write a CSV file with `CHEST_BOX` in pixels for each image, and return its path."""
    rows = ["path,xmin,ymin,xmax,ymax"]
    for image_path in sorted(image_directory.iterdir()):
        box = np.multiply(CHEST_BOX, 2 * Image.open(image_path).size).round()
        rows.append(",".join([f'"{image_path}"', *map(str, box)]))
    output_path.write_text("\n".join(rows))
    return output_path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    arguments.runs.mkdir(parents=True, exist_ok=True)
    print_header("Class", "Seed", "First concept's share", "Its area", "Second's share", "Outside the chest")
    for task, (subdirectory, class_name) in TASKS.items():
        image_directory = arguments.data / subdirectory
        model = load_or_train_model(image_directory, arguments.runs / f"{task}.onnx")
        truth_path = (
            write_chest_boxes(image_directory / class_name, arguments.runs / "chest.csv") if task == "xray" else None
        )
        for seed in arguments.seeds:
            result = audit(model, image_directory, classes=class_name, truth=truth_path, seed=seed)
            result.save(arguments.runs / f"{task}-{seed}")
            class_result = result.ace.classes[0]
            first, second = class_result.concepts[:2]
            outside = (
                "{:.0%} ({:.0%}–{:.0%})".format(class_result.outside_share, *class_result.outside_interval)
                if truth_path
                else "–"
            )
            share = f"{first.share:.0%} ({first.share_low:.0%}–{first.share_high:.0%})"
            print_row(class_name, seed, share, f"{first.area:.0%}", f"{second.share:.0%}", outside)


if __name__ == "__main__":
    main()
