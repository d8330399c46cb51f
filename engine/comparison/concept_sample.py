"""The images, masks and donors on which one class's concepts are measured. They are the same for every model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr

from ..attribution.shares import merge_group_masks
from ..concepts.bank import ConceptBank
from ..data.decoding import DecodedImage
from ..metrics.hypotheses import ALPHA
from ..naming.embeddings import load_distinct_examples
from ..results.concepts import MIN_PAIR_COUNT, ClassResult, Concept
from ..results.result import StoredResult

_MAX_STORED_DONORS = 8
_MIN_SENSITIVITY = 0.5  # below it, other classes show the concept alike, and the presence test can't find it
_MAX_PREVALENCE_RATIO = 0.7  # new images fall somewhat short of those that the concept was fitted on anyway


class Donor(NamedTuple):
    """A concept's `mask` in an `image` that shows it. A stored image has no file to decode again."""

    image: DecodedImage
    mask: np.ndarray
    is_stored: bool


@dataclass(frozen=True)
class SampledConcept:
    """One concept, with its near-duplicates, in the images of a `ConceptSample`."""

    concept: Concept
    masks: dict[int, np.ndarray]
    """Its mask in each image of the sample that shows it, by row."""
    donors: list[Donor]
    found_count: int | None
    """As in `ShareRow`."""
    missing_rows: list[int]
    """The class's images that would have to gain the concept to restore the run's prevalence."""

    @property
    def pasted_rows(self) -> list[int]:
        """`missing_rows`, unless the run showed that its model does not rely on the concept."""
        return [] if self.concept.significant is False else self.missing_rows

    def get_donor(self, row: int) -> Donor:
        return self.donors[row % len(self.donors)]


@dataclass(frozen=True)
class ConceptSample:
    """The first `class_image_count` of `images` are the class's. `masks` partitions each of those."""

    images: list[DecodedImage]
    class_image_count: int
    masks: list[np.ndarray]
    concepts: list[SampledConcept]


def sample_concepts(
    result: StoredResult,
    class_result: ClassResult,
    bank: ConceptBank,
    class_images: Sequence[DecodedImage],
    other_images: Sequence[DecodedImage],
) -> ConceptSample:
    """Find the concepts of `class_result` of `result` in the images, and choose the donors to paste them from."""
    images, image_count, test = [*class_images, *other_images], len(class_images), bank.presence_test
    # Segmenting an image takes about a hundred forward passes, so other classes are then taken to lack the concepts.
    detections = bank.detect_concepts(class_images if bank.extractor.uses_segments else images, class_result.label)
    group_ids, concepts = np.array(class_result.get_concept_group_ids()), []
    masks, present_masks = ([merge_group_masks(pair[side], group_ids) for pair in detections] for side in (0, 1))
    for group_id in range(group_ids.max() + 1):
        rank = int(np.argmax(group_ids == group_id))
        concept, found_count, missing_rows = class_result.concepts[rank], None, []
        is_testable = test.sensitivities[rank] >= _MIN_SENSITIVITY
        candidates = enumerate(present_masks if is_testable else masks[:image_count])
        by_row = {row: image_masks[group_id] for row, image_masks in candidates if image_masks[group_id].any()}
        donors = [Donor(images[row], mask, is_stored=False) for row, mask in by_row.items() if row < image_count]
        if is_testable:
            is_present = np.isin(np.arange(image_count), list(by_row))
            found_count, missing_rows = len(donors), _select_missing_rows(is_present, test.prevalences[rank])
        if missing_rows or len(donors) < MIN_PAIR_COUNT:  # those few may be false alarms
            examples = load_distinct_examples(result, class_result, concept, _MAX_STORED_DONORS)
            donors = [Donor(example.image, mask, is_stored=True) for example, mask in examples]
        concepts.append(SampledConcept(concept, by_row, donors, found_count, missing_rows))
    return ConceptSample(images, image_count, masks[:image_count], concepts)


def _select_missing_rows(is_present: np.ndarray, prevalence: float) -> list[int]:
    """Return evenly spaced rows that would raise `is_present` to `prevalence`, if it is significantly below that."""
    found_count, expected_count = int(is_present.sum()), prevalence * len(is_present)
    if found_count >= _MAX_PREVALENCE_RATIO * expected_count:
        return []
    if found_count and bdtr(found_count, len(is_present), prevalence) > ALPHA:
        return []
    absent_rows = np.flatnonzero(~is_present)
    return absent_rows[np.linspace(0, len(absent_rows) - 1, round(expected_count) - found_count, dtype=int)].tolist()
