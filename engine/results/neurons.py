"""The records of the `hint` and `localization` sections."""

from collections.abc import Iterable

from ...export.grid_geometry import GridAxis, GridGeometry
from .paths import UserPath
from .record import Record

Interval = tuple[float, float]
Box = tuple[float, float, float, float]


class StoredGridGeometry(Record):
    """The geometry of a feature map, in (y, x) coordinates with the input's edges at 0 and 1.

    Position (i, j) is centered on `first + (i, j) * step`.
    """

    first: tuple[float, float]
    step: tuple[float, float]

    @classmethod
    def from_geometry(cls, geometry: GridGeometry) -> StoredGridGeometry:
        return cls(first=(geometry.y.origin, geometry.x.origin), step=(geometry.y.step, geometry.x.step))

    def to_geometry(self, grid: tuple[int, ...]) -> GridGeometry:
        """Return the geometry of a feature map whose (height, width) is `grid`."""
        return GridGeometry(*map(GridAxis, self.first, self.step, grid, strict=True))


class SourceImage(Record):
    """An input image that a row of thumbnails shows."""

    digest: str
    path: UserPath


class Neuron(Record):
    """A neuron (a channel of the layer) that is responsible for a concept."""

    index: int
    sign: int
    """1 if it is more active on the concept than elsewhere, -1 if less."""
    picture: str | None = None
    """The key in `pictures` of its activation maps on the concept's example images."""
    words: list[str] = []  # noqa: RUF012
    """From `name`, for a concept's top three neurons: words for what activates it most in the run's images.
    """


class ConceptProbe(Record):
    """The linear classifier and neuron attributions of one concept at one layer."""

    name: str
    layer: str
    f1: float | None
    """The classifier's F1 over positions of held-out images. None if only one image or group has the concept.
    """
    chance_f1: float
    shapley: list[float]
    """The Shapley value of each neuron. Empty if `withheld` is set."""
    shapley_se: list[float]
    """The standard errors from sampling both coalitions and positions."""
    shapley_error: float | None = None
    """The norm of `shapley_se` divided by the norm of `shapley`."""
    coalitions: int = 0
    withheld: str | None = None
    """The reason why no neurons are reported."""
    responsible: list[Neuron] = []  # noqa: RUF012
    """The smallest set of top neurons whose classifier retains 90% of the F1, by descending Shapley value."""
    f1_by_count: dict[int, float] = {}  # noqa: RUF012
    """The held-out F1 by the number of top neurons used."""
    photos: int
    classes: list[int]
    """The indices of the model's classes that the concept contains."""
    parent: str | None = None
    """The narrowest concept of this run that contains this one."""
    ancestors: list[str] = []  # noqa: RUF012
    """The hierarchy's concepts above this one, the narrowest first, without generic ones such as "object"."""
    asked_as: list[str] = []  # noqa: RUF012
    """Other names under which the concept was requested."""
    moments: str
    """The key prefix in `arrays` of the moments from which the classifier is refitted. Their correlation matrix is
    either exact, in `correlation`, or a quantized Cholesky factor, in `factor` and `diagonal`.
    """
    column: int
    """The concept's index among the concepts of those moments."""
    picture: str | None = None
    """The key in `pictures` of the images on which the classifier is most confident."""
    map_picture: str | None = None
    images: list[SourceImage] = []  # noqa: RUF012
    """The images of `map_picture`, of `picture` and of each neuron's `picture`, from left to right."""


class NeuronRole(Record):
    """A neuron's rank and sign for one concept."""

    concept: str
    rank: int
    """1 for the concept's top neuron."""
    sign: int
    picture: str | None = None


class MultimodalNeuron(Record):
    """A neuron among the ten most responsible for each of several concepts."""

    layer: str
    index: int
    roles: list[NeuronRole]
    unrelated: bool
    """Whether no concept of the hierarchy contains all of those concepts, generic ones such as "object" aside."""


def find_common_category(names: Iterable[str], probes: Iterable[ConceptProbe]) -> str | None:
    """Return the narrowest concept that is or contains each of the `probes` called `names`, or None."""
    probes_by_name = {probe.name: probe for probe in probes}

    def list_lineage(name: str) -> list[str]:
        probe = probes_by_name[name]
        return [name, *probe.ancestors, *(list_lineage(probe.parent) if probe.parent else ())]

    first, *others = map(list_lineage, names)
    return next((name for name in first if all(name in lineage for lineage in others)), None)


class HintLayer(Record):
    """The size and the training data statistics of one analyzed layer."""

    name: str
    neurons: int
    grid: tuple[int, int]
    saliency: str
    vectors: int
    """The number of positions that the classifiers were fitted on."""
    responsible_area: float
    """The mean fraction of an image that its responsible region covers."""


class HintResult(Record):
    """The neurons responsible for each concept at each layer."""

    concepts: list[ConceptProbe]
    """Sorted by layer, then from the broadest concept to the narrowest."""
    multimodal: list[MultimodalNeuron]
    layers: list[HintLayer]
    class_names: dict[int, str] = {}  # noqa: RUF012
    """The name of each class that had images, by its index."""
    aggregate: str
    tolerance: float
    """The target `shapley_error` of the sampling."""
    photos: int
    photos_given: int
    digests: str
    """The key in `arrays` of the images' truncated digests, by which `locate` recognizes them."""


class LocalizedImage(Record):
    """The localization of a concept in one image.

    Coordinates are pixels of the upright original. Boxes are half-open (left, top, right, bottom).
    """

    path: UserPath
    size: tuple[int, int]
    """Height and width."""
    seen: Box
    """The box that the model's input covers: smaller than the image if cropped, larger if padded."""
    peak: float
    """The maximum probability."""
    is_found: bool | None = None
    """Whether `peak` exceeds a threshold calibrated on baseline images. None in runs before 0.4.0."""
    point: tuple[float, float] | None
    """The peak's x and y. None for a constant map."""
    highlighted: float
    """The fraction of the image with a probability above 0.5."""
    boxes: list[Box]
    """One box per highlighted region (up to 100), the largest first."""
    enclosing_box: Box | None
    box_iou: float | None = None
    """The IoU of the first box with the nearest ground-truth box, if the image has any."""
    pointed: bool | None = None
    picture: str | None = None


class Localization(Record):
    """The localization of one concept in a set of images, and its metrics.

    Fractions are in [0, 1], intervals are 95% Wilson intervals, and `centre_*` are the scores of a fixed
    center box.
    """

    concept: str
    layer: str
    f1: float | None
    warning: str | None = None
    """The reason why the concept's classifier is unreliable."""
    neurons: list[int] | None
    """The neurons that the classifier was refitted on. None means all."""
    select: str | None
    against: str
    """`truth`, or the saliency method whose maps substitute for the ground truth."""
    photos: int
    """The number of images that the metrics are computed on."""
    training_photos: int
    """The number of localized images that were in the classifier's training set."""
    false_alarm_rate: float | None = None
    """The bound on how often `is_found` holds in baseline images. None if there were none, so the threshold is 0.5."""
    pointing: float
    pointing_interval: Interval
    highlighted: float
    accuracy: float | None = None
    """The fraction of images whose largest region's box has IoU ≥ 0.5 with a ground-truth box."""
    accuracy_interval: Interval | None = None
    enclosing_accuracy: float | None = None
    """The same for one box that encloses all highlighted regions, which is the paper's rule."""
    enclosing_accuracy_interval: Interval | None = None
    iou: float | None = None
    box_iou: float | None = None
    max_box_acc_v2: float | None = None
    photos_with_masks: int | None = None
    pxap: float | None = None
    centre_accuracy: float | None = None
    centre_accuracy_interval: Interval | None = None
    centre_pointing: float | None = None
    centre_iou: float | None = None
    spearman: float | None = None
    ssim: float | None = None
    objects: list[str] = []  # noqa: RUF012
    """The ground-truth labels that were counted as the concept."""
    ignored_objects: list[str] = []  # noqa: RUF012
    heat: str
    """The key in `arrays` of the probabilities on the layer's feature map, `[located, height, width]`."""
    cells: StoredGridGeometry | None = None
    """The feature map's geometry in the model's input. None only in a result without `arrays`."""
    located: list[LocalizedImage]
