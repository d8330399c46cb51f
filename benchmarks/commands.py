"""Time every command and its Python function, on small and large inputs. Prints Markdown; needs no network.

    python benchmarks/commands.py PHOTOS MODEL.onnx... [--input small --input large --input growth --input many_classes]

PHOTOS has a directory for each ImageNet class, and the models are exports. `large` runs each on 12-megapixel images,
and `many_classes` runs the first. "In passes" is the fraction of the Python call spent in ONNX Runtime on a CPU.
`name` and `search` are timed where their encoder has been downloaded.
"""

import argparse
import itertools
import os
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

from harness import COMMAND, print_header, print_row, run_function, run_process
from PIL import Image

FLAGS = {"classes": "--class", "layers": "--layer", "max_photos": "--max-photos"}
MAX_CLASS_COUNT = 200


def time_function(
    name: str, inputs: list[Any], options: dict[str, Any], output_path: Path
) -> tuple[float, tuple[float, float]]:
    """Return the seconds of the function `name`, and (inference seconds, seconds to save its result)."""
    from conceptrt import engine, export
    from conceptrt.engine.runtime.session import Session
    from conceptrt.engine.runtime.threads import get_thread_count

    pass_seconds, execute = [], Session.execute

    def execute_and_time(session: Session, *arguments: Any) -> Any:
        start_time = time.thread_time()
        outputs = execute(session, *arguments)
        pass_seconds.append(time.thread_time() - start_time)
        return outputs

    Session.execute = execute_and_time
    function = getattr(export if name == "export" else engine, name)
    start_time = time.perf_counter()
    inputs = [inputs] if name == "compare" else inputs
    result = function(*inputs, *([output_path] if name in ("export", "detector", "batch", "repair") else []), **options)
    end_time = time.perf_counter()
    if isinstance(result, engine.Result):
        result.save(output_path)
    return end_time - start_time, (sum(pass_seconds) / get_thread_count(), time.perf_counter() - end_time)


def measure_command(title: str, name: str, inputs: list[Any], output_path: Path, **options: Any) -> Path:
    flags = FLAGS | ({"concepts": "--concept"} if name == "repair" else {})
    option_arguments = (
        ["--no-evidence"] if key == "evidence" else [flags.get(key, f"--{key}"), value]
        for key, value in options.items()
    )
    output_arguments = [] if name == "name" else ["-o", output_path]
    # A refused repair exits with an error, but only after all its computation.
    command = run_process(
        [COMMAND, name, *inputs, *output_arguments, *itertools.chain(*option_arguments)], may_fail=name == "repair"
    )
    python = run_function(
        "commands.time_function", name, inputs, options, output_path.with_stem(f"{output_path.stem}-python")
    )
    pass_seconds, save_seconds = python.value
    figures = (f"{value:.1f}" for value in (command.seconds, python.seconds, save_seconds))
    print_row(title, *figures, f"{pass_seconds / python.seconds:.0%}", f"{command.gigabytes:.2f}")
    return output_path


def measure_all_commands(
    title: str, model: Path, other_model: Path, image_dir: Path, work_dir: Path, **limit_options: int
) -> None:
    """Print a row per command. `limit_options` apply to `sanity` and `attack`, and restrict runs to the last class."""
    from conceptrt.engine import load

    print_header(title, "Command, s", "Python, s", "Saving, s", "In passes", "Peak GB")
    work_dir.mkdir()
    class_option = {"classes": max(image_dir.iterdir()).name} if limit_options else {}
    measure_command("`export`", "export", [model], work_dir / "exported.onnx")
    measure_command("`evaluate`", "evaluate", [model, image_dir], work_dir / "evaluated")
    run = measure_command("`audit`", "audit", [model, image_dir], work_dir / "run", **class_option)
    measure_command("`ace --no-evidence`", "ace", [model, image_dir], work_dir / "ace", evidence=False, **class_option)
    measure_command("`tcav`", "tcav", [model, image_dir], work_dir / "tcav", concepts=run, **class_option)
    measure_command("`explain`", "explain", [run, image_dir], work_dir / "explained")
    result = load(run)
    concept = next(probe.name for probe in result.hint.concepts if not probe.withheld)
    measure_command("`locate`", "locate", [run, image_dir], work_dir / "located", concept=concept)
    for name in ("sanity", "attack"):
        measure_command(f"`{name}`", name, [run, image_dir], work_dir / name, concept=concept, **limit_options)
    measure_command("`detector`", "detector", [run], work_dir / "detector.onnx")
    measure_command("`repair`", "repair", [run], work_dir / "repaired", concepts=result.ace.classes[0].concepts[0].name)
    flags = ["--class", class_option["classes"]] if class_option else []
    run_process([COMMAND, "audit", other_model, image_dir, "-o", work_dir / "other", *flags])
    measure_command("`compare`", "compare", [run, work_dir / "other"], work_dir / "compared")
    lines = ["[models]", f"one = '{model}'", f"other = '{other_model}'", "[photos]", f"all = '{image_dir}'"]
    (work_dir / "plan.toml").write_text("\n".join([*lines, "[analyses.hint]"]))
    measure_command("`batch` of `hint`, two models", "batch", [work_dir / "plan.toml"], work_dir / "batch")
    if run_process([COMMAND, "name", run], may_fail=True).value == 0:  # the first also exports the encoder
        measure_command("`name`", "name", [run], work_dir / "named")
        measure_command("`search`", "search", [run, "stripes"], work_dir / "searched")
    else:
        print("\n`name` and `search` were not timed, since `name` failed.")


def benchmark_small(_: Path, __: list[Path], work_dir: Path) -> None:
    seconds = run_process([COMMAND, "demo", "-o", work_dir]).seconds
    print(f"\n`demo` takes {seconds:.1f} s.")
    models = work_dir / "tainted.onnx", work_dir / "clean.onnx"
    measure_all_commands("The demo's model, 240 scenes", *models, work_dir / "photos", work_dir / "runs")


def benchmark_large(source_directory: Path, models: list[Path], work_dir: Path) -> None:
    image_dir = work_dir / "photos"
    for directory in sorted(source_directory.iterdir())[-2:]:
        (image_dir / directory.name).mkdir(parents=True)
        for path in sorted(directory.iterdir())[:24]:
            enlarged = Image.open(path).convert("RGB").resize((4000, 3000))
            enlarged.save(image_dir / directory.name / path.name, quality=92)
    for index, (model, other_model) in enumerate(itertools.pairwise([*models, models[0]])):
        title = f"{model.stem}, 48 photos of 12 megapixels"
        measure_all_commands(
            title, model.resolve(), other_model.resolve(), image_dir, work_dir / str(index), max_photos=4
        )


def benchmark_growth(_: Path, __: list[Path], work_dir: Path) -> None:
    from conceptrt.engine.demos.materials import TAINTED_MODEL_PATH, encode_scenes, write_tracked_files
    from conceptrt.engine.demos.scenes import draw_scenes

    print_header("`audit` of the demo's model, photos", "Seconds", "Peak GB")
    for images_per_class in (60, 600, 6000):
        for seed in range(images_per_class // 60):
            files = encode_scenes(draw_scenes(60, seed=seed))
            files = {name.replace("/", f"/{seed}/"): content for name, content in files.items()}
            write_tracked_files(work_dir / "photos", files)
        measurement = run_process([COMMAND, "audit", TAINTED_MODEL_PATH, work_dir / "photos", "-o", work_dir / "out"])
        print_row(4 * images_per_class, f"{measurement.seconds:.1f}", f"{measurement.gigabytes:.2f}")
        shutil.rmtree(work_dir / "photos")


def benchmark_many_classes(source_directory: Path, models: list[Path], work_dir: Path) -> None:
    """Audit classes of 20 crops of one image each. With too few class directories, labels are arbitrary."""
    from conceptrt.export import load_network

    model, directories = models[0], sorted(source_directory.iterdir())
    if len(directories) >= MAX_CLASS_COUNT:
        step = len(directories) // MAX_CLASS_COUNT
        sources = {directory.name: min(directory.iterdir()) for directory in directories[::step]}
    else:
        sources = dict(
            zip(load_network(model, cache_dir=None).synsets, sorted(source_directory.glob("*/*")), strict=False)
        )
    for name, path in itertools.islice(sources.items(), MAX_CLASS_COUNT):
        image, directory = Image.open(path).convert("RGB").resize((264, 264)), work_dir / "photos" / name
        directory.mkdir(parents=True)
        for shift in range(20):
            left, top = 10 * (shift % 5), 10 * (shift // 5)
            image.crop((left, top, left + 224, top + 224)).save(directory / f"{shift}.jpg", quality=90)
    measurement = run_process(
        [COMMAND, "audit", model, work_dir / "photos", "-o", work_dir / "out", "--no-accuracy-check"]
    )
    sizes = {path.suffix: path.stat().st_size / 1e6 for path in (work_dir / "out").iterdir()}
    print_header(f"`audit` of {model.stem}", "Seconds", "Peak GB", "Output, MB", "Of which the report")
    print_row(
        f"{min(len(sources), MAX_CLASS_COUNT)} classes",
        f"{measurement.seconds:.0f}",
        f"{measurement.gigabytes:.2f}",
        f"{sum(sizes.values()):.0f}",
        f"{sizes['.html']:.0f}",
    )


INPUTS = {
    "small": benchmark_small,
    "large": benchmark_large,
    "growth": benchmark_growth,
    "many_classes": benchmark_many_classes,
}


def time_commands(image_dir: Path, models: list[Path], inputs: list[str] | None = None) -> None:
    os.environ["HF_HUB_OFFLINE"] = "1"
    for name in inputs or INPUTS:
        with tempfile.TemporaryDirectory() as work_dir:
            INPUTS[name](image_dir, models, Path(work_dir))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--input", action="append", choices=INPUTS)
    arguments = parser.parse_args()
    time_commands(arguments.photos, arguments.models, arguments.input)


if __name__ == "__main__":
    main()
