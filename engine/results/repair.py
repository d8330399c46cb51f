"""The records of the `repair` section, and the group accuracies that `comparison` also uses."""

from typing import Literal

from .evaluation import Summary
from .paths import UserPath
from .record import Record

Interval = tuple[float, float]
RepairMethod = Literal["counterfactuals", "balancing", "both"]
RepairMeasure = Literal["accuracy", "f1", "iou", "closeness"]
CheckName = Literal["test", "real", "edited"]

MIN_CONFLICTING_IMAGES = 10  # for a set of images to say anything about the shortcut


class GroupAccuracy(Record):
    """The accuracy on the images of one class with, or without, a concept."""

    label: str | None
    """The class name. None means all other classes together."""
    concept: str
    has_concept: bool
    photos: int
    accuracy: float
    interval: Interval
    """The 95% Wilson interval."""


class Accuracies(Record):
    """The accuracies of one model on images that no repair was fitted on."""

    accuracy: float
    """The accuracy on the unedited images."""
    by_class: dict[str, float]
    groups: list[GroupAccuracy]
    worst_group: float
    """The minimum accuracy in `groups`. Before 0.4.0, groups of under ten images didn't count."""
    share: float | None = None
    """The repaired concepts' attribution share. For several classes, the mean over the classes."""


class AccuracyChange(Record):
    """The accuracy on the same images before and after a repair."""

    image_count: int
    before: float
    before_interval: Interval
    after: float
    interval: Interval
    """The 95% interval of `gain`."""

    @property
    def gain(self) -> float:
        return self.after - self.before


class RepairCheck(Record):
    """A comparison of the model before and after a repair, on one set of images."""

    photos: int
    before: Accuracies
    after: Accuracies
    gain_interval: Interval
    """The 95% interval of the change in accuracy."""
    conflicting: AccuracyChange | None = None
    """On the images that contradict the shortcut: they lack their class's, or have another class's."""
    aligned: AccuracyChange | None = None
    """On all other images. Either is None if there are no such images."""


class ImageRequest(Record):
    """Real images that would let a refused repair be judged, or succeed."""

    label: str | None
    """The class name. None means any of the other classes."""
    concept: str
    has_concept: bool
    image_count: int
    """The number of such images that the repair had."""


class ShareChange(Record):
    """The attribution share of a repaired class's concept, or of a global cue, before and after the repair."""

    name: str
    label: str
    words: list[str] = []  # noqa: RUF012
    is_repaired: bool
    before: float | None
    before_interval: Interval | None
    after: float | None
    after_interval: Interval | None
    picture: str | None = None


class Repair(Record):
    """The evaluation of a repair. If the run wrote a model, the result's `provenance` describes that model."""

    concepts: list[str]
    slices: list[str] = []  # noqa: RUF012
    """Those of `concepts` that are slices."""
    measure: RepairMeasure = "accuracy"
    """What every accuracy of this section averages over the images: a classifier's correctness, a detector's F1, a
    segmenter's IoU, or 1 minus a regressor's absolute error as a fraction of the range of the true values.
    """
    method: RepairMethod = "counterfactuals"
    """The way of refitting that cross-validation chose. `both` balances the groups and adds counterfactuals."""
    penalty: float | None = None
    """The L2 penalty that cross-validation chose."""
    before: Accuracies
    after: Accuracies
    """Each held-out image is in both groups of its class: once unedited, and once edited. If the shortcut can't be
    edited, these are the accuracies of `real`.
    """
    gain_interval: Interval
    """The 95% interval of the change in `worst_group`."""
    conflicting: AccuracyChange | None = None
    """On those of the held-out images and their edits that contradict the shortcut. None if there are no edits."""
    aligned: AccuracyChange | None = None
    real: RepairCheck | None = None
    """On the repair's unedited images, each predicted by a layer that wasn't fitted on it."""
    test: RepairCheck | None
    """On the unedited images of `--test`."""
    gain_measured_on: CheckName = "edited"
    """The check that shows the gain or, if none does, the most telling one."""
    failure: str | None
    """The reason why no model was written. None if the repair passed its check."""
    needed_images: list[ImageRequest] = []  # noqa: RUF012
    """For a refused repair, the kinds of image to collect."""
    remaining: Summary | None = None
    """The findings of a new audit of the repaired classes, with that audit's own concept names."""
    remaining_pictures: dict[str, str] = {}  # noqa: RUF012
    """The key in `pictures` of examples for each name in `remaining`."""
    shares: list[ShareChange]
    fitted_digests: list[str] = []  # noqa: RUF012
    """The SHA-256 of the content of each image that the new layer was fitted on. No evaluation may use them."""
    fitted_photos: int
    checked_photos: int
    counterfactuals: int
    unseen_classes: int
    """The number of the model's classes that had no images, so that their accuracy is unknown."""
    source_path: UserPath
    source_sha256: str
    model_path: UserPath
    head_path: UserPath
    learnt_picture: str | None = None
    """The key in `pictures` of sample images above their training counterfactuals."""
    checked_picture: str | None = None
    conflicting_picture: str | None = None
    """The key in `pictures` of real images that contradict the shortcut."""

    @property
    def gain_check(self) -> RepairCheck | Repair:
        """The accuracies of `gain_measured_on`."""
        return {"test": self.test, "real": self.real, "edited": None}[self.gain_measured_on] or self
