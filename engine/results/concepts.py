"""The records of the `ace`, `tcav` and `evidence` sections."""

from typing import Any, Literal

from pydantic import computed_field, model_validator

from .neurons import ConceptProbe
from .paths import UserPath
from .record import Record

Interval = tuple[float, float]

# Above 0, because even a neutral region gets a small share by occluding the baseline image's object.
MIN_SIGNIFICANT_SHARE = 0.05
MIN_PAIR_COUNT = 5  # with fewer images that contain a concept, the paired test can't reach p = 0.05
NO_CONCEPT = 255  # the value of unassigned pixels in a region map

_OFF_OBJECT_THRESHOLD, _ON_OBJECT_THRESHOLD = 1 / 3, 1 / 2  # fractions of a concept's pixels
_MAX_CHANCE_ENRICHMENT, _MIN_OBJECT_ENRICHMENT = 1.5, 3
_MAX_SURROUNDINGS_COVERAGE = 0.75  # of the object's pixels
_MAX_OBJECT_BORDER_RATIO, _MIN_SURROUNDINGS_BORDER_RATIO = 0.55, 0.8
_PRESENCE_THRESHOLD = 0.5  # fraction of a concept's mean area


def is_concept_present(area: float, mean_area: float | None) -> bool:
    """Return whether an image contains a concept that covers the fraction `area` of it.

    The threshold is relative to the concept's `mean_area`, because every region is assigned a few stray
    pixels.
    """
    return bool(area > _PRESENCE_THRESHOLD * (mean_area or 0))


class StoredImage(Record):
    """An image that is stored in the result. A discovery image has the model's input size."""

    group_index: int | None = None
    """Equal for the discovery images of one group, such as a patient."""
    picture: str
    path: UserPath = None


class Examples(Record):
    """The image regions that represent a discovered concept, by ascending distance from its centroid."""

    photos: list[str]
    """The key in `pictures` of each example's image."""
    masks: str
    """The key in `arrays` of the masks, `[examples, height, width]`, bit-packed along the width."""
    centre: str
    """The key in `arrays` of the concept's direction, with one value per neuron."""


class RemovalTest(Record):
    """The effect of occluding one concept with gray in held-out images, against an equal random area."""

    photos: int
    """The number of held-out images that contain the concept. The logit drops and `area` are means over them.
    """
    area: float
    logit_drop: float
    random_logit_drop: float
    accuracy: float
    """The accuracy on all held-out images of the class, with the concept removed. See
    `OcclusionMetrics.accuracy`.
    """
    random_accuracy: float
    p: float
    """The p-value of the paired one-sided test that the concept's logit drop is larger."""
    q: float | None = None
    """`p` adjusted among the class's concepts that occur in at least five images."""
    confirmed: bool | None = None
    """Whether `q` is at most 0.05 and the logit decreases. None if the images are too few to reach that `q`."""


class Concept(Record):
    """The statistics of one concept for one class at one layer."""

    name: str
    score: float | None = None
    """The fraction of the class's images whose logit increases along the concept vector. This and the other
    TCAV fields are None in a regions audit without `full`.
    """
    effect: float | None = None
    """The mean cosine between the logit's gradient and the concept vector."""
    p: float | None = None
    """The fraction of random concepts with an effect of at least this magnitude. None with under 20 random
    images.
    """
    q: float | None = None
    """`p` adjusted within the class by the Benjamini-Hochberg procedure."""
    significant: bool | None
    """For a discovered concept, whether `share_low` is above 0.05. For a user-supplied one, whether `q` is at
    most 0.05. None if that value is missing.
    """
    verdict_from_removal: bool = False
    """Whether `significant` is instead the outcome of TCAV and `removal` together, as in runs before 0.3.0."""
    accuracy: float | None = None
    """The vector's accuracy in separating held-out examples from random ones. Chance is 0.5."""
    size: int
    """The number of examples that the vector was fitted on."""
    null: list[float] = []  # noqa: RUF012
    """The 0.5th, 2.5th, 25th, 50th, 75th, 97.5th and 99.5th percentiles of random concepts' effects."""
    fingerprint: str = ""
    """A hash of the examples. Concepts of different runs are identical only if their hashes are equal."""
    importance: float | None = None
    """The ranking key of discovered concepts: the mean Shapley value underlying `share`, in log-odds."""
    share: float | None = None
    """The Shapley attribution share of the class's log-odds difference from other classes' images.
    Near-duplicates have one joint share, so the shares of the concepts without `duplicate_of` sum to one.
    """
    share_low: float | None = None
    """The lower bound of the share's interval. A class's intervals hold simultaneously with 95% confidence.
    """
    share_high: float | None = None
    area: float | None = None
    """The mean fraction of an image that the concept and its near-duplicates cover."""
    inside: float | None = None
    """With a ground truth, the fraction of the concept's pixels that lie on the object."""
    enrichment: float | None = None
    """With a ground truth, its overlap with the object over the overlap of randomly placed pixels."""
    object_coverage: float | None = None
    """With a ground truth, the fraction of the object's pixels that it covers."""
    false_detection_share: float | None = None
    """Its share of the evidence for a detector's false detections of the class."""
    border_ratio: float | None = None
    """Its fraction of the images' border over its fraction of their area. Surroundings have about 1 or more."""
    words: list[str] = []  # noqa: RUF012
    """From `name`: an image–text model's best-matching words, the best first. Empty if no word matches well.
    """
    named_as_object: bool | None = None
    """From `name`: whether the concept resembles the class itself, not something else. None if ambiguous."""
    picture: str | None = None
    context_picture: str | None = None
    examples: Examples | None = None
    segments: int | None = None
    """The cluster's size before trimming: segments for ACE, and feature map positions for regions."""
    photos: int | None = None
    """The number of discovery images that contribute to the cluster."""
    coherence: float | None = None
    """The mean cosine between examples, centered on the mean random segment. Random examples give 0."""
    duplicate_of: str | None = None
    """The most important concept of which this is a near-duplicate."""
    removal: RemovalTest | None = None
    neurons: ConceptProbe | None = None
    """From `audit`, for a significant concept: its responsible neurons. Their `map_picture` shows where they
    detect it in held-out images.
    """
    classifier: ConceptProbe | None = None
    """From `audit`, instead of `neurons` for any other concept: a classifier for `locate` and `detector`."""

    @model_validator(mode="before")
    @classmethod
    def _drop_location(cls, fields: Any) -> Any:
        """`location` is stored for other programs, and follows from the other fields."""
        return (
            {key: value for key, value in fields.items() if key != "location"} if isinstance(fields, dict) else fields
        )

    @computed_field
    @property
    def location(self) -> Literal["object", "surroundings", "unknown"]:
        """Where it lies: by the ground truth, else by its name, else by `border_ratio`."""
        return "unknown" if self.on_object is None else "object" if self.on_object else "surroundings"

    @property
    def is_located_by_border(self) -> bool:
        """Whether only `border_ratio` tells where it lies."""
        if self.inside is not None or self.named_as_object is not None or self.border_ratio is None:
            return False
        return not _MAX_OBJECT_BORDER_RATIO < self.border_ratio < _MIN_SURROUNDINGS_BORDER_RATIO

    @property
    def on_object(self) -> bool | None:
        """Whether it lies on the object: by the ground truth, else by its name, else by its part of the border."""
        if self.is_located_by_border:
            return (self.border_ratio or 0) <= _MAX_OBJECT_BORDER_RATIO
        if self.inside is None:
            return self.named_as_object
        # A concept that outlines a tiny object has few of its own pixels on it.
        if self.inside > _ON_OBJECT_THRESHOLD or (self.enrichment or 0) >= _MIN_OBJECT_ENRICHMENT:
            return True
        if (self.object_coverage or 0) > _MAX_SURROUNDINGS_COVERAGE:  # it holds the object as well as much else
            return None
        return (
            False if self.inside < _OFF_OBJECT_THRESHOLD and (self.enrichment or 0) < _MAX_CHANCE_ENRICHMENT else None
        )


class OcclusionCurves(Record):
    """Item k is for k concepts, selected by descending importance, at random, or by ascending importance."""

    importance: list[float]
    random: list[float]
    reverse: list[float]


class OcclusionMetrics(Record):
    """Occlusion tests of whether the ranked concepts account for the predictions on held-out images."""

    layer: str
    photos: int
    accuracy: float
    """The fraction of images whose prediction equals their label. If `labels_from` in the settings is
    `model`, the labels are the model's predictions, and this and the curves measure only agreement with them.
    """
    ssc: OcclusionCurves
    """Accuracy with concepts added to a blank image."""
    sdc: OcclusionCurves
    """Accuracy with concepts removed from the image."""
    broken: OcclusionCurves
    """The fraction of correct predictions that become incorrect when the concepts are removed."""
    area: OcclusionCurves
    """The mean fraction of the image that the concepts cover."""
    stitching: float
    """Accuracy on images stitched from the examples of the top four concepts."""
    stitched: int
    accuracy_interval: Interval
    stitching_interval: Interval
    ssc_interval: list[Interval]
    """The 95% Wilson intervals of `ssc.importance`."""
    sdc_interval: list[Interval]


class ImageConcept(Record):
    """The area and the ablation effect of one concept in one image."""

    name: str
    area: float
    push: float
    """The drop in the predicted class's logit when the concept is inpainted, less that for a control region."""
    own_push: float
    """The drop in the logit of the class that the concept belongs to."""
    predicted_without: str | None = None
    """The model's prediction when the concept is removed. A change that the control also causes isn't counted."""
    mask: str
    """The key in `arrays` of the concept's mask, at the model's input size, bit-packed along the width."""
    picture: str | None = None


class ImageExplanation(Record):
    """The concepts that one image shows, by descending `push`. There may be none."""

    path: UserPath
    label: str | None
    predicted: str
    concepts: list[ImageConcept]
    picture: str | None = None
    picture_is_resized: bool = False
    """Whether `picture` has another size than the masks, as in runs before 0.3.0."""
    is_mistake: bool | None = None
    """Whether the image is misclassified. None for an unlabeled image."""
    slices: list[str] = []  # noqa: RUF012
    """From `explain`: the names of the run's slices that the image falls in."""
    rare_concepts: list[str] = []  # noqa: RUF012
    """From `explain`: the names of the run's rare concepts that it shows. Significant ones are in `concepts` too."""

    def find_concept(self, name: str | None) -> ImageConcept | None:
        """Return the concept called `name` or, if `name` is None, the top concept. Return None if absent."""
        return next((concept for concept in self.concepts if name in (None, concept.name)), None)


class ImageRanking(Record):
    """The order of the images of `explanations` by a concept's ablation effect."""

    concept: str | None
    """The requested concept. If None, each image is ranked by its top concept."""
    order: list[int]
    """Indices into `explanations`: misclassified images first, then by descending `push`."""
    mistakes: int | None
    """The number of misclassified images. None if the images are unlabeled."""
    accounts_for: dict[str, int]
    """For each concept, the number of misclassifications that its removal corrects."""
    false_alarm_rate: float | None = None
    """The highest rate at which a concept is found in baseline images that lack it. None if no test was made."""


class ClassResult(Record):
    """The ranked concepts of one class at one layer."""

    label: str
    index: int
    layer: str
    concepts: list[Concept]
    """Sorted by descending importance."""
    scoring_photos: int
    random_examples: int | None = None
    flat_score: bool | None = None
    """Whether all images have the same gradient (a linear head), so scores are uninformative and only effects
    rank.
    """
    method: str = "ace"
    """The discovery method."""
    bank: str | None = None
    """The key prefix in `arrays` of the fitted parameters that detect the concepts in any image."""
    share_photos: int | None = None
    """The number of images that the shares were measured on."""
    inconclusive: str | None = None
    """The reason why the shares have no intervals, so that no concept has a verdict."""
    swaps: dict[str, float] = {}  # noqa: RUF012
    """The fraction of the log-odds difference that moves when the global cue `colour`, `contrast` or fine
    `detail` is exchanged with the baseline image.
    """
    swap_intervals: dict[str, Interval] = {}  # noqa: RUF012
    swap_pictures: dict[str, str] = {}  # noqa: RUF012
    """For each cue: an image, the same image with its baseline image's cue, and that baseline image."""
    outside_share: float | None = None
    """With a ground truth, the attribution share outside the object."""
    outside_interval: Interval | None = None
    false_detection_count: int | None = None
    """The number of false detections that each concept's `false_detection_share` was measured on."""
    truth_photos: int | None = None
    """The number of images that `outside_share` and each concept's `inside` were measured on."""
    map_picture: str | None = None
    """Sample images above their region maps, with each concept in the color of its rank."""
    kept_photos: list[StoredImage] = []  # noqa: RUF012
    regions: str | None = None
    """The key in `arrays` of `[kept_photos, height, width]`: each pixel's index into `concepts`, or 255 for
    none. Where concepts overlap, the first takes precedence.
    """
    photos_given: int | None = None
    """The total number of the class's images, of which an analysis uses a sample."""
    segments: int | None = None
    discovery_photos: int | None = None
    cells: str | None = None
    """The key in `arrays` of the feature map positions that the concepts cover, `[discovery images, concepts,
    height, width]`, bit-packed along the width. `KEY/photos` holds those images' digests.
    """
    evidence: OcclusionMetrics | None = None
    stitching_picture: str | None = None

    @property
    def is_partition(self) -> bool:
        """Whether each pixel belongs to exactly one concept. Only such classes have a map of their regions."""
        return self.map_picture is not None

    def get_concept_rank(self, concept: Concept) -> int:
        """Return the 0-based rank of `concept`."""
        return [other.name for other in self.concepts].index(concept.name)

    def get_concept_group_ids(self) -> list[int]:
        """Return a 0-based group ID per concept, which only its near-duplicates share."""
        group_names = [concept.name for concept in self.concepts if not concept.duplicate_of]
        return [group_names.index(concept.duplicate_of or concept.name) for concept in self.concepts]

    def get_image_path(self, image_key: str) -> str | None:
        """Return the source path of the stored image `image_key`, or None if it is unknown."""
        return next((image.path for image in self.kept_photos if image.picture == image_key), None)


class TcavResult(Record):
    """The scored concepts of each class."""

    classes: list[ClassResult]
    left_out: dict[str, str] = {}  # noqa: RUF012
    """The classes that were excluded from the analysis, with the reasons."""


class DiscoveryResult(TcavResult):
    """The discovered concepts of each class, and a sample of misclassified images."""

    blank_label: str
    """The model's prediction for an image that contains only the fill value."""
    blank_confidence: float
    mistakes: list[ImageExplanation] = []  # noqa: RUF012
    """A sample of the misclassified held-out images."""
    mistakes_found: int | None = None
    """The number of misclassified images among all the held-out images that were used."""
