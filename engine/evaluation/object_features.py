"""The size and position of each image's annotated objects, as features for the slice search."""

from pathlib import Path

import numpy as np

from ..data.ground_truth import AnnotationSet
from ..runtime.threads import map_parallel
from .slices import FeatureSet
from .survey import Survey

# For each feature, the description of the images above a threshold and of those below it.
_DESCRIPTIONS = (
    ("whose object covers over {} of the image", "whose object covers under {} of the image"),
    ("whose object is over {} of the image's side off center", "whose object is within {} of the side of the center"),
)


def compute_object_features(survey: Survey, annotations: AnnotationSet) -> FeatureSet:
    """Return the objects' fraction of each image, and their distance from its center. Both are NaN without objects."""

    def measure_objects(row: int) -> tuple[float, float]:
        source, (height, width) = survey.records[row].source, survey.get_image_size(row)
        if not isinstance(source, Path) or not (annotation := annotations.read_annotation(source, (height, width))):
            return np.nan, np.nan
        corners = annotation.boxes.reshape(-1, 2, 2) / (width, height)
        box_areas = np.prod(corners[:, 1] - corners[:, 0], axis=1)
        area = min(box_areas.sum(), 1) if annotation.mask is None else annotation.mask.mean()
        return float(area), float(np.abs(corners[box_areas.argmax()].mean(axis=0) - 0.5).max())

    def describe_rule(column: int, is_above: bool, threshold: float) -> str:
        return _DESCRIPTIONS[column][not is_above].format(f"{100 * threshold:.2g}%")

    values = np.array(list(map_parallel(measure_objects, range(len(survey.records)))))
    return FeatureSet("attribute", values, describe_rule)
