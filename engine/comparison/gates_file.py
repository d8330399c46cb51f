"""Parsing of gate definitions. Validation is strict, since a misparsed gate may never fail."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from ...export.errors import InputError
from ..data.hierarchy_graph import normalize_name
from ..data.tables import read_toml

GateSource = str | os.PathLike[str] | Iterable[Mapping[str, Any]]

EFFECT_METRICS = ("effect", "sigmas")
PER_CONCEPT_METRICS = ("share", "worst_group")
CLASS_METRICS = ("recall", "precision", "slice_error_rate", "average_precision", "mean_absolute_error")
OVERALL_METRICS = ("mean_average_precision", "mean_iou")
RUN_METRICS = (*CLASS_METRICS, *OVERALL_METRICS, "warning_count")
SHARED_METRICS = ("accuracy", "iou")  # of an evaluation or, for a concept, of `locate`
LIMIT_KEYS = ("max", "min", "max_drop", "max_rise")


class Gate(BaseModel):
    """Limits on one metric. `run` and `baseline` are run names or 1-based positions."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    name: str | None = None
    metric: Literal[
        "share",
        "outside_share",
        "worst_group",
        "effect",
        "sigmas",
        "f1",
        "pointing",
        "iou",
        "accuracy",
        "highlighted",
        "recall",
        "precision",
        "slice_error_rate",
        "warning_count",
        "average_precision",
        "mean_average_precision",
        "mean_iou",
        "mean_absolute_error",
    ]
    concept: str | None = None
    label: str | int | None = Field(None, alias="class")
    layer: str | None = None
    run: str | int | None = None
    baseline: str | int | None = None
    max: float | None = None
    min: float | None = None
    max_drop: float | None = None
    max_rise: float | None = None

    @property
    def limits(self) -> dict[str, float]:
        return {key: value for key in LIMIT_KEYS if (value := getattr(self, key)) is not None}

    @property
    def is_relative(self) -> bool:
        return self.max_drop is not None or self.max_rise is not None

    @property
    def is_single_run_metric(self) -> bool:
        """Whether an audit or an evaluation has the figure by itself."""
        return self.metric in RUN_METRICS or (self.metric in SHARED_METRICS and self.concept is None)

    def replace_run_names(self, names: Sequence[str]) -> Self:
        """Return a copy with the names in `run` and `baseline` replaced by their 1-based numbers in `names`."""
        numbers = {normalize_name(name): number for number, name in enumerate(names, start=1)}
        selectors = {key: name for key in ("run", "baseline") if isinstance(name := getattr(self, key), str)}
        return self.model_copy(update={key: numbers.get(normalize_name(name), name) for key, name in selectors.items()})

    @field_validator("metric", mode="before")
    @classmethod
    def _normalize_metric(cls, metric: object) -> object:
        return re.sub(r"[\s-]+", "_", metric.strip().lower()) if isinstance(metric, str) else metric

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        if not self.limits:
            raise ValueError(f"it sets no limit; add one of {', '.join(LIMIT_KEYS)}")
        if self.concept is None and self.metric in (*PER_CONCEPT_METRICS, *EFFECT_METRICS, "f1"):
            raise ValueError(f"{self.metric} needs a concept")
        has_classes = self.metric in (*PER_CONCEPT_METRICS, *EFFECT_METRICS, *CLASS_METRICS, "outside_share")
        if self.label is not None and not (has_classes or (self.metric == "iou" and self.concept is None)):
            raise ValueError(f"{self.metric} has no class; name a concept instead")
        if self.concept is not None and self.metric in (*RUN_METRICS, "outside_share"):
            raise ValueError(f"{self.metric} has no concept; name a class instead")
        if self.baseline is not None and not self.is_relative:
            raise ValueError("a baseline needs max_drop or max_rise")
        for key, value in self.limits.items():
            min_value = 0 if key in ("max", "min") and self.metric != "effect" else -1
            if self.metric not in ("sigmas", "warning_count", "mean_absolute_error") and not min_value <= value <= 1:
                raise ValueError(f"{key} = {value:g} is outside {min_value} to 1; write 5% as 0.05")
        return self


def load_gates(source: GateSource) -> list[Gate]:
    """Validate and return the gates of `source`: a TOML file of `[[gate]]` tables, or equivalent mappings."""
    if isinstance(source, str | os.PathLike):
        location, tables = f" in {source}", _read_gate_tables(source)
    else:
        location, tables = "", [source] if isinstance(source, Mapping) else list(source)
    if not tables:
        raise InputError(f"There are no gates{location}. Start each with a line [[gate]].")
    gates = []
    for number, table in enumerate(tables, start=1):
        try:
            gates.append(Gate.model_validate(dict(table) if isinstance(table, Mapping) else table))
        except ValidationError as error:
            raise InputError(f"Gate {number}{location} is refused: {_format_error(error)}.") from None
    return gates


def _read_gate_tables(path: str | os.PathLike[str]) -> list[Any]:
    content = read_toml(path)
    tables = content.pop("gate", [])
    if content:
        raise InputError(f"{path} has the unknown key {min(content)!r}. Start each gate with a line [[gate]].")
    return tables if isinstance(tables, list) else [tables]


def _format_error(error: ValidationError) -> str:
    """Describe the most informative validation failure in `error`."""
    # A misspelled key is also reported as a missing key, which is less informative.
    first_error = min(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
    if not first_error["loc"]:
        return str(first_error.get("ctx", {}).get("error", "it isn't a table of keys and values"))
    key = first_error["loc"][0]
    if first_error["type"] == "extra_forbidden":
        valid_keys = ", ".join(field.alias or name for name, field in Gate.model_fields.items())
        return f"the key {key!r} is unknown; the keys are {valid_keys}"
    if first_error["type"] == "missing":
        return f'it has no {key}, such as {key} = "share"'
    return f"{key} = {first_error['input']!r}: {first_error['msg'].replace('Input', 'it', 1)}"
