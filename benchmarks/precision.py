"""Compare the effect of a reduced precision on the findings with that of another seed. Prints Markdown.

    python benchmarks/precision.py DATA RUNS [--device cuda]

For all nine classes and three models, `ace` and `tcav` run in fp32 with two seeds, and in int8 (on a GPU,
fp16) with the first. Runs that are already in RUNS are reused. It takes over an hour on two cores.
"""

import argparse
import itertools
from collections.abc import Callable
from pathlib import Path

import numpy as np
from harness import COMMAND, print_header, print_row, run_process
from scipy.spatial.distance import cdist
from scipy.stats import spearmanr

from conceptrt.engine import Result, load
from conceptrt.engine.results.concepts import ClassResult

TOP_COUNT = 5


def get_export_arguments(data_directory: Path) -> dict[str, list[object]]:
    caffe_options = ["--scale", 1, "--mean", "104,117,123", "--channels", "bgr", "--labels", "imagenet"]
    return {
        "resnet18": ["timm:resnet18.a1_in1k"],
        "resnet50": ["timm:resnet50.tv_in1k", "--size", 160],
        "squeezenet": [data_directory / "onnx/SqueezeNet_fp16.onnx", *caffe_options],
    }


def get_centroids(result: Result, class_result: ClassResult) -> list[np.ndarray]:
    return [result.arrays[concept.examples.centre] for concept in class_result.concepts]


def match_concept_ranks(first: Result, second: Result) -> list[np.ndarray]:
    """Return, per class and direction, the rank of each concept's nearest neighbor in the other run."""
    pairs = zip(first.ace.classes, second.ace.classes, strict=True)
    distances = [cdist(get_centroids(first, x), get_centroids(second, y)) for x, y in pairs]
    return [matrix.argmin(axis=axis) for matrix in distances for axis in (0, 1)]


def compute_rank_disagreement(first: Result, second: Result) -> float:
    return np.mean([1 - spearmanr(range(len(ranks)), ranks).statistic for ranks in match_concept_ranks(first, second)])


def compute_top_mismatch_rate(first: Result, second: Result) -> float:
    return np.mean([ranks[:TOP_COUNT] >= TOP_COUNT for ranks in match_concept_ranks(first, second)])


def compute_curve_distance(first: Result, second: Result) -> float:
    """Return the mean absolute difference between the occlusion curves of two runs."""

    def collect_curves(result: Result) -> np.ndarray:
        evidence = (class_result.evidence for class_result in result.ace.classes)
        return np.array([[metrics.ssc.importance[1:], metrics.sdc.importance[1:]] for metrics in evidence])

    return np.abs(collect_curves(first) - collect_curves(second)).mean()


def collect_tcav_values(result: Result, field: str) -> np.ndarray:
    """Return `field` with shape (class_count, concept_count), with the concepts sorted by name."""
    by_class = (sorted(record.concepts, key=lambda concept: concept.name) for record in result.tcav.classes)
    return np.array([[getattr(concept, field) for concept in concepts] for concepts in by_class], float)


def compute_discordant_fraction(first: Result, second: Result) -> float:
    """Return the fraction of concept pairs that two runs order differently by effect."""
    x, y = (collect_tcav_values(result, "effect").T for result in (first, second))
    return np.mean([(x[i] > x[j]) != (y[i] > y[j]) for i, j in itertools.combinations(range(len(x)), 2)])


def make_mean_distance(field: str) -> Callable[[Result, Result], float]:
    return lambda first, second: np.abs(collect_tcav_values(first, field) - collect_tcav_values(second, field)).mean()


METRICS = {
    "ACE: 1 − rank correlation": ("ace", compute_rank_disagreement, ".2f"),
    "ACE: top five not in the other's": ("ace", compute_top_mismatch_rate, ".0%"),
    "ACE: gap between evidence curves": ("ace", compute_curve_distance, ".3f"),
    "TCAV: pairs swapped": ("tcav", compute_discordant_fraction, ".0%"),
    "TCAV: gap between effects": ("tcav", make_mean_distance("effect"), ".4f"),
    "TCAV: verdicts changed": ("tcav", make_mean_distance("significant"), ".0%"),
}


def compare_with_seeds(
    model_paths: dict[str, Path],
    image_directory: Path,
    command_arguments: dict[str, list[object]],
    runs_directory: Path,
    device: str,
) -> None:
    """Print the tables. `command_arguments` maps `ace`, and optionally `tcav`, to its additional arguments."""
    reduced_precision = "int8" if device == "cpu" else "fp16"

    def load_or_run(name: str, command: str, precision: str, seed: int) -> Result:
        output_directory = runs_directory / name / f"{command}-{precision}-{seed}"
        if not (output_directory / "results.json").exists():
            options = ["--precision", precision, "--seed", seed, "--device", device, "-o", output_directory]
            run_process([COMMAND, command, model_paths[name], image_directory, *command_arguments[command], *options])
        return load(output_directory)

    variants = [("fp32", 0), (reduced_precision, 0), ("fp32", 1)]
    results = {
        (name, command): [load_or_run(name, command, *variant) for variant in variants]
        for name in model_paths
        for command in command_arguments
    }
    print_header(f"From fp32 to {reduced_precision} / to another seed", *model_paths)
    for title, (command, compute_metric, format_spec) in METRICS.items():
        if command in command_arguments:
            cells = []
            for name in model_paths:
                baseline, *others = results[name, command]
                cells.append(" / ".join(format(compute_metric(baseline, other), format_spec) for other in others))
            print_row(title, *cells)
    print_header(f"In {reduced_precision} / fp32 / fp32 with another seed", *model_paths)
    for title, curve in {"Accuracy with only the top five": "ssc", "Accuracy without them": "sdc"}.items():
        accuracies = (
            [getattr(result.evidence, curve).importance[TOP_COUNT] for result in results[name, "ace"]]
            for name in model_paths
        )
        print_row(
            title, *(f"{reduced:.0%} / {baseline:.0%} / {reseeded:.0%}" for baseline, reduced, reseeded in accuracies)
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--model", action="append")
    arguments = parser.parse_args()
    data_directory = arguments.data
    arguments.runs.mkdir(parents=True, exist_ok=True)
    model_paths = {
        name: arguments.runs / f"{name}.onnx" for name in arguments.model or get_export_arguments(data_directory)
    }
    for name, path in model_paths.items():
        if not path.exists():
            run_process([COMMAND, "export", *get_export_arguments(data_directory)[name], "-o", path])
    command_arguments = {
        "ace": [],
        "tcav": ["--concepts", data_directory / "textures", "--random", data_directory / "imagenet-1k"],
    }
    compare_with_seeds(model_paths, data_directory / "classes", command_arguments, arguments.runs, arguments.device)


if __name__ == "__main__":
    main()
