"""Time each job in conceptrt and in a baseline implementation, on the same inputs. Prints Markdown.

    python benchmarks/speed.py DATA [--job ace --job tcav ...] [--device cuda]

DATA is laid out as docs/architecture.md describes. Run nothing else meanwhile.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from harness import COMMAND, Measurement, measure_min_time, print_header, print_row, run_function, run_process
from PIL import Image

ZEBRA_INDEX, ZEBRA_DIRECTORY = 340, "classes/n02391049"
SMALL_MODEL, LARGE_MODEL = "resnet18.a1_in1k", "resnet50.tv_in1k"
IMAGE_COUNT_BY_METHOD = {
    "activations and gradients": 96,
    "vanilla": 96,
    "gradient-x-activation": 96,
    "guided": 96,
    "integrated-gradients": 4,
    "smoothgrad": 8,
}


class BenchmarkSuite:
    def __init__(self, data_directory: Path, device: str, scratch_directory: Path) -> None:
        self.data_directory, self.device, self.scratch_directory = data_directory, device, scratch_directory
        self.zebra_paths = sorted((data_directory / ZEBRA_DIRECTORY).iterdir())
        self.random_paths = sorted((data_directory / "imagenet-1k").glob("*/*"))

    def time_startup(self) -> None:
        print_header("Command", "Seconds", "Peak GB")
        demo_command = [COMMAND, "demo", "-o", self.scratch_directory / "demo", "--device", self.device]
        commands = {
            "`--help`": [COMMAND, "--help"],
            "`demo`, first run": ["env", f"NUMBA_CACHE_DIR={self.scratch_directory / 'numba'}", *demo_command],
            "`demo`, kernels cached": ["env", f"NUMBA_CACHE_DIR={self.scratch_directory / 'numba'}", *demo_command],
        }
        for name, arguments in commands.items():
            measurement = run_process(arguments)
            print_row(name, f"{measurement.seconds:.2f}", f"{measurement.gigabytes:.2f}")

    def time_audit(self) -> None:
        """Time one class's audit, also in units of the same model's prediction time per file."""
        from conceptrt.engine import Model

        model = Model(self._export_model(SMALL_MODEL), device=self.device)
        paths = sorted(self.data_directory.glob("classes/*/*"))[::3]
        print_header("`audit`, one class", "Seconds", "A prediction, ms", "Predictions", "Peak GB")
        for name in ("zebra", "garbage truck", "daisy"):
            # A shared machine's speed drifts, so predictions are timed just before each audit.
            prediction_seconds = measure_min_time(lambda: model.predict(paths))[0] / len(paths)
            measurement = self._run_command("audit", SMALL_MODEL, name)
            seconds, prediction_count = measurement.seconds, measurement.seconds / prediction_seconds
            figures = f"{seconds:.1f}", f"{1000 * prediction_seconds:.1f}", f"{prediction_count:,.0f}"
            print_row(name, *figures, f"{measurement.gigabytes:.2f}")

    def time_craft(self) -> None:
        """Time CRAFT against the whole default audit, for one class of ResNet-50."""
        measurement = self._run_command("audit", LARGE_MODEL, "zebra")
        peer = run_function("peers.run_craft", LARGE_MODEL, self.device, self.zebra_paths, ZEBRA_INDEX)
        _print_table("Concepts and their importance", measurement, {"CRAFT": peer})

    def time_ace(self) -> None:
        from conceptrt.engine import Model, load
        from conceptrt.engine.concepts.examples import load_examples

        fp32_row = self._measure_fp32("ace", "--no-evidence")
        measurement = self._run_on_zebras("ace", "--no-evidence")
        class_result = (result := load(self.scratch_directory / "ace")).ace.classes[0]
        forward_count = sum(concept.size for concept in class_result.concepts) + class_result.random_examples
        pass_counts = {
            ("mean:layer3",): class_result.segments,
            ("activation:layer3",): forward_count,
            ("gradient:layer3",): class_result.scoring_photos,
        }
        raw_inference = run_function(
            "conceptrt_jobs.time_raw_inference", self._export_model(SMALL_MODEL), self.device, pass_counts
        )
        split_sizes = class_result.discovery_photos, class_result.scoring_photos
        inputs = self.zebra_paths, self.random_paths, ZEBRA_INDEX, split_sizes
        peer = run_function("peers.run_ace", SMALL_MODEL, self.device, "layer3", *inputs)
        rows = {**fp32_row, "bare passes": raw_inference, "torch, scikit-image, scikit-learn": peer}
        _print_table("ACE without evidence", measurement, rows)
        _print_stages(result)

        model = Model(self._export_model(SMALL_MODEL), device=self.device)
        examples = (load_examples(result, concept, {})[:10] for concept in class_result.concepts)
        patches = [[segment.render_patch(117.5) for segment in segments] for segments in examples]
        centroids = np.array([model.activations(batch).mean(axis=(0, 2, 3)) for batch in [peer.value, *patches]])
        nearest = np.linalg.norm(centroids[1:] - centroids[0], axis=1).argmin()
        print(f"\nThe peer's top concept is nearest to our number {nearest + 1} of {len(patches)}.")

    def time_tcav(self) -> None:
        from conceptrt.engine import load

        fp32_row = self._measure_fp32("tcav", "--concepts", self.data_directory / "textures")
        measurement = self._run_on_zebras("tcav", "--concepts", self.data_directory / "textures")
        class_result = (result := load(self.scratch_directory / "tcav")).tcav.classes[0]
        forward_count = sum(concept.size for concept in class_result.concepts) + class_result.random_examples
        pass_counts = {("activation:layer3",): forward_count, ("gradient:layer3",): class_result.scoring_photos}
        raw_inference = run_function(
            "conceptrt_jobs.time_raw_inference", self._export_model(SMALL_MODEL), self.device, pass_counts
        )
        inputs = (
            self.zebra_paths[: class_result.scoring_photos],
            self.data_directory / "textures",
            self.random_paths,
            ZEBRA_INDEX,
        )
        peer = run_function("peers.run_tcav", SMALL_MODEL, self.device, "layer3", *inputs)
        _print_table("TCAV", measurement, {**fp32_row, "bare passes": raw_inference, "Captum": peer})
        _print_stages(result)
        scores = (
            f"{concept.name} {concept.score:.2f} / {peer.value[concept.name]:.2f}" for concept in class_result.concepts
        )
        print("\nScores, ours / Captum's:", ", ".join(scores))

    def time_saliency(self) -> None:
        print_header("Method", "ms a photo", "Peer, eager", "Peer, channels-last", "Cosine", "Peak GB, ours / peer's")
        for method, image_count in IMAGE_COUNT_BY_METHOD.items():
            image_count *= 1 if self.device == "cpu" else 8
            images = np.array(
                [Image.open(path).convert("RGB").resize((224, 224)) for path in self.random_paths[:image_count]]
            )
            job = self.device, "layer3.5", images, method
            measurement = run_function("conceptrt_jobs.time_saliency", self._export_model(LARGE_MODEL), *job)
            peers = [
                run_function("peers.time_saliency", LARGE_MODEL, *job, channels_last) for channels_last in (False, True)
            ]
            maps, peer_maps = measurement.value, peers[0].value
            print_row(
                method,
                f"{1000 * measurement.seconds / image_count:.1f}",
                *(f"{peer.seconds / measurement.seconds:.2f} ×" for peer in peers),
                f"{np.vdot(maps, peer_maps) / np.linalg.norm(maps) / np.linalg.norm(peer_maps):.3f}",
                f"{measurement.gigabytes:.1f} / {peers[0].gigabytes:.1f}",
            )

    def time_shapley(self) -> None:
        script, model = Path(__file__).with_name("shapley.py"), self._export_model("vgg16.tv_in1k")
        print(flush=True)
        options = ["--layer", "features.26", "--converge"]
        subprocess.run([sys.executable, script, model, self.data_directory / "imagenet-1k", *options], check=True)

    def _export_model(self, name: str) -> Path:
        if not (path := self.scratch_directory / f"{name}.onnx").exists():
            run_process([COMMAND, "export", f"timm:{name}", "-o", path])
        return path

    def _measure_fp32(self, command: str, *options: object) -> dict[str, Measurement]:
        return {"`--precision fp32`": self._run_on_zebras(command, *options, "--precision", "fp32")}

    def _run_on_zebras(self, command: str, *options: object) -> Measurement:
        random_directory = self.data_directory / "imagenet-1k"
        return self._run_command(command, SMALL_MODEL, "zebra", "--random", random_directory, *options)

    def _run_command(self, command: str, model_name: str, class_name: str, *options: object) -> Measurement:
        inputs = self._export_model(model_name), self.data_directory / "classes", "--class", class_name
        output_directory = self.scratch_directory / command
        options = "--overwrite", *options
        return run_process([COMMAND, command, *inputs, "-o", output_directory, "--device", self.device, *options])


def _print_table(job: str, measurement: Measurement, baselines: dict[str, Measurement]) -> None:
    print_header(job, "Seconds", "Time over ours", "Peak GB")
    for name, row in {"conceptrt": measurement, **baselines}.items():
        print_row(name, f"{row.seconds:.1f}", f"{row.seconds / measurement.seconds:.2f} ×", f"{row.gigabytes:.2f}")


def _print_stages(result: Any) -> None:
    stages = (f"{name} {seconds:.1f}" for name, seconds in result.timings.items() if seconds >= 0.05)
    print(f"\nOur stages in {result.provenance.precision}, seconds:", ", ".join(stages))


JOBS = {
    "startup": BenchmarkSuite.time_startup,
    "audit": BenchmarkSuite.time_audit,
    "craft": BenchmarkSuite.time_craft,
    "ace": BenchmarkSuite.time_ace,
    "tcav": BenchmarkSuite.time_tcav,
    "saliency": BenchmarkSuite.time_saliency,
    "shapley": BenchmarkSuite.time_shapley,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--job", action="append", choices=JOBS)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch_directory:
        suite = BenchmarkSuite(arguments.data, arguments.device, Path(scratch_directory))
        for job in arguments.job or JOBS:
            JOBS[job](suite)


if __name__ == "__main__":
    main()
