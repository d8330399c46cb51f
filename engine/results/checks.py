"""The records of the `sanity` and `attack` sections."""

from .neurons import Interval
from .paths import UserPath
from .record import Record


class MapSimilarity(Record):
    """The similarity of an image's map to its map in the intact model, averaged over images."""

    spearman: float
    spearman_se: float
    """The standard error over images."""
    ssim: float
    flat: int
    """The number of images with a constant map. Their correlation counts as 0."""
    maps: str
    """The key in `arrays` of the maps at the feature map's resolution, `[images, height, width]`."""
    picture: str | None = None


class SanityStep(Record):
    """The map similarities after one randomization step."""

    saliency: MapSimilarity
    classifier: MapSimilarity
    """For the concept classifier refitted on this step's regions. Each image's map comes from a fit that
    excludes it.
    """


class SanityMethod(Record):
    """The randomization steps of one saliency method."""

    name: str
    steps: list[SanityStep]
    """Item k is for the model after k randomization steps."""


class SanityResult(Record):
    """The result of cascading weight randomization for one concept and layer."""

    concept: str
    layer: str
    photos: int
    randomized: list[list[str]]
    """The layers that each step additionally randomizes, from the logits down."""
    intact_steps: int
    """The number of steps after which the layer's activations were still unchanged."""
    methods: list[SanityMethod]
    left_out: dict[str, str]
    """The methods that are uninformative at this layer, with the reasons."""
    picture: str | None = None
    """The key in `pictures` of the images whose maps are displayed."""


class AttackedImage(Record):
    """One attacked image. Areas are the fraction of the feature map where a concept's classifier exceeds 0.5."""

    path: UserPath
    label: str
    target: str
    reached: bool
    """Whether the model predicts the target for the attacked image."""
    confidence: float
    """The target's probability after the attack."""
    steps: int
    distance: int
    """The maximum change of any pixel value, out of 255."""
    area_before: float
    area_after: float
    original_concept: str | None
    """The run's narrowest concept that contains the image's class and not the target."""
    original_area_before: float | None = None
    original_area_after: float | None = None
    picture: str | None = None
    """The image, the attacked image and their magnified difference; then each concept's map before and after.
    """


class TransferMetrics(Record):
    """One classifier's localization metrics on real images, as in `Localization`."""

    trained_on: str
    """`real` images (the run's classifier), the `attacked` regions, or those positions `before` the attack.
    """
    photos: int
    pointing: float
    pointing_interval: Interval
    highlighted: float
    accuracy: float | None = None
    accuracy_interval: Interval | None = None
    iou: float | None = None
    centre_accuracy: float | None = None
    centre_pointing: float | None = None
    centre_iou: float | None = None
    spearman: float | None = None
    ssim: float | None = None
    picture: str | None = None


class Attack(Record):
    """The result of a targeted adversarial attack toward one concept."""

    concept: str
    layer: str
    warning: str | None
    """The reason why the concept's classifier is unreliable."""
    epsilon: int
    """The bound on the change of any pixel value, out of 255, at the model's input size."""
    photos: int
    success: float
    """The fraction of attacked images that reached their target."""
    success_interval: Interval
    already: int
    """The number of images of other classes that were skipped because the model already predicted the
    concept.
    """
    area_before: float
    area_after: float
    original_area_before: float | None
    original_area_after: float | None
    attacked: list[AttackedImage]
    pixels: str
    """The key in `arrays` of the attacked images, uint8 `[attacked, height, width, 3]`."""
    against: str | None
    """The reference that `transfer` is scored against: `truth`, or a saliency method."""
    transfer: list[TransferMetrics]
    no_transfer: str | None
    """The reason why `transfer` is empty."""
    training_photos: int
    """The number of real images that were in the training set of the run's classifier."""
