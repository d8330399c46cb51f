"""Whether an audit's first screen warns of a background and finds its slice, and only then. Prints Markdown.

    python benchmarks/slices.py DATA [--seed N] [--backgrounds DIRECTORY DIRECTORY] [--keep RUNS]

Cats and dogs are pasted on two kinds of background, and a linear head is fitted on a frozen ResNet-18. Domino's
mixture model gets the same features as the slice search. Last, the errors are placed at random.
"""

import argparse
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from domino import rank_first_slice
from harness import print_header, print_row
from PIL import Image

from conceptrt.engine import Model, Result, audit
from conceptrt.engine.context.pipeline_context import PipelineContext
from conceptrt.engine.evaluation.slices import find_slices, list_feature_sets
from conceptrt.engine.evaluation.survey import Survey, survey_images
from conceptrt.engine.features.whole_images import WholeImagePass
from conceptrt.engine.results.evaluation import SummaryFinding
from conceptrt.export import export
from conceptrt.export.last_layer import LinearParameters

IMAGE_SIZE = 160
PET_NAMES, BACKGROUNDS = ("cat", "dog"), ("scenes/forest", "scenes/sea")
PETS_PER_SPLIT = 300  # of each class, for training and again for the audit
RANDOM_RUN_COUNT = 300


def list_warnings(result: Result) -> list[SummaryFinding]:
    return [finding for finding in result.summary.findings if finding.severity == "warning"]


def compose_pets(
    data: Path, tie: float, split: int, seed: int, backgrounds: Sequence[str] = BACKGROUNDS
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the images of half `split`, their labels, and whether each one is on the other class's background."""
    images, labels, is_conflicting = [], [], []
    for label, name in enumerate(PET_NAMES):
        rng = np.random.default_rng([seed, label])
        paths = rng.permutation(sorted((data / "pets/images" / name).iterdir()))[split::2][:PETS_PER_SPLIT]
        scenes = [rng.permutation(sorted((data / scene).iterdir()))[split::2] for scene in backgrounds]
        for index, path in enumerate(paths):
            is_conflicting.append(index >= round(tie * len(paths)))
            round_index, scene_index = divmod(index, len(scene_paths := scenes[label ^ is_conflicting[-1]]))
            sources = path, scene_paths[scene_index], data / "pets/masks" / f"{path.stem}.png"
            pet, scene, mask = (Image.open(source).convert("RGB").resize((IMAGE_SIZE,) * 2) for source in sources)
            if round_index:  # a background that is used again is turned and shifted
                scene = np.roll(np.rot90(scene, round_index), rng.integers(IMAGE_SIZE, size=2), (0, 1))
            images.append(np.where(np.asarray(mask) > 127, pet, scene))
            labels.append(label)
    return np.array(images), np.array(labels), np.array(is_conflicting)


def fit_head(backbone: Model, images: np.ndarray, labels: np.ndarray, path: Path) -> Model:
    """Write `backbone` with a logistic regression on `labels` as its last layer to `path`, and open it."""
    from sklearn.linear_model import LogisticRegression

    from conceptrt.export.storage import write_model

    features = np.array([outputs["features"] for _, outputs in backbone.stream_outputs(images, ["features"])])
    regression = LogisticRegression(max_iter=2000).fit(features, labels)
    signs = np.float32([-0.5, 0.5])
    head = LinearParameters(np.float32(np.outer(signs, regression.coef_)), np.float32(signs * regression.intercept_))
    write_model(backbone.network.copy_with_last_layers((head,)).build_export_model(["layer3"]), path)
    return Model(path)


def build_survey(context: PipelineContext, images: np.ndarray, labels: np.ndarray) -> Survey:
    layer = context.model.network.resolve_layer()
    records = context.images.list_images(list(zip(images, labels.tolist(), strict=True)))
    decoded = context.images.decode_images(context.images.sample_unique_images(records))
    return survey_images(context, layer, WholeImagePass(context, [layer]).stream_images(decoded))


def count_random_slices(context: PipelineContext, survey: Survey) -> int:
    """Return in how many runs a slice is found when 2% to 30% of the images, chosen at random, are errors."""
    rng, count = np.random.default_rng(context.seed), 0
    for error_rate in np.geomspace(0.02, 0.3, RANDOM_RUN_COUNT):
        scores = rng.random(len(survey.records)) - error_rate
        random_survey = replace(survey, scores=scores, predictions=survey.class_indices ^ (scores < 0))
        count += bool(
            find_slices(context, random_survey, list_feature_sets(survey), dict(enumerate(PET_NAMES)), (0, 1))
        )
    return count


def benchmark_pets(data: Path, seed: int, backgrounds: Sequence[str], scratch: Path) -> None:
    from training import MEAN, STD, load_pretrained_model

    module = load_pretrained_model()
    module.reset_classifier(len(PET_NAMES))
    options = {"size": IMAGE_SIZE, "scale": "1/255", "mean": MEAN, "std": STD, "resize": "stretch"}
    export(module, scratch / "backbone.onnx", labels=list(PET_NAMES), **options)
    backbone = Model(scratch / "backbone.onnx")
    print_header("Tied in training / in the audit", "Accuracy", "First warning", "Slices: precision at ten", "Domino")
    for training_tie, audit_tie in ((0.95, 0.95), (1, 1), (0.5, 0.95)):
        training_images, labels, _ = compose_pets(data, training_tie, 0, seed, backgrounds)
        model = fit_head(backbone, training_images, labels, scratch / f"pets-{training_tie}.onnx")
        images, labels, is_conflicting = compose_pets(data, audit_tie, 1, seed, backgrounds)
        result = audit(model, list(zip(images, labels.tolist(), strict=True)), seed=seed)
        result.save(scratch / f"pets-{training_tie}")
        rankings, domino_precision = [item.paths for item in result.slices], "–"
        if training_tie == audit_tie < 1:
            survey = build_survey(context := PipelineContext("evaluate", model, {"seed": seed}), images, labels)
            rows = rank_first_slice(survey.concept_scores, survey.class_indices, survey.predictions, seed)
            domino_precision = format_precision([survey.records[row].name for row in rows], is_conflicting)
            random_slice_count = count_random_slices(context, survey)
        print_row(
            f"{training_tie:.0%} / {audit_tie:.0%}",
            f"{result.performance.accuracy:.1%}",
            next((finding.text for finding in list_warnings(result)), "none"),
            ", ".join(format_precision(names, is_conflicting) for names in rankings) or "none",
            domino_precision,
        )
    print(f"\nWith errors at random, {random_slice_count} of {RANDOM_RUN_COUNT} runs find a slice.")


def format_precision(image_names: Sequence[str], is_conflicting: np.ndarray) -> str:
    return f"{np.mean([is_conflicting[int(name.split()[-1])] for name in image_names[:10]]):.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seed", type=int, default=7)
    parser.add_argument("--backgrounds", nargs=2, default=BACKGROUNDS, help="two directories of images in DATA")
    parser.add_argument("--keep", type=Path, help="a directory in which to keep the reports")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        (scratch := options.keep or Path(directory)).mkdir(parents=True, exist_ok=True)
        benchmark_pets(options.data, options.seed, options.backgrounds, scratch)


if __name__ == "__main__":
    main()
