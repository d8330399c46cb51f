"""The demo's two tiny models and their scenes, for any test that needs a classifier.

Both take 96 × 96 images. Their layers are `stem` (16 × 24 × 24), `block1` and `block2` (32 × 12 × 12;
`block2` is the default) and `block3` (48 × 4 × 4).
"""

import numpy as np

from conceptrt.engine.data.image_record import compute_content_digest
from conceptrt.engine.demos.materials import CLEAN_MODEL_PATH, TAINTED_MODEL_PATH, encode_scenes, write_tracked_files
from conceptrt.engine.demos.scenes import CLASS_NAMES, HIERARCHY, SCENE_SIZE, WATERMARKED_CLASS, draw_scenes

__all__ = [
    "CLASS_NAMES",
    "CLEAN_MODEL_PATH",
    "HIERARCHY",
    "TAINTED_MODEL_PATH",
    "WATERMARKED_CLASS",
    "compute_watermark_overlap",
    "draw_labeled_scenes",
    "draw_scenes",
    "to_labeled_pairs",
    "write_class_directories",
]


def to_labeled_pairs(scenes):
    """Convert `scenes` to the (pixels, label) pairs that every analysis accepts."""
    return [(scene.pixels, scene.class_name) for scene in scenes]


def draw_labeled_scenes(scenes_per_class=20, *, watermarked_classes=(WATERMARKED_CLASS,), seed=0):
    return to_labeled_pairs(draw_scenes(scenes_per_class, watermarked_classes=watermarked_classes, seed=seed))


def write_class_directories(directory, scenes_per_class=20, *, watermarked_classes=(WATERMARKED_CLASS,), seed=0):
    """Write `directory/boat/boat-000.png` and so on, and return `directory`."""
    write_tracked_files(
        directory, encode_scenes(draw_scenes(scenes_per_class, watermarked_classes=watermarked_classes, seed=seed))
    )
    return directory


def compute_watermark_overlap(result, concept, scenes):
    """Return the mean fraction of each example mask of `concept` that lies in the watermark's box.

    `result` comes from a run on `scenes`, passed as arrays or as the demo's files.
    """
    by_digest = {compute_content_digest(scene.pixels): scene for scene in scenes}
    keys = [key.removeprefix("photo/") for key in concept.examples.photos]
    if keys[0] not in by_digest:
        by_digest = dict(zip(map(compute_content_digest, encode_scenes(scenes).values()), scenes, strict=True))
    overlaps = []
    for key, mask in zip(keys, np.unpackbits(result.arrays[concept.examples.masks], axis=2), strict=True):
        box = np.multiply(by_digest[key].watermark_box or (0, 0, 0, 0), len(mask) / SCENE_SIZE)
        left, top, right, bottom = np.rint(box).astype(int)
        overlaps.append(mask[top:bottom, left:right].sum() / mask.sum())
    return float(np.mean(overlaps))
