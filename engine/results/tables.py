"""Conversion of a result to flat tables, and of tables to CSV that is safe from formula injection."""

import csv
import io
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...export.files import DirectoryWriter, FileSignature, check_replaceable
from .concepts import ClassResult
from .neurons import ConceptProbe
from .record import Record
from .result import StoredResult

Row = dict[str, Any]

_STATISTIC_FIELDS = (
    "importance",
    "score",
    "effect",
    "p",
    "q",
    "significant",
    "accuracy",
    "size",
    "coherence",
    "duplicate_of",
    "share",
    "share_low",
    "share_high",
    "area",
    "inside",
)
_REMOVAL_FIELDS = ("photos", "area", "logit_drop", "random_logit_drop", "accuracy", "random_accuracy", "p", "q")
_PROBE_FIELDS = ("f1", "chance_f1", "shapley_error", "withheld", "parent")
CONCEPT_COLUMNS = (
    *("method", "class", "class_index", "layer", "rank", "concept", *_STATISTIC_FIELDS),
    *(f"removal_{name}" for name in _REMOVAL_FIELDS),
    *(*_PROBE_FIELDS, "responsible_neurons", "words"),
)
SLICE_COLUMNS = ("slice", "rank", "path", "label", "predicted")
IMAGE_COLUMNS = ("rank", "path", "label", "predicted", "is_mistake")

# Spreadsheets skip leading whitespace, and some treat the full-width signs as their ASCII equivalents.
_FORMULA_PATTERN = re.compile(r"[\t\r\n]|\s*[=+\-@＝＋－＠]")


def build_tables(result: StoredResult) -> dict[str, list[Row]]:
    """Return the non-empty tables of `result` by name. All rows of a table have the same keys.

    - `performance`: each class's recall and precision
    - `slices`: each image of each error slice, the most typical first
    - `concepts`: each concept of each method (`regions` or `ace`, `tcav`, `hint`) with its statistics
    - `neurons`: each neuron's Shapley value for each concept
    - `evidence`: accuracy with k concepts added (`ssc`) or removed (`sdc`), for each class and order
    - `located`: each image of `locate`, with its largest box
    - `explanations`: each concept in each image of `explain`
    - `photos`: each image of `explain` with the concept that it is ranked by, in rank order
    - `skipped`: the skipped files
    """
    rows_by_table = {
        "performance": build_performance_rows(result),
        "slices": build_slice_rows(result),
        "concepts": build_concept_rows(result),
        "neurons": list(_iter_neuron_rows(result)),
        "evidence": list(_iter_occlusion_rows(result)),
        "located": list(_iter_localization_rows(result)),
        "explanations": list(_iter_explanation_rows(result)),
        "photos": build_image_rows(result),
        "skipped": [file.model_dump() for file in result.skipped],
    }
    return {name: rows for name, rows in rows_by_table.items() if rows}


def build_slice_rows(result: StoredResult) -> list[Row]:
    """Return the `slices` table, with `SLICE_COLUMNS`. A private result has no rows."""
    return [
        dict(zip(SLICE_COLUMNS, (item.name, rank, path, item.label, predicted), strict=True))
        for item in result.slices or ()
        for rank, (path, predicted) in enumerate(zip(item.paths, item.predictions, strict=False), start=1)
    ]


def build_performance_rows(result: StoredResult) -> list[Row]:
    """Return the `performance` table."""
    rows = []
    for item in result.performance.classes if result.performance else ():
        row = item.model_dump(exclude={"recall_interval", "score_interval", "object_removal"}, exclude_none=True)
        for name, interval in (("recall", item.recall_interval), ("score", item.score_interval)):
            row |= dict(zip((f"{name}_low", f"{name}_high"), interval or (), strict=False))
        rows.append(row | ({} if item.recall is None else {"precision": item.precision}))
    return rows


def build_concept_rows(result: StoredResult) -> list[Row]:
    """Return the `concepts` table. A cell is None if the row's method doesn't measure it."""
    rows = [
        {"method": method, **_get_class_cells(class_result), "rank": rank, "concept": concept.name}
        | _select_fields(concept, _STATISTIC_FIELDS)
        | _select_fields(concept.removal, _REMOVAL_FIELDS, "removal_")
        | _get_probe_cells(concept.neurons or concept.classifier)
        | {"words": "; ".join(concept.words) or None}
        for method, class_result in _iter_class_results(result)
        for rank, concept in enumerate(class_result.concepts, start=1)
    ]
    for probe in result.hint.concepts if result.hint else ():
        rows.append({"method": "hint", "layer": probe.layer, "concept": probe.name} | _get_probe_cells(probe))
    return [dict.fromkeys(CONCEPT_COLUMNS) | row for row in rows]


def build_image_rows(result: StoredResult) -> list[Row]:
    """Return the `photos` table. An image without the concept has a `push` of 0."""
    if result.ranking is None or result.explanations is None:
        return []
    rows = []
    for rank, index in enumerate(result.ranking.order, start=1):
        explanation = result.explanations[index]
        concept = explanation.find_concept(result.ranking.concept)
        rows.append(
            {"rank": rank}
            | _select_fields(explanation, IMAGE_COLUMNS[1:])
            | {"concept": concept.name if concept else result.ranking.concept}
            | {"push": 0.0, "area": 0.0, "predicted_without": explanation.predicted}
            | _select_fields(concept, ("push", "area", "predicted_without"))
            | {"slices": "; ".join(explanation.slices), "rare_concepts": "; ".join(explanation.rare_concepts)}
        )
    return rows


def encode_csv(rows: Sequence[Mapping[str, Any]], columns: Sequence[str] | None = None) -> bytes:
    """Encode `rows` as CSV in UTF-8, with the BOM that Excel needs to detect the encoding.

    Text that a spreadsheet would evaluate as a formula is prefixed with an apostrophe.
    """
    columns = list(rows[0]) if columns is None else columns
    buffer = io.StringIO()
    writer = csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_escape_formula, columns))
    writer.writerows([_escape_formula(row.get(column)) for column in columns] for row in rows)
    return buffer.getvalue().encode("utf-8-sig", "backslashreplace")


def write_tables(result: StoredResult, directory: str | os.PathLike[str]) -> list[Path]:
    """Write each table of `result` to `directory/NAME.csv`, and return the paths."""
    directory, rows_by_file = (Path(directory), {f"{name}.csv": rows for name, rows in build_tables(result).items()})
    with DirectoryWriter(directory) as writer:
        check_replaceable(directory, {name: make_csv_signature(list(rows[0])) for name, rows in rows_by_file.items()})
        for name, rows in rows_by_file.items():
            writer.stage_bytes(name, encode_csv(rows))
        writer.commit()
    return [directory / name for name in rows_by_file]


def make_csv_signature(columns: Sequence[str]) -> FileSignature:
    """Return the FileSignature of a CSV file with `columns`.

    Only the first three headers are matched, since they are stable across versions. A file that a spreadsheet
    has saved doesn't match, because the headers lose their quotes.
    """
    return FileSignature.from_header_pattern(encode_csv([], columns[:3]).strip(), "conceptrt, or has been edited since")


def _escape_formula(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA_PATTERN.match(cell) else cell


def _select_fields(record: Record | None, names: Sequence[str], prefix: str = "") -> Row:
    return {} if record is None else {prefix + name: getattr(record, name) for name in names}


def _iter_class_results(result: StoredResult) -> Iterator[tuple[str, ClassResult]]:
    discovery_method = result.provenance.settings.get("ace", {}).get("method", "ace")
    for method, section in ((discovery_method, result.ace), ("tcav", result.tcav)):
        yield from ((method, class_result) for class_result in (section.classes if section else ()))


def _get_class_cells(class_result: ClassResult) -> Row:
    return {"class": class_result.label, "class_index": class_result.index, "layer": class_result.layer}


def _get_probe_cells(probe: ConceptProbe | None) -> Row:
    if probe is None:
        return {}
    indices = " ".join(str(neuron.index) for neuron in probe.responsible)
    return _select_fields(probe, _PROBE_FIELDS) | {"responsible_neurons": indices or None}


def _iter_neuron_rows(result: StoredResult) -> Iterator[Row]:
    probes = [
        (method, concept.neurons)
        for method, class_result in _iter_class_results(result)
        for concept in class_result.concepts
        if concept.neurons
    ]
    probes += [("hint", probe) for probe in (result.hint.concepts if result.hint else ())]
    for method, probe in probes:
        signs = {neuron.index: neuron.sign for neuron in probe.responsible}
        ranking = sorted(enumerate(probe.shapley), key=lambda item: -item[1])
        for rank, (neuron, value) in enumerate(ranking, start=1):
            yield {
                "method": method,
                "concept": probe.name,
                "layer": probe.layer,
                "rank": rank,
                "neuron": neuron,
                "shapley": value,
                "shapley_se": probe.shapley_se[neuron],
                "responsible": neuron in signs,
                "sign": signs.get(neuron),
            }


def _iter_occlusion_rows(result: StoredResult) -> Iterator[Row]:
    for _, class_result in _iter_class_results(result):
        if (evidence := class_result.evidence) is not None:
            curves = evidence.model_dump(include={"ssc", "sdc", "broken", "area"})
            for order, accuracies in curves["ssc"].items():
                for concept_count in range(len(accuracies)):
                    row = _get_class_cells(class_result) | {
                        "photos": evidence.photos,
                        "order": order,
                        "concepts": concept_count,
                    }
                    yield row | {name: curve[order][concept_count] for name, curve in curves.items()}


def _iter_localization_rows(result: StoredResult) -> Iterator[Row]:
    if (localization := result.localization) is None:
        return
    for image in localization.located:
        yield (
            {"path": image.path, "concept": localization.concept, "layer": localization.layer}
            | dict(zip(("height", "width"), image.size, strict=True))
            | _select_fields(image, ("peak", "highlighted", "box_iou", "pointed"))
            | dict(zip(("x", "y"), image.point or [None] * 2, strict=True))
            | {"regions": len(image.boxes)}
            | dict(zip(("left", "top", "right", "bottom"), next(iter(image.boxes), [None] * 4), strict=True))
        )


def _iter_explanation_rows(result: StoredResult) -> Iterator[Row]:
    for explanation in result.explanations or ():
        for concept in explanation.concepts:
            row = _select_fields(explanation, ("path", "label", "predicted")) | {"concept": concept.name}
            yield row | _select_fields(concept, ("area", "push", "own_push"))
