"""The slices of a stored run that an image falls in, and the rare concepts that it shows."""

from collections.abc import Sequence

import numpy as np

from ..attribution.local import ConceptRegion, ImagePatterns
from ..concepts.loading import find_discovered_concept, get_discovered_classes
from ..context.run_context import RunContext
from ..data.classes import ClassNames
from ..data.decoding import DecodedImage
from ..data.hierarchy_graph import normalize_name
from ..evaluation.patterns import Pattern, StoredPatterns
from ..features.feature_maps import FeatureMapReader
from ..results.concepts import ClassResult
from ..results.evaluation import ErrorSlice, RareConcept
from ..results.result import StoredResult


def match_patterns(
    patterns: StoredPatterns, image: DecodedImage, feature_map: np.ndarray, classes: ClassNames
) -> list[Pattern]:
    """Return the `patterns` that `image` has. A labeled image can only fall in slices of its own class."""
    index, margins = image.record.class_index, patterns.compute_margins(image, feature_map)
    return [
        pattern
        for name, pattern in patterns.by_name.items()
        if margins[name] >= 0
        and (
            index is None
            or not isinstance(pattern, ErrorSlice)
            or pattern.label in (None, *_list_labels(classes, index))
        )
    ]


class PatternFinder:
    """Finds `patterns` for `explain`. Significant rare concepts get a region to remove, as does `requested_name`."""

    def __init__(self, context: RunContext, patterns: StoredPatterns, requested_name: str | None) -> None:
        model = context.model
        self._patterns, self._requested_name, self._classes = patterns, requested_name, model.classes
        self._reader = FeatureMapReader(context, model.calibrate_grid(model.network.resolve_layer(patterns.layer_name)))
        self._indices = {label: i for i in range(len(model.classes)) for label in _list_labels(model.classes, i)}

    def __call__(self, images: Sequence[DecodedImage]) -> list[ImagePatterns]:
        feature_maps = self._reader.compute_feature_maps(image.pixels for image in images)
        return list(map(self._find_in_image, images, feature_maps, strict=True))

    def _find_in_image(self, image: DecodedImage, feature_map: np.ndarray) -> ImagePatterns:
        matches = match_patterns(self._patterns, image, feature_map, self._classes)
        concepts, layer = [item for item in matches if isinstance(item, RareConcept)], self._reader.layer
        size = image.pixels.shape[0], image.pixels.shape[1]
        regions = [
            ConceptRegion(
                item.name, self._indices[item.label], self._patterns.compute_mask(item, feature_map, layer, size)
            )
            for item in concepts
            if item.significant or item.name == self._requested_name
        ]
        slice_names = [item.name for item in matches if isinstance(item, ErrorSlice)]
        return ImagePatterns(slice_names, [item.name for item in concepts], regions)


def select_explained_concepts(
    result: StoredResult, patterns: StoredPatterns | None, name: str | None
) -> tuple[list[ClassResult], str | None]:
    """Return the classes whose concepts to look for, all at one layer, and the run's spelling of `name`."""
    pattern_names = {normalize_name(key): key for key in (patterns.by_name if patterns else ())}
    if name is not None and normalize_name(name) not in pattern_names:
        class_result, concept = find_discovered_concept(result, name)
        return [class_result], concept.name
    has_concepts = result.ace and any(item.concepts for item in result.ace.classes)
    classes = get_discovered_classes(result) if has_concepts or not patterns else []
    return [item for item in classes if item.layer == classes[-1].layer], name and pattern_names[normalize_name(name)]


def _list_labels(classes: ClassNames, index: int) -> tuple[str, str]:
    """Return the labels that an evaluation may give class `index`. The second is for a name that classes share."""
    return classes.get_name(index), f"{classes.get_name(index)} ({index})"
