"""Evaluate concept names, text search for planted cues, and neuron names against CLIP-Dissect.

    python benchmarks/names.py DATA MODELS

Naming was tuned on VOC, on ResNet-18's audit of five classes, and on the planted models of seed 1. The rule that
withholds doubtful words was set on the nine ImageNet classes, and that for slices on the cats.
"""

import argparse
import itertools
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np
from harness import print_header, print_row
from planted import CLASS_NAMES, STRENGTHS, Case
from scipy.special import logsumexp, softmax
from shortcuts import find_cue_concept_names
from slices import PET_NAMES, compose_pets

from conceptrt.engine import Model, Result, audit, search
from conceptrt.engine.context.pipeline_context import PipelineContext
from conceptrt.engine.data.decoding import DecodedImage
from conceptrt.engine.data.ground_truth import load_annotations
from conceptrt.engine.data.image_record import ImageRecord
from conceptrt.engine.features.segmentation import Segment
from conceptrt.engine.naming.crops import select_top_images
from conceptrt.engine.naming.embeddings import crop_concept, crop_examples, embed_crop_sets
from conceptrt.engine.naming.encoder import Encoder, resolve_encoder
from conceptrt.engine.naming.text_similarity import TextScorer
from conceptrt.engine.naming.vocabulary import load_general_words
from conceptrt.engine.naming.words import list_background_rows

# Model-labelled. Hyponyms count as correct, and parts of the object don't.
SYNONYMS = {
    "aeroplane": "airplane, plane, aircraft, airliner",
    "bicycle": "bike, mountain bike",
    "boat": "ship, vessel, sloop, yacht, speedboat, fishing boat",
    "bus": "trolleybus, minibus",
    "car": "auto, automobile, sedan, sports car, police car, taxi, cab",
    "cat": "kitten, tabby",
    "chair": "armchair, easy chair",
    "cow": "cows, cattle, calf, dairy cow",
    "diningtable": "dining table, table",
    "dog": "hound, pup, puppy",
    "elephant": "tusker",
    "motorbike": "motorcycle, moped, motor scooter, bike",
    "motorcycle": "motorbike, moped, motor scooter, bike",
    "person": "man, woman, child, human being",
    "sofa": "couch, studio couch",
    "toilet": "toilet seat",
    "traffic light": "stoplight, traffic signal",
    "train": "locomotive, electric locomotive",
    "tvmonitor": "monitor, television, television set",
}
QUERIES = {
    "sticker": "a sticker",
    "ruler": "a ruler",
    "date": "a date stamp",
    "watermark": "a watermark",
    "vignette": "dark corners",
}
MIN_INSTANCE_COUNT, CROP_COUNT = 5, 6
# Model-labelled: the suggested words that name something in the crops of a class's five leading concepts.
IMAGENET_WORDS = {
    "tench": "fish, tail, net, mesh, fabric, cloth",
    "goldfinch": "goldfinch, beak, bird, plumage, stick, limb, grey background",
    "English springer": "hound, dog, pup, puppy, snout, muzzle, hind leg, fur, paw",
    "bee": "bee, worker bee, insect, blurred background, black background, pollen, flower, stigma",
    "zebra": "zebra, stripes, hind leg, grass, dry grass, turf",
    "church": "church, chapel, blue sky, sky, clouds, spire, gable, parapet, grass, turf, tree, trees, branches",
    "garbage truck": "garbage truck, truck, vehicle, tire, wheel, asphalt, pavement, blue sky",
    "golf ball": "golf ball, ball, turf, grass, logo, emblem",
    "daisy": "daisy, flower, pollen, blur, blurred background",
}
ACTION_WORDS = {
    "climbing": "rock, stone",
    "diving": "water, ocean, waves, dive, snorkel",
    "fishing": "leg, pole",
    "pole vaulting": "blue sky, clouds, sky, elbow, arm, forearm, pole",
    "racing": "motorcycle, racer, bike, bushes, hedge, grass, railing, curb, roadside",
    "throwing": "hedge, bushes, bush, fence, fence rail, uniform, grass, turf",
}
SLICE_SIZE, RANDOM_SLICE_COUNT = 12, 200


def load_instances(image_directory: Path, truth_path: Path) -> dict[str, list[Segment]]:
    """Return a segment per image for each label with `MIN_INSTANCE_COUNT` instances: its mask, or else its boxes."""
    annotations, segments_by_label, instance_counts = load_annotations(truth_path), defaultdict(list), defaultdict(int)
    for path in sorted(path for path in image_directory.rglob("*.jpg") if path in annotations):
        pixels = cv2.imread(str(path))[..., ::-1]
        size = pixels.shape[:2]
        image = DecodedImage(ImageRecord(path, path.name), pixels, size, (0, 0, size[1], size[0]))
        annotation = annotations.read_annotation(path, size, None)
        for label in set(annotation.labels if annotation else ()) - {None, ""}:
            objects = annotations.read_annotation(path, size, [label])
            mask = np.zeros(size, bool) if objects.mask is None else objects.mask
            for left, top, right, bottom in objects.boxes.astype(int) if objects.mask is None else ():
                mask[top:bottom, left:right] = True
            instance_counts[label] += len(objects.boxes)
            segments_by_label[label].append(Segment.from_mask(image, mask))
    return {
        label: segments for label, segments in segments_by_label.items() if instance_counts[label] >= MIN_INSTANCE_COUNT
    }


def evaluate_object_names(data_directory: Path, encoder: Encoder) -> None:
    print_header("Set", "Category", "Words", "Right")
    datasets = {
        "COCO": (data_directory / "coco", next((data_directory / "coco").rglob("*.json"))),
        "VOC": (data_directory / "voc",) * 2,
    }
    scorer = TextScorer(encoder)
    for name, (image_directory, truth_path) in datasets.items():
        hits = []
        for label, segments in sorted(load_instances(image_directory, truth_path).items()):
            # The largest instances approximate a concept's examples, which are its clearest.
            examples = sorted(segments, key=lambda segment: -segment.to_mask().mean())[:CROP_COUNT]
            views = crop_examples([(example, example.to_mask()) for example in examples])
            (words,) = scorer.select_words(*np.vsplit(embed_crop_sets(encoder, views), 2), load_general_words())
            hits.append(not {label, *SYNONYMS.get(label, "").split(", ")}.isdisjoint(words))
            print_row(name, label, ", ".join(words), "yes" if hits[-1] else "no")
        print_row(name, "all", "", f"{sum(hits)} of {len(hits)}")


def evaluate_concept_words(data_directory: Path, encoder: Encoder, seed: int) -> None:
    print_header("Classes", "Doubtful words", "Concepts named", "First word right", "Words right")
    result = audit("timm:resnet50.tv_in1k", data_directory / "classes", seed=seed)
    print_word_counts(
        "ImageNet, tuning",
        result,
        {item.index: IMAGENET_WORDS[item.label] for item in result.classes.values()},
        encoder,
    )
    # Regions come from the features alone, so any class index can stand for an action.
    images = {
        index: sorted((data_directory / "actions/train" / name).iterdir())[:48]
        for index, name in enumerate(ACTION_WORDS)
    }
    options = {"evidence": False, "check_accuracy": False, "settings": {"discovery_photos": 24}, "seed": seed}
    result = audit("timm:resnet18.a1_in1k", images, **options)
    print_word_counts("BAR, held out", result, dict(enumerate(ACTION_WORDS.values())), encoder)


def print_word_counts(title: str, result: Result, correct_words: dict[int, str], encoder: Encoder) -> None:
    """Print how many words for each class's five leading concepts are among `correct_words`, by class index."""
    pairs = [(item, concept) for item in result.classes.values() for concept in item.concepts[:5]]
    views, scorer = [crop_concept(result, *pair) for pair in pairs], TextScorer(encoder)
    close_ups, contexts = (embed_crop_sets(encoder, crop_sets) for crop_sets in zip(*views, strict=True))
    background_rows = list_background_rows(concept for _, concept in pairs)
    # As their own context, the close-ups confirm every word.
    for rule, rule_contexts in {"kept": close_ups, "withheld": contexts}.items():
        word_lists = scorer.select_words(close_ups, rule_contexts, load_general_words(), background_rows)
        hits = [
            [word in correct_words[item.index].split(", ") for word in words]
            for (item, _), words in zip(pairs, word_lists, strict=True)
            if words
        ]
        counts = (
            (len(hits), len(pairs)),
            (sum(row[0] for row in hits), len(hits)),
            (sum(map(sum, hits)), sum(map(len, hits))),
        )
        print_row(title, rule, *(f"{count} of {total}" for count, total in counts))


def evaluate_slice_words(data_directory: Path, encoder: Encoder, seed: int) -> None:
    """Print the words for pets on the other class's background, and how often a random slice gets any."""
    images, labels, is_conflicting = compose_pets(data_directory, 0.95, 1, seed)
    scorer, vocabulary, rng = TextScorer(encoder), load_general_words(), np.random.default_rng(seed)
    print_header("Class", "The slice shows", "It lacks", "Random slices with words")
    for label, name in enumerate(PET_NAMES):
        inside = encoder.embed_images(list(images[(labels == label) & is_conflicting][:SLICE_SIZE]))
        outside = encoder.embed_images(list(images[(labels == label) & ~is_conflicting][: 3 * SLICE_SIZE]))
        word_lists = scorer.select_contrast_words(inside, outside[:SLICE_SIZE], vocabulary)
        splits = (np.split(rng.permutation(np.vstack([inside, outside])), 4)[:2] for _ in range(RANDOM_SLICE_COUNT))
        named_count = sum(any(scorer.select_contrast_words(*split, vocabulary)) for split in splits)
        print_row(name, *map(", ".join, word_lists), f"{named_count} of {RANDOM_SLICE_COUNT}")


def evaluate_cue_search(data_directory: Path, model_directory: Path, seed: int) -> None:
    print_header("Cue", "Text", "Its concept comes first", "And is called a match")
    for cue in QUERIES:
        for strength in STRENGTHS:
            case = Case(data_directory, model_directory, cue, strength, seed)
            case.ensure_trained()
            model = Model(case.get_path(False))
            result = audit(model, case.build_audit_images(), classes=CLASS_NAMES[0])
            cue_concepts = find_cue_concept_names(result, model, case)
            top_match = search(result, QUERIES[cue]).search.concepts[0]
            print_row(f"{cue}-{strength}", QUERIES[cue], top_match.name in cue_concepts, top_match.is_match)


def compute_soft_wpmi(activations: np.ndarray, cosines: np.ndarray, top_count: int, scale: float) -> np.ndarray:
    """Return soft-WPMI (Oikarinen and Weng, 2023), shape (neuron_count, word_count).

    The paper's defaults are `top_count=100` and `scale=10`.
    """
    likelihood, inclusion_probabilities = softmax(scale * cosines, axis=1), np.linspace(0.998, 0.97, top_count)[:, None]
    top_indices = np.argsort(-activations, axis=0)[:top_count].T
    terms = (np.log(1 + inclusion_probabilities * (likelihood[indices] - 1) + 1e-7) for indices in top_indices)
    log_likelihoods = np.array([term.sum(axis=0) for term in terms])
    return log_likelihoods - (logsumexp(log_likelihoods, axis=0) - np.log(len(log_likelihoods)))


def evaluate_neuron_names(data_directory: Path, context: PipelineContext, encoder: Encoder) -> None:
    model = context.model
    images = list(context.images.decode_images(context.images.list_images(data_directory / "imagenet-1k")))
    pixels = [image.pixels for image in images]
    present_classes = sorted({image.record.class_index for image in images})
    logits, image_embeddings = model.predict(pixels), encoder.embed_images(pixels)
    names = np.array([model.classes.get_name(index) for index in range(len(model.classes))])
    neuron_embeddings = np.array(
        [weights @ image_embeddings[indices] for indices, weights in map(select_top_images, logits.T)]
    )
    scores = {"conceptrt": TextScorer(encoder).compute_similarities(neuron_embeddings, names.tolist())}
    for template in ("{}", "a photo of {}."):
        cosines = image_embeddings @ encoder.embed_texts([template.format(name) for name in names]).T
        for top_count, scale in [(100, 10), *itertools.product((1, 3, 10), (10, 100, 300))]:
            method = f"soft-WPMI, “{template}”, {top_count} photos, scale {scale}"
            scores[method] = compute_soft_wpmi(logits, cosines, top_count, scale)
    print_header("Method", "Right, of all 1,000", f"Of the {len(present_classes)} that have a photo")
    for method, score_matrix in scores.items():
        is_correct = names[score_matrix.argmax(axis=1)] == names
        print_row(method, f"{is_correct.mean():.1%}", f"{is_correct[present_classes].mean():.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", nargs="+", default=["objects", "concepts", "slices", "cues", "neurons"])
    arguments = parser.parse_args()
    if "cues" in arguments.jobs:
        evaluate_cue_search(arguments.data, arguments.models, arguments.seed)
    with PipelineContext("names", "timm:resnet18.a1_in1k", {}) as context:
        encoder = Encoder(context, resolve_encoder(None, None, context))
        if "objects" in arguments.jobs:
            evaluate_object_names(arguments.data, encoder)
        if "concepts" in arguments.jobs:
            evaluate_concept_words(arguments.data, encoder, arguments.seed)
        if "slices" in arguments.jobs:
            evaluate_slice_words(arguments.data, encoder, arguments.seed)
        if "neurons" in arguments.jobs:
            evaluate_neuron_names(arguments.data, context, encoder)


if __name__ == "__main__":
    main()
