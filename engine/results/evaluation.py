"""The `summary`, `performance`, `slices` and `rare_concepts` sections."""

from typing import Literal

from .concepts import Interval, StoredImage
from .paths import UserPaths
from .record import Record

SliceSource = Literal["concept", "attribute", "column"]
ErrorKind = Literal["errors", "misses", "false_positives", "false_detections", "poor_masks", "large_errors"]

MIN_SLICE_ERRORS = 6  # in a class; with fewer, a test on half of its images can hardly be significant


class ObjectRemoval(Record):
    """The recall on annotated images of a class, one from each group, before and after their object is removed."""

    image_count: int
    recall: float
    recall_without_object: float
    recall_without_control: float
    """After the removal of a region of the same shape elsewhere in the image."""
    other_rate: float | None
    """How often the class is predicted for other classes' images without their objects. None if there are none."""
    p: float
    """Of Fisher's exact test that `recall_without_object` exceeds `other_rate`."""

    @property
    def needs_object(self) -> bool:
        """Whether removing the object costs most of the recall that the control leaves."""
        return self.recall_without_object < self.recall_without_control / 2


class ErrorCount(Record):
    error_count: int
    image_count: int
    rate: float
    interval: Interval


class NormalClassErrors(Record):
    """The errors at the boundary between the normal class and all others, such as defects."""

    label: str
    misses: ErrorCount | None
    """Images of the other classes that were predicted as normal. None if only the normal class was asked for."""
    false_rejects: ErrorCount
    """Normal images that were predicted as any other class."""


class ClassPerformance(Record):
    label: str
    index: int
    image_count: int
    recall: float | None = None
    """Of a detector's objects at a score of 0.25, and of a segmenter's pixels. None for a regressor's output."""
    recall_interval: Interval | None = None
    """A 95% interval in which the images of one group count as dependent."""
    precision: float | None = None
    """None if the class was never predicted."""
    object_count: int | None = None
    average_precision: float | None = None
    """A detector's, at an IoU of 0.5."""
    iou: float | None = None
    """A segmenter's, over the pixels of all images."""
    mean_absolute_error: float | None = None
    score_interval: Interval | None = None
    """The 95% interval of whichever of the three fields above the task has."""
    object_removal: ObjectRemoval | None = None
    """From a run with a ground truth."""


class LabelConflict(Record):
    """Copies or near-duplicates of one image whose labels differ. `labels` has an entry for each of `paths`."""

    labels: list[str]
    paths: UserPaths


class Performance(Record):
    """How often the model is right on the labeled images that the run read."""

    task: Literal["classification", "multilabel", "detection", "segmentation", "regression"] = "classification"
    """What was measured. A detector or segmenter without a ground truth is measured on its images' labels."""
    image_count: int
    accuracy: float | None = None
    """The fraction of images with exactly the right labels, or of a segmenter's pixels. Otherwise None."""
    accuracy_interval: Interval | None = None
    confusion: dict[str, dict[str, int]] = {}  # noqa: RUF012
    """For each true class of a single-label classifier, the number of its images by predicted class."""
    mean_average_precision: float | None = None
    mean_iou: float | None = None
    mean_absolute_error: float | None = None
    score_interval: Interval | None = None
    """The 95% interval of whichever of the three fields above the task has."""
    classes: list[ClassPerformance]
    sampled_classes: list[str] = []  # noqa: RUF012
    """The classes of which only a sample was read, because others were asked for."""
    normal_class: NormalClassErrors | None = None
    label_conflicts: list[LabelConflict] = []  # noqa: RUF012

    @property
    def full_classes(self) -> list[ClassPerformance]:
        """The classes of which every image was read."""
        return [item for item in self.classes if item.label not in self.sampled_classes]


class ThresholdRule(Record):
    """An image matches if its feature at `column`, times `sign`, is at least `threshold`."""

    column: int
    sign: int
    threshold: float


class ErrorSlice(Record):
    """Images on which the model fails more often than on the others, as confirmed on images that didn't choose it."""

    name: str
    source: SliceSource
    label: str | None
    """The class whose images it divides, or None for a slice across all classes."""
    description: str
    error_kind: ErrorKind = "errors"
    """What counts as an error: a wrong class; a missed object or label; a class that is reported in an image without
    it; a false detection; a mask with an IoU under 0.5; or an absolute error among the output's worst fifth.
    """
    image_count: int
    unit_count: int
    """The number of images, labels, objects, masks or outputs that `error_rate` is a fraction of."""
    mean_absolute_error: float | None = None
    other_mean_absolute_error: float | None = None
    error_rate: float
    error_interval: Interval
    other_error_rate: float
    """Of the images of the same class, or of all classes, that are outside the slice."""
    p: float
    """Of Fisher's exact test on the held-out half, with Bonferroni's correction for all of the run's searches."""
    paths: UserPaths
    """From the most typical image on. Empty in a private result."""
    predictions: list[str]
    """The predicted class of each of those images."""
    rule: ThresholdRule | None = None
    """On the image's attributes or dictionary scores. None if the pixels alone don't decide."""
    lacks: list[str] = []  # noqa: RUF012
    """From `audit`: the significant concepts of the class that the slice's typical images lack."""
    examples: list[StoredImage] = []  # noqa: RUF012
    """Its most typical images, one per group."""
    other_examples: list[StoredImage] = []  # noqa: RUF012
    """Images from outside the slice, one per group."""
    words: list[str] = []  # noqa: RUF012
    """From `name`: words for what `examples` show and `other_examples` don't. Empty if no word is sure."""
    other_words: list[str] = []  # noqa: RUF012
    """From `name`: words for what `other_examples` show and `examples` don't."""


class RareConcept(Record):
    """A small pattern on a minority of a class's images, tested by pasting it into images of other classes."""

    name: str
    label: str
    prevalence: float
    """The fraction of the class's images that show it."""
    area: float
    effect: float
    """The rise in the class's log-odds, less that from pasting the same area of an image without it."""
    effect_interval: Interval
    flip_rate: float
    """The fraction of those other images that it turns into the class, where the control doesn't."""
    recall_gain: float
    """The recall of the class's images that show it, less that of its other images."""
    significant: bool
    paths: UserPaths
    """From the most typical image on. Empty in a private result."""
    entries: list[int]
    """The entries of the run's dictionary that make up the pattern."""
    rule: ThresholdRule
    """On the image's dictionary scores."""
    concept: str | None = None
    """The region concept of the class that shows the same pattern, and has its share."""
    picture: str | None = None
    pasted_picture: str | None = None
    examples: list[StoredImage] = []  # noqa: RUF012
    """Its most typical images, at the model's input size."""
    masks: str | None = None
    """The key in `arrays` of its masks in `examples`, `[examples, height, width]`, bit-packed along the width."""
    words: list[str] = []  # noqa: RUF012
    """From `name`: an image–text model's best-matching words, the best first. Empty if no word is sure."""


class SummaryFinding(Record):
    kind: Literal[
        "performance",
        "misses",
        "false_rejects",
        "recall",
        "removal",
        "label_conflict",
        "false_detections",
        "slice",
        "rare_concept",
        "concept",
        "cue",
        "class",
    ]
    severity: Literal["warning", "info"]
    label: str | None
    name: str | None
    """Of the concept, slice or global cue."""
    text: str


class Summary(Record):
    """What the report's first screen says."""

    findings: list[SummaryFinding]
    """The most severe first."""
    unchecked: list[str]
    """What this run could not check, so that a missing warning says nothing about it."""
