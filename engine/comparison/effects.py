"""Alignment of the same concepts' TCAV effects across runs.

Concepts are matched by fingerprint, because names aren't unique: every `ace` run has a boat-1.
"""

from collections import defaultdict
from dataclasses import dataclass
from statistics import NormalDist

from ..data.hierarchy_graph import normalize_name
from ..results.comparison import EffectRow, RunEffect
from ..results.concepts import ClassResult, Concept
from ..results.result import StoredResult
from .runs import RunSet

_MAX_THUMBNAIL_ROWS = 12
_SIGMAS_PER_95_INTERVAL = 2 * NormalDist().inv_cdf(0.975)


@dataclass(frozen=True, eq=False)
class _EffectEntry:
    """One concept's score for one class and layer of one run."""

    run_index: int
    result: StoredResult
    class_result: ClassResult
    concept: Concept
    rescored: bool

    def to_run_effect(self) -> RunEffect:
        concept, percentiles = self.concept, self.concept.null
        assert concept.effect is not None
        null_std = (percentiles[5] - percentiles[1]) / _SIGMAS_PER_95_INTERVAL if percentiles else 0
        return RunEffect(
            run=self.run_index,
            layer=self.class_result.layer,
            effect=concept.effect,
            null=percentiles,
            sigmas=(concept.effect - percentiles[3]) / null_std if null_std > 0 else None,
            q=concept.q,
            significant=concept.significant,
            rescored=self.rescored,
        )


class EffectTable:
    """The TCAV effects of all runs, with one row per class and set of concept examples."""

    def __init__(self) -> None:
        self._rows: dict[tuple[str, str], list[list[_EffectEntry]]] = defaultdict(list)

    def add_result(self, run_index: int, result: StoredResult, *, rescored: bool = False) -> int:
        """Add the concepts of `result`, and return how many were added.

        With `rescored`, they only fill gaps in existing rows. A concept without TCAV statistics still gets a
        row, so that it can be rescored.
        """
        added_count, sections = 0, filter(None, (result.ace, result.tcav))
        for class_result in (class_result for section in sections for class_result in section.classes):
            for concept in class_result.concepts:
                entry = _EffectEntry(run_index, result, class_result, concept, rescored)
                rows = self._rows[normalize_name(class_result.label), concept.fingerprint]
                row = next((row for row in rows if _can_join_row(entry, row)), None)
                if row is None and not rescored:
                    rows.append(row := [])
                if row is not None:
                    row.append(entry)
                    added_count += 1
        return added_count

    def has_scored_concepts(self, source_index: int, run_index: int) -> bool:
        """Return whether run `run_index` scored all concepts discovered in run `source_index`.

        Only the classes that both runs have are considered.
        """
        is_scored: dict[str, list[bool]] = defaultdict(list)
        for (class_name, _), rows in self._rows.items():
            for row in rows:
                if any(entry.run_index == source_index and entry.concept.examples for entry in row):
                    is_scored[class_name].append(any(entry.run_index == run_index for entry in _select_measured(row)))
        shared_classes = [flags for flags in is_scored.values() if any(flags)]
        return bool(shared_classes) and all(map(all, shared_classes))

    def build_rows(self, runs: RunSet) -> list[EffectRow]:
        """Return the rows in the order of `Comparison.effects`.

        The thumbnails of the top rows are added to `runs.thumbnails`.
        """
        pairs = [(_build_row(row), row[0]) for rows in self._rows.values() for row in rows if _select_measured(row)]
        pairs.sort(key=lambda pair: _get_sort_key(pair[0]))
        candidates = [pair for pair in pairs if pair[0].is_unconfirmed and pair[0].is_notable]
        for effect_row, first in pairs[:_MAX_THUMBNAIL_ROWS] + candidates[:_MAX_THUMBNAIL_ROWS]:
            effect_row.picture = runs.copy_thumbnail(first.run_index, first.concept.picture)
            effect_row.context_picture = runs.copy_thumbnail(first.run_index, first.concept.context_picture)
        return [effect_row for effect_row, _ in pairs]


def _select_measured(row: list[_EffectEntry]) -> list[_EffectEntry]:
    return [entry for entry in row if entry.concept.effect is not None]


def _can_join_row(entry: _EffectEntry, row: list[_EffectEntry]) -> bool:
    """Return whether `row` accepts `entry`: it holds one score per run and layer, and one class per run.

    Class names aren't unique: ImageNet has two classes called crane.
    """
    entries = _select_measured(row) if entry.rescored else row
    same_run = [other.class_result for other in entries if other.run_index == entry.run_index]
    class_index, layer = entry.class_result.index, entry.class_result.layer
    return all(other.index == class_index and other.layer != layer for other in same_run)


def _build_row(row: list[_EffectEntry]) -> EffectRow:
    effects = [entry.to_run_effect() for entry in sorted(_select_measured(row), key=lambda entry: entry.run_index)]
    sigmas = [value for value in {effect.run: effect.sigmas for effect in effects}.values() if value is not None]
    return EffectRow(
        concept=row[0].concept.name,
        found_in=row[0].run_index,
        discovered=any(e.concept.examples or e.result.provenance.settings.get("concepts_discovered") for e in row),
        label=row[0].class_result.label,
        index=row[0].class_result.index,
        effects=effects,
        difference=_compute_difference(min(sigmas), max(sigmas)) if len(sigmas) > 1 else None,
    )


def _get_sort_key(row: EffectRow) -> tuple[bool, int, float, int, str, str]:
    has_one_run = len({effect.run for effect in row.effects}) == 1
    return has_one_run, _get_sort_rank(row), -(row.difference or 0), row.found_in, row.label, row.concept


def _get_sort_rank(row: EffectRow) -> int:
    """Return 0 for a finding, 1 or 2 for an unconfirmed candidate, and 3 for a row that isn't notable.

    A candidate ranks 2 if it was tested and not significant in the run and layer of its largest effect.
    """
    if not row.is_notable:
        return 3
    if not row.is_unconfirmed:
        return 0
    return 2 if max(row.effects, key=lambda effect: abs(effect.sigmas or 0)).significant is False else 1


def _compute_difference(low: float, high: float) -> float:
    """Return the length of the interval from `low` to `high` or, if it spans zero, of its longer side.

    Summed across zero, two moderate effects would outrank a concept that only one model relies on.
    """
    return max(high - max(low, 0), min(high, 0) - low)
