"""Lookup of a source run's concepts, and refitting of their probes on a subset of neurons."""

import math
import re

import numpy as np
from numpy.typing import NDArray

from ...export.errors import InputError
from ..data.choices import parse_choice
from ..data.hierarchy_graph import normalize_name
from ..results.neurons import ConceptProbe
from ..results.result import StoredResult
from .discriminant import LinearProbes
from .storage import load_moments

SELECTION_METHODS = ("shapley", "coef", "random")

_MAX_LISTED_NAMES = 30


def list_discovered_probes(result: StoredResult) -> list[ConceptProbe]:
    """Return the records of the probes that `audit` fitted for its discovered concepts."""
    class_results = result.ace.classes if result.ace else []
    concepts = (concept for class_result in class_results for concept in class_result.concepts)
    return [probe for concept in concepts if (probe := concept.neurons or concept.classifier)]


def find_concept(result: StoredResult, name: str, layer: str | None = None) -> ConceptProbe:
    """Return the concept `name` at `layer`, by default at the deepest layer where its probe beats chance."""
    if result.hint is None:
        raise InputError(f"That is a run of {result.command}, with no concept classifiers. Use hint or audit.")
    concepts, key = [*result.hint.concepts, *list_discovered_probes(result)], normalize_name(str(name))
    matches = [concept for concept in concepts if normalize_name(concept.name) == key]
    matches = matches or [
        concept for concept in concepts if key in map(normalize_name, [*concept.asked_as, *concept.name.split(",")])
    ]
    if len({concept.name for concept in matches}) != 1:
        names = list(dict.fromkeys(repr(concept.name) for concept in matches or concepts))
        listing = ", ".join(names[:_MAX_LISTED_NAMES]) + (", ..." if names[_MAX_LISTED_NAMES:] else "")
        raise InputError(f"{name!r} doesn't name one concept of the run. Use one of: {listing}.")
    layer_matches = [concept for concept in matches if layer in (None, concept.layer)]
    if not layer_matches:
        layer_names = ", ".join(repr(concept.layer) for concept in matches)
        raise InputError(f"The run didn't analyse {layer!r}, only {layer_names}.")
    return ([concept for concept in layer_matches if not concept.withheld] or layer_matches)[-1]


def fit_probe(
    result: StoredResult,
    concept: ConceptProbe,
    neurons: int | str | None = None,
    select: str = "shapley",
    rng: np.random.Generator | None = None,
) -> tuple[LinearProbes, NDArray[np.intp] | None]:
    """Fit the heatmap probe of `concept` from stored moments; return it and its neuron indices (None: all).

    `neurons` is a count, or a percentage such as ``"40%"``. `rng` is used for ``select="random"``.
    """
    select, moments = parse_choice("selection", select, SELECTION_METHODS), load_moments(result, concept)
    if not 0 < moments.share[0] < 1:
        raise InputError(f"{concept.name!r} has no classifier: no image of the run had a region of it.")
    channel_count = len(moments.mean)
    if (selected_count := _parse_neuron_count(neurons, channel_count)) == channel_count:
        return moments.fit(balanced=True), None
    if select == "shapley":
        if not concept.shapley:
            reason = concept.withheld or 'it isn\'t relied on. Use `select="coef"`'
            raise InputError(f"{concept.name!r} has no Shapley values to choose by: {reason}.")
        scores = np.array(concept.shapley)
    elif select == "coef":  # standardized coefficients, as neurons differ widely in scale
        scores = np.abs(moments.fit().weights[0]) / np.where(moments.precision > 0, moments.precision, 1)
    else:
        scores = (rng or np.random.default_rng(0)).random(channel_count)
    selected_neurons = np.argsort(-scores, kind="stable")[:selected_count]
    return moments.fit(selected_neurons, balanced=True), selected_neurons


def _parse_neuron_count(neurons: int | str | None, channel_count: int) -> int:
    text = "all" if neurons is None else str(neurons).strip().lower()
    if text == "all":
        return channel_count
    if (match := re.fullmatch(r"(\d{1,3}(?:\.\d+)?)\s*%", text)) and 0 < float(match[1]) <= 100:
        return max(1, math.floor(float(match[1]) * channel_count / 100 + 0.5))
    if re.fullmatch(r"\d{1,9}", text) and 1 <= int(text) <= channel_count:
        return int(text)
    raise InputError(
        f"`neurons` must be a number from 1 to {channel_count}, or a percentage such as 40%, not {neurons!r}."
    )
