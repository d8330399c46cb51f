"""Whether repairs gain on real images, and whether the check accepts the right ones. Prints Markdown.

    python benchmarks/repair.py DATA MODELS [--part pets --part planted --part actions] [--cases NAME...]

Each repair is given a small set of real images as `test`, and is then scored on a larger one that it never saw.
Models and audits are cached in MODELS.
The repair was tuned on the planted cues of seed 1 and the pets of seeds 0 and 11.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import numpy as np
from cues import TRANSFORM_BY_GLOBAL_CUE
from harness import print_header, print_row
from planted import CASE_NAMES, CLASS_NAMES, Case
from real_shortcuts import load_or_train_model
from scipy.stats import binomtest
from shortcuts import find_cue_concept_names
from sklearn.linear_model import LogisticRegression
from slices import IMAGE_SIZE, PET_NAMES, compose_pets, fit_head
from training import MEAN, STD, load_pretrained_model, read_image

from conceptrt.engine import Model, Result, audit, load, repair
from conceptrt.engine.repairs import record
from conceptrt.engine.repairs.refitting import apply_last_layer
from conceptrt.export import export

LARGE_GAIN = 0.1
DFR_SUBSET_COUNT = 20
DFR_PENALTIES = (10, 100, 1000)


@dataclass(frozen=True)
class ImageSet:
    """`groups` holds the true value of the spurious attribute."""

    pixels: np.ndarray
    labels: np.ndarray
    groups: np.ndarray

    def select_rows(self, mask: np.ndarray) -> ImageSet:
        return ImageSet(self.pixels[mask], self.labels[mask], self.groups[mask])

    def __add__(self, other: ImageSet) -> ImageSet:
        return ImageSet(*map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True)))

    def to_pairs(self) -> list[tuple[np.ndarray, int]]:
        return list(zip(self.pixels, self.labels.tolist(), strict=True))

    def compute_worst_group(self, predictions: np.ndarray) -> float:
        group_ids = np.unique([self.labels, self.groups], axis=1, return_inverse=True)[1].ravel()
        return (np.bincount(group_ids, predictions == self.labels) / np.bincount(group_ids)).min()


@dataclass(frozen=True)
class Task:
    """One repair. `reference` is the text of the column for last-layer retraining with true groups."""

    name: str
    run: Result
    concepts: list[str]
    images: object
    test: ImageSet
    evaluation: ImageSet
    features: np.ndarray
    reference: str = "–"


def extract_features(model: Model, images: ImageSet) -> np.ndarray:
    return np.array([outputs["features"] for _, outputs in model.stream_outputs(images.pixels, ["features"])])


def load_or_run_audit(directory: Path, run_audit: Callable[[], Result]) -> Result:
    if not (directory / "results.json").exists():
        run_audit().save(directory)
    return load(directory)


def score_dfr(model: Model, training: ImageSet, evaluation: ImageSet, evaluation_features: np.ndarray) -> float:
    """Return the worst group of DFR (Kirichenko et al., 2023): the mean of heads fitted on group-balanced subsets.

    Its penalty is the best one for `evaluation`, which favors it.
    """
    features, rng = extract_features(model, training), np.random.default_rng(0)
    mean, scale = features.mean(axis=0), features.std(axis=0) + 1e-3
    group_ids = np.unique([training.labels, training.groups], axis=1, return_inverse=True)[1].ravel()
    groups = [np.flatnonzero(group_ids == group_id) for group_id in np.unique(group_ids)]
    size, scores = min(map(len, groups)), []
    for penalty in DFR_PENALTIES:
        logits = 0
        for _ in range(DFR_SUBSET_COUNT):
            rows = np.concatenate([rng.permutation(group)[:size] for group in groups])
            head = LogisticRegression(alpha=penalty, max_iter=500).fit(
                (features[rows] - mean) / scale, training.labels[rows]
            )
            logits += head.predict_log_proba((evaluation_features - mean) / scale)
        scores.append(evaluation.compute_worst_group(np.argmax(logits, axis=1)))
    return max(scores)


def list_pet_tasks(options: argparse.Namespace) -> Iterator[Task]:
    """Yield repairs of cats and dogs on scenes. A third of the pets train the head, a third are audited."""
    backbone_path, seed = options.models / "pets-backbone.onnx", options.seed
    if not backbone_path.exists():
        module = load_pretrained_model()
        module.reset_classifier(len(PET_NAMES))
        preprocessing = {"size": IMAGE_SIZE, "scale": "1/255", "mean": MEAN, "std": STD, "resize": "stretch"}
        export(module, backbone_path, labels=list(PET_NAMES), **preprocessing)
    backbone = Model(backbone_path)

    def compose_images(tie: float, split: int, is_held_out: bool = False) -> ImageSet:
        images = ImageSet(*compose_pets(options.data, tie, split, seed))
        return images.select_rows((np.arange(len(images.labels)) % 3 == 0) == is_held_out)

    first, *others = (compose_images(tie, split, True) for tie in (1, 0) for split in (0, 1))
    held_out = sum(others, first)
    is_test = np.arange(len(held_out.labels)) % 100 % 7 == 0  # the same pets on both backgrounds
    test, evaluation = held_out.select_rows(is_test), held_out.select_rows(~is_test)
    features = extract_features(backbone, evaluation)
    balanced_dfr = score_dfr(backbone, compose_images(0.5, 1), evaluation, features)
    for name, training_tie, audit_tie in (("95%", 0.95, 0.95), ("100%", 1, 1), ("twin", 0.5, 0.95)):
        if options.cases and name not in options.cases:
            continue
        model_path, images = options.models / f"pets-{training_tie}-{seed}.onnx", compose_images(audit_tie, 1)
        if not model_path.exists():
            training = compose_images(training_tie, 0)
            fit_head(backbone, training.pixels, training.labels, model_path)
        run = load_or_run_audit(model_path.with_suffix(""), lambda: audit(model_path, images.to_pairs(), seed=seed))  # noqa: B023
        reference = f"{score_dfr(backbone, images, evaluation, features):.0%}" if name == "95%" else "–"
        task = Task("", run, [], images.to_pairs(), test, evaluation, features, f"{reference}; {balanced_dfr:.0%}")
        backgrounds = [max(item.concepts, key=lambda concept: concept.area).name for item in run.classes.values()]
        yield replace(task, name=f"Pets, {name}", concepts=backgrounds)
        if run.slices:
            yield replace(task, name=f"Pets, {name}, by slices", concepts=[item.name for item in run.slices])


def list_planted_tasks(options: argparse.Namespace) -> Iterator[Task]:
    """Yield repairs of the models of shortcuts.py and of their twins, by the concepts that a user would select."""
    for name in options.cases or CASE_NAMES:
        case = Case(options.data, options.models, *name.split("-"), options.seed)
        case.ensure_trained()

        def build_balanced_images(split: str, case: Case = case) -> ImageSet:
            (clean, labels), cued = case.load_split(split), case.build_cued_images(split)[0]
            return ImageSet(clean, labels, np.zeros_like(labels)) + ImageSet(cued, labels, np.ones_like(labels))

        test, evaluation, both = map(build_balanced_images, ("evaluation", "test", "audit"))
        has_cue = case.sample_cue_presence(case.load_split("audit")[1], is_twin=True)
        for is_twin in (False, True):
            model, images = Model(path := case.get_path(is_twin)), case.build_audit_images()
            run = load_or_run_audit(path.with_suffix(""), lambda: audit(model, images, classes=CLASS_NAMES[0]))  # noqa: B023
            if case.cue in TRANSFORM_BY_GLOBAL_CUE:
                concepts = [TRANSFORM_BY_GLOBAL_CUE[case.cue]]
            else:
                concepts = find_cue_concept_names(run, model, case) or [run.ace.classes[0].concepts[0].name]
            task = Task(
                name + ", twin" * is_twin, run, concepts, images, test, evaluation, extract_features(model, evaluation)
            )
            if not is_twin:
                dfr = score_dfr(model, both.select_rows(np.r_[~has_cue, has_cue]), evaluation, task.features)
                task = replace(task, reference=f"–; {dfr:.0%}")
            yield task


def list_action_tasks(options: argparse.Namespace) -> Iterator[Task]:
    """Yield repairs of a sports classifier's backgrounds. Every test image has an unusual one: groups are classes."""
    training_directory, model_path = options.data / "actions/train", options.models / "actions.onnx"
    model = load_or_train_model(training_directory, model_path)
    run = load_or_run_audit(model_path.with_suffix(""), lambda: audit(model, training_directory, classes=options.cases))
    paths = sorted((options.data / "actions/test").glob("*/*"))
    labels = np.array([model.classes.resolve_index(path.parent.name) for path in paths])
    images = ImageSet(np.array([read_image(path, 224) for path in paths]), labels, np.zeros_like(labels))
    is_test = np.arange(len(paths)) % 4 == 0
    test, evaluation = images.select_rows(is_test), images.select_rows(~is_test)
    concepts = [
        concept.name
        for item in run.classes.values()
        for concept in item.concepts
        if concept.significant and concept.location == "surroundings"
    ]
    yield Task("Actions", run, concepts, training_directory, test, evaluation, extract_features(model, evaluation))


def run_task(task: Task, seed: int) -> tuple[dict[str, float], bool, Sequence[bool]]:
    """Print the row of `task`. Return its gains, whether it is significantly worse, and whether it passes.

    It passes or fails with and without `test`. A refused repair writes no model, so its layer is intercepted.
    """
    with (
        mock.patch(
            "conceptrt.engine.api.repair.build_repair_section", wraps=record.build_repair_section
        ) as build_section,
        mock.patch.object(record, "Evidence", wraps=record.Evidence) as create_evidence,
    ):
        options = {"photos": task.images, "test": task.test.to_pairs(), "reaudit": False, "seed": seed}
        section = repair(task.run, concepts=task.concepts, **options).repair
    evidence = record.Evidence(*create_evidence.call_args.args, **create_evidence.call_args.kwargs)
    passes = [item.get_rejection_reason() is None for item in (evidence, replace(evidence, test=None))]
    predictions = [
        apply_last_layer(layer, task.features).argmax(axis=1)
        for (layer,) in build_section.call_args.args[1].last_layers
    ]
    before, after = (item == task.evaluation.labels for item in predictions)
    worst_before, worst_after = map(task.evaluation.compute_worst_group, predictions)
    is_worse = (
        binomtest(int(np.sum(before & ~after)), max(int(np.sum(before != after)), 1), alternative="greater").pvalue
        < 0.025
    )
    print_row(
        task.name,
        f"{worst_before:.0%} / {before.mean():.0%}",
        f"{worst_after:.0%} / {after.mean():.0%}",
        task.reference,
        f"{section.method}, {section.penalty:g}",
        "; ".join("passed" if is_accepted else "refused" for is_accepted in passes),
    )
    return {"accuracy": after.mean() - before.mean(), "worst group": worst_after - worst_before}, is_worse, passes


def main() -> None:
    parts = {"pets": list_pet_tasks, "planted": list_planted_tasks, "actions": list_action_tasks}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", type=Path)
    parser.add_argument("--seed", type=int, default=3)
    parser.add_argument("--part", action="append", choices=parts)
    parser.add_argument("--cases", nargs="+", help="of one part: 95%%, 100%% or twin; planted cues; or sports to audit")
    options = parser.parse_args()
    options.models.mkdir(parents=True, exist_ok=True)
    print_header(
        "Worst group / accuracy", "Before", "After", "DFR on the same images; on balanced ones", "Method, penalty",
        "With `test`; without",
    )  # fmt: skip
    outcomes = [run_task(task, options.seed) for part in options.part or parts for task in parts[part](options)]
    for index, condition in enumerate(("With", "Without")):
        harmful = [passes[index] for _, is_worse, passes in outcomes if is_worse]
        print(f"\n{condition} `test`, {sum(harmful)} of {len(harmful)} significantly worse repairs passed.")
        for measure in ("accuracy", "worst group"):
            helpful = [passes[index] for gains, _, passes in outcomes if gains[measure] >= LARGE_GAIN]
            print(f"Of {len(helpful)} that are ten points better in {measure}, {helpful.count(False)} were refused.")


if __name__ == "__main__":
    main()
