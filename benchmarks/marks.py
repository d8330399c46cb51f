"""Whether an audit warns of a mark on 2% to 90% of a class, and not for a twin that ignores it. Prints Markdown.

    python benchmarks/marks.py DATA MODELS [--seed N] [--cue CUE]...

The watermark is the demo's, with DATA/planted/partial-mark.onnx. The other cues are planted on skin images, and
their models are trained once and cached in MODELS.
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from harness import print_header, print_row
from slices import list_warnings

from conceptrt.engine import Model, Result, audit
from conceptrt.engine.demos.materials import CLEAN_MODEL_PATH
from conceptrt.engine.demos.scenes import CLASS_NAMES, SCENE_SIZE, draw_scene

PREVALENCES = 0.02, 0.05, 0.1, 0.3, 0.9
SCENES_PER_CLASS = 150

# The labeled images, of which the first class is audited, and the mark's mask in each one that has it by index.
MarkedImages = tuple[list[tuple[np.ndarray, str]], dict[int, np.ndarray]]


def draw_marked_scenes(prevalence: float, seed: int) -> MarkedImages:
    marked_count = round(prevalence * SCENES_PER_CLASS)
    scenes = [
        draw_scene(name, index, has_watermark=name == CLASS_NAMES[0] and index < marked_count, seed=seed)
        for name in CLASS_NAMES
        for index in range(SCENES_PER_CLASS)
    ]
    masks = {index: np.zeros((SCENE_SIZE, SCENE_SIZE), bool) for index in range(marked_count)}
    for index, mask in masks.items():
        left, top, right, bottom = scenes[index].watermark_box
        mask[top:bottom, left:right] = True
    return [(scene.pixels, scene.class_name) for scene in scenes], masks


def plant_skin_marks(case: object, prevalence: float) -> MarkedImages:
    from planted import CLASS_NAMES

    (images, labels), (cued_images, masks) = case.load_split("audit"), case.build_cued_images("audit")
    marked = range(round(prevalence * np.count_nonzero(labels == 0)))
    pairs = [((cued_images if i in marked else images)[i], CLASS_NAMES[label]) for i, label in enumerate(labels)]
    return pairs, {index: masks[index] for index in marked}


def has_mark_warning(result: Result, masks: dict[int, np.ndarray]) -> bool:
    """Return whether a warning names a rare concept of marked images, or a small concept that covers the mark."""
    names, (class_result,) = {finding.name for finding in list_warnings(result)}, result.classes.values()

    def get_index(image_name: str) -> int:
        return int(image_name.split()[-1])

    def compute_coverage(rank: int) -> float:
        coverages = []
        for rank_map, image in zip(result.arrays[class_result.regions], class_result.kept_photos, strict=True):
            if (mask := masks.get(get_index(image.path))) is not None:
                rows, columns = (indices * len(rank_map) // len(mask) for indices in mask.nonzero())
                coverages.append(np.mean(rank_map[rows, columns] == rank))
        return np.mean(coverages or [0])

    return any(
        concept.name in names and np.mean([get_index(path) in masks for path in concept.paths[: len(masks)]]) > 0.6
        for concept in result.rare_concepts
    ) or any(
        concept.name in names and concept.area < 0.25 and compute_coverage(rank) > 0.4
        for rank, concept in enumerate(class_result.concepts)
    )


def benchmark_mark(
    title: str, model_paths: Sequence[Path], make_images: Callable[[float], MarkedImages], seed: int
) -> None:
    """Print a row for the model and one for its twin. A cell is "mark", "other" for another warning, or "none"."""
    for suffix, model in zip(("", ", twin"), map(Model, model_paths), strict=True):
        cells = []
        for images, masks in map(make_images, PREVALENCES):
            result = audit(model, images, classes=images[0][1], seed=seed)
            shortcuts = [item for item in list_warnings(result) if item.kind in ("concept", "rare_concept")]
            cells.append("mark" if has_mark_warning(result, masks) else "other" if shortcuts else "none")
        print_row(title + suffix, *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--cue", action="append", choices=("demo", "sticker", "ruler", "date", "watermark"))
    options = parser.parse_args()
    print_header("Mark", *(f"{prevalence:.0%}" for prevalence in PREVALENCES))
    for cue in options.cue or ("demo", "sticker", "ruler", "date"):
        if cue == "demo":
            paths = options.data / "planted/partial-mark.onnx", CLEAN_MODEL_PATH
            for seed in range(100 * options.seed, 100 * options.seed + 2):
                benchmark_mark("Watermark", paths, lambda rate, seed=seed: draw_marked_scenes(rate, seed), seed)
            continue
        from planted import Case

        options.models.mkdir(parents=True, exist_ok=True)
        (case := Case(options.data, options.models, cue, "strong", options.seed)).ensure_trained()
        paths = case.get_path(False), case.get_path(True)
        benchmark_mark(cue.title(), paths, lambda rate, case=case: plant_skin_marks(case, rate), options.seed)


if __name__ == "__main__":
    main()
