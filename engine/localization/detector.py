"""The detector file: a model and a run's concept classifiers as one ONNX graph, with JSON metadata."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

from ...export.detector import DETECTOR_KEY, build_detector_model
from ...export.errors import InputError
from ...export.files import FileSignature, check_replaceable, translate_write_errors
from ...export.storage import write_model
from ..context.run_context import RunContext
from ..data.image_sources import ImageSource
from ..neurons.discriminant import LinearProbes
from ..neurons.selection import find_concept, fit_probe, list_discovered_probes
from ..results.neurons import ConceptProbe, StoredGridGeometry
from ..results.record import Record
from ..results.result import StoredResult
from ..runtime.model import Model
from .thresholds import calibrate_probes


class DetectedConcept(Record):
    """The metadata of one concept in a detector file."""

    name: str
    layer: str
    output: str
    """The ONNX output that holds its heatmap."""
    channel: int
    """Its channel index in that output."""
    discovered: bool
    classes: list[int]
    """The model's class indices under the concept or, if it was discovered, the class that it was found in."""
    f1: float | None
    """The F1 of its classifier on all neurons, over positions of held-out images."""
    warning: str | None
    """Why its classifier is unreliable."""
    neurons: list[int] | None
    """The indices of the neurons that its classifier reads. None means all."""
    threshold: float = 0.0
    """The log-odds that `presence` subtracts from its heatmap's peak, so that above 0 means present."""
    false_alarm_rate: float | None = None
    """The bound on how often `presence` is above 0 in baseline images. None if there were none to calibrate on."""


class Detector(Record):
    """The metadata of a detector file, stored as JSON under the key `conceptrt.detector`."""

    format: Literal[1] = 1
    model_sha256: str
    labels: list[str]
    head: str
    size: tuple[int, int]
    """The height and width that images are resized to, and that the heatmaps cover."""
    resize: str
    crop_pct: float = 1.0
    """The central fraction of each side that the model receives and the heatmaps cover."""
    concepts: list[DetectedConcept]
    """The concepts, in the order of the columns of `presence`."""
    cells: dict[str, StoredGridGeometry] = {}  # noqa: RUF012
    """For each layer, the coordinates of its heatmaps' positions in the resized image."""
    left_out: dict[str, str]
    """The run's concepts that have no usable classifier, each with the reason."""


def validate_detector_path(path: str | os.PathLike[str]) -> Path:
    output_path = Path(path).expanduser().absolute()
    if output_path.suffix.lower() != ".onnx":
        raise InputError(f"The detector's file name has to end in .onnx, unlike {output_path.name!r}.")
    file_signature = FileSignature.from_onnx_metadata_key(DETECTOR_KEY, "conceptrt detector")
    check_replaceable(output_path.parent, {output_path.name: file_signature})
    return output_path


def select_concepts(
    result: StoredResult, names: str | Iterable[str] | None, layer: str | None
) -> tuple[list[ConceptProbe], dict[str, str]]:
    """Return the concepts to export, and the reason for each excluded one.

    Concepts are sorted by layer and then in the run's order, whatever the order of `names`.
    """
    available = [*(result.hint.concepts if result.hint else ()), *list_discovered_probes(result)]
    requested = [names] if isinstance(names, str) else list(names or ())
    defaults = [concept.name for concept in available if layer in (None, concept.layer)]
    # If no concept is available at `layer`, this name makes `find_concept` raise the specific error.
    fallback = available[0].name if available else ""
    selected_ids = {id(find_concept(result, name, layer)) for name in requested or defaults or [fallback]}
    layers = [concept.layer for concept in available]
    selected = [concept for concept in available if id(concept) in selected_ids]
    selected.sort(key=lambda concept: layers.index(concept.layer))
    excluded = {} if requested else {concept.name: concept.withheld for concept in selected if concept.withheld}
    if len(excluded) == len(selected):
        name, reason = min(excluded.items())
        raise InputError(f"No concept of the run has a classifier to rely on. For {name!r}: {reason}.")
    return [concept for concept in selected if concept.name not in excluded], excluded


def fit_detector(
    context: RunContext,
    result: StoredResult,
    concepts: Sequence[ConceptProbe],
    neurons: int | str | None,
    select: str,
    images: ImageSource | None,
) -> tuple[list[DetectedConcept], dict[str, LinearProbes]]:
    """Fit the probes of `concepts` as `fit_probe` does. Return their metadata, and the probes by layer name.

    Their thresholds are calibrated on `images` or, if that is None, on the run's.
    """
    discovered_ids = {id(concept) for concept in list_discovered_probes(result)}
    probes_by_layer: dict[str, list[LinearProbes]] = defaultdict(list)
    fits = [
        fit_probe(result, concept, neurons, select, context.create_rng("neurons"))
        for concept in context.track_items("refitting", concepts)
    ]
    records, thresholds = [], calibrate_probes(context, result, concepts, [probe for probe, _ in fits], images)
    for concept, (probe, selected_neurons), threshold in zip(concepts, fits, thresholds, strict=True):
        record = DetectedConcept(
            name=concept.name,
            layer=concept.layer,
            output=f"maps:{concept.layer}",
            channel=len(probes_by_layer[concept.layer]),
            discovered=id(concept) in discovered_ids,
            classes=concept.classes,
            f1=concept.f1,
            warning=concept.withheld,
            neurons=None if selected_neurons is None else selected_neurons.tolist(),
            **threshold._asdict(),
        )
        records.append(record)
        probes_by_layer[concept.layer].append(probe)
    return records, {name: LinearProbes.from_parts(probes) for name, probes in probes_by_layer.items()}


def write_detector(
    path: Path, model: Model, records: list[DetectedConcept], probes: dict[str, LinearProbes], excluded: dict[str, str]
) -> Detector:
    """Write `model` with the output of `fit_detector` to `path`, and return the file's metadata."""
    network = model.network
    geometries = {name: model.calibrate_grid(network.resolve_layer(name)).geometry for name in probes}
    metadata = Detector(
        model_sha256=network.sha256,
        labels=list(network.labels),
        head=network.head,
        size=network.preprocessing.size,
        resize=network.preprocessing.resize,
        crop_pct=network.preprocessing.crop_pct,
        concepts=records,
        cells={name: StoredGridGeometry.from_geometry(geometry) for name, geometry in geometries.items()},
        left_out=excluded,
    )
    heads = {name: (probe.weights, probe.bias) for name, probe in probes.items()}
    graph = build_detector_model(network, heads, metadata.model_dump_json(), [record.threshold for record in records])
    with translate_write_errors(path):
        write_model(graph, path)
    return metadata
