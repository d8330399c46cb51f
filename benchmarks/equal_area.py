"""Compare regions and ACE at equal area: the effect of keeping or occluding the top 40% of an image.

    python benchmarks/equal_area.py timm:resnet50.tv_in1k DATA/classes

Each method ranks its concepts on 80 images of a class. In the held-out images, concepts are selected by share per
unit area until they cover exactly 40%, the last one from its center outward. That mask or its complement is occluded.
"""

import argparse
from pathlib import Path

import cv2
import numpy as np
from concept_masks import compute_concept_masks
from harness import print_header, print_row

from conceptrt.engine import Model, Result, audit
from conceptrt.engine.data.image_record import ImageRecord
from conceptrt.engine.metrics.intervals import compute_wilson_interval

# Not used for tuning regions or shares: English springer, garbage truck, golf ball and daisy.
HELD_OUT_CLASSES = ("n02102040", "n03417042", "n03445777", "n11939491")
AREA_FRACTION, AUDIT_IMAGE_COUNT, GRAY_LEVEL = 0.4, 80, 118


def build_top_masks(model: Model, result: Result, paths: list[Path]) -> list[np.ndarray]:
    """Return each image's mask of the `AREA_FRACTION` of its pixels with the highest share per unit area."""
    share_density = {
        concept.name: concept.share / max(concept.area, 1e-6) for concept in result.ace.classes[0].concepts
    }
    concepts, masks = result.ace.classes[0].concepts, []
    for concept_masks in compute_concept_masks(result, model, paths):
        priority = np.zeros(model.preprocessing.size)
        order = np.argsort([share_density[concept.name] for concept in concepts], kind="stable")
        for rank, mask in enumerate(concept_masks[order].astype(np.uint8), start=1):
            distance = cv2.distanceTransform(mask, cv2.DIST_L2, 3).clip(max=999)
            priority = np.where(mask, 1000 * rank + distance, priority)
        pixel_ranks = np.argsort(np.argsort(-priority, axis=None, kind="stable"))
        masks.append(pixel_ranks.reshape(priority.shape) < AREA_FRACTION * priority.size)
    return masks


def evaluate_masks(model: Model, class_index: int, paths: list[Path], masks: list[np.ndarray]) -> np.ndarray:
    """Return, per correctly classified image, (correct with only the mask, incorrect with the mask occluded)."""
    images = [model.decode_image(ImageRecord.from_source(path, 0)).pixels for path in paths]
    occluded_images = (
        np.where(is_visible, image, GRAY_LEVEL)
        for image, mask in zip(images, masks, strict=True)
        for is_visible in (True, mask[..., None], ~mask[..., None])
    )
    predictions = [outputs["logits"].argmax() for _, outputs in model.stream_outputs(occluded_images, ["logits"])]
    is_correct = np.reshape(predictions, (-1, 3)) == class_index
    return is_correct[is_correct[:, 0], 1:] ^ [False, True]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("photos", type=Path)
    parser.add_argument("--classes", nargs="+", default=HELD_OUT_CLASSES)
    parser.add_argument("--methods", nargs="+", default=["regions", "ace"])
    arguments = parser.parse_args()
    model, rng = Model(arguments.model), np.random.default_rng(0)
    directories = sorted(arguments.photos.iterdir())
    paths = {directory.name: rng.permutation(sorted(directory.iterdir())).tolist() for directory in directories}
    audit_paths = {name: class_paths[:AUDIT_IMAGE_COUNT] for name, class_paths in paths.items()}
    print_header("Method", "Class", "Photos", "Kept", "Broken")
    for method in arguments.methods:
        rows = {}
        for name in arguments.classes:
            result = audit(model, audit_paths, method=method, classes=name, settings={"evidence_photos": 4})
            held_out_paths, class_index = paths[name][AUDIT_IMAGE_COUNT:], model.classes.resolve_index(name)
            masks = build_top_masks(model, result, held_out_paths)
            rows[model.classes.get_name(class_index)] = evaluate_masks(model, class_index, held_out_paths, masks)
        for name, outcomes in (rows | {"All": np.concatenate(list(rows.values()))}).items():
            cells = (
                "{:.0%} ({:.0%}–{:.0%})".format(count / len(outcomes), *compute_wilson_interval(count, len(outcomes)))
                for count in outcomes.sum(axis=0)
            )
            print_row(method, name, len(outcomes), *cells)


if __name__ == "__main__":
    main()
