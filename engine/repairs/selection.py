"""Resolution of the names that a user requests to the shortcuts of a source run."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from ...export.errors import InputError
from ..attribution.global_cues import CUE_TRANSFORMS
from ..concepts.loading import find_discovered_concept, get_discovered_classes, make_bank_loader
from ..context.pipeline_context import PipelineContext
from ..data.hierarchy_graph import format_suggestion, normalize_name
from ..evaluation.patterns import Pattern, StoredPatterns
from ..features.whole_images import WholeImagePass
from ..results.concepts import ClassResult, Concept
from ..results.evaluation import ErrorSlice
from ..results.result import StoredResult
from .cue_shortcuts import GlobalShortcut
from .labeled_images import LabeledImages
from .region_shortcuts import LARGE_AREA_THRESHOLD, BackgroundShortcut, RegionShortcut
from .regions import ConceptSelection, RareRegion
from .sampling import MIN_IMAGES
from .shortcuts import Shortcut
from .slice_shortcuts import SliceShortcut
from .surroundings import BorderReader

_CUE_ALIASES = {"color": "colour"}


@dataclass(frozen=True)
class RepairRequest:
    """What to repair in the run `result`."""

    result: StoredResult
    class_concepts: list[tuple[ClassResult, list[Concept]]]
    """Every class of one layer, with those of its concepts that are to be repaired."""
    cues: dict[str, int]
    """For each global cue, the index of the class that depends on it most."""
    patterns: list[Pattern]

    @classmethod
    def from_names(cls, result: StoredResult, names: Sequence[str]) -> Self:
        """Resolve `names`. A slice brings along the concepts off the object that its images lack."""
        stored_patterns = [*(result.slices or ()), *(result.rare_concepts or ())]
        patterns_by_key = {normalize_name(pattern.name): pattern for pattern in stored_patterns}
        concept_names = [
            concept.name for item in (result.ace.classes if result.ace else ()) for concept in item.concepts
        ]
        keys = {name: _CUE_ALIASES.get(normalize_name(name), normalize_name(name)) for name in map(str, names)}
        patterns, cue_names, matches = {}, [], []
        for name, key in keys.items():
            if key in patterns_by_key and name not in concept_names:
                patterns[key] = patterns_by_key[key]
            elif key in CUE_TRANSFORMS:
                cue_names.append(key)
            elif not concept_names or (key.startswith("slice") and name not in concept_names):
                known_names = [*(pattern.name for pattern in stored_patterns), *concept_names]
                hint = format_suggestion(name, known_names) or f" It has {', '.join(known_names[:3]) or 'none'}."
                raise InputError(f"{name!r} doesn't name a concept, slice or rare concept of the run.{hint}")
            else:
                matches.append(find_discovered_concept(result, name))
        if not names or len({class_result.layer for class_result, _ in matches}) > 1:
            raise InputError(f"Name concepts of one layer to repair, such as {next(iter(concept_names), 'slice-1')!r}.")
        if patterns and StoredPatterns.from_result(result) is None:
            raise InputError("That run was saved without its images, so its slices and rare concepts can't be used.")
        class_results = get_discovered_classes(result) if concept_names or cue_names else []
        class_results = [c for c in class_results if c.layer == (matches[0][0] if matches else class_results[-1]).layer]
        cues = {
            cue: max(class_results, key=lambda class_result: class_result.swaps.get(cue, 0)).index
            for cue in CUE_TRANSFORMS
            if cue in cue_names
        }
        requested = {concept.name for _, concept in matches}
        lacking = {name for item in patterns.values() if isinstance(item, ErrorSlice) for name in item.lacks}
        class_concepts = []
        for class_result in class_results:
            selected = [
                concept
                for concept in class_result.concepts
                if concept.name in requested or (concept.name in lacking and concept.on_object is False)
            ]
            if len(selected) == len(class_result.concepts):
                raise InputError(
                    f"Those are all the concepts of {class_result.label}, so nothing would be left to classify it by."
                )
            class_concepts.append((class_result, selected))
        return cls(result, class_concepts, cues, list(patterns.values()))


class ShortcutSet:
    """The `shortcuts` of `request`, which read feature maps through one `image_pass`.

    `selections` are the discovered concepts to repair, by class. A class that only has a global cue has an empty one.
    """

    def __init__(self, context: PipelineContext, request: RepairRequest, images: LabeledImages) -> None:
        """Load the banks. A slice across all classes divides those that have enough `images`."""
        class_indices = sorted(index for index, count in images.count_by_class().items() if count >= MIN_IMAGES)
        model, result = context.model, request.result
        patterns = StoredPatterns.from_result(result) if request.patterns else None
        layer_names = {item.layer for item, _ in request.class_concepts} | (
            {patterns.layer_name} if patterns else set()
        )
        layers = {name: model.calibrate_grid(model.network.resolve_layer(name)) for name in sorted(layer_names)}
        self.image_pass = WholeImagePass(context, list(layers.values()))
        selections = []
        if request.class_concepts:
            load_bank = make_bank_loader(context, result, request.class_concepts[0][0].layer, self.image_pass)
            selections = [
                ConceptSelection(item, concepts, load_bank(item)) for item, concepts in request.class_concepts
            ]
        self.selections = [item for item in selections if item.concepts or item.class_index in request.cues.values()]
        self.shortcuts: list[Shortcut] = []
        if marks := [item for item in selections if item.concepts and not _is_background(item)]:
            self.shortcuts.append(RegionShortcut(context, marks))

        def create_background(concept_lists: Sequence[Sequence[Concept]]) -> BackgroundShortcut | None:
            """Return the shortcut of those of `concept_lists`, one for each class, that form a background."""
            candidates = [
                replace(item, concepts=concepts) for item, concepts in zip(selections, concept_lists, strict=True)
            ]
            candidates = [item if _is_background(item) else replace(item, concepts=[]) for item in candidates]
            if not any(item.concepts for item in candidates):
                return None
            reader = BorderReader(self.image_pass, selections[0].class_result.layer)
            return BackgroundShortcut(context, candidates, reader, partial(images.compute_object_masks, context))

        slice_background = None
        if background := create_background([item.concepts for item in selections]):
            self.shortcuts.append(background)
        else:
            labels = {pattern.label for pattern in request.patterns if isinstance(pattern, ErrorSlice)}
            slice_background = create_background([_list_surroundings(item.class_result, labels) for item in selections])
        for pattern in request.patterns:
            assert patterns is not None
            indices = class_indices if pattern.label is None else [_find_class_index(result, pattern.label)]
            if isinstance(pattern, ErrorSlice):
                lacks_shortcut = any(name in pattern.lacks for item in selections for name in item.names)
                self.shortcuts.append(
                    SliceShortcut(pattern, indices, patterns, self.image_pass, slice_background, lacks_shortcut)
                )
            else:
                region = RareRegion(pattern, indices[0], patterns, self.image_pass, layers[patterns.layer_name])
                self.shortcuts.append(RegionShortcut(context, [region], pattern.paths))
        self.shortcuts += [GlobalShortcut(*item) for item in request.cues.items()]


def _is_background(selection: ConceptSelection) -> bool:
    return selection.area > LARGE_AREA_THRESHOLD and not selection.is_on_object


def _list_surroundings(class_result: ClassResult, labels: Collection[str | None]) -> list[Concept]:
    """Return the significant concepts off the object, or none unless the class is among `labels`."""
    concepts = class_result.concepts if class_result.label in labels else []
    return [concept for concept in concepts if concept.significant and concept.on_object is False]


def _find_class_index(result: StoredResult, label: str) -> int:
    """Return the index of the class that the evaluation of `result` calls `label`."""
    indices = {item.label: item.index for item in (result.performance.classes if result.performance else ())}
    return indices[label] if label in indices else result.classes[label].index
