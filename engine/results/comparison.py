"""The records of the `comparison` section. `run` is always an index into `Comparison.runs`."""

from typing import Literal

from .evaluation import Performance
from .groups import find_worst_group
from .neurons import Interval, Neuron
from .paths import UserPath
from .record import Record
from .repair import GroupAccuracy

Verdict = Literal["passed", "failed", "undecided"]
AccuracyKind = Literal[
    "accuracy",
    "recall",
    "slice",
    "mean_average_precision",
    "average_precision",
    "mean_iou",
    "iou",
    "mean_absolute_error",
]

# The difference of two null effects has a standard deviation of 1.4, and there are dozens of concepts.
MIN_NOTABLE_SIGMAS = 4


class ComparedRun(Record):
    """The identity of one compared run and of its model."""

    name: str
    path: UserPath
    command: str
    model_path: UserPath
    model_sha256: str
    layers: list[str]
    performance: Performance | None = None
    slice_error_rates: list[tuple[str | None, float]] | None = None
    """The label and the error rate of each of the run's slices."""
    warning_count: int | None = None
    unanalyzed_classes: list[str] = []  # noqa: RUF012
    """The classes that the run left out of its discovery, for lack of images."""
    image_set: int = 0
    """An ID shared by the runs that read their images from one path."""


class RunAccuracy(Record):
    """One model's accuracy on the images of an `AccuracyRow`. Intervals are 95%, and count a group as dependent."""

    run: int
    image_count: int
    """Less than the row's if the model lacks some of the images' classes."""
    accuracy: float
    interval: Interval
    difference: float | None
    """`accuracy` minus the first run's on the same images. None for the first run."""
    difference_interval: Interval | None

    @property
    def is_significant(self) -> bool:
        """Whether `difference_interval` excludes 0."""
        return (
            self.difference_interval is not None and not self.difference_interval[0] <= 0 <= self.difference_interval[1]
        )


class AccuracyRow(Record):
    """Unedited images that every model was run on: all of them, one class's, or those of a slice of the first run."""

    kind: AccuracyKind
    """What the `accuracy` of each of `runs` is. On a slice it is a classifier's accuracy."""
    label: str | None = None
    index: int | None = None
    """The index of the class `label` in the first run's model."""
    name: str | None = None
    """Of the slice."""
    description: str | None = None
    image_count: int
    runs: list[RunAccuracy]

    @property
    def is_overall(self) -> bool:
        return self.label is None and self.name is None

    @property
    def is_error(self) -> bool:
        """Whether a lower value is better. Such a value is in the outputs' units, and any other is a fraction."""
        return self.kind == "mean_absolute_error"


class RunShare(Record):
    """A concept's attribution share and group accuracies on one run's model."""

    run: int
    share: float | None
    interval: Interval | None
    groups: list[GroupAccuracy]
    """Each class's images with the concept and without it, the concept's own class first. It is pasted into the
    images that lack it, and removed from those that show it.
    """
    caveat: str | None = None
    """Why the figures may understate the model's reliance on the concept. They can then fail a gate, but not pass."""
    missing_classes: list[str] = []  # noqa: RUF012
    """The first run's classes that `groups` lacks, because the images or the model do."""

    @property
    def worst_group(self) -> float:
        """The minimum accuracy in `groups`."""
        return find_worst_group(self.groups).accuracy


class ShareRow(Record):
    """A concept of the first run that has any, measured on each run's model with the same images and masks."""

    concept: str
    found_in: int
    label: str
    index: int
    layer: str
    words: list[str]
    area: float
    photos: int
    found_count: int | None = None
    """The number of those images that show the concept. None if other classes show it alike."""
    pasted_count: int = 0
    """The number of further images that stored examples were pasted into, to restore the run's prevalence."""
    runs: list[RunShare]
    picture: str | None = None


class RunBackgroundShare(Record):
    """The attribution share outside the object, as the run itself measured it."""

    run: int
    label: str
    index: int
    layer: str
    share: float | None
    interval: Interval | None


class RunEffect(Record):
    """A concept's TCAV effect at one layer of one run's model."""

    run: int
    layer: str
    effect: float
    null: list[float]
    """As in `Concept`."""
    sigmas: float | None
    """The effect minus the median effect of random concepts, in their standard deviations."""
    q: float | None
    significant: bool | None
    """As in `Concept`. None for a discovered concept on any model except the one it was discovered in."""
    rescored: bool
    """Whether the comparison scored the concept, because the run itself had not."""


class EffectRow(Record):
    """One set of examples, scored for one class."""

    concept: str
    found_in: int
    """The first run that has these examples. `concept` is their name in that run."""
    discovered: bool
    label: str
    index: int
    effects: list[RunEffect]
    """Sorted by run, then from the shallowest layer to the deepest."""
    difference: float | None
    """The range of `sigmas` over the runs, each at its deepest layer. If it spans 0, its longer side."""
    picture: str | None = None
    context_picture: str | None = None

    @property
    def is_unconfirmed(self) -> bool:
        """Whether the concept was discovered and no run found its share significant.

        Any coherent cluster can differ from random segments, so an effect alone doesn't confirm it.
        """
        return self.discovered and not any(effect.significant for effect in self.effects)

    @property
    def is_notable(self) -> bool:
        """Whether `difference` is at least MIN_NOTABLE_SIGMAS."""
        return (self.difference or 0) >= MIN_NOTABLE_SIGMAS


class RunNeurons(Record):
    """A concept's classifier and top neurons at one layer of one run."""

    run: int
    layer: str
    f1: float | None
    chance_f1: float
    neurons: int
    """The number of responsible neurons."""
    top: list[Neuron]
    withheld: str | None
    map_picture: str | None = None


class NeuronRow(Record):
    """The top neurons of one concept in each run."""

    concept: str
    runs: list[RunNeurons]


class RunLocalization(Record):
    """The localization metrics of one run, as in `Localization`."""

    run: int
    concept: str
    layer: str
    against: str
    task: int | None
    """An ID shared by the runs scored on the same images and ground truth. None without a ground truth."""
    photos: int
    pointing: float
    pointing_interval: Interval
    highlighted: float
    accuracy: float | None
    accuracy_interval: Interval | None
    iou: float | None
    centre_accuracy: float | None
    centre_pointing: float | None
    centre_iou: float | None
    floods: bool
    """Whether it highlights over 90% of an image, which makes its scores uninformative."""
    best: bool = False
    """Whether it has its task's highest IoU, among runs without `floods` that beat the center box in IoU or
    accuracy.
    """


class GateOutcome(Record):
    """The verdict of one gate."""

    number: int
    name: str | None
    rule: str
    verdict: Verdict
    detail: str


class Comparison(Record):
    """A comparison of runs. The result's `provenance` describes the last run's model; `runs` lists all."""

    runs: list[ComparedRun]
    performance: list[AccuracyRow] = []  # noqa: RUF012
    """The overall metric, then each class's, then the accuracy on each slice."""
    shares: list[ShareRow] = []  # noqa: RUF012
    """Sorted by descending difference in share."""
    outside: list[RunBackgroundShare] = []  # noqa: RUF012
    effects: list[EffectRow]
    """Notable confirmed concepts, notable unconfirmed ones, then the rest; each by descending difference."""
    neurons: list[NeuronRow]
    localization: list[RunLocalization]
    notes: list[str]
    """What could not be compared, and which commands to run for it."""
    gates: list[GateOutcome] = []  # noqa: RUF012
    verdict: Verdict | None = None
    """`failed` if any gate failed, else `undecided` if any is undecided. None without gates."""
