"""The records of the `naming` and `search` sections."""

from .paths import UserPath
from .record import Record


class Naming(Record):
    """The encoder and vocabulary that produced the `words` of concepts and neurons."""

    encoder: str
    encoder_path: UserPath
    """The encoder's directory, if it was specified by path."""
    encoder_sha256: str
    vocabulary_path: UserPath
    """None for the built-in general vocabulary."""
    vocabulary_size: int
    vectors: str
    """The key prefix in `arrays` of the encoder's embeddings of the concepts and neurons."""


class _TextMatch(Record):
    """The similarity of a concept or neuron to the search text."""

    similarity: float
    """The z-score of the text's similarity, relative to the similarities of common words."""
    words: list[str]


class ConceptMatch(_TextMatch):
    """A concept's similarity to the search text, and its attribution share."""

    name: str
    label: str
    is_match: bool
    share: float | None
    share_low: float | None
    share_high: float | None
    area: float | None
    significant: bool | None
    picture: str | None = None


class NeuronMatch(_TextMatch):
    """A neuron that matches the search text."""

    layer: str
    index: int
    concepts: list[str]
    """The concepts that have this neuron among their top three."""


class RareConceptMatch(_TextMatch):
    """A rare concept that matches the search text."""

    name: str
    label: str
    prevalence: float
    flip_rate: float
    significant: bool


class SliceMatch(_TextMatch):
    """A slice whose images differ from the others by the search text. `similarity` is negative if they lack it."""

    name: str
    label: str | None
    image_count: int
    error_rate: float
    other_error_rate: float


class ImageMatch(Record):
    """An example image of a matching concept, rare concept or slice, which `concept` names."""

    path: UserPath
    concept: str
    picture: str | None = None
    mask: str | None = None
    """The key in `arrays` of the concept's mask, bit-packed along the width."""


class Search(Record):
    """The concepts, neurons, slices and images that match `text`."""

    text: str
    encoder: str
    concepts: list[ConceptMatch]
    """All matches and the nearest few non-matches, by descending similarity."""
    neurons: list[NeuronMatch]
    """The matching neurons."""
    rare_concepts: list[RareConceptMatch] = []  # noqa: RUF012
    slices: list[SliceMatch] = []  # noqa: RUF012
    photos: list[ImageMatch]
    searched: int
    """The number of concepts that were compared with the text."""
