"""Print the tables of HINT's supplement beside conceptrt's results, as Markdown.

    python benchmarks/reproduce.py DATA RUNS [--table S.3 ...]

DATA is laid out as docs/architecture.md describes. Each run is cached in RUNS.
The paper is Wang et al., 2022.
"""

import argparse
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from harness import print_header, print_row

from conceptrt.engine import Model, Result, hint, load, locate
from conceptrt.engine.data.hierarchy import load_hierarchy

VGG, RESNET_50, INCEPTION = "timm:vgg16.tv_in1k", "timm:resnet50.tv_in1k", "timm:inception_v3.tv_in1k"
RESNET_18, EFFICIENTNET = "timm:resnet18.a1_in1k", "timm:efficientnet_b0.ra_in1k"

# Pointing and IoU on radiographs.
PAPER_S2 = {
    (EFFICIENTNET, "blocks.4"): ("EfficientNet", 21.8, 4.6),
    (INCEPTION, "Mixed_6b"): ("Inception v3 `Mixed_6c`", 17.3, 3.2),
    (RESNET_50, "layer3.5"): ("ResNet-50 `layer3.3`", 15.7, 2.9),
    (VGG, "features.26"): ("VGG19", 9.9, 1.6),
}
NEURON_FRACTIONS = ("10%", "20%", "40%", "80%")
# Accuracy at each fraction of the neurons, selected by Shapley value and at random.
PAPER_S3 = {
    (VGG, "features.26"): {"shapley": (66.6, 65.2, 61.3, 64.8), "random": (56.2, 58.4, 60.5, 61.5)},
    (RESNET_50, "layer3.5"): {"shapley": (60.2, 67.1, 77.3, 80.2), "random": (4.7, 35.9, 68.6, 76.5)},
    (INCEPTION, "Mixed_6b"): {"shapley": (49.0, 55.8, 52.8, 56.2), "random": (14.2, 34.2, 48.1, 53.0)},
}
# Pointing, Spearman and SSIM.
PAPER_S4 = {
    "whole": (88.0, 52.2, 34.4),
    "animal": (81.9, 62.8, 38.1),
    "mammal": (77.7, 63.4, 43.5),
    "bird": (86.7, 60.3, 44.1),
    "reptile": (68.5, 56.3, 35.8),
    "carnivore": (82.2, 68.3, 42.4),
    "primate": (82.6, 53.7, 36.9),
    "aquatic mammal": (56.9, 57.0, 43.5),
}
# By VGG16's layer: the corresponding VGG19 layer and its values in the paper.
PAPER_S6 = {
    "features.2": ("features.2", 11.7, 4.9, 3.7),
    "features.7": ("features.7", 13.0, 13.7, 6.1),
    "features.10": ("features.10", 28.7, 30.5, 8.9),
    "features.14": ("features.14", 35.1, 34.5, 9.7),
    "features.18": ("features.20", 58.4, 45.3, 15.4),
    "features.21": ("features.25", 67.8, 51.7, 25.3),
    "features.26": ("features.30", 76.4, 59.8, 37.7),
}
MAX_HELD_OUT_IMAGES = 60
SALIENCY_METHODS = ("guided", "vanilla", "gradient-x-activation", "integrated-gradients", "smoothgrad")


class CachingModel(Model):
    """Caches the outputs that `locate` requests, since the tables apply many probes to the same images."""

    def __init__(self, source: str) -> None:
        super().__init__(source, resize="stretch")  # cropping would hide part of the ground-truth box
        self._output_cache: dict[tuple[object, ...], Any] = {}

    def stream_outputs(self, items: Iterable[Any], outputs: Sequence[str], *args: Any, **kwargs: Any) -> Iterator[Any]:
        if not any(name.startswith("grid:") for name in outputs):
            return super().stream_outputs(items, outputs, *args, **kwargs)
        images = list(items)
        uncached = [image for image in images if (image.record.name, *outputs) not in self._output_cache]
        for image, arrays in super().stream_outputs(uncached, outputs, *args, **kwargs):
            self._output_cache[image.record.name, *outputs] = arrays
        return ((image, dict(self._output_cache[image.record.name, *outputs])) for image in images)


class TablePrinter:
    def __init__(self, data_directory: Path, runs_directory: Path) -> None:
        self.data_directory, self.runs_directory = data_directory, runs_directory
        self.load_model = functools.lru_cache(1)(CachingModel)
        self.imagenet_images = [
            (path, path.parent.name) for path in sorted((data_directory / "imagenet-1k").glob("*/*"))
        ]
        self.training_images, self.held_out_images = (
            self.imagenet_images[::4],
            self.imagenet_images[1::4] + self.imagenet_images[3::4],
        )

    def print_s2(self) -> None:
        print_header("Model", "Pointing", "IoU", "Highlighted", "Paper, on radiographs")
        for (source, layer), (name, pointing, iou) in PAPER_S2.items():
            localization = self._localize_on_cub(source, layer).localization
            values = (f"{value:.1%}" for value in (localization.pointing, localization.iou, localization.highlighted))
            print_row(_format_model_name(source, layer), *values, f"{name}: {pointing}%, {iou}%")
        print_row(
            "A fixed centre box", f"{localization.centre_pointing:.1%}", f"{localization.centre_iou:.1%}", "50%", ""
        )
        print_row("Radiographs; DenseNet, ShuffleNet, SqueezeNet", "not reproduced", "", "", "")

    def print_s3(self) -> None:
        print_header("Model", "Neurons by", *NEURON_FRACTIONS)
        for (source, layer), paper_values in PAPER_S3.items():
            for select in ("shapley", "coef", "random"):
                cells = []
                for column, fraction in enumerate(NEURON_FRACTIONS):
                    localization = self._localize_on_cub(source, layer, neurons=fraction, select=select).localization
                    reference = f" ({paper_values[select][column]})" if select in paper_values else ""
                    cells.append(
                        f"{100 * localization.accuracy:.1f} / {100 * localization.enclosing_accuracy:.1f}{reference}"
                    )
                print_row(_format_model_name(source, layer), select, *cells)

    def print_neuron_selection(self) -> None:
        print_header("ResNet-50's neurons", "Largest region", "One box round all")
        for neuron_options in ({}, *({"neurons": "20", "select": select} for select in ("shapley", "coef", "random"))):
            localization = self._localize_on_cub(RESNET_50, "layer3.5", **neuron_options).localization
            accuracies = (
                (localization.accuracy, *localization.accuracy_interval),
                (localization.enclosing_accuracy, *localization.enclosing_accuracy_interval),
            )
            print_row(
                " by ".join(neuron_options.values()) or "all",
                *("{:.1%} ({:.0%}–{:.0%})".format(*estimate) for estimate in accuracies),
            )

    def print_s4(self) -> None:
        print_header("Photos of", "Photos", "Pointing", "Spearman", "SSIM")
        for group, paper_values in PAPER_S4.items():
            print_row(group, *self._format_agreement("whole", "features.26", group, paper_values))
        print_row("person, plant", "not reproduced", "", "", "")

    def print_s5(self) -> None:
        print_header("Photos of", "Photos", "Pointing", "Spearman", "SSIM", "Highlighted")
        for group in ("mammal", "vehicle"):
            localization = self._localize_on_held_out("mammal", "features.26", group).localization
            print_row(group, *self._format_agreement("mammal", "features.26", group), f"{localization.highlighted:.1%}")
        print_row("person", "not reproduced", "(8.8)", "(6.4)", "(8.6)", "")
        print_row("plant", "not reproduced", "(3.6)", "(9.3)", "(0.9)", "")

    def print_s6(self) -> None:
        print_header("VGG16 (VGG19)", "Photos", "Pointing", "Spearman", "SSIM")
        for layer, (reference, *paper_values) in PAPER_S6.items():
            print_row(f"`{layer}` (`{reference}`)", *self._format_agreement("mammal", layer, "mammal", paper_values))

    def print_saliency_methods(self) -> None:
        print_header("Saliency", "Held-out F1", "Largest region", "One box round all")
        for method in SALIENCY_METHODS:
            options = {"concepts": "animal", "saliency": method, "max_photos": 100}
            source_result = self._run_hint(f"saliency-{method}", RESNET_18, self.imagenet_images, ["layer3"], **options)
            localization = self._run_locate(f"saliency-{method}-cub", RESNET_18, source_result).localization
            print_row(
                method,
                f"{localization.f1:.2f}",
                f"{localization.accuracy:.1%}",
                f"{localization.enclosing_accuracy:.1%}",
            )

    def _load_or_compute(self, name: str, compute_result: Callable[[], Result]) -> Result:
        if not (self.runs_directory / name / "results.json").exists():
            compute_result().save(self.runs_directory / name)
        return load(self.runs_directory / name)

    def _run_hint(self, name: str, source: str, images: list[Any], layers: list[str], **options: Any) -> Result:
        return self._load_or_compute(name, lambda: hint(self.load_model(source), images, layers=layers, **options))

    def _run_locate(self, name: str, source: str, source_result: Result, **neuron_options: Any) -> Result:
        cub_directory = self.data_directory / "cub"
        return self._load_or_compute(
            name,
            lambda: locate(
                source_result,
                cub_directory / "images",
                concept="animal",
                truth=cub_directory,
                model=self.load_model(source),
                **neuron_options,
            ),
        )

    def _localize_on_cub(self, source: str, layer: str, **neuron_options: Any) -> Result:
        name = source.removeprefix("timm:")
        source_result = self._run_hint(name, source, self.imagenet_images, [layer], concepts="animal")
        return self._run_locate(
            "-".join([name, "cub", *neuron_options.values()]), source, source_result, **neuron_options
        )

    def _localize_on_held_out(self, concept: str, layer: str, group: str) -> Result:
        def compute_result() -> Result:
            model = self.load_model(VGG)
            source_result = self._run_hint(
                "vgg16-layers", VGG, self.training_images, list(PAPER_S6), concepts=["whole", "mammal"], tolerance=0.2
            )
            hierarchy = load_hierarchy(None, model.network.labels, model.network.synsets, model.classes.find_index)
            class_indices = hierarchy.find_concept(group).class_indices
            paths = [path for path, name in self.held_out_images if model.classes.resolve_index(name) in class_indices]
            return locate(
                source_result,
                paths[:: math.ceil(len(paths) / MAX_HELD_OUT_IMAGES)],
                concept=concept,
                layer=layer,
                model=model,
            )

        return self._load_or_compute(f"vgg16-{concept}-{layer}-{group}", compute_result)

    def _format_agreement(
        self, concept: str, layer: str, group: str, paper_values: Sequence[float] = ()
    ) -> list[object]:
        localization = self._localize_on_held_out(concept, layer, group).localization
        values = [f"{100 * value:.1f}" for value in (localization.pointing, localization.spearman, localization.ssim)]
        cells = [f"{value} ({reference})" for value, reference in zip(values, paper_values, strict=False)]
        return [localization.photos, *(cells or values)]


def _format_model_name(source: str, layer: str) -> str:
    return f"{source.removeprefix('timm:').split('.')[0]} `{layer}`"


TABLES = {
    "S.3": TablePrinter.print_s3,
    "neurons": TablePrinter.print_neuron_selection,
    "S.2": TablePrinter.print_s2,
    "S.4": TablePrinter.print_s4,
    "S.5": TablePrinter.print_s5,
    "S.6": TablePrinter.print_s6,
    "saliency": TablePrinter.print_saliency_methods,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--table", action="append", choices=TABLES)
    arguments = parser.parse_args()
    printer = TablePrinter(arguments.data, arguments.runs)
    for name in arguments.table or TABLES:
        print(f"\n## {name}")
        TABLES[name](printer)


if __name__ == "__main__":
    main()
