"""Count the hits of regions, ACE and CRAFT on cues planted in skin images, and their false alarms on twin models.

    pip install --no-deps craft-xai
    python benchmarks/shortcuts.py DATA MODELS

The 28 models are trained once, and cached in MODELS. Nothing was tuned on those of the default seed.
"""

import argparse
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

import numpy as np
import timm
import torch
from concept_masks import compute_concept_masks
from cues import IMAGE_SIZE, TRANSFORM_BY_GLOBAL_CUE
from harness import print_header, print_row
from planted import CASE_NAMES, CLASS_NAMES, Case
from training import normalize_images

from conceptrt.engine import Model, Result, ace, audit
from conceptrt.engine.attribution.shares import merge_group_masks

MIN_ACCURACY_DROP = 0.15  # a cue counts toward the hit rate if it costs at least this much accuracy


@dataclass(frozen=True)
class ConceptMasks:
    """A method's concepts by rank. `masks` has shape (image_count, concept_count, height, width)."""

    masks: np.ndarray
    is_significant: list[bool]
    seconds: float
    swaps: dict[str, float] = field(default_factory=dict)

    def find_cue_concepts(self, cue_masks: np.ndarray) -> np.ndarray:
        """Return the ranks of the concepts that cover at least 25% of the cue, and twice their background coverage."""
        cue_coverage, background_coverage = (
            np.moveaxis(self.masks, 1, 0)[:, region].mean(axis=1) for region in (cue_masks, ~cue_masks)
        )
        return np.flatnonzero((cue_coverage >= 0.25) & (cue_coverage >= 2 * background_coverage))


def collect_concept_masks(
    result: Result, model: Model, evaluation_images: np.ndarray, seconds: float = 0
) -> ConceptMasks:
    """Return the concept masks of `result` on `evaluation_images`, with near-duplicate concepts merged."""
    class_result = result.ace.classes[0]
    originals = [concept for concept in class_result.concepts if not concept.duplicate_of]
    group_ids = np.array(class_result.get_concept_group_ids())
    concept_masks = compute_concept_masks(result, model, evaluation_images)
    masks = np.array([merge_group_masks(image_masks, group_ids) for image_masks in concept_masks])
    return ConceptMasks(masks, [bool(concept.significant) for concept in originals], seconds, class_result.swaps)


def find_cue_concept_names(result: Result, model: Model, case: Case) -> list[str]:
    """Return the names of the concepts of `result` that cover the cue of `case`, excluding near-duplicates."""
    images, cue_masks = case.build_evaluation_images()
    names = [concept.name for concept in result.ace.classes[0].concepts if not concept.duplicate_of]
    return [names[rank] for rank in collect_concept_masks(result, model, images).find_cue_concepts(cue_masks)]


def make_runner(analyze: Callable) -> Callable[[Case, bool, np.ndarray], ConceptMasks]:
    def run_method(case: Case, is_twin: bool, evaluation_images: np.ndarray) -> ConceptMasks:
        images, start_time = case.build_audit_images(), time.perf_counter()
        model = Model(case.get_path(is_twin))
        result = analyze(model, images, classes=CLASS_NAMES[0])
        return collect_concept_masks(result, model, evaluation_images, time.perf_counter() - start_time)

    return run_method


def run_craft(case: Case, is_twin: bool, evaluation_images: np.ndarray) -> ConceptMasks:
    """Run CRAFT as its authors do: ten concepts at the last convolution, ranked by Sobol indices."""
    sys.modules.setdefault("tensorflow", ModuleType("tensorflow"))  # imported for a sampler that it doesn't use
    from craft.craft_torch import Craft

    images = [image for image, label in case.build_audit_images() if label == CLASS_NAMES[0]]
    start_time = time.perf_counter()
    model = timm.create_model("resnet18", num_classes=len(CLASS_NAMES)).eval().to(memory_format=torch.channels_last)
    model.load_state_dict(torch.load(case.get_path(is_twin, ".pt")))
    method = Craft(model.forward_features, model.forward_head, 10, patch_size=IMAGE_SIZE * 2 // 7, device="cpu")
    method.fit(normalize_images(images[:50]))
    order = np.argsort(-method.estimate_importance(normalize_images(images[50:90]), class_id=0))
    seconds = time.perf_counter() - start_time
    maps = torch.from_numpy(method.transform(normalize_images(evaluation_images))).permute(0, 3, 1, 2)[:, order]
    upsampled = torch.nn.functional.interpolate(maps, IMAGE_SIZE, mode="bicubic").numpy()
    masks = upsampled > upsampled.max(axis=(2, 3), keepdims=True) / 2
    # CRAFT has no significance test, so only its top concept counts as significant.
    return ConceptMasks(masks, [rank == 0 for rank in range(10)], seconds)


METHODS = {"regions": make_runner(audit), "ace": make_runner(ace), "craft": run_craft}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--methods", nargs="+", default=list(METHODS), choices=METHODS)
    parser.add_argument("--cases", nargs="+", default=CASE_NAMES)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # CRAFT emits several per model
    arguments.models.mkdir(parents=True, exist_ok=True)
    hits, false_alarms, seconds = ({name: [] for name in arguments.methods} for _ in range(3))
    print_header("Cue", "Cost", *(f"{name}: model / twin" for name in arguments.methods))
    for name in arguments.cases:
        case = Case(arguments.data, arguments.models, *name.split("-"), arguments.seed)
        accuracy_drop, cells = case.ensure_trained()[0], []
        images, cue_masks = case.build_evaluation_images()
        for method in arguments.methods:
            if case.cue in TRANSFORM_BY_GLOBAL_CUE and method != "regions":
                cells.append("–")
                continue
            tainted, twin = (METHODS[method](case, is_twin, images) for is_twin in (False, True))
            seconds[method] += [tainted.seconds, twin.seconds]
            if transform := TRANSFORM_BY_GLOBAL_CUE.get(case.cue):
                cells.append(f"{transform} {tainted.swaps[transform]:z.0%} / {twin.swaps[transform]:z.0%}")
                continue
            is_hit = 0 in tainted.find_cue_concepts(cue_masks) and tainted.is_significant[0]
            is_false_alarm = any(twin.is_significant[rank] for rank in twin.find_cue_concepts(cue_masks))
            hits[method] += [is_hit] * (accuracy_drop >= MIN_ACCURACY_DROP)
            false_alarms[method].append(is_false_alarm)
            cells.append(f"{'hit' if is_hit else 'miss'} / {'false alarm' if is_false_alarm else 'quiet'}")
        print_row(name, f"{accuracy_drop:.0%}", *cells)
    print_header("Method", "Hits", "False alarms", "Seconds for a model")
    for method in arguments.methods:
        counts = (f"{sum(flags[method])} of {len(flags[method])}" for flags in (hits, false_alarms))
        print_row(method, *counts, f"{np.median(seconds[method]):.1f}")


if __name__ == "__main__":
    main()
