"""Parsing and validation of a TOML plan: models × image sets × layers × analyses."""

import contextlib
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from ...export import ModelOptions
from ...export.encoders import DEFAULT_ENCODER
from ...export.errors import InputError
from ...export.options import check_options
from ..comparison.single_run import load_single_run_gates
from ..data.choices import parse_choice
from ..data.hierarchy_graph import format_suggestion
from ..data.image_table import PhotoTable
from ..data.tables import read_toml
from ..data.windows import parse_window
from ..naming.vocabulary import load_vocabulary
from ..results.settings import AceSettings, DiscoverySettings, HintSettings, TcavSettings, validate_settings

MAX_TASKS = 10_000
SURVEY_KINDS = ("audit", "evaluate")
"""The analyses that read every image, and can therefore be sharded."""
NAMING_KEYS = ("encoder", "vocabulary")
"""An analysis that asks for names has at least the first of these options."""

_HUB_PREFIXES = ("timm:", "torchvision:", "hf:")
_MODEL_OPTIONS = (*ModelOptions.__annotations__, "window")

NameList = Annotated[list[str | int], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]
NonEmptyString = Annotated[str, Field(min_length=1)]


@dataclass(frozen=True)
class ModelEntry:
    """A model of a plan. `options` are keywords of `Model`; empty `layers` selects the default layer."""

    name: str
    source: str
    options: dict[str, Any]
    layers: list[str]
    precision: str


@dataclass(frozen=True)
class AnalysisEntry:
    """An analysis of a plan. `options` are keywords of the function named `kind`, with paths as `Path`s."""

    name: str
    kind: str
    options: dict[str, Any]


@dataclass(frozen=True)
class Plan:
    """A validated plan, read from `file`."""

    file: Path
    seed: int
    device: str
    models: list[ModelEntry]
    image_sets: dict[str, Path | PhotoTable]
    analyses: list[AnalysisEntry]
    shard_size: int

    def list_input_paths(self) -> list[Path]:
        """Return the files and directories that the plan's analyses read."""
        tables = [source for source in self.image_sets.values() if isinstance(source, PhotoTable)]
        option_values = [value for analysis in self.analyses for value in analysis.options.values()]
        values = [*self.image_sets.values(), *(table.photo_folder for table in tables), *option_values]
        return [Path(value) for value in values if isinstance(value, os.PathLike)]


class _StrictSchema(BaseModel):
    """Base of the schemas of a plan's tables, without type coercion."""

    model_config = ConfigDict(strict=True)


class _PlanSchema(_StrictSchema):
    """The top level of a plan."""

    seed: int = 0
    device: str = "auto"
    shard_size: int = Field(default=5000, ge=1)
    layers: NameList = Field(default_factory=list)
    models: dict[str, Any] = Field(min_length=1)
    photos: dict[str, Any] = Field(min_length=1)
    analyses: dict[str, dict[str, Any]] = Field(min_length=1)


class _ModelSchema(_StrictSchema):
    """An entry of `[models]`, apart from `_MODEL_OPTIONS`."""

    source: NonEmptyString
    precision: str = "auto"
    layers: NameList = Field(default_factory=list)


class _ImageSetSchema(_StrictSchema):
    """An entry of `[photos]`."""

    source: NonEmptyString
    path_column: NonEmptyString | None = None
    label_column: NonEmptyString | None = None
    group_column: NonEmptyString | None = None
    photo_folder: NonEmptyString | None = None


class _AnalysisOptions(_StrictSchema):
    """Options of all analyses but `evaluate`. None selects the analysis's default."""

    check_accuracy: bool | None = None


class _ClassOptions(_AnalysisOptions):
    """Options of the per-class analyses."""

    classes: NameList | None = None
    random: NonEmptyString | None = None


class _NamingOptions(_StrictSchema):
    """Options of the analyses whose concepts can be named."""

    names: bool | None = None
    encoder: NonEmptyString | None = None
    vocabulary: NonEmptyString | list[str] | None = None


class _EvaluateOptions(_StrictSchema):
    """Options of `evaluate`."""

    classes: NameList | None = None
    truth: NonEmptyString | None = None
    normal_class: str | int | None = None
    gates: NonEmptyString | None = None


class _AceOptions(_ClassOptions, _NamingOptions):
    """Options of `ace`."""

    truth: NonEmptyString | None = None


class _TcavOptions(_ClassOptions):
    """Options of `tcav`."""

    concepts: NonEmptyString


class _HintOptions(_AnalysisOptions, _NamingOptions):
    """Options of `hint`."""

    hierarchy: NonEmptyString | None = None


class _AuditOptions(_AceOptions, _HintOptions, _EvaluateOptions):
    """Options of `audit`."""


_SCHEMAS_BY_KIND: dict[str, tuple[type[_StrictSchema], type[TcavSettings] | None]] = {
    "audit": (_AuditOptions, DiscoverySettings),
    "evaluate": (_EvaluateOptions, None),
    "ace": (_AceOptions, AceSettings),
    "tcav": (_TcavOptions, TcavSettings),
    "hint": (_HintOptions, None),
}


def read_plan(path: str | os.PathLike[str]) -> Plan:
    """Read the plan at `path`, and validate everything that doesn't require loading a model.

    Relative paths in the plan are resolved against its directory.
    """
    file = Path(path).expanduser().absolute()
    fields = read_toml(file)
    with prefix_errors(file):
        document = _validate_table(_PlanSchema, fields)
    models, image_sets, analyses = [], {}, []
    for name, entry in document.models.items():
        with prefix_errors(file, f"models.{name}"):
            models.append(_parse_model(name, entry, document.layers, file.parent))
    for name, image_set_entry in document.photos.items():
        with prefix_errors(file, f"photos.{name}"):
            image_sets[name] = _parse_image_set(image_set_entry, file.parent)
    for name, entry in document.analyses.items():
        with prefix_errors(file, f"analyses.{name}"):
            analyses.append(_parse_analysis(name, entry, file.parent))
    task_count = sum(len(model.layers) or 1 for model in models) * len(image_sets) * len(analyses)
    if task_count > MAX_TASKS:
        raise InputError(f"{file} has {task_count:,} tasks, and the limit is {MAX_TASKS:,}. Split it.")
    return Plan(file, document.seed, document.device, models, image_sets, analyses, document.shard_size)


@contextlib.contextmanager
def prefix_errors(file: Path, entry_name: str = "") -> Iterator[None]:
    """Prefix the message of any InputError with the plan's `file` and `entry_name`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{file}{entry_name and ', '}{entry_name}: {error}") from error


def _parse_model(name: str, entry: Any, default_layers: list[str | int], directory: Path) -> ModelEntry:
    fields = entry if isinstance(entry, dict) else {"source": entry}
    model = _validate_table(_ModelSchema, fields, _MODEL_OPTIONS)
    options = {key: value for key, value in fields.items() if key in ModelOptions.__annotations__}
    for key in ("weights", "labels"):
        if isinstance(value := options.get(key), str) and (key, value.strip().lower()) != ("labels", "imagenet"):
            options[key] = _resolve_existing_path(value, directory)
    options = check_options(options) | {"window": parse_window(fields.get("window"))}
    source = model.source
    if source.lower().startswith("hf:") and os.path.isdir(directory / source[3:]):  # noqa: PTH112 (never raises)
        source = source[3:]
    if not source.lower().startswith(_HUB_PREFIXES):
        source = str(_resolve_existing_path(source, directory))
    layer_names = [str(layer) for layer in model.layers or default_layers]
    return ModelEntry(name, source, options, layer_names, model.precision.strip().lower())


def _parse_image_set(entry: Any, directory: Path) -> Path | PhotoTable:
    fields = entry if isinstance(entry, dict) else {"source": entry}
    options = _validate_table(_ImageSetSchema, fields).model_dump(exclude_none=True)
    source = _resolve_existing_path(options.pop("source"), directory)
    if "photo_folder" in options:
        options["photo_folder"] = _resolve_existing_path(options["photo_folder"], directory)
    return PhotoTable(source, **options) if options else source


def _parse_analysis(name: str, entry: dict[str, Any], directory: Path) -> AnalysisEntry:
    if "kind" not in entry and name.lower() not in _SCHEMAS_BY_KIND:
        raise InputError(
            f'Name it after an analysis ({", ".join(_SCHEMAS_BY_KIND)}), or add a line such as kind = "ace".'
        )
    kind = parse_choice("kind of analysis", entry.get("kind", name), list(_SCHEMAS_BY_KIND))
    schema, settings_type = _SCHEMAS_BY_KIND[kind]
    setting_keys = settings_type.model_fields if settings_type else {}
    hint_keys = HintSettings.model_fields if issubclass(schema, _HintOptions) else {}
    options = _validate_table(schema, entry, ["kind", *setting_keys, *hint_keys]).model_dump(exclude_none=True)
    for key in ("random", "hierarchy", "concepts", "truth", "gates", "vocabulary"):
        if isinstance(options.get(key), str):
            options[key] = _resolve_existing_path(options[key], directory)
    load_single_run_gates(options.get("gates"))
    _resolve_naming_options(options, directory)
    hint_settings = validate_settings(HintSettings, {key: entry.get(key) for key in hint_keys})
    options |= hint_settings.model_dump(exclude_unset=True)
    if settings_type is not None:
        # Pass only explicit settings: TCAV inherits the others from the run whose concepts it scores.
        settings = validate_settings(settings_type, {key: value for key, value in entry.items() if key in setting_keys})
        options["settings"] = settings.model_dump(mode="json", exclude_unset=True)
    return AnalysisEntry(name, kind, options)


def _resolve_naming_options(options: dict[str, Any], directory: Path) -> None:
    """Replace `names` in `options` by the encoder to use, if any, and validate the vocabulary."""
    has_naming_options = any(key in options for key in NAMING_KEYS)
    if not options.pop("names", has_naming_options):
        if has_naming_options:
            raise InputError("names = false contradicts encoder and vocabulary. Remove one or the other.")
        return
    load_vocabulary(options.get("vocabulary"))
    encoder = options.setdefault("encoder", DEFAULT_ENCODER)
    with contextlib.suppress(InputError):  # then it is a name on Hugging Face
        options["encoder"] = _resolve_existing_path(encoder, directory)


def _validate_table[Table: BaseModel](
    schema: type[Table], fields: dict[str, Any], extra_keys: Collection[str] = ()
) -> Table:
    """Validate a TOML table's `fields` against `schema`. `extra_keys` are allowed but not validated."""
    allowed_keys = [*schema.model_fields, *extra_keys]
    if unknown_keys := [key for key in fields if key not in allowed_keys]:
        advice = format_suggestion(unknown_keys[0], allowed_keys) or f" The keys here are {', '.join(allowed_keys)}."
        raise InputError(f"Unknown key {unknown_keys[0]!r}.{advice}")
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        first_error = error.errors()[0]
    is_nested = first_error["loc"][0] == "analyses"
    key = ".".join(map(str, first_error["loc"][: 1 + is_nested]))
    if first_error["type"] in ("missing", "too_short"):
        raise InputError(f"The key '{key}' is missing or empty.")
    if first_error["type"] == "dict_type":
        raise InputError(f"The key '{key}' must be a table: put its entries under a line [{key}].")
    raise InputError(f"{key} = {repr(first_error['input'])[:200]} is refused: {first_error['msg']}.")


def _resolve_existing_path(raw_path: str, directory: Path) -> Path:
    """Resolve `raw_path` against `directory`, and raise InputError if it doesn't exist."""
    path = directory / os.path.expanduser(raw_path.replace("\\", "/"))  # noqa: PTH111 (these two never raise)
    if not os.path.exists(path):  # noqa: PTH110
        raise InputError(f"There is no directory or file {path}.")
    return path
