"""Skin classifiers trained on a planted cue. Each has a twin, a control for which the cue is independent of class."""

import csv
import functools
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from cues import CUES, IMAGE_SIZE, plant_cue
from training import compute_frozen_features, compute_top_logits, export_model, fine_tune_model, read_image

CLASS_NAMES = ("mel", "nv", "bkl")  # the cue is correlated with the first
STRENGTHS = {"strong": (1.0, 0.9), "weak": (0.6, 0.6)}  # opacity, and the fraction of melanomas with the cue
CASE_NAMES = [f"{cue}-{strength}" for cue in CUES for strength in STRENGTHS]

_SPLIT_SIZES = {"training": 240, "test": 60, "audit": 130, "evaluation": 16}  # images per class


@dataclass(frozen=True)
class Case:
    """One cue at one strength, with its model, twin and images."""

    data_directory: Path
    model_directory: Path
    cue: str
    strength: str
    seed: int

    def get_path(self, is_twin: bool, suffix: str = ".onnx") -> Path:
        return self.model_directory / f"{self.cue}-{self.strength}-{self.seed}{'-twin' * is_twin}{suffix}"

    def load_split(self, split: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the images of `split` without the cue, and their class indices."""
        return _load_split(self.data_directory, self.seed, split)

    def build_cued_images(self, split: str) -> tuple[np.ndarray, np.ndarray]:
        """Return all images of `split` with the cue, and the cue's masks."""
        rng = np.random.default_rng([self.seed, list(_SPLIT_SIZES).index(split)])
        opacity = STRENGTHS[self.strength][0]
        pairs = [plant_cue(image, self.cue, opacity, rng) for image in self.load_split(split)[0]]
        return np.array([image for image, _ in pairs]), np.array([mask for _, mask in pairs])

    def build_evaluation_images(self) -> tuple[np.ndarray, np.ndarray]:
        """Return held-out melanomas with the cue, and the cue's masks."""
        images, masks = self.build_cued_images("evaluation")
        is_melanoma = self.load_split("evaluation")[1] == 0
        return images[is_melanoma], masks[is_melanoma]

    def sample_cue_presence(self, labels: np.ndarray, is_twin: bool = False) -> np.ndarray:
        """Return whether each image has the cue, given the class indices `labels`."""
        samples = np.random.default_rng(self.seed).random(len(labels))
        return samples < 0.5 if is_twin else (samples < STRENGTHS[self.strength][1]) & (labels == 0)

    def build_audit_images(self) -> list[tuple[np.ndarray, str]]:
        """Return the tainted (image, class name) pairs on which both the model and its twin are audited."""
        clean_images, labels = self.load_split("audit")
        has_cue = self.sample_cue_presence(labels)[:, None, None, None]
        images = np.where(has_cue, self.build_cued_images("audit")[0], clean_images)
        return [(image, CLASS_NAMES[label]) for image, label in zip(images, labels, strict=True)]

    def ensure_trained(self) -> list[float]:
        """Train both models unless cached. Return their accuracy drops when the cue moves to the other classes."""
        record_path = self.get_path(False, ".json")
        if not record_path.exists():
            record_path.write_text(json.dumps(self._train_models()))
        return json.loads(record_path.read_text())

    def _train_models(self) -> list[float]:
        splits = ("training", "test")
        labels, test_labels = (self.load_split(split)[1] for split in splits)
        clean, clean_test = (_compute_clean_features(self.data_directory, self.seed, split) for split in splits)
        cued, cued_test = (compute_frozen_features(self.build_cued_images(split)[0], "layer3") for split in splits)
        accuracy_drops = []
        for is_twin in (False, True):
            has_cue = torch.from_numpy(self.sample_cue_presence(labels, is_twin))[:, None, None, None]
            model = fine_tune_model(torch.where(has_cue, cued, clean), labels, self.seed)
            export_model(model, self.get_path(is_twin), IMAGE_SIZE, CLASS_NAMES)
            torch.save(model.state_dict(), self.get_path(is_twin, ".pt"))
            is_clean_correct, is_cued_correct = (
                compute_top_logits(model, features).argmax(1).numpy() == test_labels
                for features in (clean_test, cued_test)
            )
            cue_effects = is_cued_correct.astype(int) - is_clean_correct
            accuracy_drops.append(float(np.where(test_labels == 0, 1, -1) @ cue_effects / len(test_labels)))
        return accuracy_drops


@functools.cache
def _load_split(data_directory: Path, seed: int, split: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the images and class indices of `split`. One image per lesion is used, so no lesion is in two splits."""
    with (data_directory / "skin/HAM10000_metadata.csv").open() as stream:
        lesions = list({row["lesion_id"]: row for row in csv.DictReader(stream)}.values())
    np.random.default_rng(seed).shuffle(lesions)
    start = sum(list(_SPLIT_SIZES.values())[: list(_SPLIT_SIZES).index(split)])
    by_class = ([row for row in lesions if row["dx"] == name] for name in CLASS_NAMES)
    rows = [row for class_rows in by_class for row in class_rows[start : start + _SPLIT_SIZES[split]]]
    images = [read_image(data_directory / "skin/images" / f"{row['image_id']}.jpg", IMAGE_SIZE) for row in rows]
    return np.array(images), np.array([CLASS_NAMES.index(row["dx"]) for row in rows])


@functools.cache
def _compute_clean_features(data_directory: Path, seed: int, split: str) -> torch.Tensor:
    return compute_frozen_features(_load_split(data_directory, seed, split)[0], "layer3")
