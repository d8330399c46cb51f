"""The stored result of a run."""

from collections.abc import Callable
from typing import Any, Literal, Self, TypedDict

import numpy as np
from pydantic import ConfigDict, Field
from pydantic.json_schema import SkipJsonSchema

from .checks import Attack, SanityResult
from .comparison import Comparison, GateOutcome, Verdict
from .concepts import (
    ClassResult,
    Concept,
    DiscoveryResult,
    ImageExplanation,
    ImageRanking,
    OcclusionMetrics,
    TcavResult,
)
from .evaluation import ErrorSlice, Performance, RareConcept, Summary
from .naming import Naming, Search
from .neurons import HintResult, Localization
from .paths import PathMapping, UserPath, UserPathOrList, make_absolute
from .record import Record
from .repair import Repair
from .settings import DiscoverySettings, RunSettings

FORMAT_VERSION = 2
UNRECORDED = "unrecorded"  # a value of `Provenance.model_identity`

_PRIVATE_SLICE_DESCRIPTION = "with certain values in a column of the table"


class RecordedModelOptions(TypedDict, total=False):
    """The options that the model was opened with. Those that can name a file are declared."""

    __pydantic_config__ = ConfigDict(extra="allow")  # pyright: ignore[reportGeneralTypeIssues]

    weights: UserPath
    labels: UserPathOrList


class Provenance(Record):
    """The model, device, settings and versions of a run."""

    model_path: UserPath
    model_sha256: str
    model_options: RecordedModelOptions
    model_identity: dict[str, str]
    """The values that identify the model, together with `preprocessing`. The value `unrecorded` means whatever
    the model file gives with `model_options`.
    """
    preprocessing: dict[str, Any]
    device: str
    precision: str
    """The precision of the activations that concepts were built from. `settings["precisions"]` has it per
    layer.
    """
    tf32: bool = False
    """Whether a GPU multiplied in TF32, which keeps 10 mantissa bits of each factor."""
    gradient_checks: dict[str, str]
    """The finite-difference check of each layer: `passed` or `inconclusive`. A failure aborts the run."""
    caveats: list[str] = []  # noqa: RUF012
    """What the analyzed layers don't cover, such as the other members of an ensemble."""
    date: str | None = None
    """The date of the run, such as 2027-01-31."""
    seed: int
    versions: dict[str, str]
    settings: RunSettings

    def get_discovery_settings(self) -> DiscoverySettings:
        """Return the settings of an `ace` or `audit` run."""
        assert "ace" in self.settings
        return DiscoverySettings.model_validate(self.settings["ace"])


class SkippedFile(Record):
    """A skipped input file, and the reason."""

    path: UserPath
    reason: str


class OutputFile(Record):
    """A file that the command wrote beside its result."""

    sha256: str
    is_shareable: bool
    """Whether it is free of images and paths, so that a private result keeps it."""


class StoredResult(Record):
    """The result of one run. Sections that the run didn't compute are None."""

    model_config = ConfigDict(arbitrary_types_allowed=True, title="Result")

    format: Literal[2] = FORMAT_VERSION
    command: str
    provenance: Provenance
    timings: dict[str, float]
    """The duration of each stage in seconds."""
    skipped: list[SkippedFile]
    summary: Summary | None = None
    performance: Performance | None = None
    slices: list[ErrorSlice] | None = None
    """The most harmful first."""
    rare_concepts: list[RareConcept] | None = None
    """The strongest first."""
    min_rare_prevalences: dict[str, float] = {}  # noqa: RUF012
    """For each class that was searched for rare concepts, the least prevalence that the search could find."""
    gates: list[GateOutcome] = []  # noqa: RUF012
    """Those of `audit` or `evaluate`. A comparison holds its own."""
    verdict: Verdict | None = None
    """The worst verdict of `gates`."""
    ace: DiscoveryResult | None = None
    tcav: TcavResult | None = None
    evidence: OcclusionMetrics | None = None
    explanations: list[ImageExplanation] | None = None
    ranking: ImageRanking | None = None
    naming: Naming | None = None
    search: Search | None = None
    hint: HintResult | None = None
    localization: Localization | None = None
    sanity: SanityResult | None = None
    attack: Attack | None = None
    comparison: Comparison | None = None
    repair: Repair | None = None
    files: dict[str, OutputFile] = {}  # noqa: RUF012
    """Such as a repair's model, by path within the run's directory. A rerun deletes those that it doesn't write."""

    # Sections refer to these by key. They are stored beside results.json, not in it.
    arrays: SkipJsonSchema[dict[str, np.ndarray]] = Field(default_factory=dict, exclude=True, repr=False)
    pictures: SkipJsonSchema[dict[str, bytes]] = Field(default_factory=dict, exclude=True, repr=False)

    @property
    def classes(self) -> dict[str, ClassResult]:
        """Each class's concepts by its label, from `ace` or else from `tcav`. Of several layers, the deepest counts."""
        section = self.ace or self.tcav
        return {class_result.label: class_result for class_result in (section.classes if section else ())}

    def get_concept_mask(
        self, class_result: ClassResult, concept: Concept, image_key: str, example_mask: np.ndarray
    ) -> np.ndarray:
        """Return the full mask of `concept` in the stored image `image_key`. For ACE, return `example_mask`."""
        if not class_result.is_partition or class_result.regions is None:
            return example_mask
        row = [image.picture for image in class_result.kept_photos].index(image_key)
        return self.arrays[class_result.regions][row] == class_result.get_concept_rank(concept)

    def to_html(self) -> str:
        """Return the report. `Result` implements this, since the report is a layer above the stored form."""
        raise NotImplementedError

    def map_paths(self, convert_path: Callable[[str], str]) -> Self:
        """Return a copy with `convert_path` applied to every path."""
        fields = self.model_dump(context=PathMapping(convert_path))
        return type(self)(**fields, arrays=self.arrays, pictures=self.pictures)

    def without_photos(self) -> Self:
        """Return a copy that is safe to share: the numbers, without thumbnails, masks, paths or a table's values."""
        fields = self.model_dump(context=PathMapping(lambda _: None))
        fields["provenance"]["model_options"] = {}
        descriptions = {item.description for item in self.slices or () if item.source == "column"}
        for description in sorted(descriptions, key=len, reverse=True):  # one may begin with another
            fields = _replace_text(fields, description, _PRIVATE_SLICE_DESCRIPTION)
        fields["files"] = {name: file for name, file in self.files.items() if file.is_shareable}
        return type(self)(**fields)

    def __eq__(self, other: object) -> bool:
        mapping = PathMapping(make_absolute)
        return (
            isinstance(other, StoredResult)
            and self.model_dump(mode="json", context=mapping) == other.model_dump(mode="json", context=mapping)
            and self.pictures == other.pictures
            and self.arrays.keys() == other.arrays.keys()
            and all(np.array_equal(array, other.arrays[key]) for key, array in self.arrays.items())
        )


def _replace_text(value: Any, old: str, new: str) -> Any:
    """Return `value` with `old` replaced by `new` in every nested string."""
    if isinstance(value, dict):
        return {key: _replace_text(item, old, new) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_text(item, old, new) for item in value]
    return value.replace(old, new) if isinstance(value, str) else value
