"""Matching of the ground truth's labels to a model's classes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import islice

from ...export.errors import InputError
from .annotation import AnnotationIndex
from .annotation_classes import COCO_CLASS_IDS, VOC_CLASS_IDS, normalize_class_name
from .classes import ClassNames

_COCO_NAMES = {class_id: name for name, class_id in COCO_CLASS_IDS.items()}
_COCO_KEYS = {(normalize_class_name(name), class_id) for name, class_id in COCO_CLASS_IDS.items()}
_CLASS_LIST_HINT = "Complete the list. For masks, its first line names the value 0, usually the background."
_LABELS_HINT = "Name the model's classes with `labels`, in class order and as the ground truth spells them."


@dataclass(frozen=True)
class ClassMapping:
    """The correspondence between the ground truth's labels and a model's classes."""

    class_indices: Mapping[str, int]
    """The class of each label that the model has."""
    class_names: tuple[str, ...]
    """The model's labels, or the ground truth's if the model has none."""
    annotated_classes: frozenset[int]
    """The classes that the ground truth covers. A prediction of another class can't be judged."""
    ignored_labels: tuple[str, ...]
    """Labels that the model lacks, whose objects count as background."""
    background_index: int
    """The class of pixels outside every object, or the class count if the model has no such class."""


def match_classes(
    index: AnnotationIndex,
    labels: Collection[str],
    mask_labels: Collection[str],
    classes: ClassNames,
    for_segmentation: bool,
) -> ClassMapping:
    """Match the classes that `index` declares, and the `labels` that occur, to `classes`.

    `mask_labels` are the `labels` that come from mask files. Names take precedence over IDs. Either side may have
    classes that the other lacks. Raise `InputError` if both do, since they could be one class in two spellings.
    """
    model = _ModelClasses(classes)
    declared_ids, direct_indices = _resolve_ids(index, labels, mask_labels, model)
    if declared_ids and (numbers := sorted(set(filter(str.isdecimal, labels)) - declared_ids.keys())):
        raise InputError(f"it uses the class {numbers[0]}, which its list of classes lacks. {_CLASS_LIST_HINT}")
    all_labels = {*declared_ids, *labels}
    object_labels = {label for label in all_labels if not _is_background(label)}
    sole_class = model.find_sole_object_class(for_segmentation) if len(object_labels) == 1 else None
    is_anonymous = all(not label or (label in mask_labels and label[0] in "#0123456789") for label in object_labels)

    is_by_name = False
    if sole_class is not None and (is_anonymous or not (model.has_labels or direct_indices)):
        indices = dict.fromkeys(object_labels, sole_class)
    elif "" in labels:
        raise InputError(
            "some objects have no label, and the model has several classes. Label every object, or put the images "
            "in class directories."
        )
    elif not model.has_labels and declared_ids:
        indices = _match_by_id(declared_ids, len(classes))
    else:
        is_by_name = not direct_indices
        indices = _match_by_name(all_labels - direct_indices.keys(), declared_ids, model) | direct_indices
    if (max_index := max(indices.values(), default=0)) >= len(classes):
        raise InputError(f"it has the class index {max_index}, but the model's last is {len(classes) - 1}.")
    if unknown_labels := sorted((object_labels - indices.keys()).intersection(labels)):
        confirmed_labels = labels if index.has_assumed_names else all_labels
        _check_unknown_labels(unknown_labels, model.object_classes - set(map(indices.get, confirmed_labels)), model)

    annotated_classes = set(range(len(classes)) if direct_indices else indices.values())
    background_index = _find_background_index(declared_ids if mask_labels else {}, indices, model)
    if background_index is None:
        # A segmenter's first class is the background, whatever its name, if nothing else can be meant.
        is_first_class_free = for_segmentation and len(classes) > 1 and 0 not in indices.values()
        is_implied = not is_by_name or len(annotated_classes) == len(classes) - 1
        background_index = 0 if is_first_class_free and is_implied else len(classes)
    if for_segmentation and background_index < len(classes):
        annotated_classes.add(background_index)

    names = {background_index: "background"} | {
        indices[label]: label for label in indices.keys() - {"", *direct_indices}
    }
    return ClassMapping(
        class_indices={label: indices[label] for label in sorted(object_labels & indices.keys())},
        class_names=tuple(name if model.has_labels else names.get(i, name) for i, name in enumerate(model.names)),
        annotated_classes=frozenset(annotated_classes),
        ignored_labels=tuple(unknown_labels),
        background_index=background_index,
    )


class _ModelClasses:
    """A model's classes, with lookup by the spellings of the common data sets."""

    def __init__(self, classes: ClassNames) -> None:
        self._classes = classes
        self.names = [classes.get_name(index) for index in range(len(classes))]
        self.has_labels = any(name != str(index) for index, name in enumerate(self.names))
        self._keys = [normalize_class_name(name) for name in self.names]
        self.background_index = self._keys.index("background") if "background" in self._keys else None
        # Models with COCO's 91 IDs call the unused ones "N/A".
        self.object_classes = {index for index, key in enumerate(self._keys) if key not in ("background", "na")}

    def find_index(self, label: str) -> int | None:
        """Return the class that `label` names, or None. A number is a name here, never an index."""
        if not self.has_labels:
            return None
        if not label.isdecimal() and (class_index := self._classes.find_index(label)) is not None:
            return class_index
        key = normalize_class_name(label)
        return self._keys.index(key) if self._keys.count(key) == 1 else None

    def find_sole_object_class(self, for_segmentation: bool) -> int | None:
        """Return the only class that is not background, or None. A binary segmenter's is its second."""
        if len(self.object_classes) == 1:
            return min(self.object_classes)
        return 1 if for_segmentation and len(self.names) == 2 else None


def _is_background(label: str) -> bool:
    return normalize_class_name(label) == "background"


def _find_background_index(mask_ids: Mapping[str, int], indices: Mapping[str, int], model: _ModelClasses) -> int | None:
    """Return the class of the mask value 0 if `mask_ids` names it, or else the model's class called background."""
    zero_label = next((label for label, class_id in mask_ids.items() if class_id == 0), None)
    if zero_label is None or zero_label not in indices:
        return model.background_index
    if model.background_index is not None and not any(map(_is_background, mask_ids)):
        raise InputError(f"its list of classes starts with {zero_label!r} and has no background. {_CLASS_LIST_HINT}")
    return indices[zero_label]


def _resolve_ids(
    index: AnnotationIndex, labels: Collection[str], mask_labels: Collection[str], model: _ModelClasses
) -> tuple[Mapping[str, int], dict[str, int]]:
    """Return the data set's ID of each class that it declares, and the labels that are the model's own indices."""
    numbers = {label: int(label) for label in labels if label.isdecimal()}
    if index.has_assumed_names:
        is_voc = any(model.find_index(label) is not None for label in mask_labels) or not mask_labels
        is_voc |= not model.has_labels and len(model.names) >= len(VOC_CLASS_IDS)
        if numbers or not is_voc:
            mask_ids = {**index.class_ids, **numbers}
            return {}, {label: mask_ids[label] for label in mask_labels if label in mask_ids}
    if index.class_ids:
        return index.class_ids, {}
    if not model.has_labels and len(model.names) in (20, 21) and VOC_CLASS_IDS.keys() >= set(labels):
        return VOC_CLASS_IDS, {}
    are_names = not index.has_index_labels and all(model.find_index(label) is not None for label in numbers)
    return {}, {} if are_names else numbers


def _match_by_name(labels: Collection[str], declared_ids: Mapping[str, int], model: _ModelClasses) -> dict[str, int]:
    indices = {label: class_index for label in labels if (class_index := model.find_index(label)) is not None}
    if not declared_ids or len(indices) == len(labels) or not all(label.isdecimal() for label in declared_ids):
        return indices
    # The data set has IDs in place of names.
    if _has_coco_ids(declared_ids):
        matches = {label: model.find_index(_COCO_NAMES[class_id]) for label, class_id in declared_ids.items()}
        return {label: class_index for label, class_index in matches.items() if class_index is not None}
    return indices or _match_by_id(declared_ids, len(model.names))


def _has_coco_ids(declared_ids: Mapping[str, int]) -> bool:
    """Return whether the classes have COCO's names and IDs, or no names and IDs that only COCO's gaps explain."""
    if all(label == str(class_id) for label, class_id in declared_ids.items()):
        return _COCO_NAMES.keys() >= set(declared_ids.values()) and max(declared_ids.values()) > len(_COCO_NAMES)
    return all((normalize_class_name(label), class_id) in _COCO_KEYS for label, class_id in declared_ids.items())


def _match_by_id(declared_ids: Mapping[str, int], class_count: int) -> dict[str, int]:
    """Return each label's class for a model with `class_count` classes, which tells how it numbers them."""
    is_coco = class_count >= len(_COCO_NAMES) and _has_coco_ids(declared_ids)
    class_ids = sorted(_COCO_NAMES if is_coco else declared_ids.values())
    if class_count == len(class_ids):
        ranks = {class_id: rank for rank, class_id in enumerate(class_ids)}
        return {label: ranks[class_id] for label, class_id in declared_ids.items()}
    if class_count == class_ids[-1] + 1 or (is_coco and class_count == 92):
        return dict(declared_ids)
    if is_coco and class_count == 90:
        return {label: class_id - 1 for label, class_id in declared_ids.items()}
    raise InputError(
        f"it has {len(declared_ids)} classes with IDs from {min(declared_ids.values())} to "
        f"{max(declared_ids.values())}, which can't be paired by index with the model's {class_count}. {_LABELS_HINT}"
    )


def _check_unknown_labels(unknown_labels: list[str], unmatched_classes: set[int], model: _ModelClasses) -> None:
    """Raise `InputError` unless `unknown_labels` are certainly classes that the model lacks."""
    if not model.has_labels:
        raise InputError(f"the model has no labels to match with {_format_names(unknown_labels)}. {_LABELS_HINT}")
    if unmatched_classes:
        unmatched_names = [model.names[index] for index in sorted(unmatched_classes)]
        raise InputError(
            f"the model lacks {_format_names(unknown_labels)}, and the ground truth lacks "
            f"{_format_names(unmatched_names)}. {_LABELS_HINT}"
        )


def _format_names(names: Collection[str]) -> str:
    return ", ".join(map(repr, islice(names, 5))) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
