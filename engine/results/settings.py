"""The settings of each analysis, validated before any work and restored from stored runs."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, TypedDict

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from ...export.errors import InputError
from ...kernels.aggregation import AGGREGATIONS
from ..data.choices import parse_choice
from .paths import UserPath

# Whether each method of concept extraction uses segments. A subclass of `ConceptExtractor` adds itself.
EXTRACTION_METHODS = {"regions": False, "ace": True}

MIN_EXAMPLE_COUNT = 5

_FEATURE_MAP_DEFAULTS = {"clusters": 20, "examples": 20, "random_sets": 4, "scoring_photos": 48}


class TcavSettings(BaseModel):
    """The settings of concept scoring."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    vector: Literal["ridge", "pattern"] = "ridge"
    """The type of concept vector: a ridge discriminant, or the difference of the means."""
    examples: int = Field(40, ge=MIN_EXAMPLE_COUNT, le=200)
    """The maximum number of examples per concept, and the size of a random set."""
    random_sets: int = Field(20, ge=1, le=50)
    null_draws: int | None = Field(None, ge=19, le=99_999)
    """The number of random concepts in the null distribution. The default is 999, and more if a few of many
    concepts exceed them all.
    """
    scoring_photos: int = Field(40, ge=1, le=1000)
    fill: float = Field(117.5, ge=0, le=255)
    """The gray value that fills the area around a segment."""
    levels: tuple[Annotated[int, Field(ge=2, le=1000)], ...] = Field((15, 50, 80), min_length=1, max_length=8)
    """The number of segments per image at each segmentation level."""

    @property
    def pool_size(self) -> int:
        """The example count for disjoint random sets and one random concept, plus spares for unreadable
        images.
        """
        return self.examples * (self.random_sets + 1) + 3 * self.examples // 2


class AceSettings(TcavSettings):
    """The settings of concept discovery, scoring and evaluation."""

    clustering: Literal["kmeans", "affinity", "dbscan"] = "kmeans"
    clusters: int = Field(25, ge=2, le=200)
    discovery_photos: int = Field(50, ge=10, le=500)
    evidence_photos: int = Field(40, ge=4, le=500)
    evidence: bool = True


class DiscoverySettings(AceSettings):
    """The settings of `audit`. The method `regions` has different defaults, since its shares replace TCAV."""

    method: str = "regions"
    full: bool = False
    """Whether to add TCAV, the occlusion tests and stitching. The method `ace` always includes them."""

    @model_validator(mode="before")
    @classmethod
    def _apply_method_defaults(cls, fields: dict[str, Any]) -> dict[str, Any]:
        needs_segments = fields.get("clustering", "kmeans") != "kmeans"
        method = parse_choice(
            "method", fields.get("method", "ace" if needs_segments else "regions"), list(EXTRACTION_METHODS)
        )
        if EXTRACTION_METHODS[method]:
            return fields | {"method": method, "full": True}
        if needs_segments:
            raise InputError(f'The clustering {fields["clustering"]!r} is for `method="ace"`, not for {method!r}.')
        return _FEATURE_MAP_DEFAULTS | fields | {"method": method}

    @property
    def uses_segments(self) -> bool:
        """Whether `method` clusters image segments. Otherwise it partitions each image by its feature map."""
        return EXTRACTION_METHODS[self.method]


class HintSettings(BaseModel):
    """The settings for attributing the concepts of a hierarchy to neurons. `hint` documents each field."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    concepts: list[str] = []
    saliency: str | None = None
    aggregate: str = "norm"
    tolerance: float = Field(default=0.03, gt=0, lt=1)
    max_photos: int = Field(default=4096, ge=10)

    @field_validator("concepts", mode="before")
    @classmethod
    def _normalize_concept_names(cls, value: object) -> list[str]:
        return sorted(set(map(str, value if isinstance(value, Iterable) and not isinstance(value, str) else [value])))

    @field_validator("aggregate")
    @classmethod
    def _validate_aggregation(cls, value: str) -> str:
        return parse_choice("aggregation", value, AGGREGATIONS)


class TableSettings(TypedDict, total=False):
    """How a table of images was read: `folder_path`, and the name of each role's column."""

    __pydantic_config__ = ConfigDict(extra="allow")  # pyright: ignore[reportGeneralTypeIssues]

    folder_path: UserPath


class RunSettings(TypedDict, total=False):
    """What a run records in `provenance.settings`. A key that is named after a command holds its settings."""

    __pydantic_config__ = ConfigDict(extra="allow")  # pyright: ignore[reportGeneralTypeIssues]

    layers: list[str]
    precisions: dict[str, str]
    labels_from: Literal["model", "photos"]
    normal_class: str
    task: str
    """The model's task, unless it is classification."""
    photo_table: TableSettings
    concepts_discovered: bool
    rescore: bool
    ace: dict[str, Any]
    attack: dict[str, Any]
    hint: dict[str, Any]
    sanity: dict[str, Any]
    tcav: dict[str, Any]
    concepts_path: UserPath
    gates_path: UserPath
    hierarchy_path: UserPath
    photos_path: UserPath
    random_path: UserPath
    real_path: UserPath
    run_path: UserPath
    test_path: UserPath
    truth_path: UserPath


def validate_settings[Settings: BaseModel](
    settings_type: type[Settings], *sources: BaseModel | Mapping[str, Any] | None, **overrides: Any
) -> Settings:
    """Build a `settings_type` from `sources` and `overrides`, or raise InputError.

    Later values take precedence, and None means unset.
    """
    mappings = (
        source.model_dump(exclude_unset=True) if isinstance(source, BaseModel) else source for source in sources
    )
    items = (item for mapping in (*mappings, overrides) for item in dict(mapping or {}).items())
    try:
        return settings_type.model_validate({key: value for key, value in items if value is not None})
    except ValidationError as error:
        first_error = error.errors()[0]
        if isinstance(input_error := first_error.get("ctx", {}).get("error"), InputError):
            raise input_error from None
        raise InputError(
            f"The setting {first_error['loc'][0]} = {first_error['input']!r} is refused: {first_error['msg']}."
        ) from None
