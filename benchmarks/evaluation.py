"""The cost of the pass over all images, in predictions and in memory. Prints Markdown.

    python benchmarks/evaluation.py time MODEL.onnx IMAGES
    python benchmarks/evaluation.py memory

`time` compares `evaluate` with `predict` on the same files, by CPU time. `memory` evaluates the demo's model on
10,000 and on 100,000 small files through the command line.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from harness import COMMAND, print_header, print_row, run_process

from conceptrt.engine import Model, evaluate
from conceptrt.engine.demos.materials import CLEAN_MODEL_PATH
from conceptrt.engine.demos.scenes import CLASS_NAMES

IMAGE_COUNTS = 10_000, 100_000


def measure_cpu_seconds(function: Callable[[], object]) -> float:
    start_time = time.process_time()
    function()
    return time.process_time() - start_time


def benchmark_time(model_path: Path, image_directory: Path) -> None:
    model, paths = Model(model_path), sorted(image_directory.glob("*/*"))
    model.predict(paths[:300])
    predicting = measure_cpu_seconds(lambda: model.predict(paths))
    evaluating = measure_cpu_seconds(lambda: evaluate(model, image_directory))
    print_header("Images", "`predict`, CPU s", "`evaluate`, CPU s", "Predictions an image")
    print_row(len(paths), f"{predicting:.1f}", f"{evaluating:.1f}", f"{evaluating / predicting:.2f}")


def benchmark_memory(directory: Path) -> None:
    rng, written_count = np.random.default_rng(0), 0
    for name in CLASS_NAMES:
        (directory / "images" / name).mkdir(parents=True)
    print_header("Images", "Peak GB")
    for image_count in IMAGE_COUNTS:
        for index in range(written_count, written_count := image_count):
            path = directory / "images" / CLASS_NAMES[index % len(CLASS_NAMES)] / f"{index}.bmp"
            cv2.imwrite(path, rng.integers(0, 256, (32, 32, 3), np.uint8))
        output_directory = directory / str(image_count)
        usage = run_process([COMMAND, "evaluate", CLEAN_MODEL_PATH, directory / "images", "-q", "-o", output_directory])
        print_row(f"{image_count:,}", f"{usage.gigabytes:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=("time", "memory"))
    parser.add_argument("paths", type=Path, nargs="*")
    options = parser.parse_args()
    if options.part == "time":
        benchmark_time(*options.paths)
        return
    with tempfile.TemporaryDirectory() as directory:
        benchmark_memory(Path(directory))


if __name__ == "__main__":
    main()
